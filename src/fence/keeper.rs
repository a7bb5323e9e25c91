//! The cgroup that systemd delegates to the keeper unit, where jobs outlive the daemon's own unit.

use std::path::Path;

use super::cgroup::{Cgroup, Result};
use super::controllers::{Controller, Controllers};

const UNIT_CGROUP: &str = "system.slice/jobfence-keeper.service";

/// Where root makes the cgroup `name`: in the keeper's if that runs, or else at the top.
pub fn parent_for(top: &Path, name: &str) -> Result<Cgroup> {
    let (top, keeper) = (Cgroup(top.to_owned()), Cgroup(top.join(UNIT_CGROUP)));
    // A daemon from before the keeper has left jobs there, and they cannot be moved.
    if top.has(name) || !keeper.has("cgroup.procs") {
        return Ok(top);
    }
    // A cgroup that hands down controllers may hold no process itself.
    let leaf = keeper.child("keeper");
    for pid in keeper.read("cgroup.procs")?.lines() {
        leaf.ensure()?;
        leaf.write("cgroup.procs", pid)?;
    }
    Ok(keeper)
}

/// systemd delegates neither of the controllers in which NVIDIA's driver keeps its limit, and leaves
/// them alone once they are enabled.
pub fn hand_down_gpu_controllers(top: &Path, keeper: &Cgroup) -> Result<()> {
    let mut above: Vec<&Path> =
        keeper.0.ancestors().skip(1).filter(|it| it.starts_with(top)).collect();
    while let Some(path) = above.pop() {
        let cgroup = Cgroup(path.to_owned());
        Controllers::listed(&cgroup, "cgroup.controllers")?
            .only(|one| Controller::FOR_GPU_MEMORY.contains(&one))
            .enable_below(&cgroup)?;
    }
    Ok(())
}
