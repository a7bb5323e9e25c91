//! Starts a job's supervisor, records its reports, and starts a cleanup if it dies.

use std::os::fd::{AsFd, BorrowedFd};

use super::Registry;
use crate::allocator::Grant;
use crate::jobs::Phase;
use crate::journal::Placement;
use crate::ports::choose_ports;
use crate::started::{Origin, Started};
use crate::state_dir::Attempt;
use crate::wait::Wait;
use crate::{Error, Result};
use jobfence_runtime::fence::{FencePlan, Imex};
use jobfence_runtime::supervisor::{Plan, Rules, SupervisorRequest};
use jobfence_types::{Bytes, Cause, CpuSet, JobId, Report, StepId, Verdict};

impl Registry {
    /// Starts a waiting job. Returns `None` if the job is no longer waiting, or ended without a supervisor.
    pub fn start(&mut self, id: JobId) -> std::result::Result<Option<Started>, Wait> {
        if !self.jobs.waiting().contains(&id) {
            return Ok(None);
        }
        if self.closed {
            return Err(Error::Unavailable("the daemon is stopping".to_owned()).into());
        }
        // Drains do not block an assigned job: its controller has already taken them into account.
        let is_assigned = self.live(id)?.report.requested.assigned;
        self.start_blocker().filter(|_| !is_assigned).map_or(Ok(()), Err)?;
        self.check_state_disk()?;
        let request = &self.fit_to_memory(id)?;
        self.check_scratch(request.tmp_bytes)?;
        if let Some(shortage) = self.allocator.permanent_shortage(request) {
            // The node has shrunk since the submission. Left waiting, the job would block the queue for ever.
            self.end_unstarted(
                id,
                Cause::NodeFault,
                &format!("the node has shrunk, and the job needs {shortage}"),
            )?;
            return Ok(None);
        }
        let ports = self.free_ports(id, request.ports)?;
        let grant = self.grant(id, request)?;
        self.settle_memory(id, request.memory_bytes);
        let started = self.launch(id, grant, ports);
        if request.gpus.is_some() {
            self.reconcile_slices();
        }
        Ok(started?)
    }

    /// Why the node starts no jobs: a drain, or a pending first health check.
    pub fn start_blocker(&self) -> Option<Wait> {
        let drained = self.drains.first().map(|drain| Wait::Drained(drain.reason.clone()));
        drained.or(self.awaits_health.then_some(Wait::Health))
    }

    fn free_ports(&mut self, id: JobId, count: u32) -> std::result::Result<Vec<u16>, Wait> {
        if count == 0 {
            return Ok(Vec::new());
        }
        let held = self.jobs.values().flat_map(|job| job.report.ports.iter().copied()).collect();
        let ports = choose_ports(&self.config.jobs.ports, count, id, &held);
        self.upkeep.lacks_ports |= ports.is_none();
        ports.ok_or(Wait::Ports(count))
    }

    fn launch(&mut self, id: JobId, grant: Grant, ports: Vec<u16>) -> Result<Option<Started>> {
        // Calls that can fail transiently come before the journal write, so that a failure leaves the job waiting.
        self.restore_tree()?;
        let shared = self.allocator.shared_cpus().without(&grant.own_cpus);
        let job = self.live(id)?;
        let (attempt, report) = (Attempt::of(&job.report), Report { ports, ..job.report.clone() });
        let terminal = match &job.phase {
            Phase::Waiting(Some(client)) => client.terminal,
            _ => None,
        };
        let exclusive = !grant.own_cpus.is_empty();
        let cpus = if exclusive { grant.own_cpus.clone() } else { shared.clone() };
        let mut fence = FencePlan::new(
            &self.tree.site,
            &self.config.isolation,
            self.tree.job_cgroup(id, exclusive),
            report.requested.clone(),
            Some(cpus),
        );
        fence.gpus.clone_from(&grant.gpus);
        fence.slices.clone_from(&grant.slices);
        fence.plan_mps(self.gpus.inventory.mps_control.clone());
        fence.allowed_devices.clone_from(&self.config.gpu.allowed_devices);
        fence
            .plan_memory_nodes(&self.gpus.inventory.cards())
            .map_err(Error::unavailable("read the NUMA nodes"))?;
        let rules = self.rules(&report);
        let admitted = self.journal.submission(id)?;
        if crate::journal::is_stand_in(&admitted, &report) {
            let reason = crate::journal_recovery::SPEC_IS_LOST;
            return self.end_unstarted(id, Cause::NodeFault, reason).map(|()| None);
        }
        if admitted.has_own_imex_channel {
            fence.imex = Imex::assigned().map_err(Error::unavailable("look for IMEX channels"))?;
        }
        let plan = admitted
            .into_plan(report, fence, terminal, true, rules)
            .map_err(Error::unavailable("plan the job"))?;
        let (listener, outcome) = self
            .state_dir
            .prepare(attempt)
            .map_err(Error::unavailable("write to the state directory"))?;
        // This waits in the listener's backlog, so that it is the first request that the supervisor gets.
        let link = self
            .state_dir
            .tell(
                attempt,
                &SupervisorRequest::Watch { readings: true, is_current: true, polls: true },
            )
            .map_err(Error::unavailable("connect to the supervisor"))?;
        if exclusive {
            self.move_sharers(shared)?
        } else {
            self.set_shared_cpus(shared)?
        }

        // Journal the start before anything runs, so that no attempt starts twice.
        let placement =
            Placement { boot_id: self.boot_id.clone(), grant, fence: plan.fence.clone() };
        self.record(plan.report.clone(), Some(&placement))?;
        let client = match self.set_phase(id, Phase::Started(Box::new(placement))) {
            Some(Phase::Waiting(client)) => client,
            _ => None,
        };
        let mut descriptors = vec![listener.as_fd(), outcome.as_fd()];
        descriptors.extend(client.as_ref().map(|client| client.channel.as_fd()));
        match self.spawn(&plan, &descriptors) {
            Ok(()) => {
                tracing::info!(job = %id, user = plan.report.user, "started");
                Ok(Some(Started { attempt, origin: Origin::Spawned(Some(link)) }))
            }
            Err(error) => {
                // Back to waiting, since `end_unstarted` skips started jobs.
                self.set_phase(id, Phase::Waiting(client));
                self.end_unstarted(id, Cause::NodeFault, &error.to_string()).map(|()| None)
            }
        }
    }

    /// Fails a job whose supervisor never started. Nothing was set up for the job, so no cleanup is needed.
    pub fn give_up_start(&mut self, id: JobId) -> Result<()> {
        let cause = self.fork_server.recent_failure().map(|failure| format!(": {failure}"));
        let reason = format!("the job's supervisor could not start{}", cause.unwrap_or_default());
        let verdict = Verdict::ended(Cause::NodeFault, reason);
        self.finish(Report { verdict, ..self.live(id)?.report.clone() })
    }

    fn spawn(&mut self, plan: &Plan, descriptors: &[BorrowedFd]) -> Result<()> {
        let cgroup = self
            .tree
            .open_supervisors()
            .map_err(Error::unavailable("start the job's supervisor"))?;
        self.fork_server
            .spawn(plan, cgroup.as_ref().map(AsFd::as_fd), descriptors)
            .map_err(Error::unavailable("start the job's supervisor"))
    }

    fn rules(&self, job: &Report) -> Rules {
        Rules::new(&self.config, self.gpus.inventory.with_nvml_path(&self.config.gpu), job)
    }

    /// Confines the jobs with a CPU share, if there are any, to these CPUs.
    pub(super) fn move_sharers(&mut self, cpus: CpuSet) -> Result<()> {
        if self.allocator.sharers().next().is_none() { Ok(()) } else { self.set_shared_cpus(cpus) }
    }

    fn set_shared_cpus(&mut self, cpus: CpuSet) -> Result<()> {
        // An empty cpuset would mean every CPU.
        if cpus == self.upkeep.shared_cpus || cpus.is_empty() {
            return Ok(());
        }
        self.tree
            .set_shared_cpus(&cpus)
            .map_err(Error::unavailable("move the jobs with a CPU share"))?;
        let request = SupervisorRequest::SetCpus { cpus: cpus.clone() };
        for job in self.allocator.sharers().filter_map(|id| self.jobs.get(&id)) {
            // A supervisor that cannot be reached has ended, or is about to be replaced.
            if let Err(error) = self.state_dir.tell(Attempt::of(&job.report), &request) {
                tracing::debug!(job = %job.report.id, "cannot pass on the shared cores: {error}");
            }
        }
        self.upkeep.shared_cpus = cpus;
        Ok(())
    }

    pub(super) fn placement(&self, id: JobId) -> Result<Placement> {
        match &self.live(id)?.phase {
            Phase::Started(placement) => Ok((**placement).clone()),
            _ => Err(Error::Conflict(format!("job {id} has not started"))),
        }
    }

    /// Handles a report from a supervisor. Journals it only if a significant field, such as state or limits, changed.
    pub fn observe(&mut self, report: Report) -> Result<()> {
        self.act_on_new_faults(&report)?;
        let gist = |job: &Report| {
            // An assigned job continues after its main step, so the end of that step is journalled too.
            let main = job
                .step(StepId::MAIN)
                .map(|step| step.tasks.is_some() && step.verdict.state.has_ended());
            (
                job.verdict.clone(),
                job.requested.clone(),
                (job.requeue, job.requeue_mode, job.name.clone(), job.queue.comment.clone()),
                (job.hook_failures.len(), job.gpu_faults.len()),
                main == Some(true),
                // A cleanup must find them.
                job.borrowed_cgroups.clone(),
            )
        };
        if gist(&self.live(report.id)?.report) == gist(&report) {
            self.remember(report);
            return Ok(());
        }
        tracing::info!(job = %report.id, user = report.user, state = %report.verdict.state, reason = report.verdict.reason, "changed");
        let mut placement = self.placement(report.id)?;
        let freed =
            placement.fence.request.memory_bytes.0.saturating_sub(report.requested.memory_bytes.0);
        if freed > 0 {
            placement.fence.request.memory_bytes = report.requested.memory_bytes;
            placement.grant.give_back(Bytes(freed));
            self.allocator.hold(report.id, placement.grant.clone());
            self.jobs.set_phase(report.id, Phase::Started(Box::new(placement.clone())));
        }
        self.record(report, Some(&placement))
    }

    /// Starts a supervisor that kills and removes what a dead supervisor left behind, and runs the Epilog.
    pub fn cleanup(&mut self, id: JobId, reason: &str, judged: Option<Report>) -> Result<()> {
        tracing::warn!(job = %id, user = self.owner_name(id), reason, "cleaning up");
        self.restore_tree()?;
        let known = &self.report_with_corrected_start(id)?;
        let (requeue, requeue_mode) = (known.requeue, known.requeue_mode);
        let report = Report { requeue, requeue_mode, ..judged.unwrap_or_else(|| known.clone()) };
        let (listener, outcome) = self
            .state_dir
            .prepare(Attempt::of(&report))
            .map_err(Error::unavailable("write to the state directory"))?;
        let rules = self.rules(&report);
        let plan = self.journal.submission(id)?.into_cleanup(
            report,
            self.placement(id)?.fence,
            rules,
            reason,
        );
        self.spawn(&plan, &[listener.as_fd(), outcome.as_fd()])
    }
}
