//! The requests with which a controller starts and steers the steps of a job that has no main step.

use std::time::Instant;

use anyhow::{Context, ensure};

use crate::supervisor::job::Job;
use crate::supervisor::signals::{signal_all, signal_tasks};
use crate::supervisor::steps::{MAX_CONCURRENT_TASKS, Stage, Step, task_set};
use crate::supervisor::verdict::Failure;
use jobfence_types::{Bytes, Cause, Reach, Signal, StepId, TaskSet, TasksReport, check_path};

const MAX_CONCURRENT_STEPS: usize = 1024;
/// Limit on the total size of the steps' environments, which we hold outside the job's memory limit.
const MAX_REQUEST_BYTES: Bytes = Bytes::mib(128);

pub fn queue(job: &mut Job, request: Box<TaskSet>, keep: Vec<StepId>) -> anyhow::Result<()> {
    ensure!(job.steps.main().is_none(), "no controller has assigned it");
    job.steps.awaited = keep;
    if job.steps.get(request.id).is_some() || job.steps.ended.iter().any(|it| it.id == request.id) {
        return Ok(());
    }
    ensure!(!job.steps.is_ending(), "the job is ending");
    let tasks = |step: &Step| match &step.stage {
        Stage::Waiting(Some(request)) => request.tasks.len(),
        _ => step.tasks.len(),
    };
    let tasks = job.steps.live.iter().map(tasks).sum::<usize>() + request.tasks.len();
    ensure!(
        job.steps.live.len() < MAX_CONCURRENT_STEPS && tasks <= MAX_CONCURRENT_TASKS,
        "a job may have {MAX_CONCURRENT_STEPS} steps and {MAX_CONCURRENT_TASKS} tasks at once on a node"
    );
    if request.script.is_some() {
        // The job may have been assigned before its script arrived, so take its name and output paths now.
        let path = |index| {
            request.outputs.get(index).filter(|path| check_path("output", path).is_ok()).cloned()
        };
        (job.cx.report.name, job.cx.report.output, job.cx.report.error) =
            (request.name.clone(), path(0), path(1));
    }
    let step = task_set::waiting(request);
    let weight: usize =
        job.steps.live.iter().chain([&step]).map(|step| step.record.request_bytes).sum();
    ensure!(
        weight as u64 <= MAX_REQUEST_BYTES.0,
        "the environments of a job's steps may take {MAX_REQUEST_BYTES} together"
    );
    job.steps.live.push(step);
    Ok(())
}

pub fn signal(job: &mut Job, id: StepId, signal: Signal, reach: Reach) -> anyhow::Result<()> {
    let Some(step) = job.steps.get(id) else { return Ok(()) };
    ensure!(!step.is_waiting(), "it is still starting");
    let scope = step.scope();
    let reaches_all = job.cx.run.rules.signals_children
        || [Signal::KILL, Signal::STOP, Signal::CONT].contains(&signal);
    match reach {
        Reach::Step if reaches_all => signal_all(&job.cx, &mut job.steps, scope, signal),
        Reach::Group => Ok(step.signal_groups(signal)?),
        Reach::Step | Reach::Main => {
            let origin = "sent by the scheduler, for scancel or the job's own --signal";
            signal_tasks(&mut job.steps, |step| step.id == id, signal, origin)
        }
    }
}

pub fn measure(job: &mut Job, id: StepId) -> anyhow::Result<TasksReport> {
    let step = job.steps.get(id).context("the step has ended")?;
    let pids = job.cx.fence.members(step.scope())?.into_iter().map(|pid| pid.as_raw()).collect();
    let meter = step.meter.as_mut().context("the step has no usage apart from its job's")?;
    let running =
        step.tasks.iter().filter_map(|task| Some((task.unreaped()?.as_raw(), task.index)));
    Ok(TasksReport { pids, task_pids: running.collect(), ..meter.report(&job.cx.fence)? })
}

pub fn lower_memory(job: &mut Job, limit: Bytes) -> anyhow::Result<()> {
    let present = job.cx.report.requested.memory_bytes;
    if limit == present {
        return Ok(());
    }
    ensure!(limit < present, "its memory limit of {present} cannot be raised");
    job.limits.meter.sample(&job.cx.fence)?;
    let held = job.limits.meter.held;
    ensure!(held < limit, "it holds {held}, and would be killed at a limit of {limit}");
    job.cx.fence.set_memory_limit(limit)?;
    job.cx.report.requested.memory_bytes = limit;
    job.cx.report.note(format!("its memory limit was lowered from {present} to {limit}"));
    job.publish();
    Ok(())
}

pub fn end_job(
    job: &mut Job,
    cause: Option<Cause>,
    reason: String,
    with_grace: bool,
    notices: Vec<(StepId, String)>,
) -> anyhow::Result<()> {
    if let (Some(cause @ Cause::Preemption), true, Some(_)) =
        (cause, with_grace, job.cx.run.warning)
    {
        job.reap()?;
        return if job.steps.is_ending() {
            Ok(())
        } else {
            job.terminate_after_warning(cause, reason)
        };
    }
    if !job.steps.is_ending() {
        job.steps.ending.is_released = cause.is_none();
        job.reap()?;
        for (id, text) in notices {
            if let Some(step) = job.steps.get(id) {
                step.tell(text);
            }
        }
        job.terminate(&Failure::Ordered(cause.unwrap_or(Cause::Cancel), reason.clone()), &reason)?;
    }
    if !with_grace {
        let ending = &mut job.steps.ending;
        (ending.kill_at, ending.is_killed_at_once) = (Some(Instant::now()), true);
    }
    Ok(())
}
