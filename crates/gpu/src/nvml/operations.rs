//! The NVML operations that change a card: MIG mode, MIG slices and cgroup memory limits.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper::{Device, Nvml};

use super::calls::{find, optional};
use super::raw::{self, GpuInstance};
use crate::{Done, HelperError, NvmlOperation};
use jobfence_types::{Bytes, Gpu, Spot};

/// `NVML_ERROR_INSUFFICIENT_RESOURCES`, for which `nvml-wrapper` has no variant.
const INSUFFICIENT_RESOURCES: u32 = 23;

pub fn carry_out(nvml: &Nvml, cards: &[Gpu], operation: &NvmlOperation) -> Done {
    let card = |uuid: &str| {
        let gpu = cards.iter().find(|gpu| gpu.uuid == uuid).ok_or(NvmlError::NotFound);
        gpu.and_then(|gpu| find(nvml, gpu)).context("cannot find the card")
    };
    let mut left_nothing = true;
    let done = match operation {
        NvmlOperation::CreateSlice(spot) => {
            card(&spot.gpu).and_then(|card| create_slice(&card, spot, &mut left_nothing))
        }
        NvmlOperation::Destroy(spot) => card(&spot.gpu).and_then(|card| destroy(&card, spot)),
        NvmlOperation::SetMigMode { gpu, enabled } => {
            card(gpu).and_then(|card| set_mig_mode(&card, *enabled))
        }
        NvmlOperation::Limit { gpu, cgroup, limit, reserves } => {
            card(gpu).and_then(|card| set_limit(&card, cgroup, *limit, *reserves))
        }
    };
    done.map_err(|error| HelperError { reason: format!("{error:#}"), left_nothing })
}

fn create_slice(card: &Device, spot: &Spot, left_nothing: &mut bool) -> anyhow::Result<()> {
    let profiles = raw::profiles(card).context("cannot list the profiles")?;
    let profile = profiles.iter().find(|profile| profile.id == spot.profile_id);
    let made = GpuInstance::create(card, profile.context("the profile is gone")?, spot.start);
    let instance = made.map_err(|error| match error {
        NvmlError::UnexpectedVariant(INSUFFICIENT_RESOURCES) => anyhow!("its place is taken"),
        error => {
            // After an error such as a timeout, the instance may have been created anyway.
            *left_nothing = false;
            anyhow!("cannot create the GPU instance: {error}")
        }
    })?;
    let filled = instance.fill().context("cannot create the compute instance");
    if filled.is_err() {
        *left_nothing = instance.destroy().is_ok();
    }
    filled
}

fn destroy(card: &Device, spot: &Spot) -> anyhow::Result<()> {
    if !is_in_mig_mode(card)? {
        return Ok(());
    }
    for instance in GpuInstance::all(card, spot.profile_id)? {
        if instance.id_and_start()?.1 == spot.start {
            return Ok(instance.destroy()?);
        }
    }
    Ok(())
}

pub fn is_in_mig_mode(device: &Device) -> Result<bool, NvmlError> {
    Ok(optional(device.mig_mode())?.is_some_and(|mode| mode.current != 0))
}

fn set_mig_mode(card: &Device, enabled: bool) -> anyhow::Result<()> {
    let activation = card.set_mig_mode(enabled).map_err(|error| match error {
        NvmlError::NotSupported => anyhow!("the card has no MIG mode"),
        error => error.into(),
    })?;
    let pending = "the change is pending until the card is reset (`nvidia-smi --gpu-reset`) or the node reboots";
    if let Err(error) = nvml_try(activation) {
        bail!("{pending}: {error}");
    }
    ensure!(is_in_mig_mode(card)? == enabled, "{pending}");
    Ok(())
}

pub fn set_limit(
    card: &Device,
    cgroup: &Path,
    limit: Option<Bytes>,
    reserves: bool,
) -> anyhow::Result<()> {
    let name = CString::new(cgroup.as_os_str().as_bytes())?;
    let Some(Bytes(limit)) = limit else {
        return Ok(raw::set_memory_limits(card, &name, (0, u64::MAX))?);
    };
    // Memory above the soft limit could be evicted.
    raw::set_memory_limits(card, &name, (if reserves { limit } else { 0 }, limit))?;
    let (_, found) = raw::memory_limits(card, &name).context("cannot read it back")?;
    ensure!(found == limit, "it reads {found} bytes afterwards, not {limit}");
    Ok(())
}
