//! The interface for a controller that leaves placement to the node, and decides only what starts when.

use std::collections::BTreeSet;

use super::once::current_key;
use super::supervisors;
use crate::queue_update::Update;
use crate::submission::Submission;
use crate::{Accepted, Caller, Error, Node, Result, Wait};
use jobfence_runtime::launch::Account;
use jobfence_runtime::supervisor::SupervisorRequest;
use jobfence_types::{Cause, JobChange, JobId, Report, Request, RequeueMode, Spec, Uid};

impl Node {
    /// Validates the spec without regard to the node's resources, and looks up the job's account.
    pub async fn receive(&self, caller: Caller, spec: Spec) -> Result<Submission> {
        spec.validate()?;
        let account = self.accounts.for_job(caller, spec.user.as_deref()).await?;
        let digest = spec.key.as_ref().map(|_| spec.digest()).transpose();
        let digest = digest.map_err(Error::unavailable("encode the job"))?;
        Ok(Submission { spec, notes: Vec::new(), account, digest })
    }

    /// The job already submitted with this submission's idempotency key, if any.
    pub async fn earlier(&self, submission: &Submission) -> Result<Option<Report>> {
        let Some(key) = submission.spec.key.clone() else { return Ok(None) };
        let (uid, digest) = (submission.account.uid, submission.digest.clone());
        self.with(move |registry| registry.job_with_key(uid, &key, digest.as_deref())).await
    }

    /// Resolves a spec into a resource request for this node. Fails if it could never be granted.
    pub async fn resolve(&self, spec: &Spec) -> Result<Request> {
        spec.validate()?;
        if spec.wants_gpus() {
            self.learn_gpus(spec.clone()).await?;
        }
        let spec = spec.clone();
        self.with(move |registry| {
            registry.measure_host_memory().and_then(|()| registry.resolve(&spec))
        })
        .await
    }

    /// Journals the submission as a waiting job, or as one job per array task.
    pub async fn accept(&self, submission: Submission) -> Result<Accepted> {
        submission.spec.validate()?;
        self.with(move |registry| registry.accept(submission)).await
    }

    /// Dry run: returns the report that `accept` would.
    pub async fn preview(&self, submission: Submission) -> Result<Report> {
        self.with(move |registry| Ok(registry.draft(submission)?.main())).await
    }

    /// The account of an unfinished job.
    pub async fn owner_of(&self, id: JobId) -> Result<Account> {
        self.with(move |registry| registry.owner_of(id)).await
    }

    /// Returns the current spec of a job that has not started, for the caller to edit and pass to `amend`.
    pub async fn reopen(&self, id: JobId) -> Result<Submission> {
        self.with(move |registry| registry.reopen(id)).await
    }

    pub async fn amend(
        &self,
        id: JobId,
        new: Submission,
        array_limit: Option<u32>,
    ) -> Result<Report> {
        new.spec.validate()?;
        let key = current_key();
        self.with(move |registry| registry.amend(id, new, array_limit, key)).await
    }

    /// Changes the name and the comment of a started job. Ignores the other fields of `change`.
    pub async fn relabel(&self, id: JobId, change: &JobChange) -> Result<Report> {
        let (name, comment) = (change.name.clone(), change.comment.clone());
        self.request(id, SupervisorRequest::Relabel { name, comment }).await
    }

    /// Returns and clears the pending changes, so there must be only one caller.
    pub async fn update(&self) -> Result<Update> {
        self.with(|registry| registry.take_update()).await
    }

    /// Like `update`, but lists every unfinished job, for a caller that has discarded its state.
    pub async fn first_update(&self) -> Result<Update> {
        self.with(|registry| registry.take_first_update()).await
    }

    /// Starts a waiting job now, or says why it must wait.
    pub async fn start(&self, id: JobId) -> Result<Option<Wait>> {
        let node = self.clone();
        let runtime = tokio::runtime::Handle::current();
        self.with(move |registry| {
            Ok(registry
                .start(id)
                .map(|started| {
                    started.map(|started| runtime.spawn(supervisors::follow(node, started)))
                })
                .err())
        })
        .await
    }

    /// Cancels the MIG slice reservations that `start` made for waiting jobs, except those of `jobs`.
    pub async fn keep_slices_for(&self, jobs: BTreeSet<JobId>) -> Result<()> {
        self.change(move |registry| registry.keep_reservations(&jobs)).await
    }

    /// Ends a job, unless it has started.
    pub async fn abandon(&self, id: JobId, cause: Cause, reason: String) -> Result<()> {
        self.with(move |registry| registry.end_all_unstarted(&[id], cause, &reason, None).map(drop))
            .await
    }

    /// Cancels the jobs, the unstarted ones in one transaction. Tries all of them, and returns the first error.
    pub async fn cancel_all(&self, ids: Vec<JobId>, reason: String, by: Uid) -> Result<()> {
        let why = reason.clone();
        let started =
            self.with(move |registry| registry.cancel_all_unstarted(&ids, &why, Some(by)));
        let cancels = started.await?.into_iter().map(|id| self.cancel(id, reason.clone(), by));
        futures_util::future::join_all(cancels)
            .await
            .into_iter()
            .try_for_each(|done| done.map(drop))
    }

    pub async fn hold(&self, id: JobId, by_admin: bool) -> Result<Report> {
        self.with(move |registry| registry.hold(id, by_admin)).await
    }

    /// Releases a held job into the queue.
    pub async fn release(&self, id: JobId, by_admin: bool) -> Result<Report> {
        let key = current_key();
        self.with(move |registry| registry.release(id, by_admin, key)).await
    }

    /// Ends a running job's current attempt, and queues the job again.
    pub async fn requeue(
        &self,
        id: JobId,
        requeue_mode: RequeueMode,
        reason: String,
    ) -> Result<Report> {
        self.request(id, SupervisorRequest::Requeue { requeue_mode, reason, key: current_key() })
            .await
    }

    /// Like `requeue`, but a job that must not run again ends as PREEMPTED.
    pub async fn preempt(&self, id: JobId, reason: String) -> Result<Report> {
        self.end(id, Some(Cause::Preemption), reason, true, Vec::new()).await
    }
}
