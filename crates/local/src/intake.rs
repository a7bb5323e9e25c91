//! Handles job submissions and changes for the local queue.

use super::queue::Need;
use super::{Local, rules};
use crate::policy::blame;
use jobfence_node::{Accepted, Caller, Error, Result, Submission};
use jobfence_types::{
    Array, Cause, Condition, Dependency, Invalid, JobChange, JobRef, QueueAttributes, Report,
    RequeueMode, Spec, Term, check_comment, check_label, check_no_directives,
};

/// Limits the notes about missing dependency targets, since a dependency may have thousands of terms.
const MAX_NOTES: usize = 8;

fn blame_if(is_rewritten: bool) -> fn(Error) -> Error {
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

    async fn apply_rules(&self, submission: &mut Submission, may_exceed_time: bool) -> Result<()> {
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

    /// The job is checked as a new submission is, so that a requeue bypasses no limit and no policy.
    pub(super) async fn rerun_job(
        &self,
        caller: Caller,
        job: Report,
        change: JobChange,
        mode: RequeueMode,
    ) -> Result<Report> {
        let mut submission = self.node.reopen_ended(job.id).await?;
        let _turn = self.policy_turn(caller).await?;
        submission.spec = change.apply_to(submission.spec);
        // What root granted to one run is not the owner's to repeat.
        submission.spec.nice.take_if(|nice| *nice < 0 && !caller.is_admin());
        // The policy sees the one task that is queued.
        let own = job.queue.array.and_then(|task| Array::new([task.index], task.limit));
        let whole = std::mem::replace(&mut submission.spec.array, own);
        let is_rewritten = self.vet_submission(&mut submission, caller).await?;
        submission.spec.array = whole;
        self.apply_rules(&mut submission, caller.is_admin())
            .await
            .map_err(blame_if(is_rewritten))?;
        self.node.rerun(job.id, submission, mode).await
    }

    /// Normalises each dependency target's id. A target that is not in the journal counts as met, or is an error.
    async fn resolve_dependency(&self, spec: &mut Spec, notes: &mut Vec<String>) -> Result<()> {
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

    pub(super) async fn alter(
        &self,
        caller: Caller,
        job: Report,
        change: JobChange,
    ) -> Result<Report> {
        let turn = self.policy_turn(caller).await?;
        // The job may have changed while this request waited for the lock.
        let job = if turn.is_some() { self.node.last_known(job.id).await? } else { job };
        let by_admin = caller.is_admin();
        rules::check_nice(change.nice, job.queue.nice, by_admin)?;
        let present = jobfence_types::TimeLimit::from_seconds(job.requested.time_limit_seconds);
        if !by_admin && change.time.is_some_and(|limit| limit.is_longer_than(present)) {
            let id = job.id;
            return Err(Error::Conflict(format!(
                "job {id}: only root may raise its time limit of {present}"
            )));
        }
        let (granted, messages) = self.vet_change(&job, &change, caller).await?;
        let is_rewritten = granted != change;
        let altered = match job.started_at {
            Some(_) => self.alter_started(job, granted, by_admin).await,
            None => self.alter_waiting(job, granted, caller).await,
        };
        let mut job = altered.map_err(blame_if(is_rewritten))?;
        // The messages go in this reply only, and are not stored: they concern the change, not the job.
        job.notes.extend(messages);
        Ok(job)
    }

    async fn alter_waiting(
        &self,
        job: Report,
        change: JobChange,
        caller: Caller,
    ) -> Result<Report> {
        let mut submission = self.node.reopen(job.id).await?;
        let (array_limit, has_new_dependency) = (change.array_limit, change.dependency.is_some());
        // A longer time limit that root granted is kept unless the time, partition or QoS changes.
        let keeps_time =
            change.time.is_none() && change.partition.is_none() && change.qos.is_none();
        submission.spec = change.apply_to(submission.spec);
        if has_new_dependency {
            self.resolve_dependency(&mut submission.spec, &mut submission.notes).await?;
        }
        self.apply_rules(&mut submission, caller.is_admin() || keeps_time).await?;
        let dependency = submission.spec.dependency.as_ref().filter(|_| has_new_dependency);
        if dependency.is_some_and(|new| self.queue().would_create_cycle(job.id, new)) {
            return Err(Invalid::new("dependency", "the job would come to wait for itself").into());
        }
        self.node.amend(job.id, submission, array_limit).await
    }

    async fn alter_started(
        &self,
        mut job: Report,
        change: JobChange,
        by_admin: bool,
    ) -> Result<Report> {
        // `array_limit` is allowed here, since it applies to the array's tasks that have not started.
        let rest = JobChange {
            time: None,
            name: None,
            comment: None,
            array_limit: None,
            ..change.clone()
        };
        if rest != JobChange::default() {
            return Err(Error::Conflict(format!(
                "job {} has started, so only its time limit, name and comment can change",
                job.id
            )));
        }
        change.name.iter().try_for_each(|name| check_label("name", name))?;
        change
            .comment
            .iter()
            .filter(|text| !text.is_empty())
            .try_for_each(|text| check_comment(text))?;
        if let Some(limit) = change.time {
            job = self.node.set_time_limit(job.id, limit, by_admin).await?;
        }
        if change.name.is_some() || change.comment.is_some() {
            job = self.node.relabel(job.id, &change).await?;
        }
        Ok(job)
    }
}
