//! The GPUs and slices that a controller may assign by itself.

use super::Gpus;
use crate::Result;
use crate::assignment::{Device, Fraction};
use crate::wait::Wait;
use jobfence_gpu::Fabric;
use jobfence_types::{Gpu, GpuOffer, GpuShare, Invalid, Level, Request, SHARE_OVERHEAD, ShareSize};

impl Gpus {
    /// Whole GPUs and persistent MIG slices, in an order that is stable across restarts.
    pub fn devices(&self) -> Vec<Device> {
        self.inventory
            .devices(|known, slice| self.is_lasting(self.fit(known).as_ref(), &slice.spot))
    }

    /// Whether the device list is stable: a scan has completed, and no other is due.
    pub fn has_settled_devices(&self) -> bool {
        self.inventory.has_been_scanned() && self.scan_due.borrow().is_none()
    }

    pub fn assigned_share(
        &self,
        offer: &GpuOffer,
        gpus: &[String],
        share: Option<Fraction>,
    ) -> Result<Option<GpuShare>> {
        let devices = self.devices();
        let own: Vec<&Device> =
            devices.iter().filter(|device| gpus.iter().any(|uuid| uuid == device.uuid())).collect();
        let slices = own.iter().filter(|device| device.slice.is_some()).count();
        let refuse = |problem: String| Err(Invalid::new("gres", problem).into());
        let Some(fraction) = share else {
            let is_mixed = slices > 0 && slices < own.len();
            return if is_mixed {
                refuse("a job cannot have both whole GPUs and MIG slices; name a type".to_owned())
            } else {
                Ok(None)
            };
        };
        let share = GpuShare {
            size: ShareSize::Fraction { parts: fraction.parts, of: fraction.of },
            least_level: offer.minimum_level.max(Level::Watched),
            thread_percent: fraction.thread_percent,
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
