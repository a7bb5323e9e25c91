//! What a stage of the teardown waits for.

use std::time::{Duration, Instant};

use anyhow::ensure;

use super::step_endings;
use crate::fence::{Process, Scope};
use crate::supervisor::context::{KILL_TIMEOUT, RECHECK};
use crate::supervisor::disk_watch::LastCheck;
use crate::supervisor::driver_limit::DriverLimit;
use crate::supervisor::full_disks::FullDiskCheck;
use crate::supervisor::job::Job;
use crate::supervisor::mps::MpsStop;
use crate::supervisor::root_hook::RootHook;
use crate::supervisor::steps::{Stage, Step, Task, task_epilogs};
use crate::supervisor::tmpdir::Removal;
use jobfence_types::State;

/// An `Instant` is a deadline, unless it is said to be something else.
#[derive(Default)]
pub enum Wait {
    #[default]
    Nothing,
    MpsClients,
    InsideRelays(Instant),
    /// Has no deadline: the job keeps its resources until its processes are gone.
    Kill {
        scope: Scope,
        began: Instant,
    },
    TaskEpilogs,
    /// Each plugin has a timeout of its own.
    Plugins,
    Relays(Instant),
    MpsStop(MpsStop),
    Notices,
    Init(Instant),
    TmpdirCheck(LastCheck),
    GpuReading(Instant),
    FullDisks(FullDiskCheck),
    DriverLimit(DriverLimit),
    Removal(Box<Removal>),
    /// With the time of its start.
    Epilog(Instant, Box<RootHook>),
}

impl Wait {
    pub fn kill(scope: Scope) -> Self {
        Self::Kill { scope, began: Instant::now() }
    }

    /// An error also ends the wait.
    pub fn is_over(&mut self, job: &mut Job) -> anyhow::Result<bool> {
        let cx = &mut job.cx;
        match self {
            Self::Nothing => Ok(true),
            Self::MpsClients => Ok(job.mps.end_clients(cx, cx.fence.programs())),
            Self::InsideRelays(deadline) => flush_inside_relays(job, *deadline),
            Self::Kill { scope, began } => Ok(kill(job, *scope, began.elapsed())),
            Self::TaskEpilogs => {
                match advance_task_epilogs(job) {
                    Ok(false) => return Ok(false),
                    over => job.cx.note_failure(over.map(drop)),
                }
                *self = Self::kill(Scope::Job);
                self.is_over(job)
            }
            Self::Plugins => {
                job.advance_plugins();
                Ok(job.steps.live.iter().all(|step| step.plugins.is_none()))
            }
            Self::Relays(deadline) => advance_relays(job, *deadline),
            Self::MpsStop(stop) => Ok(job.mps.is_stopped(cx, stop)),
            Self::Notices => Ok(job.notices.are_written()),
            Self::Init(deadline) => Ok(job.isolation.is_stopped(cx, *deadline)),
            Self::TmpdirCheck(check) => {
                let watch = job.tmpdir.as_mut().and_then(|tmpdir| tmpdir.watch.as_mut());
                watch.map_or(Ok(true), |watch| watch.poll_last_check(cx, &mut job.steps, check))
            }
            Self::GpuReading(deadline) => match &mut job.gpus {
                Some(gpus) if gpus.is_connected() && !cx.has_reached(*deadline) => Ok(false),
                Some(gpus) => Ok(gpus.kill_watcher().map(|()| true)?),
                None => Ok(true),
            },
            Self::FullDisks(check) => check.poll(cx),
            Self::DriverLimit(change) => change.poll(cx),
            Self::Removal(removal) => removal.poll(cx),
            Self::Epilog(began, hook) => {
                let Some(ran) = hook.poll(cx) else { return Ok(false) };
                cx.report.timings.epilog_seconds = Some(began.elapsed().as_secs_f64());
                ran.map(|()| true).map_err(anyhow::Error::msg)
            }
        }
    }
}

/// Kills the steps, and returns true once the relays among the job's processes have written their output.
fn flush_inside_relays(job: &mut Job, deadline: Instant) -> anyhow::Result<bool> {
    if job.steps.live.iter().all(|step| step.inside_relay().is_none())
        || job.cx.has_reached(deadline)
    {
        return Ok(true);
    }
    // The last first, so that no step sees its `srun` die.
    for step in job.steps.live.iter_mut().rev() {
        job.cx.fence.kill(step.scope())?;
        if step.inside_relay().is_some() && job.cx.fence.is_empty(step.scope())? {
            step.disconnect_relay();
        }
    }
    job.cx.wake_at(Instant::now() + RECHECK / 10);
    Ok(false)
}

/// Returns true once no process is left. Errors are only noted, since giving up would leave the job running.
fn kill(job: &mut Job, scope: Scope, so_far: Duration) -> bool {
    let pause = match kill_once(job, scope, so_far) {
        Ok(true) => {
            if let Some(pid) = job.cx.report.unkillable_pid.take() {
                let seconds = so_far.as_secs_f64();
                job.cx.report.note(format!("pid {pid} took {seconds:.0} s to die of SIGKILL"));
            }
            return true;
        }
        Ok(false) => (so_far / 2).clamp(Duration::from_millis(2), Duration::from_secs(1)),
        Err(error) => {
            job.cx.note_failure(Err(error));
            RECHECK
        }
    };
    job.cx.wake_at(Instant::now() + pause);
    false
}

fn kill_once(job: &mut Job, scope: Scope, so_far: Duration) -> anyhow::Result<bool> {
    job.reap()?;
    if job.steps.tasks().all(Task::is_over) && job.cx.fence.is_empty(scope)? {
        return Ok(true);
    }
    job.cx.fence.kill(scope)?;
    job.steps.tasks().try_for_each(Task::kill_strays)?;
    let unkillable_after = job.cx.run.rules.unkillable_after.0.max(Duration::from_secs(1));
    if so_far >= KILL_TIMEOUT.min(unkillable_after)
        && let Some(&pid) = job.cx.fence.members(scope)?.first()
    {
        let is_hopeless = so_far >= unkillable_after;
        job.cx.report.unkillable_pid = is_hopeless.then_some(pid.as_raw());
        let when = if is_hopeless { "does not die" } else { "has not yet died" };
        job.enter(
            State::Completing,
            format!("{} {when} of SIGKILL, so the job keeps its resources", Process::of(pid)),
        );
    }

    Ok(false)
}

/// Returns true once each TaskEpilog has ended. They are held to the job's limits.
fn advance_task_epilogs(job: &mut Job) -> anyhow::Result<bool> {
    let now = Instant::now();
    task_epilogs::advance(&mut job.cx, &mut job.steps, now, true)?;
    if !job.steps.tasks().any(Task::awaits_epilog) {
        return Ok(true);
    }
    let breach = job.limits.meter.sample(&job.cx.fence)?;
    ensure!(breach.is_none(), "the TaskEpilog was killed for passing the job's limits");
    job.cx.wake_at(now + RECHECK / 4);
    Ok(false)
}

/// Returns true once each step's relay has reported how the step ended.
fn advance_relays(job: &mut Job, deadline: Instant) -> anyhow::Result<bool> {
    if job.steps.live.iter().all(|step| step.relay.is_none()) {
        return Ok(true);
    }
    let now = Instant::now();
    ensure!(now < deadline, "a step's relay hangs");
    step_endings::advance(job, now)?;
    job.cx.wake_at(now + RECHECK);
    let is_done = |step: &Step| matches!(step.stage, Stage::Cleared) && step.has_finished();
    Ok(job.steps.live.iter().all(|step| step.relay.is_none() || is_done(step)))
}
