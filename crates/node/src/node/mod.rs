//! The handle through which controllers and the API reach the registry thread.
//!
//! A job goes through `allocation`, `steps`, `steering` and `endings`, whatever its controller.

mod allocation;
mod controllers;
mod endings;
mod events;
mod gpus;
mod once;
mod readings;
mod requests;
mod service;
mod site_hooks;
mod stall;
mod steering;
mod steps;
mod supervisors;

use std::sync::{Arc, mpsc};

use tokio::sync::{broadcast, oneshot, watch};

pub use events::Events;

use crate::accounts::Accounts;
use crate::journal::{AttemptFilter, Filter};
use crate::registry::Registry;
use crate::snapshot::JobsByGpu;
use crate::state_dir::StateDir;
use crate::status::Status;
use crate::time_share::QueuePermit;
use crate::{Error, Outcomes, Result};
use jobfence_types::{JobId, JobRef, JobResult, Report, Submitted, Uid};

type Work = Box<dyn FnOnce(&mut Registry) + Send>;

/// A handle to the node. Clones share it.
#[derive(Clone)]
pub struct Node {
    work: mpsc::Sender<Work>,
    changes: watch::Receiver<()>,
    news: broadcast::Sender<JobId>,
    health_wanted: watch::Sender<jobfence_runtime::launch::Environment>,
    is_stalled: watch::Sender<bool>,
    readings_renewed_at: Arc<tokio::sync::Mutex<Option<tokio::time::Instant>>>,
    accounts: Arc<Accounts>,
    state_dir: Arc<StateDir>,
}

impl Node {
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Registry) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let stopped = || Error::Unavailable("the node is shutting down".to_owned());
        let (answer, answered) = oneshot::channel();
        let turn = QueuePermit::take().await;
        let work = move |registry: &mut Registry| QueuePermit::spend(turn, || work(registry));
        // The change takes effect even if the caller has stopped waiting for the result.
        self.work
            .send(Box::new(move |registry| drop(answer.send(work(registry)))))
            .map_err(|_| stopped())?;
        answered.await.map_err(|_| stopped())?
    }

    /// Like `with`, for a change that cannot fail.
    async fn change(&self, change: impl FnOnce(&mut Registry) + Send + 'static) -> Result<()> {
        self.with(|registry| {
            change(registry);
            Ok(())
        })
        .await
    }

    /// A channel that is notified whenever a waiting job may have become able to start.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.clone()
    }

    pub async fn status(&self) -> Result<Status> {
        self.with(|registry| registry.status()).await
    }

    /// Stops starting jobs. With `is_down`, also ends the running jobs as NODE_FAIL.
    pub async fn drain(&self, by: Uid, reason: String, is_down: bool) -> Result<Status> {
        self.with(move |registry| {
            registry.drain(by, reason, is_down).and_then(|()| registry.status())
        })
        .await
    }

    /// Clears every drain.
    pub async fn undrain(&self, by: Uid) -> Result<Status> {
        self.with(move |registry| registry.resume(by).and_then(|()| registry.status())).await
    }

    pub async fn list(&self, filter: Filter) -> Result<Vec<Report>> {
        self.with(move |registry| registry.list(&filter)).await
    }

    /// The results of the jobs that match a job or array reference, by id. Unlike `list`, includes pruned jobs.
    pub async fn results(
        &self,
        name: JobRef,
        after: Option<JobId>,
        limit: usize,
    ) -> Result<Vec<JobResult>> {
        self.with(move |registry| registry.results(name, after, limit)).await
    }

    /// The attempts after which a job was queued again, each with its serial number.
    pub async fn attempts(&self, filter: AttemptFilter) -> Result<Vec<(u64, Report)>> {
        self.with(move |registry| registry.attempts(&filter)).await
    }

    /// What the job runs. `None` if that is no longer kept, or is its controller's to know.
    pub async fn submitted(&self, id: JobId) -> Result<Option<Submitted>> {
        self.with(move |registry| registry.submitted(id)).await
    }

    /// The latest report that the node has, without asking the supervisor.
    pub async fn last_known(&self, id: JobId) -> Result<Report> {
        self.with(move |registry| registry.report(id)).await
    }

    pub async fn last_known_all(&self, ids: Vec<JobId>) -> Result<Outcomes> {
        self.with(move |registry| Ok(registry.outcomes(ids))).await
    }

    /// The jobs on each GPU or slice. GPUs are numbered by NVML index.
    pub async fn jobs_by_gpu(&self) -> Result<JobsByGpu> {
        self.with(|registry| Ok(registry.jobs_by_gpu())).await
    }

    /// Why the node starts no jobs, or `None` if it does start them.
    pub async fn obstacle(&self) -> Result<Option<String>> {
        self.with(|registry| Ok(registry.start_blocker().map(|wait| wait.to_string()))).await
    }
}
