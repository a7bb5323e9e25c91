//! The survey helper's side.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::anyhow;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Card, MOST_USED_WHEN_IDLE, Survey};
use crate::job::{Bytes, CpuSet, Gpu};

pub fn survey_to_stdout(library: &OsStr) -> anyhow::Result<()> {
    let nvml = Nvml::builder().lib_path(library).init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => {
            anyhow!("{} cannot be loaded, so there seems to be no NVIDIA driver", library.display())
        }
        error => anyhow!("NVML does not start: {error}"),
    })?;
    let mut survey = Survey {
        driver_version: nvml.sys_driver_version()?,
        library: loaded_path().unwrap_or_else(|| library.into()),
        cards: Vec::new(),
        failures: Vec::new(),
    };
    for index in 0..nvml.device_count()? {
        // One card that has fallen off the bus must not hide the others.
        match nvml.device_by_index(index).and_then(|device| read_card(&device)) {
            Ok(card) => survey.cards.push(card),
            Err(error) => survey
                .failures
                .push(format!("the GPU at NVML index {index} cannot be read: {error}")),
        }
    }
    Ok(serde_json::to_writer(std::io::stdout(), &survey)?)
}

fn loaded_path() -> Option<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains("/libnvidia-ml.so"))?;
    Some(line[line.find('/')?..].into())
}

fn read_card(device: &Device) -> Result<Card, NvmlError> {
    let (memory, pci) = (device.memory_info()?, device.pci_info()?);
    let function = pci.bus_id.rsplit_once('.').map_or("0", |(_, function)| function);
    let mask =
        optional(device.cpu_affinity(usize::from(CpuSet::CAPACITY) / 64))?.unwrap_or_default();
    let is_near =
        |cpu: &u16| mask.get(usize::from(cpu / 64)).is_some_and(|word| word >> (cpu % 64) & 1 == 1);
    let in_mig_mode = optional(device.mig_mode())?.is_some_and(|mode| mode.current != 0);
    Ok(Card {
        gpu: Gpu {
            uuid: device.uuid()?,
            name: device.name()?,
            minor: device.minor_number()?,
            pci_address: format!(
                "{:04x}:{:02x}:{:02x}.{function}",
                pci.domain, pci.bus, pci.device
            ),
            memory_bytes: Bytes(memory.total),
            usable_memory_bytes: Bytes(
                memory.total.saturating_sub(memory.reserved + MOST_USED_WHEN_IDLE.0),
            ),
            near_cpus: (0..CpuSet::CAPACITY).filter(is_near).collect(),
        },
        in_mig_mode,
        uncorrected_ecc_errors: optional(
            device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile),
        )?
        .unwrap_or(0),
        used: Bytes(memory.used),
        processes: if in_mig_mode { BTreeMap::new() } else { processes(device)? },
        used_by_jobs: Bytes(0),
    })
}

/// A process may be on any of three lists, or on several.
pub(super) fn processes(device: &Device) -> Result<BTreeMap<u32, Option<Bytes>>, NvmlError> {
    let mut processes = BTreeMap::new();
    for list in [
        Device::running_compute_processes,
        Device::mps_running_compute_processes,
        Device::running_graphics_processes,
    ] {
        let mut found = list(device);
        // The list can grow between the call that counts it and the one that reads it.
        for _ in 0..5 {
            if matches!(found, Err(NvmlError::InsufficientSize(_))) {
                found = list(device);
            }
        }
        for process in optional(found)?.into_iter().flatten() {
            let known: &mut Option<Bytes> = processes.entry(process.pid).or_default();
            if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory {
                *known = Some(Bytes(bytes)).max(*known);
            }
        }
    }
    Ok(processes)
}

/// For what some cards or older drivers lack.
pub(super) fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) => Ok(None),
        result => result.map(Some),
    }
}
