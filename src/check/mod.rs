//! Finding out what a host can enforce.

mod culprit;
mod doctor;
mod drill_job;
mod finding;
mod gpu_drills;
mod gpu_findings;
mod job_drills;
mod misdeeds;
mod node_drills;
mod rig;
mod verify;

pub use culprit::{CULPRIT_ROLE, misbehave};
pub use doctor::{Diagnosis, diagnose, shortfall};
pub use finding::Grade;
pub use verify::{Mark, Scoreboard, verify};
