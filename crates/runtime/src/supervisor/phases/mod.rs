//! The phases of a job's life. Each `advance` does what it can without waiting, and says whether the phase is over.

pub mod cleanup;
mod containers;
mod leftovers;
mod running;
mod setup;
mod share_setup;
pub mod startup;
mod step_endings;
mod teardown;
mod teardown_wait;

pub use running::Running;
pub use setup::Setup;
pub use share_setup::ShareSetup;
pub use startup::Prolog;
pub use teardown::Teardown;
