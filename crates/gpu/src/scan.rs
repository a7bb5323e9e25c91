//! The result of a GPU scan: each card's state at one moment.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::card_use::Use;
use super::mig::Mig;
use jobfence_types::Gpu;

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
