//! Starting one process: its cgroup, identity, descriptors and program, and which of these failed.

mod account;
mod attach;
mod builder;
mod channel;
mod child;
mod command;
mod descriptors;
mod environment;
mod errand;
mod identity;
mod leader;
mod namespaces;
mod program;
mod ranks;
mod start;
mod terminal_name;

pub use account::{Account, Who};
pub use attach::{FromClient, Terminal, ToClient};
pub use builder::{Builder, Built};
pub use channel::Channel;
pub use child::create_output;
pub use command::{Command, Failure, Launch, Next, Redirects};
pub use descriptors::{Descriptors, MAX_FURTHER_DESCRIPTORS};
pub use environment::{Environment, Variable, set_variables, split_variable, text};
pub use errand::Errand;
pub use identity::{hard_limit, own_soft_limits, reset_oom_score};
pub use namespaces::Namespaces;
pub use ranks::{RANKS_ROLE, TASK_ROLE, become_task, lead_tasks};
pub use start::Launched;
