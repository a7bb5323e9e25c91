//! The GPUs and slices that a controller may assign by itself.

use super::Gpus;
use crate::Result;
use crate::assignment::{AssignableCard, Device, PossibleSlice};
use crate::inventory::Known;
use crate::wait::Wait;
use jobfence_gpu::Fabric;
use jobfence_gpu::mig::{Mig, Room};
use jobfence_types::{
    Gpu, GpuOffer, GpuShare, Invalid, Level, Request, SHARE_OVERHEAD, ShareSize, Spot,
};

impl Gpus {
    /// Whole GPUs and persistent MIG slices, in an order that is stable across restarts.
    pub fn devices(&self) -> Vec<Device> {
        self.inventory
            .devices(|known, slice| self.is_lasting(self.fit(known).as_ref(), &slice.spot))
    }

    pub fn assignable_cards(&self) -> Vec<AssignableCard> {
        let describe = |known: &Known| AssignableCard {
            gpu: known.card.gpu.clone(),
            obstacle: self.inventory.obstacle(known),
            withdrawn: self.inventory.withdrawn.get(&known.card.gpu.uuid).cloned(),
            can_be_shared: known.card.gpu.share_level
                >= self.config.minimum_level.max(Level::Watched),
            slices: known.card.mig.as_ref().map(|mig| self.possible_slices(known, mig)),
        };
        self.inventory.all().into_iter().map(describe).collect()
    }

    /// The lasting slices and, unless the card has a layout, each that fits beside those.
    fn possible_slices(&self, known: &Known, mig: &Mig) -> Vec<PossibleSlice> {
        let fit = self.fit(known);
        let lasting = || mig.instances.iter().filter(|it| self.is_lasting(fit.as_ref(), &it.spot));
        let room = Room::new(mig, lasting().map(|it| &it.spot));
        let mut spots =
            Vec::from_iter(lasting().filter(|it| it.slice.is_some()).map(|it| it.spot.clone()));
        for profile in mig.profiles.iter().filter(|profile| fit.is_none() && profile.is_plain()) {
            let spot =
                |start| Spot { gpu: known.card.gpu.uuid.clone(), profile_id: profile.id, start };
            spots.extend(room.starts_by_cost(profile).into_iter().map(|(_, start)| spot(start)));
        }
        let describe = |spot: Spot| {
            let profile = mig.profile(spot.profile_id)?;
            let (memory, size, compute_slices) =
                (profile.memory, profile.size, profile.compute_slices);
            Some(PossibleSlice {
                spot,
                profile: profile.name.clone(),
                memory,
                size,
                compute_slices,
            })
        };
        let mut slices = Vec::from_iter(spots.into_iter().filter_map(describe));
        slices.sort_by_key(|slice| (slice.memory, slice.compute_slices));
        slices
    }

    /// Whether the device list is stable: a scan has completed, and no other is due.
    pub fn has_settled_devices(&self) -> bool {
        self.inventory.has_been_scanned() && self.scan_due.borrow().is_none()
    }

    /// `share` has its size, and its percentage of the threads.
    pub fn assigned_share(
        &self,
        offer: &GpuOffer,
        gpus: &[String],
        share: Option<(ShareSize, u32)>,
    ) -> Result<Option<GpuShare>> {
        let devices = self.devices();
        let own: Vec<&Device> =
            devices.iter().filter(|device| gpus.iter().any(|uuid| uuid == device.uuid())).collect();
        let slices = own.iter().filter(|device| device.slice.is_some()).count();
        let refuse = |problem: String| Err(Invalid::new("gres", problem).into());
        let Some((size, thread_percent)) = share else {
            let is_mixed = slices > 0 && slices < own.len();
            return if is_mixed {
                refuse("a job cannot have both whole GPUs and MIG slices; name a type".to_owned())
            } else {
                Ok(None)
            };
        };
        let share = GpuShare {
            size,
            least_level: offer.minimum_level.max(Level::Watched),
            thread_percent,
            mps_memory_bytes: offer.mps_memory,
        };
        match &own[..] {
            _ if gpus.len() > 1 || slices > 0 => {
                refuse("a share must be of one whole GPU".to_owned())
            }
            [device] if share.on(&device.gpu).is_none() => refuse(format!(
                "{share} of this GPU is too little to hold a CUDA context beside {SHARE_OVERHEAD} for MPS; ask for more"
            )),
            [device] if device.gpu.share_level < share.least_level => refuse(format!(
                "this GPU's shares are held at level {}, and the node demands {}; ask for the whole GPU",
                device.gpu.share_level, share.least_level
            )),
            _ => Ok(Some(share)),
        }
    }

    /// Why one of a job's assigned devices is out of service.
    pub fn assigned_obstacle(&self, request: &Request) -> Option<Wait> {
        let devices = self.devices();
        let obstacle = |uuid: &String| {
            let Some(Device { gpu: Gpu { minor, uuid: card, .. }, .. }) =
                devices.iter().find(|device| device.uuid() == uuid)
            else {
                return Some(Wait::Withheld(format!("{uuid} is no longer there")));
            };
            let known = self.inventory.find(card)?;
            if known.card.fabric == Fabric::Awaited {
                return Some(Wait::Fabric(*minor));
            }
            let instances = known.card.mig.iter().flat_map(|mig| &mig.instances);
            let mut own = instances.filter(|instance| {
                instance.slice.as_ref().is_some_and(|slice| slice.uuid == *uuid)
            });
            let why = self
                .inventory
                .obstacle(known)
                .or_else(|| self.inventory.slice_obstacle(known, own.next()?))?;
            Some(Wait::Withheld(format!("GPU {minor} is withheld: {why}")))
        };
        let mut named = request.assigned_gpus.iter().filter(|_| request.names_devices());
        named.find_map(obstacle)
    }
}
