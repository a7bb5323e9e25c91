//! Allocating a job: `accept` leaves the choice of its resources to the node, and `assign` does not. `start` takes both.

use std::collections::BTreeSet;

use super::once::current_key;
use super::{Node, supervisors};
use crate::assignment::{Assignment, GpuAssignment};
use crate::journal::StateEntry;
use crate::submission::{Reopened, Submission};
use crate::{Accepted, Caller, Error, Outcomes, Result, Wait};
use jobfence_runtime::launch::Account;
use jobfence_types::{JobId, Report, Request, RequeueMode, Spec, Uid};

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

    pub async fn account(&self, uid: Uid, gid: u32) -> Result<Account> {
        self.accounts.for_job(Caller { uid, gid }, None).await
    }

    /// Journals a waiting job and the controller state in one transaction. Replaces an ended job with the same id.
    pub async fn assign(&self, job: Assignment, controller_state: Vec<StateEntry>) -> Result<()> {
        self.with(move |registry| registry.assign(job, &controller_state)).await
    }

    /// Like `assign`, for a job that borrows its cgroups. The node chooses its id, on which the state may depend.
    pub async fn assign_gpus(
        &self,
        job: GpuAssignment,
        controller_state: impl FnOnce(JobId) -> Vec<StateEntry> + Send + 'static,
    ) -> Result<JobId> {
        self.with(move |registry| registry.assign_gpus(job, controller_state)).await
    }

    /// Fails if the job's combination of GPUs, slices and share is invalid.
    pub async fn check_gpus(&self, job: &Assignment) -> Result<()> {
        let (gpus, share) = (job.gpus.clone(), job.share);
        self.with(move |registry| registry.assigned_share(&gpus, share).map(drop)).await
    }

    /// The account of an unfinished job.
    pub async fn owner_of(&self, id: JobId) -> Result<Account> {
        self.with(move |registry| registry.owner_of(id)).await
    }

    /// Returns the specs of jobs that have not started, for the caller to edit and pass to `amend`, and the refusals.
    pub async fn reopen(&self, ids: Vec<JobId>) -> Result<(Vec<Reopened>, Outcomes)> {
        self.with(move |registry| registry.reopen(&ids)).await
    }

    pub async fn amend(
        &self,
        ids: Vec<JobId>,
        new: Submission,
        array_limit: Option<u32>,
    ) -> Result<Outcomes> {
        new.spec.validate()?;
        let key = current_key();
        self.with(move |registry| registry.amend(&ids, new, array_limit, key)).await
    }

    /// Like `reopen`, for jobs that have ended. The caller passes the result to `rerun`.
    pub async fn reopen_ended(&self, ids: Vec<JobId>) -> Result<(Vec<Reopened>, Outcomes)> {
        self.with(move |registry| registry.reopen_ended(&ids)).await
    }

    /// Queues ended jobs again, each as its next attempt.
    pub async fn rerun(
        &self,
        ids: Vec<JobId>,
        new: Submission,
        mode: RequeueMode,
    ) -> Result<Outcomes> {
        new.spec.validate()?;
        let key = current_key();
        self.with(move |registry| registry.rerun(&ids, &new, mode, key)).await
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
}
