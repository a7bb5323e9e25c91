//! What NVML said at one moment.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::mig::Mig;
use crate::job::{Bytes, Gpu};

/// An idle card shows a few MiB in use, and a CUDA context takes some hundreds.
pub(super) const MAX_USED_WHEN_IDLE: Bytes = Bytes::mib(128);
/// A display's frame buffers are listed under no process.
const MAX_UNLISTED_FOR_A_DISPLAY: Bytes = Bytes::mib(512);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuScan {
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
    pub sensors: Sensors,
    /// `Some` in MIG mode.
    pub mig: Option<Mig>,
    /// What the card itself says is wrong with it.
    pub health_problem: Option<String>,
    pub fabric: Fabric,
    pub in_use: Use,
}

/// Until a card behind an NVSwitch has joined the fabric, CUDA does not start on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fabric {
    /// Also for a card that has none.
    Ready,
    Awaited,
    Failed(String),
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
    /// By pid.
    pub processes: BTreeMap<u32, User>,
    /// The part of `memory` that its jobs account for.
    #[serde(skip)]
    pub by_jobs: Bytes,
    /// What a slice shows in use, beyond what an idle card does, while nothing runs on it.
    pub overhead: Bytes,
    /// The kernel then keeps its own pages there, so `memory` is no sign of a leak.
    pub is_system_memory: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    /// `None` where the driver does not tell it.
    pub memory: Option<Bytes>,
    /// Whether it is a desktop's, or a program that the site has named.
    pub is_tolerated: bool,
}

impl Card {
    /// Why no further job may use any part of it.
    pub fn obstacle(&self) -> Option<String> {
        self.unfitness().or_else(|| self.in_use.obstacle().filter(|_| self.mig.is_none()))
    }

    /// Why CUDA would fail on it, whoever else is using it.
    pub fn unfitness(&self) -> Option<String> {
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
    /// Leaves only the processes that are not in its jobs.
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
