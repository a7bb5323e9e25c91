//! A job that has been validated, and not yet accepted.

use jobfence_runtime::launch::Account;
use jobfence_runtime::supervisor::Admitted;
use jobfence_types::{JobId, Report, Spec, TimeLimit};

/// A job spec that has not been accepted yet. The controller may change the spec, but not the account.
pub struct Submission {
    pub spec: Spec,
    /// Notes to add to the job's report.
    pub notes: Vec<String>,
    pub(super) account: Account,
    /// The digest of the spec as submitted, if it has an idempotency key.
    pub(super) digest: Option<Vec<u8>>,
}

impl Submission {
    pub(super) fn reopened(Admitted { spec, account, .. }: Admitted, job: &Report) -> Self {
        // These fields may have been changed during an earlier attempt, which updates only the report.
        let spec = Spec {
            time: Some(TimeLimit::from_seconds(job.requested.time_limit_seconds)),
            name: Some(job.name.clone()),
            comment: job.queue.comment.clone(),
            ..spec
        };
        Self { spec, notes: Vec::new(), account, digest: None }
    }

    pub fn account(&self) -> &Account {
        &self.account
    }
}

/// Jobs that have the same submission, as an array's tasks usually do.
pub struct Reopened {
    pub ids: Vec<JobId>,
    /// The first of them.
    pub job: Report,
    /// Their array indices.
    pub indices: Vec<u32>,
    pub submission: Submission,
}
