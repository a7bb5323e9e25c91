//! Cgroups that a container runtime has made, and that a job holds to its limit on GPU memory.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{OsText, Uid};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct BorrowedCgroup {
    /// The runtime's id for the container.
    pub id: String,
    /// `POD/CONTAINER`.
    pub name: String,
    pub path: OsText,
    /// The file that is told why the container was killed.
    pub termination_log: Option<OsText>,
    /// Whether its limits stand, so that it may start.
    pub is_fenced: bool,
}

/// A container that is about to start. Supervisors of earlier releases read it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub name: String,
    /// Its first process, which is in its cgroup and has run none of its code.
    pub pid: i32,
    pub termination_log: Option<OsText>,
    /// `None` if it cannot use MPS.
    pub mps_client: Option<MpsClient>,
}

/// What an MPS daemon must have in common with its clients.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MpsClient {
    pub uid: Uid,
    pub gid: u32,
    /// Where the node has the container's `/dev/shm`.
    pub shared_memory: OsText,
}
