//! Hosts SPANK plugins, from our own declarations of the interface.
//!
//! Plugins keep their state in globals, so a process has one `Stack`, and so one `state` that answers their calls.

mod callback;
mod items;
mod options;
mod stack;
mod state;

pub use callback::Callback;
pub use items::{Job, Task};
pub use options::ensure_claimed;
pub use stack::{Announce, Stack};
pub use state::{Context, Environment};
