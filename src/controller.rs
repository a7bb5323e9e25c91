//! Reads and builds the controller that the configuration names.

use std::sync::Arc;

use jobfence_kubernetes::Kubernetes;
use jobfence_local::Local;
use jobfence_local::policy::Policy;
use jobfence_node::{Controller, Node};
use jobfence_slurmd as slurmd;
use jobfence_types::config::{Config, ControllerName};

/// The configured controller, with its configuration files read but not yet started.
pub enum Choice {
    Local(Box<Config>),
    Slurm(Box<slurmd::Setup>),
    Kubernetes(Box<Config>),
}

impl Choice {
    /// Reads the controller's own files, and adds their settings, such as hooks, to `config`.
    pub fn read(config: &mut Config) -> anyhow::Result<Self> {
        Ok(match config.controller {
            ControllerName::Local => Self::Local(Box::new(config.clone())),
            ControllerName::Slurm => Self::Slurm(Box::new(slurmd::Setup::read(config)?)),
            ControllerName::Kubernetes => Self::Kubernetes(Box::new(config.clone())),
        })
    }

    pub async fn build(self, node: Node) -> anyhow::Result<Arc<dyn Controller>> {
        Ok(match self {
            Self::Local(config) => {
                let policy = Policy::configured(&config.policy);
                Arc::new(Local::new(node, config.queue, policy))
            }
            Self::Slurm(setup) => Arc::new(setup.start(node).await?),
            Self::Kubernetes(config) => Arc::new(Kubernetes::start(node, *config).await?),
        })
    }
}
