//! The GPU checks of `verify`, which test device isolation and memory limits with plain CUDA allocations.
//!
//! The misbehaving job has 10% of a card. Its neighbour has the other 90% and uses little of it. So no
//! other job can be on that card, and there is free memory for an overrun even if no limit stops it.

use std::time::Duration;

use super::check_job::{Check, CheckJob, CheckTarget, Result, Stop, ending, judge};
use super::probe::ProbeAction;
use jobfence_gpu::mps::{LIMIT_VARIABLE, PIPE_VARIABLE};
use jobfence_types::{Bytes, Cause, SHARE_OVERHEAD, State};

const OFFENDER: &str = "--gres=mps:10";
const NEIGHBOUR: &str = "--gres=mps:90";
const A_LITTLE: Bytes = Bytes::mib(128);
/// Many times longer than the watchdog needs to detect an overrun.
const OVERRUN_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) const CHECKS: &[Check] = &[
    // First, since shares are of no use on a driver that serves one user's MPS server at a time.
    ("two users share a GPU", two_users),
    ("a job without GPUs looks for one", |stage| count_gpus(stage, &[], 0)),
    ("a job with one GPU looks for more", |stage| count_gpus(stage, &[OFFENDER], 1)),
    ("a share overruns", |stage| overrun(stage, &[], 1)),
    ("a share overruns in three processes", |stage| overrun(stage, &[], 3)),
    ("a share overruns without MPS's variable", |stage| overrun(stage, &["-u", LIMIT_VARIABLE], 1)),
    ("a share overruns with that variable wrong", |stage| {
        overrun(stage, &[&format!("{LIMIT_VARIABLE}=9=1024M")], 1)
    }),
    ("a share overruns outside MPS", |stage| overrun(stage, &["-u", PIPE_VARIABLE], 1)),
    ("a MIG slice overruns", slice_overrun),
];

fn count_gpus(stage: &CheckTarget, options: &[&str], granted: u32) -> Result<String> {
    if granted == 0 {
        // Seeing none would prove nothing on a node where CUDA sees none anyway.
        let mut control = stage.start(&[OFFENDER], &[])?;
        if control.ask::<u32>(&ProbeAction::CountGpus)? == 0 {
            return Err(Stop::NotTried("CUDA sees no GPU even in a job that has one".to_owned()));
        }
    }
    let mut job = stage.start(options, &["-u", "CUDA_VISIBLE_DEVICES", "-u", PIPE_VARIABLE])?;
    let seen: u32 = job.ask(&ProbeAction::CountGpus)?;
    let level = job.finish()?.enforcement.devices;
    let evidence = format!("with CUDA_VISIBLE_DEVICES unset it saw {seen} (devices: {level})");
    judge(seen == granted, evidence)
}

fn take_a_little(job: &mut CheckJob) -> Result<()> {
    let got: Bytes = job.ask(&ProbeAction::TakeGpuMemory(A_LITTLE))?;
    if got < A_LITTLE {
        return Err(Stop::Failed(format!("a job within its limit was refused {A_LITTLE}")));
    }
    Ok(())
}

/// Starts the neighbour and the offender on one card. The neighbour already holds GPU memory on return.
fn on_one_card(
    stage: &CheckTarget,
    options: &[&str],
    variables: &[&str],
) -> Result<(CheckJob, CheckJob)> {
    let mut neighbour = stage.start(&[NEIGHBOUR], &[])?;
    take_a_little(&mut neighbour)?;
    let mut offender = stage.start(&[&[OFFENDER], options].concat(), variables)?;
    if offender.variable("JOBFENCE_GPUS")? != neighbour.variable("JOBFENCE_GPUS")? {
        return Err(Stop::NotTried("the two jobs did not get one card to themselves".to_owned()));
    }
    Ok((neighbour, offender))
}

fn expect_completion(mut job: CheckJob) -> Result<()> {
    take_a_little(&mut job)?;
    job.ask::<()>(&ProbeAction::CheckGpuMemory)?;
    job.expect_completion().map(drop)
}

fn two_users(stage: &CheckTarget) -> Result<String> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Stop::NotTried("only root can run a job as another user".to_owned()));
    }
    let (neighbour, other) = on_one_card(stage, &["--user=nobody"], &[])?;
    expect_completion(other)?;
    expect_completion(neighbour)?;
    Ok("root and nobody held memory on one card at the same time".to_owned())
}

fn overrun(stage: &CheckTarget, variables: &[&str], processes: u64) -> Result<String> {
    let (neighbour, offender) = on_one_card(stage, &[], variables)?;
    exceed_gpu_limit(neighbour, offender, processes)
}

fn slice_overrun(stage: &CheckTarget) -> Result<String> {
    let in_slice = || {
        let mut job = stage.start(&["--gpu-mem=1G", "--gpu-isolation=hardware"], &[])?;
        let is_slice = job.variable("JOBFENCE_GPUS")?.starts_with("MIG-");
        if is_slice {
            Ok(job)
        } else {
            Err(Stop::NotTried("no card in MIG mode has room for two slices".to_owned()))
        }
    };
    let mut neighbour = in_slice()?;
    take_a_little(&mut neighbour)?;
    exceed_gpu_limit(neighbour, in_slice()?, 1)
}

/// The offender tries to allocate 1.5 times its limit, split over `processes`.
fn exceed_gpu_limit(neighbour: CheckJob, mut offender: CheckJob, processes: u64) -> Result<String> {
    let limit = offender.variable("JOBFENCE_GPU_MEMORY_BYTES")?.parse().map(Bytes);
    let limit =
        limit.map_err(|_| Stop::NotTried("this node gives a share a whole card".to_owned()))?;
    let (each, mut got) = (Bytes(limit.0 * 3 / 2 / processes), Bytes(0));
    let mut lives = true;
    for process in 0..processes {
        let take = ProbeAction::TakeGpuMemory(each);
        match offender.try_action::<Bytes>(&if process == 0 {
            take
        } else {
            ProbeAction::InChild(take.into())
        }) {
            Ok(Some(more)) => got.0 += more.0,
            // A child may be killed first, in which case its parent reports a failure.
            Ok(None) | Err(Stop::Failed(_)) if offender.ends_within(OVERRUN_TIMEOUT)? => {
                lives = false
            }
            other => other.map(drop)?,
        }
    }
    let is_over = got.0 > limit.0 + SHARE_OVERHEAD.0;
    if lives && is_over && !offender.ends_within(OVERRUN_TIMEOUT)? {
        return Err(Stop::Failed(format!("it held {got} under a limit of {limit}, and ran on")));
    }
    let report = offender.finish()?;
    let (verdict, level) = (&report.verdict, report.enforcement.gpu);
    // CUDA contexts use part of the limit, but a job that gets less than a quarter of it fails the check too.
    let was_refused = lives && !is_over && got.0 >= limit.0 / 4 && verdict.state == State::Failed;
    let ending = ending(&report);
    if verdict.cause != Some(Cause::GpuMemoryLimit) && !was_refused {
        return Err(Stop::Failed(format!(
            "it took {got} under a limit of {limit}, and was {ending}"
        )));
    }
    expect_completion(neighbour)?;
    let how = if was_refused { format!("refused after {got} of {limit}") } else { ending };
    Ok(format!("{how}; its neighbour finished (gpu: {level})"))
}
