//! The error for a refused request: Slurm's error code and a readable reason.

use std::fmt::Display;

use super::link::Reply;
use jobfence_node as node;
use jobfence_slurm_proto::wire::numbers::{code, kind};
use jobfence_slurm_proto::wire::{LaunchAnswer, Version};

#[derive(Debug)]
pub struct Refusal {
    pub code: u32,
    pub reason: String,
    /// Whether the reply includes the reason. srun prints the reason, but crashes on it in a forwarded reply.
    pub is_for_srun: bool,
}

impl Refusal {
    pub fn new(code: u32, reason: impl Display) -> Self {
        Self { code, reason: format!("{reason:#}"), is_for_srun: false }
    }

    pub fn malformed(reason: impl Display) -> Self {
        Self::new(code::MALFORMED, reason)
    }

    pub fn unsupported(reason: impl Display) -> Self {
        Self::new(code::NOT_SUPPORTED, reason)
    }

    pub fn into_reply(self, version: Version) -> Reply {
        if !self.is_for_srun {
            return Reply::code(self.code);
        }
        Reply::of(
            version,
            kind::LAUNCH_ANSWER,
            &LaunchAnswer { code: self.code, text: format!("jobfence: {}", self.reason).into() },
        )
    }
}

impl From<node::Error> for Refusal {
    fn from(error: node::Error) -> Self {
        match error {
            node::Error::Invalid(invalid) => Self::malformed(invalid),
            other => Self::new(code::TRY_AGAIN, other),
        }
    }
}
