//! Detects an idle job, warns it, and then ends it.

use std::time::{Duration, Instant};

use super::life::Job;
use super::verdict::Failure;
use jobfence_types::{Cause, Span, State};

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

impl Job {
    pub fn idleness_due(&self) -> Option<Instant> {
        self.run
            .rules
            .idle
            .after
            .0
            .filter(|_| !self.is_ending() && !self.report.requested.assigned)?;
        self.clock.reaches(self.idleness.due)
    }

    pub fn watch_idleness(&mut self, now: Instant) -> anyhow::Result<()> {
        let rules = self.run.rules.idle.clone();
        let Some(after) =
            rules.after.0.filter(|_| self.idleness_due().is_some_and(|due| now >= due))
        else {
            return Ok(());
        };
        let clock = self.clock.elapsed(now);
        self.idleness.due =
            clock + (after.min(rules.grace).0 / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
        let Some(has_worked) = self.has_worked(clock)? else { return Ok(()) };
        if has_worked {
            self.idleness.since = clock;
            if self.idleness.warned_at.take().is_some() {
                self.enter(State::Running, "the job is running");
            }
            return Ok(());
        }
        let idle_for = Span::coarse((clock - self.idleness.since).as_secs_f64());
        let what = format!(
            "used next to no CPU{} for {idle_for}",
            if self.gpus.is_some() { " and GPU" } else { "" }
        );
        match self.idleness.warned_at {
            None if clock >= self.idleness.since + after.0 => {
                self.idleness.warned_at = Some(clock);
                let warning =
                    format!("the job has {what}, and is ended in {} unless it works", rules.grace);
                self.enter(State::Running, warning.clone());
                rules.signal.map_or(Ok(()), |signal| {
                    self.signal_tasks(|_| true, signal, "the site's warning to an idle job")
                })?;
                let told = self.tell_user(format!("jobfence: warning: {warning}\n"));
                self.note_failure(told);
                Ok(())
            }
            Some(warned_at) if clock >= warned_at + rules.grace.0 => {
                let reason = format!("the job was ended as idle: it had {what}");
                self.terminate(&Failure::Ordered(Cause::Idle, reason.clone()), &reason)
            }
            _ => Ok(()),
        }
    }

    /// Whether the job was active since the last poll. `None` while GPU use is unknown, as always for a MIG slice.
    fn has_worked(&mut self, clock: Duration) -> anyhow::Result<Option<bool>> {
        self.update_usage()?;
        let (last, rules) = (&mut self.idleness, &self.run.rules.idle);
        let gpu_busy = self.gpus.as_ref().map(|gpus| (gpus.busy, gpus.is_memory_unreadable));
        let gpu_has_worked = match gpu_busy {
            None => false,
            Some((_, true)) => true,
            Some(((_, count), _)) if count == last.gpu_busy.1 => return Ok(None),
            Some(((sum, count), _)) => {
                (sum - last.gpu_busy.0) / (count - last.gpu_busy.1)
                    >= f64::from(rules.gpu_percent.max(1))
            }
        };
        // A job with a small CPU quota counts as active if it uses half of the quota.
        let half = self.report.requested.cpu.share().map_or(f64::MAX, |share| share.as_f64() / 2.0);
        let least =
            rules.cpus.as_f64().min(half) * clock.saturating_sub(last.looked_at).as_secs_f64();
        let used = self.report.usage.cpu_seconds - last.cpu_seconds;
        (last.looked_at, last.cpu_seconds) = (clock, self.report.usage.cpu_seconds);
        last.gpu_busy = gpu_busy.map(|(busy, _)| busy).unwrap_or_default();
        Ok(Some(gpu_has_worked || used >= least))
    }
}
