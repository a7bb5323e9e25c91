//! Tells the person at a step's terminal that its time is running out. An interactive shell ignores SIGTERM, and
//! would be killed with no sign.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::context::Context;
use super::steps::{Step, Steps, connection};
use super::time_limit;
use crate::fence::Scope;
use jobfence_types::{Span, StepId};

const LEAD: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct TerminalNotices {
    /// With the limit, so that a step is told again after that has changed.
    told: BTreeSet<(StepId, Span)>,
}

struct Notice {
    step: StepId,
    limit: Span,
    reached_at: Instant,
    due: Instant,
}

fn terminal_steps(steps: &Steps) -> impl Iterator<Item = &Step> {
    steps
        .live
        .iter()
        .filter(|step| step.has_terminal() && step.client.is_some() && !step.are_tasks_over())
}

impl TerminalNotices {
    fn untold(&self, cx: &Context, steps: &Steps) -> Vec<Notice> {
        let notice = |step: &Step| {
            let limits = [time_limit::due(cx, steps), step.time_limit(cx)];
            let (reached_at, limit) = limits.into_iter().flatten().min()?;
            let due = reached_at.checked_sub(LEAD.min(limit.0 / 5))?;
            (!self.told.contains(&(step.id, limit))).then_some(Notice {
                step: step.id,
                limit,
                reached_at,
                due,
            })
        };
        terminal_steps(steps).filter_map(notice).collect()
    }

    pub fn due(&self, cx: &Context, steps: &Steps) -> Option<Instant> {
        self.untold(cx, steps).iter().map(|notice| notice.due).min()
    }

    pub fn tell_if_due(&mut self, cx: &Context, steps: &Steps, now: Instant) -> anyhow::Result<()> {
        self.told.retain(|(id, _)| steps.live.iter().any(|step| step.id == *id));
        for Notice { step, limit, reached_at, due } in self.untold(cx, steps) {
            if now < due {
                continue;
            }
            self.told.insert((step, limit));
            let left = Span::coarse(reached_at.saturating_duration_since(now).as_secs_f64().ceil());
            let is_of_job = time_limit::due(cx, steps).is_some_and(|(at, _)| at == reached_at);
            let whose =
                if is_of_job { format!("job {}", cx.report.id) } else { "this step".to_owned() };
            let text = format!("{whose} reaches its {limit} time limit in {left}");
            tell_terminals(
                cx,
                steps,
                if is_of_job { Scope::Job } else { Scope::Step(step) },
                Some(step),
                &text,
            )?;
        }
        Ok(())
    }
}

/// Writes a line about `subject` to the terminal of one step, or of all.
pub fn tell_terminals(
    cx: &Context,
    steps: &Steps,
    subject: Scope,
    only: Option<StepId>,
    text: &str,
) -> anyhow::Result<()> {
    for step in terminal_steps(steps).filter(|step| only.is_none_or(|id| id == step.id)) {
        // A client inside the subject writes to another step's terminal, which gets the line itself.
        let members = cx.fence.members(subject)?;
        if !step
            .client
            .as_ref()
            .and_then(connection::pid_of)
            .is_some_and(|pid| members.contains(&pid))
        {
            step.tell(format!("\njobfence: {text}\n"));
        }
    }
    Ok(())
}
