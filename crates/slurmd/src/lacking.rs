//! Detects launch options that this node does not support, and words the messages for the user.
//!
//! No message suggests dropping an option that the results depend on: without `--mpi` each rank
//! runs as rank 0 of its own world, and without a container the command runs on the host's software.

use jobfence_slurm_proto::wire::numbers::{NO_PROFILE, NONE, launch_flag, memory_bind, mpi};
use jobfence_slurm_proto::wire::{BatchLaunch, Credential, StepLaunch, Text};

const X11: &str = "this node does not forward X11; use a node that runs slurmd";
const SPANK: &str = "this node loads no SPANK plugins, so it cannot obey their options; use a node that runs slurmd";
const CONTAINER: &str = "this node does not run OCI containers; use a node that runs slurmd";
const MPI: &str = "this node has no PMIx, which these MPI ranks need to find each other; use a node that runs slurmd, or --mpi=pmi2 if your MPI has it";
const STEP_MANAGER: &str = "this node has no step manager; use a node that runs slurmd";

fn first_asked(features: &[(bool, &'static str)]) -> Option<&'static str> {
    features.iter().find_map(|(is_asked, why)| is_asked.then_some(*why))
}

fn for_any(credential: &Credential, container: &Text, plugin_env: &[Text]) -> Option<&'static str> {
    first_asked(&[
        (credential.job_credential.x11 != 0, X11),
        (!container.is_empty(), CONTAINER),
        (!plugin_env.is_empty(), SPANK),
    ])
}

pub fn for_batch(message: &BatchLaunch) -> Option<&'static str> {
    // With a step manager the script would run, but each `srun` in it would fail.
    let has_step_manager =
        message.env.iter().any(|entry| entry.bytes().starts_with(b"SLURM_STEPMGR="));
    for_any(&message.credential.credential, &message.container, &message.plugin_env)
        .or(has_step_manager.then_some(STEP_MANAGER))
}

pub fn for_step(message: &StepLaunch) -> Option<&'static str> {
    let has = |bits| message.flags & bits != 0;
    for_any(&message.credential.credential, &message.container, &message.plugin_env).or(
        first_asked(&[
            (![NONE, mpi::PMI2].contains(&message.mpi), MPI),
            (message.x11.flags != 0, X11),
            (!message.plugin_options.is_empty(), SPANK),
            (message.for_step_manager != 0 || !message.step_manager.is_empty(), STEP_MANAGER),
            (
                has(launch_flag::NO_ALLOCATION),
                "this node runs nothing without an allocation; leave out --no-allocate",
            ),
            (has(launch_flag::DEBUGGER), "this node cannot hold tasks for a parallel debugger"),
        ]),
    )
}

/// A stderr line for each ignored option. These options affect a job's speed or measurement, not its results.
fn ignored(options: &[(bool, &str)], node: &str) -> Vec<String> {
    let asked = options.iter().filter(|(is_asked, _)| *is_asked);
    asked.map(|(_, option)| format!("jobfence: {option} has no effect on {node}")).collect()
}

/// Omits `--mem-bind`, `--cpu-freq` and `--gpu-freq`, which apply to the script's steps.
pub fn ignored_in_batch(message: &BatchLaunch, node: &str) -> Vec<String> {
    ignored(&[(message.profile > NO_PROFILE, "--profile")], node)
}

pub fn ignored_in_step(message: &StepLaunch, node: &str) -> Vec<String> {
    let options = [
        (message.memory_bind_flags & memory_bind::SORT != 0, "--mem-bind=sort"),
        (message.frequency.0.iter().any(|value| ![0, NONE].contains(value)), "--cpu-freq"),
        (!message.tres_frequency.is_empty(), "--gpu-freq"),
        (message.profile > NO_PROFILE, "--profile"),
    ];
    ignored(&options, node)
}
