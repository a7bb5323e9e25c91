//! The process that watches one job's GPUs. It belongs to the job's supervisor, so it needs no
//! daemon, and a hang in it costs that job's readings only.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use nix::poll::PollFlags;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};
use serde::{Deserialize, Serialize};

use super::nvml::{optional, processes};
use crate::job::Bytes;
use crate::launch::Channel;
use crate::sys::{self, Inherited};

const READ_EVERY: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub library: PathBuf,
    pub uuids: Vec<String>,
    /// The card's own figures then say nothing about the job.
    pub is_shared: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Mishap {
    Xid(Option<u64>),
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
}

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    Reading(Reading),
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
        let device = match nvml.device_by_uuid(uuid.as_str()) {
            Ok(device) => device,
            Err(error) => return Ok(complain(uuid, "state", error)?),
        };
        let events = subscribe(&nvml, &device)
            .map(Some)
            .or_else(|error| complain(uuid, "faults", error).map(|()| None))?;
        cards.push(Watched { uuid: uuid.clone(), device, events });
    }
    loop {
        let is_last = sys::wait_for(&[(supervisor, PollFlags::POLLIN)], READ_EVERY)? == [true];
        for card in &mut cards {
            // Bounded, since a faulty program can raise events without end.
            for _ in 0..32 {
                match card.events.as_ref().map_or(Ok(None), next_mishap) {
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
        for card in &cards {
            if let Some(Err(error)) = reading
                .as_mut()
                .map(|reading| read_use(&card.device, assignment.is_shared, reading))
            {
                complain(&card.uuid, "memory", error)?;
                reading = None;
            }
        }
        reading.map(|reading| supervisor.send(&News::Reading(reading))).transpose()?;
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

fn next_mishap(events: &EventSet) -> Result<Option<Mishap>, NvmlError> {
    let event = match events.wait(0) {
        Err(NvmlError::Timeout) => return Ok(None),
        event => event?,
    };
    Ok(Some(match event.event_data {
        _ if event.event_type.contains(EventTypes::DOUBLE_BIT_ECC_ERROR) => {
            Mishap::UncorrectableEcc
        }
        Some(XidError::Value(xid)) => Mishap::Xid(Some(xid)),
        _ => Mishap::Xid(None),
    }))
}

fn read_use(device: &Device, is_shared: bool, reading: &mut Reading) -> Result<(), NvmlError> {
    if is_shared {
        // An empty answer from a card that cannot tell must not pass for "nothing in use".
        device.running_compute_processes_count()?;
        let known = |(pid, bytes): (u32, Option<Bytes>)| Some((pid, bytes?));
        reading.processes = processes(device)?
            .into_iter()
            .map(known)
            .collect::<Option<_>>()
            .ok_or(NvmlError::NotSupported)?;
    } else {
        reading.used.0 += device.memory_info()?.used;
        reading.busy_percent.extend(optional(device.utilization_rates())?.map(|rates| rates.gpu));
    }
    Ok(())
}
