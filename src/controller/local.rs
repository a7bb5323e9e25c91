//! The built-in queue: each job starts when its resources are free, in order of arrival.

use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;

use super::Controller;
use crate::job::{JobId, Spec};
use crate::node::{self, Accepted, Caller, Node, Wait};

/// A full disk, say, clears without any event.
const RETRY_AFTER_TROUBLE: Duration = Duration::from_secs(2);

pub struct Local {
    node: Node,
    /// The job at the head of the queue, and what holds it up.
    head: watch::Sender<Option<(JobId, Wait)>>,
}

impl Local {
    pub fn new(node: Node) -> Self {
        Self { node, head: watch::Sender::new(None) }
    }

    async fn start_what_fits(&self) -> node::Result<Option<(JobId, Wait)>> {
        let mut last = None;
        while let Some(id) = self.node.next_waiting(last).await? {
            if let Some(wait) = self.node.start(id).await? {
                return Ok(Some((id, wait)));
            }
            last = Some(id);
        }
        Ok(None)
    }
}

#[async_trait]
impl Controller for Local {
    async fn run(&self) -> node::Error {
        let mut changes = self.node.changes();
        loop {
            changes.mark_unchanged();
            let head = match self.start_what_fits().await {
                Ok(head) => head,
                Err(error) => return error,
            };
            if let Some((id, Wait::Trouble(error))) = &head {
                tracing::error!(job = %id, "{error}");
                self.head.send_replace(head);
                tokio::time::sleep(RETRY_AFTER_TROUBLE).await;
                continue;
            }
            self.head.send_replace(head);
            if changes.changed().await.is_err() {
                return node::Error::Unavailable("the node has stopped".to_owned());
            }
        }
    }

    async fn submit(&self, caller: Caller, spec: Spec) -> node::Result<Accepted> {
        self.node.accept(caller, spec).await
    }

    fn why_waiting(&self, id: JobId) -> Option<String> {
        match self.head.borrow().as_ref()? {
            (head, Wait::Resources(_)) if *head < id => {
                Some(format!("the job waits its turn behind job {head}"))
            }
            (head, wait) => (*head <= id).then(|| wait.to_string()),
        }
    }
}
