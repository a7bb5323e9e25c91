//! Acts on what a step's client or relay sends, and on its going away.

use std::time::Instant;

use super::job::Job;
use super::signals::TermReason;
use super::steps::connection;
use super::verdict::Failure;
use crate::launch::FromClient;
use jobfence_types::StepId;

const STEP_LOST_CLIENT: &str = "the step was cancelled because its client went away";

pub fn read_client(job: &mut Job, id: StepId) -> anyhow::Result<()> {
    let Some(step) = job.steps.get(id) else { return Ok(()) };
    let (mut messages, is_lent) = (Vec::new(), step.has_lent_client());
    let lost = step.client.take_if(|it| is_lent || connection::read(it, &mut messages).is_err());
    let mut signals = Vec::new();
    for message in messages {
        let (FromClient::Signal { signal } | FromClient::Typed { signal }) = message else {
            continue;
        };
        step.status.interrupt =
            Some(signal).filter(|it| it.is_interrupt()).or(step.status.interrupt);
        step.leftovers.is_cut_short |=
            step.are_tasks_over() && matches!(signal.0, libc::SIGINT | libc::SIGQUIT);
        step.is_hurried |= step.are_tasks_over() && signal.is_interrupt();
        // A terminal sends a key's signal by itself, if it is a task's controlling terminal.
        if matches!(message, FromClient::Signal { .. }) || !step.has_terminal() {
            signals.push(signal);
        }
    }
    let (is_lost, ends_job) = (lost.is_some() && !step.has_finished(), step.ends_job);
    for signal in signals {
        job.signals.pass_on(&job.cx, &mut job.steps, id, signal)?;
    }
    let why = "the job was cancelled because its client went away";
    match (is_lost, ends_job) {
        (false, _) => Ok(()),
        (true, true) => job.terminate(&Failure::Cancel(why.to_owned()), why),
        (true, false) => {
            job.end_step(id, &Failure::Cancel(STEP_LOST_CLIENT.to_owned()), None, true)
        }
    }
}

pub fn read_relay(job: &mut Job, id: StepId, index: u32) -> anyhow::Result<()> {
    let Some(step) = job.steps.get(id) else { return Ok(()) };
    let Some(task) = step.tasks.iter_mut().find(|task| task.index == index) else { return Ok(()) };
    let (mut messages, is_lent) = (Vec::new(), task.has_lent_relay());
    let lost =
        task.relay_connection.take_if(|it| is_lent || connection::read(it, &mut messages).is_err());
    for message in messages {
        if let FromClient::Signal { signal } = message {
            task.signal(true, signal)?;
        }
    }
    // A task that is still starting notices the lost relay itself, and reports a better reason.
    let runs = task.launched.task_pid.is_some() && !task.is_over();
    if !(lost.is_some() && runs && step.relay.as_ref().is_some_and(|relay| relay.is_needed)) {
        return Ok(());
    }
    let failure = Failure::Cancel(STEP_LOST_CLIENT.to_owned());
    task.status.record_failure(failure.clone());
    step.status.record_failure(failure);
    task.kill_at.get_or_insert(Instant::now() + job.cx.run.kill_wait.0);
    let scope = task.scope;
    job.send_term(scope, TermReason::Ending)
}
