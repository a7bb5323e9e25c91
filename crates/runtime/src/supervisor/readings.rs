//! Pushes the job's usage samples to the daemon, so that a metrics scrape need not query supervisors.

use std::time::{Duration, Instant};

use super::life::Job;
use super::protocol::UsageSample;
use jobfence_types::Reading;

/// Just under the meter's longest interval for a busy job, so that each of those samples is sent.
const WHILE_BUSY: Duration = Duration::from_millis(900);
/// An idle job is sampled too, since it can still be stalled or swapped out.
const WHILE_ASLEEP: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Readings {
    /// Whether the connected daemon has asked for usage samples.
    pub are_wanted: bool,
    last: Reading,
    /// `None` if the connected daemon has not been sent `last`.
    sent_at: Option<Instant>,
    /// At the last sample: elapsed time, CPU time, and the sum and count of the GPU utilisation readings.
    base: (Duration, Duration, (f64, f64)),
}

impl Readings {
    pub fn begin(&mut self, are_wanted: bool) {
        (self.are_wanted, self.sent_at) = (are_wanted, None);
    }
}

impl Job {
    /// Needs no timer of its own: the meter wakes the supervisor whenever a reading may have changed.
    pub fn send_due_reading(&mut self, now: Instant) {
        let Readings { last, sent_at, base: (_, cpu, _), .. } = &self.readings;
        let is_busy = self.meter.cpu > *cpu || last.cpus_busy > 0.0 || self.gpus.is_some();
        let pause = if is_busy { WHILE_BUSY } else { WHILE_ASLEEP };
        // Delay the first sample, so that a short job avoids the cost.
        if sent_at.map_or(self.clock.elapsed(now) >= WHILE_BUSY, |then| now >= then + pause) {
            self.send_reading(now);
        }
    }

    pub fn send_reading(&mut self, now: Instant) {
        if !self.readings.are_wanted || self.link.watcher.is_none() {
            return;
        }
        let is_first = self.readings.sent_at.replace(now).is_none();
        if is_first {
            // Send the report too, so that the daemon gets the launch timings.
            self.publish();
        }
        match self.take_reading(now) {
            Ok(reading) if is_first || reading != self.readings.last => {
                self.link.publish(&UsageSample { reading: &reading });
                self.readings.last = reading;
            }
            result => self.note_failure(result.map(drop)),
        }
    }

    fn take_reading(&mut self, now: Instant) -> anyhow::Result<Reading> {
        let (mut reading, last) = (self.meter.reading(&self.fence)?, &self.readings.last);
        let gpu_busy = self.gpus.as_ref().map(|gpus| gpus.busy).unwrap_or_default();
        let base = (self.clock.elapsed(now), self.meter.cpu, gpu_busy);
        let (then, _, (busy_sum, busy_count)) = std::mem::replace(&mut self.readings.base, base);
        let seconds = base.0.saturating_sub(then).as_secs_f64().max(WHILE_BUSY.as_secs_f64());
        reading.cpus_busy =
            ((reading.cpu_seconds - last.cpu_seconds) / seconds * 1e3).round() / 1e3;
        reading.throttled_seconds += self.throttle.as_ref().map_or(0.0, |it| it.held.as_secs_f64());
        reading.oom_kills = self.oom.as_ref().map_or(0, |oom| oom.kills);
        // Keep the counters monotonic: a process's I/O is in no total between its exit and its reaping.
        reading.io_read_bytes = reading.io_read_bytes.max(last.io_read_bytes);
        reading.io_write_bytes = reading.io_write_bytes.max(last.io_write_bytes);
        if let Some(gpus) = &self.gpus {
            reading.xids.clone_from(&gpus.xids);
            reading.gpu_memory_bytes = gpus.held(now).map(|bytes| bytes.0);
            let fresh = (gpu_busy.1 > busy_count)
                .then(|| ((gpu_busy.0 - busy_sum) / (gpu_busy.1 - busy_count)).round() / 100.0);
            reading.gpu_utilization = reading.gpu_memory_bytes.and(fresh.or(last.gpu_utilization));
        }
        Ok(reading)
    }
}
