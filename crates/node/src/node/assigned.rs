//! The interface for a controller that chooses each job's id and resources, and starts its steps.

use std::collections::BTreeMap;

use tokio::sync::broadcast;

use crate::assignment::{Assignment, Device};
use crate::journal::StateEntry;
use crate::{Caller, Node, Result};
use jobfence_runtime::launch::Account;
use jobfence_runtime::supervisor::SupervisorRequest;
use jobfence_types::{Bytes, Cause, JobId, Reach, Report, Signal, StepId, TaskSet, Uid, config};

impl Node {
    /// Journals a waiting job and the controller state in one transaction. Replaces an ended job with the same id.
    pub async fn assign(&self, job: Assignment, controller_state: Vec<StateEntry>) -> Result<()> {
        self.with(move |registry| registry.assign(job, &controller_state)).await
    }

    /// Fails if the job's combination of GPUs, slices and share is invalid.
    pub async fn check_gpus(&self, job: &Assignment) -> Result<()> {
        let (gpus, share) = (job.gpus.clone(), job.share);
        self.with(move |registry| registry.assigned_share(&gpus, share).map(drop)).await
    }

    /// Keeps a controller's own state in the journal.
    pub async fn set_controller_state(&self, controller_state: Vec<StateEntry>) -> Result<()> {
        self.with(move |registry| registry.set_controller_state(&controller_state)).await
    }

    pub async fn controller_state(&self) -> Result<BTreeMap<String, String>> {
        self.with(|registry| registry.controller_state()).await
    }

    /// Finds an unfinished job that was submitted through another kind of controller.
    pub async fn unassigned_job(&self) -> Result<Option<JobId>> {
        self.with(|registry| Ok(registry.unassigned_job())).await
    }

    pub async fn has_cgroups(&self) -> Result<bool> {
        self.with(|registry| Ok(registry.has_cgroups())).await
    }

    /// Receives a job's id whenever its report from `recorded` changes, including changes to its steps.
    pub fn news(&self) -> broadcast::Receiver<JobId> {
        self.news.subscribe()
    }

    /// Lists the devices, after waiting (with a timeout) for the first GPU scan and the configured MIG layout.
    pub async fn devices(&self) -> Result<Vec<Device>> {
        let mut changes = self.changes();
        let settled = async {
            while !self.with(|registry| Ok(registry.gpus.has_settled_devices())).await?
                && changes.changed().await.is_ok()
            {}
            Result::Ok(())
        };
        let timeout = self.with(|registry| Ok(registry.config().gpu.timeout.0 * 2)).await?;
        tokio::time::timeout(timeout, settled).await.unwrap_or(Ok(()))?;
        self.known_devices().await
    }

    pub async fn known_devices(&self) -> Result<Vec<Device>> {
        self.with(|registry| Ok(registry.gpus.devices())).await
    }

    pub async fn account(&self, uid: Uid, gid: u32) -> Result<Account> {
        self.accounts.for_job(Caller { uid, gid }, None).await
    }

    /// Sets the hooks for jobs that start from now on.
    pub async fn set_hooks(&self, hooks: config::Hooks) -> Result<()> {
        self.change(|registry| registry.set_hooks(hooks)).await
    }

    /// Sets how much memory the controller allocates to jobs on this node (Slurm's `RealMemory`).
    pub async fn set_promised_memory(&self, promised: Bytes) -> Result<()> {
        self.with(move |registry| registry.set_promised_memory(promised)).await
    }

    pub fn check_health_now(&self) {
        self.health_wanted.notify_one();
    }

    /// Clears the drains that do not clear themselves, if they began at or before `by`.
    pub async fn lift_lasting_drains(&self, by: jiff::Timestamp) -> Result<()> {
        self.with(move |registry| registry.lift_lasting_drains(by)).await
    }

    /// Starts a step's tasks. Idempotent. The results of the ended steps in `keep` stay in the report.
    pub async fn start_tasks(&self, id: JobId, set: TaskSet, keep: Vec<StepId>) -> Result<Report> {
        self.request(id, SupervisorRequest::StartTasks { set: Box::new(set), keep }).await
    }

    pub async fn signal_tasks(
        &self,
        id: JobId,
        step: StepId,
        signal: Signal,
        reach: Reach,
    ) -> Result<Report> {
        self.request(id, SupervisorRequest::SignalTasks { step, signal, reach }).await
    }

    pub async fn end_tasks(
        &self,
        id: JobId,
        step: StepId,
        cause: Cause,
        reason: String,
        notice: Option<String>,
        with_grace: bool,
    ) -> Result<Report> {
        self.request(id, SupervisorRequest::EndTasks { step, cause, reason, notice, with_grace })
            .await
    }

    /// Writes to a step's stderr.
    pub async fn tell(&self, id: JobId, step: StepId, text: String) -> Result<Report> {
        self.request(id, SupervisorRequest::Tell { step, text }).await
    }

    /// The report, with this running step's usage and pids.
    pub async fn measure(&self, id: JobId, step: StepId) -> Result<Report> {
        self.request(id, SupervisorRequest::Measure { step }).await
    }

    /// Ends the job; no `cause` means normal completion. Each notice is written to the stderr of its step.
    pub async fn end(
        &self,
        id: JobId,
        cause: Option<Cause>,
        reason: String,
        with_grace: bool,
        notices: Vec<(StepId, String)>,
    ) -> Result<Report> {
        self.request(id, SupervisorRequest::End { cause, reason, with_grace, notices }).await
    }
}
