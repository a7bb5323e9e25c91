//! Taking over a job whose supervisor is gone, in order to end it.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::fence::HookOwner;
use crate::hooks::RootRun;
use crate::supervisor::clock::Clock;
use crate::supervisor::job::Job;
use crate::supervisor::outcome::OutcomeFile;
use crate::supervisor::tmpdir::Tmpdir;
use crate::supervisor::verdict::Failure;
use jobfence_types::{Cause, StepId, Verdict};

/// If the `earlier` verdict is final, the job had ended and only its Epilog was interrupted.
pub fn take_over(job: &mut Job, reason: String, earlier: Verdict) -> anyhow::Result<()> {
    job.steps.abort(Failure::Fault(reason.clone()));
    job.tmpdir = Tmpdir::find(&mut job.cx);
    if earlier.state.has_ended() {
        job.cx.report.note("its Epilog was cut short, and was run again");
        job.verdict = Some(earlier);
    } else {
        restore_from_report(job, &reason);
        job.link.outcome.iter().try_for_each(OutcomeFile::mark_begun)?;
    }
    RootRun::clear(&job.cx.fence.plan.hook_cgroups, HookOwner::Job(job.cx.report.id))
}

fn restore_from_report(job: &mut Job, reason: &str) {
    let seconds = |count: f64| Duration::try_from_secs_f64(count).unwrap_or_default();
    let suspended = seconds(job.cx.report.usage.suspended_seconds);
    let since_start = job
        .cx
        .report
        .started_at
        .map(|at| seconds(Timestamp::now().duration_since(at).as_secs_f64()));
    // The wall clock may have been set back.
    let known = seconds(job.cx.report.usage.elapsed_seconds);
    let elapsed = since_start.unwrap_or_default().saturating_sub(suspended).max(known);
    job.cx.clock = Clock::stopped_at(Instant::now(), elapsed, suspended);
    let has_main = job.steps.main().is_some();
    job.steps.ended = job
        .cx
        .report
        .steps
        .iter()
        .filter(|step| !(has_main && step.id == StepId::MAIN))
        .cloned()
        .collect();
    for step in job.steps.ended.iter_mut().filter(|step| !step.verdict.state.has_ended()) {
        step.verdict = Verdict::ended(Cause::NodeFault, reason);
    }
}
