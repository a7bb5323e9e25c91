//! Amends, holds and releases jobs that have not started. Many take one commit.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use super::Registry;
use crate::jobs::Phase;
use crate::quota::{QuotaUsage, SubmissionSize, terms_of};
use crate::submission::{Reopened, Submission};
use crate::{Error, Outcomes, Result};
use jobfence_runtime::supervisor::Admitted;
use jobfence_types::{JobId, QueueAttributes, Report, Request, RequestKey};

/// The report of a job that has not started, after its spec has changed.
pub(super) fn amended(old: Report, new: &Admitted, request: Request) -> Result<Report> {
    let Report { name, requested, requeue, queue, output, error, .. } =
        new.report_without_notes(old.id, request, old.queue.array)?;
    let QueueAttributes { held_by_admin, now, requeued, .. } = old.queue;
    let queue = QueueAttributes { held_by_admin, now, requeued, ..queue };
    Ok(Report { name, requested, requeue, queue, output, error, ..old })
}

pub(super) fn reopened(jobs: Vec<Report>, kept: Admitted) -> Option<Reopened> {
    let ids = jobs.iter().map(|job| job.id).collect();
    let indices = jobs.iter().filter_map(|job| job.reference().index).collect();
    let job = jobs.into_iter().next()?;
    Some(Reopened { ids, indices, submission: Submission::reopened(kept, &job), job })
}

impl Registry {
    fn unstarted_report(&self, id: JobId) -> Result<Report> {
        match self.jobs.get(&id) {
            Some(job) if !matches!(job.phase, Phase::Started(_)) => Ok(job.report.clone()),
            _ => Err(Error::Conflict(format!("job {id} is {}", self.report(id)?.verdict.state))),
        }
    }

    /// Puts together the jobs for which `Submission::reopened` gives the same. No group is empty.
    pub(super) fn group_by_submission(
        &self,
        jobs: impl Iterator<Item = Report>,
    ) -> Result<Vec<Vec<Report>>> {
        let mut groups = BTreeMap::<_, Vec<Report>>::new();
        for job in jobs {
            let time = job.requested.time_limit_seconds.map(f64::to_bits);
            let labels = (job.name.clone(), job.queue.comment.clone());
            groups
                .entry((job.reference().job, self.journal.own_body(job.id)?, time, labels))
                .or_default()
                .push(job);
        }
        Ok(groups.into_values().collect())
    }

    pub fn reopen(&self, ids: &[JobId]) -> Result<(Vec<Reopened>, Outcomes)> {
        let (mut all, mut refused) = (Vec::new(), Outcomes::default());
        let jobs =
            ids.iter().filter_map(|id| refused.unless_refused(*id, self.unstarted_report(*id)));
        for group in self.group_by_submission(jobs)? {
            let kept = self.journal.submission(group[0].id)?;
            all.extend(reopened(group, kept));
        }
        Ok((all, refused))
    }

    /// `ids` are those of one `Reopened`.
    pub fn amend(
        &mut self,
        ids: &[JobId],
        new: Submission,
        array_limit: Option<u32>,
        key: Option<RequestKey>,
    ) -> Result<Outcomes> {
        let (mut outcomes, request) = (Outcomes::default(), self.resolve(&new.spec)?);
        let Some(first) = ids.first() else { return Ok(outcomes) };
        let admitted = Admitted::new(new.spec, new.account, self.host.offer.default_kill_wait);
        let body = self.journal.body_for(*first, &admitted)?;
        let (own, mut more) = (body.len() as u64, QuotaUsage::default());
        let mut amend = |id| {
            let old = self.unstarted_report(id)?;
            let had = terms_of(old.queue.dependency.as_ref());
            let mut report = amended(old, &admitted, request.clone())?;
            more.bytes += own.saturating_sub(self.live(id)?.weight.own);
            more.terms += terms_of(admitted.spec.dependency.as_ref()).saturating_sub(had);
            if let Some((task, limit)) = report.queue.array.as_mut().zip(array_limit) {
                task.limit = NonZeroU32::new(limit);
            }
            new.notes.iter().for_each(|note| report.note(note));
            report.mark_applied(key.clone());
            Ok(report)
        };
        let reports =
            Vec::from_iter(ids.iter().filter_map(|id| outcomes.unless_refused(*id, amend(*id))));
        self.jobs.quotas.check(&admitted.account, more, 0)?;
        let events = self.journal.amend(&reports, &body)?;
        for (report, event) in reports.into_iter().zip(events) {
            let id = report.id;
            tracing::info!(job = %id, user = report.user, "changed on request");
            self.announce(event);
            self.jobs.reweigh(&report, |was| SubmissionSize { own, ..was });
            self.notifier.job_changed(id);
            self.remember(report);
            outcomes.0.insert(id, self.report(id));
        }
        Ok(outcomes)
    }

    pub fn hold(
        &mut self,
        ids: &[JobId],
        by_admin: bool,
        key: Option<RequestKey>,
    ) -> Result<Outcomes> {
        self.set_held(ids, ("held", by_admin), |registry, id| {
            let mut report = registry.unstarted_report(id)?;
            if registry.live(id)?.needs_client {
                return Err(Error::Conflict(format!(
                    "job {id} is in the foreground, and cannot be held"
                )));
            }
            report.queue.held_by_admin |= by_admin;
            report.mark_applied(key.clone());
            Ok(report.into_held())
        })
    }

    pub fn release(
        &mut self,
        ids: &[JobId],
        by_admin: bool,
        key: Option<RequestKey>,
    ) -> Result<Outcomes> {
        self.set_held(ids, ("released", by_admin), |registry, id| {
            let mut report = registry.report(id)?;
            let state = report.verdict.state;
            if !report.held {
                return Err(Error::Conflict(format!("job {id} is {state}, and not held")));
            }
            if std::mem::take(&mut report.queue.held_by_admin) && !by_admin {
                return Err(Error::Forbidden(format!(
                    "root holds job {id}, so only root may release it"
                )));
            }
            report.mark_applied(key.clone());
            Ok(Report { held: false, ..report.unstarted() })
        })
    }

    fn set_held(
        &mut self,
        ids: &[JobId],
        (done, by_admin): (&str, bool),
        change: impl Fn(&Self, JobId) -> Result<Report>,
    ) -> Result<Outcomes> {
        let mut outcomes = Outcomes::default();
        let reports = Vec::from_iter(
            ids.iter().filter_map(|id| outcomes.unless_refused(*id, change(self, *id))),
        );
        let changed = Vec::from_iter(reports.iter().map(|job| job.id));
        self.record_all(reports, None)?;
        for id in changed {
            self.enqueue(id);
            tracing::info!(job = %id, user = self.owner_name(id), by_admin, "{done}");
            outcomes.0.insert(id, self.report(id));
        }
        Ok(outcomes)
    }

    /// Only root may suspend a job that has a maximum time: it would keep its resources with its clock stopped.
    pub fn check_owner_may_suspend(&self, id: JobId) -> Result<()> {
        let attributes = self.report(id)?.queue;
        let most = self.config.queue.max_time(&attributes.partition, attributes.qos.as_deref());
        most.map_or(Ok(()), |(_, whose)| {
            Err(Error::Forbidden(format!(
                "only root may suspend job {id}, since {whose} has a maximum time"
            )))
        })
    }
}
