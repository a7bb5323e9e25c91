//! `doctor` and `verify`, which test what a host can enforce.

mod check_job;
mod doctor;
mod finding;
mod gpu_checks;
mod gpu_findings;
mod job_checks;
mod node_checks;
mod probe;
mod probe_actions;
mod rig;
mod verify;

pub use doctor::{Diagnosis, diagnose, shortfall};
pub use finding::Grade;
pub use probe::{PROBE_ROLE, run_probe};
pub use verify::{Mark, Scoreboard, verify};
