//! Decides whether a job can get its GPUs now, or what it waits for.

use std::time::{Duration, Instant};

use super::Gpus;
use crate::allocator::{Allocator, Grant};
use crate::wait::Wait;
use jobfence_types::{GpuOffer, JobId, Request};

/// Bounds the cost of scans while a job waits for a withheld GPU.
const SCAN_PAUSE: Duration = Duration::from_millis(500);

impl Gpus {
    /// What a job that asks for GPUs gets if it starts now. It may change the reserved slices, so call `reconcile` next.
    pub fn grant(
        &mut self,
        allocator: &Allocator,
        offer: &GpuOffer,
        id: JobId,
        request: &Request,
    ) -> Result<Grant, Wait> {
        if self.awaits_slice(id) {
            return Err(self.await_nvml(Wait::SliceCreation));
        }
        if let Some(wait) = self.assigned_obstacle(request) {
            self.want_scan(Instant::now() + SCAN_PAUSE);
            return Err(wait);
        }
        if let Some(why) = self.withheld_from(allocator, offer, request) {
            self.mig_manager.reserve(id, []);
            return Err(Wait::Withheld(why));
        }
        let grant = allocator.offer(request, &self.available(allocator, Some(id)))?;
        if !self.are_known(true) {
            return Err(self.await_nvml(Wait::GpuScan));
        }
        if grant.to_create.is_empty() {
            return Ok(grant);
        }
        self.mig_manager
            .reserve(id, grant.slices.into_iter().map(|slice| slice.spot).chain(grant.to_create));
        Err(Wait::SliceCreation)
    }

    pub fn await_nvml(&self, wait: Wait) -> Wait {
        if self.inventory.is_slow {
            Wait::Withheld("NVML is slow to answer".to_owned())
        } else {
            wait
        }
    }

    /// Why the job could not get its GPUs even if all other jobs ended. Schedules a rescan if that may help.
    fn withheld_from(
        &self,
        allocator: &Allocator,
        offer: &GpuOffer,
        request: &Request,
    ) -> Option<String> {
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
                    self.inventory
                        .obstacle(known)
                        .or_else(|| self.slice_failure(allocator, known, mig))
                }
                _ => continue,
            };
            // Do not rescan for a withdrawn card: a scan cannot restore it, and could interfere with its reset.
            may_change |= obstacle.is_some() && !self.inventory.withdrawn.contains_key(&gpu.uuid);
            // If the job could not share this card anyway, it is waiting for the holders to end, so give no reason.
            let is_share = request.gpu_memory_on(gpu).is_some();
            let could_join = allocator.holders(gpu).all(|(_, memory)| is_share && memory.is_some());
            match obstacle.filter(|_| could_join || known.card.mig.is_some()) {
                Some(why) => reasons.push(format!("GPU {} is withheld: {why}", gpu.minor)),
                None => whole += u32::from(known.card.mig.is_none()),
            }
        }
        let is_hopeless =
            whole < wanted.count && self.available(allocator, None).pick_slices(request).is_none();
        if may_change || (is_hopeless && reasons.is_empty()) {
            self.want_scan(Instant::now() + SCAN_PAUSE);
        }
        is_hopeless.then(|| reasons.into_iter().next().unwrap_or_else(|| offer.describe()))
    }
}
