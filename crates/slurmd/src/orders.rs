//! Executes on the node the requests from slurmctld that a job's record holds: start, suspend, resume and end.

use std::time::{Duration, Instant};

use super::agent::Agent;
use super::progress::{MAX_RETRY, Next, OVERDUE, Progress};
use super::records::{Ending, Run, Slot, task_set_entry};
use super::signals::cancel_notice;
use jobfence_node::{self as node, Wait};
use jobfence_types::{Cause, JobId, Reach, Report, Signal, State, StepId};

/// The delay between SIGTSTP and the freeze, as under slurmd. A program may use it to release a licence.
const SUSPEND_GRACE: Duration = Duration::from_secs(2);
/// How long a job that arrived before slurmctld knew of the drain waits for the fabric, which takes about a minute.
const FABRIC_TIMEOUT: Duration = Duration::from_secs(600);

impl Agent {
    pub async fn drive(
        &self,
        slot: &Slot,
        run: &Run,
        report: &Report,
        progress: &mut Progress,
    ) -> anyhow::Result<Next> {
        let id = report.id;
        if let Some(Ending { cause, reason, notice, is_abort }) = run.ending.clone() {
            if progress.ended != Some(is_abort) || report.allocation.is_none() {
                let node = &self.settings.site().name;
                let notices = run.steps.iter().filter_map(|(id, step)| {
                    Some((*id, cancel_notice(node, slot.job, step.number, notice.as_ref()?)))
                });
                self.node.end(id, cause, reason, !is_abort, notices.collect()).await?;
                progress.ended = Some(is_abort);
            }
            return Ok(Next::OnJobEvent);
        }
        if report.allocation.is_none() {
            return self.start(id, run, progress).await;
        }
        let task_sets: Vec<_> = slot
            .entry
            .lock()
            .await
            .task_sets
            .values()
            .filter(|task_set| run.steps.contains_key(&task_set.id))
            .cloned()
            .collect();
        let mut next = Next::OnJobEvent;
        for task_set in task_sets {
            let step = task_set.id;
            if step == StepId::MAIN
                && !run.is_interactive
                && report.step(step).is_none()
                && !self.may_start_script(slot, progress).await
            {
                next = Next::After(MAX_RETRY);
                continue;
            }
            match self.node.start_tasks(id, task_set, run.steps.keys().copied().collect()).await {
                Ok(_) => {
                    let mut entry = slot.entry.lock().await;
                    self.node
                        .set_controller_state(vec![task_set_entry(slot.job, step, None)?])
                        .await?;
                    entry.task_sets.remove(&step);
                }
                // The job is not running. When it ends, the step is reported with the job's verdict.
                Err(node::Error::Conflict(_))
                    if self.node.report(id).await?.verdict.state != State::Running =>
                {
                    return Ok(Next::After(MAX_RETRY));
                }
                Err(node::Error::Conflict(reason))
                    if run.steps.get(&step).is_some_and(|step| step.srun.is_some()) =>
                {
                    self.refuse_step(slot, run, step, reason).await?;
                }
                Err(error) => return Err(error.into()),
            }
        }
        let Some(suspends) = run.to_suspend else { return Ok(next) };
        if suspends {
            if progress.suspend_warned_at.is_none() {
                self.signal_each_step(id, run, Signal::TSTP).await?;
            }
            let waited = progress.suspend_warned_at.get_or_insert_with(Instant::now).elapsed();
            if let Some(left) = SUSPEND_GRACE.checked_sub(waited) {
                return Ok(Next::After(left));
            }
            self.node.suspend(id, true).await?;
        } else {
            self.node.resume(id, true).await?;
            self.signal_each_step(id, run, Signal::CONT).await?;
        }
        progress.suspend_warned_at = None;
        self.change_run(slot, |run| {
            run.to_suspend = run.to_suspend.filter(|wish| *wish != suspends)
        })
        .await;
        Ok(next)
    }

    /// slurmctld requeues a job whose launch it has had no answer to, even with `--no-requeue`, so the script would
    /// run twice. Where the answer was late, or a restart has come between, slurmctld first gets time to end the job.
    async fn may_start_script(&self, slot: &Slot, progress: &mut Progress) -> bool {
        let is_answered = slot.entry.lock().await.is_batch_answered.clone();
        if let Some(mut is_answered) = is_answered
            && is_answered.wait_for(|it| *it).await.is_ok()
        {
            return true;
        }
        progress.unanswered.known_for(&self.registrar) > Some(OVERDUE)
    }

    async fn signal_each_step(&self, id: JobId, run: &Run, signal: Signal) -> node::Result<()> {
        for &step in run.steps.keys() {
            match self.node.signal_tasks(id, step, signal, Reach::Step).await {
                // A step that is still starting has no process to signal.
                Ok(_) | Err(node::Error::Conflict(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Starts the job. The resources that Slurm allocated should be free; if they stay busy, the node is drained.
    async fn start(&self, id: JobId, run: &Run, progress: &mut Progress) -> anyhow::Result<Next> {
        let drains = self.node.status().await?.drains;
        let drain = drains
            .into_iter()
            .find(|drain| drain.cause.clears_itself() && drain.since.as_second() < run.start);
        let unsupported = self
            .settings
            .load_plugins()
            .await
            .failure()
            .or_else(|| self.settings.unsupported_setting());
        let reason = match unsupported.or(drain.map(|drain| drain.reason)) {
            Some(reason) => format!("the node is unfit: {reason}"),
            None => {
                let Some(wait) = self.node.start(id).await? else { return Ok(Next::OnJobEvent) };
                let timeout = match wait {
                    Wait::Fabric(_) => FABRIC_TIMEOUT,
                    Wait::GpuScan => self.settings.gpu_timeout * 2,
                    _ => self.settings.gpu_timeout,
                };
                if progress.waiting_since.get_or_insert_with(Instant::now).elapsed() < timeout {
                    return Ok(Next::OnChange);
                }
                let reason = wait.to_string().replacen("waits", "waited in vain", 1);
                self.drain_once(format!("for job {id}, {reason}")).await?;
                reason
            }
        };
        self.node.end(id, Some(Cause::NodeFault), reason, false, Vec::new()).await?;
        Ok(Next::OnJobEvent)
    }
}
