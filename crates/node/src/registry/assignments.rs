//! Jobs whose id and resources a controller has chosen.

use std::collections::BTreeMap;

use super::{Registry, Wait};
use crate::assigned::{Assignment, Device, Fraction};
use crate::journal::StateEntry;
use crate::quota::SubmissionSize;
use crate::{Error, Result};
use jobfence_gpu::Fabric;
use jobfence_runtime::supervisor::Admitted;
use jobfence_types::{
    Bytes, Gpu, GpuRequest, GpuShare, Invalid, JobId, Level, Report, Request, SHARE_OVERHEAD,
    ShareSize, Slice, Spec, config,
};

impl Registry {
    pub fn assign(&mut self, job: Assignment, controller_state: &[StateEntry]) -> Result<()> {
        let id = job.id;
        if self.jobs.contains_key(&id) {
            return Err(Error::Conflict(format!("job {id} has not ended on this node")));
        }
        self.measure_host_memory()?;
        let (offer, gpu_share) = (&self.host.offer, self.assigned_share(&job.gpus, job.share)?);
        let most =
            offer.most_memory(gpu_share.map(|share| share.mps_memory_bytes).unwrap_or_default());
        let spec = Spec {
            name: Some(job.name),
            chdir: Some(job.chdir),
            cpu_list: Some(job.cpus),
            mem: Some(job.memory.map_or(most, |memory| memory.min(most))),
            swap: Some(Bytes::mib(job.swap.min(offer.swap).0 >> 20)),
            requeue: Some(false),
            ..Spec::default()
        };
        let count = u32::try_from(job.gpus.len()).unwrap_or(u32::MAX);
        let request = Request {
            gpus: (count > 0).then_some(GpuRequest { count, model: None, profile: None }),
            gpu_share,
            assigned: true,
            assigned_gpus: job.gpus,
            ..offer.resolve(&spec)?
        };
        let admitted = Admitted {
            hook_variables: job.hook_variables,
            has_own_imex_channel: job.has_own_imex_channel,
            ..Admitted::new(spec, job.account, job.kill_wait)
        };
        let earlier = self.journal.report(id)?.filter(|earlier| earlier.requested.assigned);
        let report = Report {
            attempt: earlier.map_or(1, |earlier| earlier.attempt.saturating_add(1)),
            output: None,
            error: None,
            ..admitted.first_report(id, request, None)?
        };
        let events = self.journal.insert(
            std::slice::from_ref(&report),
            &admitted,
            None,
            controller_state,
        )?;
        tracing::info!(job = %id, user = report.user, name = report.name, "assigned");
        events.into_iter().for_each(|event| self.announce(event));
        self.add(report, false, SubmissionSize::default());
        Ok(())
    }

    pub fn assigned_share(
        &self,
        gpus: &[String],
        share: Option<Fraction>,
    ) -> Result<Option<GpuShare>> {
        let (devices, offer) = (self.devices(), &self.host.offer.gpus);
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

    /// Whole GPUs and persistent MIG slices, in an order that is stable across restarts.
    pub fn devices(&self) -> Vec<Device> {
        let mut devices = Vec::new();
        for known in self.inventory.all() {
            let withdrawn = self.inventory.withdrawn.get(&known.card.gpu.uuid).cloned();
            let device = |slice| Device {
                gpu: known.card.gpu.clone(),
                slice,
                withdrawn: withdrawn.clone(),
                fabric_obstacle: known.card.fabric.obstacle(),
            };
            let Some(mig) = &known.card.mig else {
                devices.push(device(None));
                continue;
            };
            let fit = self.fit(known);
            let mut slices: Vec<Slice> =
                mig.instances.iter().filter_map(|instance| instance.slice.clone()).collect();
            slices.retain(|slice| self.is_lasting(fit.as_ref(), &slice.spot));
            slices.sort_by_key(|slice| slice.spot.start);
            devices.extend(slices.into_iter().map(Some).map(device));
        }
        devices
    }

    /// Whether the device list is stable: a scan has completed, and no other is due.
    pub fn has_settled_devices(&self) -> bool {
        self.inventory.has_been_scanned() && self.scan_due.borrow().is_none()
    }

    /// Why one of a job's assigned devices is out of service.
    pub(super) fn assigned_obstacle(&self, request: &Request) -> Option<Wait> {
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

    pub fn unassigned_job(&self) -> Option<JobId> {
        self.jobs.values().find(|job| !job.report.requested.assigned).map(|job| job.report.id)
    }

    pub fn has_cgroups(&self) -> bool {
        self.tree.site.path().is_some()
    }

    pub fn set_controller_state(&mut self, controller_state: &[StateEntry]) -> Result<()> {
        Ok(self.journal.set_controller_state(controller_state)?)
    }

    pub fn controller_state(&self) -> Result<BTreeMap<String, String>> {
        Ok(self.journal.controller_state()?)
    }

    pub fn set_hooks(&mut self, hooks: config::Hooks) {
        self.config.hooks = hooks;
    }

    pub fn config(&self) -> config::Config {
        self.config.clone()
    }
}
