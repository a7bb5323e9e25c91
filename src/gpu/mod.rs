//! NVIDIA GPUs. Any NVML call can hang beyond killing, so only helper processes load it.

mod helper;
mod monitor;
mod nvml;
mod watcher;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use helper::{Helper, ROLE};
pub use monitor::{Monitor, WATCH_ROLE};
pub use nvml::survey_to_stdout;
pub use watcher::watch;

use crate::job::{Bytes, Gpu};

/// An idle card shows a few MiB in use, and a CUDA context takes some hundreds.
const MOST_USED_WHEN_IDLE: Bytes = Bytes::mib(128);

/// What NVML said at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    pub driver_version: String,
    /// The file that was loaded. A supervisor has no `LD_LIBRARY_PATH` with which to find it.
    pub library: PathBuf,
    pub cards: Vec<Card>,
    /// Why each card that is missing from `cards` could not be read.
    pub failures: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    pub gpu: Gpu,
    pub in_mig_mode: bool,
    /// Since the card was last reset.
    pub uncorrected_ecc_errors: u64,
    pub used: Bytes,
    /// Memory by pid, where the driver tells it.
    pub processes: BTreeMap<u32, Option<Bytes>>,
    /// The part of `used` that the card's jobs account for.
    #[serde(skip)]
    pub used_by_jobs: Bytes,
}

impl Card {
    /// Leaves only the processes that are not in the card's jobs.
    pub fn discount(&mut self, is_a_jobs: impl Fn(u32) -> bool) {
        self.used_by_jobs = Bytes(
            self.processes
                .extract_if(.., |pid, _| is_a_jobs(*pid))
                .filter_map(|(_, bytes)| Some(bytes?.0))
                .sum(),
        );
    }

    /// Why the card must not be handed to a further job.
    pub fn obstacle(&self) -> Option<String> {
        if self.in_mig_mode {
            Some("it is in MIG mode, and only whole GPUs can be granted".to_owned())
        } else if self.uncorrected_ecc_errors > 0 {
            Some("it has had an uncorrectable ECC error, and needs a reset".to_owned())
        } else if let Some(pid) = self.processes.keys().next() {
            Some(format!("pid {pid}, which is in no job of this GPU, is using it"))
        } else {
            let stray = Bytes(self.used.0.saturating_sub(self.used_by_jobs.0));
            (stray > MOST_USED_WHEN_IDLE).then(|| format!("{stray} of its memory is still in use"))
        }
    }
}
