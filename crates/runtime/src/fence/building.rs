//! Creates a job's cgroups, sets their limits, and restores limits that were changed from outside.

use std::collections::BTreeSet;
use std::fs::File;

use super::cgroup::{Cgroup, Result};
use super::controllers::Controller;
use super::limits::Limit;
use super::{Fence, FencePlan, Imex, Scope, devices, host, node_memory};
use jobfence_types::{Bytes, CpuSet, StepId};

/// An MPS server has at most 60 clients, and a thread or two for each.
const MPS_PIDS: u32 = 256;
/// A relay needs far less, but is charged for the files that it writes.
const RELAY_MEMORY: Bytes = Bytes::mib(64);

/// The limits that a step's cgroup holds, within its job's.
#[derive(Clone, Copy)]
pub struct StepFence<'a> {
    pub id: StepId,
    pub memory: Option<Bytes>,
    pub cpus: Option<&'a CpuSet>,
}

impl Fence {
    pub fn build(&mut self) -> Result<()> {
        let (Some(job), Some(work)) = (&self.plan.cgroup, self.work()) else { return Ok(()) };
        let (controllers, limits_io) = (&self.plan.controllers, !self.plan.request.io.is_empty());
        job.create()?;
        // Each step has its own OOM kill counter. Its cpuset is prepared now too: enabling that controller later
        // would reset the affinity of the job's running processes, on kernels before 6.2.
        let divides_cpus = self.divisible_cpus().is_some();
        let for_steps =
            |one| one == Controller::Memory || (one == Controller::Cpuset && divides_cpus);
        controllers
            .only(|one| {
                for_steps(one) || one == Controller::Pids || (one == Controller::Io && limits_io)
            })
            .enable_below(job)?;
        work.create()?;
        self.plan.mps.iter().try_for_each(|_| job.child("mps").create())?;
        if self.plan.filters_devices {
            devices::apply(job, &self.plan)?;
        }
        controllers.only(for_steps).enable_below(&work)?;
        self.limits()?.iter().try_for_each(|(cgroup, limit)| limit.apply(cgroup))?;
        if self.plan.kill_all_on_oom && controllers.has(Controller::Memory) {
            work.write("memory.oom.group", "1")?;
        }
        self.limit_new_disks()
    }

    /// Creates a step's cgroup. With `has_task_cgroups`, each of those has its own memory counters.
    pub fn build_step(&self, step: StepFence, has_task_cgroups: bool) -> Result<()> {
        let Some(cgroup) = self.step(step.id) else { return Ok(()) };
        cgroup.create()?;
        if has_task_cgroups {
            self.plan.controllers.only(|one| one == Controller::Memory).enable_below(&cgroup)?;
        }
        self.step_limits(step).try_for_each(|(cgroup, limit)| limit.apply(&cgroup))
    }

    /// The job's CPUs, if they are fixed and a step could have fewer.
    fn divisible_cpus(&self) -> Option<&CpuSet> {
        self.plan.cpus.as_ref().filter(|cpus| cpus.count() > 1 && self.plan.quota().is_none())
    }

    fn step_limits<'a>(&self, step: StepFence<'a>) -> impl Iterator<Item = (Cgroup, Limit<'a>)> {
        let is_part = |own: &&CpuSet| {
            self.divisible_cpus().is_some_and(|all| *own != all && own.is_subset(all))
        };
        let limits = [step.memory.map(Limit::Memory), step.cpus.filter(is_part).map(Limit::Cpus)];
        let held = limits.into_iter().flatten().filter(|limit| self.plan.has(limit.controller()));
        held.filter_map(move |limit| Some((self.step(step.id)?, limit)))
    }

    /// Creates the cgroup of a step's relay, and opens it. One outside the job's limits gets its own.
    pub fn open_relay(&self, id: StepId, is_inside_job: bool) -> Result<Option<File>> {
        let Some(relay) = self.cgroup(Scope::Relay { id, is_inside_job }) else { return Ok(None) };
        relay.create()?;
        if !is_inside_job && self.plan.has(Controller::Memory) {
            Limit::Memory(RELAY_MEMORY).apply(&relay)?;
            if relay.has("memory.swap.max") {
                Limit::Swap(Bytes(0)).apply(&relay)?;
            }
        }
        relay.open().map(Some)
    }

    /// Creates the cgroup of a step's plugins, and opens it. They may take as much memory again as the job, since they
    /// do such work for it as packing a container.
    pub fn open_plugins(&self, id: StepId) -> Result<Option<File>> {
        let opened = self.open_new(Scope::Plugins(id))?;
        let limit = Limit::Memory(self.plan.request.memory_bytes.max(RELAY_MEMORY));
        self.cgroup(Scope::Plugins(id))
            .filter(|_| self.plan.has(Controller::Memory))
            .map_or(Ok(()), |it| limit.apply(&it))?;
        Ok(opened)
    }

    /// Like `open_new`, for processes that get only the GPUs of `part`.
    pub fn open_with_gpu_subset(&self, scope: Scope, part: &FencePlan) -> Result<Option<File>> {
        let opened = self.open_new(scope)?;
        self.cgroup(scope).iter().try_for_each(|cgroup| self.narrow_devices(cgroup, part))?;
        Ok(opened)
    }

    /// Attaches a stricter device filter to a cgroup below the job's, if `part` allows fewer devices than the job.
    pub(super) fn narrow_devices(&self, cgroup: &Cgroup, part: &FencePlan) -> Result<()> {
        let has_fewer = (&part.gpus, &part.slices) != (&self.plan.gpus, &self.plan.slices);
        let lacks_channel = part.imex == Imex::Own(None);
        if !part.filters_devices || !(has_fewer || lacks_channel) || devices::is_attached(cgroup)? {
            return Ok(());
        }
        let imex = if lacks_channel { Imex::Denied } else { part.imex };
        devices::apply(cgroup, &FencePlan { imex, ..part.clone() })
    }

    /// Applies the job's I/O limits to disks that appeared since the last call, such as scratch loop devices.
    pub fn limit_new_disks(&mut self) -> Result<()> {
        let limits = &self.plan.request.io;
        let Some(work) = self.work_with(Controller::Io).filter(|_| !limits.is_empty()) else {
            return Ok(());
        };
        let disks = host::disks()?;
        for &disk in disks.iter().filter(|disk| !self.limited_disks.contains(disk)) {
            Limit::Io { disk, limits }.apply(&work)?;
        }
        self.limited_disks = disks;
        Ok(())
    }

    pub fn set_memory_limit(&mut self, limit: Bytes) -> Result<()> {
        self.work_with(Controller::Memory)
            .iter()
            .try_for_each(|work| Limit::Memory(limit).apply(work))?;
        self.plan.request.memory_bytes = limit;
        Ok(())
    }

    /// Restores each limit that was changed from outside, and returns a message for each.
    pub fn repair(&mut self, steps: &[StepFence]) -> Result<Vec<String>> {
        self.limit_new_disks()?;
        let Some(job) = &self.plan.cgroup else { return Ok(Vec::new()) };
        let limits = self.limits_with_steps(steps)?;
        let repairs = limits.iter().filter_map(|(cgroup, limit)| limit.repair(cgroup).transpose());
        let mut repairs: Vec<String> = repairs.collect::<Result<_>>()?;
        if self.plan.filters_devices && !devices::is_attached(job)? {
            devices::apply(job, &self.plan)?;
            repairs.push("the device filter had been detached, and was put back".to_owned());
        }
        Ok(repairs)
    }

    /// Opens the cgroups whose files `repair` compares, and the job's parent, whose `cgroup.subtree_control` can
    /// remove those files.
    pub fn open_limited(&self, steps: &[StepFence]) -> Result<Vec<File>> {
        let limits = self.limits_with_steps(steps)?.into_iter();
        let parent = self.plan.cgroup_path().and_then(|job| Some(job.parent()?.to_owned()));
        let paths = BTreeSet::from_iter(limits.map(|(cgroup, _)| cgroup.0).chain(parent));
        paths.into_iter().map(|path| Cgroup(path).open()).collect()
    }

    fn limits_with_steps<'a>(
        &'a self,
        steps: &[StepFence<'a>],
    ) -> Result<Vec<(Cgroup, Limit<'a>)>> {
        let mut limits = self.limits()?;
        limits.extend(steps.iter().flat_map(|step| self.step_limits(*step)));
        Ok(limits)
    }

    fn limits(&self) -> Result<Vec<(Cgroup, Limit<'_>)>> {
        let (Some(job), Some(work)) = (&self.plan.cgroup, self.work()) else {
            return Ok(Vec::new());
        };
        let request = &self.plan.request;
        let mut of_work = vec![Limit::Memory(request.memory_bytes), Limit::Pids(request.pids)];
        if work.has("memory.swap.max") || node_memory::swap_total()?.0 > 0 {
            of_work.push(Limit::Swap(request.swap_bytes));
        }
        of_work
            .extend(self.limited_disks.iter().map(|&disk| Limit::Io { disk, limits: &request.io }));
        let mps = job.child("mps");
        let of_mps = self.plan.mps.iter().flat_map(|plan| {
            let swap = mps.has("memory.swap.max").then_some(Limit::Swap(Bytes(0)));
            [Limit::Memory(plan.memory), Limit::Pids(MPS_PIDS)].into_iter().chain(swap)
        });
        // A job with a quota inherits its parent's cpuset, because the set of shared cores changes.
        let of_job =
            self.plan.quota().map(Limit::Quota).or(self.plan.cpus.as_ref().map(Limit::Cpus));
        let of_pages = self.plan.memory_nodes.as_ref().map(Limit::MemoryNodes);
        Ok((of_work.into_iter().map(|limit| (work.clone(), limit)))
            .chain(of_mps.map(|limit| (mps.clone(), limit)))
            .chain(of_job.into_iter().chain(of_pages).map(|limit| (job.clone(), limit)))
            .filter(|(_, limit)| self.plan.has(limit.controller()))
            .collect())
    }
}

impl FencePlan {
    /// False also while the job's cgroup is missing. `opened` keeps the cgroup between calls, since opening it
    /// costs more than the query.
    pub fn has_its_device_filter(&self, opened: &mut Option<File>) -> bool {
        let Some(job) = self.cgroup.as_ref().filter(|_| self.filters_devices) else { return true };
        let has_filter = |cgroup: &File| devices::has_filter(cgroup).is_ok_and(|has| has);
        *opened = opened.take().or_else(|| job.open().ok()).filter(has_filter);
        opened.is_some()
    }
}
