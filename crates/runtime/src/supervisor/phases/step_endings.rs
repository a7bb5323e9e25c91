//! Ends each step in turn: its tasks, then their leftover processes, then its relay. Then judges it.

use std::time::{Duration, Instant};

use super::leftovers;
use crate::launch::{LaunchError, ToClient};
use crate::supervisor::context::KILL_TIMEOUT;
use crate::supervisor::job::Job;
use crate::supervisor::signals::TermReason;
use crate::supervisor::steps::{Stage, Step};
use crate::supervisor::verdict::Failure;
use jobfence_sys::Exit;
use jobfence_types::{Cause, Report, Signal, printable};

/// How long the relay of a step that was killed may take to pass on the last output.
pub const RELAY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for new readings from the GPU watcher after a step has failed.
const READING_TIMEOUT: Duration = Duration::from_secs(3);

pub fn advance(job: &mut Job, now: Instant) -> anyhow::Result<()> {
    let mut is_measured = false;
    for index in (0..job.steps.live.len()).rev() {
        let step = &job.steps.live[index];
        let is_running = !step.is_hurried && !step.are_tasks_over() && !job.steps.is_ending();
        if let Some(reason) =
            step.pmix.as_ref().filter(|_| is_running).and_then(|server| server.failure())
        {
            job.end_step(
                step.id,
                &Failure::Launch(LaunchError { reason, user_code: Some(1) }),
                None,
                false,
            )?;
        }
        for task in (0..job.steps.live[index].tasks.len()).rev() {
            if advance_task(job, (index, task), now)? {
                report_task_end(job, (index, task), &mut is_measured)?;
            }
        }
        let step = &job.steps.live[index];
        // The teardown clears up after the job's own command, unless a relay has to see its pipes close first.
        if step.is_waiting() || !step.tasks.is_empty() || step.ends_job && step.relay.is_none() {
            continue;
        }
        if clear_step(job, index, now)? && has_relay_exited(job, index, now)? {
            judge_and_remove(job, index)?;
        }
    }
    Ok(())
}

/// Kills a task whose time is up. Returns true once its end is to be reported.
fn advance_task(
    job: &mut Job,
    (index, task): (usize, usize),
    now: Instant,
) -> anyhow::Result<bool> {
    let is_job_ending = job.steps.ending.kill_at.is_some();
    let tasks = &mut job.steps.live[index].tasks;
    let (is_last, task) = (tasks.len() == 1, &mut tasks[task]);
    if task.is_over() {
        // The last task is held back while the step's leftover processes drain, so that a notice can still reach it.
        let drains = is_last && task.kill_at.is_none() && !is_job_ending;
        let is_held = task.awaits_epilog() || task.awaits_plugins;
        return Ok(!is_held && (!drains || leftovers::drain(job, index, now)?));
    }
    if task.kill_at.is_some_and(|at| now >= at)
        && (task.is_killed || job.mps.end_clients(&mut job.cx, task.scope))
    {
        task.is_killed = true;
        job.cx.fence.kill(task.scope)?;
        task.kill_strays()?;
    }
    Ok(false)
}

/// Reports a task's end to its relay. Its leftover processes are killed with its step.
fn report_task_end(
    job: &mut Job,
    (index, task): (usize, usize),
    is_measured: &mut bool,
) -> anyhow::Result<()> {
    job.check_oom()?;
    let step = &job.steps.live[index];
    // Only a failure's reason quotes the usage.
    if step.relay.is_some()
        && !step.tasks[task].status.is_success()
        && !std::mem::replace(is_measured, true)
    {
        job.update_usage()?;
    }
    let is_job_ending = job.steps.ending.kill_at.is_some();
    let step = &mut job.steps.live[index];
    let mut task = step.tasks.remove(task);
    if let Some(relay) = &task.relay_connection {
        let verdict = task.status.judge(step.name(), &job.cx.report).verdict;
        relay.offer(&ToClient::TaskEnded { verdict });
    }
    if let Some(relay) = step.relay.as_mut().filter(|_| step.tasks.is_empty()) {
        relay.last_connection = task.relay_connection.take();
    }
    let has_had_term =
        is_job_ending || step.kill_at.is_some() || job.signals.was_passed_term(step.id);
    let is_bad = task.status.exit != Some(Exit::Code(0));
    if is_bad && step.limits.kills_on_bad_exit && !has_had_term && !step.are_tasks_over() {
        step.record.is_exit_final = true;
        // The relay is not hurried: the output says why the task failed.
        step.kill_tasks_at(Instant::now() + job.cx.run.kill_wait.0);
        let scope = step.scope();
        job.send_term(scope, TermReason::Ending)?;
    }
    Ok(())
}

/// Kills the tasks' leftover processes, reads the step's usage, and removes its cgroup. Returns true once that is done.
fn clear_step(job: &mut Job, index: usize, now: Instant) -> anyhow::Result<bool> {
    let step = &mut job.steps.live[index];
    match step.stage {
        Stage::Cleared => return Ok(true),
        Stage::Clearing { .. } => {}
        _ => {
            let gpus = job.gpus.as_ref();
            gpus.filter(|_| step.status.exit != Some(Exit::Code(0))).inspect(|gpus| gpus.hurry());
            let gpu_readings = gpus.map_or(0, |gpus| gpus.readings);
            step.stage = Stage::Clearing { since: now, gpu_readings, killed_at: None };
        }
    }
    if !(kill_leftovers(job, index, now)?
        && has_fresh_gpu_readings(job, index, now)
        && is_pmix_server_gone(job, index)?)
    {
        return Ok(false);
    }
    job.check_oom()?;
    let step = &mut job.steps.live[index];
    let fault = job.gpus.as_ref().and_then(|gpus| gpus.fatal.clone());
    if let Some(reason) = fault.filter(|_| step.status.exit != Some(Exit::Code(0))) {
        step.status.record_failure(Failure::Gpu(reason));
    }
    step.read_usage(&job.cx.fence)?;
    step.stage = Stage::Cleared;
    step.disconnect_relay();
    if job.cx.fence.is_empty(step.scope())? {
        job.cx.fence.remove(step.scope())?;
    }
    Ok(true)
}

/// Kills once any grace period is over. Returns true when no process is left, or when they survive SIGKILL: the
/// step's end must still be reported, and the job's teardown deals with them.
fn kill_leftovers(job: &mut Job, index: usize, now: Instant) -> anyhow::Result<bool> {
    let job_kill_at = job.steps.ending.kill_at;
    let step = &mut job.steps.live[index];
    let (scope, kill_at) = (step.scope(), step.kill_at.or(job_kill_at));
    let Stage::Clearing { killed_at, .. } = &mut step.stage else { return Ok(true) };
    if job.cx.fence.is_empty(scope)? {
        return Ok(true);
    }
    if killed_at.is_some_and(|at| now >= at + KILL_TIMEOUT) {
        // The unkillable process holds the relay's pipes open, so make the relay's timeout apply.
        step.is_hurried = true;
        return Ok(true);
    }
    if kill_at.is_none_or(|at| now >= at)
        && (killed_at.is_some() || job.mps.end_clients(&mut job.cx, scope))
    {
        killed_at.get_or_insert(now);
        job.cx.fence.kill(scope)?;
    }
    Ok(false)
}

fn is_pmix_server_gone(job: &Job, index: usize) -> anyhow::Result<bool> {
    let Step { pmix: Some(server), stage: Stage::Clearing { since, .. }, .. } =
        &job.steps.live[index]
    else {
        return Ok(true);
    };
    server.is_gone(&job.cx, *since)
}

/// Whether the GPU readings are recent enough to show if a GPU fault made the step fail.
/// That takes two more readings, since the first may have begun before the failure.
fn has_fresh_gpu_readings(job: &Job, index: usize, now: Instant) -> bool {
    let Step { status, stage, .. } = &job.steps.live[index];
    let (Some(gpus), Stage::Clearing { since, gpu_readings, .. }) = (&job.gpus, stage) else {
        return true;
    };
    status.has_failure()
        || status.is_success()
        || gpus.fatal.is_some()
        || gpus.readings >= gpu_readings + 2
        || now >= *since + READING_TIMEOUT
}

/// A relay may wait for a slow reader only if the step is not being ended.
fn has_relay_exited(job: &mut Job, index: usize, now: Instant) -> anyhow::Result<bool> {
    let is_job_ending = job.steps.ending.kill_at.is_some();
    let step = &mut job.steps.live[index];
    let Some(relay) = step.relay.as_mut().filter(|relay| relay.is_running()) else {
        return Ok(true);
    };
    let is_hurried = is_job_ending
        || step.is_hurried
        || step.status.interrupt.is_some() && !step.status.is_success()
        || matches!(step.status.first_failure(), Some(Failure::Launch(_)));
    if is_hurried && now >= *relay.deadline.get_or_insert(now + RELAY_TIMEOUT) {
        relay.process.iter().try_for_each(|process| process.kill())?;
    }
    Ok(false)
}

/// Judges the step, and tells its client. The main step stays for the teardown, which first reads the job's final counters.
fn judge_and_remove(job: &mut Job, index: usize) -> anyhow::Result<()> {
    let step = &mut job.steps.live[index];
    record_relay_failure(step, &mut job.cx.report);
    if step.ends_job {
        return Ok(());
    }
    job.update_usage()?;
    let mut step = job.steps.live.remove(index);
    let ended = step.judge(&mut job.cx.report);
    // A client gets its step's report from us. The daemon needs it only for its log, or for a controller.
    let is_for_daemon = step.client.is_none() || ended.verdict.cause != Some(Cause::Exit);
    job.steps.note_ended(ended, &mut job.cx.report);
    job.list_steps();
    if is_for_daemon {
        job.publish();
    }
    step.tell_client_of_end(&job.cx.report);
    job.cx.fence.sessions.retain(|_, scope| scope.step() != Some(step.id));
    Ok(step.relay.iter().try_for_each(|relay| job.cx.fence.remove(relay.scope(step.id)))?)
}

fn record_relay_failure(step: &mut Step, job: &mut Report) {
    let Some(relay) = step.relay.as_ref().filter(|relay| !relay.has_succeeded()) else { return };
    let Some(process) = &relay.process else { return };
    let said = printable(process.output().trim_end().trim_start_matches("jobfence: "));
    let summary = format!("the relay of step {} {}", step.id, process.exit_summary());
    let exit = step.status.exit;
    let hides_the_loss =
        [Some(Exit::Code(0)), Some(Exit::Code(141)), Some(Exit::Signal(Signal(libc::SIGPIPE)))];
    match step.status.first_failure() {
        // Use the relay's error, since the tasks know only that their descriptors never arrived.
        Some(Failure::Launch(LaunchError { reason, user_code: Some(_) })) if !said.is_empty() => {
            *reason = said;
        }
        // Such a relay is killed with its job.
        Some(_) if relay.is_inside_job && said.is_empty() => {}
        None if relay.is_inside_job && hides_the_loss.contains(&exit) => {
            let reason = if said.is_empty() { format!("output was lost: {summary}") } else { said };
            step.status.record_failure(Failure::Launch(LaunchError { reason, user_code: Some(1) }));
        }
        _ => job.note(summary),
    }
}
