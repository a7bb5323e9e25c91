//! Controllers decide what runs and when. One of them owns a node's resources at a time.

mod local;

use std::sync::Arc;

use async_trait::async_trait;

use crate::config::ControllerName;
use crate::job::{JobId, Spec};
use crate::node::{self, Accepted, Caller, Node};

/// What the daemon needs of a controller. A controller needs only the [`Node`].
#[async_trait]
pub trait Controller: Send + Sync {
    /// Drives the node, and returns only if it cannot go on.
    async fn run(&self) -> node::Error;

    /// Takes a job from the API.
    async fn submit(&self, caller: Caller, spec: Spec) -> node::Result<Accepted>;

    /// Why a pending job has not started, if the controller knows.
    fn why_waiting(&self, id: JobId) -> Option<String>;
}

pub fn build(name: ControllerName, node: Node) -> Arc<dyn Controller> {
    match name {
        ControllerName::Local => Arc::new(local::Local::new(node)),
    }
}
