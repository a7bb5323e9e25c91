//! The versions of Slurm's protocol whose layouts we know.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Oldest first. It is stored with a step, where earlier releases wrote none and meant the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Version {
    #[default]
    V42 = 42,
    V43,
    V44,
    V45,
}

impl Version {
    pub const ALL: [Self; 4] = [Self::V42, Self::V43, Self::V44, Self::V45];
    pub const OLDEST: Self = Self::V42;
    pub const NEWEST: Self = Self::V45;
    /// For data whose layout is the same in every version.
    pub const ANY: Self = Self::OLDEST;

    /// Takes the number as a header has it, with the protocol in the high byte.
    pub fn from_number(number: u16) -> Option<Self> {
        Self::ALL.into_iter().find(|version| version.number() == number)
    }

    pub fn number(self) -> u16 {
        (self as u16) << 8
    }

    /// The release of Slurm that brought it.
    pub fn release(self) -> &'static str {
        match self {
            Self::V42 => "24.11",
            Self::V43 => "25.05",
            Self::V44 => "25.11",
            Self::V45 => "26.05",
        }
    }

    /// Takes a release such as `25.05` or `25.05.3`.
    pub fn of_release(release: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|version| {
            release
                .strip_prefix(version.release())
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        })
    }

    /// Names all of them, for messages.
    pub fn range() -> String {
        let (first, last) = (Self::OLDEST, Self::NEWEST);
        format!(
            "{} to {} (Slurm {} to {})",
            first as u8,
            last as u8,
            first.release(),
            last.release()
        )
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "protocol {} (Slurm {})", *self as u8, self.release())
    }
}
