//! Finds or creates the cgroup that this process manages, with as many controllers as it can get.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::unistd::{AccessFlags, access, geteuid, getpid};

use super::cgroup::{Cgroup, Result, hierarchy_root};
use super::controllers::{Controller, Controllers};
use super::node_memory::swap_total;
use super::privilege::can_mount;
use super::{HookCgroups, device_program, keeper};
use jobfence_sys::SignalScope;
use jobfence_types::{Enforcement, Level, config};

const DELEGATE: &str = "run as root, or in a cgroup that is delegated to you (`Delegate=yes` under \
                        systemd; a container needs /sys/fs/cgroup writable and no other process in its top cgroup)";

/// A cgroup of our own, if any could be had, and the controllers that its children get.
#[derive(Default)]
pub struct Site {
    pub(super) root: Option<Cgroup>,
    pub controllers: Controllers,
    /// The first error met while setting up the cgroup.
    obstacle: Option<String>,
    uncounted_swap: bool,
    /// Why we cannot use cgroup BPF.
    bpf_refusal: Option<String>,
}

impl Site {
    /// Uses the given cgroup, and touches nothing above it.
    pub fn at(path: &Path) -> Result<Self> {
        let mut site = Self::default();
        site.set_up_root(Cgroup(path.to_owned()))?;
        Ok(site)
    }

    /// Makes a cgroup called `name` wherever it gets the most controllers.
    pub fn find(name: &str) -> Self {
        let mut site = Self::default();
        let Some(top) = hierarchy_root() else { return site };
        let parent = if geteuid().is_root() {
            Some(keeper::parent_for(top, name))
        } else {
            delegated_parent(top, name).map(Ok)
        };
        let settled = parent.map(|parent| {
            let parent = parent?;
            if geteuid().is_root()
                && let Err(error) = keeper::enable_gpu_controllers(top, &parent)
            {
                site.obstacle = Some(error.to_string());
            }
            site.offer_controllers(&parent)?;
            site.set_up_root(parent.child(name))
        });
        if let Some(Err(error)) = settled {
            site.obstacle = Some(error.to_string());
        }
        site
    }

    /// Like `find`, under a name that no other process uses.
    pub fn find_private() -> Self {
        Self::find(&private_name())
    }

    pub fn private_below(parent: &Path) -> Result<Self> {
        Self::at(&parent.join(private_name()))
    }

    pub fn path(&self) -> Option<&Path> {
        self.root.as_ref().map(|root| root.0.as_path())
    }

    pub fn remove(&self) -> Result<()> {
        self.root.iter().try_for_each(Cgroup::remove)
    }

    pub fn hook_cgroups(&self) -> HookCgroups {
        HookCgroups(self.root.as_ref().map(|root| root.child("hooks")))
    }

    /// Why devices cannot be filtered here.
    pub fn device_filter_problem(&self) -> Option<&str> {
        if self.root.is_some() { self.bpf_refusal.as_deref() } else { Some("no cgroup is ours") }
    }

    /// The cgroup on which to test the driver's GPU memory limit. `None` without the dmem or misc controller,
    /// since the driver would then put the limit on an ancestor cgroup.
    pub fn gpu_limit_probe(&self) -> Option<PathBuf> {
        let has_backend =
            Controller::FOR_GPU_MEMORY.into_iter().any(|one| self.controllers.has(one));
        self.path().filter(|_| has_backend).map(|root| root.join("probe"))
    }

    /// The enforcement levels of a job that requests every kind of limit.
    pub fn best_enforcement(&self, isolation: &config::Isolation) -> Enforcement {
        let devices =
            if self.device_filter_problem().is_none() { Level::Kernel } else { Level::None };
        let scratch =
            if isolation.has_scratch() && can_mount() { Level::Kernel } else { Level::None };
        let has_scope = isolation.signals && SignalScope::unsupported_reason().is_none();
        let signals =
            if can_mount() && (has_scope || isolation.pids) { Level::Kernel } else { Level::None };
        Enforcement { devices, scratch, signals, ..self.controllers.best_enforcement() }
    }

    /// Why a controller is missing, and how to fix that.
    pub fn gap(&self, controller: Controller) -> Option<(String, String)> {
        if self.controllers.has(controller) {
            return None;
        }
        if let Some((why, fix)) = controller.host_problem() {
            return Some((why.to_owned(), fix));
        }
        if controller == Controller::Memory && self.uncounted_swap {
            let fix = "boot with `swapaccount=1` on the kernel command line, or turn swap off";
            return Some(("this kernel cannot limit a cgroup's swap".to_owned(), fix.to_owned()));
        }
        let why = self.obstacle.clone().unwrap_or_else(|| match self.path() {
            Some(path) => format!("not delegated to {}", path.display()),
            None => "no cgroup is delegated to this user".to_owned(),
        });
        Some((why, DELEGATE.to_owned()))
    }

    fn set_up_root(&mut self, root: Cgroup) -> Result<()> {
        root.ensure()?;
        self.offer_controllers(&root)?;
        let enabled = Controllers::listed(&root, "cgroup.subtree_control")?;
        // Without swap accounting a job can evade `memory.max` by swapping, so that is not level `kernel`.
        self.uncounted_swap =
            root.has("memory.max") && !root.has("memory.swap.max") && swap_total()?.0 > 0;
        self.controllers =
            enabled.only(|found| found != Controller::Memory || !self.uncounted_swap);
        self.bpf_refusal = device_program::probe(&root).err().map(|error| error.to_string());
        self.root = Some(root);
        Ok(())
    }

    /// Lets the children of `parent` have its controllers, as far as the kernel allows.
    fn offer_controllers(&mut self, parent: &Cgroup) -> Result<()> {
        let enabled = Controllers::listed(parent, "cgroup.subtree_control")?;
        let missing =
            Controllers::listed(parent, "cgroup.controllers")?.only(|found| !enabled.has(found));
        // Only the true root, which has no `cgroup.type`, may hold processes beside controllers.
        if missing != Controllers::default() && parent.has("cgroup.type") {
            if holds_only_us(parent) {
                let leaf = parent.child("main");
                leaf.ensure()?;
                leaf.write("cgroup.procs", "0")?;
            } else if !parent.read("cgroup.procs")?.is_empty() {
                // The kernel would still enable cpu and pids, and so make the subtree threaded.
                self.obstacle
                    .get_or_insert(format!("{} holds other processes", parent.0.display()));
                return Ok(());
            }
        }
        for controller in missing.iter() {
            if let Err(error) = missing.only(|one| one == controller).enable_below(parent) {
                self.obstacle.get_or_insert(error.to_string());
            }
        }
        Ok(())
    }
}

fn private_name() -> String {
    format!("jobfence-run-{}-{:x}", getpid(), jiff::Timestamp::now().subsec_nanosecond())
}

fn holds_only_us(cgroup: &Cgroup) -> bool {
    cgroup.read("cgroup.procs").is_ok_and(|pids| pids == getpid().to_string())
}

fn own_cgroup(top: &Path) -> Option<Cgroup> {
    Cgroup::of_process(top, "self").ok().flatten()
}

/// Where an ordinary user may make cgroups, and start processes in them.
fn delegated_parent(top: &Path, name: &str) -> Option<Cgroup> {
    let writable = |cgroup: &Cgroup| {
        [cgroup.0.clone(), cgroup.0.join("cgroup.procs")]
            .iter()
            .all(|path| access(path, AccessFlags::W_OK).is_ok())
    };
    let own = own_cgroup(top)?;
    if writable(&own) && holds_only_us(&own) {
        return Some(own);
    }
    if let Some(scope) = join_user_scope(top, name).filter(writable) {
        return Some(scope);
    }
    let ancestors = own.0.ancestors().take_while(|path| path.starts_with(top));
    let ours: Vec<Cgroup> =
        ancestors.map(|path| Cgroup(path.to_owned())).filter(writable).collect();
    let can_have_controllers =
        |cgroup: &&Cgroup| cgroup.read("cgroup.procs").is_ok_and(|pids| pids.is_empty());
    ours.iter().find(can_have_controllers).or(ours.first()).cloned()
}

/// Asks the user's systemd, if there is one, to move us into a delegated scope.
/// A login session's cgroup belongs to root, so this is the only way to leave it.
fn join_user_scope(top: &Path, name: &str) -> Option<Cgroup> {
    let runtime = std::env::var_os("XDG_RUNTIME_DIR")
        .map_or_else(|| PathBuf::from(format!("/run/user/{}", geteuid())), PathBuf::from);
    if !runtime.join("bus").exists() {
        return None;
    }
    let unit = format!("{name}-{}.scope", getpid());
    let status = Command::new("busctl")
        .args([
            "--user",
            "--timeout=10",
            "call",
            "org.freedesktop.systemd1",
            "/org/freedesktop/systemd1",
        ])
        .args([
            "org.freedesktop.systemd1.Manager",
            "StartTransientUnit",
            "ssa(sv)a(sa(sv))",
            &unit,
            "fail",
        ])
        .args(["3", "PIDs", "au", "1", &getpid().to_string(), "Delegate", "b", "true"])
        .args(["CollectMode", "s", "inactive-or-failed", "0"])
        .env("XDG_RUNTIME_DIR", runtime)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status();
    // The call only queues the move.
    let deadline = Instant::now() + Duration::from_secs(10);
    while status.as_ref().is_ok_and(|status| status.success()) && Instant::now() < deadline {
        if let Some(scope) = own_cgroup(top).filter(|own| own.0.ends_with(&unit)) {
            return Some(scope);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    None
}
