//! The cgroups of root's hooks, which are outside every job's limits and device filter.

use std::fmt;
use std::fs::File;

use serde::{Deserialize, Serialize};

use super::cgroup::{Cgroup, Result};
use jobfence_types::JobId;

#[derive(Clone, Copy, PartialEq)]
pub enum HookOwner {
    Job(JobId),
    HealthCheck,
    Notify,
}

impl fmt::Display for HookOwner {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            // Not `job_7`, which Prometheus exporters would mistake for a job's cgroup.
            Self::Job(id) => write!(f, "for-{id}"),
            Self::HealthCheck => f.write_str("health-check"),
            Self::Notify => f.write_str("notify"),
        }
    }
}

/// The parent of all hook cgroups. `None` if the host gave us no cgroup.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HookCgroups(pub(super) Option<Cgroup>);

impl HookCgroups {
    /// Creates and opens a new cgroup on each call, since a cgroup that was once killed must not be reused.
    pub fn open(&self, owner: HookOwner) -> Result<Option<File>> {
        let make = |parent: &Cgroup| {
            let cgroup =
                parent.child(format!("{owner}.{}", jiff::Timestamp::now().as_nanosecond()));
            parent.ensure().and_then(|()| cgroup.create()).and_then(|()| cgroup.open())
        };
        self.0.as_ref().map(make).transpose()
    }

    /// Kills the processes that the owner's hooks left. They take time to exit: repeat until true.
    pub fn clear(&self, owner: HookOwner) -> Result<bool> {
        let owner = owner.to_string();
        self.clear_where(|name| name == owner)
    }

    /// Clears the hook cgroups of ended jobs, whose processes could not be killed when the job ended.
    pub fn clear_jobs_except(&self, is_running: impl Fn(JobId) -> bool) -> Result<bool> {
        self.clear_where(|name| {
            name.strip_prefix("for-")
                .and_then(|id| id.parse().ok())
                .is_some_and(|id| !is_running(id))
        })
    }

    fn clear_where(&self, is_doomed: impl Fn(&str) -> bool) -> Result<bool> {
        let all = self.0.as_ref().map(Cgroup::children).transpose()?.unwrap_or_default();
        all.iter()
            .filter(|cgroup| cgroup.name().split('.').next().is_some_and(&is_doomed))
            .try_fold(true, |are_gone, cgroup| Ok(cgroup.destroy()? && are_gone))
    }
}
