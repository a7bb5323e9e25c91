//! The requests for a job that a controller has assigned.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use crate::supervisor::job::Job;
use crate::supervisor::signals::{TermReason, signal_all, signal_tasks};
use crate::supervisor::steps::Set;
use crate::supervisor::verdict::Failure;
use jobfence_types::{Bytes, Cause, Reach, Signal, StepId, TaskSet, TasksReport, check_path};

const MAX_CONCURRENT_SETS: usize = 1024;
const MAX_CONCURRENT_TASKS: usize = 4096;
/// Limit on the total size of the steps' environments, which we hold outside the job's memory limit.
const MAX_REQUEST_BYTES: Bytes = Bytes::mib(128);

pub fn queue_set(job: &mut Job, request: Box<TaskSet>, keep: Vec<StepId>) -> anyhow::Result<()> {
    ensure!(job.cx.report.requested.assigned, "no controller has assigned it");
    job.steps.awaited = keep;
    if job.steps.set(request.id).is_some()
        || job.steps.ended.iter().any(|step| step.id == request.id)
    {
        return Ok(());
    }
    ensure!(!job.steps.is_ending(), "the job is ending");
    let waiting = job.steps.sets.iter().filter_map(|set| set.waiting.as_deref()).chain([&*request]);
    let tasks = job.steps.others.len() + waiting.map(|set| set.tasks.len()).sum::<usize>();
    ensure!(
        job.steps.sets.len() < MAX_CONCURRENT_SETS && tasks <= MAX_CONCURRENT_TASKS,
        "a job may have {MAX_CONCURRENT_SETS} steps and {MAX_CONCURRENT_TASKS} tasks at once on a node"
    );
    if request.script.is_some() {
        // The job may have been assigned before its script arrived, so take its name and output paths now.
        let path = |index| {
            request.outputs.get(index).filter(|path| check_path("output", path).is_ok()).cloned()
        };
        (job.cx.report.name, job.cx.report.output, job.cx.report.error) =
            (request.name.clone(), path(0), path(1));
    }
    let set = Set::new(request);
    ensure!(
        job.steps.sets.iter().chain([&set]).map(|set| set.weight as u64).sum::<u64>()
            <= MAX_REQUEST_BYTES.0,
        "the environments of a job's steps may take {MAX_REQUEST_BYTES} together"
    );
    job.steps.sets.push(set);
    Ok(())
}

pub fn signal_set(job: &mut Job, id: StepId, signal: Signal, reach: Reach) -> anyhow::Result<()> {
    let Some(set) = job.steps.set(id) else { return Ok(()) };
    let scope = set.scope();
    ensure!(set.waiting.is_none(), "it is still starting");
    let reaches_all = job.cx.run.rules.signals_children
        || [Signal::KILL, Signal::STOP, Signal::CONT].contains(&signal);
    match reach {
        Reach::Step if reaches_all => signal_all(&job.cx, &mut job.steps, scope, signal),
        Reach::Group => {
            Ok(job.steps.tasks_of(id).try_for_each(|it| it.signal_main(true, signal))?)
        }
        Reach::Step | Reach::Main => {
            let origin = "sent by Slurm, for scancel or the job's own --signal";
            signal_tasks(
                &job.cx,
                &mut job.steps,
                |step| step.id == id && step.is_task(),
                signal,
                origin,
            )
        }
    }
}

pub fn end_set(
    job: &mut Job,
    id: StepId,
    failure: &Failure,
    notice: Option<String>,
    with_grace: bool,
) -> anyhow::Result<()> {
    job.check_oom()?;
    job.reap()?;
    let is_news =
        !job.steps.is_ending() && job.steps.set(id).is_some_and(|set| set.whole.kill_at.is_none());
    notice.filter(|_| is_news).into_iter().for_each(|text| job.steps.write_to_stderr(id, text));
    job.steps.fail_task_set(id, failure);
    let grace = if with_grace { job.cx.run.kill_wait.0 } else { Duration::ZERO };
    match job.steps.set_kill_deadline(id, Instant::now() + grace) {
        Some(scope) if with_grace && is_news => job.send_term(scope, TermReason::Ending),
        _ => Ok(()),
    }
}

pub fn measure_set(job: &mut Job, id: StepId) -> anyhow::Result<TasksReport> {
    let set =
        job.steps.sets.iter_mut().find(|set| set.whole.id == id).context("the step has ended")?;
    let pids = job.cx.fence.members(set.scope())?.into_iter().map(|pid| pid.as_raw()).collect();
    Ok(TasksReport { pids, ..set.meter.report(&job.cx.fence)? })
}

pub fn end_job(
    job: &mut Job,
    cause: Option<Cause>,
    reason: String,
    with_grace: bool,
    notices: Vec<(StepId, String)>,
) -> anyhow::Result<()> {
    if !job.steps.is_ending() {
        job.steps.is_released = cause.is_none();
        job.reap()?;
        notices.into_iter().for_each(|(id, text)| job.steps.write_to_stderr(id, text));
        job.terminate(&Failure::Ordered(cause.unwrap_or(Cause::Cancel), reason.clone()), &reason)?;
    }
    if !with_grace {
        (job.steps.main.kill_at, job.steps.is_killed_at_once) = (Some(Instant::now()), true);
    }
    Ok(())
}
