//! Controllers decide what runs and when. One of them owns a node's resources at a time.

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Accepted, Caller, Error, Outcomes, Result};
use jobfence_types::config::{self, Config};
use jobfence_types::{JobChange, JobId, Report, RequeueMode, Spec};

/// The interface that the daemon requires of a controller. A controller depends only on the [`Node`](crate::Node).
#[async_trait]
pub trait Controller: Send + Sync {
    /// Drives the node. Returns on a fatal error, or when the daemon is to stop.
    async fn run(&self) -> anyhow::Result<()>;

    /// Asks `run` to finish the work in progress. The daemon stops when either `run` or `stop` returns.
    async fn stop(&self) {}

    /// Handles a submission from the API. With `is_dry_run`, the job is validated but not stored.
    async fn submit(&self, caller: Caller, spec: Spec, is_dry_run: bool) -> Result<Accepted>;

    /// Changes jobs of one user. The API has already checked that they are the caller's.
    async fn change(
        &self,
        caller: Caller,
        jobs: Vec<Report>,
        change: JobChange,
    ) -> Result<Outcomes>;

    /// Queues ended jobs of the caller's again, with this change.
    async fn rerun(
        &self,
        _: Caller,
        ids: Vec<JobId>,
        _: JobChange,
        _: RequeueMode,
    ) -> Result<Outcomes> {
        let refusal = |id| {
            Error::Conflict(format!("job {id} has ended, and only its scheduler can run it again"))
        };
        Ok(Outcomes(ids.into_iter().map(|id| (id, Err(refusal(id)))).collect()))
    }

    /// Applies a reloaded configuration, or fails and keeps the old one. Returns the configuration for the
    /// node, including the settings from the controller's own files.
    async fn reconfigure(&self, config: Config) -> anyhow::Result<Config> {
        Ok(config)
    }

    /// Fills in each job's priority and pending reason.
    async fn explain(&self, _jobs: &mut [Report]) -> Result<()> {
        Ok(())
    }

    /// `None` if the queue is external, as under Slurm.
    fn queue_status(&self) -> Option<QueueStatus> {
        None
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct QueueStatus {
    pub default_partition: String,
    pub partitions: BTreeMap<String, config::queue::Partition>,
    /// Indices stay below this.
    pub max_array_size: u32,
    pub licenses: BTreeMap<String, LicenceStatus>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct LicenceStatus {
    pub total: u64,
    pub used: u64,
}

/// The result of one of a controller's own checks for `doctor`.
pub struct Probe {
    pub check: &'static str,
    pub detail: String,
    /// `None` if all is well. Otherwise how much it matters, and how to fix it.
    pub problem: Option<(Severity, String)>,
}

/// An unsupported setting in a controller's own configuration files.
#[derive(Clone, PartialEq)]
pub struct Gap {
    pub setting: String,
    pub consequence: &'static str,
    pub severity: Severity,
}

impl std::fmt::Display for Gap {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}: {}", self.setting, self.consequence)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    /// Jobs give correct results without the setting.
    Warning,
    /// Jobs would run incorrectly without the setting, so the node is drained.
    Drain,
    /// The daemon does not start.
    Fatal,
}
