//! Runs one task for each job, which compares the job's record with the node's report and does what is left.
//! Every action is safe to repeat, so a restart needs no separate recovery.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::broadcast::error::RecvError;

use super::accounting;
use super::agent::Agent;
use super::progress::{Inquiry, MAX_RETRY, Next, OVERDUE, Progress};
use super::records::{Ending, Entry, Record, Run, Slot, task_set_entry};
use super::step_sockets::StepSockets;
use jobfence_node as node;
use jobfence_slurm_proto::wire::numbers::{NONE, code, kind, step};
use jobfence_slurm_proto::wire::{
    Cancel, EpilogComplete, JobComplete, JobName, Notify, PrologComplete, Requeue, StepComplete,
};
use jobfence_types::{Cause, JobId, Report, State, Verdict};

const MIN_RETRY: Duration = Duration::from_millis(250);
/// Like `OVERDUE`, for a job that registrations omit. slurmctld takes 20 s or more to notice that.
const LOSS_OVERDUE: Duration = Duration::from_secs(120);

impl Agent {
    pub async fn reconcile_jobs(self: &Arc<Self>) -> anyhow::Result<()> {
        let mut news = self.node.news();
        loop {
            for slot in self.jobs.take_unwatched() {
                tokio::spawn(self.clone().poll(slot));
            }
            let concerned = tokio::select! {
                () = self.jobs.grew.notified() => Vec::new(),
                heard = news.recv() => match heard {
                    Ok(id) => Vec::from_iter(u32::try_from(id.0).ok().and_then(|job| self.jobs.find(job))),
                    Err(RecvError::Lagged(_)) => self.jobs.all(),
                    Err(RecvError::Closed) => anyhow::bail!("the node has stopped"),
                },
            };
            concerned.iter().for_each(|slot| slot.wake.notify_one());
        }
    }

    async fn poll(self: Arc<Self>, slot: Arc<Slot>) {
        let (mut progress, mut retry, mut changes) =
            (Progress::default(), MIN_RETRY, self.node.changes());
        let mut sockets = StepSockets::default();
        loop {
            changes.mark_unchanged();
            let record = slot.entry.lock().await.record.clone();
            sockets.update(&self.node, &self.settings.site(), slot.job, record.run.as_ref());
            let next = match &record.run {
                // Boxed, since this task lives on for minutes after its job, and would keep that future's 8 KiB.
                Some(run) => Box::pin(self.advance(&slot, run, &mut progress)).await.map(Some),
                None => self.expire(&slot, &record).await,
            };
            let next = match next {
                Ok(None) => return,
                Ok(Some(next)) => {
                    retry = MIN_RETRY;
                    next
                }
                Err(error) => {
                    if retry == MIN_RETRY {
                        tracing::warn!(job = slot.job, "{error:#}; trying until it works");
                    }
                    retry = (retry * 2).min(MAX_RETRY);
                    Next::After(retry / 2)
                }
            };
            let pause = match next {
                Next::After(pause) => Some(pause),
                Next::OnChange => Some(MIN_RETRY),
                Next::OnJobEvent => None,
            };
            tokio::select! {
                () = slot.wake.notified() => {}
                Ok(()) = changes.changed(), if matches!(next, Next::OnChange) => {}
                () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
            }
        }
    }

    /// Removes a finished job's record once its credentials have expired. Returns `None` once it is removed.
    async fn expire(&self, slot: &Arc<Slot>, record: &Record) -> anyhow::Result<Option<Next>> {
        let lifetime = self.settings.site().replay_window();
        let left = |record: &Record| {
            u64::try_from(
                record.needed_until(lifetime).saturating_sub(Timestamp::now().as_second()),
            )
            .ok()
        };
        if let Some(seconds) = left(record) {
            return Ok(Some(Next::After(Duration::from_secs(seconds.min(3600) + 1))));
        }
        let mut entry = slot.entry.lock().await;
        if entry.record.run.is_none() && left(&entry.record).is_none() {
            let task_sets =
                entry.task_sets.keys().map(|step| task_set_entry(slot.job, *step, None));
            self.node
                .set_controller_state(
                    task_sets
                        .chain([Record::default().state_entry(slot.job)])
                        .collect::<Result<_, _>>()?,
                )
                .await?;
            *entry = Entry::default();
            if self.jobs.remove(slot) {
                return Ok(None);
            }
        }
        Ok(Some(Next::After(MAX_RETRY)))
    }

    async fn advance(
        &self,
        slot: &Slot,
        run: &Run,
        progress: &mut Progress,
    ) -> anyhow::Result<Next> {
        let report = match self.node.last_known(JobId(slot.job.into())).await {
            Err(node::Error::NoSuchJob(_)) => return self.forget(slot, run).await,
            found => found?,
        };
        let has_ended = report.verdict.state.has_ended();
        // Act on the node first, then report to slurmctld even if that failed.
        let driven = if has_ended {
            Ok(Next::OnJobEvent)
        } else {
            self.drive(slot, run, &report, progress).await
        };
        if has_ended {
            self.drain_for(&report).await?;
        }
        self.report_prolog(slot, run, &report).await?;
        let is_news = report
            .ended_at
            .is_some_and(|at| Timestamp::now().duration_since(at).unsigned_abs() < OVERDUE);
        if is_news
            && matches!(
                report.verdict.cause,
                Some(Cause::Prolog | Cause::Cancel | Cause::TimeLimit)
            )
        {
            self.requeue_or_cancel(slot, run, &report).await?;
        }
        if is_news && (!run.has_main_step || run.is_interactive) {
            self.end_everywhere(slot, run, &report).await?;
        }
        self.settle_steps(slot, run, &report).await?;
        match &run.ending {
            Some(ending) if has_ended && run.steps.is_empty() => {
                self.report_end(slot, run, ending, &report).await?;
                *progress = Progress::default();
            }
            None if has_ended && run.steps.is_empty() => {
                return self.handle_orphaned_job(slot, run, &report, progress).await;
            }
            _ => {}
        }
        driven
    }

    /// Handles a job that has ended here, but that slurmctld has not ended. slurmctld may have ended it while this
    /// node was unreachable, and even restarted it elsewhere. A registration reveals that, so it is tried first.
    async fn handle_orphaned_job(
        &self,
        slot: &Slot,
        run: &Run,
        report: &Report,
        progress: &mut Progress,
    ) -> anyhow::Result<Next> {
        let ignored_for = progress.orphaned.known_for(&self.registrar);
        if run.is_lost && ignored_for > Some(LOSS_OVERDUE) {
            progress.orphaned = Inquiry::default();
            self.change_run(slot, |run| run.is_lost = false).await;
        } else if run.is_lost {
            self.registrar.wanted.notify_one();
        } else if ignored_for > Some(OVERDUE) {
            self.requeue_or_cancel(slot, run, report).await?;
        }
        Ok(Next::After(MAX_RETRY))
    }

    /// Drops the run of a job that the journal has already pruned. The next registration informs slurmctld.
    async fn forget(&self, slot: &Slot, run: &Run) -> anyhow::Result<Next> {
        self.drop_run(slot, run).await;
        self.registrar.wanted.notify_one();
        Ok(Next::OnJobEvent)
    }

    async fn report_prolog(&self, slot: &Slot, run: &Run, report: &Report) -> anyhow::Result<()> {
        let Verdict { state, cause, .. } = report.verdict;
        if !run.owes_prolog || matches!(state, State::Pending | State::Completing) {
            return Ok(());
        }
        let code = if cause == Some(Cause::Prolog) { code::PROLOG_FAILED } else { code::OK };
        self.tell(
            kind::PROLOG_COMPLETE,
            &PrologComplete {
                job: JobName(run.name(slot.job, NONE)),
                node: (&self.settings.site().name).into(),
                code,
            },
        )
        .await?;
        self.change_run(slot, |run| run.owes_prolog = false).await;
        Ok(())
    }

    /// Asks slurmctld to requeue or cancel a job that has ended here, but that it still considers running.
    async fn requeue_or_cancel(
        &self,
        slot: &Slot,
        run: &Run,
        report: &Report,
    ) -> anyhow::Result<()> {
        let failed_prolog = report.verdict.cause == Some(Cause::Prolog);
        if run.is_given_up || run.ending.is_some() {
            return Ok(());
        }
        // An srun that receives the Prolog failure ends its job by itself.
        let has_srun = run.steps.values().any(|step| step.srun.is_some());
        let is_requeued = failed_prolog
            && !code::NOT_REQUEUED.contains(
                &self
                    .tell(kind::REQUEUE, &Requeue::after_failed_launch(run.name(slot.job, NONE)))
                    .await?,
            );
        if !(is_requeued || (failed_prolog && has_srun)) {
            self.tell(kind::CANCEL, &Cancel::of(run.name(slot.job, NONE))).await?;
        }
        self.change_run(slot, |run| run.is_given_up = true).await;
        Ok(())
    }

    /// Gives the whole job the state of its part on this node, which runs no script and which the node has ended.
    async fn end_everywhere(&self, slot: &Slot, run: &Run, report: &Report) -> anyhow::Result<()> {
        let Verdict { state, cause, reason, .. } = &report.verdict;
        let is_fault = *state == State::NodeFail;
        let has_overrun = *state == State::OutOfMemory || *cause == Some(Cause::ScratchLimit);
        if run.is_given_up
            || run.ending.is_some()
            || *cause == Some(Cause::Prolog)
            || !(is_fault || has_overrun)
        {
            return Ok(());
        }
        let (job, node) = (run.name(slot.job, NONE), &self.settings.site().name);
        let text = format!("the job has failed on {node}: {reason}").into();
        self.tell(kind::NOTIFY, &Notify { step: run.name(slot.job, step::BATCH), text }).await?;
        // No message gives one job NODE_FAIL. It is requeued as it would be for that, or else it has failed.
        if !is_fault || self.tell(kind::REQUEUE, &Requeue::of(job.clone())).await? != code::OK {
            let status = if *state == State::OutOfMemory { code::OUT_OF_MEMORY } else { 1 << 8 };
            self.tell(kind::JOB_COMPLETE, &JobComplete { job: JobName(job), status }).await?;
        }
        self.change_run(slot, |run| run.is_given_up = true).await;
        Ok(())
    }

    async fn report_end(
        &self,
        slot: &Slot,
        run: &Run,
        ending: &Ending,
        report: &Report,
    ) -> anyhow::Result<()> {
        if run.owes_extern_step && !ending.is_abort {
            let (step, first, last) =
                (run.name(slot.job, step::EXTERN), run.position, run.position);
            let accounting = Some(self.accounting(&accounting::logins(report), run, None));
            self.report_step_end(&StepComplete {
                step,
                first,
                last,
                accounting,
                ..StepComplete::default()
            })
            .await?;
        }
        if !ending.is_abort {
            // Always OK: a failed Epilog has already drained the node, with a better reason than a code would give.
            self.tell(
                kind::EPILOG_COMPLETE,
                &EpilogComplete {
                    job: JobName(run.name(slot.job, NONE)),
                    code: code::OK,
                    node: (&self.settings.site().name).into(),
                },
            )
            .await?;
        }
        self.drop_run(slot, run).await;
        Ok(())
    }

    async fn drop_run(&self, slot: &Slot, run: &Run) {
        if let Some(session) = &run.pam_session {
            session.close(slot.job, self.settings.site().message_timeout).await;
        }
        self.change_record(slot, |record| record.run = None).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A node that ends ten jobs a second has over a thousand of these.
    #[test]
    fn an_ended_jobs_task_is_small() {
        fn size_of_task<F>(_: impl Fn(Arc<Agent>, Arc<Slot>) -> F) -> usize {
            size_of::<F>()
        }
        let bytes = size_of_task(Agent::poll);
        assert!(bytes < 2048, "{bytes}");
    }
}
