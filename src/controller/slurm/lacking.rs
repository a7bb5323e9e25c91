//! What a launch may ask for and this node does not have, in words for the user.

use super::wire::numbers::{NONE, launch_flag};
use super::wire::{BatchLaunch, Credential, StepLaunch, Text};

const X11: &str = "this node does not forward X11; leave out --x11";
const SPANK: &str = "this node loads no SPANK plugins; leave out their options";

fn first_asked(features: &[(bool, &'static str)]) -> Option<&'static str> {
    features.iter().find_map(|(is_asked, why)| is_asked.then_some(*why))
}

fn for_any(credential: &Credential, container: &Text, plugin_env: &[Text]) -> Option<&'static str> {
    first_asked(&[
        (credential.claims.x11 != 0, X11),
        (!container.is_empty(), "this node does not run OCI containers; leave out --container"),
        (!plugin_env.is_empty(), SPANK),
    ])
}

pub fn for_batch(message: &BatchLaunch) -> Option<&'static str> {
    for_any(&message.credential, &message.container, &message.plugin_env)
}

pub fn for_step(message: &StepLaunch) -> Option<&'static str> {
    let has = |bits| message.flags & bits != 0;
    for_any(&message.credential, &message.container, &message.plugin_env).or(first_asked(&[
        (message.mpi != NONE, "this node has neither PMI2 nor PMIx; use --mpi=none, or start MPI programs with mpirun"),
        (message.x11.flags != 0, X11),
        (!message.plugin_options.is_empty(), SPANK),
        (message.for_step_manager != 0 || !message.step_manager.is_empty(), "this node has no step manager; leave out --stepmgr"),
        (has(launch_flag::NO_ALLOCATION), "this node runs nothing without an allocation; leave out --no-allocate"),
        (has(launch_flag::DEBUGGER), "this node cannot hold tasks for a parallel debugger"),
    ]))
}
