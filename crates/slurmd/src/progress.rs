//! The in-memory state of a job's reconcile task, and when that task runs next.

use std::time::{Duration, Instant};

pub const MAX_RETRY: Duration = Duration::from_secs(5);

/// When the reconcile task runs again, unless it is woken earlier.
pub enum Next {
    After(Duration),
    OnJobEvent,
    /// The job waits for resources, so run on any change to the node.
    OnChange,
}

#[derive(Default)]
pub struct Progress {
    pub waiting_since: Option<Instant>,
    /// `Some` once the node has been asked to end the job. The value is whether that was an abort.
    pub ended: Option<bool>,
    /// When the job's tasks got SIGTSTP, during a suspension that has not frozen them yet.
    pub suspend_warned_at: Option<Instant>,
    /// When the job was first seen to have ended here without slurmctld having ended it.
    pub orphaned_at: Option<Instant>,
    /// The start of the first registration after `orphaned_at`.
    pub registered_at: Option<Instant>,
}
