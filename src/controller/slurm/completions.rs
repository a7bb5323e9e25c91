//! Telling srun and the controller how each step has ended.

use super::accounting::{self, wait_status};
use super::agent::{Agent, lock};
use super::records::{Run, Slot, Step};
use super::relay::Srun;
use super::requests::Refusal;
use super::wire::numbers::{code, kind};
use super::wire::{BatchComplete, Launched, StepComplete, TasksExited};
use crate::job::{Cause, Report, State, StepId, StepReport, Verdict};

fn failure_code(verdict: &Verdict) -> u32 {
    match verdict.cause {
        Some(Cause::Prolog) => code::PROLOG_FAILED,
        Some(Cause::Launch) => code::NO_STDIO,
        _ => code::CANNOT_EXECUTE,
    }
}

impl Agent {
    pub async fn settle_steps(&self, slot: &Slot, run: &Run, job: &Report) -> anyhow::Result<()> {
        for &id in run.steps.keys() {
            match job.step(id) {
                Some(step) if step.pid.is_some() && !step.verdict.state.has_ended() => {
                    self.answer(slot, id, Ok(())).await;
                }
                // The node is ending the job by itself. The controller must first hear why, and of any drain.
                _ if job.verdict.state == State::Completing && run.ending.is_none() => {}
                Some(step) if step.verdict.state.has_ended() => {
                    self.settle_step(slot, run, id, &step.verdict, Some(step)).await?
                }
                _ if job.verdict.state.has_ended() => {
                    let verdict = Verdict::ended(
                        job.verdict.cause.unwrap_or(Cause::NodeFault),
                        &*job.verdict.reason,
                    );
                    self.settle_step(slot, run, id, &verdict, None).await?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// False if srun no longer waits for it.
    async fn answer(&self, slot: &Slot, id: StepId, answer: Result<(), Refusal>) -> bool {
        let asker = slot.entry.lock().await.askers.remove(&id);
        asker.is_some_and(|asker| asker.send(answer).is_ok())
    }

    pub async fn settle_step(
        &self,
        slot: &Slot,
        run: &Run,
        id: StepId,
        verdict: &Verdict,
        report: Option<&StepReport>,
    ) -> anyhow::Result<()> {
        let Some(step) = run.steps.get(&id) else { return Ok(()) };
        let tasks = report.and_then(|report| report.tasks.as_ref());
        let was_relayed = tasks.is_some_and(|tasks| tasks.was_relayed == Some(true));
        let lacked_stdio = verdict.cause == Some(Cause::Launch) && !was_relayed;
        let status = if lacked_stdio { code::NO_STDIO } else { wait_status(verdict) };
        let accounting = tasks.map(|tasks| accounting::record(tasks, step, &lock(&self.resources)));
        let is_wanted = !run.ending.as_ref().is_some_and(|ending| ending.is_abort);
        let has_failed_here = verdict.state == State::NodeFail;
        match step {
            Step { srun: Some(srun), .. } => {
                let has_started =
                    report.is_some_and(|report| report.pid.is_some()) && !lacked_stdio;
                let answer = if was_relayed || has_started {
                    Ok(())
                } else {
                    Err(Refusal::new(failure_code(verdict), &verdict.reason))
                };
                let is_refused = answer.is_err() & self.answer(slot, id, answer).await;
                if !was_relayed && !is_refused {
                    self.stand_in_for_relay(srun, run, verdict, has_started);
                }
                let status =
                    if has_failed_here { code::CANNOT_EXECUTE } else { srun.reported(status) };
                let (step, first, last) = (srun.name(), srun.node_index, srun.node_index);
                if is_wanted {
                    self.tell(
                        kind::STEP_COMPLETE,
                        &StepComplete {
                            step,
                            first,
                            last,
                            status,
                            accounting,
                            for_step_manager: 0,
                        },
                    )
                    .await?;
                }
            }
            _ if verdict.cause == Some(Cause::Prolog) || !is_wanted => {}
            _ if has_failed_here && run.ending.is_none() => {
                return Ok(self
                    .change_run(slot, |run| {
                        run.steps.remove(&id);
                        run.is_lost = true;
                    })
                    .await?);
            }
            _ => {
                let (job, uid, node) = (slot.job, run.uid.0, (&self.site().name).into());
                self.tell(
                    kind::BATCH_COMPLETE,
                    &BatchComplete { accounting, job, status, code: code::OK, uid, node },
                )
                .await?;
            }
        }
        Ok(self.change_run(slot, |run| drop(run.steps.remove(&id))).await?)
    }

    /// Else srun would wait for ever. It may have gone, so this is tried once, and holds up nothing.
    fn stand_in_for_relay(&self, srun: &Srun, run: &Run, verdict: &Verdict, has_started: bool) {
        let (site, srun, uid, status) = (self.site(), srun.clone(), run.uid, wait_status(verdict));
        let code = if has_started { code::OK } else { failure_code(verdict) };
        tokio::spawn(async move {
            let launched = Launched::new(srun.name(), code, &site.name, srun.ranks.clone());
            let mut told = srun.tell(&site.seal, uid, kind::LAUNCHED, &launched).await;
            if has_started && told.is_ok() {
                let exited = TasksExited::new(srun.name(), status, srun.ranks.clone());
                told = srun.tell(&site.seal, uid, kind::TASKS_EXITED, &exited).await;
            }
            told.inspect_err(|error| {
                tracing::debug!(job = srun.job, "srun is not told of its step's end: {error:#}")
            })
        });
    }
}
