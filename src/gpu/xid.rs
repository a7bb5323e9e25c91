//! What an XID means for a card, by NVIDIA's catalogue, and what the driver says it needs.

use serde::{Deserialize, Serialize};

/// Those for which the catalogue asks for a reset, a reboot or a repair.
const FATAL: [u64; 20] =
    [46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158, 159];

/// Whether only the driver's recovery action can tell if the card is fit. That goes for NVLink's
/// errors, whose events lack the sub-case, and for numbers newer than our lists.
pub fn is_undecided(xid: u64) -> bool {
    !FATAL.contains(&xid) && !crate::config::HARMLESS_XIDS.contains(&xid)
}

/// NVML's `nvmlDeviceGpuRecoveryAction_t`, by what it means for running jobs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Recovery {
    NotNeeded,
    /// Running work may finish first.
    AfterDrain,
    /// A reset or a reboot.
    Now,
}

impl Recovery {
    pub fn from_nvml(action: u64) -> Self {
        match action {
            0 => Self::NotNeeded,
            // A reset of the card or its bus, or a reboot of the node or the system.
            1 | 2 | 6 | 7 => Self::Now,
            _ => Self::AfterDrain,
        }
    }
}
