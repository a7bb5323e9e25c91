//! Tracks the cores, memory, scratch space and GPUs that each job holds, and finds free ones for a request.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::available_gpus::{AvailableGpus, Pick};
use super::placement::{choose_gpus, place_near};
use jobfence_runtime::fence::Core;
use jobfence_types::{
    Allocation, Bytes, CpuRequest, CpuSet, CpuShare, Gpu, GpuRequest, GpuShare, JobId, Request,
    SHARE_OVERHEAD, ShareSize, Slice, Spot,
};

const MAX_DISPLAY_GROWTH: Bytes = Bytes::mib(1024);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    memory: Bytes,
    #[serde(default)]
    scratch: Bytes,
    /// The job's exclusive CPUs. Empty for a job with a CPU share.
    pub own_cpus: CpuSet,
    /// How many CPUs must stay in the shared pool while the job runs. A CPU share is a ceiling and not a
    /// reservation, so these counts are not summed over jobs.
    shared_cpus_needed: u32,
    #[serde(default)]
    pub gpus: Vec<Gpu>,
    /// The memory limit, if the job has a share of one GPU.
    gpu_memory: Option<Bytes>,
    /// The job's MIG slices. If there are any, the job has only these parts of `gpus`.
    #[serde(default)]
    pub slices: Vec<Slice>,
    /// MIG slices that must be created first. A grant is passed to `hold` only if this is empty.
    #[serde(skip)]
    pub to_create: Vec<Spot>,
}

impl Grant {
    pub fn give_back(&mut self, memory: Bytes) {
        self.memory.0 = self.memory.0.saturating_sub(memory.0);
    }

    /// Reconstructs the grant that `offer` returned, from a job's request and allocation.
    pub fn from_allocation(request: &Request, got: &Allocation) -> Self {
        let gpu_memory = got.gpus.first().and_then(|gpu| request.gpu_memory_on(gpu));
        let for_mps = gpu_memory.and(request.gpu_share).map_or(0, |share| share.mps_memory_bytes.0);
        let (own_cpus, shared_cpus_needed) = match &request.cpu {
            CpuRequest::Cores { .. } | CpuRequest::Named { .. } => (got.cpus.clone(), 0),
            CpuRequest::Share { cpus } => (CpuSet::default(), cpus.cpus_needed()),
            CpuRequest::Any => (CpuSet::default(), 1),
        };
        Self {
            memory: Bytes(request.memory_bytes.0 + for_mps),
            scratch: request.tmp_bytes,
            own_cpus,
            shared_cpus_needed,
            gpus: got.gpus.clone(),
            gpu_memory,
            slices: got.slices.clone(),
            to_create: Vec::new(),
        }
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Shortage {
    #[error("{asked} of memory, with {free} free")]
    Memory { asked: Bytes, free: Bytes },
    #[error("{asked} of scratch on disk, with {free} free")]
    Scratch { asked: Bytes, free: Bytes },
    #[error("{asked} CPU{}, with {free} free", if *asked == 1 { "" } else { "s" })]
    Cpus { asked: u32, free: u32 },
    #[error("{asked} GPU{}, with {free} free", if *asked == 1 { "" } else { "s" })]
    Gpus { asked: u32, free: usize },
    #[error("a GPU with room for a share of {0}")]
    GpuShare(GpuShare),
    #[error("room for the MIG slices {0}")]
    Slices(GpuRequest),
    #[error("CPUs {0}, which are taken")]
    Named(CpuSet),
    #[error("cores that jobs with a CPU share are using")]
    Shared,
}

pub struct Allocator {
    cores: Vec<Core>,
    pub memory: Bytes,
    /// The part of `memory` that is in use, but by no running job.
    pub withheld_memory: Bytes,
    /// Total scratch space on disk.
    pub scratch: Bytes,
    grants: BTreeMap<JobId, Grant>,
}

impl Allocator {
    pub fn new(cores: Vec<Core>, memory: Bytes) -> Self {
        Self {
            cores,
            memory,
            withheld_memory: Bytes(0),
            scratch: Bytes(0),
            grants: BTreeMap::new(),
        }
    }

    pub fn free_memory(&self) -> Bytes {
        Bytes(self.usable_memory().0.saturating_sub(self.held_memory().0))
    }

    /// The memory available to jobs if none were running.
    pub fn usable_memory(&self) -> Bytes {
        Bytes(self.memory.0.saturating_sub(self.withheld_memory.0))
    }

    pub fn held_memory(&self) -> Bytes {
        Bytes(self.grants.values().map(|grant| grant.memory.0).sum())
    }

    pub fn held_scratch(&self) -> Bytes {
        Bytes(self.grants.values().map(|grant| grant.scratch.0).sum())
    }

    fn free_cores(&self) -> Vec<&Core> {
        let taken: CpuSet = self.grants.values().flat_map(|grant| grant.own_cpus.iter()).collect();
        self.cores.iter().filter(|core| !core.cpus.overlaps(&taken)).collect()
    }

    /// The shared pool: CPUs that no job holds exclusively. Jobs with a CPU share run on them.
    pub fn shared_cpus(&self) -> CpuSet {
        self.free_cores().iter().flat_map(|core| core.cpus.iter()).collect()
    }

    /// The jobs on a GPU, each with its memory limit if it has a GPU share.
    pub fn holders<'a>(
        &'a self,
        gpu: &'a Gpu,
    ) -> impl Iterator<Item = (JobId, Option<Bytes>)> + 'a {
        let on_it = self
            .grants
            .iter()
            .filter(|(_, grant)| grant.gpus.iter().any(|held| held.uuid == gpu.uuid));
        on_it.map(|(id, grant)| (*id, grant.gpu_memory))
    }

    pub fn slice_holder(&self, spot: &Spot) -> Option<JobId> {
        let holds = |grant: &Grant| grant.slices.iter().any(|slice| slice.spot == *spot);
        self.grants.iter().find(|(_, grant)| holds(grant)).map(|(id, _)| *id)
    }

    /// Whether the requested fraction fits, counting each held share as a fraction of the card's usable memory when
    /// it was granted. A display's memory use varies, and two halves must still fit together.
    fn fits_by_fractions(&self, request: &Request, gpu: &Gpu) -> bool {
        let Some(GpuShare { size: ShareSize::Fraction { parts, of }, .. }) = request.gpu_share
        else {
            return false;
        };
        let held = self.grants.values().flat_map(|grant| {
            let same = grant.gpus.iter().filter(|held| held.uuid == gpu.uuid);
            same.map(|held| (grant.gpu_memory, held.usable_memory_bytes.0))
        });
        let millionths = |(memory, usable): (Option<Bytes>, u64)| {
            let has_held = usable <= gpu.usable_memory_bytes.0 + MAX_DISPLAY_GROWTH.0;
            ((memory?.0 + SHARE_OVERHEAD.0) * 1_000_000).checked_div(usable).filter(|_| has_held)
        };
        let own = (u64::from(parts) * 1_000_000).checked_div(of.into());
        request.gpu_memory_on(gpu).is_some()
            && held
                .map(millionths)
                .chain([own])
                .sum::<Option<u64>>()
                .is_some_and(|sum| sum <= 1_000_000)
    }

    /// Picks GPUs. A request by size gets a MIG slice if possible (the strongest isolation, and a card in MIG mode
    /// offers nothing else), else a share, else a whole card on which shares would be enforced too weakly.
    fn offer_gpus(
        &self,
        request: &Request,
        available_gpus: &AvailableGpus,
        free_cpus: &CpuSet,
    ) -> Result<Pick, Shortage> {
        let Some(wanted) = &request.gpus else { return Ok(Pick::default()) };
        if !request.assigned_slices.is_empty() {
            return available_gpus
                .slices_at(&request.assigned_slices)
                .ok_or(Shortage::Slices(wanted.clone()));
        }
        let named = &request.assigned_gpus;
        if let Some(pick) = if request.names_devices() {
            available_gpus.named_slices(named)
        } else {
            available_gpus.pick_slices(request)
        } {
            return Ok(pick);
        }
        let fitting = || available_gpus.whole.iter().copied().filter(|gpu| request.fits(gpu));
        let room_after = |gpu: &Gpu| {
            let shares =
                self.holders(gpu).map(|(_, memory)| memory).chain([request.gpu_memory_on(gpu)]);
            let taken: Option<u64> = shares.map(|memory| Some(memory?.0 + SHARE_OVERHEAD.0)).sum();
            let room = gpu.usable_memory_bytes.0.checked_sub(taken?);
            room.or_else(|| self.fits_by_fractions(request, gpu).then_some(0))
        };
        let is_free = |gpu: &&Gpu| self.holders(gpu).next().is_none();
        // Prefer the fullest card that is already shared, so that other cards stay free for whole-GPU jobs.
        let shared = fitting().filter_map(|gpu| Some(((is_free(&gpu), room_after(gpu)?), gpu)));
        let shared = shared.min_by_key(|(rank, _)| *rank).map(|(_, gpu)| vec![gpu.clone()]);
        let free: Vec<&Gpu> = fitting().filter(is_free).collect();
        let cpus = request.cpu.share().map_or(0, CpuShare::cpus_needed);
        match (
            shared.or_else(|| choose_gpus(&free, wanted.count, free_cpus, cpus)),
            request.gpu_share,
        ) {
            (Some(gpus), _) => Ok(Pick { gpus, ..Pick::default() }),
            (None, Some(share)) => Err(Shortage::GpuShare(share)),
            (None, None) if wanted.profile.is_some() => Err(Shortage::Slices(wanted.clone())),
            (None, None) => Err(Shortage::Gpus { asked: wanted.count, free: free.len() }),
        }
    }

    /// What the request would get now, given the GPUs in service. Nothing is allocated until `hold` is called.
    pub fn offer(
        &self,
        request: &Request,
        available_gpus: &AvailableGpus,
    ) -> Result<Grant, Shortage> {
        let (cores, shared) = (self.free_cores(), self.shared_cpus());
        let Pick { gpus, slices, to_create } = self.offer_gpus(request, available_gpus, &shared)?;
        // A card in MIG mode is never shared.
        let gpu_memory = gpus.first().and_then(|gpu| request.gpu_memory_on(gpu));
        let for_mps = gpu_memory.and(request.gpu_share).map_or(0, |share| share.mps_memory_bytes.0);
        let (asked, free) = (Bytes(request.memory_bytes.0 + for_mps), self.free_memory());
        // A controller that assigns resources may overcommit memory, and give a suspended job's cores to another job.
        if asked > free && !request.assigned {
            return Err(Shortage::Memory { asked, free });
        }
        let (scratch, free) =
            (request.tmp_bytes, Bytes(self.scratch.0.saturating_sub(self.held_scratch().0)));
        if scratch > free {
            return Err(Shortage::Scratch { asked: scratch, free });
        }
        let too_few = |asked| Shortage::Cpus { asked, free: shared.count() };
        let (own_cpus, shared_cpus_needed) = match &request.cpu {
            CpuRequest::Cores { count } => {
                (place_near(&cores, *count, &gpus).ok_or(too_few(*count))?, 0)
            }
            CpuRequest::Named { list } if request.assigned => (list.clone(), 0),
            CpuRequest::Named { list } if list.is_subset(&shared) => (
                cores
                    .iter()
                    .filter(|core| core.cpus.overlaps(list))
                    .flat_map(|core| core.cpus.iter())
                    .collect(),
                0,
            ),
            CpuRequest::Named { list } => return Err(Shortage::Named(list.without(&shared))),
            CpuRequest::Share { cpus } => (CpuSet::default(), cpus.cpus_needed()),
            CpuRequest::Any => (CpuSet::default(), 1),
        };
        let left = shared.without(&own_cpus).count();
        if left < shared_cpus_needed {
            return Err(too_few(shared_cpus_needed));
        }
        if !own_cpus.is_empty() && self.grants.values().any(|grant| left < grant.shared_cpus_needed)
        {
            return Err(Shortage::Shared);
        }
        Ok(Grant {
            memory: asked,
            scratch,
            own_cpus,
            shared_cpus_needed,
            gpus,
            gpu_memory,
            slices,
            to_create,
        })
    }

    /// What the request would lack even on an idle node. Ignores GPUs, since a missing one may return to service.
    pub fn permanent_shortage(&self, request: &Request) -> Option<Shortage> {
        let for_mps = request.gpu_share.map_or(0, |share| share.mps_memory_bytes.0);
        let memory_bytes = Bytes(request.memory_bytes.0 + for_mps);
        Self { scratch: self.scratch, ..Self::new(self.cores.clone(), self.memory) }
            .offer(
                &Request { gpus: None, memory_bytes, ..request.clone() },
                &AvailableGpus::default(),
            )
            .err()
    }

    pub fn hold(&mut self, id: JobId, grant: Grant) {
        self.grants.insert(id, grant);
    }

    pub fn release(&mut self, id: JobId) {
        self.grants.remove(&id);
    }

    pub fn holder_ids(&self) -> impl ExactSizeIterator<Item = JobId> + '_ {
        self.grants.keys().copied()
    }

    pub fn sharers(&self) -> impl Iterator<Item = JobId> + '_ {
        self.grants.iter().filter(|(_, grant)| grant.own_cpus.is_empty()).map(|(id, _)| *id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::tests::machines;
    use jobfence_types::{Level, Report};
    use proptest::prelude::*;

    fn requests() -> impl Strategy<Value = Request> {
        let cpu = prop_oneof![
            (1u32..6).prop_map(|count| CpuRequest::Cores { count }),
            (0u16..4).prop_map(|cpu| CpuRequest::Named { list: [cpu].into_iter().collect() }),
            (1..30).prop_map(|tenths| CpuRequest::Share {
                cpus: (f64::from(tenths) / 10.0).to_string().parse().unwrap()
            }),
        ];
        let sample = Report::sample().requested;
        let whole = (1u32..3).prop_map(|count| (count, None));
        let share = (20u32..100, prop::bool::weighted(0.1)).prop_map(|(parts, alone)| {
            let least_level = if alone { Level::Kernel } else { Level::Watched };
            let size = ShareSize::Fraction { parts, of: 100 };
            (
                1,
                Some(GpuShare {
                    size,
                    least_level,
                    thread_percent: 100,
                    mps_memory_bytes: Bytes::mib(10),
                }),
            )
        });
        (cpu, 1u64..50, prop::option::of(prop_oneof![whole, share])).prop_map(
            move |(cpu, mib, gpus)| Request {
                cpu,
                gpus: gpus.map(|(count, _)| GpuRequest { count, model: None, profile: None }),
                gpu_share: gpus.and_then(|(_, share)| share),
                memory_bytes: Bytes::mib(mib),
                ..sample.clone()
            },
        )
    }

    proptest! {
        #![proptest_config(jobfence_types::testing::seeded())]

        #[test]
        fn nothing_is_handed_out_twice(cores in machines(), turns in prop::collection::vec((requests(), 0u64..30), 30)) {
            let mut allocator = Allocator::new(cores, Bytes::mib(100));
            let gpus = [(0, "0-1"), (1, "0-1"), (2, "2-3")].map(|(minor, near)| Gpu::sample(minor, "A30", near));
            let mut running: BTreeMap<u64, (Request, CpuSet)> = BTreeMap::new();
            for (id, (request, ending)) in (0..).zip(turns) {
                match allocator.offer(&request, &AvailableGpus { whole: gpus.iter().collect(), sliced: Vec::new() }) {
                    Ok(grant) => {
                        running.insert(id, (request, grant.own_cpus.clone()));
                        allocator.hold(JobId(id), grant);
                    }
                    // A job that waits on an idle node would wait for ever.
                    Err(_) => prop_assert!(!running.is_empty() || allocator.permanent_shortage(&request).is_some()),
                }
                let for_mps = |request: &Request| request.gpu_memory_on(&gpus[0]).map_or(0, |_| Bytes::mib(10).0);
                prop_assert!(running.values().map(|(request, _)| request.memory_bytes.0 + for_mps(request)).sum::<u64>() <= Bytes::mib(100).0);
                for gpu in &gpus {
                    let on_it = running.iter().filter(|(id, _)| allocator.grants[&JobId(**id)].gpus.contains(gpu));
                    let promised = on_it.map(|(_, (request, _))| request.gpu_memory_on(gpu).map_or(gpu.usable_memory_bytes.0, |bytes| bytes.0 + SHARE_OVERHEAD.0));
                    prop_assert!(promised.sum::<u64>() <= gpu.usable_memory_bytes.0);
                }
                let mut seen = allocator.shared_cpus();
                for (request, own) in running.values() {
                    prop_assert!(!own.overlaps(&seen));
                    seen.add(own);
                    let usable = if own.is_empty() { allocator.shared_cpus() } else { own.clone() };
                    prop_assert!(usable.count() >= request.cpu.share().unwrap().cpus_needed());
                }
                allocator.release(JobId(ending));
                running.remove(&ending);
            }
        }
    }
}
