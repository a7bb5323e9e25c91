//! Lists, signals, freezes and pins one job's processes. They are in the cgroups
//! `job_<id>/{mps,relay_<n>,work/step_<n>/task_<n>}` or, if the host gave us no cgroup, are the
//! supervisor's descendants.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;

use anyhow::{Context, ensure};
use nix::unistd::Pid;

use super::cgroup::{Cgroup, Error, Result, signal_each, unless_gone};
use super::controllers::Controller;
use super::{FencePlan, MARKER_VARIABLE, Scratch, borrowed, processes};
use jobfence_sys as sys;
use jobfence_types::{BorrowedCgroup, CpuSet, Signal, StepId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// All of the user's processes.
    Job,
    /// The job's MPS daemon and server, which are exempt from the job's limits and signals.
    Mps,
    Step(StepId),
    Task {
        id: StepId,
        task: u32,
    },
    /// Separate from its step, which may have been killed, and whose verdict the TaskEpilog must not affect.
    TaskEpilog {
        id: StepId,
        task: Option<u32>,
    },
    /// A step's relay, which has to outlive the step's kill. If it `is_inside_job`, it is part of `Job`.
    Relay {
        id: StepId,
        is_inside_job: bool,
    },
    /// A step's PMIx server.
    Pmix(StepId),
    /// The root process that runs a step's plugins. It is no part of `Job`, since they clean up after its kill.
    Plugins(StepId),
    /// The controller's helpers that work for the user.
    Helpers,
    /// The ssh logins that the job has adopted. Only a job with a cgroup has any.
    Logins,
    /// The processes of the containers whose cgroups the job has borrowed.
    Borrowed,
    /// The job's whole cgroup, including its helper processes.
    Whole,
}

impl Scope {
    /// The step that this is, or is a part of.
    pub fn step(self) -> Option<StepId> {
        match self {
            Self::Job | Self::Mps | Self::Helpers | Self::Logins | Self::Borrowed | Self::Whole => {
                None
            }
            Self::Step(id)
            | Self::Pmix(id)
            | Self::Plugins(id)
            | Self::Task { id, .. }
            | Self::TaskEpilog { id, .. }
            | Self::Relay { id, .. } => Some(id),
        }
    }

    fn includes(self, other: Self) -> bool {
        self == other
            || matches!((self, other), (Self::Step(step), Self::Task { id, .. }) if step == id)
    }
}

pub struct Fence {
    pub plan: FencePlan,
    /// Children of the supervisor that are not the job's.
    pub helpers: BTreeSet<Pid>,
    /// Without a cgroup, this process and its descendants form `Scope::Mps`.
    pub mps_daemon: Option<Pid>,
    /// Without a cgroup, a process belongs to the task or TaskEpilog whose session it is in.
    pub sessions: BTreeMap<Pid, Scope>,
    pub scratch: Option<Scratch>,
    borrowed: Vec<Cgroup>,
    /// The CPUs from which we have moved the job. A process that was forked during a move keeps them.
    former_cpus: CpuSet,
    pub(super) limited_disks: Vec<(u64, u64)>,
    /// Whether this process is the subreaper of the job's orphans.
    is_reaper: bool,
}

impl Fence {
    /// The fence of a job that this process will start. Nothing is created until `build`.
    pub fn new(plan: FencePlan) -> Self {
        Self {
            plan,
            helpers: BTreeSet::new(),
            mps_daemon: None,
            sessions: BTreeMap::new(),
            scratch: None,
            borrowed: Vec::new(),
            former_cpus: CpuSet::default(),
            limited_disks: Vec::new(),
            is_reaper: true,
        }
    }

    /// The remains of the fence of a job whose supervisor is gone.
    pub fn abandoned(plan: FencePlan) -> Self {
        Self { is_reaper: false, ..Self::new(plan) }
    }

    /// Whether the job has a cgroup at this moment.
    pub fn work_cgroup_exists(&self) -> bool {
        self.work().is_some_and(|work| work.has("cgroup.procs"))
    }

    /// Whether there is anything to read the job's usage from.
    pub fn can_be_read(&self) -> bool {
        if self.plan.cgroup.is_some() { self.work_cgroup_exists() } else { self.is_reaper }
    }

    pub(super) fn work(&self) -> Option<Cgroup> {
        self.plan.cgroup.as_ref().map(|job| job.child("work"))
    }

    /// The `work` cgroup, if the kernel applies `controller` there.
    pub(super) fn work_with(&self, controller: Controller) -> Option<Cgroup> {
        self.work().filter(|_| self.plan.has(controller))
    }

    pub(super) fn step(&self, id: StepId) -> Option<Cgroup> {
        self.work().map(|work| work.child(format!("step_{id}")))
    }

    pub(super) fn cgroup(&self, scope: Scope) -> Option<Cgroup> {
        match scope {
            Scope::Job => self.work(),
            Scope::Mps => self.plan.cgroup.as_ref().map(|job| job.child("mps")),
            Scope::Step(id) => self.step(id),
            Scope::TaskEpilog { id, task } => {
                let task = task.map(|task| format!("_{task}")).unwrap_or_default();
                self.work().map(|work| work.child(format!("task_epilog_{id}{task}")))
            }
            Scope::Task { id, task } => {
                self.step(id).map(|step| step.child(format!("task_{task}")))
            }
            Scope::Relay { id, is_inside_job } => {
                let parent = if is_inside_job { self.work() } else { self.plan.cgroup.clone() };
                parent.map(|parent| parent.child(format!("relay_{id}")))
            }
            Scope::Pmix(id) => self.work().map(|work| work.child(format!("pmix_{id}"))),
            Scope::Plugins(id) => {
                self.plan.cgroup.as_ref().map(|job| job.child(format!("plugins_{id}")))
            }
            Scope::Helpers => self.work().map(|work| work.child("helpers")),
            Scope::Logins => self.work().map(|work| work.child("step_extern")),
            Scope::Borrowed => None,
            Scope::Whole => self.plan.cgroup.clone(),
        }
    }

    /// Makes the cgroup of a scope unless it exists, and opens it for `clone3`.
    pub fn open_new(&self, scope: Scope) -> Result<Option<File>> {
        self.cgroup(scope).map(|cgroup| cgroup.ensure().and_then(|()| cgroup.open())).transpose()
    }

    pub fn open_mps(&self) -> Result<Option<File>> {
        self.cgroup(Scope::Mps).map(|mps| mps.open()).transpose()
    }

    /// Moves an outside process, such as an SSH login, into the job. Its later children inherit the cgroup.
    pub fn adopt(&self, pid: Pid) -> anyhow::Result<()> {
        let logins = self.cgroup(Scope::Logins).context("it has no cgroup")?;
        ensure!(
            pid.as_raw() > 1 && !self.plan.is_fenced_elsewhere(pid)?,
            "pid {pid} belongs to the system or to another job"
        );
        logins.ensure()?;
        self.narrow_devices(&logins, &self.plan)?;
        // sshd may exempt itself from the OOM killer, and would then hang at the job's memory limit.
        std::fs::write(format!("/proc/{pid}/oom_score_adj"), "0")
            .with_context(|| format!("pid {pid}"))?;
        logins.write("cgroup.procs", &pid.to_string())?;
        Ok(self.pin(false).map(drop)?)
    }

    pub fn set_borrowed(&mut self, all: &[BorrowedCgroup]) {
        self.borrowed = all.iter().map(borrowed::cgroup).collect();
    }

    /// Where the user's programs run.
    pub fn programs(&self) -> Scope {
        if self.plan.request.borrows_cgroups { Scope::Borrowed } else { Scope::Job }
    }

    pub fn members(&self, scope: Scope) -> Result<BTreeSet<Pid>> {
        if scope == Scope::Borrowed {
            let all = self.borrowed.iter().map(Cgroup::processes).collect::<Result<Vec<_>>>()?;
            return Ok(all.into_iter().flatten().collect());
        }
        if let Some(cgroup) = self.cgroup(scope) {
            return Ok(cgroup.processes()?.into_iter().collect());
        }
        let mps = processes::family(self.mps_daemon.into_iter().collect())?;
        if matches!(scope, Scope::Mps) {
            return Ok(mps);
        }
        let roots = if self.is_reaper {
            vec![Pid::this()]
        } else {
            processes::with_variable(&format!("{MARKER_VARIABLE}={}", self.plan.marker))?
        };
        let mut members = processes::family(roots)?;
        members
            .retain(|pid| *pid != Pid::this() && !self.helpers.contains(pid) && !mps.contains(pid));
        if scope.step().is_some() {
            let owner = |pid| self.sessions.get(&Pid::from_raw(processes::stat(pid)?.session));
            members.retain(|pid| owner(*pid).is_some_and(|owner| scope.includes(*owner)));
        }
        Ok(members)
    }

    pub fn is_empty(&self, scope: Scope) -> Result<bool> {
        match self.cgroup(scope) {
            Some(cgroup) => Ok(!cgroup.is_populated()?),
            None => Ok(self.members(scope)?.is_empty()),
        }
    }

    /// Signals the processes in `scope` for which `is_meant` is true.
    pub fn signal(
        &self,
        scope: Scope,
        signal: Signal,
        is_meant: impl Fn(&Pid) -> bool,
    ) -> Result<()> {
        signal_each(|| Ok(self.members(scope)?.into_iter().filter(&is_meant).collect()), &[signal])
    }

    /// Sends SIGKILL to every process. They take time to exit: repeat until `is_empty`.
    pub fn kill(&self, scope: Scope) -> Result<()> {
        // The file is missing before Linux 5.14.
        let borrowed = self.borrowed.iter().filter(|_| scope == Scope::Borrowed);
        for cgroup in self.cgroup(scope).iter().chain(borrowed) {
            unless_gone(cgroup.write("cgroup.kill", "1"))?;
        }
        // On some kernels a racing fork, or a process whose main thread has exited, survives `cgroup.kill`.
        self.signal(scope, Signal::KILL, |_| true)
    }

    /// Kills one process, if it is still the job's.
    pub fn kill_one(&self, pid: Pid) -> Result<()> {
        self.signal(Scope::Job, Signal::KILL, |member| *member == pid)
    }

    /// Removes the CPU and I/O limits. Exiting needs CPU time and waits for pending I/O, so they would slow a kill.
    pub fn lift_throttles(&self) -> Result<()> {
        if let Some(job) = self.plan.cgroup.as_ref().filter(|_| self.plan.quota().is_some()) {
            unless_gone(job.write("cpu.max", "max"))?;
        }
        let Some(work) = self.work().filter(|_| !self.plan.request.io.is_empty()) else {
            return Ok(());
        };
        let limits = unless_gone(work.read("io.max"))?.unwrap_or_default();
        limits.lines().filter_map(|line| line.split(' ').next()).try_for_each(|disk| {
            work.write("io.max", &format!("{disk} rbps=max wbps=max riops=max wiops=max"))
        })
    }

    /// Freezes or thaws every process. Freezing takes time: see `is_frozen`.
    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        match self.work() {
            Some(work) => work.write("cgroup.freeze", if frozen { "1" } else { "0" }),
            None => {
                self.signal(Scope::Job, if frozen { Signal::STOP } else { Signal::CONT }, |_| true)
            }
        }
    }

    /// Whether every process has frozen. One in uninterruptible I/O holds that up.
    pub fn is_frozen(&self) -> Result<bool> {
        self.work().map_or(Ok(true), |work| Ok(work.counter("cgroup.events", "frozen")? != 0))
    }

    pub fn set_cpus(&mut self, cpus: CpuSet) -> Result<()> {
        self.plan.cpus.replace(cpus).iter().for_each(|former| self.former_cpus.add(former));
        self.pin(true).map(drop)
    }

    /// Resets the affinity of each thread that may run outside the job's CPUs, and returns whether the job had moved one.
    /// With `all`, sets every thread's affinity to all of the job's CPUs.
    pub fn pin(&self, all: bool) -> Result<bool> {
        let Some(cpus) = self.plan.watched_cpus() else { return Ok(false) };
        let mut moved = false;
        for thread in self.members(Scope::Job)?.into_iter().flat_map(processes::threads) {
            let outside = || sys::affinity(thread).map(|affinity| affinity.without(cpus));
            let pin_one = || -> io::Result<bool> {
                // A launch starts with our affinity, and sets its own.
                if !all && (outside()?.is_empty() || processes::is_launching(thread)) {
                    return Ok(false);
                }
                // Read again: the launch may just have finished.
                let outside = outside()?;
                if all || !outside.is_empty() {
                    sys::set_affinity(thread, Some(cpus))?;
                }
                Ok(!outside.is_subset(&self.former_cpus))
            };
            moved |= match pin_one() {
                // Gone, or a setuid program, or a kernel worker that cannot be moved.
                Err(cause)
                    if matches!(
                        cause.raw_os_error(),
                        Some(libc::ESRCH | libc::EPERM | libc::EINVAL)
                    ) =>
                {
                    false
                }
                result => result.map_err(|cause| {
                    Error::new("set the affinity of", format!("/proc/{thread}"), cause)
                })?,
            };
        }
        Ok(moved)
    }

    pub fn remove(&self, scope: Scope) -> Result<()> {
        match scope {
            Scope::Job => self
                .plan
                .private_root
                .as_ref()
                .or(self.plan.cgroup.as_ref())
                .map_or(Ok(()), Cgroup::remove),
            _ => self.cgroup(scope).map_or(Ok(()), |cgroup| cgroup.remove()),
        }
    }
}
