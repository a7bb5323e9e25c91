//! The process that watches one job's GPUs. It belongs to the job's supervisor, so it needs no
//! daemon, and a hang in it affects only that job's readings.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::poll::PollFlags;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};
use serde::{Deserialize, Serialize};

use super::nvml::calls::{find, optional};
use super::nvml::{health, usage, wait_for_event};
use super::xid::{self, Recovery};
use jobfence_sys::{self as sys, Channel, Inherited};
use jobfence_types::{Bytes, Gpu, Slice};

pub const ROLE: &CStr = c"watch-gpus";
const MIN_PAUSE: Duration = Duration::from_millis(100);
/// The longest pause between readings of whole cards and slices, where no limit depends on the readings.
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// The driver samples each process's utilisation about this often.
const SAMPLE_EVERY: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub library: PathBuf,
    pub gpus: Vec<Gpu>,
    pub slices: Vec<Slice>,
    /// Whether the job has a GPU share. Card-wide figures then say nothing about the job.
    pub is_shared: bool,
}

/// The supervisor's request for faster readings.
#[derive(Serialize, Deserialize)]
pub struct Hurry;

#[derive(Debug, Serialize, Deserialize)]
pub enum FaultEvent {
    Xid {
        number: u64,
        /// Whether it came from another job's slice.
        elsewhere: bool,
        /// The driver's recovery action, queried only if the XID number alone does not decide.
        recovery: Option<Recovery>,
    },
    UncorrectableEcc {
        /// True unless the error is known to be in the job's own card or slice.
        elsewhere: bool,
    },
    NeedsReset,
    Lost,
}

/// One reading, over all of the job's GPUs.
#[derive(Default, Serialize, Deserialize)]
pub struct Reading {
    pub used: Bytes,
    /// For a share: the memory of every process on the card by pid, if the driver reports it.
    pub processes: BTreeMap<u32, Option<Bytes>>,
    pub busy_percent: Vec<u32>,
    /// For a share, once per `SAMPLE_EVERY`: the utilisation of every process on the card by pid.
    pub busy_percent_by_pid: Option<BTreeMap<u32, u32>>,
}

#[derive(Serialize, Deserialize)]
pub enum News {
    Reading(Reading),
    NoReading,
    /// Sent at once and by itself: after a fault, the next NVML call may never return.
    FaultEvent {
        uuid: String,
        fault: FaultEvent,
    },
    /// A message about something that cannot be monitored.
    Gap(String),
}

struct Watched<'a> {
    gpu: &'a Gpu,
    device: Device<'a>,
    slices: Vec<&'a Slice>,
    /// When the processes were last sampled, by our clock and by the driver's.
    sampled: (Instant, u64),
    /// Each card has its own event set, so that no further NVML call is needed to find an event's card.
    events: Option<EventSet<'a>>,
}

/// Sends readings and faults until the supervisor closes its side of the socket, and then one last round.
pub fn watch() -> anyhow::Result<()> {
    let socket = Inherited::claim().next().context("this command is for jobfence's own use")?;
    let mut supervisor = Channel::new(UnixStream::from(socket));
    let assignment = supervisor.receive()?;
    follow(&assignment, &mut supervisor).inspect_err(|error| {
        supervisor.offer(&News::Gap(format!("the GPU watcher failed: {error}")));
    })
}

fn follow(assignment: &Assignment, supervisor: &mut Channel) -> anyhow::Result<()> {
    let nvml = Nvml::builder().lib_path(assignment.library.as_os_str()).init()?;
    let mut cards = Vec::new();
    for gpu in &assignment.gpus {
        let device = match find(&nvml, gpu) {
            Ok(device) => device,
            Err(error) => return Ok(supervisor.send(&failure_on(gpu, "state", &error))?),
        };
        let events = subscribe(&nvml, &device)
            .map(Some)
            .or_else(|error| supervisor.send(&gap(gpu, "faults", &error)).map(|()| None))?;
        let slices = assignment.slices.iter().filter(|slice| slice.spot.gpu == gpu.uuid).collect();
        cards.push(Watched { gpu, device, slices, sampled: (Instant::now(), 0), events });
    }
    let longest_pause = if assignment.is_shared { MIN_PAUSE } else { MAX_PAUSE };
    // The job waits for the first reading.
    let mut pause = Duration::ZERO;
    loop {
        let has_request = sys::wait_for(&[(&*supervisor, PollFlags::POLLIN)], pause)? == [true];
        let is_last = has_request && supervisor.receive::<Hurry>().is_err();
        pause = if has_request { MIN_PAUSE } else { (pause * 2).clamp(MIN_PAUSE, longest_pause) };
        cards.iter_mut().try_for_each(|card| card.send_faults(supervisor))?;
        let mut reading = Some(Reading::default());
        for card in &mut cards {
            // Keep reading after a failure, since only a call on a card's own handle shows that this card is lost.
            let mut spare = Reading::default();
            let read = card.read(assignment.is_shared, reading.as_mut().unwrap_or(&mut spare));
            if let Err(error) = read {
                supervisor.send(&failure_on(card.gpu, "memory", &error))?;
                reading = None;
            }
        }
        supervisor.send(&reading.map_or(News::NoReading, News::Reading))?;
        if is_last {
            return Ok(());
        }
    }
}

/// Only for errors from a call on the card's own handle. Other calls return `GpuLost` when any card is lost.
fn failure_on(gpu: &Gpu, what: &str, error: &NvmlError) -> News {
    match error {
        NvmlError::GpuLost => News::FaultEvent { uuid: gpu.uuid.clone(), fault: FaultEvent::Lost },
        NvmlError::ResetRequired => {
            News::FaultEvent { uuid: gpu.uuid.clone(), fault: FaultEvent::NeedsReset }
        }
        error => gap(gpu, what, error),
    }
}

fn gap(gpu: &Gpu, what: &str, error: &NvmlError) -> News {
    let why = match error {
        NvmlError::GpuLost => "a GPU of this node has fallen off the bus".to_owned(),
        error => error.to_string(),
    };
    News::Gap(format!("the {what} of {} could not be watched: {why}", gpu.uuid))
}

fn subscribe<'nvml>(
    nvml: &'nvml Nvml,
    device: &Device<'nvml>,
) -> Result<EventSet<'nvml>, NvmlError> {
    let wanted = EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR;
    // Registering an event type that the card lacks would fail for the other type too.
    let offered = device.supported_event_types()? & wanted;
    device.register_events(offered, nvml.create_event_set()?).map_err(|failure| failure.error)
}

impl Watched<'_> {
    fn send_faults(&mut self, supervisor: &Channel) -> std::io::Result<()> {
        let news = |fault| News::FaultEvent { uuid: self.gpu.uuid.clone(), fault };
        // Bounded, since a faulty program can raise events without end.
        for _ in 0..32 {
            let Some(events) = &self.events else { break };
            match self.next_event(events) {
                Ok(fault) => supervisor.send(&news(fault))?,
                Err(NvmlError::Timeout) => return Ok(()),
                Err(error) => {
                    supervisor.send(&gap(self.gpu, "faults", &error))?;
                    self.events = None;
                }
            }
        }
        if self.events.is_some() {
            return Ok(());
        }
        match self.poll_fault() {
            Ok(fault) => fault.map_or(Ok(()), |fault| supervisor.send(&news(fault))),
            Err(error) => supervisor.send(&failure_on(self.gpu, "health", &error)),
        }
    }

    fn next_event(&self, events: &EventSet) -> Result<FaultEvent, NvmlError> {
        const NO_INSTANCE: u32 = u32::MAX;
        let event = wait_for_event(self.device.nvml(), events)?;
        let is_own = self.owns(Some(event.gpuInstanceId));
        if event.eventType & EventTypes::DOUBLE_BIT_ECC_ERROR.bits() != 0 {
            return Ok(FaultEvent::UncorrectableEcc { elsewhere: !is_own });
        }
        let number = event.eventData;
        // If this query fails, the reading that follows reports the card's failure.
        let recovery = xid::is_undecided(number).then(|| health::recovery(&self.device).ok());
        Ok(FaultEvent::Xid {
            number,
            elsewhere: !is_own && event.gpuInstanceId != NO_INSTANCE,
            recovery: recovery.flatten().flatten(),
        })
    }

    /// The fallback without events: checks the card's recovery action and ECC counter.
    fn poll_fault(&self) -> Result<Option<FaultEvent>, NvmlError> {
        if health::recovery(&self.device)? == Some(Recovery::Now) {
            return Ok(Some(FaultEvent::NeedsReset));
        }
        let elsewhere = !self.slices.is_empty();
        Ok(health::has_uncorrected_errors(&self.device)?
            .then_some(FaultEvent::UncorrectableEcc { elsewhere }))
    }

    fn read(&mut self, is_shared: bool, reading: &mut Reading) -> Result<(), NvmlError> {
        if is_shared {
            // This fails on a card that cannot list processes, whose empty list would otherwise look like no usage.
            self.device.running_compute_processes_count()?;
            let all = usage::processes(&self.device)?.into_iter();
            reading.processes = all.map(|(pid, process)| (pid, process.memory)).collect();
            reading.busy_percent_by_pid = self.sample_processes();
            return Ok(());
        }
        reading.used.0 += self.memory_in_use()?.0;
        if self.slices.is_empty() {
            let rates = optional(self.device.utilization_rates())?;
            reading.busy_percent.extend(rates.map(|rates| rates.gpu));
        }
        Ok(())
    }

    fn owns(&self, gpu_instance: Option<u32>) -> bool {
        self.slices.is_empty()
            || self.slices.iter().any(|own| Some(own.gpu_instance) == gpu_instance)
    }

    /// The memory used on a whole card, or in the job's slices. Slices are read through the card's handle if allowed,
    /// since the driver will not destroy an instance that a client has queried, and a lookup queries other slices too.
    fn memory_in_use(&self) -> Result<Bytes, NvmlError> {
        if self.slices.is_empty() && !self.gpu.has_system_memory() {
            return Ok(usage::used(&self.device.memory_info()?));
        }
        let sum = match usage::processes(&self.device) {
            Err(NvmlError::NoPermission) if !self.slices.is_empty() => {
                let read = |slice: &&Slice| {
                    Ok(usage::used(
                        &self.device.nvml().device_by_uuid(&*slice.uuid)?.memory_info()?,
                    )
                    .0)
                };
                self.slices.iter().map(read).sum::<Result<_, NvmlError>>()?
            }
            processes => {
                let own =
                    processes?.into_values().filter(|process| self.owns(process.gpu_instance));
                own.filter_map(|process| Some(process.memory?.0)).sum()
            }
        };
        Ok(Bytes(sum))
    }

    /// Returns `None` on an error, so that the memory reading, which enforces the limit, is still sent.
    fn sample_processes(&mut self) -> Option<BTreeMap<u32, u32>> {
        let (_, stamp) = Some(self.sampled).filter(|(then, _)| then.elapsed() >= SAMPLE_EVERY)?;
        let samples = self.device.process_utilization_stats(stamp);
        let latest = samples.iter().flatten().map(|sample| sample.timestamp).max();
        self.sampled = (Instant::now(), latest.unwrap_or(stamp));
        match samples {
            Ok(samples) => {
                Some(samples.iter().map(|sample| (sample.pid, sample.sm_util)).collect())
            }
            // No process has run.
            Err(NvmlError::NotFound) => Some(BTreeMap::new()),
            Err(_) => None,
        }
    }
}
