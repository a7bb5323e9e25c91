//! The servers through which the ranks of an MPI program find each other.
//!
//! That of PMI-1 and PMI-2 runs in a step's relay on each node, as the user, and each task inherits a socket to it.
//! PMIx is in `pmix`.

mod abort;
mod commands;
mod loopback;
mod message;
pub mod pmix;
mod server;
mod store;
mod world;

pub use abort::{Abort, TaskEnd};
pub use loopback::accept_own;
pub use message::{Dialect, Message};
pub use server::{serve, socket_pair};
pub use world::{DESCRIPTOR, OneNode, OtherNodes, Pair, World};
