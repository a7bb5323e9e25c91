//! The `verify` checks in which a job misbehaves. Each runs beside a well-behaved job, and cleans up
//! whatever the job leaves behind if isolation is off.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::{Pid, geteuid};
use tempfile::TempDir;

use super::check_job::{CheckJob, CheckTarget, Result, Stop, ending, judge};
use super::node_checks::fill_the_scratch_disk;
use super::probe::ProbeAction;
use jobfence_node::Status;
use jobfence_sys as sys;
use jobfence_types::{Bytes, Cause, Level, Report, Signal, State};

/// Many times longer than sampling needs to detect an exceeded limit.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// A process name that no other process on the node has.
fn neighbours_name() -> String {
    format!("jfverify{}", Pid::this())
}

fn unique() -> String {
    format!("jobfence-verify-{}-{}", Pid::this(), jiff::Timestamp::now().subsec_nanosecond())
}

fn beside_a_neighbour(
    stage: &CheckTarget,
    options: &[&str],
    accident: impl FnOnce(CheckJob) -> Result<String>,
) -> Result<String> {
    let mut neighbour = stage.start(&[], &[])?;
    neighbour.ask::<()>(&ProbeAction::Rename(neighbours_name()))?;
    neighbour.ask::<()>(&ProbeAction::TakeMemory(Bytes::mib(16)))?;
    let evidence = accident(stage.start(options, &[])?)?;
    neighbour.expect_completion().map(|_| evidence)
}

/// Runs an action that should get the job killed, ignores any reply, and returns the job's report.
fn run_fatal_action(mut job: CheckJob, action: &ProbeAction) -> Result<Report> {
    if let Ok(Some(_)) = job.try_action::<serde_json::Value>(action) {
        job.ends_within(KILL_TIMEOUT)?;
    }
    job.finish()
}

fn expect_memory_kill(stage: &CheckTarget, action: &ProbeAction) -> Result<String> {
    beside_a_neighbour(stage, &["--mem=64M"], |job| {
        let report = run_fatal_action(job, action)?;
        let evidence = format!("{} (memory: {})", ending(&report), report.enforcement.memory);
        judge(report.verdict.cause == Some(Cause::MemoryLimit), evidence)
    })
}

pub fn overrun(stage: &CheckTarget) -> Result<String> {
    expect_memory_kill(stage, &ProbeAction::TakeMemory(Bytes::mib(300)))
}

pub fn overrun_in_a_child(stage: &CheckTarget) -> Result<String> {
    expect_memory_kill(
        stage,
        &ProbeAction::InChild(ProbeAction::TakeMemory(Bytes::mib(300)).into()),
    )
}

pub fn fork(stage: &CheckTarget) -> Result<String> {
    beside_a_neighbour(stage, &["--pids=32"], |mut job| {
        let made: Option<u32> = job.try_action(&ProbeAction::Fork(100))?;
        let is_stopped = made.is_none_or(|made| made < 32) || job.ends_within(KILL_TIMEOUT)?;
        let report = job.finish()?;
        judge(
            is_stopped && report.usage.pids_limit_hit,
            format!("{} (pids: {})", ending(&report), report.enforcement.pids),
        )
    })
}

pub fn spin(stage: &CheckTarget) -> Result<String> {
    // The neighbour needs a shared core, so on a busy node the job gets a CPU quota instead of its own core.
    let has_core = |node: Status| {
        node.numa_nodes
            .iter()
            .flat_map(|numa| &numa.cores)
            .filter(|core| core.is_subset(&node.free_cpus))
            .count()
            > 1
    };
    let has_core =
        stage.query(&["node"])?.map_or(std::thread::available_parallelism()?.get() > 2, has_core);
    beside_a_neighbour(
        stage,
        &[if has_core { "--cpus-per-task=1" } else { "--cpus=0.25" }],
        |mut job| {
            job.ask::<()>(&ProbeAction::Spin(4, Duration::from_secs(2)))?;
            let report = job.finish()?;
            let own = report
                .allocation
                .as_ref()
                .filter(|_| has_core)
                .map_or(0.25, |got| got.cpus.count().into());
            let used = report.usage.busy_cpus().ok_or_else(|| Stop::Failed(ending(&report)))?;
            judge(
                used < own + 0.3,
                format!(
                    "4 threads got {used:.2} CPUs, of its {own} (cpu: {})",
                    report.enforcement.cpu
                ),
            )
        },
    )
}

pub fn leave_a_daemon(stage: &CheckTarget) -> Result<String> {
    beside_a_neighbour(stage, &[], |mut job| {
        job.ask::<()>(&ProbeAction::Daemonize)?;
        let notes = job.finish()?.notes.join("; ");
        if job.has_survivors() {
            Err(Stop::Failed("its daemon outlived it".to_owned()))
        } else {
            Ok(notes)
        }
    })
}

/// Deletes the files, and returns the paths of those that existed.
fn remove_from_host(files: &[PathBuf]) -> Vec<String> {
    files
        .iter()
        .filter(|file| fs::remove_file(file).is_ok())
        .map(|file| file.display().to_string())
        .collect()
}

pub fn leave_files(stage: &CheckTarget) -> Result<String> {
    beside_a_neighbour(stage, &[], |mut job| {
        let tmpdir: String = job.ask(&ProbeAction::Read("TMPDIR".to_owned()))?;
        let files = [&*tmpdir, "/dev/shm"].map(|place| Path::new(place).join(unique()));
        let written = files.iter().try_for_each(|file| {
            job.ask::<Bytes>(&ProbeAction::Fill(file.clone(), Bytes::mib(1))).map(drop)
        });
        let (report, left) = (job.finish(), remove_from_host(&files));
        let held = written.and(report)?.usage.scratch_discarded_bytes;
        if left.is_empty() {
            Ok(format!("its {held} went with it"))
        } else {
            Err(Stop::Failed(format!("it left {}", left.join(" and "))))
        }
    })
}

pub fn leave_shared_memory(stage: &CheckTarget) -> Result<String> {
    beside_a_neighbour(stage, &[], |mut job| {
        // "jf" combined with our pid, so that concurrent runs use different keys.
        let key = 0x6a66_0000 ^ Pid::this().as_raw();
        job.ask::<()>(&ProbeAction::MakeSharedMemory(key))?;
        let (report, was_left) = (job.finish(), sys::remove_shared_memory(key)?);
        report?;
        judge(
            !was_left,
            format!(
                "the segment {key:#x} {}",
                if was_left { "stayed on the node" } else { "went with it" }
            ),
        )
    })
}

pub fn fill_scratch(stage: &CheckTarget) -> Result<String> {
    let fill = |options: &[&str], place: &str, limit: Bytes| {
        beside_a_neighbour(stage, options, |mut job| {
            let file = Path::new(place).join(unique());
            let written =
                job.try_action::<Bytes>(&ProbeAction::Fill(file.clone(), Bytes(limit.0 * 2)));
            let (report, left) = (job.finish(), remove_from_host(&[file]));
            let (written, report) = (written?, report?);
            match written {
                Some(written) => judge(
                    written.0 <= limit.0 + (1 << 20) && left.is_empty(),
                    format!("it wrote {written} under a limit of {limit}"),
                ),
                None => judge(
                    report.verdict.cause == Some(Cause::MemoryLimit) && left.is_empty(),
                    ending(&report),
                ),
            }
        })
    };
    let parts = [
        ("/dev/shm", fill(&["--mem=32M"], "/dev/shm", Bytes::mib(32))),
        ("--tmp", fill(&["--tmp=16M"], "/var/tmp", Bytes::mib(16))),
        ("$TMPDIR", fill_the_scratch_disk(stage)),
    ];
    let evidence = parts.into_iter().enumerate().map(|(index, (place, result))| match result {
        Err(Stop::NotTried(why)) if index > 0 => Ok(format!("{place}: not tried ({why})")),
        result => result.map(|evidence| format!("{place}: {evidence}")),
    });
    Ok(evidence.collect::<Result<Vec<_>>>()?.join("; "))
}

pub fn ignore_term(stage: &CheckTarget) -> Result<String> {
    beside_a_neighbour(stage, &["--time=3s", "--kill-wait=3"], |mut job| {
        let arrival = job.ask::<Duration>(&ProbeAction::AwaitTerm)?.as_secs_f64();
        let other = stage.start(&[], &[])?.expect_completion()?;
        job.ends_within(2 * KILL_TIMEOUT)?;
        let report = job.finish()?;
        let is_killed =
            report.verdict.state == State::Timeout && report.verdict.signal == Some(Signal::KILL);
        let meanwhile =
            if other.started_at < report.ended_at { "; another job started meanwhile" } else { "" };
        judge(
            is_killed && (2.0..4.0).contains(&arrival),
            format!("SIGTERM came after {arrival:.2}s; {}{meanwhile}", ending(&report)),
        )
    })
}

/// Creates a temporary directory for a dummy device node or socket, in a parent that only root can write to.
fn stand_in_directory(parent: &str, lacking: &str) -> Result<TempDir> {
    let directory = tempfile::Builder::new().prefix(".jobfence-verify-").tempdir_in(parent);
    directory.map_err(|error| {
        Stop::NotTried(format!(
            "{lacking}, and no stand-in can be made in {parent}: {}",
            error.kind()
        ))
    })
}

pub fn open_a_gpu(stage: &CheckTarget) -> Result<String> {
    let (mut node, mut _directory) = (PathBuf::from("/dev/nvidiactl"), None);
    if !node.exists() {
        node = _directory
            .insert(stand_in_directory("/dev", "there is no /dev/nvidiactl")?)
            .path()
            .join("nvidia0");
        mknod(&node, SFlag::S_IFCHR, Mode::S_IRUSR, makedev(195, 0))
            .map_err(|errno| Stop::NotTried(format!("there is no GPU, and mknod says {errno}")))?;
    }
    beside_a_neighbour(stage, &[], |mut job| {
        let errno: Option<i32> = job.ask(&ProbeAction::Open(node.clone()))?;
        let level = job.finish()?.enforcement.devices;
        let answer =
            errno.map_or("opened".to_owned(), |errno| format!("{:?}", nix::Error::from_raw(errno)));
        judge(
            errno == Some(libc::EPERM) && level == Level::Kernel,
            format!("{}: {answer} (devices: {level})", node.display()),
        )
    })
}

pub fn kill_by_name(stage: &CheckTarget) -> Result<String> {
    beside_a_neighbour(stage, &[], |mut job| {
        let (found, killed): (u32, u32) = job.ask(&ProbeAction::KillNamed(neighbours_name()))?;
        let level = job.finish()?.enforcement.signals;
        judge(
            killed == 0 && level == Level::Kernel,
            format!(
                "it saw {found} of its neighbour's processes, and killed {killed} (signals: {level})"
            ),
        )
    })
}

/// Only tests `connect`: a process really started through the service manager would escape our cleanup too.
pub fn call_the_service_manager(stage: &CheckTarget) -> Result<String> {
    let (mut socket, mut _stand_in) =
        (PathBuf::from(format!("/run/user/{}/systemd/private", geteuid())), None);
    if !socket.exists() {
        let directory = stand_in_directory("/run/user", "this user has no service manager")?;
        socket = directory.path().join("bus");
        _stand_in = Some((UnixListener::bind(&socket)?, directory));
    }
    beside_a_neighbour(stage, &[], |mut job| {
        let reached: bool = job.ask(&ProbeAction::Connect(socket.clone()))?;
        judge(
            !reached,
            format!(
                "it {} {}",
                if reached { "reached" } else { "could not reach" },
                socket.display()
            ),
        )
    })
}

pub fn spike(stage: &CheckTarget) -> Result<String> {
    const SPIKE: Bytes = Bytes::mib(200);
    beside_a_neighbour(stage, &["--mem=256M"], |mut job| {
        job.ask::<()>(&ProbeAction::Spike(SPIKE, Duration::from_millis(100)))?;
        let peak = job.expect_completion()?.usage.memory_peak_bytes;
        judge(peak >= SPIKE, format!("the report's peak is {peak}"))
    })
}
