//! Keeps jobs off the node while the site relies on a setting that jobfence does not support.
//!
//! The node is drained in Slurm until the cause is removed. The daemon keeps running, so that
//! jobs that have already started can finish.

use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, Semaphore};

use super::lock::lock;
use super::site::Site;
use jobfence_node::{Gap, Severity};

pub struct Unsupported {
    /// The required SPANK plugin that does not load, if any.
    required_plugin: Mutex<Option<String>>,
    /// Held while `slurm.conf` is read, so that a file system that hangs blocks only one thread.
    pub conf_reader: Arc<Semaphore>,
    /// Why the last reconfiguration that slurmctld requested failed.
    reconfigure_error: Mutex<Option<String>>,
    pub changed: Notify,
}

fn first_draining(gaps: &[Gap]) -> Option<String> {
    gaps.iter().find(|gap| gap.severity == Severity::Drain).map(Gap::to_string)
}

impl Unsupported {
    pub fn new() -> Self {
        Self {
            required_plugin: Mutex::default(),
            conf_reader: Arc::new(Semaphore::new(1)),
            reconfigure_error: Mutex::default(),
            changed: Notify::new(),
        }
    }

    pub fn set_reconfigure_error(&self, error: Option<&anyhow::Error>) {
        *lock(&self.reconfigure_error) =
            error.map(|error| format!("Slurm's new configuration cannot be used: {error:#}"));
        self.changed.notify_one();
    }

    /// Why no job may start here. Uses cached results, and reads no file.
    pub fn setting(&self, site: &Site) -> Option<String> {
        let reconfigure_error = lock(&self.reconfigure_error).clone();
        reconfigure_error
            .or_else(|| lock(&self.required_plugin).clone())
            .or_else(|| first_draining(&site.gaps))
    }

    pub fn set_required_plugin(&self, failure: Option<String>) {
        if std::mem::replace(&mut *lock(&self.required_plugin), failure.clone()) != failure {
            self.changed.notify_one();
        }
    }

    pub fn has_reconfigure_error(&self) -> bool {
        lock(&self.reconfigure_error).is_some()
    }

    pub fn has_required_plugin(&self) -> bool {
        lock(&self.required_plugin).is_some()
    }
}
