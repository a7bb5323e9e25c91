//! Jobs whose id and resources a controller has chosen.

use std::collections::BTreeMap;

use super::Registry;
use crate::assignment::{AssignedGpus, Assignment, Fraction, GpuAssignment};
use crate::journal::StateEntry;
use crate::quota::SubmissionSize;
use crate::{Error, Result};
use jobfence_runtime::launch::Account;
use jobfence_runtime::supervisor::{Admitted, Handling};
use jobfence_types::{
    Bytes, CpuRequest, GpuRequest, GpuShare, JobId, Report, Request, ShareSize, Spec, Uid, config,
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
            handling: job.handling,
            hook_plugins: job.hook_plugins,
            ..Admitted::new(spec, job.account, job.kill_wait)
        };
        self.add_assigned(id, &admitted, request, controller_state)
    }

    pub fn assign_gpus(
        &mut self,
        job: GpuAssignment,
        controller_state: impl FnOnce(JobId) -> Vec<StateEntry>,
    ) -> Result<JobId> {
        self.measure_host_memory()?;
        let (uuids, size, spots) = match job.gpus {
            AssignedGpus::Whole(uuids) => (uuids, None, Vec::new()),
            AssignedGpus::Share(uuid, mib) => {
                (vec![uuid], Some(ShareSize::Memory { bytes: Bytes::mib(mib) }), Vec::new())
            }
            AssignedGpus::Slices(spots) => (Vec::new(), None, spots),
        };
        let mut gpu_share = self.gpus.assigned_share(
            &self.host.offer.gpus,
            &uuids,
            size.map(|size| (size, 100)),
        )?;
        let no_mps = job.mps_directory.is_none();
        gpu_share.iter_mut().filter(|_| no_mps).for_each(|share| share.mps_memory_bytes = Bytes(0));
        let spec = Spec {
            name: Some(job.name),
            comment: Some(job.comment),
            // Its own cgroup for programs stays empty.
            mem: Some(Bytes::mib(1)),
            requeue: Some(false),
            no_mps,
            ..Spec::default()
        };
        let count = u32::try_from(uuids.len() + spots.len()).unwrap_or(u32::MAX);
        let request = Request {
            cpu: CpuRequest::Any,
            gpus: Some(GpuRequest { count, model: None, profile: None }),
            gpu_share,
            assigned: true,
            assigned_gpus: uuids,
            assigned_slices: spots,
            borrows_cgroups: true,
            ..self.host.offer.resolve(&Spec { no_mps: false, ..spec.clone() })?
        };
        let account = Account::vouched(Uid::ROOT, 0, job.owner, "/".into(), "/bin/sh".into());
        let admitted = Admitted {
            handling: Handling { may_idle: true, shares_cpus: true, ..Handling::default() },
            mps_directory: job.mps_directory,
            ..Admitted::new(spec, account, self.config.jobs.kill_wait)
        };
        let id = self.journal.next_id()?;
        self.add_assigned(id, &admitted, request, &controller_state(id)).map(|()| id)
    }

    fn add_assigned(
        &mut self,
        id: JobId,
        admitted: &Admitted,
        request: Request,
        controller_state: &[StateEntry],
    ) -> Result<()> {
        let earlier = self.journal.report(id)?.filter(|earlier| earlier.requested.assigned);
        let report = Report {
            attempt: earlier.map_or(1, |earlier| earlier.attempt.saturating_add(1)),
            output: None,
            error: None,
            ..admitted.first_report(id, request, None)?
        };
        let events =
            self.journal.insert(std::slice::from_ref(&report), admitted, None, controller_state)?;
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
        let share =
            share.map(|it| (ShareSize::Fraction { parts: it.parts, of: it.of }, it.thread_percent));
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
