//! What a controller keeps in the node, learns from it, and sets for all of its jobs.

use std::collections::BTreeMap;

use tokio::sync::broadcast;

use super::Node;
use crate::Result;
use crate::assignment::{AssignableCard, Device};
use crate::journal::StateEntry;
use crate::queue_update::Update;
use jobfence_runtime::launch::Environment;
use jobfence_types::{Bytes, JobId, config};

impl Node {
    /// Keeps a controller's own state in the journal.
    pub async fn set_controller_state(&self, controller_state: Vec<StateEntry>) -> Result<()> {
        self.with(move |registry| registry.set_controller_state(&controller_state)).await
    }

    pub async fn controller_state(&self) -> Result<BTreeMap<String, String>> {
        self.with(|registry| registry.controller_state()).await
    }

    /// Returns and clears the pending changes, so there must be only one caller.
    pub async fn update(&self) -> Result<Update> {
        self.with(|registry| registry.take_update()).await
    }

    /// Like `update`, but lists every unfinished job, for a caller that has discarded its state.
    pub async fn first_update(&self) -> Result<Update> {
        self.with(|registry| registry.take_first_update()).await
    }

    /// Receives a job's id whenever its report from `last_known` changes, including changes to its steps.
    pub fn news(&self) -> broadcast::Receiver<JobId> {
        self.news.subscribe()
    }

    /// Finds an unfinished job that was submitted through another kind of controller.
    pub async fn unassigned_job(&self) -> Result<Option<JobId>> {
        self.with(|registry| Ok(registry.unassigned_job())).await
    }

    pub async fn has_cgroups(&self) -> Result<bool> {
        self.with(|registry| Ok(registry.has_cgroups())).await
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

    /// From the last scan.
    pub async fn assignable_cards(&self) -> Result<Vec<AssignableCard>> {
        self.with(|registry| Ok(registry.gpus.assignable_cards())).await
    }

    /// Sets the hooks for jobs that start from now on.
    pub async fn set_hooks(&self, hooks: config::Hooks) -> Result<()> {
        self.change(|registry| registry.set_hooks(hooks)).await
    }

    /// Sets how much memory the controller allocates to jobs on this node (Slurm's `RealMemory`).
    pub async fn set_promised_memory(&self, promised: Bytes) -> Result<()> {
        self.with(move |registry| registry.set_promised_memory(promised)).await
    }

    /// The check gets these further variables.
    pub fn check_health_now(&self, variables: Environment) {
        self.health_wanted.send_replace(variables);
    }

    /// Clears the drains that do not clear themselves, if they began at or before `by`.
    pub async fn lift_lasting_drains(&self, by: jiff::Timestamp) -> Result<()> {
        self.with(move |registry| registry.lift_lasting_drains(by)).await
    }
}
