//! The cgroup tree, a job's limits, and readings of what it uses.

mod capabilities;
mod cgroup;
mod controllers;
mod devices;
mod host;
mod job_fence;
mod limits;
mod memory_files;
mod meter;
mod oom;
mod plan;
mod processes;
mod site;
mod throttle;
mod tree;

pub use cgroup::{Error, hierarchy_root};
pub use controllers::Controller;
pub use host::{Core, Host};
pub use job_fence::{Fence, Scope};
pub use meter::{Breach, Meter};
pub use oom::{OomKill, OomWatch, open_kernel_log};
pub use plan::{FencePlan, MARKER_VARIABLE, MpsPlan};
pub use processes::Process;
pub use site::Site;
pub use throttle::Throttle;
pub use tree::Tree;
