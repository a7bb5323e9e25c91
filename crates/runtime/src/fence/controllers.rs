//! The cgroup v2 controllers that we use, and why a host may lack one.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::cgroup::{Cgroup, Result, hierarchy_root, read_file};
use jobfence_types::{Enforcement, Level};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Controller {
    Memory,
    Pids,
    Cpu,
    Cpuset,
    Io,
    Dmem,
    Misc,
}

impl Controller {
    pub const ALL: [Self; 5] = [Self::Memory, Self::Pids, Self::Cpu, Self::Cpuset, Self::Io];
    /// NVIDIA's driver keeps its per-cgroup memory limit in one of these. We never write their limit files.
    pub(super) const FOR_GPU_MEMORY: [Self; 2] = [Self::Dmem, Self::Misc];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Pids => "pids",
            Self::Cpu => "cpu",
            Self::Cpuset => "cpuset",
            Self::Io => "io",
            Self::Dmem => "dmem",
            Self::Misc => "misc",
        }
    }

    /// Why the whole host lacks this controller, and how to fix that. `None` if no host-wide cause is found.
    pub(super) fn host_problem(self) -> Option<(&'static str, String)> {
        let boot = |options: &str| format!("boot with `{options}` on the kernel command line");
        let unified = || boot("systemd.unified_cgroup_hierarchy=1 cgroup_no_v1=all");
        if hierarchy_root().is_none() {
            return Some(("no cgroup v2 hierarchy is mounted under /sys/fs/cgroup", unified()));
        }
        // Columns: name, v1 hierarchy, cgroups, enabled. Kernels without v1 have no such row.
        let table = read_file("/proc/cgroups").ok()?;
        let v1_name = if self == Self::Io { "blkio" } else { self.name() };
        table.lines().find_map(|row| match row.split('\t').collect::<Vec<_>>()[..] {
            [name, _, _, "0"] if name == v1_name => Some((
                "switched off in the kernel",
                boot(&format!("cgroup_enable={}", self.name())),
            )),
            [name, hierarchy, ..] if name == v1_name && hierarchy != "0" => {
                Some(("bound to cgroup v1", unified()))
            }
            _ => None,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Controllers(BTreeSet<Controller>);

impl Controllers {
    /// Those named in `cgroup.controllers` or `cgroup.subtree_control`.
    pub(super) fn listed(cgroup: &Cgroup, file: &str) -> Result<Self> {
        let names = cgroup.read(file)?;
        let listed =
            |controller: &Controller| names.split(' ').any(|name| name == controller.name());
        Ok(Self(
            Controller::ALL.into_iter().chain(Controller::FOR_GPU_MEMORY).filter(listed).collect(),
        ))
    }

    pub fn has(&self, controller: Controller) -> bool {
        self.0.contains(&controller)
    }

    /// The enforcement level of the limits that belong to this controller.
    pub fn level(&self, controller: Controller) -> Level {
        match controller {
            _ if self.has(controller) => Level::Kernel,
            Controller::Io => Level::None,
            _ => Level::Watched,
        }
    }

    /// The enforcement levels of a job that requests every limit that a cgroup controller can enforce.
    pub(super) fn best_enforcement(&self) -> Enforcement {
        Enforcement {
            memory: self.level(Controller::Memory),
            cpu: self.level(Controller::Cpu).min(self.level(Controller::Cpuset)),
            pids: self.level(Controller::Pids),
            io: self.level(Controller::Io),
            ..Enforcement::default()
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Controller> + '_ {
        self.0.iter().copied()
    }

    pub(super) fn only(&self, keep: impl Fn(Controller) -> bool) -> Self {
        Self(self.iter().filter(|controller| keep(*controller)).collect())
    }

    pub(super) fn enable_below(&self, cgroup: &Cgroup) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let words: Vec<String> =
            self.iter().map(|controller| format!("+{}", controller.name())).collect();
        cgroup.write("cgroup.subtree_control", &words.join(" "))
    }
}
