//! A job that has a supervisor, and how this daemon came to follow it.

use std::os::unix::net::UnixStream;

use super::state_dir::Attempt;

/// A started job to follow.
pub struct Started {
    pub attempt: Attempt,
    pub origin: Origin,
}

pub enum Origin {
    /// This daemon started the supervisor. Holds the open connection until `follow` takes it.
    Spawned(Option<UnixStream>),
    Adopted,
    AdoptedAfterReboot,
}
