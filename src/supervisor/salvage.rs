//! Cleaning up after a supervisor that is gone.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::share;
use crate::config;
use crate::fence::{self, Fence, FencePlan, Meter, Scope};
use crate::job::{Cause, Efficiency, Report, Usage, Verdict};

/// Kills what is left of the job, and reports it as the node's failure. It returns only when
/// the job is gone, since until then its resources are not free.
pub fn salvage(mut report: Report, plan: FencePlan, gpu: &config::Gpu, reason: &str) -> Report {
    let fence = Fence::abandoned(plan);
    if let Err(error) = fence.lift_throttles() {
        report.note(error.to_string());
    }
    let mut pause = Duration::from_millis(1);
    loop {
        let end = |scope| fence.kill(scope).and_then(|()| fence.is_empty(scope));
        match end(Scope::Job).and_then(|work| Ok(end(Scope::Mps)? && work)) {
            Ok(true) => break,
            Ok(false) => {}
            Err(error) => report.note(error.to_string()),
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_secs(1));
    }
    if let Err(error) = share::clear_up(&fence, gpu) {
        report.note(format!("{error:#}"));
    }
    if let Err(error) = collect(&fence, &mut report) {
        report.note(error.to_string());
    }
    report.verdict = Verdict::ended(Cause::NodeFault, reason);
    for step in report.steps.iter_mut().filter(|step| !step.verdict.state.has_ended()) {
        step.verdict = report.verdict.clone();
    }
    report.efficiency = Efficiency::of(&report.usage, &report.requested);
    report.ended_at = Some(Timestamp::now());
    report
}

/// The cgroup, if it still stands, knows what the job used. After a reboot nothing does.
fn collect(fence: &Fence, report: &mut Report) -> Result<(), fence::Error> {
    let usage =
        fence.stands().then(|| Meter::new(&fence.plan, Instant::now()).usage(fence)).transpose();
    fence.remove(Scope::Job)?;
    if let (Some(usage), Some(started)) = (usage?, report.started_at) {
        let suspended_seconds = report.usage.suspended_seconds;
        let elapsed_seconds =
            (Timestamp::now().duration_since(started).as_secs_f64() - suspended_seconds).max(0.0);
        report.usage = Usage { elapsed_seconds, suspended_seconds, ..usage };
    }
    Ok(())
}
