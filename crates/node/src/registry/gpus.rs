//! Applies GPU scans, and withdraws faulty GPUs.

use std::time::Instant;

use super::{Registry, Wait};
use crate::Error;
use crate::allocator::Grant;
use crate::available_gpus::AvailableGpus;
use crate::status::GpuList;
use jobfence_gpu::GpuScan;
use jobfence_types::{JobId, Report, Request};

impl Registry {
    pub fn take_scan(&mut self, scan: Result<GpuScan, String>, began: Instant) {
        // Without the device filter every job could open every GPU, so no GPU is offered.
        let mut scan = scan.and_then(|scan| match self.tree.site.device_filter_problem() {
            Some(gap) if !scan.cards.is_empty() => Err(format!("its GPUs cannot be fenced: {gap}")),
            _ => Ok(scan),
        });
        for card in scan.iter_mut().flat_map(|scan| &mut scan.cards) {
            let fences: Vec<_> = self
                .allocator
                .holders(&card.gpu)
                .filter_map(|(id, _)| {
                    Some((self.placement(id).ok()?, &self.live(id).ok()?.report.borrowed_cgroups))
                })
                .collect();
            card.in_use.discount(|pid| {
                fences.iter().any(|(placement, borrowed)| placement.fence.may_hold(pid, borrowed))
            });
        }
        let before = (self.gpus.inventory.has_been_scanned(), self.gpus.inventory.problem.clone());
        self.gpus.inventory.update(scan, began);
        if before != (true, self.gpus.inventory.problem.clone()) {
            tracing::info!(
                problem = self.gpus.inventory.problem,
                "{} GPUs are known",
                self.gpus.inventory.all().len()
            );
        }
        self.host.offer.gpus = self.gpus.inventory.offer(&self.config.gpu, true);
        if self.host.detect_gpu_numa_nodes(&self.gpus.inventory.cards())
            && let Err(error) = self.review_memory()
        {
            tracing::warn!("{error}");
        }
        // Clear the scan request. Callers that still need a scan ask again after the change notification.
        self.gpus.scan_due.send_replace(None);
        self.gpus.settle();
        self.reconcile_slices();
        self.notifier.node_changed();
    }

    pub fn note_slow_scan(&mut self) {
        self.gpus.inventory.is_slow = true;
        self.notifier.node_changed();
    }

    pub fn gpu_list(&self) -> GpuList {
        self.gpus.list(&self.allocator, &|id| self.report(id).ok().map(|job| job.public_summary()))
    }

    /// What the job gets if it starts now.
    pub(super) fn grant(&mut self, id: JobId, request: &Request) -> Result<Grant, Wait> {
        // Only NVML can tell whether a NUMA node without CPUs is GPU memory.
        let needs_scan = request.gpus.is_some() || self.host.memory_without_cpus.0 > 0;
        if needs_scan && !self.gpus.inventory.has_been_scanned() {
            return Err(self.gpus.await_nvml(Wait::GpuScan));
        }
        if request.gpus.is_none() {
            return Ok(self.allocator.offer(request, &AvailableGpus::default())?);
        }
        let granted = self.gpus.grant(&self.allocator, &self.host.offer.gpus, id, request);
        if matches!(granted, Err(Wait::Withheld(_) | Wait::SliceCreation)) {
            self.reconcile_slices();
        }
        granted
    }

    /// Withdraws the GPUs that failed under this job, before another job can be placed on them.
    pub(super) fn withdraw_faulty(&mut self, job: &Report) -> crate::Result<()> {
        // Ignore faults from an earlier boot, since the reboot has reset the cards.
        if job.gpu_faults.is_empty() || self.placement(job.id)?.boot_id != self.boot_id {
            return Ok(());
        }
        // Skip faults already handled: an admin may have restored the card while the job kept running.
        let handled = self.live(job.id)?.report.gpu_faults.clone();
        for fault in job.gpu_faults.iter().filter(|fault| !handled.contains(fault)) {
            if !self.gpus.inventory.withdrawn.contains_key(&fault.uuid) {
                self.set_withdrawn(
                    &fault.uuid,
                    Some(format!("{} under job {}", fault.reason, job.id)),
                )?;
            }
        }
        Ok(())
    }

    /// `name` is a UUID or a minor number.
    pub fn restore_gpu(&mut self, name: &str) -> crate::Result<()> {
        let uuid =
            self.gpus.inventory.find(name).map_or(name, |known| &known.card.gpu.uuid).to_owned();
        if !self.gpus.inventory.withdrawn.contains_key(&uuid) {
            return Err(Error::Conflict(format!(
                "no GPU {name:?} is withdrawn; `jobfence gpus` lists them"
            )));
        }
        self.set_withdrawn(&uuid, None)
    }

    fn set_withdrawn(&mut self, uuid: &str, reason: Option<String>) -> crate::Result<()> {
        let event = self.journal.set_withdrawn(uuid, reason.as_deref(), &self.boot_id)?;
        tracing::warn!(
            gpu = uuid,
            reason,
            "{}",
            if reason.is_some() { "withdrawn" } else { "restored" }
        );
        self.announce(event);
        self.gpus.inventory.release(uuid);
        self.gpus.inventory.withdrawn.remove(uuid);
        self.gpus.inventory.withdrawn.extend(reason.map(|reason| (uuid.to_owned(), reason)));
        self.reconcile_slices();
        self.notifier.node_changed();
        Ok(())
    }
}
