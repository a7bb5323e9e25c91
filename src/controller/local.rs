//! The built-in queue: each job starts when its resources are free, in order of arrival.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use tokio::sync::watch;

use super::Controller;
use crate::job::{JobId, Spec};
use crate::node::{self, Accepted, Caller, Node, Wait};

/// A full disk, say, clears without any event.
const RETRY_AFTER_TROUBLE: Duration = Duration::from_secs(2);

pub struct Local {
    node: Node,
    /// The jobs that the last pass could not start, and why. Only the last can hold up others.
    waits: watch::Sender<BTreeMap<JobId, Wait>>,
}

impl Local {
    pub fn new(node: Node) -> Self {
        Self { node, waits: watch::Sender::default() }
    }

    async fn start_what_fits(&self) -> node::Result<BTreeMap<JobId, Wait>> {
        let (mut waits, mut last) = (BTreeMap::new(), None);
        while let Some(id) = self.node.next_waiting(last).await? {
            last = Some(id);
            if let Some(wait) = self.node.start(id).await? {
                let may_be_overtaken = wait.may_last();
                waits.insert(id, wait);
                if !may_be_overtaken {
                    break;
                }
            }
        }
        Ok(waits)
    }
}

#[async_trait]
impl Controller for Local {
    async fn run(&self) -> anyhow::Result<()> {
        let mut changes = self.node.changes();
        loop {
            changes.mark_unchanged();
            let waits = self.start_what_fits().await?;
            if let Some((id, Wait::Trouble(error))) = waits.last_key_value() {
                tracing::error!(job = %id, "{error}");
                self.waits.send_replace(waits);
                tokio::time::sleep(RETRY_AFTER_TROUBLE).await;
                continue;
            }
            self.waits.send_replace(waits);
            changes.changed().await.context("the node has stopped")?;
        }
    }

    async fn submit(&self, caller: Caller, spec: Spec) -> node::Result<Accepted> {
        self.node.accept(caller, spec).await
    }

    fn why_waiting(&self, id: JobId) -> Option<String> {
        match self.waits.borrow().range(..=id).next_back()? {
            (own, wait) if *own == id => Some(wait.to_string()),
            (_, wait) if wait.may_last() => None,
            (head, Wait::Resources(_) | Wait::Survey | Wait::Carving) => {
                Some(format!("the job waits its turn behind job {head}"))
            }
            (_, wait) => Some(wait.to_string()),
        }
    }
}
