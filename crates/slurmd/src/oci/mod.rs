//! `--container`: runs each task in an OCI bundle, through the site's commands from `oci.conf`.
//!
//! The daemon only reads that file. All else is done in place of the task's command, as the user and inside the job.

mod bundle;
mod conf;
mod container;

pub use conf::Runtime;
pub use container::{Container, ROLE, run_as_role};
