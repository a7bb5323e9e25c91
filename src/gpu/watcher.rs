//! The process that watches one job's GPUs. It belongs to the job's supervisor, so it needs no
//! daemon, and a hang in it costs that job's readings only.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::poll::PollFlags;
use nvml_wrapper::bitmasks::event::EventTypes;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};
use serde::{Deserialize, Serialize};

use super::nvml::{optional, processes, wait_for_event};
use crate::job::{Bytes, Slice};
use crate::launch::Channel;
use crate::sys::{self, Inherited};

const READ_EVERY: Duration = Duration::from_millis(100);
/// The driver takes its samples of each process about this often.
const SAMPLE_EVERY: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub library: PathBuf,
    pub uuids: Vec<String>,
    pub slices: Vec<Slice>,
    /// The card's own figures then say nothing about the job.
    pub is_shared: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Mishap {
    Xid {
        number: u64,
        /// Whether it came from another job's slice.
        elsewhere: bool,
    },
    UncorrectableEcc,
    NeedsReset,
    Lost,
}

/// Over all of the job's GPUs.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Reading {
    pub used: Bytes,
    /// For a share: memory by pid, of all jobs.
    pub processes: BTreeMap<u32, Bytes>,
    pub busy_percent: Vec<u32>,
    /// For a share, now and then: the same by pid, of all jobs.
    pub busy_percent_by_pid: Option<BTreeMap<u32, u32>>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    Reading(Reading),
    NoReading,
    /// Sent at once and by itself: after a fault, the next NVML call may never return.
    Mishap {
        uuid: String,
        mishap: Mishap,
    },
    /// Something that cannot be watched.
    Gap(String),
}

struct Watched<'nvml> {
    uuid: String,
    device: Device<'nvml>,
    /// The job's slices of it, by GPU instance.
    slices: BTreeMap<u32, Device<'nvml>>,
    /// When the processes were last sampled, by our clock and by the driver's.
    sampled: (Instant, u64),
    /// One set for each card, so that no further call is needed to tell whose an event is.
    events: Option<EventSet<'nvml>>,
}

/// Sends news until the supervisor closes its side, and then one more round.
pub fn watch() -> anyhow::Result<()> {
    let socket = Inherited::claim().next().context("this command is for jobfence's own use")?;
    let mut supervisor = Channel::new(UnixStream::from(socket));
    let assignment = supervisor.receive()?;
    follow(&assignment, &supervisor).inspect_err(|error| {
        supervisor.offer(&News::Gap(format!("the GPU watcher failed: {error}")));
    })
}

fn follow(assignment: &Assignment, supervisor: &Channel) -> anyhow::Result<()> {
    let nvml = Nvml::builder().lib_path(assignment.library.as_os_str()).init()?;
    let complain = |uuid: &str, what: &str, error: NvmlError| {
        let mishap = |mishap| News::Mishap { uuid: uuid.to_owned(), mishap };
        supervisor.send(&match error {
            NvmlError::GpuLost => mishap(Mishap::Lost),
            NvmlError::ResetRequired => mishap(Mishap::NeedsReset),
            error => News::Gap(format!("the {what} of {uuid} could not be watched: {error}")),
        })
    };
    let mut cards = Vec::new();
    for uuid in &assignment.uuids {
        let own = assignment.slices.iter().filter(|slice| slice.spot.gpu == *uuid);
        let slices = own.map(|slice| {
            nvml.device_by_uuid(&*slice.uuid).map(|device| (slice.gpu_instance, device))
        });
        let (device, slices) = match nvml
            .device_by_uuid(&**uuid)
            .and_then(|device| Ok((device, slices.collect::<Result<_, _>>()?)))
        {
            Ok(found) => found,
            Err(error) => return Ok(complain(uuid, "state", error)?),
        };
        let events = subscribe(&nvml, &device)
            .map(Some)
            .or_else(|error| complain(uuid, "faults", error).map(|()| None))?;
        cards.push(Watched {
            uuid: uuid.clone(),
            device,
            slices,
            sampled: (Instant::now(), 0),
            events,
        });
    }
    // The job waits for the first reading.
    let mut pause = Duration::ZERO;
    loop {
        let is_last = sys::wait_for(&[(supervisor, PollFlags::POLLIN)], pause)? == [true];
        pause = READ_EVERY;
        for card in &mut cards {
            // Bounded, since a faulty program can raise events without end.
            for _ in 0..32 {
                match card.next_mishap() {
                    Ok(Some(mishap)) => {
                        supervisor.send(&News::Mishap { uuid: card.uuid.clone(), mishap })?
                    }
                    Ok(None) => break,
                    Err(error) => {
                        complain(&card.uuid, "faults", error).map(|()| card.events = None)?
                    }
                }
            }
        }
        let mut reading = Some(Reading::default());
        for card in &mut cards {
            if let Some(Err(error)) =
                reading.as_mut().map(|reading| card.read(assignment.is_shared, reading))
            {
                complain(&card.uuid, "memory", error)?;
                reading = None;
            }
        }
        supervisor.send(&reading.map_or(News::NoReading, News::Reading))?;
        if is_last {
            return Ok(());
        }
    }
}

fn subscribe<'nvml>(
    nvml: &'nvml Nvml,
    device: &Device<'nvml>,
) -> Result<EventSet<'nvml>, NvmlError> {
    let wanted = EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR;
    // Asking for one that the card lacks would lose the other too.
    let offered = device.supported_event_types()? & wanted;
    device.register_events(offered, nvml.create_event_set()?).map_err(|failure| failure.error)
}

impl Watched<'_> {
    fn next_mishap(&self) -> Result<Option<Mishap>, NvmlError> {
        const NO_INSTANCE: u32 = u32::MAX;
        let event =
            match self.events.as_ref().map(|events| wait_for_event(self.device.nvml(), events)) {
                None | Some(Err(NvmlError::Timeout)) => return Ok(None),
                Some(event) => event?,
            };
        if event.eventType & EventTypes::DOUBLE_BIT_ECC_ERROR.bits() != 0 {
            return Ok(Some(Mishap::UncorrectableEcc));
        }
        let elsewhere = !self.slices.is_empty()
            && event.gpuInstanceId != NO_INSTANCE
            && !self.slices.contains_key(&event.gpuInstanceId);
        Ok(Some(Mishap::Xid { number: event.eventData, elsewhere }))
    }

    fn read(&mut self, is_shared: bool, reading: &mut Reading) -> Result<(), NvmlError> {
        if is_shared {
            // An empty answer from a card that cannot tell must not pass for "nothing in use".
            self.device.running_compute_processes_count()?;
            let known = |(pid, bytes): (u32, Option<Bytes>)| Some((pid, bytes?));
            let all: Option<_> = processes(&self.device)?.into_iter().map(known).collect();
            reading.processes = all.ok_or(NvmlError::NotSupported)?;
            reading.busy_percent_by_pid = self.sample_processes();
        } else if self.slices.is_empty() {
            reading.used.0 += self.device.memory_info()?.used;
            reading
                .busy_percent
                .extend(optional(self.device.utilization_rates())?.map(|rates| rates.gpu));
        }
        for slice in self.slices.values() {
            reading.used.0 += slice.memory_info()?.used;
        }
        Ok(())
    }

    /// A failure here must not cost the reading, which is what holds the limit.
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
