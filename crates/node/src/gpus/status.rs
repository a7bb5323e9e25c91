//! Builds the GPU status list: each card, its slices and shares, and the jobs that hold them.

use super::Gpus;
use crate::allocator::Allocator;
use crate::inventory::Known;
use crate::status::{GpuHolder, GpuList, GpuState, GpuStatus, SliceOrigin, SliceStatus};
use jobfence_gpu::mig::Instance;
use jobfence_types::{JobId, Summary};

/// Looks up a job that holds a GPU.
type SummaryOf<'a> = &'a dyn Fn(JobId) -> Option<Summary>;

impl Gpus {
    pub fn list(&self, allocator: &Allocator, summary: SummaryOf) -> GpuList {
        let waiting =
            (!self.inventory.has_been_scanned()).then(|| "NVML has not answered yet".to_owned());
        GpuList {
            driver_version: self.inventory.driver_version.clone(),
            problem: self.inventory.problem.clone().or(waiting),
            mps: self.inventory.mps_control.is_some(),
            gpus: self
                .inventory
                .all()
                .into_iter()
                .map(|known| self.card_status(allocator, summary, known))
                .collect(),
        }
    }

    fn card_status(&self, allocator: &Allocator, summary: SummaryOf, known: &Known) -> GpuStatus {
        let card = &known.card;
        let holders: Vec<_> = allocator.holders(&card.gpu).collect();
        let reason = self.inventory.obstacle(known);
        let instances = card.mig.iter().flat_map(|mig| &mig.instances);
        GpuStatus {
            gpu: card.gpu.clone(),
            used_memory_bytes: card.in_use.memory.0,
            sensors: self.inventory.sensors(known),
            state: match (holders.first(), &reason) {
                (Some((_, None)), _) if card.mig.is_none() => GpuState::Allocated,
                (Some(_), _) => GpuState::Shared,
                (None, Some(_)) => GpuState::Withheld,
                (None, None) => GpuState::Free,
            },
            reason: reason.or_else(|| self.slice_creation_failure(known)),
            holders: holders
                .iter()
                .filter_map(|(id, memory)| {
                    Some(GpuHolder {
                        job: summary(*id)?,
                        memory_bytes: memory.map(|bytes| bytes.0),
                    })
                })
                .collect(),
            mig_profiles: card
                .mig
                .as_ref()
                .map(|mig| mig.profiles.iter().map(|profile| profile.name.clone()).collect()),
            slices: instances
                .filter_map(|instance| self.slice_status(allocator, summary, known, instance))
                .collect(),
        }
    }

    fn slice_status(
        &self,
        allocator: &Allocator,
        summary: SummaryOf,
        known: &Known,
        instance: &Instance,
    ) -> Option<SliceStatus> {
        let spot = &instance.spot;
        let profile = known.card.mig.as_ref()?.profile(spot.profile_id)?;
        Some(SliceStatus {
            uuid: instance.slice.as_ref().map(|slice| slice.uuid.clone()),
            profile: profile.name.clone(),
            start: spot.start,
            memory_bytes: profile.memory.0,
            used_memory_bytes: instance.in_use.memory.0,
            origin: match (
                self.mig_manager.own.contains(spot),
                self.is_lasting(self.fit(known).as_ref(), spot),
            ) {
                (false, _) => SliceOrigin::Foreign,
                (true, true) => SliceOrigin::Layout,
                (true, false) => SliceOrigin::OnDemand,
            },
            reason: self.slice_reason(allocator, known, instance),
            holder: allocator.slice_holder(spot).and_then(summary),
        })
    }
}
