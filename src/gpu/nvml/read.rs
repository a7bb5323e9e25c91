//! The survey: reading every card.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use nvml_wrapper::enum_wrappers::device::{
    ComputeMode, EccCounter, MemoryError, TemperatureSensor,
};
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, Nvml};

use super::chores::{self, is_in_mig_mode};
use super::optional;
use super::raw::{self, GpuInstance};
use crate::gpu::mig::{Instance, Mig};
use crate::gpu::survey::MOST_USED_WHEN_IDLE;
use crate::gpu::{Card, Sensors, Survey, Use, mps};
use crate::job::{Bytes, CpuSet, Gpu, Level, Slice, Spot};

const REMAP_FAILED: FieldId = FieldId(145);
const RECOVERY_ACTION: FieldId = FieldId(230);

pub fn survey(
    nvml: &Nvml,
    library: &OsStr,
    probe: Option<&Path>,
    mps_control: Option<&Path>,
    skipped: &[String],
) -> anyhow::Result<Survey> {
    let mut survey = Survey {
        driver_version: nvml.sys_driver_version()?,
        library: loaded_path().unwrap_or_else(|| library.into()),
        mps_control: mps_control.and_then(mps::find),
        cards: Vec::new(),
        failures: Vec::new(),
    };
    // A helper that was killed may have left it.
    let probe = probe.filter(|probe| probe.exists() || fs::create_dir(probe).is_ok());
    for index in 0..nvml.device_count()? {
        // One card that has fallen off the bus must not hide the others.
        let read = |device: Device| {
            (!skipped.contains(&device.uuid()?))
                .then(|| read_card(&device, index, probe))
                .transpose()
        };
        match nvml.device_by_index(index).and_then(read) {
            Ok(card) => survey.cards.extend(card),
            Err(error) => survey
                .failures
                .push(format!("the GPU at NVML index {index} cannot be read: {error}")),
        }
    }
    probe.map(fs::remove_dir).transpose()?;
    Ok(survey)
}

fn loaded_path() -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains("/libnvidia-ml.so"))?;
    Some(line[line.find('/')?..].into())
}

fn read_card(device: &Device, index: u32, probe: Option<&Path>) -> Result<Card, NvmlError> {
    let (memory, pci) = (device.memory_info()?, device.pci_info()?);
    let function = pci.bus_id.rsplit_once('.').map_or("0", |(_, function)| function);
    let mask =
        optional(device.cpu_affinity(usize::from(CpuSet::CAPACITY) / 64))?.unwrap_or_default();
    let is_near =
        |cpu: &u16| mask.get(usize::from(cpu / 64)).is_some_and(|word| word >> (cpu % 64) & 1 == 1);
    let uuid = device.uuid()?;
    let mig = is_in_mig_mode(device)?.then(|| read_mig(device, &uuid)).transpose()?;
    let compute_mode = optional(device.compute_mode())?.unwrap_or(ComputeMode::Default);
    // In an exclusive mode, one share's MPS server would lock out the next.
    let is_shareable = mig.is_none() && compute_mode == ComputeMode::Default;
    let fault = fault(device)?;
    let is_prohibited = compute_mode == ComputeMode::Prohibited;
    Ok(Card {
        index,
        sensors: read_sensors(device, fault.is_none()),
        gpu: Gpu {
            uuid,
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
            share_level: if is_shareable { share_level(device, probe) } else { Level::None },
        },
        ailment: fault.or(is_prohibited.then(|| "its compute mode is Prohibited".to_owned())),
        in_use: if mig.is_some() {
            Use { memory: Bytes(memory.used), ..Use::default() }
        } else {
            read_use(device)?
        },
        mig,
    })
}

/// A sensor that fails is no reason to lose the card.
fn read_sensors(device: &Device, is_healthy: bool) -> Sensors {
    let errors = |kind| device.total_ecc_errors(kind, EccCounter::Volatile).ok();
    Sensors {
        is_healthy,
        utilization: device.utilization_rates().ok().map(|rates| f64::from(rates.gpu) / 100.0),
        celsius: device.temperature(TemperatureSensor::Gpu).ok(),
        watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
        corrected_ecc_errors: errors(MemoryError::Corrected),
        uncorrected_ecc_errors: errors(MemoryError::Uncorrected),
    }
}

/// Only setting a limit tells: before that, some drivers deny that they can.
fn share_level(device: &Device, probe: Option<&Path>) -> Level {
    let holds = probe.is_some_and(|probe| {
        let set = chores::set_limit(device, probe, Some(Bytes::mib(64)));
        set.and(chores::set_limit(device, probe, None)).is_ok()
    });
    if holds { Level::Kernel } else { Level::Watched }
}

fn fault(device: &Device) -> Result<Option<String>, NvmlError> {
    let errors = optional(device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile))?;
    let fields =
        optional(device.field_values_for(&[REMAP_FAILED, RECOVERY_ACTION]))?.unwrap_or_default();
    // A driver that does not know a field has an error in its place.
    let is_set = |index: usize| match fields
        .get(index)
        .and_then(|field| field.as_ref().ok()?.value.as_ref().ok())
    {
        Some(SampleValue::U32(value)) => *value != 0,
        Some(SampleValue::U64(value)) => *value != 0,
        _ => false,
    };
    let ailments = [
        (errors > Some(0), "it has had an uncorrectable ECC error, and needs a reset"),
        (is_set(0), "a bad row of its memory could not be remapped"),
        (is_set(1), "the driver asks for a reset or a reboot; see `nvidia-smi -q`"),
    ];
    Ok(ailments.into_iter().find(|(has, _)| *has).map(|(_, text)| text.to_owned()))
}

fn read_use(device: &Device) -> Result<Use, NvmlError> {
    // Memory first: a process that allocates in between is then not taken for a leak.
    let memory = Bytes(device.memory_info()?.used);
    Ok(Use { memory, processes: processes(device)?, ..Use::default() })
}

fn read_mig(card: &Device, uuid: &str) -> Result<Mig, NvmlError> {
    let mut devices = Vec::new();
    for index in 0..card.mig_device_count()? {
        match card.mig_device_by_index(index) {
            Err(NvmlError::NotFound) => {}
            device => {
                devices.push(device.and_then(|device| Ok((raw::instance_ids(&device)?, device)))?)
            }
        }
    }
    let (profiles, mut instances) = (raw::profiles(card)?, Vec::new());
    for profile in &profiles {
        for instance in GpuInstance::all(card, profile.id)? {
            let (gpu_instance, start) = instance.id_and_start()?;
            let spot = Spot { gpu: uuid.to_owned(), profile_id: profile.id, start };
            let own: Vec<_> = devices.iter().filter(|((id, _), _)| *id == gpu_instance).collect();
            let [((_, compute_instance), device)] = own[..] else {
                instances.push(Instance { spot, slice: None, in_use: Use::default() });
                continue;
            };
            let slice = Slice {
                uuid: device.uuid()?,
                profile: profile.name.clone(),
                memory_bytes: profile.memory,
                spot: spot.clone(),
                gpu_instance,
                compute_instance: *compute_instance,
            };
            // An idle A100 shows about 36 MiB for each seventh of the card.
            let in_use =
                Use { overhead: Bytes::mib(48 * u64::from(profile.size)), ..read_use(device)? };
            instances.push(Instance { spot, slice: Some(slice), in_use });
        }
    }
    instances.sort_by_key(|instance| instance.spot.start);
    Ok(Mig { profiles, instances })
}

/// A process may be on any of three lists, or on several.
pub fn processes(device: &Device) -> Result<BTreeMap<u32, Option<Bytes>>, NvmlError> {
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
