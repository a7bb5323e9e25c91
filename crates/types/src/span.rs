//! Lengths of time.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::value::{BadValue, scaled_decimal, split_number, text_value};

const SECOND: u64 = 1000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
/// Long enough for any job, and short enough that adding it to a timestamp cannot overflow.
const MAX_LENGTH: u64 = 36_500 * DAY;

/// A length of time, to the millisecond. A bare number means seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl Span {
    pub const fn seconds(count: u64) -> Self {
        Self(Duration::from_secs(count))
    }

    /// Cut to whole seconds, for showing.
    pub fn coarse(seconds: f64) -> Self {
        Self::seconds(Duration::try_from_secs_f64(seconds).unwrap_or_default().as_secs())
    }

    fn parse(text: &str, bare_unit: u64) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let millis = if text.contains([':', '-']) {
            clock_form(&text)
        } else {
            scaled_decimal(&text, bare_unit).or_else(|| unit_form(&text))
        };
        millis
            .filter(|millis| *millis <= MAX_LENGTH)
            .map(|millis| Self(Duration::from_millis(millis)))
    }
}

/// Slurm's `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`.
fn clock_form(text: &str) -> Option<u64> {
    let units: &[u64] = match (text.split_once('-'), text.matches(':').count()) {
        (Some((days, rest)), 0..=2) if !days.contains(':') && !rest.contains('-') => {
            &[DAY, HOUR, MINUTE, SECOND]
        }
        (None, 1) => &[MINUTE, SECOND],
        (None, 2) => &[HOUR, MINUTE, SECOND],
        _ => return None,
    };
    text.split([':', '-'])
        .zip(units)
        .try_fold(0u64, |sum, (field, unit)| sum.checked_add(scaled_decimal(field, *unit)?))
}

/// `90s`, `2h30m`, `1.5 hours`.
fn unit_form(mut text: &str) -> Option<u64> {
    let mut sum = 0u64;
    loop {
        let (number, rest) = split_number(text);
        let (unit, rest) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
        let scale = match unit {
            "ms" => 1,
            "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
            "m" | "min" | "mins" | "minute" | "minutes" => MINUTE,
            "h" | "hr" | "hrs" | "hour" | "hours" => HOUR,
            "d" | "day" | "days" => DAY,
            _ => return None,
        };
        sum = sum.checked_add(scaled_decimal(number, scale)?)?;
        text = rest.trim_start();
        if text.is_empty() {
            return Some(sum);
        }
    }
}

impl FromStr for Span {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        Self::parse(text, SECOND)
            .ok_or_else(|| BadValue::new(text, "a length of time", "write 30s, 5m, 2h30m or 7d"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut left = self.0.as_millis();
        if left == 0 {
            return f.write_str("0s");
        }
        for (unit, size) in [("d", DAY), ("h", HOUR), ("m", MINUTE), ("s", SECOND), ("ms", 1)] {
            let size = u128::from(size);
            if left >= size {
                write!(f, "{}{unit}", left / size)?;
                left %= size;
            }
        }
        Ok(())
    }
}

text_value!(Span, "30s", "A length of time. A bare number is seconds.", Span::to_string);

/// How long a job may run; `None` is no limit. As in Slurm, a bare number means minutes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeLimit(pub Option<Span>);

impl TimeLimit {
    pub fn from_seconds(seconds: Option<f64>) -> Self {
        Self(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).map(Span))
    }

    pub fn as_seconds(self) -> Option<f64> {
        self.0.map(|span| span.0.as_secs_f64())
    }

    pub fn is_longer_than(self, other: Self) -> bool {
        other.0.is_some_and(|other| self.0.is_none_or(|own| own > other))
    }
}

impl FromStr for TimeLimit {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        if ["-1", "unlimited", "infinite"].contains(&text.trim().to_ascii_lowercase().as_str()) {
            return Ok(Self(None));
        }
        let fix = "write 90s, 2h30m, minutes, M:S, H:M:S, D-H:M:S or unlimited";
        let span = Span::parse(text, MINUTE).ok_or(BadValue::new(text, "a time limit", fix))?;
        Ok(Self(Some(span).filter(|span| !span.0.is_zero())))
    }
}

impl fmt::Display for TimeLimit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Some(span) => span.fmt(f),
            None => f.write_str("unlimited"),
        }
    }
}

text_value!(
    TimeLimit,
    "2h30m",
    "90s, 2h30m, M:S, H:M:S, D-H:M:S or unlimited. A bare number is minutes.",
    TimeLimit::to_string
);

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn reads_slurm_and_unit_forms_to_the_second() {
        let cases = [
            ("5", 300),
            ("0:07", 7),
            ("1:02:03", 3723),
            ("1-2", 93_600),
            ("1-2:03", 93_780),
            ("1-2:03:04", 93_784),
            ("90s", 90),
            ("2H30M", 9000),
            ("1.5 hours 1 min", 5460),
        ];
        for (text, seconds) in cases {
            assert_eq!(text.parse(), Ok(TimeLimit(Some(Span::seconds(seconds)))), "{text}");
        }
    }

    #[test]
    fn zero_and_the_words_mean_no_limit() {
        for text in ["0", "-1", "UNLIMITED", "Infinite", "0:00"] {
            assert_eq!(text.parse(), Ok(TimeLimit(None)), "{text}");
        }
    }

    #[test]
    fn refuses_what_is_no_time() {
        for text in ["", "s", "-5", "1:2:3:4", "1:2-3", "1-2-3", "2h30", "5 weeks", "99999999d"] {
            assert!(text.parse::<TimeLimit>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn survives_a_round_trip(millis in 0..MAX_LENGTH) {
            let span = Span(Duration::from_millis(millis));
            prop_assert_eq!(span.to_string().parse(), Ok(span));
        }
    }
}
