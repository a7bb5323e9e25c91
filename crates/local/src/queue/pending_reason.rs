//! Explains why a job is pending, as Slurm's reason code and as a sentence.

use jiff::Timestamp;

use super::Queue;
use super::history::DependencyState;
use super::job::Job;
use super::need::{Claim, Holder, Pool, Resource};
use super::pass::{Gate, Pass, StartBlocker};
use jobfence_node::Stage;
use jobfence_types::{Dependency, PendingReason, Report, State};

impl Claim {
    fn code(&self) -> &'static str {
        use {Holder::*, Resource::*};
        match &self.pool {
            Pool::Array(_) => "JobArrayTaskLimit",
            Pool::Licence(_) => "Licenses",
            Pool::Limit(Qos(_), Cpus) => "QOSGrpCpuLimit",
            Pool::Limit(Qos(_), Memory) => "QOSGrpMemLimit",
            Pool::Limit(Qos(_), Gpus) => "QOSGrpGRES",
            Pool::Limit(User(_) | Account(_), Cpus) => "AssocGrpCpuLimit",
            Pool::Limit(User(_) | Account(_), Memory) => "AssocGrpMemLimit",
            Pool::Limit(User(_) | Account(_), Gpus) => "AssocGrpGRES",
        }
    }

    /// The field of the job spec that causes this claim.
    pub fn field(&self) -> &'static str {
        match &self.pool {
            Pool::Array(_) => "array",
            Pool::Licence(_) => "licenses",
            Pool::Limit(_, Resource::Cpus) => "cpus_per_task",
            Pool::Limit(_, Resource::Memory) => "mem",
            Pool::Limit(_, Resource::Gpus) => "gpus",
        }
    }

    /// The message for a claim that is larger than its whole pool.
    pub fn over_limit_message(&self) -> String {
        let Self { pool, amount, most } = self;
        format!(
            "it asks for {}, and {pool} is limited to {}",
            pool.amount(*amount),
            pool.amount(*most)
        )
    }
}

impl Queue {
    /// `None` for a job that has ended.
    pub fn pending_reason(&self, report: &Report, now: Timestamp) -> Option<PendingReason> {
        let job = self.jobs.get(&report.id).filter(|_| !report.verdict.state.has_ended())?;
        let pass =
            if self.pass.has_reached(Some(&job.rank)) { &self.pass } else { &self.last_pass };
        let own = || report.verdict.reason.clone();
        let (code, reason) = match job.stage {
            _ if report.started_at.is_some() && report.verdict.state == State::Pending => {
                ("Prolog", own())
            }
            _ if report.started_at.is_some() => ("None", String::new()),
            _ if report.queue.held_by_admin => ("JobHeldAdmin", own()),
            _ if report.held => ("JobHeldUser", own()),
            Stage::Waiting => self.explain(job, pass, now),
            _ => ("None", own()),
        };
        let head =
            pass.head.as_ref().filter(|head| head.id == report.id && report.started_at.is_none());
        Some(PendingReason {
            priority: job.rank.priority.0,
            code: code.to_owned(),
            reason,
            unmet: self
                .terms_that(job, now, |prospect| prospect != DependencyState::Met)
                .filter(|_| job.run.is_none()),
            expected_start: head.and_then(|head| head.starts_at),
        })
    }

    fn terms_that(
        &self,
        job: &Job,
        now: Timestamp,
        are: fn(DependencyState) -> bool,
    ) -> Option<Dependency> {
        let (all, needs_one) =
            job.attributes.dependency.as_ref().map(|all| (all.terms.len(), all.needs_one))?;
        let terms: Vec<_> =
            self.prospects(job, now).filter(|it| are(it.1)).map(|it| it.0).collect();
        let counts = if needs_one { terms.len() == all } else { !terms.is_empty() };
        counts.then_some(Dependency { terms, needs_one })
    }

    pub(super) fn never_met(&self, job: &Job, now: Timestamp) -> String {
        let terms = self.terms_that(job, now, |prospect| prospect == DependencyState::Never);
        format!("its dependency {} can never be met", brief(terms))
    }

    pub(super) fn explain(&self, job: &Job, pass: &Pass, now: Timestamp) -> (&'static str, String) {
        match self.gate(job, pass, now) {
            Some(Gate::Begin(at)) => ("BeginTime", format!("the job waits until {at:.0}")),
            Some(Gate::Dependency(DependencyState::Never)) => (
                "DependencyNeverSatisfied",
                format!("the job can never run: {}", self.never_met(job, now)),
            ),
            Some(Gate::Dependency(_)) => {
                let unmet = self.terms_that(job, now, |prospect| prospect != DependencyState::Met);
                ("Dependency", format!("the job waits for its dependency {}", brief(unmet)))
            }
            Some(Gate::Limit(claim)) if claim.amount > claim.most => {
                (claim.code(), format!("the job can never run: {}", claim.over_limit_message()))
            }
            Some(Gate::Limit(claim @ Claim { pool, most, .. })) => {
                let (most, used) = (pool.amount(*most), pool.amount(self.load.used(pool)));
                (
                    claim.code(),
                    format!(
                        "the job waits since {pool} is limited to {most}, and has {used} in use"
                    ),
                )
            }
            Some(Gate::Behind(claim @ Claim { pool, most, .. }, first)) => {
                let limit = format!("{pool} is limited to {}", pool.amount(*most));
                (claim.code(), format!("the job waits its turn behind job {first}, since {limit}"))
            }
            None => self.explain_turn(job, pass),
        }
    }

    fn explain_turn(&self, job: &Job, pass: &Pass) -> (&'static str, String) {
        let is_lasting = |blocker| matches!(blocker, StartBlocker::Withheld | StartBlocker::Closed);
        let shared =
            pass.refusal(job).map(|(.., refusal)| refusal).filter(|it| is_lasting(it.blocker));
        match (pass.own_refusal(job.id()).or(shared), &pass.head) {
            (Some(refusal), _) if is_lasting(refusal.blocker) => {
                ("ReqNodeNotAvail", refusal.reason.clone())
            }
            (Some(refusal), _) => ("Resources", refusal.reason.clone()),
            (None, Some(head)) => {
                let first = self.jobs.get(&head.id).map(|it| it.rank);
                let is_by_use = first.is_some_and(|first| {
                    (first.tier, first.priority) == (job.rank.tier, job.rank.priority)
                        && first.turn > job.rank.turn
                });
                let why = if is_by_use { ", whose user has lately used less" } else { "" };
                ("Priority", format!("the job waits its turn behind job {}{why}", head.id))
            }
            (None, None) => ("None", "the job has not started".to_owned()),
        }
    }
}

/// Formats a dependency with only its first few terms, since it may have thousands.
fn brief(dependency: Option<Dependency>) -> String {
    const SHOWN: usize = 8;
    let mut dependency = dependency.unwrap_or_default();
    let more = dependency.terms.len().saturating_sub(SHOWN);
    dependency.terms.truncate(SHOWN);
    if more > 0 { format!("{dependency} and {more} more") } else { dependency.to_string() }
}
