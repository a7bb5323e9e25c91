//! Confines the helper process, in case a script escapes from Lua.

use caps::CapSet;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::geteuid;

use super::super::protocol::Script;
use jobfence_runtime::launch::{Account, reset_oom_score};
use jobfence_sys as sys;
use jobfence_types::{Bytes, Uid};

/// A numeric id, since an NSS lookup can hang.
const NOBODY: u32 = 65534;
/// Allowance for memory outside Lua's heap: the program itself, and the list of jobs.
const OWN_MEMORY: Bytes = Bytes::mib(512);

/// Must be called before any thread is spawned, since some of these settings are per thread.
pub fn drop_privileges() -> anyhow::Result<()> {
    sys::Inherited::close_all()?;
    reset_oom_score()?;
    std::env::set_current_dir("/")?;
    if geteuid().is_root() {
        Account::of_process(None, Uid(NOBODY), NOBODY).assume()?;
    }
    caps::clear(None, CapSet::Inheritable)?;
    caps::clear(None, CapSet::Permitted)?;
    prctl::set_no_new_privs()?;
    // Other processes of the same user must not read a job's environment, or forge the verdict.
    Ok(prctl::set_dumpable(false)?)
}

/// After this call the helper can open no file or socket, and start no process or thread.
pub fn limit_resources(script: &Script) -> nix::Result<()> {
    let limits = [
        (Resource::RLIMIT_NOFILE, 0),
        (Resource::RLIMIT_NPROC, 0),
        (Resource::RLIMIT_FSIZE, 0),
        (Resource::RLIMIT_CORE, 0),
        // Doubled for allocator overhead, so that Lua's own limit, whose error names the line, is hit first.
        (Resource::RLIMIT_DATA, script.memory.0.saturating_mul(2).saturating_add(OWN_MEMORY.0)),
        (Resource::RLIMIT_CPU, script.timeout.0.as_secs() + 30),
    ];
    limits.into_iter().try_for_each(|(resource, wanted)| {
        let most = wanted.min(getrlimit(resource)?.1);
        setrlimit(resource, most, most)
    })
}
