//! What NVML said at one moment.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::mig::Mig;
use crate::job::{Bytes, Gpu};

/// An idle card shows a few MiB in use, and a CUDA context takes some hundreds.
pub(super) const MOST_USED_WHEN_IDLE: Bytes = Bytes::mib(128);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    pub driver_version: String,
    /// The file that was loaded. A supervisor has no `LD_LIBRARY_PATH` with which to find it.
    pub library: PathBuf,
    /// `None` if MPS is not installed, or not wanted.
    pub mps_control: Option<PathBuf>,
    pub cards: Vec<Card>,
    /// Why each card that is missing from `cards` could not be read.
    pub failures: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    pub gpu: Gpu,
    /// In NVML's order.
    pub index: u32,
    pub sensors: Sensors,
    /// `Some` in MIG mode.
    pub mig: Option<Mig>,
    /// What the card itself says is wrong with it.
    pub ailment: Option<String>,
    pub in_use: Use,
}

/// Null for what the card does not tell.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Sensors {
    /// False once it has failed, or is missing.
    pub is_healthy: bool,
    /// From 0 to 1. Null in MIG mode.
    pub utilization: Option<f64>,
    pub celsius: Option<u32>,
    pub watts: Option<f64>,
    /// Since the driver was loaded.
    pub corrected_ecc_errors: Option<u64>,
    pub uncorrected_ecc_errors: Option<u64>,
}

/// Of a card, or of a slice.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Use {
    pub memory: Bytes,
    /// Memory by pid, where the driver tells it.
    pub processes: BTreeMap<u32, Option<Bytes>>,
    /// The part of `memory` that its jobs account for.
    #[serde(skip)]
    pub by_jobs: Bytes,
    /// What a slice shows in use, beyond what an idle card does, while nothing runs on it.
    pub overhead: Bytes,
}

impl Card {
    /// Why no further job may use any part of it.
    pub fn obstacle(&self) -> Option<String> {
        self.ailment.clone().or_else(|| self.in_use.obstacle().filter(|_| self.mig.is_none()))
    }
}

impl Use {
    /// Leaves only the processes that are not in its jobs.
    pub fn discount(&mut self, is_a_jobs: impl Fn(u32) -> bool) {
        let own = self.processes.extract_if(.., |pid, _| is_a_jobs(*pid));
        self.by_jobs = Bytes(own.filter_map(|(_, bytes)| Some(bytes?.0)).sum());
    }

    pub fn obstacle(&self) -> Option<String> {
        if let Some(pid) = self.processes.keys().next() {
            return Some(format!("pid {pid}, which is in no job of this GPU, is using it"));
        }
        let stray = Bytes(self.memory.0.saturating_sub(self.by_jobs.0));
        (stray.0 > MOST_USED_WHEN_IDLE.0 + self.overhead.0)
            .then(|| format!("{stray} of its memory is still in use"))
    }
}
