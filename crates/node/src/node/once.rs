//! Idempotency keys: a change to a job is applied once, however often its request is retried.

use crate::{Node, Outcomes, Result};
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
        let id = job.id;
        let change = |_| async move { Ok(Outcomes([(id, change.await)].into())) };
        self.once_each(vec![job.clone()], key, change).await?.of(id)
    }

    /// Runs `change` on those of the jobs that no request with this key has changed.
    pub async fn once_each<F: Future<Output = Result<Outcomes>>>(
        &self,
        jobs: Vec<Report>,
        key: Option<RequestKey>,
        change: impl FnOnce(Vec<Report>) -> F,
    ) -> Result<Outcomes> {
        let Some(key) = key else { return change(jobs).await };
        let (done, jobs): (Vec<_>, Vec<_>) =
            jobs.into_iter().partition(|job| job.has_applied(&key));
        let mut outcomes = Outcomes::default();
        if !jobs.is_empty() {
            outcomes = KEY.scope(key.clone(), change(jobs)).await?;
        }
        for job in done {
            outcomes.0.insert(job.id, self.report(job.id).await);
        }
        // The first request may have ended a job, whose last report has only now been journalled.
        let refused =
            Vec::from_iter(outcomes.0.iter().filter(|(_, it)| it.is_err()).map(|(id, _)| *id));
        if !refused.is_empty() {
            let mut again = self.last_known_all(refused).await?.0;
            again.retain(|_, job| job.as_ref().is_ok_and(|job| job.has_applied(&key)));
            outcomes.0.extend(again);
        }
        Ok(outcomes)
    }
}
