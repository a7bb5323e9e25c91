//! Estimates when waiting jobs will start, if each job uses its whole time limit and none is backfilled.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Queue;
use super::job::Rank;
use super::need::{Load, Need};
use super::pass::{Gate, Pass};
use jobfence_types::JobId;

/// Only this many at the front get an estimate, which bounds its cost.
const MAX_JOBS: usize = 500;

/// The node at some future time.
#[derive(Clone)]
struct Future {
    at: Timestamp,
    load: Load,
    ends: BTreeMap<(Timestamp, JobId), Need>,
}

impl Future {
    /// Lets jobs end until `holds`. `None` if that takes a job with no time limit.
    fn advance_until(&mut self, holds: impl Fn(&Load) -> bool) -> Option<Timestamp> {
        while !holds(&self.load) {
            let ((at, _), need) = self.ends.pop_first()?;
            self.load.remove(&need);
            self.at = self.at.max(at);
        }
        Some(self.at)
    }
}

impl Queue {
    /// Covers the waiting jobs up to the last of `wanted`.
    pub fn forecast(
        &self,
        wanted: impl Iterator<Item = JobId>,
        now: Timestamp,
    ) -> BTreeMap<JobId, Timestamp> {
        let mut starts = BTreeMap::new();
        let horizon = self.line.iter().nth(MAX_JOBS);
        let ranks = wanted.filter_map(|id| self.jobs.get(&id)).map(|job| job.rank);
        let is_near = |rank: &Rank| {
            self.line.contains(rank) && horizon.is_none_or(|first_beyond| rank < first_beyond)
        };
        let Some(last) = ranks.filter(is_near).max() else { return starts };
        let ends =
            self.runs().filter_map(|(job, run)| Some(((run.ends_by?, job.id()), job.need.clone())));
        let mut future = Future { at: now, load: self.load.clone(), ends: ends.collect() };
        let mut limited = Vec::new();
        for job in self.line.range(..=last).filter_map(|rank| self.jobs.get(&rank.id)) {
            let gate = self.gate(job, &Pass::default(), now);
            let is_blocked = matches!(gate, Some(Gate::Begin(_) | Gate::Dependency(_)))
                || self.is_withheld(job)
                || job.need.claims.iter().any(|claim| limited.contains(&&claim.pool));
            if is_blocked {
                continue;
            }
            let has_room = |load: &Load| load.fits(&job.need, &self.supply);
            let mut then = future.clone();
            let Some(start) = then.advance_until(has_room) else { break };
            // A job that waits for a limit holds up only the jobs under that limit, which then get no estimate.
            if let Some(claim) = job.need.claims.iter().find(|claim| !then.load.admits(claim)) {
                limited.push(&claim.pool);
                let is_within =
                    |load: &Load| job.need.claims.iter().all(|claim| load.admits(claim));
                starts.extend(then.advance_until(is_within).map(|at| (job.id(), at)));
                continue;
            }
            let need = then.load.place(&job.need, &self.supply);
            then.load.add(&need);
            then.ends.extend(job.ends_by(start, 0.0).map(|end| ((end, job.id()), need)));
            // A job that seems to have room now waits for something that the model lacks.
            starts.extend((start > now).then_some((job.id(), start)));
            future = then;
        }
        starts
    }
}
