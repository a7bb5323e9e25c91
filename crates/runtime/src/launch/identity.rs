//! Drops the supervisor's privileges in a job's process, and sets its rlimits.

use std::collections::BTreeMap;
use std::fs;
use std::io;

use caps::CapSet;
use nix::mount::{MsFlags, mount};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::unistd::geteuid;

use super::{Command, LaunchError};
use crate::fence;
use jobfence_sys as sys;
use jobfence_types::Rlimit;

const LIMITS: [(Rlimit, Resource); 10] = [
    (Rlimit::As, Resource::RLIMIT_AS),
    (Rlimit::Core, Resource::RLIMIT_CORE),
    (Rlimit::Cpu, Resource::RLIMIT_CPU),
    (Rlimit::Data, Resource::RLIMIT_DATA),
    (Rlimit::Fsize, Resource::RLIMIT_FSIZE),
    (Rlimit::Memlock, Resource::RLIMIT_MEMLOCK),
    (Rlimit::Nofile, Resource::RLIMIT_NOFILE),
    (Rlimit::Nproc, Resource::RLIMIT_NPROC),
    (Rlimit::Rss, Resource::RLIMIT_RSS),
    (Rlimit::Stack, Resource::RLIMIT_STACK),
];

pub(super) fn drop_privileges(command: &Command, in_cgroup: bool) -> Result<(), LaunchError> {
    reset_oom_score().map_err(LaunchError::of_node("write \"0\" to /proc/self/oom_score_adj"))?;
    let account = &command.account;
    if account.uid.0 == 0 {
        if in_cgroup {
            seal_cgroups()
                .map_err(LaunchError::of_node("make cgroups read-only for a job of root's"))?;
        }
        sys::deny_root_its_capabilities().map_err(LaunchError::of_node("set SECBIT_NOROOT"))?;
    }
    if command.assume_account {
        account
            .assume()
            .map_err(LaunchError::of_node(format_args!("become the user {}", account.name)))?;
        sys::link_user_keyring().map_err(LaunchError::of_node("link the user's keyring"))?;
    }
    // Emptying these two empties the effective and ambient sets too. The bounding set stays,
    // since Apptainer and fusermount are setuid.
    [CapSet::Inheritable, CapSet::Permitted]
        .into_iter()
        .try_for_each(|set| caps::clear(None, set))
        .map_err(LaunchError::of_node("drop capabilities"))
}

/// A child inherits the supervisor's OOM protection, which would make a job hang at its memory
/// limit. Written as root, 0 also becomes the lowest value that the job can choose.
pub fn reset_oom_score() -> io::Result<()> {
    match fs::write("/proc/self/oom_score_adj", "0") {
        // An unprivileged user whose session starts above 0 cannot go lower, and has no OOM protection to drop.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !geteuid().is_root() => {
            Ok(())
        }
        result => result,
    }
}

/// Remounts cgroups read-only. Root owns the cgroup files, so could change its limits without any capability.
fn seal_cgroups() -> nix::Result<()> {
    let Some(hierarchy) = fence::hierarchy_root() else { return Ok(()) };
    let none = None::<&str>;
    fence::leave_host_mounts()?;
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    mount(
        none,
        hierarchy,
        none,
        flags | MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC,
        none,
    )
}

pub(super) fn set_hard_limits(wanted: &BTreeMap<Rlimit, Option<u64>>) -> Result<(), LaunchError> {
    for (limit, resource) in LIMITS {
        if let Some(hard) = wanted.get(&limit).map(|hard| hard.unwrap_or(RLIM_INFINITY)) {
            getrlimit(resource)
                .and_then(|(soft, _)| setrlimit(resource, soft.min(hard), hard))
                .map_err(LaunchError::of_node(format_args!("set {resource:?}")))?;
        }
    }
    Ok(())
}

/// The submitter's values are untrusted, so each is capped at our own hard limit.
pub(super) fn set_soft_limits(wanted: &BTreeMap<Rlimit, Option<u64>>) -> Result<(), LaunchError> {
    for (limit, resource) in LIMITS {
        // Default to 1024, since the daemon raises its own open-file limit above what `select` can handle.
        let default = (limit == Rlimit::Nofile).then_some(Some(1024));
        if let Some(soft) = wanted.get(&limit).copied().or(default) {
            getrlimit(resource)
                .and_then(|(_, hard)| {
                    setrlimit(resource, soft.unwrap_or(RLIM_INFINITY).min(hard), hard)
                })
                .map_err(LaunchError::of_node(format_args!("set {resource:?}")))?;
        }
    }
    Ok(())
}

fn finite(limit: u64) -> Option<u64> {
    (limit != RLIM_INFINITY).then_some(limit)
}

pub fn own_soft_limits() -> nix::Result<BTreeMap<Rlimit, Option<u64>>> {
    LIMITS
        .into_iter()
        .map(|(limit, resource)| Ok((limit, finite(getrlimit(resource)?.0))))
        .collect()
}

/// The highest soft limit that a job started from this process can have; `None` is unlimited.
pub fn hard_limit(wanted: Rlimit) -> Option<u64> {
    let (_, resource) = LIMITS.into_iter().find(|(limit, _)| *limit == wanted)?;
    finite(getrlimit(resource).ok()?.1)
}
