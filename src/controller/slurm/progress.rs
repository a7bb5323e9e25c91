//! What a job's task remembers between two looks, and when it looks next.

use std::time::{Duration, Instant};

pub const MAX_RETRY: Duration = Duration::from_secs(5);

/// When to look again, if nothing happens before.
pub enum Next {
    After(Duration),
    OnNews,
    /// The job waits for resources.
    OnChange,
}

#[derive(Default)]
pub struct Progress {
    pub waiting_since: Option<Instant>,
    /// Whether the node has had the order to end the job, and if so whether as an abort.
    pub ended: Option<bool>,
    /// When its tasks got SIGTSTP, for a suspension that has yet to freeze them.
    pub suspend_warned_at: Option<Instant>,
    /// When we saw it ended while the controller had not ended it.
    pub orphaned_at: Option<Instant>,
    /// The first registration after that.
    pub registered_at: Option<Instant>,
}
