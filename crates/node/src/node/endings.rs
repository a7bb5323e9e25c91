//! Releasing a job's resources, at its end or before.

use super::Node;
use super::once::current_key;
use crate::Result;
use jobfence_runtime::supervisor::SupervisorRequest;
use jobfence_types::{Cause, JobId, Report, RequeueMode, StepId, Uid};

impl Node {
    /// Ends the job; no `cause` means normal completion. Each notice is written to the stderr of its step.
    pub async fn end(
        &self,
        id: JobId,
        cause: Option<Cause>,
        reason: String,
        with_grace: bool,
        notices: Vec<(StepId, String)>,
    ) -> Result<Report> {
        self.request(id, SupervisorRequest::End { cause, reason, with_grace, notices }).await
    }

    /// Cancels a job. Also succeeds if the job has already ended.
    pub async fn cancel(&self, id: JobId, reason: String, by: Uid) -> Result<Report> {
        self.request(id, SupervisorRequest::Cancel { reason, by: Some(by) }).await
    }

    /// Cancels the jobs, the unstarted ones in one transaction. Tries all of them, and returns the first error.
    pub async fn cancel_all(&self, ids: Vec<JobId>, reason: String, by: Uid) -> Result<()> {
        let why = reason.clone();
        let started =
            self.with(move |registry| registry.cancel_all_unstarted(&ids, &why, Some(by)));
        let cancels = started.await?.into_iter().map(|id| self.cancel(id, reason.clone(), by));
        futures_util::future::join_all(cancels)
            .await
            .into_iter()
            .try_for_each(|done| done.map(drop))
    }

    /// Ends a job, unless it has started.
    pub async fn abandon(&self, id: JobId, cause: Cause, reason: String) -> Result<()> {
        self.with(move |registry| registry.end_all_unstarted(&[id], cause, &reason, None).map(drop))
            .await
    }

    /// Ends a running job's current attempt, and queues the job again.
    pub async fn requeue(
        &self,
        id: JobId,
        requeue_mode: RequeueMode,
        reason: String,
    ) -> Result<Report> {
        self.request(id, SupervisorRequest::Requeue { requeue_mode, reason, key: current_key() })
            .await
    }

    /// Like `requeue`, but a job that must not run again ends as PREEMPTED.
    pub async fn preempt(&self, id: JobId, reason: String) -> Result<Report> {
        self.end(id, Some(Cause::Preemption), reason, true, Vec::new()).await
    }
}
