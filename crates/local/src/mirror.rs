//! Keeps the queue's copy of the node's state up to date.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;

use super::queue::Queue;
use jobfence_node::{Error, Node, Result};
use jobfence_types::config;

pub struct Mirror {
    node: Node,
    queue: Mutex<Queue>,
    /// Ensures that updates reach the queue in the order in which they were fetched.
    updating: tokio::sync::Mutex<()>,
}

impl Mirror {
    pub fn new(node: Node, config: config::Queue) -> Self {
        Self {
            node,
            queue: Mutex::new(Queue::new(config)),
            updating: tokio::sync::Mutex::default(),
        }
    }

    pub fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Applies pending changes. Spawned, since the node reports each change once and a disconnect cancels the caller.
    pub async fn catch_up(self: &Arc<Self>) -> Result<()> {
        tokio::spawn(self.clone().update()).await.map_err(Error::unavailable("update the queue"))?
    }

    /// Rebuilds the queue with a new configuration, as after a restart.
    pub async fn start_over(&self, config: config::Queue) -> Result<()> {
        let _turn = self.updating.lock().await;
        let mut queue = Queue::new(config);
        // The next update loads the history of these jobs' dependency targets.
        queue.update(self.node.first_update().await?, Timestamp::now());
        *self.queue() = queue;
        Ok(())
    }

    async fn update(self: Arc<Self>) -> Result<()> {
        let _turn = self.updating.lock().await;
        let update = self.node.update().await?;
        let unknown = self.queue().update(update, Timestamp::now());
        for target in unknown {
            let members = self.node.results(target.into(), None, usize::MAX).await?;
            self.queue().learn(target, &members);
        }
        Ok(())
    }
}
