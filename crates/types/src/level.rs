//! Enforcement levels: how strongly each of a job's limits is enforced.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::value::display_as_json;

/// How strongly a limit is held, weakest first.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// Not limited.
    #[default]
    None,
    /// The excess is seen by sampling, and then stopped.
    Watched,
    /// The kernel refuses the excess.
    Kernel,
    /// Nothing is shared.
    Hardware,
}
display_as_json!(Level);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Enforcement {
    pub memory: Level,
    pub cpu: Level,
    pub pids: Level,
    pub io: Level,
    /// Whether the job is kept from the GPUs that are not its own.
    pub devices: Level,
    /// Whether others are kept from the job's GPUs.
    #[serde(default)]
    pub gpu: Level,
    /// How the limit on disk scratch is enforced, where that scratch and `/dev/shm` are private to the job.
    #[serde(default)]
    pub scratch: Level,
    /// Whether the job's signals reach only its own processes.
    #[serde(default)]
    pub signals: Level,
}

impl Enforcement {
    pub fn needs_sampling(&self) -> bool {
        [self.memory, self.cpu, self.pids].contains(&Level::Watched)
    }
}

impl fmt::Display for Enforcement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { memory, cpu, pids, io, devices, gpu, scratch, signals } = self;
        write!(
            f,
            "memory {memory}, cpu {cpu}, pids {pids}, io {io}, devices {devices}, scratch {scratch}, signals {signals}"
        )?;
        if *gpu == Level::None { Ok(()) } else { write!(f, ", gpu {gpu}") }
    }
}
