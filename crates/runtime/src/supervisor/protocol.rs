//! The daemon's requests to a supervisor, which may be from an earlier release, and the replies.
//!
//! Each connection carries one request: a marker byte with any descriptor, then an `Envelope`.

use serde::{Deserialize, Serialize};

use crate::launch::Terminal;
use jobfence_sys::Channel;
use jobfence_types::{
    Bytes, Cause, Container, CpuSet, Reach, Reading, Report, RequestKey, RequeueMode, Signal,
    StepId, StepSpec, Steps, TaskSet, TimeLimit, Uid,
};

pub(super) const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum SupervisorRequest {
    /// Answered by a `Report` now and at each change, in place of a `Reply`.
    Watch {
        /// Whether `UsageSample`s may be sent between the reports.
        #[serde(default)]
        readings: bool,
        /// Whether the daemon already has the supervisor's initial report.
        #[serde(default)]
        is_current: bool,
        /// Whether the daemon sends `CheckLimits` and `Sample` as they are needed.
        #[serde(default)]
        polls: bool,
    },
    /// The device filter or a controller may have been taken away. It has no reply.
    CheckLimits,
    /// Answered by a `UsageSample`.
    Sample,
    Report,
    Cancel {
        reason: String,
        by: Option<Uid>,
    },
    /// Ends the job like `Cancel`, so that it can run again.
    Requeue {
        #[serde(rename = "comeback")]
        requeue_mode: RequeueMode,
        reason: String,
        key: Option<RequestKey>,
    },
    /// An empty `comment` removes the job's comment.
    Relabel {
        name: Option<String>,
        comment: Option<String>,
    },
    /// Ends the job like `Cancel`, but as a node failure.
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
    /// Refused if it is higher than the job's limit, or lower than what the job holds.
    LowerMemory {
        limit: Bytes,
    },
    /// The shared cores have changed.
    SetCpus {
        cpus: CpuSet,
    },
    /// The client's connection is passed with the request, as a descriptor.
    StartStep {
        spec: Box<StepSpec>,
        terminal: Option<Terminal>,
        #[serde(default)]
        additions: StepAdditions,
    },
    /// This and the following requests are for a job with no main step. A step that it already has is not started again.
    StartTasks {
        set: Box<TaskSet>,
        /// The steps whose results the controller may still need.
        keep: Vec<StepId>,
    },
    /// Runs a role of this program as the user, inside the job. Its socket is passed with the request.
    StartHelper {
        role: String,
    },
    /// Takes a container's cgroup into a job that borrows them.
    Borrow {
        container: Container,
    },
    SignalTasks {
        step: StepId,
        signal: Signal,
        reach: Reach,
    },
    /// Ends a step. If `with_grace` is false, its tasks get SIGKILL at once.
    EndTasks {
        step: StepId,
        cause: Cause,
        reason: String,
        /// Written to the step's stderr, unless the step is already being ended.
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
    /// Ends the job. With no `cause`, it has finished normally.
    End {
        cause: Option<Cause>,
        reason: String,
        with_grace: bool,
        /// For the stderr of those steps that still run.
        notices: Vec<(StepId, String)>,
    },
}

/// The fields of a `StepSpec` that the first release's supervisor would refuse there. Here it ignores them, as its
/// `srun` did.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct StepAdditions {
    mem: Option<Bytes>,
    time: Option<TimeLimit>,
    unbuffered: bool,
}

impl StepAdditions {
    pub(super) fn restore(self, mut spec: StepSpec) -> StepSpec {
        spec.ranks.iter_mut().for_each(|ranks| ranks.unbuffered = self.unbuffered);
        StepSpec { mem: self.mem, time: self.time, ..spec }
    }
}

impl SupervisorRequest {
    pub fn start_step(mut spec: StepSpec, terminal: Option<Terminal>) -> Self {
        let unbuffered = spec.ranks.as_mut().is_some_and(|it| std::mem::take(&mut it.unbuffered));
        let additions = StepAdditions { mem: spec.mem.take(), time: spec.time.take(), unbuffered };
        Self::StartStep { spec: Box::new(spec), terminal, additions }
    }

    /// Whether it would have to reach the processes of a job that borrows its cgroups, which are the runtime's to steer.
    pub(super) fn needs_own_processes(&self) -> bool {
        !matches!(
            self,
            Self::Watch { .. }
                | Self::CheckLimits
                | Self::Sample
                | Self::Report
                | Self::Cancel { .. }
                | Self::Fail { .. }
                | Self::End { .. }
                | Self::SetCpus { .. }
                | Self::Relabel { .. }
                | Self::Borrow { .. }
        )
    }

    /// The idempotency key. A request whose key is already in the job's report is not applied again.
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
