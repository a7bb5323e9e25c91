//! The cgroups of containers, which their runtime makes and removes.

use anyhow::{Context, ensure};
use nix::unistd::Pid;

use super::FencePlan;
use super::cgroup::{Cgroup, Result, hierarchy_root};
use super::controllers::{Controller, Controllers};
use jobfence_types::{BorrowedCgroup, Container};

pub(super) fn cgroup(borrowed: &BorrowedCgroup) -> Cgroup {
    Cgroup(borrowed.path.as_path().to_owned())
}

pub fn has_processes(borrowed: &BorrowedCgroup) -> Result<bool> {
    cgroup(borrowed).is_populated()
}

/// Without each of these controllers that the job has, the driver would put its limit on an ancestor cgroup.
pub fn takes_driver_limit(borrowed: &BorrowedCgroup, plan: &FencePlan) -> Result<bool> {
    let present = Controllers::listed(&cgroup(borrowed), "cgroup.controllers")?;
    Ok(Controller::FOR_GPU_MEMORY.into_iter().all(|one| present.has(one) || !plan.has(one)))
}

/// Finds the container's cgroup. All that is in it may be killed.
pub fn borrow(container: &Container) -> anyhow::Result<BorrowedCgroup> {
    let top = hierarchy_root().context("there is no cgroup v2 hierarchy")?;
    let of = |pid: i32| {
        Cgroup::of_process(top, pid)?
            .with_context(|| format!("pid {pid} is outside our cgroup namespace"))
    };
    let (Cgroup(path), Cgroup(own)) = (of(container.pid)?, of(Pid::this().as_raw())?);
    // The pid could have been reused since the hook read it.
    let is_named = !container.id.is_empty() && path.to_string_lossy().contains(&container.id);
    ensure!(
        is_named && !own.starts_with(&path),
        "the container has no cgroup v2 of its own, but is in {}",
        path.display()
    );
    let Container { id, name, termination_log, .. } = container.clone();
    Ok(BorrowedCgroup { id, name, path: path.into(), termination_log, is_fenced: false })
}
