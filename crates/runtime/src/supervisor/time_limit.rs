//! The job's time limit.

use std::time::{Duration, Instant};

use super::context::Context;
use super::steps::Steps;
use jobfence_types::Span;

/// When the job reaches its time limit, and that limit.
pub fn due(cx: &Context, steps: &Steps) -> Option<(Instant, Span)> {
    let is_ending = steps.is_ending()
        || steps.main().is_some_and(|main| main.is_hurried && main.are_tasks_over());
    let limit = cx.time_limit().0.filter(|_| !is_ending)?;
    Some((cx.clock.reaches(limit.0)?, limit))
}

pub fn note_if_missed(cx: &mut Context) {
    let elapsed = cx.clock.elapsed(Instant::now());
    if cx.time_limit().0.is_some_and(|limit| elapsed > limit.0 + Duration::from_secs(1)) {
        cx.report.note("the supervisor was stopped or stalled, so the time limit was not held");
    }
}
