//! MIG slices: parts of a card that have their own memory and multiprocessors.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Bytes;
use super::size::count;

/// A GPU instance, and the compute instance that fills it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Slice {
    /// `MIG-…`. A slice that is made later may get the same one.
    pub uuid: String,
    /// As in `1g.10gb`.
    pub profile: String,
    /// What it can hold, which is less than the profile's name says.
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub memory_bytes: Bytes,
    #[serde(flatten)]
    pub spot: Spot,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

impl Slice {
    pub fn memory_of(slices: &[Self]) -> Option<Bytes> {
        slices.iter().map(|slice| slice.memory_bytes.0).reduce(u64::saturating_add).map(Bytes)
    }
}

/// The placement of a GPU instance, which identifies it and is known before it is created.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct Spot {
    /// The card's UUID.
    pub gpu: String,
    pub profile_id: u32,
    /// Its first memory slice.
    pub start: u32,
}

/// Whether the text is like `1g.10gb` or `1g.10gb+me`.
pub fn is_profile_name(text: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let parts =
        text.split_once("g.").and_then(|(compute, rest)| Some((compute, rest.split_once("gb")?)));
    parts.is_some_and(|(compute, (memory, variant))| {
        is_number(compute)
            && is_number(memory)
            && text.len() <= 32
            && (variant.is_empty() || variant.starts_with(['+', '-']))
            && variant.bytes().all(|byte| byte.is_ascii_lowercase() || b"+-.".contains(&byte))
    })
}
