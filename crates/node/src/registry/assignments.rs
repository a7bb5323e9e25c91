//! Jobs whose id and resources a controller has chosen.

use std::collections::BTreeMap;

use super::Registry;
use crate::assignment::{Assignment, Fraction};
use crate::journal::StateEntry;
use crate::quota::SubmissionSize;
use crate::{Error, Result};
use jobfence_runtime::supervisor::Admitted;
use jobfence_types::{Bytes, GpuRequest, GpuShare, JobId, Report, Request, Spec, config};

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
            handling: job.handling,
            hook_plugins: job.hook_plugins,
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
        self.gpus.assigned_share(&self.host.offer.gpus, gpus, share)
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
