//! One job on this machine: its fence, its processes, the site's hooks, and the supervisor that runs it.

pub mod fence;
pub mod hooks;
pub mod launch;
mod relay;
pub mod supervisor;
