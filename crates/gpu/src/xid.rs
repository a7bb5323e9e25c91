//! Classifies XID errors by NVIDIA's catalogue, and decodes the driver's recovery action.

use serde::{Deserialize, Serialize};

/// The XIDs for which the catalogue asks for a reset, a reboot or a repair.
const FATAL: [u64; 20] =
    [46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158, 159];

/// An uncorrectable ECC error that has hit one application only.
pub const CONTAINED_ECC_ERROR: u64 = 94;

/// Whether only the driver's recovery action can tell if the card is fit. That goes for NVLink's
/// errors, whose events lack the sub-case, and for numbers newer than our lists.
pub fn is_undecided(xid: u64) -> bool {
    !FATAL.contains(&xid) && !jobfence_types::config::HARMLESS_XIDS.contains(&xid)
}

/// NVML's `nvmlDeviceGpuRecoveryAction_t`, by what it means for running jobs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Recovery {
    NotNeeded,
    /// The node or its peer traffic needs recovery, not this card. When one card is lost, the driver
    /// requests a reboot on all of them.
    Elsewhere,
    /// Running work may finish first.
    AfterDrain,
    /// The card or its bus needs an immediate reset.
    Now,
}

impl Recovery {
    pub fn from_nvml(action: u64) -> Self {
        match action {
            0 => Self::NotNeeded,
            1 | 6 => Self::Now,
            // Reboot the node, drain peer traffic, recover the IMEX domain, reboot the system.
            2 | 3 | 5 | 7 => Self::Elsewhere,
            _ => Self::AfterDrain,
        }
    }
}
