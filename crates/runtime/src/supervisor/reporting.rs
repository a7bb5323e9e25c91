//! Keeping the job's report up to date.

use std::time::{Duration, Instant};

use super::life::Job;
use jobfence_types::{Efficiency, Level, Report, State, Usage, Verdict};

impl Job {
    pub fn update_usage(&mut self) -> anyhow::Result<()> {
        if self.verdict.is_some() || !self.fence.can_be_read() {
            return Ok(());
        }
        let now = Instant::now();
        let seconds = |time: Duration| time.as_millis() as f64 / 1e3;
        let launch_cpu_seconds = self.report.usage.launch_cpu_seconds;
        let read = self.meter.usage(&self.fence);
        let read = read.map(|usage| self.report.usage = Usage { launch_cpu_seconds, ..usage });
        let usage = &mut self.report.usage;
        usage.elapsed_seconds = seconds(self.clock.elapsed(now));
        usage.suspended_seconds = seconds(self.clock.paused(now));
        self.disk_watch.iter().for_each(|watch| watch.describe(usage));
        usage.oom_kills = self.oom.as_ref().map_or(0, |oom| oom.kills);
        usage.gpu = self.gpus.as_ref().map(|gpus| gpus.usage(now));
        self.report.efficiency = Efficiency::of(usage, &self.report.requested);
        if let Some(gpus) = &self.gpus {
            self.report.gpu_faults.clone_from(&gpus.faults);
            gpus.notes.iter().for_each(|note| self.report.note(note));
        }
        self.notice_mps();
        if self.meter.strayed {
            self.report.note("the job moved threads off its CPUs, and they were put back");
        }
        Ok(read?)
    }

    pub fn measure_launch(&mut self) -> anyhow::Result<()> {
        let Report { timings, started_at, usage, .. } = &mut self.report;
        if self.fence.can_be_read() {
            usage.launch_cpu_seconds = self.meter.read_cpu(&self.fence)?.as_micros() as f64 / 1e6;
        }
        if let Some(started_at) = started_at.filter(|_| !self.main.has_failure()) {
            let all = jiff::Timestamp::now().duration_since(started_at).as_secs_f64();
            timings.launch_seconds =
                Some((all - timings.prolog_seconds.unwrap_or_default()).max(0.0));
        }
        Ok(())
    }

    pub fn list_steps(&mut self) {
        if self.verdict.is_some() {
            return;
        }
        let state = self.report.verdict.state;
        let mut steps: Vec<_> = self
            .steps()
            .filter(|step| {
                step.role.is_none() && !(step.is_main() && self.report.requested.assigned)
            })
            .map(|step| step.running_report(state))
            .chain(self.sets.iter().map(|set| set.running_report(state)))
            .chain(self.ended_steps.clone())
            .collect();
        steps.sort_by_key(|step| step.id);
        self.report.steps = steps;
    }

    /// Sets the job's state and reason, and notifies the daemon if they changed.
    pub fn enter(&mut self, state: State, reason: impl Into<String>) {
        let verdict = Verdict::ongoing(state, reason);
        if verdict != self.report.verdict {
            self.report.verdict = verdict;
            self.publish();
        }
    }

    pub fn publish(&mut self) {
        let updated = self.update_usage();
        self.note_failure(updated);
        self.list_steps();
        self.link.publish(&self.report);
    }

    pub fn note_missed_limit(&mut self) {
        let elapsed = self.clock.elapsed(Instant::now());
        if self.time_limit().0.is_some_and(|limit| elapsed > limit.0 + Duration::from_secs(1)) {
            self.report
                .note("the supervisor was stopped or stalled, so the time limit was not held");
        }
    }

    /// Notes a memory spike over the limit that sampling missed, but that the kernel's per-process peak shows.
    pub fn note_unseen_excess(&mut self) {
        let (peak, limit) =
            (self.report.usage.memory_peak_bytes, self.report.requested.memory_bytes);
        if self.report.enforcement.memory == Level::Watched
            && peak > limit
            && !self.main.has_failure()
            && !self.report.requested.follows_slurm()
        {
            self.report.note(format!("the peak of {peak} is above the {limit} limit: it was mapped files, or fell between two samples"));
        }
    }

    pub fn note_failure(&mut self, result: anyhow::Result<()>) {
        if let Err(error) = result {
            self.report.note(format!("{error:#}"));
        }
    }
}
