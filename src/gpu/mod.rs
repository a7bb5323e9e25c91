//! NVIDIA GPU support. Any NVML call can hang unkillably, so only helper processes load NVML.

mod helper;
pub mod mig;
mod monitor;
pub mod mps;
mod nvml;
mod scan;
mod watcher;
mod work;
mod xid;

pub use helper::Helper;
pub use monitor::{Monitor, WATCH_ROLE};
pub use nvml::work_to_stdout;
pub use scan::{Card, Fabric, GpuScan, Sensors, Use, User};
pub use watcher::watch;
pub use work::{Done, HelperError, NvmlOperation, ROLE, Work};
