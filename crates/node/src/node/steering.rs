//! Steering a job. Its supervisor does that if it has one, and the registry otherwise.

use super::Node;
use super::once::current_key;
use crate::{Error, Outcomes, Result};
use jobfence_runtime::supervisor::SupervisorRequest;
use jobfence_types::{Bytes, JobChange, JobId, Report, Signal, Steps, TimeLimit, Uid};

impl Node {
    /// The job with its usage at this moment, if its supervisor answers.
    pub async fn report(&self, id: JobId) -> Result<Report> {
        match self.request(id, SupervisorRequest::Report).await {
            Err(Error::Conflict(_) | Error::Unavailable(_)) => self.last_known(id).await,
            result => result,
        }
    }

    pub async fn signal(
        &self,
        id: JobId,
        signal: Signal,
        all: bool,
        steps: Option<Steps>,
    ) -> Result<Report> {
        let key = current_key();
        let request = match steps {
            Some(steps) => SupervisorRequest::SignalSteps { steps, signal, all, key },
            None => SupervisorRequest::Signal { signal, all, key },
        };
        self.request(id, request).await
    }

    pub async fn suspend(&self, id: JobId, by_admin: bool) -> Result<Report> {
        if !by_admin {
            self.with(move |registry| registry.check_owner_may_suspend(id)).await?;
        }
        self.request(id, SupervisorRequest::Suspend { by_admin }).await
    }

    pub async fn resume(&self, id: JobId, by_admin: bool) -> Result<Report> {
        self.request(id, SupervisorRequest::Resume { by_admin }).await
    }

    pub async fn set_time_limit(
        &self,
        id: JobId,
        limit: TimeLimit,
        may_raise: bool,
    ) -> Result<Report> {
        self.request(id, SupervisorRequest::SetTimeLimit { limit, may_raise }).await
    }

    /// Fails if the job holds more than that.
    pub async fn lower_memory(&self, id: JobId, limit: Bytes) -> Result<Report> {
        self.request(id, SupervisorRequest::LowerMemory { limit }).await
    }

    /// Changes the name and the comment of a started job. Ignores the other fields of `change`.
    pub async fn relabel(&self, id: JobId, change: &JobChange) -> Result<Report> {
        let (name, comment) = (change.name.clone(), change.comment.clone());
        self.request(id, SupervisorRequest::Relabel { name, comment }).await
    }

    pub async fn hold(&self, ids: Vec<JobId>, by_admin: bool) -> Result<Outcomes> {
        let key = current_key();
        self.with(move |registry| registry.hold(&ids, by_admin, key)).await
    }

    /// Releases held jobs into the queue.
    pub async fn release(&self, ids: Vec<JobId>, by_admin: bool) -> Result<Outcomes> {
        let key = current_key();
        self.with(move |registry| registry.release(&ids, by_admin, key)).await
    }

    /// Moves a process into the user's job. If no job is named, uses the newest running job that accepts it.
    pub async fn adopt(&self, uid: Uid, job: Option<JobId>, pid: i32) -> Result<Report> {
        if pid == nix::unistd::getpid().as_raw() {
            return Err(Error::Forbidden(format!("pid {pid} is the daemon")));
        }
        let ids = self.with(move |registry| match job {
            Some(id) if registry.report(id)?.uid == uid => Ok(vec![id]),
            Some(id) => Err(Error::Forbidden(format!("job {id} is another user's"))),
            None => Ok(registry.running_jobs_of(uid)),
        });
        let mut refusal = Error::Forbidden("the user has no running job on this node".to_owned());
        for id in ids.await? {
            match self.request(id, SupervisorRequest::Adopt { pid }).await {
                Ok(report) => {
                    tracing::info!(job = %id, user = report.user, pid, "adopted a login");
                    return Ok(report);
                }
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }
}
