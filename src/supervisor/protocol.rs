//! What a daemon may ask of a supervisor, which may be from an earlier release.
//!
//! Each connection carries one order: a marker byte with any descriptor, then an `Envelope`.

use serde::{Deserialize, Serialize};

use crate::job::{CpuSet, Report, Signal, StepSpec, TimeLimit};
use crate::launch::{Channel, Terminal};

pub(super) const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Order {
    /// Answered by a `Report` now and at each change, in place of a `Reply`.
    Watch,
    Report,
    Cancel {
        reason: String,
    },
    /// Ends it like a cancel, but as the node's failure.
    Fail {
        reason: String,
    },
    /// Moves a process from outside into the job.
    Adopt {
        pid: i32,
    },
    Signal {
        signal: Signal,
        all: bool,
    },
    Suspend {
        by_admin: bool,
    },
    Resume {
        by_admin: bool,
    },
    SetTimeLimit {
        limit: TimeLimit,
        may_raise: bool,
    },
    /// The shared cores have changed.
    SetCpus {
        cpus: CpuSet,
    },
    /// Comes with the client's connection.
    StartStep {
        spec: StepSpec,
        terminal: Option<Terminal>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Envelope<O = Order> {
    pub(super) version: u32,
    pub(super) order: O,
}

impl Envelope {
    pub fn encode(order: &Order) -> std::io::Result<Vec<u8>> {
        Channel::encode(&Envelope { version: VERSION, order })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done(Box<Report>),
    Refused(String),
}
