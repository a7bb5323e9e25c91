//! The queue's scheduling decisions, as pure functions: no I/O and no clock.
//!
//! A `Queue` mirrors the node's unfinished jobs. A pass visits the waiting jobs in priority order, and proposes
//! one action at a time. When a job joins the end of the queue, the last pass resumes, so a submission costs
//! the same however many jobs wait. Any other change starts a new pass.

mod fair_share;
mod forecast;
mod history;
mod job;
mod need;
mod pass;
mod pending_reason;
mod schedule;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use job::{Job, Rank, Run};

pub use need::{Need, Pool};
pub use pass::{Move, Refusal, StartBlocker};

use fair_share::{Holding, PastUse};
use history::History;
use jobfence_node::{Stage, Supply, Update};
use jobfence_types::{Dependency, JobId, JobRef, JobResult, Report, State, Term, Uid, config};
use need::Load;
use pass::Pass;

pub struct Queue {
    config: config::Queue,
    supply: Supply,
    jobs: BTreeMap<JobId, Job>,
    /// The jobs in `Stage::Waiting`, which only the scheduler holds back, in priority order.
    line: BTreeSet<Rank>,
    running: BTreeSet<JobId>,
    singleton_keys: BTreeSet<(Uid, String, bool, JobRef)>,
    load: Load,
    history: History,
    past_use: Option<PastUse>,
    fair_places: BTreeMap<Uid, usize>,
    pass: Pass,
    /// The last complete pass. It supplies pending reasons for jobs that the current pass has not reached.
    last_pass: Pass,
}

impl Queue {
    pub fn new(config: config::Queue) -> Self {
        Self {
            past_use: config.fair_share.map(PastUse::new),
            fair_places: BTreeMap::new(),
            config,
            supply: Supply::default(),
            jobs: BTreeMap::new(),
            line: BTreeSet::new(),
            running: BTreeSet::new(),
            singleton_keys: BTreeSet::new(),
            load: Load::default(),
            history: History::default(),
            pass: Pass::default(),
            last_pass: Pass::default(),
        }
    }

    pub fn supply(&self) -> &Supply {
        &self.supply
    }

    pub fn used(&self, pool: &Pool) -> u64 {
        self.load.used(pool)
    }

    /// Applies the node's changes. Returns the dependency targets whose history the caller must now load.
    pub fn update(
        &mut self,
        Update { jobs, supply, has_changed }: Update,
        now: Timestamp,
    ) -> Vec<JobId> {
        let old = std::mem::replace(&mut self.supply, supply);
        let has_other_cards =
            !old.cards.iter().map(|it| &it.0).eq(self.supply.cards.iter().map(|it| &it.0));
        if has_other_cards {
            self.load = Load::default();
            for job in self.jobs.values_mut() {
                job.measure(&self.config, &self.supply);
                job.run.iter().for_each(|_| self.load.add(&job.need));
            }
        }
        let mut goes_on = !(has_changed || has_other_cards);
        for (report, stage) in jobs {
            self.history.note(&report.result());
            let new = (stage != Stage::Ended).then(|| self.describe(&report, stage, now));
            // Watch the new targets before removing the old entry, so that targets common to both keep their history.
            new.iter().flat_map(Job::targets).for_each(|target| self.history.watch(target));
            let old = self.remove(report.id);
            let start_of = |job: &Option<Job>| job.as_ref()?.run.as_ref()?.started_at;
            if let Some(past_use) =
                self.past_use.as_mut().filter(|_| start_of(&old) != start_of(&new))
            {
                past_use.charge(old.as_ref().and_then(|job| job.holding(now)), now);
            }
            let frees_another =
                self.pass.awaits_a_start && self.history.watches(report.reference().job);
            goes_on &= !frees_another && self.pass.is_valid_after(old.as_ref(), new.as_ref());
            new.into_iter().for_each(|job| self.insert(job));
        }
        if !goes_on {
            self.restart_pass();
            self.rank_users(now);
        }
        self.history.unknown.iter().copied().collect()
    }

    /// Counts the use by attempts that ended before this queue was made.
    pub fn charge_ended(&mut self, ended: &[Report], now: Timestamp) {
        let holding = |job: &Report| {
            let got = job.allocation.as_ref()?;
            let of_cards = got.gpus.iter().map(|gpu| gpu.memory_bytes.0).sum::<u64>();
            let part =
                got.gpu_memory_limit().map_or(1.0, |limit| limit.0 as f64 / of_cards.max(1) as f64);
            let (cpus, gpus) = (got.cpus_of(&job.requested).as_f64(), part * got.gpus.len() as f64);
            Some(Holding { uid: job.uid, cpus, gpus, from: job.started_at?, until: job.ended_at? })
        };
        self.past_use
            .iter_mut()
            .for_each(|past_use| past_use.charge(ended.iter().filter_map(holding), now));
    }

    /// Reorders the line if the users' places have changed. Call only between passes.
    fn rank_users(&mut self, now: Timestamp) {
        let Some(past_use) = &self.past_use else { return };
        let cpus_per_gpu = f64::from(self.supply.cores.iter().sum::<u32>())
            / self.supply.cards.len().max(1) as f64;
        let places =
            past_use.places(self.runs().filter_map(|(job, _)| job.holding(now)), cpus_per_gpu, now);
        if places == self.fair_places {
            return;
        }
        for job in self.jobs.values_mut() {
            job.rank.fair_place = places.get(&job.uid).copied().unwrap_or_default();
        }
        self.line = self
            .jobs
            .values()
            .filter(|job| job.stage == Stage::Waiting)
            .map(|job| job.rank)
            .collect();
        self.fair_places = places;
    }

    pub fn learn(&mut self, target: JobId, members: &[JobResult]) {
        self.history.learn(target, members);
        // A pass may have run during the lookup, and treated the dependency as unmet.
        if self.pass.saw_unloaded_dependency {
            self.restart_pass();
        }
    }

    pub fn restart_pass(&mut self) {
        let ended = std::mem::take(&mut self.pass);
        if ended.has_reached(self.line.last()) {
            self.last_pass = ended;
        }
    }

    fn describe(&self, report: &Report, stage: Stage, now: Timestamp) -> Job {
        let attributes = report.queue.clone();
        let of_partition =
            self.config.partitions.get(&attributes.partition).map(|found| found.priority);
        let of_qos =
            attributes.qos.as_ref().and_then(|name| Some(self.config.qos.get(name)?.priority));
        let priority = of_partition.into_iter().chain(of_qos).map(i64::from).sum::<i64>()
            - i64::from(attributes.nice);
        let rank = Rank {
            tier: Reverse(self.config.tier(&attributes.partition)),
            priority: Reverse(priority),
            fair_place: self.fair_places.get(&report.uid).copied().unwrap_or_default(),
            turn: attributes
                .requeued
                .map_or((report.reference().job, None), |it| (it.behind, Some(it.at))),
            arrival: report.reference(),
            id: report.id,
        };
        let mut job = Job {
            rank,
            stage,
            uid: report.uid,
            user: report.user.clone(),
            name: report.name.clone(),
            attributes,
            request: report.requested.clone(),
            need: Need::default(),
            run: None,
        };
        if let Some(allocation) = report.allocation.clone().filter(|_| stage == Stage::Started) {
            let was_told = self.jobs.get(&report.id).and_then(|old| old.run.as_ref());
            let is_leaving = report.verdict.state == State::Completing
                || was_told
                    .is_some_and(|old| old.is_leaving && old.started_at == report.started_at);
            let ends_by = match report.verdict.state {
                _ if is_leaving => Some(now),
                State::Suspended => None,
                _ => job.ends_by(now, report.usage.elapsed_seconds),
            };
            job.run = Some(Box::new(Run {
                allocation,
                started_at: report.started_at,
                ends_by,
                is_leaving,
            }));
        }
        job.measure(&self.config, &self.supply);
        job
    }

    fn insert(&mut self, job: Job) {
        self.singleton_keys.insert(job.singleton_key());
        self.line.extend((job.stage == Stage::Waiting).then_some(job.rank));
        if job.run.is_some() {
            self.running.insert(job.id());
            self.load.add(&job.need);
        }
        self.jobs.insert(job.id(), job);
    }

    fn remove(&mut self, id: JobId) -> Option<Job> {
        let job = self.jobs.remove(&id)?;
        self.singleton_keys.remove(&job.singleton_key());
        self.line.remove(&job.rank);
        if self.running.remove(&id) {
            self.load.remove(&job.need);
        }
        job.targets().for_each(|target| self.history.unwatch(target));
        Some(job)
    }

    /// The same user's jobs of the same name that precede this job, in order.
    fn earlier_jobs_of_same_name(&self, job: &Job) -> impl DoubleEndedIterator<Item = JobRef> {
        let least = (job.uid, job.name.clone(), false, JobRef::from(JobId(0)));
        self.singleton_keys.range(least..job.singleton_key()).map(|(.., name)| *name)
    }

    fn awaited(&self, job: &Job, dependency: &Dependency) -> impl Iterator<Item = JobRef> {
        let is_singleton = |all: &Dependency| all.terms.contains(&Term::Singleton);
        let mut is_covered = !is_singleton(dependency);
        // Stop at an earlier job that is itself a singleton: it already waits for the jobs before it.
        let elders = self.earlier_jobs_of_same_name(job).rev().take_while(move |elder| {
            let own = self.jobs.get(&elder.job).and_then(|it| it.attributes.dependency.as_ref());
            !std::mem::replace(&mut is_covered, own.is_some_and(is_singleton))
        });
        dependency.targets().chain(elders)
    }

    /// Those of these tasks of one array for which this dependency could create a cycle.
    pub fn would_create_cycle(&self, ids: &[JobId], dependency: &Dependency) -> BTreeSet<JobId> {
        let overlap = |a: JobRef, b: JobRef| {
            a.job == b.job && a.index.zip(b.index).is_none_or(|(a, b)| a == b)
        };
        let named = self.reached_from(dependency.targets().collect(), overlap);
        let closes_cycle = |job: &&Job| {
            let is_own = |target: &JobRef| overlap(*target, job.rank.arrival);
            // What a singleton waits for differs from task to task.
            let mut elders =
                self.awaited(job, dependency).skip(dependency.targets().count()).peekable();
            named.iter().any(is_own)
                || (elders.peek().is_some()
                    && self.reached_from(elders.collect(), overlap).iter().any(is_own))
        };
        ids.iter().filter_map(|id| self.jobs.get(id)).filter(closes_cycle).map(Job::id).collect()
    }

    /// These jobs, and all that they wait for.
    fn reached_from(
        &self,
        mut open: Vec<JobRef>,
        overlap: impl Fn(JobRef, JobRef) -> bool,
    ) -> BTreeSet<JobRef> {
        let mut seen = BTreeSet::from_iter(open.iter().copied());
        while let Some(target) = open.pop() {
            // An array's tasks have consecutive ids, starting at the array's id.
            let family = self.jobs.range(target.job..).map(|(_, job)| job);
            let family = family.take_while(|job| job.rank.arrival.job == target.job);
            let waiting =
                family.filter(|job| job.run.is_none() && overlap(job.rank.arrival, target));
            let next = waiting.flat_map(|job| {
                job.attributes.dependency.iter().flat_map(|all| self.awaited(job, all))
            });
            open.extend(next.filter(|next| seen.insert(*next)));
        }
        seen
    }
}
