//! `doctor` and `verify`, which test what a host can enforce.

mod check_job;
mod commands;
mod doctor;
mod finding;
mod gpu_checks;
mod gpu_findings;
mod job_checks;
mod node_checks;
mod probe;
mod probe_actions;
mod rig;
mod slurm_findings;
mod verify;

pub use commands::{doctor, verify};
pub use doctor::shortfall;
pub use probe::{PROBE_ROLE, run_probe};
