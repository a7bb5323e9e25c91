//! Uses the cgroup that systemd delegates to `jobfence-keeper.service`, so that jobs outlive the daemon's unit.

use std::path::Path;

use super::cgroup::{Cgroup, Result};
use super::controllers::{Controller, Controllers};

const UNIT_CGROUP: &str = "system.slice/jobfence-keeper.service";

/// The parent in which root creates the cgroup `name`: the keeper's cgroup if that unit runs, or else `top`.
pub fn parent_for(top: &Path, name: &str) -> Result<Cgroup> {
    let (top, keeper) = (Cgroup(top.to_owned()), Cgroup(top.join(UNIT_CGROUP)));
    // If `name` exists at the top, a daemon that ran without the keeper left jobs there, which cannot be moved.
    if top.has(name) || !keeper.has("cgroup.procs") {
        return Ok(top);
    }
    // A cgroup that enables controllers for its children may hold no process itself.
    let leaf = keeper.child("keeper");
    for pid in keeper.read("cgroup.procs")?.lines() {
        leaf.ensure()?;
        leaf.write("cgroup.procs", pid)?;
    }
    Ok(keeper)
}

/// Enables `dmem` and `misc`, where NVIDIA's driver keeps its limit, in the keeper's ancestors. systemd
/// delegates neither controller, but does not disable them once they are enabled.
pub fn enable_gpu_controllers(top: &Path, keeper: &Cgroup) -> Result<()> {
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
