//! The job's usage samples for the daemon. A job that is polled anyway sends them unasked, and any other on demand.

use std::time::{Duration, Instant};

use super::context::Context;
use super::gpu_monitor::Monitor;
use super::limits::Limits;
use super::link::Link;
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

    /// Needs no timer of its own: the meter wakes the supervisor whenever a reading may have changed.
    pub fn is_due(&self, cx: &Context, limits: &Limits, has_gpus: bool, now: Instant) -> bool {
        let is_busy = limits.meter.cpu > self.base.1 || self.last.cpus_busy > 0.0 || has_gpus;
        let pause = if is_busy { WHILE_BUSY } else { WHILE_ASLEEP };
        // Delay the first sample, so that a short job avoids the cost.
        self.sent_at.map_or(cx.clock.elapsed(now) >= WHILE_BUSY, |then| now >= then + pause)
    }

    pub fn has_sent_one(&self) -> bool {
        self.sent_at.is_some()
    }

    pub fn skip(&mut self, now: Instant) {
        self.sent_at = Some(now);
    }

    pub fn answer(
        &mut self,
        cx: &Context,
        limits: &mut Limits,
        gpus: Option<&Monitor>,
        now: Instant,
    ) -> anyhow::Result<Reading> {
        self.last = self.take(cx, limits, gpus, now)?;
        Ok(self.last.clone())
    }

    /// Sends a reading, unless it is the same as the last.
    pub fn send(
        &mut self,
        cx: &Context,
        limits: &mut Limits,
        gpus: Option<&Monitor>,
        link: &mut Link,
        now: Instant,
    ) -> anyhow::Result<()> {
        let is_first = self.sent_at.replace(now).is_none();
        let reading = self.take(cx, limits, gpus, now)?;
        if is_first || reading != self.last {
            link.publish(&UsageSample { reading: &reading });
            self.last = reading;
        }
        Ok(())
    }

    fn take(
        &mut self,
        cx: &Context,
        limits: &mut Limits,
        gpus: Option<&Monitor>,
        now: Instant,
    ) -> anyhow::Result<Reading> {
        let (mut reading, last) = (limits.meter.reading(&cx.fence)?, &self.last);
        let gpu_busy = gpus.map(|gpus| gpus.busy).unwrap_or_default();
        let base = (cx.clock.elapsed(now), limits.meter.cpu, gpu_busy);
        let (then, _, (busy_sum, busy_count)) = std::mem::replace(&mut self.base, base);
        // Where nobody has asked for hours, the mean since the last reading would hide what the job does now.
        let since_last = base.0.saturating_sub(then);
        let (window, cpu_then) = match limits.meter.recent_cpu_mark(now) {
            Some((age, cpu)) if age < since_last => (age, cpu.as_secs_f64()),
            _ => (since_last.max(WHILE_BUSY), last.cpu_seconds),
        };
        let used = (reading.cpu_seconds - cpu_then).max(0.0);
        reading.cpus_busy = (used / window.as_secs_f64() * 1e3).round() / 1e3;
        reading.throttled_seconds +=
            limits.throttle.as_ref().map_or(0.0, |it| it.held.as_secs_f64());
        reading.oom_kills = limits.oom.as_ref().map_or(0, |oom| oom.kills);
        // Keep the counters monotonic: a process's I/O is in no total between its exit and its reaping.
        reading.io_read_bytes = reading.io_read_bytes.max(last.io_read_bytes);
        reading.io_write_bytes = reading.io_write_bytes.max(last.io_write_bytes);
        if let Some(gpus) = gpus {
            reading.xids.clone_from(&gpus.xids);
            reading.gpu_memory_bytes = gpus.held(now).map(|bytes| bytes.0);
            let fresh = (gpu_busy.1 > busy_count)
                .then(|| ((gpu_busy.0 - busy_sum) / (gpu_busy.1 - busy_count)).round() / 100.0);
            reading.gpu_utilization = reading.gpu_memory_bytes.and(fresh.or(last.gpu_utilization));
        }
        Ok(reading)
    }
}
