//! PMIx. On each node a `server` process runs libpmix for the tasks, and the step's relay does the `exchange` with
//! the other nodes. libpmix is loaded only when a task connects, so a step that never does pays little.

mod exchange;
mod messages;
mod peers;
mod server;

pub use exchange::exchange;
pub use messages::{PeerMessage, decode};
pub use peers::{NoPeers, Transport};
pub use server::{DIRECTORY_VARIABLE, Endpoint, library_version, make_directory};
