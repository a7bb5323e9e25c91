//! A job that has been validated, and not yet accepted.

use jobfence_runtime::launch::Account;
use jobfence_types::Spec;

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
    pub fn account(&self) -> &Account {
        &self.account
    }
}
