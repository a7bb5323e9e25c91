//! Starting one process: its cgroup, identity, descriptors and program, and which of these failed.

mod account;
mod attach;
mod channel;
mod child;
mod errand;
mod identity;
mod leader;
mod program;
mod start;

pub use account::{Account, Who};
pub use attach::{FromClient, Terminal, ToClient};
pub use channel::Channel;
pub use errand::Errand;
pub use identity::{hard_limit, own_soft_limits};
pub use start::{Affinity, Command, Failure, Launch, Launched, Redirects};
