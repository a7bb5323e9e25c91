//! The job's `--signal` warning, which comes before its time limit, preemption and idle reclaim.

use std::time::Instant;

use super::context::Context;
use super::signals::signal_tasks;
use super::steps::{Step, Steps};
use jobfence_types::{Cause, Span};

#[derive(Default)]
pub struct Warning {
    pub is_sent: bool,
    /// An ending that waits for the warning's lead time.
    pub delayed: Option<DelayedEnding>,
}

pub struct DelayedEnding {
    pub due: Instant,
    pub cause: Cause,
    pub reason: String,
}

impl Warning {
    /// When the warning before the time limit is due.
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
        self.send(cx, steps, &format!("{} before the time limit", warning.before))
    }

    /// How long an ending that the site orders waits after the warning. `None` if the job could not use that time.
    pub fn lead(cx: &Context, steps: &Steps) -> Option<Span> {
        let can_hear = !(steps.is_starting() || steps.is_ending() || cx.is_suspended())
            && steps.live.iter().any(|step| is_meant(cx, step) && !step.are_tasks_over());
        let lead = cx.run.warning.filter(|_| can_hear)?.before.min(cx.run.rules.max_signal_lead);
        (!lead.0.is_zero()).then_some(lead)
    }

    /// Sends the warning, unless the job has had it.
    pub fn send(&mut self, cx: &Context, steps: &mut Steps, when: &str) -> anyhow::Result<()> {
        let Some(warning) = cx.run.warning.filter(|_| !self.is_sent) else { return Ok(()) };
        self.is_sent = true;
        let origin = format!("its own --signal warning, {when}");
        signal_tasks(steps, |step| is_meant(cx, step), warning.signal, &origin)
    }
}

/// As in Slurm, a batch script's shell gets the warning only on request, since the signal would kill it.
fn is_meant(cx: &Context, step: &Step) -> bool {
    let batch_only = cx.run.warning.is_some_and(|warning| warning.batch_only);
    if step.ends_job { batch_only || !cx.run.is_main_a_shell } else { !batch_only }
}
