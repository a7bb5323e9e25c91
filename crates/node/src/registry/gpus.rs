//! Applies GPU scans, decides which GPUs a job can get now, and withdraws faulty GPUs.

use std::time::{Duration, Instant};

use super::{Registry, Wait};
use crate::Error;
use crate::allocator::Grant;
use crate::available_gpus::AvailableGpus;
use jobfence_gpu::GpuScan;
use jobfence_types::{Gpu, JobId, Report, Request};

/// Bounds the cost of scans while a job waits for a withheld GPU.
const SCAN_PAUSE: Duration = Duration::from_millis(500);

impl Registry {
    /// Returns the start time and the withdrawn cards to skip. The first scan skips none, so that all are listed.
    pub fn begin_scan(&self) -> (Instant, Vec<String>) {
        let withdrawn =
            self.inventory.withdrawn.keys().filter(|_| self.inventory.has_been_scanned());
        (Instant::now(), withdrawn.cloned().collect())
    }

    pub fn cards(&self) -> Vec<Gpu> {
        self.inventory.cards()
    }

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
                .filter_map(|(id, _)| self.placement(id).ok())
                .collect();
            card.in_use
                .discount(|pid| fences.iter().any(|placement| placement.fence.may_hold(pid)));
        }
        let before = (self.inventory.has_been_scanned(), self.inventory.problem.clone());
        self.inventory.update(scan, began);
        if before != (true, self.inventory.problem.clone()) {
            tracing::info!(
                problem = self.inventory.problem,
                "{} GPUs are known",
                self.inventory.all().len()
            );
        }
        self.host.offer.gpus = self.inventory.offer(&self.config.gpu, true);
        if self.host.detect_gpu_numa_nodes(&self.cards())
            && let Err(error) = self.review_memory()
        {
            tracing::warn!("{error}");
        }
        // Clear the scan request. Callers that still need a scan ask again after the change notification.
        self.scan_due.send_replace(None);
        self.settle_slices();
        self.notify_change();
    }

    pub(super) fn want_scan(&self, at: Instant) {
        self.scan_due.send_if_modified(|due| {
            let is_sooner = due.is_none_or(|due| at < due);
            *due = if is_sooner { Some(at) } else { *due };
            is_sooner
        });
    }

    pub fn note_slow_scan(&mut self) {
        self.inventory.is_slow = true;
        self.notify_change();
    }

    fn await_nvml(&self, wait: Wait) -> Wait {
        if self.inventory.is_slow {
            Wait::Withheld("NVML is slow to answer".to_owned())
        } else {
            wait
        }
    }

    /// Whether there has been a scan or, with `freshly`, a fresh scan. Requests a scan if a fresh one is missing.
    pub fn knows_gpus(&self, freshly: bool) -> bool {
        let knows =
            if freshly { self.inventory.is_fresh() } else { self.inventory.has_been_scanned() };
        if freshly && !knows {
            self.want_scan(Instant::now());
        }
        knows
    }

    /// What the job gets if it starts now.
    pub(super) fn grant(&mut self, id: JobId, request: &Request) -> Result<Grant, Wait> {
        // Only NVML can tell whether a NUMA node without CPUs is GPU memory.
        let needs_scan = request.gpus.is_some() || self.host.memory_without_cpus.0 > 0;
        if needs_scan && !self.inventory.has_been_scanned() {
            return Err(self.await_nvml(Wait::GpuScan));
        }
        if request.gpus.is_none() {
            return Ok(self.allocator.offer(request, &AvailableGpus::default())?);
        }
        if self.awaits_slice(id) {
            return Err(self.await_nvml(Wait::SliceCreation));
        }
        if let Some(wait) = self.assigned_obstacle(request) {
            self.want_scan(Instant::now() + SCAN_PAUSE);
            return Err(wait);
        }
        if let Some(why) = self.withheld_from(request) {
            self.reserve(id, []);
            return Err(Wait::Withheld(why));
        }
        let grant = self.allocator.offer(request, &self.available_gpus(Some(id)))?;
        if !self.knows_gpus(true) {
            return Err(self.await_nvml(Wait::GpuScan));
        }
        if grant.to_create.is_empty() {
            return Ok(grant);
        }
        self.reserve(id, grant.slices.into_iter().map(|slice| slice.spot).chain(grant.to_create));
        Err(Wait::SliceCreation)
    }

    /// Why the job could not get its GPUs even if all other jobs ended. Schedules a rescan if that may help.
    fn withheld_from(&self, request: &Request) -> Option<String> {
        let wanted = request.gpus.as_ref().filter(|_| !request.names_devices())?;
        let (mut whole, mut reasons, mut may_change) = (0, Vec::new(), false);
        for known in self.inventory.all() {
            let gpu = &known.card.gpu;
            let obstacle = match &known.card.mig {
                None if request.fits(gpu) => self.inventory.obstacle(known),
                Some(mig)
                    if mig
                        .profiles
                        .iter()
                        .any(|any| request.fits_slice(gpu, &any.name, any.memory)) =>
                {
                    self.inventory.obstacle(known).or_else(|| self.slice_failure(known, mig))
                }
                _ => continue,
            };
            // Do not rescan for a withdrawn card: a scan cannot restore it, and could interfere with its reset.
            may_change |= obstacle.is_some() && !self.inventory.withdrawn.contains_key(&gpu.uuid);
            // If the job could not share this card anyway, it is waiting for the holders to end, so give no reason.
            let is_share = request.gpu_memory_on(gpu).is_some();
            let could_join =
                self.allocator.holders(gpu).all(|(_, memory)| is_share && memory.is_some());
            match obstacle.filter(|_| could_join || known.card.mig.is_some()) {
                Some(why) => reasons.push(format!("GPU {} is withheld: {why}", gpu.minor)),
                None => whole += u32::from(known.card.mig.is_none()),
            }
        }
        let is_hopeless =
            whole < wanted.count && self.available_gpus(None).pick_slices(request).is_none();
        if may_change || (is_hopeless && reasons.is_empty()) {
            self.want_scan(Instant::now() + SCAN_PAUSE);
        }
        is_hopeless
            .then(|| reasons.into_iter().next().unwrap_or_else(|| self.host.offer.gpus.describe()))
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
            if !self.inventory.withdrawn.contains_key(&fault.uuid) {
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
        let uuid = self.inventory.find(name).map_or(name, |known| &known.card.gpu.uuid).to_owned();
        if !self.inventory.withdrawn.contains_key(&uuid) {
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
        self.inventory.release(uuid);
        self.inventory.withdrawn.remove(uuid);
        self.inventory.withdrawn.extend(reason.map(|reason| (uuid.to_owned(), reason)));
        self.reconcile_slices();
        self.notify_change();
        Ok(())
    }
}
