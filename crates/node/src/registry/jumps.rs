//! Handles jumps of the wall clock. Time limits and timeouts use the monotonic clock, and are not affected.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Registry;
use crate::Result;
use crate::wall_clock::MIN_JUMP;
use jobfence_types::{JobId, Report, Span, State};

/// Longer than any ordinary downtime of the daemon.
const LONG_DOWNTIME: Duration = Duration::from_secs(86_400);

impl Registry {
    /// Delays pruning after a long downtime, which looks the same as a clock that was set or is wrong after a boot.
    pub(super) fn defer_pruning_after_downtime(&mut self) -> Result<()> {
        let Some(oldest) = self.journal.oldest_event()? else { return Ok(()) };
        let age = u64::try_from(Timestamp::now().as_second().saturating_sub(oldest));
        let overdue = Duration::from_secs(age.unwrap_or_default())
            .saturating_sub(self.config.journal.keep_for.0);
        if overdue > LONG_DOWNTIME {
            tracing::warn!(
                "the journal's history is {} past journal.keep_for; the clock may have been set, so it is kept for now",
                Span(overdue)
            );
            self.upkeep.wall_clock.discount(overdue, Instant::now());
        }
        Ok(())
    }

    pub(super) fn watch_clock(&mut self) {
        let Some(jump) = self.upkeep.wall_clock.detect_jump(Instant::now(), Timestamp::now())
        else {
            return;
        };
        tracing::warn!(
            "the clock jumped {} by {}; time limits and the journal's history are not affected, and begin times follow the new clock",
            if jump.is_positive() { "forward" } else { "back" },
            Span::seconds((jump.unsigned_abs() + Duration::from_millis(500)).as_secs())
        );
        // Mark the running jobs as changed, since the queue computed their end times by the old clock.
        let running: Vec<JobId> = self.allocator.holder_ids().collect();
        for id in running {
            self.jobs.get_mut(&id).into_iter().for_each(|job| job.has_seen_jump = true);
            self.notifier.job_changed(id);
        }
        self.notifier.node_changed();
    }

    /// The job's report, with `started_at` corrected for a clock jump. The cleanup after a lost supervisor computes
    /// the job's elapsed time from that field.
    pub(super) fn report_with_corrected_start(&mut self, id: JobId) -> Result<Report> {
        self.watch_clock();
        let job = self.live(id)?;
        let mut report = job.report.clone();
        let seconds = report.usage.elapsed_seconds + report.usage.suspended_seconds;
        let age = Duration::try_from_secs_f64(seconds).unwrap_or_default() + job.as_of.elapsed();
        let began = Timestamp::now().checked_sub(age).ok();
        if let (Some(began), Some(dated)) = (began, report.started_at)
            && job.has_seen_jump
            && report.verdict.state != State::Pending
            && began.duration_since(dated).unsigned_abs() >= MIN_JUMP
        {
            report.note(format!(
                "the clock was set while it ran; by the old one it started at {dated:.0}"
            ));
            report.started_at = Some(began);
        }
        Ok(report)
    }
}
