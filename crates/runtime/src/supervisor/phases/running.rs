//! The job runs: watches its limits, and starts and ends its steps.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::containers::Fencing;
use super::setup::Setup;
use super::{leftovers, step_endings};
use crate::fence::Scope;
use crate::launch::LaunchError;
use crate::supervisor::context::{Context, RECHECK};
use crate::supervisor::idleness::Change;
use crate::supervisor::isolation::Files;
use crate::supervisor::job::Job;
use crate::supervisor::signals::signal_tasks;
use crate::supervisor::steps::{
    Relay, Stage, Step, Steps, Task, connection, task_epilogs, task_set,
};
use crate::supervisor::terminal_notices::tell_terminals;
use crate::supervisor::time_limit;
use crate::supervisor::verdict::Failure;
use jobfence_types::{Cause, Report, State, StepId};

const LONG_WAIT: Duration = Duration::from_secs(6);
const MAX_WAIT: Duration = Duration::from_secs(3600);

pub struct Running {
    relay: Relay,
    is_launched: bool,
    /// With no id, a helper waits for the setup.
    first_step: Option<(Option<StepId>, FirstStep)>,
    fencing: Fencing,
}

/// What the first step of a job with no main step is waiting for.
enum FirstStep {
    Setup(Setup),
    /// The setup failed. The step fails once the namespace helper is gone, or at that deadline.
    Failed(LaunchError, Instant),
}

impl Running {
    pub fn new(relay: Relay) -> Self {
        Self { relay, is_launched: false, first_step: None, fencing: Fencing::Idle }
    }

    /// Returns true when all of the job's remaining processes must be killed.
    pub fn advance(&mut self, job: &mut Job) -> anyhow::Result<bool> {
        self.start_task_sets(job)?;
        self.fencing.advance(job)?;
        let now = Instant::now();
        let is_starting = job.steps.is_starting() || self.first_step.is_some();
        if !is_starting && !std::mem::replace(&mut self.is_launched, true) {
            job.cx.clock.start(now);
            measure_launch(job)?;
            job.limits.meter.delay_first_sample(&job.cx.fence, now);
        }
        keep_time(job, now)?;
        job.signals.advance(&job.cx, &job.steps, now)?;
        if let Some(failure) = watch_limits(job, now)? {
            job.steps.record_failure(&failure);
            return Ok(true);
        }
        watch_idleness(job, now)?;
        if job.readings.is_due(&job.cx, &job.limits, job.gpus.is_some(), now) {
            job.send_reading(now);
        }
        // One report for each, since the daemon logs the last note of a report.
        for repair in
            job.limits.repairs.advance(&mut job.cx, &job.steps, job.link.is_polled(), now)?
        {
            job.cx.report.limits_repaired = job.cx.report.limits_repaired.saturating_add(1);
            job.cx.report.note(repair);
            job.publish();
        }
        let has_grace_period = job.steps.ending.kill_at.is_some();
        if job.steps.is_ending() && !has_grace_period {
            job.cx.clock.stop(now);
        }
        // During a grace period, TaskEpilogs start only after the SIGKILL, which would otherwise hit them too.
        task_epilogs::advance(&mut job.cx, &mut job.steps, now, !has_grace_period)?;
        leftovers::bound(job, now)?;
        step_endings::advance(job, now)?;
        job.pending_steps.start_those_that_fit(&mut job.cx, &mut job.steps);
        if is_over(job, now)? {
            return Ok(true);
        }
        job.cx.wake_at(next_deadline(job, now));
        Ok(false)
    }

    /// Starts the task sets that a controller sent. The first decides which temporary directories stay shared with the host.
    fn start_task_sets(&mut self, job: &mut Job) -> anyhow::Result<()> {
        while self.advance_setup(job)? && !job.steps.is_ending() {
            let Some(step) = job.steps.live.iter_mut().find(|step| step.is_waiting()) else {
                if job.steps.helpers.need_setup(&job.cx) {
                    let (command, files) = (
                        job.cx.run.command.clone(),
                        Files { outputs: Vec::new(), inputs: Vec::new() },
                    );
                    self.first_step =
                        Some((None, FirstStep::Setup(Setup::begin(job, &command, &files)?)));
                    continue;
                }
                job.steps.helpers.start_all(&mut job.cx);
                break;
            };
            if let (Stage::Waiting(Some(request)), false) = (&step.stage, job.cx.is_set_up) {
                let (id, command) = (request.id, task_set::command_of(&job.cx, request));
                let files =
                    Files { outputs: request.outputs.clone(), inputs: request.inputs.clone() };
                self.first_step =
                    Some((Some(id), FirstStep::Setup(Setup::begin(job, &command, &files)?)));
                continue;
            }
            if job.cx.is_suspended() {
                break;
            }
            task_set::launch(&mut job.cx, step, self.relay);
            job.publish();
        }
        Ok(())
    }

    /// Returns true if no setup is in progress.
    fn advance_setup(&mut self, job: &mut Job) -> anyhow::Result<bool> {
        let Some((id, waiting)) = &mut self.first_step else { return Ok(true) };
        if let FirstStep::Setup(setup) = waiting {
            let is_abandoned =
                id.is_some_and(|id| job.steps.get(id).is_none_or(|step| !step.is_waiting()));
            match setup.advance(job, is_abandoned)? {
                None => return Ok(false),
                Some(Ok(())) => {}
                Some(Err(failure)) => *waiting = FirstStep::Failed(failure, job.isolation.stop()?),
            }
        }
        if let FirstStep::Failed(failure, deadline) = waiting {
            if !job.isolation.is_stopped(&mut job.cx, *deadline) {
                return Ok(false);
            }
            match *id {
                Some(id) => job.end_step(id, &Failure::Launch(failure.clone()), None, false)?,
                None => job.steps.helpers.clear(),
            }
        }
        self.first_step = None;
        Ok(true)
    }
}

fn measure_launch(job: &mut Job) -> anyhow::Result<()> {
    let Report { timings, started_at, usage, .. } = &mut job.cx.report;
    if job.cx.fence.can_be_read() {
        usage.launch_cpu_seconds =
            job.limits.meter.read_cpu(&job.cx.fence)?.as_micros() as f64 / 1e6;
    }
    if let Some(started_at) = started_at.filter(|_| !job.steps.status().has_failure()) {
        let all = jiff::Timestamp::now().duration_since(started_at).as_secs_f64();
        timings.launch_seconds = Some((all - timings.prolog_seconds.unwrap_or_default()).max(0.0));
    }
    Ok(())
}

fn keep_time(job: &mut Job, now: Instant) -> anyhow::Result<()> {
    job.warning.send_if_due(&job.cx, &mut job.steps, now)?;
    job.terminal_notices.tell_if_due(&job.cx, &job.steps, now)?;
    if let Some(ending) = job.warning.delayed.take_if(|it| now >= it.due || job.steps.is_ending())
        && !job.steps.is_ending()
    {
        job.terminate(&Failure::Ordered(ending.cause, ending.reason.clone()), &ending.reason)?;
    }
    let overdue =
        |step: &Step| Some((step.id, step.time_limit(&job.cx).filter(|it| now >= it.0)?.1));
    for (id, limit) in Vec::from_iter(job.steps.live.iter().filter_map(overdue)) {
        let reason = format!("the step reached its own {limit} time limit");
        if job.steps.get(id).is_some_and(|step| step.kill_at.is_none()) {
            let text = format!("{reason}; what still runs in {} is killed", job.cx.run.kill_wait);
            tell_terminals(&job.cx, &job.steps, Scope::Step(id), Some(id), &text)?;
        }
        job.end_step(id, &Failure::Ordered(Cause::TimeLimit, reason), None, true)?;
    }
    match time_limit::due(&job.cx, &job.steps) {
        // Its tasks ended in time, and only its TaskEpilogs or a slow reader hold it up.
        Some((due, _)) if now >= due && job.steps.main().is_some_and(Step::are_tasks_over) => {
            job.steps.main_mut().into_iter().for_each(|main| main.is_hurried = true);
            Ok(())
        }
        Some((due, limit)) if now >= due => {
            job.terminate(&Failure::TimeLimit(limit), "the job reached its time limit")
        }
        _ => Ok(()),
    }
}

/// Returns a failure if the job must be killed at once.
fn watch_limits(job: &mut Job, now: Instant) -> anyhow::Result<Option<Failure>> {
    job.watch_gpus(now)?;
    let on_gpu = job.gpus.as_mut().map(|gpus| gpus.charge(&job.cx.fence)).transpose()?.flatten();
    if let Some(breach) = job.limits.measure(&mut job.cx, &mut job.steps, now)?.or(on_gpu) {
        return Ok(Some(Failure::Breach(breach)));
    }
    let Some(tmpdir) = &mut job.tmpdir else { return Ok(None) };
    match tmpdir.watch.as_mut().filter(|watch| watch.is_due(now)) {
        Some(watch) => watch.check(&mut job.cx, &tmpdir.directory, job.limits.meter.cpu, now),
        None => Ok(None),
    }
}

fn idleness_due(job: &Job) -> Option<Instant> {
    job.idleness.due(&job.cx).filter(|_| !job.steps.is_ending() && job.warning.delayed.is_none())
}

fn watch_idleness(job: &mut Job, now: Instant) -> anyhow::Result<()> {
    if idleness_due(job).is_none_or(|due| now < due) {
        return Ok(());
    }
    job.update_usage()?;
    match job.idleness.check(&job.cx, job.gpus.as_ref(), now) {
        None => {}
        Some(Change::WorksAgain) => job.enter(State::Running, "the job is running"),
        Some(Change::Warn(warning)) => {
            job.enter(State::Running, warning.clone());
            if let Some(signal) = job.cx.run.rules.idle.signal {
                signal_tasks(
                    &mut job.steps,
                    |_| true,
                    signal,
                    "the site's warning to an idle job",
                )?;
            }
            job.tell_user(format!("jobfence: warning: {warning}\n"));
        }
        Some(Change::End(reason)) => job.terminate_after_warning(Cause::Idle, reason)?,
    }
    Ok(())
}

fn is_over(job: &mut Job, now: Instant) -> anyhow::Result<bool> {
    let steps = &mut job.steps;
    let Some(kill_at) = steps.ending.kill_at else {
        let is_over = steps.main().is_some_and(|main| main.tasks.is_empty() && main.has_finished());
        if is_over && steps.main().is_some_and(|main| main.relay.is_none()) {
            time_limit::note_if_missed(&mut job.cx);
        }
        return Ok(is_over);
    };
    // The grace period covers all processes: a shell dies at once, while its child saves its work.
    if steps.main().is_none_or(Step::are_tasks_over) && has_no_work_left(&job.cx, steps)? {
        return Ok(true);
    }
    if now >= kill_at {
        steps.record_expired_grace(job.cx.run.kill_wait);
    }
    Ok(now >= kill_at)
}

/// Whether the job's only processes are those that wait for a step's end: relays inside the job, and the `srun` of a step
/// whose TaskEpilogs cannot start before the teardown.
fn has_no_work_left(cx: &Context, steps: &Steps) -> anyhow::Result<bool> {
    let held_up = steps.further().filter(|step| step.are_tasks_over() && step.awaits_epilog());
    let clients = held_up.flat_map(|step| &step.client).filter_map(connection::pid_of);
    let waiting =
        BTreeSet::from_iter(steps.live.iter().filter_map(Step::inside_relay).chain(clients));
    if waiting.is_empty() {
        return Ok(cx.fence.is_empty(cx.fence.programs())?);
    }
    Ok(cx.fence.members(Scope::Job)?.is_subset(&waiting))
}

fn next_deadline(job: &Job, now: Instant) -> Instant {
    let expects_exits = job.steps.is_ending() || job.steps.live.iter().any(Step::expects_exits);
    let sample = (!job.steps.has_nothing_to_measure()).then_some(job.limits.meter.due);
    let own = [
        job.warning.due(&job.cx, &job.steps),
        job.warning.delayed.as_ref().map(|ending| ending.due),
        job.terminal_notices.due(&job.cx, &job.steps),
        idleness_due(job),
        time_limit::due(&job.cx, &job.steps).map(|(due, _)| due),
        job.cx.freeze.throttled_until,
        job.signals.due(now),
        job.tmpdir.as_ref().and_then(|tmpdir| tmpdir.watch.as_ref()?.due()),
        job.gpus.as_ref().map(|gpus| gpus.due),
        expects_exits.then(|| now + RECHECK),
    ];
    let launches =
        job.steps.tasks().filter(|_| !job.cx.clock.is_paused()).map(Task::launch_deadline);
    let kills = job.steps.tasks().map(|task| task.kill_at).chain([job.steps.ending.kill_at]);
    let limits = job.steps.live.iter().map(|step| Some(step.time_limit(&job.cx)?.0));
    let steps = launches.chain(kills.filter(|at| *at > Some(now))).chain(limits);
    // The kernel lets a poll overrun by 0.1 % of its timeout, up to 100 ms. So a long wait ends early, and a short one follows.
    let exact = own.into_iter().chain(steps).flatten().min();
    let exact = exact.map(|at| if at > now + LONG_WAIT { at - LONG_WAIT / 10 } else { at });
    [exact, sample, job.limits.repairs.due(&job.steps)]
        .into_iter()
        .flatten()
        .fold(now + MAX_WAIT, Instant::min)
}
