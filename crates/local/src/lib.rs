//! The built-in single-machine controller. `queue` makes the decisions, and this file executes them on the node.

mod changes;
mod intake;
mod mirror;
pub mod policy;
mod queue;
mod rules;
mod site_policy;

use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use tokio::sync::watch;

use jobfence_node::{
    self as node, Accepted, Caller, Controller, LicenceStatus, Node, Outcomes, QueueStatus, Wait,
};
use jobfence_types::config::{self, Config};
use jobfence_types::{JobChange, JobId, PendingReason, Report, RequeueMode, Spec};
use mirror::Mirror;
use policy::Policy;
use queue::{Move, Pool, Queue, Refusal, StartBlocker};

/// Some failures, such as a full disk, clear without any event.
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// Begin times are wall-clock times, and the clock may be changed during a sleep.
const MAX_SLEEP: Duration = Duration::from_secs(10);

pub struct Local {
    node: Node,
    config: watch::Sender<Arc<config::Queue>>,
    policy: watch::Sender<Option<Arc<Policy>>>,
    mirror: Arc<Mirror>,
}

/// Work left over from a scheduling pass.
#[derive(Default)]
struct PassLeftovers {
    /// Jobs to preempt, each with the job that preempts it.
    victims: Vec<(JobId, JobId)>,
    had_failure: bool,
}

impl Local {
    pub fn new(node: Node, config: config::Queue, policy: Option<Policy>) -> Self {
        Self {
            mirror: Arc::new(Mirror::new(node.clone(), config.clone())),
            node,
            config: watch::Sender::new(Arc::new(config)),
            policy: watch::Sender::new(policy.map(Arc::new)),
        }
    }

    fn config(&self) -> Arc<config::Queue> {
        self.config.borrow().clone()
    }

    fn policy(&self) -> Option<Arc<Policy>> {
        self.policy.borrow().clone()
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.mirror.queue()
    }

    async fn run_pass(&self, remains: &mut PassLeftovers) -> node::Result<()> {
        let mut moves = Vec::new();
        loop {
            self.mirror.catch_up().await?;
            let Some(next) = moves.pop().or_else(|| self.queue().next(Timestamp::now())) else {
                break;
            };
            match next {
                Move::Start(id) => {
                    let Some(wait) = self.node.start(id).await? else { continue };
                    if let Wait::Failure(error) = &wait {
                        tracing::error!(job = %id, "{error}");
                        remains.had_failure = true;
                    }
                    moves = self.queue().refused(id, wait.into(), Timestamp::now());
                }
                Move::Preempt { victim, by } => remains.victims.push((victim, by)),
                Move::Abandon { job, cause, reason } => {
                    self.node.abandon(job, cause, reason).await?
                }
            }
        }
        let refused = self.queue().refused_jobs();
        self.node.keep_slices_for(refused).await
    }

    async fn preempt(&self, victim: JobId, by: JobId) {
        tracing::info!(job = %victim, for_job = %by, "preempted");
        let reason = format!("the job was preempted by job {by}");
        if let Err(error) = self.node.preempt(victim, reason).await {
            tracing::warn!(job = %victim, "cannot preempt it: {error}");
            tokio::time::sleep(RETRY_AFTER_FAILURE).await;
            self.queue().stays(victim);
        }
    }
}

impl From<Wait> for Refusal {
    fn from(wait: Wait) -> Self {
        let blocker = match wait {
            Wait::Resources(_) => StartBlocker::Taken,
            Wait::GpuScan | Wait::SliceCreation => StartBlocker::Preparing,
            Wait::Withheld(_)
            | Wait::Fabric(_)
            | Wait::Ports(_)
            | Wait::Disk { .. }
            | Wait::Memory { .. } => StartBlocker::Withheld,
            Wait::Drained(_) | Wait::Health | Wait::Failure(_) => StartBlocker::Closed,
        };
        Self { blocker, reason: wait.to_string() }
    }
}

#[async_trait]
impl Controller for Local {
    async fn run(&self) -> anyhow::Result<()> {
        let mut changes = self.node.changes();
        if self.config().fair_share.is_some()
            && let Err(error) = self.mirror.start_over((*self.config()).clone()).await
        {
            tracing::error!("fair share starts with no past use: {error}");
        }
        // Preemptions run concurrently, so that a slow supervisor does not block the queue.
        let mut preemptions = FuturesUnordered::new();
        loop {
            changes.mark_unchanged();
            let mut remains = PassLeftovers::default();
            if let Err(error) = self.run_pass(&mut remains).await {
                tracing::error!("{error}");
                remains.had_failure = true;
            }
            preemptions
                .extend(remains.victims.into_iter().map(|(victim, by)| self.preempt(victim, by)));
            if remains.had_failure {
                tokio::time::sleep(RETRY_AFTER_FAILURE).await;
                self.queue().restart_pass();
                continue;
            }
            let due = self.queue().due().map(|at| at.duration_since(Timestamp::now()));
            let pause = due.map(|left| Duration::try_from(left).unwrap_or_default().min(MAX_SLEEP));
            tokio::select! {
                changed = changes.changed() => changed.context("the node has stopped")?,
                Some(()) = preemptions.next() => {}
                () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
            }
        }
    }

    async fn submit(&self, caller: Caller, spec: Spec, is_dry_run: bool) -> node::Result<Accepted> {
        self.submit_job(caller, spec, is_dry_run).await
    }

    async fn change(
        &self,
        caller: Caller,
        jobs: Vec<Report>,
        change: JobChange,
    ) -> node::Result<Outcomes> {
        self.alter(caller, jobs, change).await
    }

    async fn rerun(
        &self,
        caller: Caller,
        ids: Vec<JobId>,
        change: JobChange,
        mode: RequeueMode,
    ) -> node::Result<Outcomes> {
        self.rerun_jobs(caller, ids, change, mode).await
    }

    async fn reconfigure(&self, config: Config) -> anyhow::Result<Config> {
        self.mirror.start_over(config.queue.clone()).await?;
        self.config.send_replace(Arc::new(config.queue.clone()));
        let succeed = |new: Policy| Arc::new(new.with_locks_of(self.policy().as_deref()));
        self.policy.send_replace(Policy::configured(&config.policy).map(succeed));
        Ok(config)
    }

    async fn explain(&self, jobs: &mut [Report]) -> node::Result<()> {
        self.mirror.catch_up().await?;
        let (queue, now) = (self.queue(), Timestamp::now());
        let starts = queue.forecast(jobs.iter().map(|job| job.id), now);
        for job in jobs {
            job.pending_reason = queue.pending_reason(job, now).map(|found| PendingReason {
                expected_start: found.expected_start.or(starts.get(&job.id).copied()),
                ..found
            });
            if let Some(pending_reason) =
                job.pending_reason.as_ref().filter(|_| job.started_at.is_none())
            {
                job.verdict.reason.clone_from(&pending_reason.reason);
            }
        }
        Ok(())
    }

    fn queue_status(&self) -> Option<QueueStatus> {
        let licence = |(name, total): (&String, &u32)| {
            let used = self.queue().used(&Pool::Licence(name.clone()));
            (name.clone(), LicenceStatus { total: (*total).into(), used })
        };
        let config = self.config();
        Some(QueueStatus {
            default_partition: config.default_partition().to_owned(),
            partitions: config.partitions.clone(),
            max_array_size: config.max_array_size.get(),
            licenses: config.licenses.iter().map(licence).collect(),
        })
    }
}
