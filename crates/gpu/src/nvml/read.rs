//! The GPU scan, which reads every card through NVML.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::PciInfo;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::NVML_NVLINK_MAX_LINKS;

use super::calls::optional;
use super::operations::{self, is_in_mig_mode};
use super::slices::read_mig;
use super::{health, usage};
use crate::card_use::MAX_USED_WHEN_IDLE;
use crate::work::ScanOptions;
use crate::{Card, Fabric, GpuScan, Use, mps};
use jobfence_types::{Bytes, CpuSet, Gpu, Level};

pub fn scan(nvml: &Nvml, library: &OsStr, options: &ScanOptions) -> anyhow::Result<GpuScan> {
    let driver_version = nvml.sys_driver_version()?;
    ensure!(
        has_working_process_lists(&driver_version),
        "driver {driver_version} does not list a card's processes rightly; install 535.104 or later"
    );
    let mut scan = GpuScan {
        driver_version,
        library: loaded_path().unwrap_or_else(|| library.into()),
        mps_control: options.mps_control.as_deref().and_then(mps::find),
        cards: Vec::new(),
        failures: Vec::new(),
    };
    // The probe cgroup may be left over from a helper that was killed.
    let probe =
        options.probe.as_deref().filter(|probe| probe.exists() || fs::create_dir(probe).is_ok());
    for index in 0..nvml.device_count()? {
        // One card that has fallen off the bus must not hide the others.
        let read = |device: Device| {
            (!options.skipped.contains(&device.uuid()?))
                .then(|| read_card(&device, index, probe, options))
                .transpose()
        };
        match nvml.device_by_index(index).and_then(read) {
            Ok(card) => scan.cards.extend(card),
            Err(error) => {
                scan.failures.push(format!("the GPU at NVML index {index} cannot be read: {error}"))
            }
        }
    }
    probe.map(fs::remove_dir).transpose()?;
    // Keep only the links to other GPUs; the rest lead to switches or CPUs.
    let cards: Vec<_> = scan.cards.iter().map(|card| card.gpu.pci_address.clone()).collect();
    for card in &mut scan.cards {
        card.gpu.nvlink_peers.retain(|peer| cards.contains(peer));
    }
    Ok(scan)
}

/// The process list calls need 510. Early 535 releases lack them, or write a larger struct than `nvml.h` declares.
fn has_working_process_lists(version: &str) -> bool {
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    !matches!(
        (numbers.next().flatten(), numbers.next().flatten()),
        (Some(..510), _) | (Some(535), Some(..104))
    )
}

fn loaded_path() -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains("/libnvidia-ml.so"))?;
    Some(line[line.find('/')?..].into())
}

fn read_card(
    device: &Device,
    index: u32,
    probe: Option<&Path>,
    options: &ScanOptions,
) -> Result<Card, NvmlError> {
    // An integrated GPU has no memory of its own.
    let memory = optional(device.memory_info())?;
    let (total, reserved) = memory.as_ref().map_or((0, 0), |it| (it.total, it.reserved));
    let uuid = device.uuid()?;
    let mig = is_in_mig_mode(device)?
        .then(|| read_mig(device, &uuid, &options.tolerated_programs))
        .transpose()?;
    let compute_mode = optional(device.compute_mode())?.unwrap_or(ComputeMode::Default);
    // In an exclusive mode, one share's MPS server would lock out the next.
    let is_shareable = mig.is_none() && compute_mode == ComputeMode::Default && memory.is_some();
    let gpu = Gpu {
        uuid,
        name: device.name()?,
        minor: device.minor_number()?,
        index: Some(index),
        pci_address: sysfs_address(&device.pci_info()?),
        memory_bytes: Bytes(total),
        usable_memory_bytes: Bytes(total.saturating_sub(reserved + MAX_USED_WHEN_IDLE.0)),
        near_cpus: near_cpus(device)?,
        numa_node: numa_node(device)?,
        nvlink_peers: nvlink_peers(device),
        share_level: if is_shareable { share_level(device, probe) } else { Level::None },
    };
    let in_use = match mig {
        Some(_) => {
            Use { memory: memory.as_ref().map(usage::used).unwrap_or_default(), ..Use::default() }
        }
        None => usage::read_use(device, &options.tolerated_programs)?,
    };
    let fault = health::fault(device)?;
    let prohibition =
        (compute_mode == ComputeMode::Prohibited).then_some("its compute mode is Prohibited");
    // MIG mode turns NVLink off.
    let needs_fabric = options.requires_fabric && mig.is_none();
    let mut card = Card {
        sensors: health::sensors(device, fault.is_none()),
        health_problem: fault.or(prohibition).map(str::to_owned),
        fabric: if needs_fabric { health::fabric(device)? } else { Fabric::Ready },
        gpu,
        in_use,
        mig,
    };
    let of_slices = card.mig.iter_mut().flat_map(|mig| &mut mig.instances);
    for in_use in of_slices.map(|instance| &mut instance.in_use).chain([&mut card.in_use]) {
        in_use.is_system_memory = card.gpu.has_system_memory();
    }
    Ok(card)
}

fn sysfs_address(pci: &PciInfo) -> String {
    let function = pci.bus_id.rsplit_once('.').map_or("0", |(_, function)| function);
    format!("{:04x}:{:02x}:{:02x}.{function}", pci.domain, pci.bus, pci.device)
}

fn near_cpus(device: &Device) -> Result<CpuSet, NvmlError> {
    let mask =
        optional(device.cpu_affinity(usize::from(CpuSet::CAPACITY) / 64))?.unwrap_or_default();
    let is_near =
        |cpu: &u16| mask.get(usize::from(cpu / 64)).is_some_and(|word| word >> (cpu % 64) & 1 == 1);
    Ok((0..CpuSet::CAPACITY).filter(is_near).collect())
}

fn numa_node(device: &Device) -> Result<Option<u16>, NvmlError> {
    Ok(match optional(device.numa_node_id()) {
        // `nvml.h` documents this error for a card whose node "is invalid".
        Err(NvmlError::InvalidArg) => None,
        found => found?.and_then(|node| u16::try_from(node).ok()).filter(|node| has_no_cpus(*node)),
    })
}

/// NVIDIA's mock NVML reports the node of the nearest CPUs, which must not be mistaken for HBM and denied to jobs.
fn has_no_cpus(node: u16) -> bool {
    let cpus = fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist"));
    cpus.is_ok_and(|list| list.trim().is_empty())
}

/// Links only steer placement, so one that cannot be read counts as absent.
fn nvlink_peers(device: &Device) -> Vec<String> {
    let links = (0..NVML_NVLINK_MAX_LINKS).map(|link| device.link_wrapper_for(link));
    let active = links.filter(|link| link.is_active().is_ok_and(|is_active| is_active));
    active.filter_map(|link| Some(sysfs_address(&link.remote_pci_info().ok()?))).collect()
}

/// Tests the driver's cgroup limit by setting one, since until then some drivers report it as unsupported.
fn share_level(device: &Device, probe: Option<&Path>) -> Level {
    let holds = probe.is_some_and(|probe| {
        let set = operations::set_limit(device, probe, Some(Bytes::mib(64)), true);
        set.and(operations::set_limit(device, probe, None, true)).is_ok()
    });
    if holds { Level::Kernel } else { Level::Watched }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_drivers_with_wrong_lists_are_refused() {
        for version in ["470.256.02", "535.43.02", "535.86.10", "535.98"] {
            assert!(!has_working_process_lists(version), "{version}");
        }
        for version in ["525.147.05", "535.104.05", "550.54.15", "615.71.09", "unknown"] {
            assert!(has_working_process_lists(version), "{version}");
        }
    }
}
