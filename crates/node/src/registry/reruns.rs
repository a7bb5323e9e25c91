//! Queues jobs again after they have ended.

use jiff::Timestamp;

use super::Registry;
use super::changes::{amended, reopened};
use crate::quota::{QuotaUsage, SubmissionSize, terms_of};
use crate::submission::{Reopened, Submission};
use crate::{Error, Outcomes, Result};
use jobfence_runtime::supervisor::Admitted;
use jobfence_types::{JobId, Report, RequestKey, RequeueMode, Requeued};

fn refusal(job: &Report, why: &str) -> Error {
    Error::Conflict(format!("job {} {why}", job.reference()))
}

impl Registry {
    /// The jobs that can run again, grouped by their submission. The others go to `refused`.
    fn rerunnable(
        &self,
        ids: &[JobId],
        refused: &mut Outcomes,
    ) -> Result<Vec<(Vec<Report>, Admitted)>> {
        let ended = |id| match self.report(id)? {
            job if self.jobs.contains_key(&id) => Err(refusal(&job, "has just been queued again")),
            job => Ok(job),
        };
        let (mut all, kept_for) = (Vec::new(), self.config.journal.keep_environment_for);
        for jobs in self.group_by_submission(
            ids.iter().filter_map(|id| refused.unless_refused(*id, ended(*id))),
        )? {
            let why = match self.journal.kept_submission(jobs[0].id)? {
                None => "cannot run again, since its command is no longer kept; submit it again"
                    .to_owned(),
                Some(kept) if kept.spec.attach => {
                    "ran in the foreground, and cannot be queued again".to_owned()
                }
                Some(kept) if kept.spec.requeue == Some(false) => {
                    "has --no-requeue; submit it again".to_owned()
                }
                Some(kept) if kept.is_environment_erased => format!(
                    "cannot run again, since its environment was erased {kept_for} after its end; \
                     `jobfence show` says how it was submitted"
                ),
                Some(kept) => {
                    all.push((jobs, kept));
                    continue;
                }
            };
            refused.0.extend(jobs.iter().map(|job| (job.id, Err(refusal(job, &why)))));
        }
        Ok(all)
    }

    pub fn reopen_ended(&self, ids: &[JobId]) -> Result<(Vec<Reopened>, Outcomes)> {
        let mut refused = Outcomes::default();
        let groups = self.rerunnable(ids, &mut refused)?;
        Ok((groups.into_iter().filter_map(|(jobs, kept)| reopened(jobs, kept)).collect(), refused))
    }

    /// `ids` are those of one `Reopened`.
    pub fn rerun(
        &mut self,
        ids: &[JobId],
        new: &Submission,
        mode: RequeueMode,
        key: Option<RequestKey>,
    ) -> Result<Outcomes> {
        let mut outcomes = Outcomes::default();
        for (ended, kept) in self.rerunnable(ids, &mut outcomes)? {
            let ids = Vec::from_iter(ended.iter().map(|job| job.id));
            let queued = self.queue_again((&ended, kept), new, mode, &key);
            outcomes.add(&ids, queued.map(|()| self.outcomes(ids.iter().copied())));
        }
        Ok(outcomes)
    }

    fn queue_again(
        &mut self,
        (ended, kept): (&[Report], Admitted),
        new: &Submission,
        mode: RequeueMode,
        key: &Option<RequestKey>,
    ) -> Result<()> {
        let Some(first) = ended.first() else { return Ok(()) };
        let request = self.resolve(&new.spec)?;
        self.check_state_disk()?;
        let admitted =
            Admitted::new(new.spec.clone(), new.account.clone(), self.host.offer.default_kill_wait);
        // Unless it has changed, a task goes on sharing its array's submission.
        let has_changed = new.spec != Submission::reopened(kept, first).spec;
        let body = has_changed.then(|| self.journal.body_for(first.id, &admitted)).transpose()?;
        let was = self.journal.submission_size(first.id)?;
        let weight =
            SubmissionSize { own: body.as_ref().map_or(was.own, |body| body.len() as u64), ..was };
        let (jobs, terms) = (ended.len(), terms_of(admitted.spec.dependency.as_ref()));
        let more = QuotaUsage {
            jobs,
            bytes: weight.own * jobs as u64 + weight.shared,
            terms: terms * jobs,
        };
        self.jobs.quotas.check(
            &admitted.account,
            more,
            self.config.jobs.max_unfinished_per_user.get(),
        )?;

        let requeued =
            Requeued { behind: JobId(self.journal.next_id()?.0 - 1), at: Timestamp::now() };
        let next_of = |ended: &Report| {
            // A job that never started has no checkpoint, which its restart count would promise.
            let next = if ended.allocation.is_some() {
                ended.next_attempt()
            } else {
                ended.clone().unstarted()
            };
            let mut next = amended(next, &admitted, request.clone())?;
            (next.queue.now, next.queue.requeued) = (false, Some(requeued));
            // A cancel and a requeue must not lift root's hold.
            if mode == RequeueMode::Held || next.queue.held_by_admin {
                next = next.into_held();
            }
            new.notes.iter().for_each(|note| next.note(note));
            next.mark_applied(key.clone());
            Ok(next)
        };
        let next = ended.iter().map(next_of).collect::<Result<Vec<_>>>()?;
        let events = self.journal.rerun(ended, &next, body.as_deref())?;
        for (next, event) in next.into_iter().zip(events) {
            tracing::info!(job = %next.id, user = next.user, "queued again after its end");
            self.announce(event);
            self.notifier.endings.remove(&next.id);
            self.add(next, false, weight);
        }
        // The jobs that depend on these must be judged again.
        self.notifier.node_changed();
        Ok(())
    }
}
