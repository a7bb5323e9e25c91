//! Ends a step of several tasks once its tasks have ended: kills its leftovers, judges it, and waits for its relay.

use std::time::{Duration, Instant};

use crate::fence::Scope;
use crate::launch::LaunchError;
use crate::supervisor::context::KILL_TIMEOUT;
use crate::supervisor::job::Job;
use crate::supervisor::steps::Set;
use crate::supervisor::verdict::{Failure, shorten};
use jobfence_sys::Exit;
use jobfence_types::{TasksReport, printable};

/// How long the relay of a step that was killed may take to pass on the last output.
const RELAY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for new readings from the GPU watcher after a step has failed.
const READING_TIMEOUT: Duration = Duration::from_secs(3);

pub fn advance(job: &mut Job, now: Instant) -> anyhow::Result<()> {
    for index in (0..job.steps.sets.len()).rev() {
        let id = job.steps.sets[index].whole.id;
        if job.steps.sets[index].waiting.is_some() || job.steps.tasks_of(id).next().is_some() {
            continue;
        }
        if job.steps.sets[index].ending.is_none()
            && clear_set(job, index, now)?
            && has_fresh_gpu_readings(job, index, now)
        {
            judge_set(job, index)?;
        }
        if job.steps.sets[index].ending.is_some() && poll_relay_exit(job, index, now)? {
            retire_set(job, index)?;
        }
    }
    Ok(())
}

/// Kills the tasks' leftover processes, once any grace period is over. Returns true when none is left, or when
/// they survive SIGKILL: the step's end must still be reported, and the job's teardown deals with them.
fn clear_set(job: &mut Job, index: usize, now: Instant) -> anyhow::Result<bool> {
    let set = &mut job.steps.sets[index];
    let (emptied_at, _) = *set.emptied_at.get_or_insert_with(|| {
        let gpus = job.gpus.as_ref();
        gpus.filter(|_| set.whole.exit != Some(Exit::Code(0))).inspect(|gpus| gpus.hurry());
        (now, gpus.map_or(0, |gpus| gpus.readings))
    });
    let (scope, kill_at) = (
        set.scope(),
        set.whole.kill_at.or(job.steps.main.kill_at).map_or(emptied_at, |at| at.max(emptied_at)),
    );
    if job.cx.fence.is_empty(scope)? {
        return Ok(true);
    }
    if set.killed_at.is_some_and(|at| now >= at + KILL_TIMEOUT) {
        // The unkillable process holds the relay's pipes open, so make the relay's timeout apply.
        set.whole.kill_at = Some(kill_at);
        return Ok(true);
    }
    if now >= kill_at && (set.killed_at.is_some() || job.mps.end_clients(&mut job.cx, scope)) {
        set.killed_at.get_or_insert(now);
        job.cx.fence.kill(scope)?;
    }
    Ok(false)
}

/// Whether the GPU readings are recent enough to show if a GPU fault made the step fail.
/// That takes two more readings, since the first may have begun before the failure.
fn has_fresh_gpu_readings(job: &Job, index: usize, now: Instant) -> bool {
    let Set { whole, emptied_at, .. } = &job.steps.sets[index];
    let Some((gpus, (since, readings))) = job.gpus.as_ref().zip(*emptied_at) else {
        return true;
    };
    whole.has_failure()
        || whole.exit == Some(Exit::Code(0))
        || gpus.fatal.is_some()
        || gpus.readings >= readings + 2
        || now >= since + READING_TIMEOUT
}

fn judge_set(job: &mut Job, index: usize) -> anyhow::Result<()> {
    job.check_oom()?;
    let set = &mut job.steps.sets[index];
    let fault = job.gpus.as_ref().and_then(|gpus| gpus.fatal.clone());
    if let Some(reason) = fault.filter(|_| set.whole.exit != Some(Exit::Code(0))) {
        set.whole.record_failure(Failure::Gpu(reason));
    }
    let tasks = set.meter.report(&job.cx.fence)?;
    set.ending = Some(set.judge(tasks, &mut job.cx.report));
    set.emptied_at = None;
    if job.cx.fence.is_empty(set.scope())? {
        job.cx.fence.remove(set.scope())?;
    }
    Ok(())
}

/// Returns true once the relay has exited. It may wait for a slow reader only if the step is not being ended.
fn poll_relay_exit(job: &mut Job, index: usize, now: Instant) -> anyhow::Result<bool> {
    let set = &mut job.steps.sets[index];
    let Some(relay) = set.relay.as_ref().filter(|relay| relay.exit.is_none()) else {
        return Ok(true);
    };
    let has_failed = matches!(set.whole.first_failure(), Some(Failure::Launch(_)));
    if (has_failed || set.whole.kill_at.or(job.steps.main.kill_at).is_some())
        && now >= *set.relay_due.get_or_insert(now + RELAY_TIMEOUT)
    {
        relay.kill()?;
    }
    Ok(false)
}

fn retire_set(job: &mut Job, index: usize) -> anyhow::Result<()> {
    let Set { whole, relay, ending: Some(mut ended), .. } = job.steps.sets.remove(index) else {
        return Ok(());
    };
    let was_relayed = relay.as_ref().is_some_and(|relay| relay.exit == Some(Exit::Code(0)));
    ended.tasks =
        Some(TasksReport { was_relayed: Some(was_relayed), ..ended.tasks.unwrap_or_default() });
    if let Some(relay) = relay.filter(|_| !was_relayed) {
        let output = relay.output();
        let cause = output.trim_end().trim_start_matches("jobfence: ");
        match whole.first_failure() {
            // Use the relay's error, since the tasks know only that their descriptors never arrived.
            Some(Failure::Launch(LaunchError { user_code: Some(_), .. })) if !cause.is_empty() => {
                ended.verdict.reason = shorten(printable(cause));
            }
            _ => job.cx.report.note(format!(
                "the relay of step {} {}",
                ended.id,
                relay.exit_summary()
            )),
        }
    }
    job.steps.note_ended(ended, &mut job.cx.report);
    job.publish();
    Ok(job.cx.fence.remove(Scope::Relay(whole.id))?)
}
