//! Opens, maintains and closes the node.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::watch;

use super::{Node, Work, supervisors};
use crate::registry::Registry;
use crate::state_dir::StateDir;
use crate::{Error, Result};
use jobfence_gpu::Helper;
use jobfence_runtime::fence::{Host, Tree};
use jobfence_types::config::Config;

impl Node {
    /// Opens the journal, and takes over the jobs that an earlier daemon left.
    pub fn open(
        config: Config,
        tree: Tree,
        host: Host,
        state_dir: StateDir,
    ) -> anyhow::Result<Self> {
        let state_dir = Arc::new(state_dir);
        let helper = Helper::new(config.gpu.clone(), Some(state_dir.gpu_lock.clone()));
        let (probe, hook_cgroups) = (tree.site.gpu_limit_probe(), tree.site.hook_cgroups());
        let (changed, changes) = watch::channel(());
        let (mut registry, started) =
            Registry::open(config, tree, host, state_dir.clone(), changed)?;
        let (scan_due, news) = (registry.gpus.scan_due.subscribe(), registry.notifier.news.clone());
        let (work, queue) = mpsc::channel::<Work>();
        // One thread owns all state, so changes are serialized and an fsync never blocks socket I/O.
        std::thread::Builder::new().name("registry".to_owned()).spawn(move || {
            for work in queue {
                work(&mut registry);
            }
        })?;
        let node = Self {
            work,
            changes,
            news,
            health_wanted: Default::default(),
            is_stalled: watch::Sender::default(),
            readings_renewed_at: Arc::default(),
            accounts: Arc::default(),
            state_dir,
        };
        tokio::spawn(node.clone().manage_gpus(helper, probe, scan_due));
        node.run_site_hooks(&hook_cgroups);
        for adopted in started {
            tokio::spawn(supervisors::follow(node.clone(), adopted));
        }
        Ok(node)
    }

    /// Runs periodic maintenance (expiry, pruning, repair of limits) until the registry thread stops.
    pub async fn run_maintenance(&self) -> Error {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            if let Err(error) =
                self.with_stall_detection(self.change(Registry::run_maintenance)).await
            {
                return error;
            }
        }
    }

    /// Returns once the registry thread has handled all earlier requests.
    pub async fn ping(&self) -> Result<()> {
        self.change(|_| ()).await
    }

    /// Applies the reloadable configuration tables. A job that has started keeps its hooks and rules.
    pub async fn reconfigure(&self, config: Config) -> Result<()> {
        self.change(move |registry| registry.reconfigure(&config)).await?;
        self.check_health_now(Default::default());
        Ok(())
    }

    /// Stops starting jobs, and leaves running jobs alone. Removes the cgroup tree if no job is left in it.
    pub async fn close(&self) -> Result<()> {
        self.change(Registry::close).await
    }
}
