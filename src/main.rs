//! jobfence runs jobs inside a cgroup v2 fence, and reports how they truly ended.
//!
//! This crate wires the others together. `docs/architecture.md` is the map.

mod check;
mod controller;
mod daemon;
mod detach;
mod log;
mod roles;
mod service;
mod slurmd_query;

use std::process::ExitCode;

use jobfence_cli::{HostCommands, run_slurm_command, run_subcommand};

const HOST_COMMANDS: HostCommands = HostCommands {
    daemon: daemon::run,
    slurmd_query: slurmd_query::answer,
    doctor: check::doctor,
    verify: check::verify,
};

fn main() -> ExitCode {
    let argv: Vec<_> = std::env::args_os().collect();
    let args = argv.get(1..).unwrap_or_default();
    let status = run_slurm_command(&argv).or_else(|| roles::run_if_named(args));
    ExitCode::from(status.unwrap_or_else(|| run_subcommand(args, &HOST_COMMANDS)))
}
