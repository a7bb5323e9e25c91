//! Scans and picks GPUs for a command that runs without a daemon, and so without the allocator or a queue.

use std::time::Instant;

use super::available_gpus::{AvailableGpus, Pick, Sliced};
use super::inventory::Inventory;
use super::placement::choose_gpus;
use jobfence_gpu::{Card, Helper};
use jobfence_runtime::fence::Site;
use jobfence_types::{CpuSet, Request, SHARE_OVERHEAD, config};

impl Inventory {
    pub fn scan_once(config: &config::Gpu, site: &Site) -> std::io::Result<Self> {
        let mut inventory = Self::default();
        let scan = Helper::block_on(
            Helper::new(config.clone(), None).scan(site.gpu_limit_probe(), Vec::new()),
        )?;
        inventory.update(scan, Instant::now());
        Ok(inventory)
    }

    /// A share gets the first card with enough free memory. Other requests get idle slices or idle cards.
    pub fn pick_unqueued(&self, request: &Request, cpus: &CpuSet) -> Option<Pick> {
        let Some(wanted) = &request.gpus else { return Some(Pick::default()) };
        let cards: Vec<&Card> = self
            .all()
            .into_iter()
            .map(|known| &known.card)
            .filter(|card| card.unusable_reason().is_none())
            .collect();
        let sliced = cards.iter().filter_map(|card| {
            let idle = card
                .mig
                .as_ref()?
                .instances
                .iter()
                .filter(|instance| instance.in_use.obstacle().is_none());
            Some(Sliced {
                gpu: &card.gpu,
                idle: idle.filter_map(|instance| instance.slice.as_ref()).collect(),
                room: None,
            })
        });
        if let Some(pick) =
            (AvailableGpus { whole: Vec::new(), sliced: sliced.collect() }).pick_slices(request)
        {
            return Some(pick);
        }
        let fitting = || cards.iter().filter(|card| card.mig.is_none() && request.fits(&card.gpu));
        let shared = fitting().find(|card| {
            let taken = if card.obstacle().is_some() { card.in_use.memory.0 } else { 0 };
            request.gpu_memory_on(&card.gpu).is_some_and(|share| {
                taken + share.0 + SHARE_OVERHEAD.0 <= card.gpu.usable_memory_bytes.0
            })
        });
        let idle: Vec<_> =
            fitting().filter(|card| card.obstacle().is_none()).map(|card| &card.gpu).collect();
        let gpus = shared
            .map(|card| vec![card.gpu.clone()])
            .or_else(|| choose_gpus(&idle, wanted.count, cpus, 0))?;
        Some(Pick { gpus, ..Pick::default() })
    }
}
