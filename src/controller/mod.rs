//! Controllers decide what runs and when. One of them owns a node's resources at a time.

#[cfg(test)]
mod example;
mod local;
pub mod policy;
mod slurm;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use slurm::{hostlist, relay};

use crate::config::{self, Config, ControllerName};
use crate::job::{JobChange, Report, Spec};
use crate::node::{self, Accepted, Caller, Node};

/// What the daemon needs of a controller. A controller needs only the [`Node`].
#[async_trait]
pub trait Controller: Send + Sync {
    /// Drives the node, until it cannot go on or is told to stop the daemon.
    async fn run(&self) -> anyhow::Result<()>;

    /// Asks `run` to finish what is under way. The daemon stops when either of the two returns.
    async fn stop(&self) {}

    /// Takes a job from the API. A trial is only checked.
    async fn submit(&self, caller: Caller, spec: Spec, is_trial: bool) -> node::Result<Accepted>;

    /// The API has checked that the job is the caller's.
    async fn change(&self, caller: Caller, job: Report, change: JobChange) -> node::Result<Report>;

    /// Takes a reloaded configuration, or fails and keeps the old one. Returns it with what the
    /// controller's own files add, for the node.
    async fn reconfigure(&self, config: Config) -> anyhow::Result<Config> {
        Ok(config)
    }

    /// Says where each job stands, and why it waits.
    async fn explain(&self, _jobs: &mut [Report]) -> node::Result<()> {
        Ok(())
    }

    /// `None` if the queue is elsewhere.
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

/// A setting in a controller's own files that is not obeyed.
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
    /// Jobs give the right results without it.
    Warning,
    /// Jobs would run wrongly without it, so the node takes none.
    Drain,
    /// The daemon does not start.
    Fatal,
}

/// The configured controller, with its own files read.
pub enum Choice {
    Local(Box<Config>),
    Slurm(Box<slurm::Setup>),
}

impl Choice {
    /// Adds to the configuration what those files say, such as hooks.
    pub fn read(config: &mut Config) -> anyhow::Result<Self> {
        Ok(match config.controller {
            ControllerName::Local => Self::Local(Box::new(config.clone())),
            ControllerName::Slurm => Self::Slurm(Box::new(slurm::Setup::read(config)?)),
        })
    }

    pub fn gaps(&self) -> Vec<Gap> {
        match self {
            Self::Local(_) => Vec::new(),
            Self::Slurm(setup) => setup.gaps(),
        }
    }

    /// Tries what the controller depends on, and says what it found.
    pub fn probe(&self) -> Option<anyhow::Result<String>> {
        match self {
            Self::Local(_) => None,
            Self::Slurm(setup) => Some(setup.probe()),
        }
    }

    pub async fn build(self, node: Node) -> anyhow::Result<Arc<dyn Controller>> {
        Ok(match self {
            Self::Local(config) => {
                let policy = policy::Policy::configured(&config.policy);
                Arc::new(local::Local::new(node, config.queue, policy))
            }
            Self::Slurm(setup) => Arc::new(setup.start(node).await?),
        })
    }
}
