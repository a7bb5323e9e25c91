//! Helpers that all NVML calls share.

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use jobfence_types::Gpu;

/// Finds a card by PCI address, since a lookup by UUID fails once any card is lost, and initialises the other cards.
pub fn find<'nvml>(nvml: &'nvml Nvml, gpu: &Gpu) -> Result<Device<'nvml>, NvmlError> {
    let device = nvml.device_by_pci_bus_id(&*gpu.pci_address)?;
    if device.uuid()? == gpu.uuid { Ok(device) } else { Err(NvmlError::NotFound) }
}

/// Maps "not supported" errors to `None`, for calls that some cards or older drivers lack.
pub fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(
            NvmlError::NotSupported
            | NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound,
        ) => Ok(None),
        result => result.map(Some),
    }
}
