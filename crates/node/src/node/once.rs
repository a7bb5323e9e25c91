//! Idempotency keys: a change to a job is applied once, however often its request is retried.

use crate::{Node, Result};
use jobfence_types::{Report, RequestKey};

tokio::task_local! {
    // A task-local, so that controllers need not pass the key as an argument.
    static KEY: RequestKey;
}

/// The idempotency key of the current request. A change that is not safe to repeat stores the key in the
/// job's report.
pub(super) fn current_key() -> Option<RequestKey> {
    KEY.try_with(RequestKey::clone).ok()
}

impl Node {
    /// Runs `change`, unless a request with this key has already changed the job.
    pub async fn once(
        &self,
        job: &Report,
        key: Option<RequestKey>,
        change: impl Future<Output = Result<Report>>,
    ) -> Result<Report> {
        let Some(key) = key else { return change.await };
        if job.has_applied(&key) {
            return self.report(job.id).await;
        }
        let error = match KEY.scope(key.clone(), change).await {
            Ok(changed) => return Ok(changed),
            Err(error) => error,
        };
        // The first request may have ended the job, whose last report has only now been journalled.
        let job = self.last_known(job.id).await?;
        if job.has_applied(&key) { Ok(job) } else { Err(error) }
    }
}
