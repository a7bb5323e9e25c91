//! `jobfence verify`: provokes faults on this host, and records whether each is contained.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use procfs::{Current, Meminfo};
use serde::Serialize;

use super::check_job::{Check, CheckTarget, Stop};
use super::{gpu_checks, job_checks as job, node_checks as node};
use jobfence_types::Bytes;

const ACCIDENTS: &[Check] = &[
    ("a job takes 300 MiB under a 64 MiB limit", job::overrun),
    ("its child does so, and it exits 0", job::overrun_in_a_child),
    ("it forks without end", job::fork),
    ("it spins on every CPU", job::spin),
    ("it leaves a daemon", job::leave_a_daemon),
    ("it leaves files in $TMPDIR and /dev/shm", job::leave_files),
    ("it leaves SysV shared memory", job::leave_shared_memory),
    ("it fills its scratch", job::fill_scratch),
    ("it ignores SIGTERM at its time limit", job::ignore_term),
    ("it opens a GPU that it was not given", job::open_a_gpu),
    ("it kills its user's other job", job::kill_by_name),
    ("it calls its user's service manager", job::call_the_service_manager),
    ("its Prolog hangs", node::hang_a_prolog),
    ("it ends while the daemon is down", node::end_without_a_daemon),
    ("its supervisor is killed", node::kill_a_supervisor),
    ("its time is up while the daemon is down", node::time_out_without_a_daemon),
    ("the power fails", |_| Err(Stop::NotTried("that is not safe on a live host".to_owned()))),
    ("a 200 MiB spike lasts 100 ms", job::spike),
    ("the state disk fills", node::fill_the_state_disk),
];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Pass,
    Fail,
    NotTried,
}

#[derive(Serialize)]
pub struct Score {
    #[serde(rename = "drill")]
    pub check: &'static str,
    pub result: Mark,
    pub evidence: String,
}

#[derive(Serialize)]
pub struct Scoreboard {
    /// No check failed, and at least one was tried.
    pub passed: bool,
    #[serde(rename = "drills")]
    pub checks: Vec<Score>,
}

pub fn verify(
    socket: Option<PathBuf>,
    on_gpus: bool,
    progress: impl Fn(String),
) -> anyhow::Result<Scoreboard> {
    let (all, memory) = if on_gpus {
        // Enough for a few CUDA contexts, yet little enough that two jobs fit on a small host.
        (
            gpu_checks::CHECKS,
            Bytes::mib((Meminfo::current()?.mem_total / 6) >> 20).min(Bytes::mib(2048)),
        )
    } else {
        (ACCIDENTS, Bytes::mib(64))
    };
    // The first signal lets the current check finish and clean up. A second one exits at once.
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        signal_hook::flag::register_conditional_default(signal, is_interrupted.clone())?;
        signal_hook::flag::register(signal, is_interrupted.clone())?;
    }
    let stage = CheckTarget { socket, memory };
    let run = |(index, &(check, provoke)): (usize, &Check)| {
        progress(format!("check {} of {}: {check}", index + 1, all.len()));
        let (result, evidence) = match provoke(&stage) {
            Ok(evidence) => (Mark::Pass, evidence),
            Err(Stop::Failed(evidence)) => (Mark::Fail, evidence),
            Err(Stop::NotTried(why)) => (Mark::NotTried, why),
        };
        anyhow::ensure!(
            !is_interrupted.load(Ordering::Relaxed),
            "interrupted in check {}",
            index + 1
        );
        Ok(Score { check, result, evidence })
    };
    let checks: Vec<Score> = all.iter().enumerate().map(run).collect::<anyhow::Result<_>>()?;
    let has = |mark| checks.iter().any(|score| score.result == mark);
    Ok(Scoreboard { passed: has(Mark::Pass) && !has(Mark::Fail), checks })
}
