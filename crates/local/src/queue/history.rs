//! Tracks the state of the jobs that other jobs depend on.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use jobfence_types::{Condition, JobId, JobRef, JobResult};

/// Whether a dependency term is met. Ordered so that AND of several terms is their maximum, and OR their minimum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DependencyState {
    Met,
    MetAt(Timestamp),
    Open,
    Never,
}

/// Numbers of jobs by state, for one job or a whole array.
#[derive(Clone, Copy, Debug, Default)]
struct Counters {
    unstarted: i64,
    unfinished: i64,
    failed: i64,
    /// The latest start time. For a job that ended without starting, its end time is used.
    last_start: Option<Timestamp>,
}

impl Counters {
    fn of(job: &JobResult) -> Self {
        let (state, last_start) = (job.verdict.state, job.started_at.or(job.ended_at));
        Self {
            unstarted: last_start.is_none().into(),
            unfinished: (!state.has_ended()).into(),
            failed: job.has_failed().into(),
            last_start,
        }
    }

    fn judge(self, condition: Condition, now: Timestamp) -> DependencyState {
        match condition {
            Condition::Started { .. } if self.unstarted > 0 => DependencyState::Open,
            Condition::Started { minutes } => {
                let delay = SignedDuration::from_mins(minutes.into());
                let due = self.last_start.map(|at| at.checked_add(delay).unwrap_or(Timestamp::MAX));
                due.filter(|due| *due > now && minutes > 0)
                    .map_or(DependencyState::Met, DependencyState::MetAt)
            }
            Condition::Completed | Condition::CorrespondingTaskCompleted if self.failed > 0 => {
                DependencyState::Never
            }
            _ if self.unfinished > 0 => DependencyState::Open,
            Condition::Failed if self.failed == 0 => DependencyState::Never,
            _ => DependencyState::Met,
        }
    }
}

/// A dependency target: one job, or all tasks of an array.
#[derive(Debug, Default)]
struct Family {
    members: BTreeMap<Option<u32>, Counters>,
    all: Counters,
    dependants: usize,
}

#[derive(Debug, Default)]
pub struct History {
    families: BTreeMap<JobId, Family>,
    /// Watched targets that have not been loaded from the journal yet.
    pub unknown: BTreeSet<JobId>,
}

impl History {
    pub fn watch(&mut self, target: JobId) {
        let family = self.families.entry(target).or_default();
        self.unknown.extend((family.dependants == 0).then_some(target));
        family.dependants += 1;
    }

    pub fn watches(&self, target: JobId) -> bool {
        self.families.contains_key(&target)
    }

    pub fn unwatch(&mut self, target: JobId) {
        self.families.entry(target).and_modify(|family| family.dependants -= 1);
        self.families
            .extract_if(target..=target, |_, family| family.dependants == 0)
            .for_each(drop);
    }

    /// Loads the journal's records of a watched job or array.
    pub fn learn(&mut self, target: JobId, members: &[JobResult]) {
        members.iter().for_each(|job| self.note(job));
        self.unknown.remove(&target);
    }

    pub fn note(&mut self, job: &JobResult) {
        let JobRef { job: target, index } = job.reference;
        let Some(Family { members, all, .. }) = self.families.get_mut(&target) else { return };
        let new = Counters::of(job);
        let old = members.insert(index, new).unwrap_or_default();
        *all = Counters {
            unstarted: all.unstarted + new.unstarted - old.unstarted,
            unfinished: all.unfinished + new.unfinished - old.unfinished,
            failed: all.failed + new.failed - old.failed,
            last_start: all.last_start.max(new.last_start),
        };
    }

    pub fn judge(
        &self,
        condition: Condition,
        target: JobRef,
        own_index: Option<u32>,
        now: Timestamp,
    ) -> DependencyState {
        let Some(family) =
            self.families.get(&target.job).filter(|_| !self.unknown.contains(&target.job))
        else {
            return DependencyState::Open;
        };
        let index = target
            .index
            .or(own_index.filter(|_| condition == Condition::CorrespondingTaskCompleted));
        let member = index.and_then(|index| family.members.get(&Some(index)));
        member.unwrap_or(&family.all).judge(condition, now)
    }
}
