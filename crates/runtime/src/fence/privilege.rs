//! What this process is allowed to do.

use nix::unistd::geteuid;

/// Whether this process may make namespaces and mounts.
pub fn can_mount() -> bool {
    let has_power = caps::has_cap(None, caps::CapSet::Effective, caps::Capability::CAP_SYS_ADMIN);
    geteuid().is_root() && has_power.is_ok_and(|has| has)
}
