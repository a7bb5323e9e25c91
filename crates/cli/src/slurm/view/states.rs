//! Slurm's state codes, reasons and exit codes for our jobs.

use std::fmt;
use std::str::FromStr;

use anyhow::Context;

use jobfence_types::{Cause, Signal, State, Summary, Verdict};

const CODES: [(State, &str); 11] = [
    (State::Pending, "PD"),
    (State::Running, "R"),
    (State::Suspended, "S"),
    (State::Completing, "CG"),
    (State::Completed, "CD"),
    (State::Failed, "F"),
    (State::Cancelled, "CA"),
    (State::Timeout, "TO"),
    (State::OutOfMemory, "OOM"),
    (State::NodeFail, "NF"),
    (State::Preempted, "PR"),
];
/// Slurm states that our jobs are never in. Accepted in `--states`, since scripts list them among others.
const UNUSED: &str = "BF BOOT_FAIL CF CONFIGURING DL DEADLINE RD RESV_DEL_HOLD RF REQUEUE_FED \
    RH REQUEUE_HOLD RQ REQUEUED RS RESIZING RV REVOKED SE SPECIAL_EXIT SI SIGNALING SO STAGE_OUT \
    ST STOPPED";

pub fn code(state: State) -> &'static str {
    CODES.iter().find(|(known, _)| *known == state).map_or("?", |(_, code)| code)
}

pub fn names() -> impl Iterator<Item = String> {
    CODES.iter().map(|(state, _)| state.to_string())
}

/// The states that one word of `--states` means.
pub struct Named(pub Vec<State>);

impl FromStr for Named {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let word = text.trim().to_ascii_uppercase();
        let fits =
            |(state, code): &(State, &str)| ["ALL", code, &state.to_string()].contains(&&*word);
        Some(Self(CODES.into_iter().filter(fits).map(|(state, _)| state).collect()))
            .filter(|named| !named.0.is_empty() || UNUSED.split(' ').any(|unused| unused == word))
            .with_context(|| format!("write ALL, or of {}", names().collect::<Vec<_>>().join(",")))
    }
}

/// Slurm's reason code for why the job is pending, or why it ended.
pub fn reason(job: &Summary) -> String {
    if let Some(pending_reason) = &job.pending_reason {
        return pending_reason.code.clone();
    }
    let word = match (job.state, job.cause, job.signal) {
        (State::Failed, Some(Cause::Launch), _) => "JobLaunchFailure",
        (State::Failed, _, Some(signal)) => return format!("RaisedSignal:{}", signal.0),
        (State::Failed, ..) => "NonZeroExitCode",
        (State::OutOfMemory, ..) => "OutOfMemory",
        (State::Timeout, ..) => "TimeLimit",
        (State::NodeFail, ..) => "NodeDown",
        (_, Some(Cause::Dependency), _) => "DependencyNeverSatisfied",
        _ => "None",
    };
    word.to_owned()
}

/// `CODE:SIGNAL`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExitCode {
    code: u8,
    signal: i32,
}

impl ExitCode {
    fn new(state: State, code: Option<u8>, signal: Option<Signal>) -> Self {
        let (code, signal) = match (state, code, signal) {
            (State::OutOfMemory, ..) => (0, 125),
            // A failure must not show 0:0, which scripts take for success.
            (State::Failed | State::NodeFail, None | Some(0), None) => (1, 0),
            _ => (code.unwrap_or(0), signal.map_or(0, |signal| signal.0)),
        };
        Self { code, signal }
    }

    pub fn of_job(job: &Summary) -> Self {
        Self::new(job.state, job.exit_code, job.signal)
    }

    /// For a job that was ended from outside, `sacct` leaves the status to the step's row.
    pub fn accounted(job: &Summary) -> Self {
        match job.state {
            State::Cancelled | State::Timeout | State::Preempted => Self::default(),
            _ => Self::of_job(job),
        }
    }

    pub fn of_step(step: &Verdict) -> Self {
        Self::new(step.state, step.exit_code, step.signal)
    }
}

impl fmt::Display for ExitCode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.code, self.signal)
    }
}

/// Shows COMPLETING as RUNNING: Slurm's accounting lacks it, and tools take an unknown state as final.
pub fn accounted(state: State) -> State {
    if state == State::Completing { State::Running } else { state }
}

/// Slurm judges a step by its exit status alone, whatever ended the job.
pub fn of_step(step: &Verdict) -> State {
    match (step.state, step.exit_code, step.signal) {
        (State::Pending | State::Completing, ..) => State::Running,
        (state @ (State::Running | State::Suspended | State::OutOfMemory), ..) => state,
        (_, _, Some(_)) => State::Cancelled,
        (_, Some(0), _) => State::Completed,
        (State::Failed, ..) | (_, Some(_), _) => State::Failed,
        _ => State::Cancelled,
    }
}
