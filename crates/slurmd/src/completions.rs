//! Reports the end of each step to srun and slurmctld.

use super::agent::Agent;
use super::records::{Run, Slot};
use super::refusal::Refusal;
use super::relay::{Reader, Srun};
use super::wait_status::wait_status;
use jobfence_slurm_proto::wire::numbers::{code, kind, step};
use jobfence_slurm_proto::wire::{BatchComplete, Cancel, Launched, StepComplete, TasksExited};
use jobfence_types::{Cause, Report, State, StepId, StepReport, TasksReport, Uid, Verdict};

/// How a step ended, from the step's report or, failing that, from the job's.
struct Outcome<'a> {
    id: StepId,
    verdict: Verdict,
    report: Option<&'a StepReport>,
}

impl Outcome<'_> {
    fn tasks(&self) -> Option<&TasksReport> {
        self.report?.tasks.as_ref()
    }

    fn was_relayed(&self) -> bool {
        self.tasks().is_some_and(|tasks| tasks.was_relayed == Some(true))
    }

    fn lacked_stdio(&self) -> bool {
        self.verdict.cause == Some(Cause::Launch) && !self.was_relayed()
    }

    /// The error code if no task ran, unless the relay has already reported to srun.
    fn launch_failure(&self) -> Option<u32> {
        match self.verdict.cause {
            _ if self.was_relayed() => None,
            _ if self.lacked_stdio() => Some(code::NO_STDIO),
            _ if self.report.is_some_and(|report| report.pid.is_some()) => None,
            Some(Cause::Prolog) => Some(code::PROLOG_FAILED),
            _ => Some(code::CANNOT_EXECUTE),
        }
    }
}

impl Agent {
    pub async fn settle_steps(&self, slot: &Slot, run: &Run, job: &Report) -> anyhow::Result<()> {
        let mut outcomes = Vec::new();
        for &id in run.steps.keys() {
            match job.step(id) {
                Some(step) if step.pid.is_some() && !step.verdict.state.has_ended() => {
                    self.answer(slot, id, Ok(())).await;
                }
                // The node itself is ending the job. Wait, since slurmctld must first receive the reason and any drain.
                _ if job.verdict.state == State::Completing && run.ending.is_none() => {}
                Some(step) if step.verdict.state.has_ended() => {
                    outcomes.push(Outcome { id, verdict: step.verdict.clone(), report: Some(step) })
                }
                _ if job.verdict.state.has_ended() => {
                    let verdict = Verdict::ended(
                        job.verdict.cause.unwrap_or(Cause::NodeFault),
                        &*job.verdict.reason,
                    );
                    outcomes.push(Outcome { id, verdict, report: None });
                }
                _ => {}
            }
        }
        self.settle(slot, run, &outcomes).await
    }

    pub async fn refuse_step(
        &self,
        slot: &Slot,
        run: &Run,
        id: StepId,
        reason: String,
    ) -> anyhow::Result<()> {
        self.settle(
            slot,
            run,
            &[Outcome { id, verdict: Verdict::ended(Cause::Launch, reason), report: None }],
        )
        .await
    }

    /// Reports finished steps: to every srun first, since slurmctld may be down.
    async fn settle(&self, slot: &Slot, run: &Run, outcomes: &[Outcome<'_>]) -> anyhow::Result<()> {
        for outcome in outcomes {
            let Some(step) = run.steps.get(&outcome.id) else { continue };
            if let Some(srun) = &step.srun {
                self.tell_srun(slot, (srun, run.uid), &step.readers, outcome).await;
            }
        }
        for outcome in outcomes {
            let is_lost = self.report_to_slurmctld(slot.job, run, outcome).await?;
            let settled = |run: &mut Run| {
                run.remove_step(outcome.id);
                run.is_lost |= is_lost;
            };
            self.change_run(slot, settled).await;
        }
        Ok(())
    }

    /// Replies to srun's pending launch request. Returns false if no request is waiting.
    async fn answer(&self, slot: &Slot, id: StepId, answer: Result<(), Refusal>) -> bool {
        let asker = slot.entry.lock().await.launch_replies.remove(&id);
        asker.is_some_and(|asker| asker.send(answer).is_ok())
    }

    /// Sends the messages that the relay did not, or srun would wait for ever. Not retried, since srun may be gone.
    async fn tell_srun(
        &self,
        slot: &Slot,
        (srun, uid): (&Srun, Uid),
        readers: &[Reader],
        outcome: &Outcome<'_>,
    ) {
        let failure = outcome.launch_failure();
        let answer =
            failure.map_or(Ok(()), |code| Err(Refusal::new(code, &outcome.verdict.reason)));
        let is_refused = self.answer(slot, outcome.id, answer).await && failure.is_some();
        if !slot.entry.lock().await.told.insert(outcome.id) {
            return;
        }
        for Reader { srun, uid, .. } in
            readers.iter().filter(|it| it.uid != uid || !outcome.was_relayed()).cloned()
        {
            let (site, exited) = (
                self.settings.site(),
                TasksExited::new(srun.name(), wait_status(&outcome.verdict), srun.ranks.clone()),
            );
            // Most readers have gone long ago.
            tokio::spawn(async move {
                srun.tell(site.authenticator(), uid, kind::TASKS_EXITED, &exited).await
            });
        }
        if is_refused || outcome.was_relayed() {
            return;
        }
        let (site, srun, status) =
            (self.settings.site(), srun.clone(), wait_status(&outcome.verdict));
        tokio::spawn(async move {
            let launched = Launched::new(
                srun.name(),
                failure.unwrap_or(code::OK),
                &site.name,
                srun.ranks.clone(),
            );
            let mut told = srun.tell(site.authenticator(), uid, kind::LAUNCHED, &launched).await;
            if failure.is_none() && told.is_ok() {
                let exited = TasksExited::new(srun.name(), status, srun.ranks.clone());
                told = srun.tell(site.authenticator(), uid, kind::TASKS_EXITED, &exited).await;
            }
            told.inspect_err(|error| {
                tracing::debug!(job = srun.job, "srun is not told of its step's end: {error:#}")
            })
        });
    }

    /// Reports a step's end. Returns true if a node failure ended the batch script, which no message can express.
    async fn report_to_slurmctld(
        &self,
        job: u32,
        run: &Run,
        outcome: &Outcome<'_>,
    ) -> anyhow::Result<bool> {
        let is_unwanted = run.ending.as_ref().is_some_and(|ending| ending.is_abort);
        let Some(step) = run.steps.get(&outcome.id).filter(|_| !is_unwanted) else {
            return Ok(false);
        };
        let status =
            if outcome.lacked_stdio() { code::NO_STDIO } else { wait_status(&outcome.verdict) };
        let accounting = outcome.tasks().map(|tasks| self.accounting(tasks, run, Some(step)));
        let has_failed_here = outcome.verdict.state == State::NodeFail;
        match &step.srun {
            Some(srun) => {
                let status =
                    if has_failed_here { code::CANNOT_EXECUTE } else { srun.reported(status) };
                let (step, first, last) = (srun.name(), srun.node_index, srun.node_index);
                if srun.oom_kills_step && outcome.verdict.state == State::OutOfMemory {
                    self.tell(kind::CANCEL_STEP, &Cancel::after_oom_kill(srun.name())).await?;
                }
                self.report_step_end(&StepComplete {
                    step,
                    first,
                    last,
                    status,
                    accounting,
                    for_step_manager: 0,
                })
                .await?;
            }
            None if outcome.verdict.cause == Some(Cause::Prolog) => {}
            None if has_failed_here && run.ending.is_none() => return Ok(true),
            None => {
                let (uid, node) = (run.uid.0, (&self.settings.site().name).into());
                self.tell(
                    kind::BATCH_COMPLETE,
                    &BatchComplete {
                        accounting,
                        old_job: job,
                        job: run.name(job, step::BATCH),
                        status,
                        code: code::OK,
                        uid,
                        node,
                    },
                )
                .await?;
            }
        }
        Ok(false)
    }
}
