//! Jobs that have not started: attaching their clients, handling requests for them, and ending them.

use std::collections::BTreeSet;

use super::Registry;
use crate::jobs::{Client, Live, Phase};
use crate::state_dir::Attempt;
use crate::{Error, Result};
use jobfence_runtime::launch::ToClient;
use jobfence_runtime::supervisor::SupervisorRequest;
use jobfence_types::{Cause, JobId, Report, Span, StepId, TimeLimit, Uid, Verdict};

/// How long a job waits for its client, after its submission or a restart of the daemon.
const CLIENT_TIMEOUT: Span = Span::seconds(30);

pub enum Routed {
    Done(Box<Report>),
    ToSupervisor(Box<SupervisorRequest>, Attempt),
}

impl Registry {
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
        if !self.jobs.waiting().contains(&id) {
            return Ok(());
        }
        // Set the phase first: if journalling the cancellation fails, `expire_unattached` ends the job later.
        self.set_phase(id, Phase::AwaitingClient);
        self.end_unstarted(
            id,
            Cause::Cancel,
            "the job was cancelled before it started, because its client went away",
        )
    }

    pub(super) fn expire_unattached(&mut self) -> Result<()> {
        let overdue = |job: &Live| {
            matches!(job.phase, Phase::AwaitingClient) && job.as_of.elapsed() > CLIENT_TIMEOUT.0
        };
        let ids: Vec<JobId> =
            self.jobs.values().filter(|job| overdue(job)).map(|job| job.report.id).collect();
        let reason = format!(
            "the job was cancelled because no client attached to it within {CLIENT_TIMEOUT}"
        );
        self.end_all_unstarted(&ids, Cause::Cancel, &reason, None).map(drop)
    }

    pub(super) fn end_unstarted(&mut self, id: JobId, cause: Cause, reason: &str) -> Result<()> {
        self.end_all_unstarted(&[id], cause, reason, None).map(drop)
    }

    /// Ends those of `ids` that have not started. Returns the ids of the started jobs, which keep running.
    pub fn end_all_unstarted(
        &mut self,
        ids: &[JobId],
        cause: Cause,
        reason: &str,
        cancelled_by: Option<Uid>,
    ) -> Result<Vec<JobId>> {
        self.end_unstarted_with(ids, cancelled_by, |_| Verdict::ended(cause, reason))
    }

    /// Like `end_all_unstarted`, but adds to the reason whether the job had run before.
    pub fn cancel_all_unstarted(
        &mut self,
        ids: &[JobId],
        reason: &str,
        by: Option<Uid>,
    ) -> Result<Vec<JobId>> {
        self.end_unstarted_with(ids, by, |job| {
            let when =
                if job.attempt > 1 { "while it waited to run again" } else { "before it started" };
            Verdict::ended(Cause::Cancel, format!("{reason} {when}"))
        })
    }

    fn end_unstarted_with(
        &mut self,
        ids: &[JobId],
        cancelled_by: Option<Uid>,
        verdict: impl Fn(&Report) -> Verdict,
    ) -> Result<Vec<JobId>> {
        let live = BTreeSet::from_iter(ids).into_iter().filter_map(|id| self.jobs.get(id));
        let (started, unstarted): (Vec<_>, Vec<_>) =
            live.partition(|job| matches!(job.phase, Phase::Started(_)));
        let started = started.into_iter().map(|job| job.report.id).collect();
        let ending = |job: &Live| Report {
            verdict: verdict(&job.report),
            held: false,
            cancelled_by,
            ..job.report.clone()
        };
        self.finish_all(unstarted.into_iter().map(ending).collect()).map(|()| started)
    }

    /// Handles a request for a job that has no supervisor, or returns the attempt whose supervisor must handle it.
    pub fn route(&mut self, id: JobId, request: SupervisorRequest) -> Result<Routed> {
        let mut report = self.report(id)?;
        let state = report.verdict.state;
        match (self.jobs.get(&id).map(|job| &job.phase), request) {
            (Some(Phase::Started(_)), request) => {
                return Ok(Routed::ToSupervisor(Box::new(request), Attempt::of(&report)));
            }
            (_, SupervisorRequest::Report)
            | (None, SupervisorRequest::Cancel { .. } | SupervisorRequest::End { .. }) => {
                return Ok(Routed::Done(Box::new(report)));
            }
            (Some(_), SupervisorRequest::Cancel { reason, by }) => {
                self.cancel_all_unstarted(&[id], &reason, by)?;
            }
            (None, SupervisorRequest::Requeue { .. }) => {
                return Err(Error::Conflict(format!(
                    "job {id} has just ended as {state}; ask once more to run it again"
                )));
            }
            (Some(_), SupervisorRequest::End { cause, reason, .. })
                if report.requested.assigned =>
            {
                self.end_unstarted(id, cause.unwrap_or(Cause::Cancel), &reason)?
            }
            (Some(_), SupervisorRequest::SetTimeLimit { limit, may_raise }) => {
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
