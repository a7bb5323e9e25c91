//! The GPU helper's requests and replies. Both sides are the same binary, so the format has no version.

use std::fmt::Display;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use jobfence_types::{Bytes, Gpu, Spot, config};

pub const ROLE: &str = "gpu-helper";

#[derive(Serialize, Deserialize)]
pub enum Work {
    /// The reply is a `GpuScan`.
    GpuScan(ScanOptions),
    /// The reply is a `Done` for each operation. `cards` has the cards that the operations name.
    Operations { cards: Vec<Gpu>, operations: Vec<NvmlOperation> },
}

#[derive(Serialize, Deserialize)]
pub struct ScanOptions {
    /// A temporary cgroup to create, on which to test the driver's memory limit.
    pub probe: Option<PathBuf>,
    pub mps_control: Option<PathBuf>,
    /// The UUIDs of cards to skip. A failed card can hang every call, and so block the scan of all others.
    pub skipped: Vec<String>,
    pub tolerated_programs: Vec<String>,
    pub requires_fabric: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NvmlOperation {
    CreateSlice(Spot),
    /// Also succeeds if the slice does not exist.
    Destroy(Spot),
    SetMigMode {
        gpu: String,
        enabled: bool,
    },
    /// Sets the driver's memory limit on a cgroup and reads it back. `None` clears the limit.
    Limit {
        gpu: String,
        cgroup: PathBuf,
        limit: Option<Bytes>,
        /// Whether that much is kept from eviction too. The limit must then be cleared before the cgroup is removed.
        reserves: bool,
    },
}

pub type Done = Result<(), HelperError>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HelperError {
    pub reason: String,
    /// Whether the failed operation is known to have changed nothing.
    pub left_nothing: bool,
}

impl Work {
    pub fn command(&self, config: &config::Gpu) -> io::Result<Command> {
        let mut command = Command::new("/proc/self/exe");
        let order = serde_json::to_string(&(self, config.timeout))?;
        command.arg0("jobfence").arg(ROLE).arg(&config.nvml_library).arg(order);
        Ok(command)
    }

    /// Parses the helper's reply, which is the last line of its output, since the driver may print too.
    pub fn answer<T: DeserializeOwned>(
        output: &str,
        ending: impl Display,
    ) -> Result<T, HelperError> {
        match serde_json::from_str::<Result<T, String>>(
            output.lines().next_back().unwrap_or_default(),
        ) {
            // The helper replies with an error only before its first operation.
            Ok(answer) => answer.map_err(|reason| HelperError { reason, left_nothing: true }),
            Err(_) => Err(HelperError {
                reason: format!("the GPU helper crashed ({ending})"),
                left_nothing: false,
            }),
        }
    }
}
