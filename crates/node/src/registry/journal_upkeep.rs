//! Watches the journal while the daemon runs, and replaces a damaged one from the daemon's memory.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use super::Registry;
use crate::jobs::Phase;
use crate::journal::{Replacement, Serials, damage};
use crate::journal_recovery::{JournalMonitor, RUN_IS_LOST, SPEC_IS_LOST, install};
use crate::{Error, Result};
use jobfence_types::Cause;

impl Registry {
    pub(super) fn maintain_journal(&mut self) -> Result<()> {
        let path = self.state_dir.journal.clone();
        if Instant::now() >= self.journal_monitor.next_try {
            let is_gone = match fs::metadata(&path) {
                Ok(file) => file.ino() != self.journal_monitor.inode,
                Err(error) => error.kind() == ErrorKind::NotFound,
            };
            let gone = is_gone.then(|| "it was removed or replaced while in use".to_owned());
            if let Some(cause) = gone.or(damage::take_suspected_damage()) {
                let replaced = self.replace_journal(&path, &cause, is_gone);
                self.journal_monitor.next_try = Instant::now() + self.journal_monitor.pause;
                self.journal_monitor.pause = self.journal_monitor.pause.saturating_mul(2);
                replaced.map_err(|error| {
                    Error::Unavailable(format!(
                        "the journal {} is damaged ({cause}), and cannot be replaced yet: {error:#}",
                        path.display()
                    ))
                })?;
            }
        }
        let JournalMonitor { lost_runs, lost_submissions, .. } = &self.journal_monitor;
        for (ids, reason) in
            [(lost_runs.clone(), RUN_IS_LOST), (lost_submissions.clone(), SPEC_IS_LOST)]
        {
            self.end_all_unstarted(&ids, Cause::NodeFault, reason, None)?;
        }
        (self.journal_monitor.lost_runs, self.journal_monitor.lost_submissions) =
            Default::default();
        let serials = Serials::of(&self.journal)?;
        if self.journal_monitor.saved_serials != Some(serials) {
            serials.note(&path).map_err(Error::unavailable("note the latest job id"))?;
            self.journal_monitor.saved_serials = Some(serials);
        }
        Ok(())
    }

    fn replace_journal(&mut self, path: &Path, cause: &str, is_gone: bool) -> anyhow::Result<()> {
        let mut new = Replacement::begin(path, Some(&self.journal))?;
        if new.is_loss_known && new.unreadable.is_empty() && !is_gone {
            tracing::warn!("the journal seemed damaged ({cause}), but all of it can be read");
            return Ok(());
        }
        new.keep_unfinished_only(&self.jobs.keys().copied().collect())?;
        for job in self.jobs.values() {
            let placement = match &job.phase {
                Phase::Started(placement) => Some(&**placement),
                _ => None,
            };
            new.restore(&job.report, placement)?;
        }
        let lost_submissions = new.finalize()?;
        if !new.is_loss_known {
            new.journal.set_own_slices(&self.gpus.mig_manager.own, &self.boot_id)?;
            for (uuid, reason) in &self.gpus.inventory.withdrawn {
                new.journal.set_withdrawn(uuid, Some(reason), &self.boot_id)?;
            }
        }
        let (journal, drained) = install(new, path, cause, self.drains.clone())?;
        self.journal = journal;
        self.journal_monitor.lost_submissions = lost_submissions;
        self.journal_monitor.inode = fs::metadata(path)?.ino();
        if let Some(event) = drained {
            self.drains = self.journal.drains()?;
            self.announce(event);
        }
        self.notifier.node_changed();
        Ok(())
    }
}
