//! The interface for a controller that chooses each job's id and resources, and starts its steps.

use std::collections::BTreeMap;

use tokio::sync::broadcast;

use super::journal::StateEntry;
use super::{Caller, Node, Result};
use crate::config;
use crate::job::{
    Bytes, Cause, CpuSet, Gpu, JobId, OsText, Reach, Report, Signal, Slice, Span, StepId, TaskSet,
    Uid,
};
use crate::launch::{Account, Environment};
use crate::supervisor::SupervisorRequest;

/// A job with no command of its own. Its controller answers for sharing out cores and memory.
pub struct Assignment {
    pub id: JobId,
    pub name: String,
    pub account: Account,
    pub chdir: OsText,
    pub cpus: CpuSet,
    /// `None` is all that the node gives to jobs.
    pub memory: Option<Bytes>,
    pub swap: Bytes,
    /// UUIDs of cards or slices.
    pub gpus: Vec<String>,
    pub share: Option<Fraction>,
    /// Whether it may open only the IMEX channel that its steps name.
    pub has_own_imex_channel: bool,
    pub kill_wait: Span,
    pub hook_variables: Environment,
}

/// Of the job's one card.
#[derive(Clone, Copy)]
pub struct Fraction {
    pub parts: u32,
    pub of: u32,
    pub thread_percent: u32,
}

/// A whole card, or a lasting slice of one.
#[derive(Clone, PartialEq)]
pub struct Device {
    pub gpu: Gpu,
    pub slice: Option<Slice>,
    /// How it failed under a job.
    pub withdrawn: Option<String>,
    /// Why it is not in its NVLink fabric.
    pub fabric_obstacle: Option<String>,
}

impl Device {
    pub fn uuid(&self) -> &str {
        self.slice.as_ref().map_or(&self.gpu.uuid, |slice| &slice.uuid)
    }
}

impl Node {
    /// Journals it as a waiting job, in one transaction with the memos. An ended job of that id makes way.
    pub async fn assign(&self, job: Assignment, controller_state: Vec<StateEntry>) -> Result<()> {
        self.with(move |registry| registry.assign(job, &controller_state)).await
    }

    /// Fails if no node could give a job these GPUs in this way.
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

    /// An unfinished job that another kind of controller left.
    pub async fn unassigned_job(&self) -> Result<Option<JobId>> {
        self.with(|registry| Ok(registry.unassigned_job())).await
    }

    pub async fn has_cgroups(&self) -> Result<bool> {
        self.with(|registry| Ok(registry.has_cgroups())).await
    }

    /// Names each job of which `recorded` has something new, its steps included.
    pub fn news(&self) -> broadcast::Receiver<JobId> {
        self.news.subscribe()
    }

    /// Waits for the first scan, and for the slices of the configured layout.
    pub async fn devices(&self) -> Result<Vec<Device>> {
        let mut changes = self.changes();
        let settled = async {
            while !self.with(|registry| Ok(registry.has_settled_devices())).await?
                && changes.changed().await.is_ok()
            {}
            Result::Ok(())
        };
        let timeout = self.with(|registry| Ok(registry.config().gpu.timeout.0 * 2)).await?;
        tokio::time::timeout(timeout, settled).await.unwrap_or(Ok(()))?;
        self.known_devices().await
    }

    pub async fn known_devices(&self) -> Result<Vec<Device>> {
        self.with(|registry| Ok(registry.devices())).await
    }

    pub async fn account(&self, uid: Uid, gid: u32) -> Result<Account> {
        self.accounts.for_job(Caller { uid, gid }, None).await
    }

    /// For jobs that start from now on.
    pub async fn set_hooks(&self, hooks: config::Hooks) -> Result<()> {
        self.change(|registry| registry.set_hooks(hooks)).await
    }

    /// How much memory the controller hands out on this node.
    pub async fn set_promised_memory(&self, promised: Bytes) -> Result<()> {
        self.with(move |registry| registry.set_promised_memory(promised)).await
    }

    pub fn check_health_now(&self) {
        self.health_wanted.notify_one();
    }

    /// Ends the drains that only an admin ends, if they began by then.
    pub async fn lift_lasting_drains(&self, by: jiff::Timestamp) -> Result<()> {
        self.with(move |registry| registry.lift_lasting_drains(by)).await
    }

    /// May be repeated. The endings of the steps in `keep` stay in the report.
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

    /// Without a cause, the job has done its work. Each notice goes to the stderr of its step.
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
