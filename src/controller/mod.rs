//! Controllers decide what runs and when. One of them owns a node's resources at a time.

mod local;
mod slurm;

use std::sync::Arc;

use async_trait::async_trait;

pub use slurm::relay;

use crate::config::{Config, ControllerName};
use crate::job::{JobId, Spec};
use crate::node::{self, Accepted, Caller, Node};

/// What the daemon needs of a controller. A controller needs only the [`Node`].
#[async_trait]
pub trait Controller: Send + Sync {
    /// Drives the node, until it cannot go on or is told to stop the daemon.
    async fn run(&self) -> anyhow::Result<()>;

    /// Takes a job from the API.
    async fn submit(&self, caller: Caller, spec: Spec) -> node::Result<Accepted>;

    /// Why a pending job has not started, if the controller knows.
    fn why_waiting(&self, id: JobId) -> Option<String>;
}

/// A setting in a controller's own files that is not obeyed.
#[derive(PartialEq)]
pub struct Gap {
    pub setting: String,
    pub consequence: &'static str,
    /// Whether the daemon refuses to start.
    pub is_fatal: bool,
}

/// The configured controller, with its own files read.
pub enum Choice {
    Local,
    Slurm(Box<slurm::Setup>),
}

impl Choice {
    /// Adds to the configuration what those files say, such as hooks.
    pub fn read(config: &mut Config) -> anyhow::Result<Self> {
        Ok(match config.controller {
            ControllerName::Local => Self::Local,
            ControllerName::Slurm => Self::Slurm(Box::new(slurm::Setup::read(config)?)),
        })
    }

    pub fn gaps(&self) -> &[Gap] {
        match self {
            Self::Local => &[],
            Self::Slurm(setup) => setup.gaps(),
        }
    }

    /// Tries what the controller depends on, and says what it found.
    pub fn probe(&self) -> Option<anyhow::Result<String>> {
        match self {
            Self::Local => None,
            Self::Slurm(setup) => Some(setup.probe()),
        }
    }

    pub async fn build(self, node: Node) -> anyhow::Result<Arc<dyn Controller>> {
        Ok(match self {
            Self::Local => Arc::new(local::Local::new(node)),
            Self::Slurm(setup) => Arc::new(setup.start(node).await?),
        })
    }
}
