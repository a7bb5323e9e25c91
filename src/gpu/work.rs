//! What the helper is asked, and what it answers. Both sides are one binary, so this has no version.

use std::fmt::Display;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config;
use crate::job::{Bytes, Gpu, Spot};

pub const ROLE: &str = "gpu-helper";

#[derive(Serialize, Deserialize)]
pub enum Work {
    /// Answered by a `GpuScan`.
    GpuScan(ScanOptions),
    /// Answered by a `Done` for each. `cards` has those that the operations name.
    Operations { cards: Vec<Gpu>, operations: Vec<NvmlOperation> },
}

#[derive(Serialize, Deserialize)]
pub struct ScanOptions {
    /// A cgroup to make for a moment, on which to try the driver's memory limit.
    pub probe: Option<PathBuf>,
    pub mps_control: Option<PathBuf>,
    /// By UUID. A card that has failed can hang each call, and so hide all others.
    pub skipped: Vec<String>,
    pub tolerated_programs: Vec<String>,
    pub requires_fabric: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NvmlOperation {
    CreateSlice(Spot),
    /// Succeeds too if nothing is there.
    Destroy(Spot),
    SetMigMode {
        gpu: String,
        enabled: bool,
    },
    /// Sets the driver's limit on a cgroup and reads it back or, without one, clears it.
    Limit {
        gpu: String,
        cgroup: PathBuf,
        limit: Option<Bytes>,
    },
}

pub type Done = Result<(), HelperError>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HelperError {
    pub reason: String,
    /// Whether all is known to be as it was before.
    pub left_nothing: bool,
}

impl Work {
    pub fn command(&self, config: &config::Gpu) -> io::Result<Command> {
        let mut command = Command::new("/proc/self/exe");
        let order = serde_json::to_string(&(self, config.timeout))?;
        command.arg0("jobfence").arg(ROLE).arg(&config.nvml_library).arg(order);
        Ok(command)
    }

    /// The answer is the last line, since the driver may print too.
    pub fn answer<T: DeserializeOwned>(
        output: &str,
        ending: impl Display,
    ) -> Result<T, HelperError> {
        match serde_json::from_str::<Result<T, String>>(
            output.lines().next_back().unwrap_or_default(),
        ) {
            // It gives up only before its first operation.
            Ok(answer) => answer.map_err(|reason| HelperError { reason, left_nothing: true }),
            Err(_) => Err(HelperError {
                reason: format!("the GPU helper crashed ({ending})"),
                left_nothing: false,
            }),
        }
    }
}
