//! The wire format of Slurm's messages. Everything that depends on the protocol's version is in this module.

mod broadcast;
mod codec;
mod credential;
mod frame;
mod job;
mod node;
pub mod numbers;
mod pmi;
mod step;
#[cfg(any(test, feature = "testing"))]
pub mod trial;
mod version;

pub use broadcast::{BlockHead, BroadcastCredential, BroadcastGrant, FileBlock};
pub use codec::{
    Blob, CredType, Malformed, Reader, Rest, Runs, Short, Text, Wire, Writer, decode, encode,
};
pub use credential::{Credential, Grant, JobCredential, JobName, StepName, VersionedCredential};
pub use frame::{Address, Forwarding, Header, Relayed, Token};
pub use job::{
    Accounting, BatchComplete, BatchLaunch, Cancel, EndJob, EpilogComplete, Figures, JobComplete,
    JobOfPid, MemoryChange, MemoryChanged, MemoryUse, Notify, PrologComplete, PrologLaunch,
    Requeue, SignalStep, Suspend, X11, X11Tunnel,
};
pub use node::{
    ConfigFile, ConfigFiles, ConfigRequest, DaemonStatus, Energy, EnergyReply, GresList,
    GresRecord, NodeAddresses, NodeQuery, NodeState, NodeUpdate, Pong, PowerAction, Reboot,
    Registered, Registration, Resource,
};
pub use pmi::{FenceEntry, ForStep, Pairs, PmiMessage};
pub use step::{
    Attach, Attached, Greeting, LaunchAnswer, Launched, PacketHead, Pids, Statistics, StepComplete,
    StepLaunch, TasksExited,
};
pub use version::Version;
