//! Part of one GPU, with a limit on its memory.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::size::count;
use super::{Bytes, Gpu};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ShareSize {
    Memory {
        #[serde(with = "count")]
        #[schema(value_type = u64)]
        bytes: Bytes,
    },
    /// Of whichever card the job gets.
    Fraction { parts: u32, of: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GpuShare {
    pub size: ShareSize,
    /// The level that was asked for is above what sharing gives, so the job gets the whole card.
    pub alone: bool,
}

impl GpuShare {
    /// Its memory on this card, if the card is large enough.
    pub fn on(self, gpu: &Gpu) -> Option<Bytes> {
        let usable = gpu.usable_memory_bytes;
        let bytes = match self.size {
            ShareSize::Memory { bytes } => bytes,
            ShareSize::Fraction { parts, of } => {
                Bytes(usable.0.checked_mul(parts.into())?.checked_div(of.into())?)
            }
        };
        (bytes <= usable).then_some(bytes)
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
