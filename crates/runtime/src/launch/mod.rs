//! Starts one process with its cgroup, identity, descriptors and program, and reports which part failed.

mod account;
mod attach;
mod child;
mod command;
mod descriptors;
mod environment;
mod helper_process;
mod identity;
mod image;
mod namespace_helper;
mod namespaces;
mod program;
mod session_leader;
mod start;
mod terminal_name;

pub use account::{Account, Who};
pub use attach::{FromClient, Terminal, ToClient};
pub(crate) use child::redirect;
pub(crate) use command::Progress;
pub use command::{Command, Launch, LaunchError, Next, Redirects};
pub use descriptors::{
    Descriptors, MAX_FURTHER_DESCRIPTORS, create_output, open_input, open_output_pty,
};
pub(crate) use descriptors::{descriptor_named_by, path_here};
pub use environment::{Environment, Variable, set_variables, split_variable, text};
pub use helper_process::HelperProcess;
pub use identity::{hard_limit, own_soft_limits, reset_oom_score};
pub(crate) use image::container_wrapper;
pub use namespace_helper::{NamespaceHelper, NamespaceSetup};
pub use namespaces::Namespaces;
pub(crate) use program::copy_script;
pub use start::Launched;
