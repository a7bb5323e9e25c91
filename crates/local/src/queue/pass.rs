//! One scheduling pass over the queue: decides which jobs start, backfill or are preempted.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use jiff::Timestamp;

use super::history::DependencyState;
use super::need::{Claim, Load, Need, Pool};
use super::{Job, Queue, Rank, Run};
use jobfence_node::Stage;
use jobfence_types::{Cause, Condition, JobId, Request, Term};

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
    need: Need,
    /// The earliest start, assuming that running jobs use their whole time limits. `None` if unknown.
    pub starts_at: Option<Timestamp>,
    /// The resources that will still be in use at `starts_at`.
    load: Load,
}

#[derive(Debug, Default)]
pub(super) struct Pass {
    reached: Option<Rank>,
    proposed: Option<JobId>,
    pub head: Option<Head>,
    /// Pools for which a job waits, with that job's rank. Later jobs may not use them, or they could starve it.
    closed: BTreeMap<Pool, Rank>,
    refusals: Vec<(JobId, Request, Refusal)>,
    /// Whether the pass reached a job whose dependency was still being looked up.
    pub saw_unloaded_dependency: bool,
    /// Whether the pass skipped a job that waits for another job to start.
    pub awaits_a_start: bool,
    /// The earliest time at which a skipped job's begin time or dependency delay expires.
    due: Option<Timestamp>,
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
    fn starts_after(&self, end: Option<Timestamp>) -> bool {
        end.zip(self.starts_at).is_some_and(|(end, start)| end <= start)
    }
}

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
        self.load.used(&claim.pool) + claim.amount > claim.most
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

    fn runs(&self) -> impl Iterator<Item = (&Job, &Run)> {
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
