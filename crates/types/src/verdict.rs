//! The state of a job or step, and its cause.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Signal;
use super::value::display_as_json;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum State {
    Pending,
    Running,
    Suspended,
    Completing,
    Completed,
    Failed,
    Cancelled,
    Timeout,
    OutOfMemory,
    NodeFail,
    Preempted,
}
display_as_json!(State);

impl State {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Suspended | Self::Completing)
    }
}

/// The reason for an ending, for programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Exit,
    Signal,
    /// The user's command, directory or files could not be used.
    Launch,
    MemoryLimit,
    GpuMemoryLimit,
    ProcessLimit,
    /// It failed with its scratch space full.
    ScratchLimit,
    TimeLimit,
    Cancel,
    /// It died of a signal that its client passed on, such as Ctrl-C.
    Interrupt,
    /// The node ran out of memory while the job was within its limit.
    NodeMemory,
    /// The node could not build or keep the fence.
    NodeFault,
    /// One of the job's GPUs failed.
    GpuFault,
    /// The site's Prolog failed, so nothing of the job ran.
    Prolog,
    /// Its controller took its resources for another job.
    Preemption,
    /// It used next to no CPU and GPU for longer than the site allows.
    Idle,
    /// Its dependency can never be met.
    Dependency,
    /// It was to start now, and could not.
    Refused,
}
display_as_json!(Cause);

/// A state, and why a job or step is in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Verdict {
    pub state: State,
    /// The main process's exit code; null if it died of a signal, or has not exited.
    pub exit_code: Option<u8>,
    /// The signal that killed the main process.
    #[schema(value_type = Option<i32>)]
    pub signal: Option<Signal>,
    /// One sentence, for people.
    pub reason: String,
    /// Null until the end.
    pub cause: Option<Cause>,
}

impl Verdict {
    pub fn ongoing(state: State, reason: impl Into<String>) -> Self {
        Self { state, exit_code: None, signal: None, reason: reason.into(), cause: None }
    }

    pub fn ended(cause: Cause, reason: impl Into<String>) -> Self {
        let state = match cause {
            Cause::Exit
            | Cause::Signal
            | Cause::Launch
            | Cause::ProcessLimit
            | Cause::ScratchLimit => State::Failed,
            Cause::MemoryLimit | Cause::GpuMemoryLimit => State::OutOfMemory,
            Cause::TimeLimit => State::Timeout,
            Cause::Preemption => State::Preempted,
            Cause::Cancel | Cause::Interrupt | Cause::Idle | Cause::Dependency | Cause::Refused => {
                State::Cancelled
            }
            Cause::NodeMemory | Cause::NodeFault | Cause::GpuFault | Cause::Prolog => {
                State::NodeFail
            }
        };
        Self { cause: Some(cause), ..Self::ongoing(state, reason) }
    }
}
