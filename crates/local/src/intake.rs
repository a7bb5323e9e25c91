//! Handles job submissions for the local queue.

use super::queue::Need;
use super::{Local, rules};
use crate::policy::blame;
use jobfence_node::{Accepted, Caller, Error, Result, Submission};
use jobfence_types::{
    Cause, Condition, Dependency, Invalid, JobRef, QueueAttributes, Report, Spec, Term,
    check_no_directives,
};

/// Limits the notes about missing dependency targets, since a dependency may have thousands of terms.
const MAX_NOTES: usize = 8;

pub(super) fn blame_if(is_rewritten: bool) -> fn(Error) -> Error {
    if is_rewritten { blame } else { std::convert::identity }
}

impl Local {
    pub(super) async fn submit_job(
        &self,
        caller: Caller,
        spec: Spec,
        is_dry_run: bool,
    ) -> Result<Accepted> {
        let mut submission = self.node.receive(caller, spec).await?;
        let turn = self.policy_turn(caller).await?;
        let accepted = match self.node.earlier(&submission).await? {
            Some(report) => Accepted { report, is_new: false },
            None => {
                check_no_directives(&submission.spec)?;
                rules::check_nice(submission.spec.nice, 0, caller.is_admin())?;
                let is_rewritten = self.vet_submission(&mut submission, caller).await?;
                self.resolve_dependency(&mut submission.spec, &mut submission.notes).await?;
                self.apply_rules(&mut submission, caller.is_admin())
                    .await
                    .map_err(blame_if(is_rewritten))?;
                self.check_parent(&submission).await?;
                if is_dry_run {
                    return Ok(Accepted {
                        report: self.node.preview(submission).await?,
                        is_new: false,
                    });
                }
                let waits_for_client = submission.spec.attach;
                let accepted = self.node.accept(submission).await?;
                if waits_for_client {
                    return Ok(accepted);
                }
                accepted
            }
        };
        drop(turn);
        if !accepted.report.queue.now {
            return Ok(accepted);
        }
        Ok(Accepted { report: self.await_start(accepted.report).await?, ..accepted })
    }

    pub(super) async fn apply_rules(
        &self,
        submission: &mut Submission,
        may_exceed_time: bool,
    ) -> Result<()> {
        let user = submission.account().name.clone();
        let spec = &mut submission.spec;
        let by_gpus =
            if spec.takes_cpus_from_gpus() { Some(self.node.resolve(spec).await?) } else { None };
        rules::complete(&self.config(), spec, &user, may_exceed_time)?;
        if let Some(default) = by_gpus {
            spec.cpus_per_task = rules::cpus_within_limits(&self.config(), spec, &default, &user);
        }
        let mut request = self.node.resolve(spec).await?;
        if let Some(less) = rules::lesser_memory(&self.config(), spec, &request, &user) {
            spec.mem = Some(less);
            request = self.node.resolve(spec).await?;
        }
        self.mirror.catch_up().await?;
        Ok(rules::check(&self.config(), spec, &request, &user, self.queue().supply())?)
    }

    /// Refuses a job that would wait for ever for the job that waits for it.
    async fn check_parent(&self, submission: &Submission) -> Result<()> {
        let spec = &submission.spec;
        let Some(parent) = spec.parent else { return Ok(()) };
        let (request, queue) = (self.node.resolve(spec).await?, self.queue());
        let need = Need::of(
            &request,
            &submission.account().name,
            &QueueAttributes::of(spec),
            &self.config(),
            queue.supply(),
        );
        if !queue.would_wait_for(parent, &need) {
            return Ok(());
        }
        Err(Error::Conflict(format!(
            "this runs inside job {parent}, which holds what a new job would need, so that could never start; \
             use `srun`, which runs a command as a step of job {parent}"
        )))
    }

    /// Normalises each dependency target's id. A target that is not in the journal counts as met, or is an error.
    pub(super) async fn resolve_dependency(
        &self,
        spec: &mut Spec,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let Some(Dependency { terms: asked, needs_one }) = spec.dependency.take() else {
            return Ok(());
        };
        let (mut terms, mut is_met) = (Vec::new(), false);
        for term in asked {
            let Term::On(condition, target) = term else {
                terms.push(term);
                continue;
            };
            let found = self.node.results(target, None, 1).await?;
            match (found.first().map(|job| job.reference), condition) {
                (Some(JobRef { job, .. }), _) if job == target.job => terms.push(term),
                (Some(task), _) => terms.push(Term::On(condition, task)),
                (None, Condition::Started { .. } | Condition::Ended) => {
                    let note = || format!("there is no job {target}, so {term} counts as met");
                    notes.extend((notes.len() < MAX_NOTES).then(note));
                    is_met |= needs_one;
                }
                (None, _) => {
                    let problem =
                        format!("there is no job {target}, so nobody can tell how it ended");
                    return Err(Invalid::new("dependency", problem).into());
                }
            }
        }
        spec.dependency = (!is_met).then_some(Dependency { terms, needs_one });
        Ok(())
    }

    /// Waits for a `--now` job to start. It stays queued only while its GPUs are prepared, which has a timeout.
    async fn await_start(&self, mut job: Report) -> Result<Report> {
        let mut changes = self.node.changes();
        loop {
            changes.mark_unchanged();
            job = self.node.last_known(job.id).await?;
            if job.verdict.cause == Some(Cause::Refused) {
                return Err(Error::Conflict(job.verdict.reason));
            }
            if job.started_at.or(job.ended_at).is_some()
                || job.held
                || changes.changed().await.is_err()
            {
                return Ok(job);
            }
        }
    }
}
