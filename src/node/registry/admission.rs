//! A job from its submission until it starts.

use std::ops::Bound;

use super::{Client, Phase, Registry};
use crate::job::{Bytes, Cause, JobId, Report, Span, Spec, StepId, TimeLimit, Verdict};
use crate::launch::{Account, ToClient};
use crate::node::state_dir::Attempt;
use crate::node::{Error, Result};
use crate::supervisor::{Admitted, Order};

/// Environments and scripts of one user's unfinished jobs, which the state disk must hold.
const MOST_BYTES_PER_USER: Bytes = Bytes::mib(256);
/// How long a job waits for its client, after its submission or a restart of the daemon.
const CLIENT_PATIENCE: Span = Span::seconds(30);

pub struct Accepted {
    pub report: Report,
    /// False if its key had been used, and this is the earlier job.
    pub is_new: bool,
}

pub enum Routed {
    Done(Box<Report>),
    ToSupervisor(Order, Attempt),
}

impl Registry {
    pub fn accept(&mut self, spec: Spec, account: Account) -> Result<Accepted> {
        let digest = spec
            .key
            .as_ref()
            .map(|_| spec.digest())
            .transpose()
            .map_err(Error::unavailable("encode the job"))?;
        if let Some(key) = &spec.key
            && let Some((id, earlier)) = self.journal.find_key(account.uid, key)?
        {
            if Some(earlier) != digest {
                return Err(Error::Conflict(format!(
                    "key: {key:?} belongs to job {id}, which has another spec; use a new key"
                )));
            }
            return Ok(Accepted { report: self.report(id)?, is_new: false });
        }
        let request = self.host.offer.resolve(&spec)?;
        self.check_disk()?;
        let admitted = Admitted::new(spec, account, self.host.offer.default_kill_wait);
        let bytes = serde_json::to_vec(&admitted)
            .map_err(Error::unavailable("encode the job"))?
            .len() as u64;
        self.check_quota(&admitted.account, bytes)?;

        let mut report = admitted.first_report(self.journal.next_id()?, request)?;
        if report.mail_type.is_some() && self.config.hooks.notify.is_empty() {
            report.note("no mail will be sent, since this node has no notify hook");
        }
        let event = self.journal.insert(&report, &admitted, digest.as_deref(), &[])?;
        tracing::info!(job = %report.id, user = ?report.user, name = ?report.name, "submitted");
        self.announce(event);
        self.add(report.clone(), admitted.spec.attach, bytes);
        Ok(Accepted { report, is_new: true })
    }

    pub fn would_refuse(&self, spec: &Spec) -> bool {
        self.host.offer.resolve(spec).is_err()
    }

    fn check_quota(&self, account: &Account, more_bytes: u64) -> Result<()> {
        let own = self.jobs.values().filter(|job| job.report.uid == account.uid);
        let (count, bytes) = own
            .fold((0, more_bytes), |(count, bytes), job| (count + 1, bytes + job.submission_bytes));
        let most = self.config.jobs.max_unfinished_per_user.get();
        let excess = if count >= most {
            format!("{most} unfinished jobs")
        } else if bytes > MOST_BYTES_PER_USER.0 {
            format!("{MOST_BYTES_PER_USER} of scripts and environments in unfinished jobs")
        } else {
            return Ok(());
        };
        Err(Error::OverQuota(format!(
            "{} has reached the limit of {excess}; wait for some, or cancel them",
            account.name
        )))
    }

    pub fn next_waiting(&self, after: Option<JobId>) -> Option<JobId> {
        self.waiting
            .range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
            .next()
            .copied()
    }

    pub fn attach(&mut self, id: JobId, client: Client) {
        if self.jobs.get(&id).is_some_and(|job| matches!(job.phase, Phase::AwaitingClient)) {
            self.set_phase(id, Phase::Waiting(Some(client)));
            return;
        }
        client.channel.offer(&match self.report(id) {
            Ok(report) if report.verdict.state.has_ended() => {
                ToClient::Ended { step: StepId::MAIN, report: Box::new(report) }
            }
            Ok(_) => ToClient::Refused { reason: format!("job {id} is not waiting for a client") },
            Err(error) => ToClient::Refused { reason: error.to_string() },
        });
    }

    pub fn lose_client(&mut self, id: JobId) -> Result<()> {
        if !self.waiting.contains(&id) {
            return Ok(());
        }
        // If the ending cannot be journalled now, the job expires later.
        self.set_phase(id, Phase::AwaitingClient);
        self.end_unstarted(
            id,
            Cause::Cancel,
            "the job was cancelled before it started, because its client went away",
        )
    }

    pub(super) fn expire_unattached(&mut self) -> Result<()> {
        let overdue = |job: &super::Live| {
            matches!(job.phase, Phase::AwaitingClient) && job.as_of.elapsed() > CLIENT_PATIENCE.0
        };
        let ids: Vec<JobId> =
            self.jobs.values().filter(|job| overdue(job)).map(|job| job.report.id).collect();
        let reason = format!(
            "the job was cancelled because no client attached to it within {CLIENT_PATIENCE}"
        );
        ids.into_iter().try_for_each(|id| self.end_unstarted(id, Cause::Cancel, &reason))
    }

    pub(super) fn end_unstarted(&mut self, id: JobId, cause: Cause, reason: &str) -> Result<()> {
        self.finish(Report {
            verdict: Verdict::ended(cause, reason),
            held: false,
            ..self.live(id)?.report.clone()
        })
    }

    /// Carries out an order for a job that has no supervisor, or says where to send it.
    pub fn route(&mut self, id: JobId, order: Order) -> Result<Routed> {
        let mut report = self.report(id)?;
        let state = report.verdict.state;
        match (self.jobs.get(&id).map(|job| &job.phase), order) {
            (Some(Phase::Started(_)), order) => {
                return Ok(Routed::ToSupervisor(order, Attempt::of(&report)));
            }
            (_, Order::Report) | (None, Order::Cancel { .. } | Order::End { .. }) => {
                return Ok(Routed::Done(Box::new(report)));
            }
            (Some(_), Order::Cancel { reason }) => {
                self.end_unstarted(id, Cause::Cancel, &format!("{reason} before it started"))?
            }
            (Some(_), Order::End { cause, reason, .. }) => {
                self.end_unstarted(id, cause.unwrap_or(Cause::Cancel), &reason)?
            }
            (Some(_), Order::SetTimeLimit { limit, may_raise }) => {
                let present = TimeLimit::from_seconds(report.requested.time_limit_seconds);
                if !may_raise && limit.is_longer_than(present) {
                    return Err(Error::Conflict(format!(
                        "job {id}: only root may raise its time limit of {present}"
                    )));
                }
                report.requested.time_limit_seconds = limit.as_seconds();
                self.record(report, None)?;
            }
            _ => return Err(Error::Conflict(format!("job {id} is {state}, not running"))),
        }
        Ok(Routed::Done(Box::new(self.report(id)?)))
    }
}
