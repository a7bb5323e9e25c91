//! The state of one scheduling pass over the queue, and the moves that it proposes.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::history::DependencyState;
use super::job::{Job, Rank};
use super::need::{Claim, Load, Need, Pool};
use jobfence_node::Stage;
use jobfence_types::{Cause, JobId, Request};

/// A job is not tried on the node if its request equals that of one of this many most recently refused jobs.
const REFUSALS_COMPARED: usize = 16;

#[derive(Debug, PartialEq)]
pub enum Move {
    /// The caller responds with an update that shows the job started, or by calling `refused`.
    Start(JobId),
    Preempt {
        victim: JobId,
        by: JobId,
    },
    Abandon {
        job: JobId,
        cause: Cause,
        reason: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StartBlocker {
    /// Other jobs hold the resources that the job needs.
    Taken,
    /// The job's GPUs are being prepared, and it will start shortly.
    Preparing,
    /// Resources are unavailable, and a job's end may not free them, so later jobs do not wait behind this job.
    Withheld,
    /// The node is not starting any jobs.
    Closed,
}

/// Why the node did not start a job.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub blocker: StartBlocker,
    pub reason: String,
}

/// A reason to wait that does not depend on the node's free resources.
pub(super) enum Gate<'a> {
    Begin(Timestamp),
    Dependency(DependencyState),
    Limit(&'a Claim),
    /// The given job is ahead in the queue, and waits for the same pool.
    Behind(&'a Claim, JobId),
}

/// The first job that waits only for node resources. Backfill must not delay it.
#[derive(Debug)]
pub(super) struct Head {
    pub id: JobId,
    pub need: Need,
    /// The earliest start, assuming that running jobs use their whole time limits. `None` if unknown.
    pub starts_at: Option<Timestamp>,
    /// The resources that will still be in use at `starts_at`.
    pub load: Load,
}

#[derive(Debug, Default)]
pub(super) struct Pass {
    pub reached: Option<Rank>,
    pub proposed: Option<JobId>,
    pub head: Option<Head>,
    /// Pools for which a job waits, with that job's rank. Later jobs may not use them, or they could starve it.
    pub closed: BTreeMap<Pool, Rank>,
    pub refusals: Vec<(JobId, Request, Refusal)>,
    /// Whether the pass reached a job whose dependency was still being looked up.
    pub saw_unloaded_dependency: bool,
    /// Whether the pass skipped a job that waits for another job to start.
    pub awaits_a_start: bool,
    /// The earliest time at which a skipped job's begin time or dependency delay expires.
    pub due: Option<Timestamp>,
}

impl Pass {
    pub fn has_reached(&self, rank: Option<&Rank>) -> bool {
        self.reached.as_ref() >= rank
    }

    /// Whether the pass's decisions so far are still valid after this change to a job.
    pub fn is_valid_after(&mut self, old: Option<&Job>, new: Option<&Job>) -> bool {
        let Some(new) = new else { return false };
        match (old.map(|old| old.stage), &new.run) {
            (None | Some(Stage::AwaitingClient), None) => {
                new.stage != Stage::Waiting || !self.has_reached(Some(&new.rank))
            }
            (Some(Stage::Waiting), Some(run)) if self.proposed.take() == Some(new.id()) => {
                let head = self.head.iter_mut().filter(|head| !head.starts_after(run.ends_by));
                head.for_each(|head| head.load.add(&new.need));
                true
            }
            _ => false,
        }
    }

    /// A recent refusal that also applies to this job: the request is the same, or the node starts no jobs.
    pub fn refusal(&self, job: &Job) -> Option<&(JobId, Request, Refusal)> {
        let mut latest = self.refusals.iter().rev().take(REFUSALS_COMPARED);
        latest.find(|(_, request, refusal)| {
            refusal.blocker == StartBlocker::Closed || *request == job.request
        })
    }

    pub fn own_refusal(&self, id: JobId) -> Option<&Refusal> {
        self.refusals.iter().find(|(own, ..)| *own == id).map(|(.., refusal)| refusal)
    }
}

impl Head {
    pub fn starts_after(&self, end: Option<Timestamp>) -> bool {
        end.zip(self.starts_at).is_some_and(|(end, start)| end <= start)
    }
}
