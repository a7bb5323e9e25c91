//! Parses and formats timestamps as Slurm's commands do: in local time, without a zone.

use std::fmt;
use std::str::FromStr;

use anyhow::Context;
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

const FORMS: &str = "write now, now+1hour, today, tomorrow, midnight, noon, HH:MM[:SS], \
                     MM/DD[/YY] or YYYY-MM-DD[THH:MM[:SS]]";
const NAMED_HOURS: [(&str, i8); 5] =
    [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];
const UNITS: [(&str, i64); 5] =
    [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub Timestamp);

/// How to complete a time that has no date, or a date that has no year.
#[derive(Clone, Copy, PartialEq)]
pub enum DateBias {
    /// The next such time, as for `sbatch --begin`.
    Ahead,
    /// Today's, or this year's, as for `sacct --starttime`.
    Back,
}

impl Moment {
    pub fn read(text: &str, lean: DateBias) -> anyhow::Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        parse(&lower, lean, Timestamp::now(), TimeZone::system()).map(Self).context(FORMS)
    }
}

impl FromStr for Moment {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        Self::read(text, DateBias::Ahead)
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%dT%H:%M:%S").fmt(f)
    }
}

fn parse(text: &str, lean: DateBias, now: Timestamp, zone: TimeZone) -> Option<Timestamp> {
    if let Some(offset) = text.strip_prefix("now") {
        return now.checked_add(SignedDuration::from_secs(offset_seconds(offset.trim())?)).ok();
    }
    let local = now.to_zoned_datetime(zone.clone());
    let today = local.date();
    let day_of = |text| day(text, lean, today);
    let with_both = |(place, _)| {
        let (first, second) = (text[..place].trim(), text[place + 1..].trim());
        day_of(first).zip(clock(second)).or_else(|| day_of(second).zip(clock(first)))
    };
    let (day, clock) = match (day_of(text), clock(text)) {
        (Some(day), _) => (day, Time::midnight()),
        (_, Some(clock)) if lean == DateBias::Ahead && clock <= local.time() => {
            (today.tomorrow().ok()?, clock)
        }
        (_, Some(clock)) => (today, clock),
        _ => text.match_indices(['t', '-', ' ']).find_map(with_both)?,
    };
    Some(day.to_datetime(clock).to_zoned_datetime(zone).ok()?.timestamp())
}

/// `+90`, `-2days`, or nothing.
fn offset_seconds(text: &str) -> Option<i64> {
    if text.is_empty() {
        return Some(0);
    }
    let (count, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (_, seconds) = UNITS.into_iter().find(|(name, _)| name.starts_with(unit))?;
    let count: i64 =
        count.replace(' ', "").parse().ok().filter(|_| text.starts_with(['+', '-']))?;
    count.checked_mul(seconds)
}

fn numbers(text: &str, separators: &[char]) -> Option<Vec<i16>> {
    let number = |part: &str| part.parse().ok().filter(|_| !part.starts_with(['+', '-']));
    text.split(separators).map(number).collect()
}

fn day(text: &str, lean: DateBias, today: Date) -> Option<Date> {
    let date = |year, month: i16, day: i16| {
        Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()
    };
    let american = match text {
        "today" => return Some(today),
        "tomorrow" => return today.tomorrow().ok(),
        _ if text.contains('-') => {
            let [year @ (1000..), month, day] = numbers(text, &['-'])?[..] else { return None };
            return date(year, month, day);
        }
        // MMDD[YY]
        _ if [4, 6].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit()) => {
            (0..text.len()).step_by(2).map(|at| text[at..at + 2].parse().ok()).collect()
        }
        _ => numbers(text, &['/', '.']),
    };
    match american?[..] {
        [month, day, year] => date(if year < 100 { year + 2000 } else { year }, month, day),
        [month, day] => date(today.year(), month, day)
            .filter(|date| lean == DateBias::Back || *date >= today)
            .or_else(|| date(today.year() + 1, month, day).filter(|_| lean == DateBias::Ahead)),
        _ => None,
    }
}

fn clock(text: &str) -> Option<Time> {
    if let Some((_, hour)) = NAMED_HOURS.into_iter().find(|(name, _)| *name == text) {
        return Time::new(hour, 0, 0, 0).ok();
    }
    let halves = [("am", 0), ("pm", 12)];
    let half = halves.into_iter().find_map(|(end, hours)| Some((text.strip_suffix(end)?, hours)));
    let (hour, minute, second) = match numbers(half.map_or(text, |half| half.0).trim(), &[':'])?[..]
    {
        [hour] if half.is_some() => (hour, 0, 0),
        [hour, minute] => (hour, minute, 0),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    let hour = match half {
        Some((_, hours)) => (1..=12).contains(&hour).then(|| hour % 12 + hours)?,
        None => hour,
    };
    Time::new(hour.try_into().ok()?, minute.try_into().ok()?, second.try_into().ok()?, 0).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn read(text: &str, lean: DateBias) -> Option<String> {
        let now = "2026-12-25T13:30:00Z".parse().unwrap();
        parse(text, lean, now, TimeZone::UTC).map(|at| at.strftime("%F %T").to_string())
    }

    #[test]
    fn reads_slurms_forms() {
        let cases = [
            ("now", "2026-12-25 13:30:00"),
            ("now+90", "2026-12-25 13:31:30"),
            ("now+1hour", "2026-12-25 14:30:00"),
            ("now-2days", "2026-12-23 13:30:00"),
            ("today", "2026-12-25 00:00:00"),
            ("tomorrow", "2026-12-26 00:00:00"),
            ("midnight", "2026-12-26 00:00:00"),
            ("noon", "2026-12-26 12:00:00"),
            ("teatime", "2026-12-25 16:00:00"),
            ("4:05pm", "2026-12-25 16:05:00"),
            ("12:00:01 am", "2026-12-26 00:00:01"),
            ("noon tomorrow", "2026-12-26 12:00:00"),
            ("01/02", "2027-01-02 00:00:00"),
            ("010228", "2028-01-02 00:00:00"),
            ("01/02/25-08:15", "2025-01-02 08:15:00"),
            ("2026-03-04", "2026-03-04 00:00:00"),
            ("2026-03-04t05:06", "2026-03-04 05:06:00"),
        ];
        for (text, expected) in cases {
            assert_eq!(read(text, DateBias::Ahead).as_deref(), Some(expected), "{text}");
        }
        assert_eq!(read("noon", DateBias::Back).unwrap(), "2026-12-25 12:00:00");
        assert_eq!(read("01/02", DateBias::Back).unwrap(), "2026-01-02 00:00:00");
        for text in ["", "now5", "now+", "now+1year", "25:00", "13pm", "02/30", "2026-03", "5"] {
            assert_eq!(read(text, DateBias::Ahead), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(jobfence_types::testing::seeded())]

        #[test]
        fn what_it_reads_it_reads_again(text in "(now)?[-+0-9t:/ é]{0,20}(weeks|pm)?") {
            if let Some(shown) = read(&text, DateBias::Ahead).filter(|shown| !shown.starts_with(['-', '0'])) {
                prop_assert_eq!(read(&shown, DateBias::Back), Some(shown));
            }
        }
    }
}
