//! A CPU quota for hosts without the cpu controller: the job is frozen while it is over its quota.

use std::time::{Duration, Instant};

use jobfence_types::CpuShare;

/// A job may save up this many seconds of unused quota, so that a short command starts without being frozen.
const BURST_SECONDS: f64 = 0.5;

pub struct Throttle {
    share: f64,
    credit_seconds: f64,
    last: (Instant, Duration),
    /// The total time for which the job has been frozen.
    pub held: Duration,
}

impl Throttle {
    pub fn new(share: CpuShare, now: Instant) -> Self {
        let share = share.as_f64();
        Self {
            share,
            credit_seconds: share * BURST_SECONDS,
            last: (now, Duration::ZERO),
            held: Duration::ZERO,
        }
    }

    /// Takes the job's CPU time so far, and returns the time until which it must be frozen, if any.
    pub fn hold_until(&mut self, now: Instant, used: Duration) -> Option<Instant> {
        let (then, used_then) = self.last;
        let earned = self.share * now.duration_since(then).as_secs_f64();
        let spent = used.saturating_sub(used_then).as_secs_f64();
        self.last = (now, used.max(used_then));
        self.credit_seconds =
            (self.credit_seconds + earned - spent).min(self.share * BURST_SECONDS);
        let hold = Duration::try_from_secs_f64(-self.credit_seconds / self.share).ok()?;
        self.held += hold;
        now.checked_add(hold)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spinner_gets_its_share() {
        let start = Instant::now();
        let mut throttle = Throttle::new("0.25".parse().unwrap(), start);
        let (mut now, mut used) = (start, Duration::ZERO);
        while now < start + Duration::from_secs(100) {
            now += Duration::from_millis(20);
            used += Duration::from_millis(40);
            now = throttle.hold_until(now, used).unwrap_or(now);
        }
        assert!((25.0..25.3).contains(&used.as_secs_f64()), "{used:?}");
    }
}
