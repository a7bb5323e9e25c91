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
    Lost,
}

/// Over all of the job's GPUs.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Reading {
    pub used: Bytes,
    /// For a share: memory by pid, of all jobs.
    pub processes: BTreeMap<u32, Bytes>,
    pub busy_percent: Vec<u32>,
    pub mishaps: Vec<(String, Mishap)>,
}

/// Sends readings until the supervisor closes its side, and then one more.
pub fn watch() -> anyhow::Result<()> {
    let socket = Inherited::claim().next().context("this command is for jobfence's own use")?;
    let mut supervisor = Channel::new(UnixStream::from(socket));
    let Assignment { library, uuids, is_shared } = supervisor.receive()?;
    let nvml = Nvml::builder().lib_path(library.as_os_str()).init()?;
    let mut reading = Reading::default();
    let mut cards = Vec::new();
    let mut events = nvml.create_event_set()?;
    for uuid in uuids {
        match nvml.device_by_uuid(uuid.as_str()) {
            Err(NvmlError::GpuLost) => reading.mishaps.push((uuid, Mishap::Lost)),
            device => {
                let device = device?;
                let wanted = EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR;
                // A refused registration would free the whole set.
                let offered = optional(device.supported_event_types())?
                    .unwrap_or(EventTypes::empty())
                    & wanted;
                if !offered.is_empty() {
                    events = device.register_events(offered, events)?;
                }
                cards.push((uuid, device));
            }
        }
    }
    loop {
        let is_last = sys::wait_for(&[(&supervisor, PollFlags::POLLIN)], READ_EVERY)? == [true];
        read_events(&events, &cards, &mut reading)?;
        for (uuid, device) in &cards {
            let read = if is_shared {
                processes(device).map(|found| reading.processes = found)
            } else {
                read_use(device, &mut reading)
            };
            match read {
                Err(NvmlError::GpuLost) => reading.mishaps.push((uuid.clone(), Mishap::Lost)),
                result => result?,
            }
        }
        supervisor.send(&std::mem::take(&mut reading))?;
        if is_last {
            return Ok(());
        }
    }
}

fn read_events(
    events: &EventSet,
    cards: &[(String, Device)],
    reading: &mut Reading,
) -> Result<(), NvmlError> {
    // Bounded, since a faulty program can raise them without end.
    for _ in 0..32 {
        let event = match events.wait(0) {
            // Reading the cards tells which of them is lost.
            Err(NvmlError::Timeout | NvmlError::GpuLost) => break,
            event => event?,
        };
        let mishap = match event.event_data {
            _ if event.event_type.contains(EventTypes::DOUBLE_BIT_ECC_ERROR) => {
                Mishap::UncorrectableEcc
            }
            Some(XidError::Value(xid)) => Mishap::Xid(Some(xid)),
            _ => Mishap::Xid(None),
        };
        let uuid = event.device.uuid().ok().filter(|uuid| cards.iter().any(|(own, _)| own == uuid));
        reading.mishaps.extend(uuid.map(|uuid| (uuid, mishap)));
    }
    Ok(())
}

fn read_use(device: &Device, reading: &mut Reading) -> Result<(), NvmlError> {
    reading.used.0 += device.memory_info()?.used;
    reading.busy_percent.extend(optional(device.utilization_rates())?.map(|rates| rates.gpu));
    Ok(())
}
