//! Reloads the configuration file: applies every reloadable setting or, on an error, none.

use std::sync::Arc;

use anyhow::Context;
use tokio::sync::{Mutex, oneshot};

use crate::log::{Log, Sink};
use jobfence_local::policy::Policy;
use jobfence_node::{Controller, Node};
use jobfence_types::Span;
use jobfence_types::config::{Changes, Config};

/// Longer than a policy script may take to load, and shorter than a client's timeout.
const READING_TIMEOUT: Span = Span::seconds(25);

/// Checks that go beyond parsing: trusted files and a loadable policy script. Run at startup and on each reload.
pub fn check_config(config: &Config) -> anyhow::Result<()> {
    config.ensure_trusted()?;
    Policy::configured(&config.policy).iter().try_for_each(Policy::check)
}

pub struct Reloader {
    /// The active configuration, without the settings that the controller adds from its own files.
    in_force: Mutex<Config>,
    node: Node,
    controller: Arc<dyn Controller>,
    log: Log,
}

impl Reloader {
    pub fn new(config: Config, node: Node, controller: Arc<dyn Controller>, log: Log) -> Arc<Self> {
        Arc::new(Self { in_force: Mutex::new(config), node, controller, log })
    }

    /// Reloads and logs the result.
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
        let new = read_and_check(in_force.clone()).await?;
        let changes = in_force.changes_in(&new)?;
        Sink::open(&new.log)?;
        let mut next = in_force.clone();
        next.apply_reloadable_tables(&new);
        // The controller is the last step that can reject the configuration, so nothing is applied before it.
        let completed = self.controller.reconfigure(next.clone()).await?;
        let sink = Sink::open(&completed.log);
        self.node.reconfigure(completed).await?;
        self.log.switch_to(sink?)?;
        *in_force = next;
        Ok(changes)
    }
}

/// Reads on a plain thread: with `spawn_blocking`, daemon shutdown would wait for a hung file system.
async fn read_and_check(old: Config) -> anyhow::Result<Config> {
    let (answer, answered) = oneshot::channel();
    let read = move || old.read_again().and_then(|new| check_config(&new).map(|()| new));
    std::thread::Builder::new().spawn(move || answer.send(read()).is_ok())?;
    let answered = tokio::time::timeout(READING_TIMEOUT.0, answered).await.ok();
    answered.with_context(|| format!("reading its files took over {READING_TIMEOUT}"))??
}
