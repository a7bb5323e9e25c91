//! Why every rank of a step must be killed.

use std::fmt;

use jobfence_types::{Cause, Signal, Verdict};

pub struct TaskEnd {
    pub rank: u32,
    pub verdict: Verdict,
}

impl TaskEnd {
    pub(crate) fn is_overrun(&self) -> bool {
        let Verdict { signal, exit_code, cause, .. } = self.verdict;
        // Every task that runs gets the cause of a memory kill. A shell reports its child's SIGKILL as 137.
        let was_killed = signal == Some(Signal::KILL) || exit_code == Some(137);
        was_killed && matches!(cause, Some(Cause::MemoryLimit | Cause::GpuMemoryLimit))
    }

    /// A step that is being ended anyway keeps its grace and its reason.
    pub(crate) fn was_ordered(&self) -> bool {
        matches!(self.verdict.cause, Some(Cause::Cancel | Cause::TimeLimit | Cause::Preemption))
    }

    pub(crate) fn to_abort(&self) -> Abort {
        Abort { is_overrun: self.is_overrun(), ..Abort::of_rank(self.rank, &self.verdict.reason) }
    }
}

#[derive(Debug, PartialEq)]
pub struct Abort {
    /// `None` if no rank is to blame.
    pub rank: Option<u32>,
    pub reason: String,
    pub is_overrun: bool,
    /// The code that a rank gave to `PMIx_Abort`.
    pub status: Option<i32>,
}

impl Abort {
    pub fn new(reason: impl fmt::Display) -> Self {
        Self { rank: None, reason: format!("{reason:#}"), is_overrun: false, status: None }
    }

    pub(crate) fn of_rank(rank: u32, reason: impl fmt::Display) -> Self {
        Self { rank: Some(rank), ..Self::new(reason) }
    }

    pub(crate) fn of_missing(rank: u32) -> Self {
        Self::of_rank(rank, "it has ended, and the other ranks wait for it")
    }
}

impl fmt::Display for Abort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.rank {
            Some(rank) => {
                write!(f, "the step is ended because of MPI rank {rank}: {}", self.reason)
            }
            None => write!(
                f,
                "the step is ended, since its MPI ranks cannot find each other: {}",
                self.reason
            ),
        }
    }
}
