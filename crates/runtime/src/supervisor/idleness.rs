//! Detects an idle job, and decides when to warn it and when to end it.

use std::time::{Duration, Instant};

use super::context::Context;
use super::gpu_monitor::Monitor;
use jobfence_types::Span;

/// Usage is averaged over one poll interval, so a burst shorter than this can be missed.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Times are on the job's clock, so a suspended job is not idle.
#[derive(Default)]
pub struct Idleness {
    since: Duration,
    warned_at: Option<Duration>,
    looked_at: Duration,
    /// When the next poll is due.
    due: Duration,
    cpu_seconds: f64,
    /// The sum of the GPUs' utilisation readings, and their count.
    gpu_busy: (f64, f64),
}

/// What to do about the job. Each text is a sentence for its user.
pub enum Change {
    WorksAgain,
    Warn(String),
    End(String),
}

impl Idleness {
    pub fn due(&self, cx: &Context) -> Option<Instant> {
        cx.run.rules.idle.after.0?;
        cx.clock.reaches(self.due)
    }

    /// Call when `due`, with the report's usage up to date.
    pub fn check(&mut self, cx: &Context, gpus: Option<&Monitor>, now: Instant) -> Option<Change> {
        let (rules, clock) = (&cx.run.rules.idle, cx.clock.elapsed(now));
        let after = rules.after.0?;
        self.due =
            clock + (after.min(rules.grace).0 / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
        if self.has_worked(cx, gpus, clock)? {
            self.since = clock;
            return self.warned_at.take().map(|_| Change::WorksAgain);
        }
        let idle_for = Span::coarse((clock - self.since).as_secs_f64());
        let and_gpu = if gpus.is_some() { " and GPU" } else { "" };
        let what = format!("used next to no CPU{and_gpu} for {idle_for}");
        match self.warned_at {
            None if clock >= self.since + after.0 => {
                self.warned_at = Some(clock);
                let grace = rules.grace;
                Some(Change::Warn(format!(
                    "the job has {what}, and is ended in {grace} unless it works"
                )))
            }
            Some(warned_at) if clock >= warned_at + rules.grace.0 => {
                Some(Change::End(format!("the job was ended as idle: it had {what}")))
            }
            _ => None,
        }
    }

    /// Whether the job was active since the last poll. `None` while GPU use is unknown, as always for a MIG slice.
    fn has_worked(
        &mut self,
        cx: &Context,
        gpus: Option<&Monitor>,
        clock: Duration,
    ) -> Option<bool> {
        let rules = &cx.run.rules.idle;
        let gpu_busy = gpus.map(|gpus| (gpus.busy, gpus.is_memory_unreadable));
        let gpu_has_worked = match gpu_busy {
            None => false,
            Some((_, true)) => true,
            Some(((_, count), _)) if count == self.gpu_busy.1 => return None,
            Some(((sum, count), _)) => {
                (sum - self.gpu_busy.0) / (count - self.gpu_busy.1)
                    >= f64::from(rules.gpu_percent.max(1))
            }
        };
        // A job with a small CPU quota counts as active if it uses half of the quota.
        let half = cx.report.requested.cpu.share().map_or(f64::MAX, |share| share.as_f64() / 2.0);
        let least =
            rules.cpus.as_f64().min(half) * clock.saturating_sub(self.looked_at).as_secs_f64();
        let used = cx.report.usage.cpu_seconds - self.cpu_seconds;
        (self.looked_at, self.cpu_seconds) = (clock, cx.report.usage.cpu_seconds);
        self.gpu_busy = gpu_busy.map(|(busy, _)| busy).unwrap_or_default();
        Some(gpu_has_worked || used >= least)
    }
}
