//! The wire format of Slurm's messages. Everything that depends on the protocol's version is in this module.

mod codec;
mod credential;
mod frame;
mod job;
mod node;
pub mod numbers;
mod step;
#[cfg(any(test, feature = "testing"))]
pub mod trial;

pub use codec::{Blob, Malformed, Runs, Short, Text, Wire, decode, encode};
pub use credential::{Credential, Grant, JobCredential, StepName};
pub use frame::{Address, Header, Relayed};
pub use job::{
    Accounting, BatchComplete, BatchLaunch, Cancel, EndJob, EpilogComplete, Figures, Notify,
    PrologComplete, PrologLaunch, Requeue, SignalStep, Suspend,
};
pub use node::{
    EnergyReply, GresList, GresRecord, NodeQuery, NodeState, NodeUpdate, Pong, Registered,
    Registration, Resource,
};
pub use step::{
    Greeting, LaunchAnswer, Launched, PacketHead, Pids, Statistics, StepComplete, StepLaunch,
    TasksExited,
};

/// Protocol 42, of Slurm 24.11. The job messages in this module have this version's layout.
pub const VERSION: u16 = 42 << 8;
/// The version that slurmctld assumes for a node that never registered. Its housekeeping messages are the same.
pub const OLDEST_VERSION: u16 = 39 << 8;
pub const RELEASE: &str = "24.11";
