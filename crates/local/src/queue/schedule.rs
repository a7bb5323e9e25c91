//! Decides which jobs start, backfill or are preempted.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use jiff::Timestamp;

use super::Queue;
use super::history::DependencyState;
use super::job::{Job, Run};
use super::need::{Claim, Load, Need};
use super::pass::{Gate, Head, Move, Pass, Refusal, StartBlocker};
use jobfence_types::{Cause, Condition, JobId, Term};

impl Queue {
    /// The pass's next action, or `None` at the end of the queue.
    pub fn next(&mut self, now: Timestamp) -> Option<Move> {
        if self.pass.due.is_some_and(|due| due <= now) {
            self.restart_pass();
        }
        let mut pass = std::mem::take(&mut self.pass);
        let ahead = self.line.range((pass.reached.map_or(Unbounded, Excluded), Unbounded));
        let mut jobs = ahead.filter_map(|rank| self.jobs.get(&rank.id));
        let found = jobs.find_map(|job| self.consider(job, &mut pass, now));
        self.pass = pass;
        found
    }

    pub fn due(&self) -> Option<Timestamp> {
        self.pass.due
    }

    /// The jobs that the node refused to start during this pass.
    pub fn refused_jobs(&self) -> BTreeSet<JobId> {
        self.pass.refusals.iter().map(|(id, ..)| *id).collect()
    }

    fn consider(&self, job: &Job, pass: &mut Pass, now: Timestamp) -> Option<Move> {
        pass.reached = Some(job.rank);
        let mut is_preparing = false;
        match self.gate(job, pass, now) {
            Some(Gate::Begin(at) | Gate::Dependency(DependencyState::MetAt(at))) => {
                pass.due = Some(pass.due.map_or(at, |due| due.min(at)));
            }
            Some(Gate::Dependency(DependencyState::Never))
                if job.attributes.kill_on_invalid_dep =>
            {
                let reason = format!("the job was cancelled, since {}", self.never_met(job, now));
                return Some(Move::Abandon { job: job.id(), cause: Cause::Dependency, reason });
            }
            Some(Gate::Limit(claim)) if claim.amount <= claim.most => {
                for short in job.need.claims.iter().filter(|claim| self.lacks_room(claim)) {
                    pass.closed.entry(short.pool.clone()).or_insert(job.rank);
                }
            }
            Some(Gate::Dependency(_)) => {
                let mut terms = job.attributes.dependency.iter().flat_map(|all| &all.terms);
                pass.awaits_a_start |=
                    terms.any(|term| matches!(term, Term::On(Condition::Started { .. }, _)));
                pass.saw_unloaded_dependency |= !self.history.unknown.is_empty();
            }
            Some(_) => {}
            None if pass.head.as_ref().is_none_or(|head| self.may_overtake(job, head, now)) => {
                let Some((.., refusal)) = pass.refusal(job) else {
                    pass.proposed = Some(job.id());
                    return Some(Move::Start(job.id()));
                };
                is_preparing = refusal.blocker == StartBlocker::Preparing;
            }
            None => {}
        }
        // A `--now` job is not refused yet if the head is about to start, since that may be its only obstacle.
        let head = pass
            .head
            .as_ref()
            .and_then(|head| pass.own_refusal(head.id).filter(|_| job.attributes.now));
        is_preparing |= head.is_some_and(|refusal| refusal.blocker == StartBlocker::Preparing);
        (job.attributes.now && !is_preparing).then(|| refuse(job, &self.explain(job, pass, now).1))
    }

    fn lacks_room(&self, claim: &Claim) -> bool {
        !self.load.admits(claim)
    }

    pub(super) fn gate<'a>(&self, job: &'a Job, pass: &Pass, now: Timestamp) -> Option<Gate<'a>> {
        let prospects = self.prospects(job, now).map(|(_, prospect)| prospect);
        let needs_one = job.attributes.dependency.as_ref().is_some_and(|all| all.needs_one);
        let prospect = if needs_one { prospects.min() } else { prospects.max() };
        let of_claim = |claim: &'a Claim| match pass.closed.get(&claim.pool) {
            _ if self.lacks_room(claim) => Some(Gate::Limit(claim)),
            Some(first) if *first < job.rank => Some(Gate::Behind(claim, first.id)),
            _ => None,
        };
        (prospect.filter(|found| *found != DependencyState::Met).map(Gate::Dependency))
            .or(job.attributes.begin.filter(|at| *at > now).map(Gate::Begin))
            .or(job.need.excess().map(Gate::Limit))
            .or_else(|| job.need.claims.iter().find_map(of_claim))
    }

    pub(super) fn prospects(
        &self,
        job: &Job,
        now: Timestamp,
    ) -> impl Iterator<Item = (Term, DependencyState)> {
        let judge = move |term: &Term| match *term {
            Term::On(condition, target) => {
                self.history.judge(condition, target, job.rank.arrival.index, now)
            }
            Term::Singleton => self
                .earlier_jobs_of_same_name(job)
                .next()
                .map_or(DependencyState::Met, |_| DependencyState::Open),
        };
        job.attributes
            .dependency
            .iter()
            .flat_map(|all| &all.terms)
            .map(move |term| (*term, judge(term)))
    }

    fn may_overtake(&self, job: &Job, head: &Head, now: Timestamp) -> bool {
        self.load.fits(&job.need, &self.supply)
            && (head.starts_after(job.ends_by(now, 0.0))
                || head.load.spares(&head.need, &job.need, &self.supply))
    }

    /// Records that the node refused a `Move::Start`, and returns the resulting actions.
    pub fn refused(&mut self, id: JobId, refusal: Refusal, now: Timestamp) -> Vec<Move> {
        // If the pass has restarted since the proposal, it will reach the job again.
        let is_awaited = self.pass.proposed.take() == Some(id);
        let Some(job) = self.jobs.get(&id).filter(|_| is_awaited) else { return Vec::new() };
        let blocker = refusal.blocker;
        if job.attributes.now && blocker != StartBlocker::Preparing {
            return vec![refuse(job, &refusal.reason)];
        }
        self.pass.refusals.push((id, job.request.clone(), refusal));
        if self.pass.head.is_some()
            || matches!(blocker, StartBlocker::Withheld | StartBlocker::Closed)
        {
            return Vec::new();
        }
        let need = job.need.clone();
        let victims =
            if blocker == StartBlocker::Taken { self.victims_for(job) } else { Vec::new() };
        for victim in &victims {
            let run = self.jobs.get_mut(victim).and_then(|job| job.run.as_mut());
            run.into_iter().for_each(|run| (run.is_leaving, run.ends_by) = (true, Some(now)));
        }
        let (starts_at, load) = if blocker == StartBlocker::Taken {
            self.look_ahead(&need)
        } else {
            (Some(now), self.load.clone())
        };
        self.pass.head = Some(Head { id, need, starts_at, load });
        victims.into_iter().map(|victim| Move::Preempt { victim, by: id }).collect()
    }

    /// Marks a job as running normally again, after the request to preempt it failed.
    pub fn stays(&mut self, id: JobId) {
        let run = self.jobs.get_mut(&id).and_then(|job| job.run.as_mut());
        run.into_iter().for_each(|run| run.is_leaving = false);
        self.restart_pass();
    }

    /// Whether the node has refused the job for a reason that no job's end removes.
    pub(super) fn is_withheld(&self, job: &Job) -> bool {
        let is_lasting = |blocker| matches!(blocker, StartBlocker::Withheld | StartBlocker::Closed);
        self.pass.refusal(job).is_some_and(|(.., refusal)| is_lasting(refusal.blocker))
    }

    /// Whether a job could start only after the running job `parent`, or one that waits for that, has ended.
    pub fn would_wait_for(&self, parent: JobId, need: &Need) -> bool {
        let running = |id: JobId| self.jobs.get(&id).filter(|job| job.run.is_some());
        // A parent is older than its child, which also ends a chain that a client has made up.
        let older =
            |job: &&Job| job.attributes.parent.filter(|id| *id < job.id()).and_then(running);
        let mut load = Load::default();
        let has_room = |load: &Load| {
            load.fits(need, &self.supply) && need.claims.iter().all(|claim| load.admits(claim))
        };
        let fits_alone = has_room(&load);
        std::iter::successors(running(parent), older).for_each(|job| load.add(&job.need));
        fits_alone && !has_room(&load)
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = (&Job, &Run)> {
        let jobs = self.running.iter().filter_map(|id| self.jobs.get(id));
        jobs.filter_map(|job| Some((job, job.run.as_deref()?)))
    }

    /// When expiring time limits will have freed enough resources, and the load that remains then.
    fn look_ahead(&self, need: &Need) -> (Option<Timestamp>, Load) {
        let mut ends: Vec<_> =
            self.runs().filter_map(|(job, run)| Some((run.ends_by?, &job.need))).collect();
        ends.sort_by_key(|(at, _)| *at);
        if self.load.fits(need, &self.supply) {
            // The model has room but the allocator refused, so the end of any job may remove the obstacle.
            return (ends.first().map(|(at, _)| *at), self.load.clone());
        }
        let mut load = self.load.clone();
        for (at, ending) in ends {
            load.remove(ending);
            if load.fits(need, &self.supply) {
                return (Some(at), load);
            }
        }
        (None, self.load.clone())
    }

    /// A minimal set of jobs to preempt, preferring low priority and recent starts. Empty if no set frees enough.
    fn victims_for(&self, head: &Job) -> Vec<JobId> {
        let Some(partition) = self.config.partitions.get(&head.attributes.partition) else {
            return Vec::new();
        };
        let is_misjudged = self.load.fits(&head.need, &self.supply);
        let need = if is_misjudged { head.need.with_whole_cards() } else { head.need.clone() };
        let (mut load, mut victims) = (self.load.clone(), Vec::new());
        for (job, run) in self.runs() {
            if run.is_leaving {
                load.remove(&job.need);
            } else if partition.preempts.contains(&job.attributes.partition) {
                load.remove(&job.need);
                victims.push((job, run));
            }
        }
        if !load.fits(&need, &self.supply) {
            return Vec::new();
        }
        victims
            .sort_by_key(|(job, run)| (job.rank.tier, job.rank.priority, run.started_at, job.id()));
        victims.retain(|(job, _)| {
            load.add(&job.need);
            let must_go = !load.fits(&need, &self.supply);
            if must_go {
                load.remove(&job.need);
            }
            must_go
        });
        victims.into_iter().map(|(job, _)| job.id()).collect()
    }
}

fn refuse(job: &Job, why: &str) -> Move {
    let reason = format!("the job was to start now, and cannot: {why}");
    Move::Abandon { job: job.id(), cause: Cause::Refused, reason }
}
