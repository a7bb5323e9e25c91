//! Putting a changed configuration file in force: all that can change, or on an error nothing.

use std::sync::Arc;

use anyhow::Context;
use tokio::sync::{Mutex, oneshot};

use crate::config::{Changes, Config};
use crate::controller::Controller;
use crate::controller::policy::Policy;
use crate::job::Span;
use crate::log::{Log, Sink};
use crate::node::Node;

/// More than a policy script may take to load, and less than a client waits.
const READING_TIMEOUT: Span = Span::seconds(25);

/// The checks of a file that reach beyond its text, at start and at each reload.
pub fn vet(config: &Config) -> anyhow::Result<()> {
    config.ensure_trusted()?;
    Policy::configured(&config.policy).iter().try_for_each(Policy::check)
}

pub struct Reloader {
    /// Without what the controller's own files add.
    in_force: Mutex<Config>,
    node: Node,
    controller: Arc<dyn Controller>,
    log: Log,
}

impl Reloader {
    pub fn new(config: Config, node: Node, controller: Arc<dyn Controller>, log: Log) -> Arc<Self> {
        Arc::new(Self { in_force: Mutex::new(config), node, controller, log })
    }

    /// Logs its result. It goes on in a task of its own, since a client may hang up halfway.
    pub fn reload(self: &Arc<Self>) -> tokio::task::JoinHandle<anyhow::Result<Changes>> {
        let reloader = self.clone();
        tokio::spawn(async move {
            let result = reloader.apply().await.context("keeping the old configuration");
            match &result {
                Ok(Changes { applied, need_restart }) => {
                    tracing::info!(applied = applied.join(", "), "reloaded");
                    if !need_restart.is_empty() {
                        tracing::warn!(keys = need_restart.join(", "), "changes need a restart");
                    }
                }
                Err(error) => tracing::error!("{error:#}"),
            }
            result
        })
    }

    async fn apply(&self) -> anyhow::Result<Changes> {
        let mut in_force = self.in_force.lock().await;
        let new = read_and_vet(in_force.clone()).await?;
        let (changes, sink) = (in_force.changes_in(&new)?, Sink::open(new.log)?);
        let mut next = in_force.clone();
        next.take_live_tables(&new);
        // The controller is the last that can refuse.
        let completed = self.controller.reconfigure(next.clone()).await?;
        self.node.reconfigure(completed).await?;
        self.log.switch_to(sink)?;
        *in_force = next;
        Ok(changes)
    }
}

/// On a thread of its own: tokio's would make a daemon that stops wait for a hung file system.
async fn read_and_vet(old: Config) -> anyhow::Result<Config> {
    let (answer, answered) = oneshot::channel();
    let read = move || old.read_again().and_then(|new| vet(&new).map(|()| new));
    std::thread::Builder::new().spawn(move || answer.send(read()).is_ok())?;
    let answered = tokio::time::timeout(READING_TIMEOUT.0, answered).await.ok();
    answered.with_context(|| format!("reading its files took over {READING_TIMEOUT}"))??
}
