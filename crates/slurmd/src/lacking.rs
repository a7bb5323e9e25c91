//! Detects launch options that this node does not support, and words the messages for the user.
//!
//! No message suggests dropping an option that the results depend on: without `--mpi` each rank
//! runs as rank 0 of its own world.

use jobfence_slurm_proto::wire::numbers::{NO_PROFILE, NONE, launch_flag, memory_bind, mpi};
use jobfence_slurm_proto::wire::{BatchLaunch, StepLaunch};

const MPI: &str = "this node serves only PMI and PMIx; use a node that runs slurmd";
const STEP_MANAGER: &str = "this node has no step manager; use a node that runs slurmd";

pub fn for_batch(message: &BatchLaunch) -> Option<&'static str> {
    // With a step manager the script would run, but each `srun` in it would fail.
    message
        .env
        .iter()
        .any(|entry| entry.bytes().starts_with(b"SLURM_STEPMGR="))
        .then_some(STEP_MANAGER)
}

pub fn for_step(message: &StepLaunch) -> Option<&'static str> {
    let has = |bits| message.flags & bits != 0;
    let is_served = mpi::NONE.contains(&message.mpi)
        || message.mpi == mpi::PMI2
        || mpi::PMIX.contains(&message.mpi);
    let features = [
        (!is_served, MPI),
        (message.for_step_manager != 0 || !message.step_manager.is_empty(), STEP_MANAGER),
        (
            has(launch_flag::NO_ALLOCATION),
            "this node runs nothing without an allocation; leave out --no-allocate",
        ),
    ];
    features.into_iter().find_map(|(is_asked, why)| is_asked.then_some(why))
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
