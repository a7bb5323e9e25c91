//! The result of a GPU scan: each card's state at one moment.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::mig::Mig;
use jobfence_types::{Bytes, Gpu};

/// An idle card shows a few MiB in use, and a CUDA context takes some hundreds.
pub(super) const MAX_USED_WHEN_IDLE: Bytes = Bytes::mib(128);
/// A display's frame buffers are listed under no process.
const MAX_UNLISTED_FOR_A_DISPLAY: Bytes = Bytes::mib(512);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuScan {
    pub driver_version: String,
    /// The path of the loaded NVML library. A supervisor has no `LD_LIBRARY_PATH` with which to find it.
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
    pub sensors: Sensors,
    /// `Some` in MIG mode.
    pub mig: Option<Mig>,
    /// The health problem that the card reports, if any.
    pub health_problem: Option<String>,
    pub fabric: Fabric,
    pub in_use: Use,
}

/// Until a card behind an NVSwitch has joined the fabric, CUDA does not start on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fabric {
    /// Also used for a card that has no fabric.
    Ready,
    Awaited,
    Failed(String),
}

/// A card's sensor readings. A value is null if the card does not report it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Sensors {
    /// False if the card has failed or is missing.
    pub is_healthy: bool,
    /// From 0 to 1. Null in MIG mode.
    pub utilization: Option<f64>,
    pub celsius: Option<u32>,
    pub watts: Option<f64>,
    /// Since the driver was loaded.
    pub corrected_ecc_errors: Option<u64>,
    pub uncorrected_ecc_errors: Option<u64>,
}

/// The memory use and the processes of a card or a slice.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Use {
    pub memory: Bytes,
    /// By pid.
    pub processes: BTreeMap<u32, User>,
    /// The part of `memory` that is used by jobs that were allocated this card or slice.
    #[serde(skip)]
    pub by_jobs: Bytes,
    /// The memory that an idle slice shows as used, beyond what an idle card shows.
    pub overhead: Bytes,
    /// Whether the GPU's memory is also system RAM. The kernel then uses it too, so `memory` does not show a leak.
    pub is_system_memory: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    /// `None` if the driver does not report it.
    pub memory: Option<Bytes>,
    /// Whether the process is a desktop program, or is listed in `gpu.tolerated_programs`.
    pub is_tolerated: bool,
}

impl Card {
    /// Why no new job may use any part of the card.
    pub fn obstacle(&self) -> Option<String> {
        self.unusable_reason().or_else(|| self.in_use.obstacle().filter(|_| self.mig.is_none()))
    }

    /// Why CUDA would fail on the card, regardless of other processes that use it.
    pub fn unusable_reason(&self) -> Option<String> {
        self.health_problem.clone().or_else(|| self.fabric.obstacle())
    }
}

impl Fabric {
    pub const AWAITED: &str =
        "it has not yet joined the NVLink fabric, which nvidia-fabricmanager sets up";

    pub fn obstacle(&self) -> Option<String> {
        match self {
            Self::Ready => None,
            Self::Awaited => Some(Self::AWAITED.to_owned()),
            Self::Failed(error) => Some(format!(
                "it could not join the NVLink fabric ({error}); see nvidia-fabricmanager's log"
            )),
        }
    }
}

impl Use {
    /// Removes the jobs' own processes from `processes`, and records their memory in `by_jobs`.
    pub fn discount(&mut self, is_a_jobs: impl Fn(u32) -> bool) {
        let own = self.processes.extract_if(.., |pid, _| is_a_jobs(*pid));
        self.by_jobs = Bytes(own.filter_map(|(_, user)| Some(user.memory?.0)).sum());
    }

    /// What a display and other tolerated programs take.
    pub fn tolerated_memory(&self) -> Bytes {
        let tolerated = || self.processes.values().filter(|user| user.is_tolerated);
        let listed: u64 = tolerated().filter_map(|user| Some(user.memory?.0)).sum();
        let unlisted = self.memory.0.saturating_sub(self.by_jobs.0 + listed + MAX_USED_WHEN_IDLE.0);
        let has_buffers = tolerated().next().is_some() && !self.is_system_memory;
        Bytes(listed + if has_buffers { unlisted.min(MAX_UNLISTED_FOR_A_DISPLAY.0) } else { 0 })
    }

    pub fn obstacle(&self) -> Option<String> {
        if let Some((pid, _)) = self.processes.iter().find(|(_, user)| !user.is_tolerated) {
            return Some(format!("pid {pid}, which is in no job of this GPU, is using it"));
        }
        let stray = Bytes(self.memory.0.saturating_sub(self.by_jobs.0 + self.tolerated_memory().0));
        (stray.0 > MAX_USED_WHEN_IDLE.0 + self.overhead.0 && !self.is_system_memory)
            .then(|| format!("{stray} of its memory is still in use"))
    }
}
