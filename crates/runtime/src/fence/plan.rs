//! The description of a job's fence. It is journalled, so that another process can tear the fence down.

use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::cgroup::{Cgroup, Result, hierarchy_root};
use super::controllers::{Controller, Controllers};

use super::numa::{self, NodeSet};
use super::{HookCgroups, Site, can_mount};
use jobfence_types::{
    BorrowedCgroup, Bytes, CpuRequest, CpuSet, CpuShare, Enforcement, Gpu, JobId, Level, Request,
    SHARE_OVERHEAD, Slice, config,
};

/// Set in a job without a cgroup, so that its processes can be found once its supervisor is gone.
pub const MARKER_VARIABLE: &str = "JOBFENCE_FENCE";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FencePlan {
    pub(super) cgroup: Option<Cgroup>,
    /// A parent cgroup that was created for this job alone, and is removed with it.
    pub(super) private_root: Option<Cgroup>,
    pub(super) controllers: Controllers,
    pub(super) marker: String,
    pub request: Request,
    /// With `None`, the job inherits its caller's CPU affinity.
    pub cpus: Option<CpuSet>,
    pub kill_all_on_oom: bool,
    #[serde(default)]
    pub wants_spool: bool,
    #[serde(default)]
    pub filters_devices: bool,
    #[serde(default)]
    pub gpus: Vec<Gpu>,
    /// If not empty, the job may use only these MIG slices of its cards.
    #[serde(default)]
    pub slices: Vec<Slice>,
    pub mps: Option<MpsPlan>,
    /// Additional NVIDIA device nodes that the job may open, if it has a GPU.
    #[serde(default)]
    pub allowed_devices: Vec<PathBuf>,
    #[serde(default)]
    pub imex: Imex,
    /// With `None`, the job inherits its caller's NUMA memory nodes.
    pub(super) memory_nodes: Option<NodeSet>,
    #[serde(default)]
    pub isolation: Isolation,
    #[serde(default)]
    pub hook_cgroups: HookCgroups,
}

/// The job's isolation settings, apart from those in its request.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Isolation {
    pub(super) can_mount: bool,
    /// Whether the job has a private `/dev/shm`.
    pub scratch: bool,
    /// Whether the job gets its own `$TMPDIR`, which needs no mount.
    #[serde(default)]
    pub(super) tmpdir: bool,
    /// The directories of which the job has a private copy on disk, such as `/tmp`.
    #[serde(default)]
    pub private_directories: Vec<PathBuf>,
    /// The maximum number of ptys in the job's private `/dev/pts`. With 0, the job uses the host's.
    #[serde(default)]
    pub(super) terminals: u32,
    pub ipc: bool,
    pub user_services: bool,
    /// Whether Landlock stops the job from signalling outside processes.
    #[serde(default)]
    pub signals: bool,
    pub disk_directory: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MpsPlan {
    pub control: PathBuf,
    pub memory: Bytes,
    pub thread_percent: u32,
    /// A directory to create and remove for MPS. With `None`, a tmpfs is mounted that only the job sees.
    pub temporary_directory: Option<PathBuf>,
    /// Where the node has the directory that containers see as that tmpfs.
    #[serde(default)]
    pub borrowed_directory: Option<PathBuf>,
    /// Likewise for their `/dev/shm`, once one has come.
    #[serde(default)]
    pub borrowed_shared_memory: Option<PathBuf>,
}

/// Which IMEX channels a GPU job may open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Imex {
    /// All of the host's channels, as far as their file modes allow.
    #[default]
    Any,
    /// Only the channel that the controller assigns. `None` until a step names it.
    Own(Option<u32>),
    /// No channel, for a step or a login that starts before the channel is known.
    Denied,
}

impl FencePlan {
    pub fn new(
        site: &Site,
        isolation: &config::Isolation,
        cgroup: Option<Cgroup>,
        request: Request,
        cpus: Option<CpuSet>,
    ) -> Self {
        let can_mount = can_mount();
        let private = isolation.private_directories(request.tmp_bytes.0 > 0);
        Self {
            cgroup,
            private_root: None,
            controllers: site.controllers.clone(),
            marker: format!("{}-{}", Pid::this(), jiff::Timestamp::now().as_nanosecond()),
            request,
            cpus,
            kill_all_on_oom: false,
            wants_spool: false,
            filters_devices: site.device_filter_problem().is_none(),
            gpus: Vec::new(),
            slices: Vec::new(),
            mps: None,
            allowed_devices: Vec::new(),
            imex: Imex::Any,
            memory_nodes: None,
            isolation: Isolation {
                can_mount,
                scratch: can_mount && isolation.has_scratch(),
                tmpdir: isolation.has_scratch(),
                private_directories: if can_mount { private } else { Vec::new() },
                terminals: if can_mount { isolation.terminals } else { 0 },
                ipc: can_mount && isolation.ipc,
                user_services: can_mount && isolation.user_services,
                signals: can_mount && isolation.signals,
                disk_directory: isolation.disk_directory.clone(),
            },
            hook_cgroups: site.hook_cgroups(),
        }
    }

    /// For the only job that `site` will ever hold.
    pub fn private(site: &Site, id: JobId, request: Request, cpus: Option<CpuSet>) -> Self {
        let cgroup = site.root.as_ref().map(|root| root.child(format!("job_{id}")));
        Self {
            private_root: site.root.clone(),
            ..Self::new(site, &config::Isolation::default(), cgroup, request, cpus)
        }
    }

    pub fn cgroup_path(&self) -> Option<&Path> {
        self.cgroup.as_ref().map(|cgroup| cgroup.0.as_path())
    }

    /// Gives a share its MPS daemon, if the node has the program.
    pub fn plan_mps(&mut self, control: Option<PathBuf>) {
        let share = self
            .request
            .gpu_share
            .filter(|share| share.mps_memory_bytes.0 > 0 && self.gpu_memory().is_some());
        self.mps = share.zip(control).map(|(share, control)| MpsPlan {
            control,
            memory: share.mps_memory_bytes,
            thread_percent: share.thread_percent,
            temporary_directory: (!self.isolation.can_mount)
                .then(|| format!("/tmp/jobfence-mps-{}", self.marker).into()),
            borrowed_directory: None,
            borrowed_shared_memory: None,
        });
    }

    /// Leaves isolation to a container runtime. Call it after `plan_mps`.
    pub fn plan_borrowing(&mut self, mps_directory: Option<PathBuf>) {
        self.isolation = Isolation { can_mount: self.isolation.can_mount, ..Isolation::default() };
        self.mps.iter_mut().for_each(|mps| mps.borrowed_directory.clone_from(&mps_directory));
    }

    /// Stops the job from allocating memory in the HBM of those cards in `all` that it does not own.
    pub fn plan_memory_nodes(&mut self, all: &[Gpu]) -> Result<()> {
        self.memory_nodes = numa::memory_nodes(all, &self.gpus, !self.slices.is_empty())?;
        Ok(())
    }

    /// A copy of the plan with only the cards or slices that have these UUIDs.
    pub fn with_gpus(&self, uuids: &[String]) -> Self {
        let mut part = self.clone();
        part.slices.retain(|slice| uuids.contains(&slice.uuid));
        part.gpus.retain(|gpu| {
            uuids.contains(&gpu.uuid) || part.slices.iter().any(|slice| slice.spot.gpu == gpu.uuid)
        });
        part.mps.take_if(|_| part.gpus.is_empty());
        part
    }

    pub(super) fn mounts_mps(&self) -> bool {
        self.mps.as_ref().is_some_and(|mps| mps.temporary_directory.is_none())
    }

    pub fn has_namespaces(&self) -> bool {
        let Isolation { scratch, ipc, user_services, terminals, .. } = self.isolation;
        scratch
            || ipc
            || terminals > 0
            || user_services
            || self.request.isolate_pids
            || self.mounts_mps()
            || self.imex != Imex::Any
            || self.has_spool()
    }

    /// A job with `--tmp` has a scratch file system instead of a directory.
    pub fn has_job_directory(&self) -> bool {
        self.isolation.tmpdir && self.request.tmp_bytes.0 == 0
    }

    /// Whether the job has a directory of its own for a script.
    pub fn has_spool(&self) -> bool {
        self.wants_spool && self.isolation.can_mount
    }

    pub fn script_path(&self) -> Option<PathBuf> {
        self.has_spool().then(|| Path::new(SPOOL).join(SCRIPT))
    }

    /// Whether a process is in the daemon's cgroup subtree, but outside this job's `work` cgroup.
    pub(super) fn is_fenced_elsewhere(&self, pid: Pid) -> Result<bool> {
        let found = hierarchy_root().map(|top| Cgroup::of_process(top, pid)).transpose()?.flatten();
        let tree = self.hook_cgroups.0.as_ref().and_then(|hooks| hooks.0.parent());
        let is_below = |path: &Path| found.as_ref().is_some_and(|found| found.0.starts_with(path));
        let is_ours = tree.is_some_and(|tree| {
            ["jobs", "hooks", "supervisors"].iter().any(|part| is_below(&tree.join(part)))
        });
        Ok(is_ours && !self.cgroup_path().is_some_and(|job| is_below(&job.join("work"))))
    }

    /// The memory limit of the job's GPU share, if it has one.
    pub fn gpu_memory(&self) -> Option<Bytes> {
        self.request.gpu_memory_on(self.gpus.first().filter(|_| self.slices.is_empty())?)
    }

    /// The GPU memory that the share's MPS server may use on top of `gpu_memory`.
    pub fn mps_allowance(&self) -> Bytes {
        if self.mps.is_some() { SHARE_OVERHEAD } else { Bytes(0) }
    }

    /// The enforcement level of the share's memory limit.
    pub fn share_level(&self) -> Option<Level> {
        self.gpu_memory().and(self.gpus.first()).map(|gpu| gpu.share_level)
    }

    /// Whether a process is in one of the job's cgroups. Also true if its cgroup cannot be read, as when it has exited.
    pub fn may_hold(&self, pid: u32, borrowed: &[BorrowedCgroup]) -> bool {
        self.cgroup_path().zip(hierarchy_root()).is_some_and(|(own, top)| {
            let mut all = borrowed.iter().map(|it| it.path.as_path()).chain([own]);
            Cgroup::of_process(top, pid).map_or(true, |found| {
                found.is_some_and(|found| all.any(|it| found.0.starts_with(it)))
            })
        })
    }

    pub fn marker(&self) -> Option<&str> {
        self.cgroup.is_none().then_some(&self.marker)
    }

    pub fn enforcement(&self) -> Enforcement {
        if self.request.borrows_cgroups {
            // The runtime's own filter holds the devices.
            return Enforcement { devices: Level::Kernel, ..Enforcement::default() };
        }
        let best = self.controllers.best_enforcement();
        let placement = self.cpus.as_ref().map(|_| self.controllers.level(Controller::Cpuset));
        let quota = self.quota().map(|_| self.controllers.level(Controller::Cpu));
        Enforcement {
            cpu: placement.into_iter().chain(quota).min().unwrap_or(Level::None),
            io: if self.request.io.is_empty() { Level::None } else { best.io },
            devices: if self.filters_devices { Level::Kernel } else { Level::None },
            scratch: match (self.isolation.scratch, self.has_job_directory()) {
                (false, _) => Level::None,
                // The supervisor raises this level if the file system has project quotas.
                (true, true) => Level::Watched,
                (true, false) => Level::Kernel,
            },
            signals: if self.isolation.signals || self.request.isolate_pids {
                Level::Kernel
            } else {
                Level::None
            },
            ..best
        }
    }

    pub fn has(&self, controller: Controller) -> bool {
        self.controllers.has(controller)
    }

    /// The CPU quota, if it is enforced by sampling because there is no cpu controller.
    pub fn watched_quota(&self) -> Option<CpuShare> {
        self.quota().filter(|_| !self.has(Controller::Cpu))
    }

    pub(super) fn quota(&self) -> Option<CpuShare> {
        match self.request.cpu {
            CpuRequest::Share { cpus } => Some(cpus),
            _ => None,
        }
    }

    /// The job's CPUs, if they are enforced only by affinity, which the job can change.
    pub fn watched_cpus(&self) -> Option<&CpuSet> {
        self.cpus.as_ref().filter(|_| !self.has(Controller::Cpuset))
    }
}

/// The mount point of a Slurm-style job's private spool directory, which holds its script.
pub const SPOOL: &str = "/run/jobfence-spool";

pub(super) const SCRIPT: &str = "slurm_script";

/// The name of the directory that is bind-mounted over `place`.
pub(super) fn source_name(place: &Path) -> String {
    place.to_string_lossy().replace('/', "-")
}
