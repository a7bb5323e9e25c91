//! Detects jumps of the wall clock, so that a jump forward does not cause the journal to be pruned early.

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};

/// Smaller jumps are harmless, and are ignored.
pub const MIN_JUMP: Duration = Duration::from_secs(60);

pub struct WallClock {
    last_look: (Instant, Timestamp),
    /// The sum of the forward jumps, and the time of the latest.
    gained: Option<(Duration, Instant)>,
}

impl WallClock {
    pub fn new(at: Instant, shows: Timestamp) -> Self {
        Self { last_look: (at, shows), gained: None }
    }

    /// Returns the jump since the previous call, if there was one.
    pub fn detect_jump(&mut self, at: Instant, shows: Timestamp) -> Option<SignedDuration> {
        let (then, showed) = std::mem::replace(&mut self.last_look, (at, shows));
        let passed = SignedDuration::try_from(at - then).ok()?;
        let jump = shows.duration_since(showed).saturating_sub(passed);
        if jump.unsigned_abs() < MIN_JUMP {
            return None;
        }
        // Backward jumps are not subtracted: records written while the clock was behind would seem too old.
        if jump.is_positive() {
            self.discount(jump.unsigned_abs(), at);
        }
        Some(jump)
    }

    /// Records `time` as a forward jump: wall-clock time that may not really have passed.
    pub fn discount(&mut self, time: Duration, at: Instant) {
        let earlier = self.gained.map_or(Duration::ZERO, |(earlier, _)| earlier);
        self.gained = Some((earlier.saturating_add(time), at));
    }

    /// How old a record must be by the wall clock to be certainly `age` old.
    pub fn age_with_jumps(&mut self, age: Duration, at: Instant) -> Duration {
        // Once `age` has passed since the last jump, all earlier records really are that old, so forget the jumps.
        self.gained.take_if(|(_, when)| at - *when > age);
        age.saturating_add(self.gained.map_or(Duration::ZERO, |(gained, _)| gained))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_ages_nothing_and_is_forgotten_when_it_no_longer_matters() {
        let days = |count: u64| Duration::from_secs(count * 86_400);
        let (zero, noon) = (Instant::now(), Timestamp::now());
        let mut clock = WallClock::new(zero, noon);
        assert_eq!(clock.detect_jump(zero + days(1), noon + days(1)), None);
        assert!(clock.detect_jump(zero + days(1), noon - days(99)).unwrap().is_negative());
        assert_eq!(clock.age_with_jumps(days(30), zero + days(1)), days(30));
        assert_eq!(
            clock.detect_jump(zero + days(2), noon + days(2)).unwrap().unsigned_abs(),
            days(100)
        );
        assert_eq!(clock.age_with_jumps(days(30), zero + days(31)), days(130));
        assert_eq!(clock.age_with_jumps(days(30), zero + days(33)), days(30));
    }
}
