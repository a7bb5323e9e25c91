//! The daemon's cgroup subtree:
//!
//! ```text
//! supervisors/            outside every limit, and never killed
//! hooks/                  a cgroup for each run of a root hook
//! jobs/                   the ceiling over all jobs
//!   job_7/                a job with cores of its own
//!   shared/job_8/         a job with a quota on the remaining cores
//! ```

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use super::cgroup::{Cgroup, Result, is_cgroup2};
use super::controllers::{Controller, Controllers};
use super::limits::Limit;
use super::node_memory::{MemInfo, Unreclaimable};
use super::{Host, Site};
use jobfence_types::config::{Config, DEFAULT_STATE_DIR};
use jobfence_types::{CpuSet, JobId};

pub struct Tree {
    pub site: Site,
    /// Whether we chose the root, and so may remove it.
    owns_root: bool,
    _lock: Option<File>,
}

impl Tree {
    /// Finds or makes the subtree, and locks it against other daemons.
    pub fn claim(config: &Config) -> anyhow::Result<Self> {
        let site = match &config.cgroup_root {
            Some(path) => {
                let inside = is_cgroup2(path) || path.parent().is_some_and(is_cgroup2);
                ensure!(
                    inside,
                    "cgroup_root: {path:?} is not in a cgroup v2 file system; name a cgroup, or leave the key out"
                );
                Site::at(path).context("cgroup_root")?
            }
            None => Site::find(&default_name(&config.state_dir)),
        };
        let lock = site.root.as_ref().map(Cgroup::open).transpose()?;
        if let (Some(lock), Some(path)) = (&lock, site.path()) {
            lock.try_lock()
                .with_context(|| format!("another daemon uses the cgroup {}", path.display()))?;
        }
        Ok(Self { site, owns_root: config.cgroup_root.is_none(), _lock: lock })
    }

    /// Makes the fixed cgroups and sets the ceiling. Changes nothing that is already right, so
    /// it also restores a tree that someone removed.
    pub fn prepare(&self, host: &Host) -> Result<()> {
        let Some(root) = &self.site.root else { return Ok(()) };
        let controllers = &self.site.controllers;
        let jobs = root.child("jobs");
        for cgroup in [root, &jobs, &jobs.child("shared")] {
            cgroup.ensure()?;
            controllers.enable_below(cgroup)?;
        }
        root.child("supervisors").ensure()?;
        self.ceiling(host).try_for_each(|limit| limit.apply(&jobs))
    }

    fn ceiling(&self, host: &Host) -> impl Iterator<Item = Limit<'static>> {
        let limits = [Limit::Memory(host.memory_ceiling), Limit::Pids(host.job_pids)];
        limits.into_iter().filter(|limit| self.site.controllers.has(limit.controller()))
    }

    /// Controllers can be disabled only from the bottom up, so it is enough to check the deepest cgroup.
    pub fn is_intact(&self) -> bool {
        self.site.root.as_ref().is_none_or(|root| {
            let enabled = Controllers::listed(&root.child("jobs/shared"), "cgroup.subtree_control");
            root.has("supervisors")
                && enabled
                    .is_ok_and(|enabled| self.site.controllers.iter().all(|one| enabled.has(one)))
        })
    }

    /// Restores the node-wide job limits that were changed from outside, and returns a message for each.
    pub fn repair(&self, host: &Host, shared_cpus: &CpuSet) -> Result<Vec<String>> {
        let Some(root) = &self.site.root else { return Ok(Vec::new()) };
        let ceiling = self.ceiling(host).map(|limit| limit.repair(&root.child("jobs")));
        let has_cpuset = self.site.controllers.has(Controller::Cpuset) && !shared_cpus.is_empty();
        let shared =
            has_cpuset.then(|| Limit::Cpus(shared_cpus).repair(&root.child("jobs/shared")));
        ceiling.chain(shared).filter_map(Result::transpose).collect()
    }

    /// Removes the cgroups of jobs that do not run, and returns their names. A cgroup with
    /// processes is killed only if its id is at most `last_id`: the others are not from our journal.
    pub fn collect(
        &self,
        last_id: JobId,
        is_running: impl Fn(JobId) -> bool,
    ) -> Result<Vec<String>> {
        let Some(root) = &self.site.root else { return Ok(Vec::new()) };
        self.site.hook_cgroups().clear_jobs_except(&is_running)?;
        let mut removed = Vec::new();
        for cgroup in
            [root.child("jobs").children()?, root.child("jobs/shared").children()?].concat()
        {
            let id = cgroup.name().strip_prefix("job_").and_then(|id| id.parse().ok());
            let Some(id) = id.filter(|id| !is_running(*id)) else { continue };
            if (id <= last_id || !cgroup.is_populated()?) && cgroup.destroy()? {
                removed.push(cgroup.name().to_owned());
            }
        }
        Ok(removed)
    }

    /// Moves every job with a CPU share to these CPUs, in one write.
    pub fn set_shared_cpus(&self, cpus: &CpuSet) -> Result<()> {
        match &self.site.root {
            Some(root) if self.site.controllers.has(Controller::Cpuset) => {
                Limit::Cpus(cpus).apply(&root.child("jobs/shared"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn jobs_cgroup(&self) -> Option<Cgroup> {
        self.site.root.as_ref().map(|root| root.child("jobs"))
    }

    pub fn job_cgroup(&self, id: JobId, exclusive: bool) -> Option<Cgroup> {
        let parent = if exclusive { "jobs" } else { "jobs/shared" };
        Some(self.site.root.as_ref()?.child(format!("{parent}/job_{id}")))
    }

    pub fn open_supervisors(&self) -> Result<Option<File>> {
        self.site.root.as_ref().map(|root| root.child("supervisors").open()).transpose()
    }

    /// Removes the subtree, unless a job or a supervisor still lives in it.
    pub fn abandon(&self) {
        if let Err(error) = self.remove_if_idle() {
            tracing::warn!("the cgroup tree stays: {error}");
        }
    }

    fn remove_if_idle(&self) -> Result<()> {
        let Some(root) = &self.site.root else { return Ok(()) };
        let parts = ["jobs", "supervisors", "hooks"].map(|name| root.child(name));
        // The supervisor of a job that has just ended needs a moment to exit.
        let deadline = Instant::now() + Duration::from_secs(1);
        while parts[1].is_populated()? && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        if parts[0].is_populated()? || parts[1].is_populated()? || parts[2].is_populated()? {
            return Ok(());
        }
        parts.iter().try_for_each(Cgroup::remove)?;
        if self.owns_root { root.remove() } else { Ok(()) }
    }
}

/// Each state directory has its own subtree, and finds it again after a restart.
fn default_name(state_dir: &Path) -> String {
    if state_dir == Path::new(DEFAULT_STATE_DIR) {
        return "jobfence".to_owned();
    }
    // FNV-1a, since the standard hashers may change between releases.
    let bytes =
        state_dir.components().flat_map(|part| part.as_os_str().as_bytes().iter().chain(b"/"));
    let hash = bytes.fold(0xcbf2_9ce4_8422_2325u64, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    });
    format!("jobfence-{hash:016x}")
}

impl Tree {
    /// All of the node's shared memory, and the kernel objects of all jobs, past and present.
    pub fn unreclaimable_memory(&self, host: &Host) -> Result<Unreclaimable> {
        let found = MemInfo::read()?;
        let container = host.container.as_ref().filter(|(_, limit)| *limit < found.total);
        let inside =
            container.map(|(cgroup, _)| Unreclaimable::of_cgroup(&cgroup.0)).transpose()?;
        let of_jobs =
            self.jobs_cgroup().map(|jobs| Unreclaimable::of_cgroup(&jobs.0)).transpose()?;
        Ok(Unreclaimable {
            shared: inside.flatten().map_or(found.shared.0, |inside| inside.shared),
            slab: of_jobs.flatten().map_or(0, |of_jobs| of_jobs.slab),
        })
    }
}
