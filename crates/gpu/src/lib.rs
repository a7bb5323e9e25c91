//! NVIDIA GPU support. Any NVML call can hang unkillably, so only helper processes load NVML.

mod card_use;
mod helper;
pub mod mig;
pub mod mps;
mod nvml;
mod scan;
pub mod watcher;
mod work;
pub mod xid;

pub use card_use::{Use, User};
pub use helper::Helper;
pub use nvml::work_to_stdout;
pub use scan::{Card, Fabric, GpuScan, Sensors};
pub use work::{Done, HelperError, NvmlOperation, ROLE, Work};
