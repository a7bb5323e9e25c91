//! What the handlers share.

use std::sync::Arc;

use jobfence_node::{Controller, Node};
use jobfence_types::config::Changes;
use tokio::task::JoinHandle;

#[derive(Clone)]
pub struct Api {
    pub node: Node,
    pub controller: Arc<dyn Controller>,
    pub reload: Reload,
}

/// Reloads the configuration in a task of its own, so that a client's disconnect cannot cancel it halfway.
pub type Reload = Arc<dyn Fn() -> JoinHandle<anyhow::Result<Changes>> + Send + Sync>;
