//! Token bucket rate limiter.

use std::time::Instant;

/// Seconds' worth of tokens that may be taken at once.
const BURST_SECONDS: f64 = 5.0;

pub struct Bucket {
    pub per_second: f64,
    tokens: f64,
    filled_at: Instant,
}

impl Bucket {
    pub fn new(per_second: u32) -> Self {
        let per_second = f64::from(per_second);
        Self { per_second, tokens: per_second * BURST_SECONDS, filled_at: Instant::now() }
    }

    /// Returns whether there was a token to take.
    pub fn take(&mut self) -> bool {
        self.fill();
        let has_one = self.tokens >= 1.0;
        if has_one {
            self.tokens -= 1.0;
        }
        has_one
    }

    pub fn is_full(&mut self) -> bool {
        self.fill();
        self.tokens >= self.per_second * BURST_SECONDS
    }

    fn fill(&mut self) {
        let now = Instant::now();
        let earned = self.per_second * (now - self.filled_at).as_secs_f64();
        self.tokens = (self.tokens + earned).min(self.per_second * BURST_SECONDS);
        self.filled_at = now;
    }
}
