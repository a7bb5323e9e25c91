//! The time limit, and the warning before it.

use std::time::{Duration, Instant};

use super::context::Context;
use super::signals::signal_tasks;
use super::steps::{Step, Steps};
use jobfence_types::Span;

/// The job's `--signal` warning.
#[derive(Default)]
pub struct Warning {
    pub is_sent: bool,
}

impl Warning {
    pub fn due(&self, cx: &Context, steps: &Steps) -> Option<Instant> {
        let lead = cx.run.warning.filter(|_| !self.is_sent && !steps.is_ending())?.before;
        cx.clock.reaches(cx.time_limit().0?.0.checked_sub(lead.0).filter(|at| !at.is_zero())?)
    }

    pub fn send_if_due(
        &mut self,
        cx: &Context,
        steps: &mut Steps,
        now: Instant,
    ) -> anyhow::Result<()> {
        let is_due = self.due(cx, steps).is_some_and(|due| now >= due);
        let Some(warning) = cx.run.warning.filter(|_| is_due) else { return Ok(()) };
        self.is_sent = true;
        // As in Slurm, a batch script's shell gets the warning only on request, since the signal would kill it.
        let warns_main = warning.batch_only || cx.run.command.script.is_none();
        let is_meant = |step: &Step| if step.ends_job { warns_main } else { !warning.batch_only };
        let origin = format!("its own --signal warning, {} before the time limit", warning.before);
        signal_tasks(steps, is_meant, warning.signal, &origin)
    }
}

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
