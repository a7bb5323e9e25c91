//! What a daemon may ask of a supervisor, which may be from an earlier release.
//!
//! Each connection carries one order: a marker byte with any descriptor, then an `Envelope`.

use serde::{Deserialize, Serialize};

use crate::job::{
    Cause, CpuSet, Reach, Reading, Report, RequestKey, RequeueMode, Signal, StepId, StepSpec,
    Steps, TaskSet, TimeLimit, Uid,
};
use crate::launch::{Channel, Terminal};

pub(super) const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum SupervisorRequest {
    /// Answered by a `Report` now and at each change, in place of a `Reply`.
    Watch {
        /// Whether `UsageSample`s may come between them.
        #[serde(default)]
        readings: bool,
        /// Whether the daemon has the report from which the supervisor starts.
        #[serde(default)]
        is_current: bool,
    },
    Report,
    Cancel {
        reason: String,
        by: Option<Uid>,
    },
    /// Ends it like a cancel, to run again.
    Requeue {
        #[serde(rename = "comeback")]
        requeue_mode: RequeueMode,
        reason: String,
        key: Option<RequestKey>,
    },
    /// An empty comment removes it.
    Relabel {
        name: Option<String>,
        comment: Option<String>,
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
        key: Option<RequestKey>,
    },
    SignalSteps {
        steps: Steps,
        signal: Signal,
        all: bool,
        key: Option<RequestKey>,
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
    /// This and the following are for an assigned job. A step that it already has is not started again.
    StartTasks {
        set: Box<TaskSet>,
        /// The steps whose endings the controller may still need.
        keep: Vec<StepId>,
    },
    SignalTasks {
        step: StepId,
        signal: Signal,
        reach: Reach,
    },
    /// Without grace, they get SIGKILL at once.
    EndTasks {
        step: StepId,
        cause: Cause,
        reason: String,
        /// For its stderr, unless it is already being ended.
        notice: Option<String>,
        with_grace: bool,
    },
    /// Writes to a step's stderr.
    Tell {
        step: StepId,
        text: String,
    },
    /// Answered with the step's usage and pids.
    Measure {
        step: StepId,
    },
    /// Without a cause, the job has done its work.
    End {
        cause: Option<Cause>,
        reason: String,
        with_grace: bool,
        /// For the stderr of those steps that still run.
        notices: Vec<(StepId, String)>,
    },
}

impl SupervisorRequest {
    /// An order whose key the job's report already has is not obeyed again.
    pub(super) fn key(&self) -> Option<&RequestKey> {
        match self {
            Self::Requeue { key, .. }
            | Self::Signal { key, .. }
            | Self::SignalSteps { key, .. } => key.as_ref(),
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct UsageSample<R = Reading> {
    pub reading: R,
}

#[derive(Serialize, Deserialize)]
pub struct Envelope<O = SupervisorRequest> {
    pub(super) version: u32,
    #[serde(rename = "order")]
    pub(super) request: O,
}

impl Envelope {
    pub fn encode(request: &SupervisorRequest) -> std::io::Result<Vec<u8>> {
        Channel::encode(&Envelope { version: VERSION, request })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done(Box<Report>),
    Refused(String),
}
