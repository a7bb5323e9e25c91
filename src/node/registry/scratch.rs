//! The disk behind `--tmp`, which others than jobs can fill too.

use super::{Registry, Wait};
use crate::fence::{disk_has_room, disk_scratch_offer};
use crate::job::Bytes;
use crate::node::Result;

impl Registry {
    /// Exact only while no job holds any, since a job's file comes after its start and goes before its end.
    pub(super) fn measure_scratch(&mut self, held: Bytes) {
        let offer = disk_scratch_offer(&self.config.isolation, held);
        self.ledger.scratch = offer.clone().unwrap_or_default();
        self.host.offer.disk_scratch = offer;
    }

    fn measure_idle_scratch(&mut self) {
        if self.ledger.held_scratch().0 == 0 {
            self.measure_scratch(Bytes(0));
        }
    }

    /// Room comes back without any event.
    pub(super) fn review_scratch(&mut self) -> Result<()> {
        self.measure_idle_scratch();
        if self
            .waiting
            .iter()
            .filter_map(|id| self.jobs.get(id))
            .any(|job| job.report.requested.tmp_bytes.0 > 0)
        {
            self.stir();
        }
        Ok(())
    }

    /// What other jobs hold, and a setting that has shrunk, are left to the ledger.
    pub(super) fn check_scratch(&mut self, asked: Bytes) -> std::result::Result<(), Wait> {
        if asked.0 == 0 {
            return Ok(());
        }
        self.measure_idle_scratch();
        let (config, total) = (&self.config.isolation, self.ledger.scratch);
        let is_short = if asked.0 + self.ledger.held_scratch().0 <= total.0 {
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
