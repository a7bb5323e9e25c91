//! The versions of Slurm's protocol whose layouts we know.

use serde::{Deserialize, Serialize};

/// Oldest first. It is stored with a step, where earlier releases wrote none and meant the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Version {
    #[default]
    V42,
}

impl Version {
    pub const OLDEST: Self = Self::V42;
    pub const NEWEST: Self = Self::V42;
    /// For data whose layout is the same in every version.
    pub const ANY: Self = Self::OLDEST;

    /// Takes the number as a header has it, with the protocol in the high byte.
    pub fn from_number(number: u16) -> Option<Self> {
        [Self::V42].into_iter().find(|version| version.number() == number)
    }

    pub fn number(self) -> u16 {
        match self {
            Self::V42 => 42 << 8,
        }
    }

    /// The release of Slurm that brought it.
    pub fn release(self) -> &'static str {
        match self {
            Self::V42 => "24.11",
        }
    }
}
