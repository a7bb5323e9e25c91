//! Reads which processes use a card or a slice, and how much of its memory.

use std::collections::BTreeMap;
use std::fs;

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::{MemoryInfo, ProcessInfo};

use super::calls::optional;
use crate::{Use, User};
use jobfence_types::Bytes;

/// Vulkan puts desktop programs on the compute list too. A real compute process holds more memory than this.
const MAX_WINDOW_MEMORY: Bytes = Bytes::mib(512);

/// A process's entries in NVML's process lists, merged.
#[derive(Default)]
pub struct Listed {
    pub memory: Option<Bytes>,
    pub gpu_instance: Option<u32>,
    computes: bool,
    draws: bool,
}

/// Computed from `free`, since `nvml.h` says that `used` includes reserved memory but drivers exclude it.
pub fn used(memory: &MemoryInfo) -> Bytes {
    Bytes(memory.total.saturating_sub(memory.free).saturating_sub(memory.reserved))
}

pub fn read_use(device: &Device, tolerated_programs: &[String]) -> Result<Use, NvmlError> {
    // Memory first: a process that allocates in between is then not taken for a leak.
    let memory = optional(device.memory_info())?.as_ref().map(used).unwrap_or_default();
    let user = |(pid, process): (u32, Listed)| {
        let is_small = process.memory.is_some_and(|bytes| bytes < MAX_WINDOW_MEMORY);
        let is_desktop = process.draws && (!process.computes || is_small);
        let is_tolerated = is_desktop || runs_one_of(pid, tolerated_programs);
        (pid, User { memory: process.memory, is_tolerated })
    };
    Ok(Use {
        memory,
        processes: processes(device)?.into_iter().map(user).collect(),
        ..Use::default()
    })
}

fn runs_one_of(pid: u32, programs: &[String]) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|path| {
        // The path ends in " (deleted)" if an upgrade replaced the running program's file.
        let path = path.to_string_lossy();
        let path = std::path::Path::new(path.trim_end_matches(" (deleted)"));
        programs.iter().any(|program| path.ends_with(program))
    })
}

/// A process may be on any of three lists, or on several.
pub fn processes(device: &Device) -> Result<BTreeMap<u32, Listed>, NvmlError> {
    let lists = [
        (false, list(|| device.running_compute_processes())?),
        (false, list(|| device.mps_running_compute_processes())?),
        (true, list(|| device.running_graphics_processes())?),
    ];
    let mut processes = BTreeMap::new();
    for (is_graphics, found) in lists {
        for process in found {
            let known: &mut Listed = processes.entry(process.pid).or_default();
            if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory {
                known.memory = Some(Bytes(bytes)).max(known.memory);
            }
            known.gpu_instance = known.gpu_instance.or(process.gpu_instance_id);
            known.draws |= is_graphics;
            known.computes |= !is_graphics;
        }
    }
    Ok(processes)
}

fn list(
    ask: impl Fn() -> Result<Vec<ProcessInfo>, NvmlError>,
) -> Result<Vec<ProcessInfo>, NvmlError> {
    let mut found = ask();
    // The list can grow between the call that counts it and the one that reads it.
    for _ in 0..5 {
        if matches!(found, Err(NvmlError::InsufficientSize(_))) {
            found = ask();
        }
    }
    Ok(optional(found)?.unwrap_or_default())
}
