//! The in-memory state of a job's reconcile task, and when that task runs next.

use std::time::{Duration, Instant};

use super::lock::lock;
use super::registrar::Registrar;

pub const MAX_RETRY: Duration = Duration::from_secs(5);
/// The time within which slurmctld ends a job that it knows has finished, or that it has given up.
pub const OVERDUE: Duration = Duration::from_secs(9);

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
    /// For a job that has ended here without slurmctld having ended it.
    pub orphaned: Inquiry,
    /// For a batch script whose launch slurmctld may not have had an answer to.
    pub unanswered: Inquiry,
}

/// Finds out whether slurmctld still wants a job here. If it does not, it ends the job after a registration.
#[derive(Default)]
pub struct Inquiry {
    began: Option<Instant>,
    /// The start of the first registration after `began`.
    registered_at: Option<Instant>,
}

impl Inquiry {
    /// The time since a registration told slurmctld of the job. Asks for one if none comes by itself.
    pub fn known_for(&mut self, registrar: &Registrar) -> Option<Duration> {
        let began = *self.began.get_or_insert_with(Instant::now);
        self.registered_at =
            self.registered_at.or(lock(&registrar.answered_at).filter(|at| *at > began));
        if self.registered_at.is_none() && began.elapsed() >= MAX_RETRY {
            registrar.wanted.notify_one();
        }
        self.registered_at.map(|at| at.elapsed())
    }
}
