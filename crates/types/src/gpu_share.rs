//! Part of one GPU, with a limit on its memory.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::size::count;
use super::{Bytes, Gpu, Level};

/// GPU memory that is reserved in addition to each share, for its MPS server.
pub const SHARE_OVERHEAD: Bytes = Bytes::mib(128);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ShareSize {
    Memory {
        #[serde(with = "count")]
        #[schema(value_type = u64)]
        bytes: Bytes,
    },
    /// A fraction of whichever card the job gets.
    Fraction { parts: u32, of: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GpuShare {
    pub size: ShareSize,
    /// On a card that enforces shares at a weaker level, the job gets a slice or the whole card.
    pub least_level: Level,
    /// The part of the card's threads that MPS lets each process use.
    pub thread_percent: u32,
    /// RAM for the job's MPS daemon, on top of the job's own; 0 where the node has no MPS.
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub mps_memory_bytes: Bytes,
}

impl GpuShare {
    /// The share's memory limit on this card, if the card is large enough.
    pub fn on(self, gpu: &Gpu) -> Option<Bytes> {
        let usable = gpu.usable_memory_bytes.0;
        let with_overhead = match self.size {
            ShareSize::Memory { bytes } => bytes.0.checked_add(SHARE_OVERHEAD.0)?,
            // The overhead is taken out of the fraction, so that two halves fit on one card.
            ShareSize::Fraction { parts, of } => {
                usable.checked_mul(parts.into())?.checked_div(of.into())?
            }
        };
        // MPS counts in MiB.
        let bytes = Bytes::mib(with_overhead.checked_sub(SHARE_OVERHEAD.0)? >> 20);
        (with_overhead <= usable && bytes >= Self::MIN).then_some(bytes)
    }

    /// The smallest share. Less would not hold a CUDA context.
    pub(super) const MIN: Bytes = Bytes::mib(64);

    /// Only a share given as a size can be met by a slice, since a fraction refers to a whole card.
    pub fn fits_in_slice(self, memory: Bytes) -> bool {
        matches!(self.size, ShareSize::Memory { bytes } if bytes <= memory)
    }
}

impl fmt::Display for GpuShare {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.size {
            ShareSize::Memory { bytes } => bytes.fmt(f),
            ShareSize::Fraction { parts, of } => write!(f, "{parts}/{of}"),
        }
    }
}
