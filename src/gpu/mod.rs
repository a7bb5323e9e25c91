//! NVIDIA GPUs. Any NVML call can hang beyond killing, so only a helper process loads it.

mod helper;
mod nvml;

use serde::{Deserialize, Serialize};

pub use helper::{Helper, ROLE};
pub use nvml::survey_to_stdout;

use crate::job::{Bytes, Gpu};

/// An idle card shows a few MiB in use, and a CUDA context takes some hundreds.
const MOST_USED_WHEN_IDLE: Bytes = Bytes::mib(128);

/// What NVML said at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    pub driver_version: String,
    pub cards: Vec<Card>,
    /// Why each card that is missing from `cards` could not be read.
    pub failures: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    pub gpu: Gpu,
    pub in_mig_mode: bool,
    pub used: Bytes,
    pub pids: Vec<u32>,
}

impl Card {
    /// Why the card must not be handed to a job, given that no job has it.
    pub fn obstacle(&self) -> Option<String> {
        if self.in_mig_mode {
            Some("it is in MIG mode, and only whole GPUs can be granted".to_owned())
        } else if let Some(pid) = self.pids.first() {
            Some(format!("pid {pid}, which is in no job of this GPU, is using it"))
        } else {
            (self.used > MOST_USED_WHEN_IDLE)
                .then(|| format!("{} of its memory is still in use", self.used))
        }
    }
}
