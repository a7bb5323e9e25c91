//! Job teardown: kills what is left, decides the verdict, removes the fence, and runs the Epilog.

use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;

use super::step_endings::RELAY_TIMEOUT;
use super::teardown_wait::Wait;
use crate::fence::Scope;
use crate::hooks::{self, Chain, Kind};
use crate::supervisor::context::{Context, KILL_TIMEOUT};
use crate::supervisor::driver_limit::DriverLimit;
use crate::supervisor::full_disks::FullDiskCheck;
use crate::supervisor::job::Job;
use crate::supervisor::root_hook::RootHook;
use crate::supervisor::steps::{Step, TaskEpilog};
use crate::supervisor::verdict::Failure;
use crate::supervisor::{isolation, mps, notices};
use jobfence_types::{Cause, Level, Report, State};

/// Each starts its work, and returns what to wait for before the next.
const STAGES: &[fn(&mut Job) -> Result<Wait>] = &[
    stop_job,
    end_mps_clients,
    flush_inside_relays,
    kill_containers,
    kill_processes,
    run_task_epilogs,
    wait_for_plugins,
    wait_for_relays,
    stop_mps,
    kill_mps,
    kill_relays,
    finish_notices,
    stop_init,
    check_tmpdir,
    take_last_gpu_reading,
    read_counters,
    check_full_disks,
    decide_verdict,
    discard_namespaces,
    clear_driver_limit,
    remove_cgroups,
    remove_tmpdir_before_epilog,
    run_epilog,
    remove_tmpdir,
    finish_report,
];

#[derive(Default)]
pub struct Teardown {
    stages_begun: usize,
    wait: Wait,
}

impl Teardown {
    /// An error is only noted, and the next stage follows, since stopping would leave parts of the job behind.
    pub fn advance(&mut self, job: &mut Job) -> bool {
        loop {
            match self.wait.is_over(job) {
                Ok(false) => return false,
                over => job.cx.note_failure(over.map(drop)),
            }
            self.wait = Wait::Nothing;
            let Some(stage) = STAGES.get(self.stages_begun) else { return true };
            self.stages_begun += 1;
            let begun = stage(job).map(|wait| self.wait = wait);
            job.cx.note_failure(begun);
        }
    }
}

fn stop_job(job: &mut Job) -> Result<Wait> {
    let now = Instant::now();
    job.cx.clock.stop(now);
    job.steps.begin_grace(Duration::ZERO);
    job.pending_steps.clear();
    job.steps.helpers.clear();
    job.steps.cut_further_short(now);
    job.containers.tell_why(&mut job.cx, &mut job.steps);
    job.cx.fence.lift_throttles()?;
    Ok(Wait::Nothing)
}

fn end_mps_clients(_: &mut Job) -> Result<Wait> {
    Ok(Wait::MpsClients)
}

/// These would die with the job's other processes, and lose the output that they hold.
fn flush_inside_relays(_: &mut Job) -> Result<Wait> {
    Ok(Wait::InsideRelays(Instant::now() + RELAY_TIMEOUT))
}

fn kill_containers(job: &mut Job) -> Result<Wait> {
    Ok(if job.cx.report.borrowed_cgroups.is_empty() {
        Wait::Nothing
    } else {
        Wait::kill(Scope::Borrowed)
    })
}

fn kill_processes(_: &mut Job) -> Result<Wait> {
    Ok(Wait::kill(Scope::Job))
}

/// Runs the TaskEpilogs of the steps that were killed.
fn run_task_epilogs(job: &mut Job) -> Result<Wait> {
    if !job.steps.live.iter().any(Step::awaits_epilog) {
        return Ok(Wait::Nothing);
    }
    if job.cx.fence.work_cgroup_exists()
        && let Err(error) = job.cx.fence.set_frozen(false)
    {
        job.cx.note_failure(Err(error.into()));
        return Ok(Wait::kill(Scope::Job));
    }
    Ok(Wait::TaskEpilogs)
}

fn wait_for_plugins(job: &mut Job) -> Result<Wait> {
    // A TaskEpilog that is left has been killed, or will never start. The plugins would wait for it.
    let tasks = job.steps.live.iter_mut().flat_map(|step| &mut step.tasks);
    tasks.filter(|task| task.awaits_plugins).for_each(|task| task.epilog = TaskEpilog::Done);
    Ok(Wait::Plugins)
}

fn wait_for_relays(_: &mut Job) -> Result<Wait> {
    Ok(Wait::Relays(Instant::now() + 2 * KILL_TIMEOUT))
}

fn stop_mps(job: &mut Job) -> Result<Wait> {
    Ok(job.mps.stop(&mut job.cx).map_or(Wait::Nothing, Wait::MpsStop))
}

fn kill_mps(job: &mut Job) -> Result<Wait> {
    job.mps.daemon = None;
    Ok(if job.cx.fence.plan.mps.is_some() { Wait::kill(Scope::Mps) } else { Wait::Nothing })
}

/// Only the relays of a controller's steps lie outside `Scope::Job`.
fn kill_relays(job: &mut Job) -> Result<Wait> {
    Ok(if job.steps.main().is_none() { Wait::kill(Scope::Whole) } else { Wait::Nothing })
}

/// The writer of a notice may be in the job's PID namespace, and would die with its init.
fn finish_notices(_: &mut Job) -> Result<Wait> {
    Ok(Wait::Notices)
}

fn stop_init(job: &mut Job) -> Result<Wait> {
    job.isolation.stop().map(Wait::Init)
}

fn check_tmpdir(job: &mut Job) -> Result<Wait> {
    let Some(tmpdir) = &mut job.tmpdir else { return Ok(Wait::Nothing) };
    let Some(watch) = &mut tmpdir.watch else { return Ok(Wait::Nothing) };
    Ok(watch
        .start_last_check(&mut job.cx, &tmpdir.directory)?
        .map_or(Wait::Nothing, Wait::TmpdirCheck))
}

fn take_last_gpu_reading(job: &mut Job) -> Result<Wait> {
    let Some(gpus) = &job.gpus else { return Ok(Wait::Nothing) };
    Ok(Wait::GpuReading(gpus.request_last_reading()?))
}

/// The counters are lost when the cgroup is removed.
fn read_counters(job: &mut Job) -> Result<Wait> {
    // A job that we have taken over may have been judged already.
    if job.verdict.is_some() {
        return Ok(Wait::Nothing);
    }
    if let Some(reason) = job.gpus.as_ref().and_then(|gpus| gpus.fatal.clone()) {
        job.steps.record_failure(&Failure::Gpu(reason));
    }
    if job.gpus.as_ref().is_some_and(|gpus| !gpus.xids.is_empty()) {
        job.send_reading(Instant::now());
    }
    let read = job.reap().and_then(|()| job.check_oom()).and_then(|()| job.update_usage());
    let read = read
        .and_then(|()| job.steps.live.iter_mut().try_for_each(|it| it.read_usage(&job.cx.fence)));
    // The fence of a job that never started may be unfinished.
    if job.steps.is_open {
        job.cx.note_failure(read);
    }
    note_unseen_excess(job);
    Ok(Wait::Nothing)
}

fn check_full_disks(job: &mut Job) -> Result<Wait> {
    if job.verdict.is_some() {
        return Ok(Wait::Nothing);
    }
    Ok(FullDiskCheck::start(&mut job.cx, &job.steps)?.map_or(Wait::Nothing, Wait::FullDisks))
}

/// Notes a memory spike over the limit that sampling missed, but that the kernel's per-process peak shows.
fn note_unseen_excess(job: &mut Job) {
    let (peak, limit) =
        (job.cx.report.usage.memory_peak_bytes, job.cx.report.requested.memory_bytes);
    if job.cx.report.enforcement.memory == Level::Watched
        && peak > limit
        && !job.steps.status().has_failure()
        && !job.cx.run.handling.loses_largest_process
    {
        job.cx.report.note(format!("the peak of {peak} is above the {limit} limit: it was mapped files, or fell between two samples"));
    }
}

fn decide_verdict(job: &mut Job) -> Result<Wait> {
    let report = &mut job.cx.report;
    let verdict = job.verdict.get_or_insert_with(|| {
        report.usage.hindrances(&report.requested).into_iter().for_each(|it| report.note(it));
        job.steps.judge(report)
    });
    if let Some(text) = notices::ending_notice(&job.cx, job.steps.main(), verdict) {
        job.tell_user(text);
    }
    Ok(Wait::Notices)
}

fn discard_namespaces(job: &mut Job) -> Result<Wait> {
    (job.limits.oom, job.gpus) = (None, None);
    let discarded = isolation::discard_namespaces(&mut job.cx);
    job.cx.note_failure(discarded);
    isolation::renew_keyring(&job.cx).map(|()| Wait::Nothing)
}

fn clear_driver_limit(job: &mut Job) -> Result<Wait> {
    Ok(DriverLimit::clear(&mut job.cx)?.map_or(Wait::Nothing, Wait::DriverLimit))
}

fn remove_cgroups(job: &mut Job) -> Result<Wait> {
    let removed = mps::remove_directory(&job.cx.fence.plan);
    job.cx.note_failure(removed);
    job.cx.fence.remove(Scope::Job)?;
    Ok(Wait::Nothing)
}

/// `$TMPDIR` is kept for the Epilog to copy from, unless it is private or has filled the disk.
fn remove_tmpdir_before_epilog(job: &mut Job) -> Result<Wait> {
    let is_private = !job.cx.fence.plan.isolation.private_directories.is_empty();
    let is_full = job.verdict.as_ref().is_some_and(|it| it.cause == Some(Cause::ScratchLimit));
    if is_private || is_full { start_removal(job, true) } else { Ok(Wait::Nothing) }
}

fn run_epilog(job: &mut Job) -> Result<Wait> {
    let chain = Chain::of(Kind::Epilog, &job.cx.run.rules.hooks);
    let Some((chain, verdict)) = chain.zip(job.verdict.clone()) else { return Ok(Wait::Nothing) };
    let reason = format!("the job is {}, and its Epilog is running", verdict.state);
    // Save the verdict first, so that it survives if the supervisor dies during the Epilog.
    let mut judged = Report { verdict, ..job.cx.report.clone() };
    job.link.save(&mut judged, true);
    job.enter(State::Completing, reason);
    let mut env = job.cx.run.prolog_env.clone();
    hooks::describe_ending(&mut env, &judged);
    Ok(Wait::Epilog(Instant::now(), Box::new(RootHook::start(&mut job.cx, chain, env))))
}

fn remove_tmpdir(job: &mut Job) -> Result<Wait> {
    start_removal(job, false)
}

fn start_removal(job: &mut Job, awaits_epilog: bool) -> Result<Wait> {
    let Some(tmpdir) = job.tmpdir.take() else { return Ok(Wait::Nothing) };
    // Removal can take minutes, and we may crash meanwhile.
    let save_verdict = |cx: &Context| {
        if let Some(verdict) = job.verdict.clone() {
            let ended_at = (!awaits_epilog).then(Timestamp::now);
            job.link.save(&mut Report { verdict, ended_at, ..cx.report.clone() }, awaits_epilog);
        }
    };
    Ok(tmpdir
        .remove(&mut job.cx, save_verdict)?
        .map_or(Wait::Nothing, |it| Wait::Removal(Box::new(it))))
}

fn finish_report(job: &mut Job) -> Result<Wait> {
    if let Some(verdict) = job.verdict.clone() {
        job.cx.report.verdict = verdict;
    }
    job.cx.report.ended_at = Some(Timestamp::now());
    Ok(Wait::Nothing)
}
