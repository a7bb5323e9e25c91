//! What the node remembers of its registrations with slurmctld.

use std::sync::Mutex;
use std::sync::atomic::AtomicI64;
use std::time::Instant;

use jiff::Timestamp;
use tokio::sync::Notify;

use jobfence_slurm_proto::wire::Resource;

pub struct Registrar {
    /// The cluster's TRES, from the reply to the last registration.
    pub resources: Mutex<Vec<Resource>>,
    /// The start time of the last registration that slurmctld answered.
    pub answered_at: Mutex<Option<Instant>>,
    pub wanted: Notify,
    /// When slurmctld last sent a request, in Unix seconds.
    pub last_request: AtomicI64,
    pub daemon_started: Timestamp,
}

impl Registrar {
    pub fn starting_now() -> Self {
        Self {
            resources: Mutex::new(Resource::standard()),
            answered_at: Mutex::default(),
            wanted: Notify::new(),
            last_request: AtomicI64::new(0),
            daemon_started: Timestamp::now(),
        }
    }
}
