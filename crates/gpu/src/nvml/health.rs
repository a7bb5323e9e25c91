//! Reads a card's sensors, faults and NVLink fabric state.

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_STATE_COMPLETED, NVML_GPU_FABRIC_STATE_NOT_SUPPORTED,
};

use super::calls::optional;
use super::raw;
use crate::xid::Recovery;
use crate::{Fabric, Sensors};

const REMAP_FAILED: FieldId = FieldId(145);
const RECOVERY_ACTION: FieldId = FieldId(230);

/// A sensor that cannot be read gives `None`, and does not fail the card's scan.
pub fn sensors(device: &Device, is_healthy: bool) -> Sensors {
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

/// Why the card is unfit for a new job.
pub fn fault(device: &Device) -> Result<Option<&'static str>, NvmlError> {
    Ok(if has_uncorrected_errors(device)? {
        Some("it has had an uncorrectable ECC error, and needs a reset")
    } else if field(device, REMAP_FAILED)? > Some(0) {
        Some("a bad row of its memory could not be remapped")
    } else {
        match recovery(device)? {
            None | Some(Recovery::NotNeeded) => None,
            Some(Recovery::Elsewhere) => Some(
                "the driver asks for a reboot, or for its peer traffic to be fixed; see `nvidia-smi -q`",
            ),
            Some(_) => Some("the driver asks for a reset; see `nvidia-smi -q`"),
        }
    })
}

pub fn has_uncorrected_errors(device: &Device) -> Result<bool, NvmlError> {
    Ok(optional(device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile))? > Some(0))
}

/// `None` from a driver before 570.
pub fn recovery(device: &Device) -> Result<Option<Recovery>, NvmlError> {
    Ok(field(device, RECOVERY_ACTION)?.map(Recovery::from_nvml))
}

/// `None` if the driver does not know the field, in which case it returns an error as the value.
fn field(device: &Device, id: FieldId) -> Result<Option<u64>, NvmlError> {
    let samples = optional(device.field_values_for(&[id]))?.unwrap_or_default();
    Ok(match samples.into_iter().next().and_then(|sample| sample.ok()?.value.ok()) {
        Some(SampleValue::U32(value)) => Some(value.into()),
        Some(SampleValue::U64(value)) => Some(value),
        _ => None,
    })
}

pub fn fabric(device: &Device) -> Result<Fabric, NvmlError> {
    Ok(match optional(raw::fabric_state(device))? {
        None | Some((NVML_GPU_FABRIC_STATE_NOT_SUPPORTED, _)) => Fabric::Ready,
        Some((NVML_GPU_FABRIC_STATE_COMPLETED, status)) => match nvml_try(status) {
            Ok(()) | Err(NvmlError::NotSupported) => Fabric::Ready,
            Err(error) => Fabric::Failed(error.to_string()),
        },
        Some(_) => Fabric::Awaited,
    })
}
