//! A job's elapsed-time clock, which does not run before the launch or while the job is suspended.

use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Clock {
    began: Option<Instant>,
    paused_since: Option<Instant>,
    paused_before: Duration,
    stopped: Option<Instant>,
}

impl Clock {
    pub fn start(&mut self, now: Instant) {
        self.began.get_or_insert(now);
    }

    /// A stopped clock with the given readings, for a job whose supervisor was lost.
    pub fn stopped_at(now: Instant, elapsed: Duration, paused: Duration) -> Self {
        Self {
            began: now.checked_sub(elapsed + paused),
            paused_since: None,
            paused_before: paused,
            stopped: Some(now),
        }
    }

    /// Stops the clock permanently, so that cleanup does not count as the job's time.
    pub fn stop(&mut self, now: Instant) {
        self.resume(now);
        self.stopped.get_or_insert(now);
    }

    pub fn is_paused(&self) -> bool {
        self.paused_since.is_some()
    }

    pub fn pause(&mut self, now: Instant) {
        self.paused_since.get_or_insert(now);
    }

    /// Returns the length of the pause.
    pub fn resume(&mut self, now: Instant) -> Duration {
        let pause = self.paused_since.take().map_or(Duration::ZERO, |since| now - since);
        self.paused_before += pause;
        pause
    }

    pub fn paused(&self, now: Instant) -> Duration {
        self.paused_before + self.paused_since.map_or(Duration::ZERO, |since| now - since)
    }

    pub fn elapsed(&self, now: Instant) -> Duration {
        let now = self.stopped.unwrap_or(now);
        self.began.map_or(Duration::ZERO, |began| (now - began).saturating_sub(self.paused(now)))
    }

    /// When the clock will show `reading`, if it is running.
    pub fn reaches(&self, reading: Duration) -> Option<Instant> {
        self.began.filter(|_| !self.is_paused())?.checked_add(self.paused_before + reading)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_moves_the_deadline() {
        let (zero, seconds) = (Instant::now(), Duration::from_secs);
        let mut clock = Clock::default();
        assert_eq!(clock.reaches(seconds(10)), None);
        clock.start(zero);
        clock.pause(zero + seconds(4));
        assert_eq!(clock.reaches(seconds(10)), None);
        assert_eq!(clock.elapsed(zero + seconds(50)), seconds(4));
        clock.resume(zero + seconds(104));
        assert_eq!(clock.reaches(seconds(10)), Some(zero + seconds(110)));
        assert_eq!(clock.elapsed(zero + seconds(105)), seconds(5));
    }
}
