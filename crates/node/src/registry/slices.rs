//! Journals the MIG slices that are ours, around the NVML operations that make and destroy them.

use std::collections::BTreeSet;
use std::time::Instant;

use tokio::sync::oneshot;

use super::Registry;
use crate::Result;
use jobfence_gpu::{Done, HelperError, NvmlOperation};
use jobfence_types::{JobId, Spot};

impl Registry {
    /// Call whenever the wanted slices may have changed.
    pub(super) fn reconcile_slices(&mut self) {
        self.gpus.reconcile(&self.allocator, !self.drains.is_empty(), self.jobs.waiting());
    }

    pub fn request_mig_mode(
        &mut self,
        name: &str,
        enabled: bool,
    ) -> Result<oneshot::Receiver<Result<()>>> {
        self.gpus
            .request_mig_mode(&self.allocator, name, enabled)
            .inspect(|_| self.reconcile_slices())
    }

    pub fn keep_reservations(&mut self, jobs: &BTreeSet<JobId>) {
        if self.gpus.mig_manager.reserved.extract_if(.., |_, job| !jobs.contains(job)).count() > 0 {
            self.reconcile_slices();
            // A persistent slice becomes free immediately, and no scan will follow to send the notification.
            self.notifier.node_changed();
        }
    }

    /// Returns the operations that are due. New slices are journalled as ours before they are created.
    pub fn begin_operations(&mut self) -> Vec<NvmlOperation> {
        let (planned, now) =
            (self.gpus.plan_operations(&self.allocator, !self.drains.is_empty()), Instant::now());
        let mut operations: Vec<NvmlOperation> = planned
            .into_iter()
            .filter(|(at, _)| *at <= now)
            .map(|(_, operation)| operation)
            .collect();
        let new = operations.iter().filter_map(|operation| {
            if let NvmlOperation::CreateSlice(spot) = operation { Some(spot) } else { None }
        });
        let own: BTreeSet<Spot> = self.gpus.mig_manager.own.iter().chain(new).cloned().collect();
        if let Err(error) = self.journal_own(&own) {
            let failed = Err(HelperError { reason: error.to_string(), left_nothing: true });
            for operation in operations
                .extract_if(.., |operation| matches!(operation, NvmlOperation::CreateSlice(_)))
            {
                self.gpus.mig_manager.record_result(&operation, &failed);
            }
        } else {
            self.gpus.mig_manager.own = own;
        }
        operations
    }

    pub fn finish_operations(&mut self, operations: &[NvmlOperation], results: &[Done]) {
        let own = self.gpus.record_results(operations, results);
        // Not fatal: a stale row only costs a later daemon one needless operation.
        if let Err(error) = self.journal_own(&own) {
            tracing::warn!("{error}");
        }
        self.gpus.mig_manager.own = own;
    }

    fn journal_own(&mut self, own: &BTreeSet<Spot>) -> Result<()> {
        if *own != self.gpus.mig_manager.own {
            self.journal.set_own_slices(own, &self.boot_id)?;
        }
        Ok(())
    }
}
