//! The program's internal roles. It runs itself, with a role as the first argument, for each helper process.

use std::ffi::OsString;

use jobfence_cli::{OWN_FAILURE, conclude};
use jobfence_gpu::{self as gpu, watcher};
use jobfence_local::policy;
use jobfence_node as node;
use jobfence_runtime::hooks;
use jobfence_runtime::supervisor::{self, fork_server};

use crate::check;

/// Runs the role that `args` name, and returns its exit status. `None` if they name no role.
pub fn run_if_named(args: &[OsString]) -> Option<u8> {
    let (result, failure_code) = match args {
        [role] if role.as_encoded_bytes() == supervisor::ROLE.to_bytes() => {
            (supervisor::main(jobfence_slurmd::relay).map(|()| 0), OWN_FAILURE)
        }
        [role] if role.as_encoded_bytes() == fork_server::ROLE.to_bytes() => {
            (fork_server::main(jobfence_slurmd::relay).map(|()| 0), OWN_FAILURE)
        }
        [role, who] if role == node::LOOKUP_ROLE => {
            (node::look_up_user(&who.to_string_lossy()).map(|()| 0), 1)
        }
        [role] if role.as_encoded_bytes() == watcher::ROLE.to_bytes() => {
            (watcher::watch().map(|()| 0), 1)
        }
        [role] if role.as_encoded_bytes() == hooks::ROLE.to_bytes() => {
            (hooks::run_as_role(), OWN_FAILURE)
        }
        [role] if role == hooks::PLUGIN_ROLE => (hooks::run_plugin().map(|()| 0), 1),
        [role] if role == policy::ROLE => (policy::run_as_role().map(|()| 0), 1),
        [role] if role == check::PROBE_ROLE => (check::run_probe(), OWN_FAILURE),
        [role, library, work] if role == gpu::ROLE => {
            (gpu::work_to_stdout(library, work).map(|()| 0), 1)
        }
        [role, socket, claim, nodes] if role == jobfence_kubernetes::HOOK_ROLE => {
            let [claim, nodes] = [claim, nodes].map(|text| text.to_string_lossy().into_owned());
            (jobfence_kubernetes::run_hook(socket.as_ref(), claim, nodes).map(|()| 0), 1)
        }
        _ => (jobfence_slurmd::run_role(args)?, 1),
    };
    Some(conclude(result, failure_code))
}
