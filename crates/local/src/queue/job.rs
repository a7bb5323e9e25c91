//! The queue's picture of one job.

use std::cmp::Reverse;

use jiff::{SignedDuration, Timestamp};

use super::fair_share::Holding;
use super::need::Need;
use jobfence_node::{Stage, Supply};
use jobfence_types::{Dependency, JobId, JobRef, QueueAttributes, Request, Uid, config};

/// A job's sort key in the queue. The lowest is scheduled first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub tier: Reverse<usize>,
    pub priority: Reverse<i64>,
    /// The user's place by recent use; 0 for all without fair share.
    pub fair_place: usize,
    pub turn: (JobId, Option<Timestamp>),
    pub arrival: JobRef,
    pub id: JobId,
}

#[derive(Debug)]
pub struct Job {
    pub rank: Rank,
    pub stage: Stage,
    pub uid: Uid,
    pub user: String,
    pub name: String,
    pub attributes: QueueAttributes,
    pub request: Request,
    pub need: Need,
    pub run: Option<Box<Run>>,
}

#[derive(Debug)]
pub struct Run {
    pub allocation: jobfence_types::Allocation,
    pub started_at: Option<Timestamp>,
    /// When the time limit expires. `None` if there is no limit, or while the job is suspended.
    pub ends_by: Option<Timestamp>,
    pub is_leaving: bool,
}

impl Job {
    pub fn id(&self) -> JobId {
        self.rank.id
    }

    pub fn ends_by(&self, start: Timestamp, elapsed_seconds: f64) -> Option<Timestamp> {
        let left = (self.request.time_limit_seconds? - elapsed_seconds).max(0.0);
        start.checked_add(SignedDuration::try_from_secs_f64(left).ok()?).ok()
    }

    pub fn measure(&mut self, config: &config::Queue, supply: &Supply) {
        let need = Need::of(&self.request, &self.user, &self.attributes, config, supply);
        self.need = match &self.run {
            Some(run) => need.placed(&self.request, &run.allocation, supply),
            None => need,
        };
    }

    pub fn holding(&self, until: Timestamp) -> Option<Holding> {
        let (cpus, gpus) = self.need.held(&self.request);
        Some(Holding { uid: self.uid, cpus, gpus, from: self.run.as_ref()?.started_at?, until })
    }

    /// Sort key for `singleton`: of a user's jobs with the same name, only the one with the lowest key may run.
    pub fn singleton_key(&self) -> (Uid, String, bool, JobRef) {
        (self.uid, self.name.clone(), self.run.is_none(), self.rank.arrival)
    }

    pub fn targets(&self) -> impl Iterator<Item = JobId> {
        self.attributes.dependency.iter().flat_map(Dependency::targets).map(|target| target.job)
    }
}
