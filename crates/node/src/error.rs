//! The errors with which the node rejects a request.

use std::fmt::Display;

use super::journal::damage;
use jobfence_types::{Invalid, JobId};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{0}")]
    Forbidden(String),
    #[error("there is no job {0}; it never existed, or is older than the journal keeps")]
    NoSuchJob(JobId),
    /// The request is not valid in the job's current state.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    CursorGone(String),
    #[error("{0}")]
    OverQuota(String),
    /// A failure of the node, not of the request. A retry may succeed.
    #[error("{0}")]
    Unavailable(String),
}

impl Error {
    pub fn unavailable<E: Display>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |cause| Self::Unavailable(format!("cannot {action}: {cause}"))
    }
}

impl From<rusqlite::Error> for Error {
    fn from(cause: rusqlite::Error) -> Self {
        if !damage::is_damage(&cause) {
            return Self::unavailable("use the journal")(cause);
        }
        let cause = damage::describe(&cause);
        damage::suspect(cause.clone());
        Self::Unavailable(format!(
            "the journal is damaged ({cause}); running jobs go on, and the daemon is about to replace it, so try again"
        ))
    }
}
