//! Changes jobs of the local queue, and queues ended ones again. An array's tasks that are alike are checked once.

use super::intake::blame_if;
use super::{Local, rules};
use jobfence_node::{Caller, Error, Outcomes, Reopened, Result, Submission};
use jobfence_types::{
    Array, Invalid, JobChange, JobId, QueueAttributes, Report, RequeueMode, TimeLimit,
    check_comment, check_label,
};

/// Whether two tasks wait, and look the same to a policy but for their ids and files.
fn are_alike(one: &Report, other: &Report) -> bool {
    let view = |job: &Report| {
        let is_waiting = job.started_at.or(job.ended_at).is_none();
        is_waiting.then(|| {
            (job.reference().job, job.held, QueueAttributes { array: None, ..job.queue.clone() })
        })
    };
    (&one.name, &one.requested) == (&other.name, &other.requested)
        && view(one).is_some_and(|it| Some(it) == view(other))
}

impl Local {
    /// A job is checked as a new submission is, so that a requeue bypasses no limit and no policy.
    pub(super) async fn rerun_jobs(
        &self,
        caller: Caller,
        ids: Vec<JobId>,
        change: JobChange,
        mode: RequeueMode,
    ) -> Result<Outcomes> {
        let (groups, mut outcomes) = self.node.reopen_ended(ids).await?;
        for Reopened { ids, job, indices, mut submission } in groups {
            let rerun = async {
                let _turn = self.policy_turn(caller).await?;
                submission.spec = change.clone().apply_to(submission.spec);
                // What root granted to one run is not the owner's to repeat.
                submission.spec.nice.take_if(|nice| *nice < 0 && !caller.is_admin());
                // The policy sees the tasks that are queued.
                let own = job.queue.array.and_then(|task| Array::new(indices, task.limit));
                let whole = std::mem::replace(&mut submission.spec.array, own);
                let is_rewritten = self.vet_submission(&mut submission, caller).await?;
                submission.spec.array = whole;
                self.apply_rules(&mut submission, caller.is_admin())
                    .await
                    .map_err(blame_if(is_rewritten))?;
                self.node.rerun(ids.clone(), submission, mode).await
            };
            outcomes.add(&ids, rerun.await);
        }
        Ok(outcomes)
    }

    pub(super) async fn alter(
        &self,
        caller: Caller,
        mut jobs: Vec<Report>,
        change: JobChange,
    ) -> Result<Outcomes> {
        let (turn, mut outcomes) = (self.policy_turn(caller).await?, Outcomes::default());
        // The jobs may have changed while this request waited for the lock.
        if turn.is_some() {
            let now = self.node.last_known_all(jobs.iter().map(|job| job.id).collect()).await?;
            jobs = now
                .0
                .into_iter()
                .filter_map(|(id, job)| outcomes.unless_refused(id, job))
                .collect();
        }
        for alike in jobs.chunk_by(are_alike) {
            let ids = Vec::from_iter(alike.iter().map(|job| job.id));
            outcomes.add(&ids, self.alter_alike(caller, &alike[0], &ids, &change).await);
        }
        Ok(outcomes)
    }

    /// `job` stands for all of `ids`.
    async fn alter_alike(
        &self,
        caller: Caller,
        job: &Report,
        ids: &[JobId],
        change: &JobChange,
    ) -> Result<Outcomes> {
        let (id, by_admin) = (job.id, caller.is_admin());
        rules::check_nice(change.nice, job.queue.nice, by_admin)?;
        let present = TimeLimit::from_seconds(job.requested.time_limit_seconds);
        if !by_admin && change.time.is_some_and(|limit| limit.is_longer_than(present)) {
            let refusal = |id| {
                Error::Conflict(format!(
                    "job {id}: only root may raise its time limit of {present}"
                ))
            };
            return Ok(Outcomes(ids.iter().map(|id| (*id, Err(refusal(id)))).collect()));
        }
        let (granted, messages) = self.vet_change(job, change, caller).await?;
        let blame = blame_if(granted != *change);
        let outcomes = match job.started_at {
            Some(_) => {
                Outcomes([(id, self.alter_started(job.clone(), granted, by_admin).await)].into())
            }
            None => self.alter_waiting(ids.to_vec(), &granted, caller).await?,
        };
        let finish = |mut job: Report| {
            // The messages go in this reply only, and are not stored: they concern the change, not the job.
            job.notes.extend(messages.iter().cloned());
            job
        };
        Ok(Outcomes(
            outcomes.0.into_iter().map(|(id, job)| (id, job.map(finish).map_err(blame))).collect(),
        ))
    }

    async fn alter_waiting(
        &self,
        ids: Vec<JobId>,
        change: &JobChange,
        caller: Caller,
    ) -> Result<Outcomes> {
        let (groups, mut outcomes) = self.node.reopen(ids).await?;
        for Reopened { ids, submission, .. } in groups {
            outcomes.add(&ids, self.amend(ids.clone(), submission, change, caller).await);
        }
        Ok(outcomes)
    }

    async fn amend(
        &self,
        mut ids: Vec<JobId>,
        mut submission: Submission,
        change: &JobChange,
        caller: Caller,
    ) -> Result<Outcomes> {
        // A longer time limit that root granted is kept unless the time, partition or QoS changes.
        let keeps_time =
            change.time.is_none() && change.partition.is_none() && change.qos.is_none();
        submission.spec = change.clone().apply_to(submission.spec);
        if change.dependency.is_some() {
            self.resolve_dependency(&mut submission.spec, &mut submission.notes).await?;
        }
        self.apply_rules(&mut submission, caller.is_admin() || keeps_time).await?;
        let mut outcomes = Outcomes::default();
        if let Some(new) =
            submission.spec.dependency.as_ref().filter(|_| change.dependency.is_some())
        {
            let cycle =
                || Invalid::new("dependency", "the job would come to wait for itself").into();
            let would_cycle = self.queue().would_create_cycle(&ids, new);
            outcomes.0.extend(
                ids.extract_if(.., |id| would_cycle.contains(id)).map(|id| (id, Err(cycle()))),
            );
        }
        outcomes.add(&ids, self.node.amend(ids.clone(), submission, change.array_limit).await);
        Ok(outcomes)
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
