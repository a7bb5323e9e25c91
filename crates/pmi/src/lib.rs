//! A server of PMI-1 and PMI-2, through which the ranks of an MPI program find each other.
//!
//! One runs in a step's relay on each node, as the user. Each task inherits a socket to it.

mod commands;
mod message;
mod server;
mod store;
mod world;

pub use message::{Dialect, Message};
pub use server::{Abort, TaskEnd, serve, socket_pair};
pub use world::{DESCRIPTOR, OneNode, OtherNodes, Pair, World};
