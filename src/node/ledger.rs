//! Who holds which cores and how much memory. Nothing here is handed out twice.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::placement::{choose_gpus, place_near};
use crate::fence::Core;
use crate::job::{Bytes, CpuRequest, CpuSet, CpuShare, Gpu, GpuShare, JobId, Request};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    memory: Bytes,
    /// Empty for a job with a share.
    pub own_cpus: CpuSet,
    /// A share is a ceiling and not a reservation, so shares are not added up. But this many
    /// CPUs stay shared while the job runs.
    shared_cpus_needed: u32,
    #[serde(default)]
    pub gpus: Vec<Gpu>,
    /// With this, the job has only a share of its one GPU.
    gpu_memory: Option<Bytes>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Shortage {
    #[error("{asked} of memory, with {free} free")]
    Memory { asked: Bytes, free: Bytes },
    #[error("{asked} CPU{}, with {free} free", if *asked == 1 { "" } else { "s" })]
    Cpus { asked: u32, free: u32 },
    #[error("{asked} GPU{}, with {free} free", if *asked == 1 { "" } else { "s" })]
    Gpus { asked: u32, free: usize },
    #[error("a GPU with room for a share of {0}")]
    GpuShare(GpuShare),
    #[error("CPUs {0}, which are taken")]
    Named(CpuSet),
    #[error("cores that jobs with a CPU share are using")]
    Shared,
}

pub struct Ledger {
    cores: Vec<Core>,
    memory: Bytes,
    grants: BTreeMap<JobId, Grant>,
}

impl Ledger {
    pub fn new(cores: Vec<Core>, memory: Bytes) -> Self {
        Self { cores, memory, grants: BTreeMap::new() }
    }

    pub fn free_memory(&self) -> Bytes {
        Bytes(self.memory.0.saturating_sub(self.grants.values().map(|grant| grant.memory.0).sum()))
    }

    fn free_cores(&self) -> Vec<&Core> {
        let taken: CpuSet = self.grants.values().flat_map(|grant| grant.own_cpus.iter()).collect();
        self.cores.iter().filter(|core| !core.cpus.overlaps(&taken)).collect()
    }

    /// The CPUs that no job holds for itself, on which shares run.
    pub fn shared_cpus(&self) -> CpuSet {
        self.free_cores().iter().flat_map(|core| core.cpus.iter()).collect()
    }

    /// The jobs on a GPU, each with its memory if it has only a share.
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

    fn offer_gpus(
        &self,
        request: &Request,
        gpus: &[Gpu],
        free_cpus: &CpuSet,
    ) -> Result<Vec<Gpu>, Shortage> {
        let Some(wanted) = &request.gpus else { return Ok(Vec::new()) };
        let fitting = gpus.iter().filter(|gpu| request.fits(gpu));
        if let Some(share) = request.gpu_share.filter(|share| !share.alone) {
            let room_after = |gpu: &Gpu| {
                let taken: Option<u64> =
                    self.holders(gpu).map(|(_, memory)| memory.map(|bytes| bytes.0)).sum();
                gpu.usable_memory_bytes.0.checked_sub(taken? + share.on(gpu)?.0)
            };
            // Cards that are shared already come first, the fullest of them, so that others stay whole.
            let best = fitting
                .filter_map(|gpu| {
                    Some(((self.holders(gpu).next().is_none(), room_after(gpu)?), gpu))
                })
                .min_by_key(|(rank, _)| *rank);
            return best.map(|(_, gpu)| vec![gpu.clone()]).ok_or(Shortage::GpuShare(share));
        }
        let free: Vec<&Gpu> = fitting.filter(|gpu| self.holders(gpu).next().is_none()).collect();
        let cpus = request.cpu.share().map_or(0, CpuShare::cpus_needed);
        choose_gpus(&free, wanted.count, free_cpus, cpus)
            .ok_or(Shortage::Gpus { asked: wanted.count, free: free.len() })
    }

    /// What the request would get now, given the GPUs in service. Nothing is held until `hold`.
    pub fn offer(&self, request: &Request, gpus: &[Gpu]) -> Result<Grant, Shortage> {
        let (asked, free) = (request.memory_bytes, self.free_memory());
        if asked > free {
            return Err(Shortage::Memory { asked, free });
        }
        let (cores, shared) = (self.free_cores(), self.shared_cpus());
        let gpus = self.offer_gpus(request, gpus, &shared)?;
        let too_few = |asked| Shortage::Cpus { asked, free: shared.count() };
        let (own_cpus, shared_cpus_needed) = match &request.cpu {
            CpuRequest::Cores { count } => {
                (place_near(&cores, *count, &gpus).ok_or(too_few(*count))?, 0)
            }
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
            own_cpus,
            shared_cpus_needed,
            gpu_memory: gpus.first().and_then(|gpu| request.gpu_memory_on(gpu)),
            gpus,
        })
    }

    /// What the request would lack even on an idle node. GPUs may come back, so they are left out.
    pub fn lasting_shortage(&self, request: &Request) -> Option<Shortage> {
        Self::new(self.cores.clone(), self.memory)
            .offer(&Request { gpus: None, ..request.clone() }, &[])
            .err()
    }

    pub fn hold(&mut self, id: JobId, grant: Grant) {
        self.grants.insert(id, grant);
    }

    pub fn release(&mut self, id: JobId) {
        self.grants.remove(&id);
    }

    pub fn sharers(&self) -> impl Iterator<Item = JobId> + '_ {
        self.grants.iter().filter(|(_, grant)| grant.own_cpus.is_empty()).map(|(id, _)| *id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::{GpuRequest, Report, ShareSize};
    use crate::node::placement::tests::machines;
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
        let share = (1u32..100, prop::bool::weighted(0.1)).prop_map(|(parts, alone)| {
            (1, Some(GpuShare { size: ShareSize::Fraction { parts, of: 100 }, alone }))
        });
        (cpu, 1u64..50, prop::option::of(prop_oneof![whole, share])).prop_map(
            move |(cpu, mib, gpus)| Request {
                cpu,
                gpus: gpus.map(|(count, _)| GpuRequest { count, model: None }),
                gpu_share: gpus.and_then(|(_, share)| share),
                memory_bytes: Bytes::mib(mib),
                ..sample.clone()
            },
        )
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn nothing_is_handed_out_twice(cores in machines(), turns in prop::collection::vec((requests(), 0u64..30), 30)) {
            let mut ledger = Ledger::new(cores, Bytes::mib(100));
            let gpus = [(0, "0-1"), (1, "0-1"), (2, "2-3")].map(|(minor, near)| Gpu::sample(minor, "A30", near));
            let mut running: BTreeMap<u64, (Request, CpuSet)> = BTreeMap::new();
            for (id, (request, ending)) in (0..).zip(turns) {
                match ledger.offer(&request, &gpus) {
                    Ok(grant) => {
                        running.insert(id, (request, grant.own_cpus.clone()));
                        ledger.hold(JobId(id), grant);
                    }
                    // A job that waits on an idle node would wait for ever.
                    Err(_) => prop_assert!(!running.is_empty() || ledger.lasting_shortage(&request).is_some()),
                }
                prop_assert!(running.values().map(|(request, _)| request.memory_bytes.0).sum::<u64>() <= Bytes::mib(100).0);
                for gpu in &gpus {
                    let on_it = running.iter().filter(|(id, _)| ledger.grants[&JobId(**id)].gpus.contains(gpu));
                    let promised = on_it.map(|(_, (request, _))| request.gpu_memory_on(gpu).unwrap_or(gpu.usable_memory_bytes).0);
                    prop_assert!(promised.sum::<u64>() <= gpu.usable_memory_bytes.0);
                }
                let mut seen = ledger.shared_cpus();
                for (request, own) in running.values() {
                    prop_assert!(!own.overlaps(&seen));
                    seen.add(own);
                    let usable = if own.is_empty() { ledger.shared_cpus() } else { own.clone() };
                    prop_assert!(usable.count() >= request.cpu.share().unwrap().cpus_needed());
                }
                ledger.release(JobId(ending));
                running.remove(&ending);
            }
        }
    }
}
