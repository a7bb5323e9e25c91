//! Queues a job again after it has ended.

use jiff::Timestamp;

use super::Registry;
use super::submissions::{amended, size_of};
use crate::quota::{QuotaUsage, SubmissionSize, terms_of};
use crate::submission::Submission;
use crate::{Error, Result};
use jobfence_runtime::supervisor::Admitted;
use jobfence_types::{JobId, Report, RequestKey, RequeueMode, Requeued};

impl Registry {
    fn rerunnable(&self, id: JobId) -> Result<(Report, Submission)> {
        let ended = self.report(id)?;
        let kept_for = self.config.journal.keep_environment_for;
        let why = match self.journal.kept_submission(id)? {
            _ if self.jobs.contains_key(&id) => "has just been queued again".to_owned(),
            None => {
                "cannot run again, since its command is no longer kept; submit it again".to_owned()
            }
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
                let submission = Submission::reopened(kept, &ended);
                return Ok((ended, submission));
            }
        };
        Err(Error::Conflict(format!("job {} {why}", ended.reference())))
    }

    pub fn reopen_ended(&self, id: JobId) -> Result<Submission> {
        self.rerunnable(id).map(|(_, submission)| submission)
    }

    pub fn rerun(
        &mut self,
        id: JobId,
        new: Submission,
        mode: RequeueMode,
        key: Option<RequestKey>,
    ) -> Result<Report> {
        let (ended, old) = self.rerunnable(id)?;
        let request = self.resolve(&new.spec)?;
        self.check_state_disk()?;
        // Unless it has changed, a task goes on sharing its array's submission.
        let has_changed = new.spec != old.spec;
        let admitted = Admitted::new(new.spec, new.account, self.host.offer.default_kill_wait);
        let kept = self.journal.submission_size(id)?;
        let weight = SubmissionSize {
            own: if has_changed { size_of(&admitted)? } else { kept.own },
            ..kept
        };
        let terms = terms_of(admitted.spec.dependency.as_ref());
        let more = QuotaUsage { jobs: 1, bytes: weight.own + weight.shared, terms };
        self.jobs.quotas.check(
            &admitted.account,
            more,
            self.config.jobs.max_unfinished_per_user.get(),
        )?;

        // A job that never started has no checkpoint, which its restart count would promise.
        let next = if ended.allocation.is_some() {
            ended.next_attempt()
        } else {
            ended.clone().unstarted()
        };
        let mut next = amended(next, &admitted, request)?;
        next.queue.now = false;
        let behind = JobId(self.journal.next_id()?.0 - 1);
        next.queue.requeued = Some(Requeued { behind, at: Timestamp::now() });
        // A cancel and a requeue must not lift root's hold.
        if mode == RequeueMode::Held || next.queue.held_by_admin {
            next = next.into_held();
        }
        new.notes.iter().for_each(|note| next.note(note));
        next.mark_applied(key);
        let event = self.journal.rerun(&ended, &next, has_changed.then_some(&admitted))?;
        tracing::info!(job = %id, user = next.user, "queued again after its end");
        self.announce(event);
        self.notifier.endings.remove(&id);
        // The jobs that depend on this one must be judged again.
        self.notifier.node_changed();
        self.add(next, false, weight);
        self.report(id)
    }
}
