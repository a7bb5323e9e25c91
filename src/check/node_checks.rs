//! The `verify` checks of hook, daemon, supervisor and disk failures. They use a test daemon, never the node's own.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::check_job::{CheckTarget, Result, Stop, ending, judge};
use super::probe::ProbeAction;
use super::probe_actions;
use super::rig::{Rig, eventually};
use jobfence_runtime::fence::{self, stat};
use jobfence_types::{Bytes, Cause, Report, State};

fn with_daemon(stage: &CheckTarget) -> Result<Rig> {
    let mut rig = Rig::reserve(stage)?;
    rig.start_daemon("").map(|()| rig)
}

/// The report of the test daemon's first job.
fn report(rig: &Rig) -> Result<Report> {
    rig.stage.query(&["show", "1"])?.map_err(Stop::Failed)
}

fn last_report(rig: &Rig) -> Result<Report> {
    eventually("the daemon never learnt of the job's ending", || {
        Ok(Some(report(rig)?).filter(|job| job.verdict.state.has_ended()))
    })
}

pub fn hang_a_prolog(stage: &CheckTarget) -> Result<String> {
    const WORDS: &str = "waiting for the file server";
    let mut rig = Rig::reserve(stage)?;
    rig.write(
        "prolog",
        &format!("#!/bin/sh\necho {WORDS}\nsleep 60 &\necho $! > \"$0.child\"\nwait\n"),
        0o700,
    )?;
    rig.start_daemon("prolog = 'prolog'\ntimeout = 2")?;
    let job = rig.stage.submit(&[], &[])?.finish()?;
    let child = fs::read_to_string(rig.path("prolog.child"))
        .map_err(|_| Stop::NotTried(job.verdict.reason.clone()))?;
    if stat(Pid::from_raw(child.trim().parse()?)).is_some_and(|child| child.state != 'Z') {
        return Err(Stop::Failed("the hook's child outlived it".to_owned()));
    }
    let drain = rig.node()?.drain.map(|drain| drain.reason).unwrap_or_default();
    let is_right = job.verdict.cause == Some(Cause::Prolog) && drain.contains(WORDS);
    rig.finish(judge(is_right, format!("{}; drained: {drain}", job.verdict.state))?)
}

pub fn end_without_a_daemon(stage: &CheckTarget) -> Result<String> {
    let mut rig = with_daemon(stage)?;
    let mut job = rig.stage.start(&[], &[])?;
    rig.stop_daemon(Signal::SIGKILL)?;
    job.try_action::<()>(&ProbeAction::Exit(7))?;
    job.finish()?;
    rig.start_daemon("")?;
    let job = last_report(&rig)?;
    rig.finish(judge(
        job.verdict.exit_code == Some(7),
        format!("the next daemon says {}", ending(&job)),
    )?)
}

pub fn kill_a_supervisor(stage: &CheckTarget) -> Result<String> {
    let rig = with_daemon(stage)?;
    let mut job = rig.stage.start(&[], &[])?;
    job.ask::<()>(&ProbeAction::Daemonize)?;
    let supervisor = report(&rig)?
        .steps
        .first()
        .and_then(|step| stat(Pid::from_raw(step.pid?)))
        .map(|main| main.ppid)
        .filter(|pid| *pid > 1);
    kill(
        Pid::from_raw(supervisor.ok_or(Stop::Failed("the job has no supervisor".to_owned()))?),
        Signal::SIGKILL,
    )?;
    let report = last_report(&rig)?;
    job.ends_within(Duration::from_secs(10))?;
    if job.has_survivors() {
        return Err(Stop::Failed("a process of the job lives on".to_owned()));
    }
    rig.finish(judge(report.verdict.state == State::NodeFail, ending(&report))?)
}

pub fn time_out_without_a_daemon(stage: &CheckTarget) -> Result<String> {
    let mut rig = with_daemon(stage)?;
    let mut job = rig.stage.start(&["--time=3s"], &[])?;
    rig.stop_daemon(Signal::SIGKILL)?;
    job.ends_within(Duration::from_secs(10))?;
    let job = job.finish()?;
    let elapsed = job.usage.elapsed_seconds;
    rig.finish(judge(
        job.verdict.state == State::Timeout && elapsed < 4.0,
        format!("after {elapsed:.2}s, {}", ending(&job)),
    )?)
}

/// Runs a check with a small tmpfs, mounted in one thread's private mount namespace. `prepare`
/// returns the mount point, and extra configuration for the daemon.
fn on_a_small_disk(
    stage: &CheckTarget,
    prepare: impl FnOnce(&Rig) -> Result<(PathBuf, String)> + Send,
    check: fn(&Rig) -> Result<String>,
) -> Result<String> {
    if !fence::can_mount() {
        return Err(Stop::NotTried("only root can make a small disk to fill".to_owned()));
    }
    let in_thread = || {
        let mut rig = Rig::reserve(stage)?;
        let (disk, settings) = prepare(&rig)?;
        fs::create_dir(&disk)?;
        fence::leave_host_mounts()?;
        mount(Some("disk"), &disk, Some("tmpfs"), MsFlags::empty(), Some("size=8m,mode=755"))?;
        let evidence = rig.start_daemon(&settings).and_then(|()| check(&rig));
        rig.stop_daemon(Signal::SIGTERM)?;
        umount2(&disk, MntFlags::MNT_DETACH)?;
        fs::remove_dir(disk)?;
        rig.finish(evidence?)
    };
    std::thread::scope(|scope| scope.spawn(in_thread).join())
        .map_err(|_| Stop::Failed("the check itself failed".to_owned()))?
}

pub fn fill_the_scratch_disk(stage: &CheckTarget) -> Result<String> {
    // Not in the rig's directory, which has mode 0700: a `$TMPDIR` is created only where users can reach it.
    let disk = PathBuf::from(format!("/run/jobfence-verify-{}", Pid::this()));
    let settings = format!("[isolation]\ndisk_directory = '{}'", disk.display());
    on_a_small_disk(
        stage,
        |_| Ok((disk, settings)),
        |rig| {
            let mut job = rig.stage.start(&[], &[])?;
            let tmpdir: PathBuf = job.ask(&ProbeAction::Read("TMPDIR".to_owned()))?;
            if job
                .try_action::<Bytes>(&ProbeAction::Fill(tmpdir.join("filler"), Bytes::mib(16)))?
                .is_some()
            {
                job.ends_within(Duration::from_secs(10))?;
            }
            let report = job.finish()?;
            judge(
                report.verdict.cause == Some(Cause::ScratchLimit) && !tmpdir.exists(),
                ending(&report),
            )
        },
    )
}

pub fn fill_the_state_disk(stage: &CheckTarget) -> Result<String> {
    on_a_small_disk(stage, |rig| Ok((rig.path("state"), String::new())), run_on_a_full_disk)
}

fn run_on_a_full_disk(rig: &Rig) -> Result<String> {
    let (mut job, filler) = (rig.stage.start(&[], &[])?, rig.path("state/filler"));
    probe_actions::fill(&filler, Bytes::mib(8))?;
    let refusal = rig
        .stage
        .query::<Report>(&["submit", "--cpus=1", "--output=/dev/null", "true"])?
        .err()
        .unwrap_or_default();
    job.try_action::<()>(&ProbeAction::Exit(7))?;
    job.finish()?;
    fs::remove_file(filler)?;
    let kept = last_report(rig)?;
    eventually("the node did not recover by itself", || {
        Ok(rig.node()?.drain.is_none().then_some(()))
    })?;
    rig.stage.start(&[], &[])?.expect_completion()?;
    let is_right = refusal.contains("disk is full") && kept.verdict.exit_code == Some(7);
    judge(
        is_right,
        format!(
            "a running job kept its outcome, a new one was told {refusal:?}, and the node recovered"
        ),
    )
}
