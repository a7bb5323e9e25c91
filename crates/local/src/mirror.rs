//! Keeps the queue's copy of the node's state up to date.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;

use super::queue::Queue;
use jobfence_node::{AttemptFilter, Error, Filter, Node, Result, Update};
use jobfence_types::{JobId, config};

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
        let (rules, mut queue) = (config.fair_share, Queue::new(config));
        if let Some(rules) = rules {
            self.charge_history(&mut queue, rules).await?;
        }
        // The next update loads the history of these jobs' dependency targets.
        queue.update(
            Update { has_changed: true, ..self.node.first_update().await? },
            Timestamp::now(),
        );
        *self.queue() = queue;
        Ok(())
    }

    async fn charge_history(&self, queue: &mut Queue, rules: config::FairShare) -> Result<()> {
        const PAGE: usize = 200;
        /// Older use counts less than a thousandth.
        const HALF_LIVES: u32 = 10;
        let now = Timestamp::now();
        let since = now.checked_sub(rules.half_life.0.saturating_mul(HALF_LIVES)).ok();
        let mut after = Some(JobId(0));
        while after.is_some() {
            let jobs = self
                .node
                .list(Filter { ended_too: true, since, after, limit: PAGE, ..Filter::default() })
                .await?;
            queue.charge_ended(&jobs, now);
            after = jobs.last().map(|job| job.id);
        }
        let mut next = Some(0);
        while let Some(after) = next {
            let page = self
                .node
                .attempts(AttemptFilter { since, uid: None, job: None, after, limit: PAGE })
                .await?;
            next = page.last().map(|(serial, _)| *serial);
            queue.charge_ended(&Vec::from_iter(page.into_iter().map(|(_, job)| job)), now);
        }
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
