//! The commands: ours, and in `slurm` those that imitate Slurm's.

mod adopt;
mod advice;
mod args;
mod client;
mod dispatch;
mod ending;
mod figures;
mod foreground;
mod gpus;
mod http;
mod jobs;
mod logs;
mod manuals;
mod messages;
mod options;
mod outage;
mod policy;
mod queue_options;
mod relay;
mod render;
mod run;
mod running_slurmd;
mod show;
mod slurm;
mod slurmd;
mod standalone;
mod target;
mod top;
mod usage;
mod wait;

pub use dispatch::{HostCommands, run_subcommand};
pub use messages::{OWN_FAILURE, conclude, say};
pub use render::{Output, table};
pub use slurm::run_if_named as run_slurm_command;
pub use slurmd::SlurmdQuery;
