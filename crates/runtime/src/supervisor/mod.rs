//! The supervisor, which runs one job from start to end. It is a separate process, with
//! no async runtime, so that the job does not depend on the daemon.
//!
//! Start at `life`, which has the only loop. It advances the current one of the `phases`, and then polls
//! for `events`. Both act on the `job`, whose parts are the other modules. Inside the loop nothing waits: work that
//! takes time is a value that its owner polls on each pass.

mod clients;
mod clock;
mod containers;
mod context;
mod disk_watch;
mod driver_limit;
mod entry;
mod events;
pub mod fork_server;
#[cfg(test)]
mod formats;
mod full_disks;
mod gpu_monitor;
mod idleness;
mod isolation;
mod job;
mod life;
mod limits;
mod link;
mod mps;
mod notices;
mod outcome;
mod phases;
mod plan;
mod protocol;
mod readings;
mod repairs;
mod requests;
mod root_hook;
mod signals;
mod steps;
mod suspension;
mod terminal_notices;
mod time_limit;
mod tmpdir;
mod verdict;
mod warning;

pub use entry::main;
pub use outcome::{Outcome, OutcomeFile};
pub use plan::{Admitted, Handling, Plan, ROLE, Rules};
pub use protocol::{Envelope, Reply, SupervisorRequest, UsageSample};
pub use steps::{Relay, RelaySockets, container_variables};
