//! Periodic maintenance (pruning, repair of the cgroup tree, orphan removal), reconfiguration and shutdown.

use std::time::Instant;

use jiff::Timestamp;

use super::Registry;
use crate::jobs::{Live, Phase};
use crate::journal::Serials;
use crate::state_dir::Attempt;
use crate::{Error, Result};
use jobfence_runtime::supervisor::SupervisorRequest;
use jobfence_sys as sys;
use jobfence_types::config::Config;
use jobfence_types::{CpuSet, Dependency, JobId};

impl Registry {
    pub fn run_maintenance(&mut self) {
        self.fork_server.poll();
        self.end_jobs_if_down();
        if std::mem::take(&mut self.upkeep.lacks_ports) {
            self.notifier.node_changed();
        }
        let operations: [fn(&mut Self) -> Result<()>; 8] = [
            Self::maintain_journal,
            Self::expire_unattached,
            Self::prune,
            Self::repair_tree,
            Self::collect_orphans,
            Self::check_state_disk,
            Self::review_scratch,
            Self::review_memory,
        ];
        for operation in operations {
            if let Err(error) = operation(self) {
                tracing::warn!("{error}");
            }
        }
    }

    pub fn reconfigure(&mut self, config: &Config) {
        self.config.apply_reloadable_tables(config);
        self.host.set_job_rules(&config.jobs);
        self.upkeep.pruned_at = None;
        self.notifier.node_changed();
    }

    fn prune(&mut self) -> Result<()> {
        self.watch_clock();
        if self.upkeep.pruned_at.is_none_or(|then| then.elapsed().as_secs() > 60) {
            // Do not prune jobs that an unfinished job depends on.
            let dependencies =
                self.jobs.values().filter_map(|job| job.report.queue.dependency.as_ref());
            let spared = dependencies.flat_map(Dependency::targets).map(|target| target.job);
            let mut keep = self.config.journal.clone();
            for age in [&mut keep.keep_for.0, &mut keep.keep_environment_for.0] {
                *age = self.upkeep.wall_clock.age_with_jumps(*age, Instant::now());
            }
            self.journal.prune(&keep, &spared.collect(), Timestamp::now())?;
            let was_quiet = self.upkeep.pruned_at.replace(Instant::now()).is_some();
            if was_quiet {
                sys::trim_heap();
                if self.started_jobs().next().is_none() {
                    self.fork_server.disconnect();
                }
            }
        }
        Ok(())
    }

    pub(super) fn restore_tree(&mut self) -> Result<()> {
        if !self.tree.is_intact() {
            tracing::warn!(
                "part of the cgroup tree, or a controller, was removed; making it again"
            );
            self.tree.prepare(&self.host).map_err(Error::unavailable("rebuild the cgroup tree"))?;
            self.allocator.holder_ids().for_each(|id| self.request_check(id));
            self.upkeep.shared_cpus = CpuSet::default();
            self.move_sharers(self.allocator.shared_cpus())?;
        }
        Ok(())
    }

    /// Has a job's supervisor check its limits, after a change of which the kernel does not tell it.
    fn request_check(&self, id: JobId) {
        if let Some(job) = self.jobs.get(&id)
            && let Err(error) =
                self.state_dir.tell(Attempt::of(&job.report), &SupervisorRequest::CheckLimits)
        {
            tracing::debug!(job = %id, "cannot reach its supervisor: {error}");
        }
    }

    fn repair_tree(&mut self) -> Result<()> {
        for id in self.allocator.holder_ids() {
            if let Some(Live { phase: Phase::Started(placement), cgroup, .. }) =
                self.jobs.get_mut(&id)
                && !placement.fence.has_its_device_filter(cgroup)
            {
                self.request_check(id);
            }
        }
        self.restore_tree()?;
        let repairs = self
            .tree
            .repair(&self.host, &self.upkeep.shared_cpus)
            .map_err(Error::unavailable("check the limits over all jobs"))?;
        self.counters.count_repairs(repairs.len());
        repairs.iter().for_each(|what| tracing::warn!(what, "repaired a limit"));
        Ok(())
    }

    fn collect_orphans(&mut self) -> Result<()> {
        let last = JobId(Serials::of(&self.journal)?.job);
        let is_running = |id| self.jobs.has_started(id);
        let removed = self
            .tree
            .collect(last, is_running)
            .map_err(Error::unavailable("collect orphaned cgroups"))?;
        removed.iter().for_each(|cgroup| tracing::warn!(cgroup, "removed an orphaned cgroup"));
        Ok(())
    }

    pub fn close(&mut self) {
        self.closed = true;
        self.run_maintenance();
        if self.jobs.len() == self.unstarted() {
            self.tree.abandon();
        }
    }
}
