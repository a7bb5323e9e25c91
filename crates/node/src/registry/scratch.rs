//! Tracks free space on the disk for `--tmp`, which other programs can fill too, and removes abandoned directories.

use std::time::{Duration, Instant};

use super::{Registry, Wait};
use crate::{Error, Result};
use jobfence_runtime::fence::{JobDirectory, disk_has_room, disk_scratch_offer};
use jobfence_types::Bytes;

const COLLECT_EVERY: Duration = Duration::from_secs(600);

impl Registry {
    /// Exact only if no job holds scratch: a job's file is created after its start, and removed before its end.
    pub(super) fn measure_scratch(&mut self, held: Bytes) {
        let offer = disk_scratch_offer(&self.config.isolation, held);
        self.allocator.scratch = offer.clone().unwrap_or_default();
        // Check submissions against the largest size seen, so that a briefly full disk delays jobs but rejects none.
        let most_so_far = self.host.offer.disk_scratch.clone().unwrap_or_default();
        self.host.offer.disk_scratch = offer.map(|now| now.max(most_so_far));
    }

    fn measure_idle_scratch(&mut self) {
        if self.allocator.held_scratch().0 == 0 {
            self.measure_scratch(Bytes(0));
        }
    }

    /// Runs periodically, since freeing disk space raises no event.
    pub(super) fn review_scratch(&mut self) -> Result<()> {
        self.measure_idle_scratch();
        if self
            .jobs
            .waiting()
            .iter()
            .filter_map(|id| self.jobs.get(id))
            .any(|job| job.report.requested.tmp_bytes.0 > 0)
        {
            self.notifier.node_changed();
        }
        self.collect_job_directories()
    }

    /// Removes the directories that dead supervisors left, for jobs that the journal lost or that ran without a daemon.
    fn collect_job_directories(&mut self) -> Result<()> {
        if self.upkeep.directories_collected_at.is_some_and(|then| then.elapsed() < COLLECT_EVERY) {
            return Ok(());
        }
        self.upkeep.directories_collected_at = Some(Instant::now());
        let (disk, socket) = (&self.config.isolation.disk_directory, &self.config.socket);
        let abandoned = JobDirectory::abandoned(disk, socket, |id| {
            self.allocator.holder_ids().any(|job| job == id)
        });
        if abandoned.is_empty() {
            return Ok(());
        }
        let remove = |directory: JobDirectory| {
            let path = directory.path.display();
            match directory.remove() {
                Ok(()) => tracing::warn!(%path, "removed a job's abandoned directory"),
                Err(error) => tracing::warn!(%path, "cannot remove a job's directory: {error:#}"),
            }
        };
        let thread =
            std::thread::Builder::new().spawn(move || abandoned.into_iter().for_each(remove));
        thread.map(drop).map_err(Error::unavailable("remove abandoned directories"))
    }

    /// Checks the disk's free space. The allocator checks what other jobs hold, and a reduced `disk_total`.
    pub(super) fn check_scratch(&mut self, asked: Bytes) -> std::result::Result<(), Wait> {
        if asked.0 == 0 {
            return Ok(());
        }
        self.measure_idle_scratch();
        let (config, total) = (&self.config.isolation, self.allocator.scratch);
        let is_short = if asked.0 + self.allocator.held_scratch().0 <= total.0 {
            !disk_has_room(&config.disk_directory, asked)
        } else {
            asked > total && config.disk_total.is_none() && self.host.offer.disk_scratch.is_ok()
        };
        if is_short {
            Err(Wait::Disk { asked, directory: config.disk_directory.clone() })
        } else {
            Ok(())
        }
    }
}
