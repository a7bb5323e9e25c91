//! How Slurm writes lengths of time, sizes and resources.

use std::fmt::Display;
use std::str::FromStr;

use anyhow::Context;
use jiff::Timestamp;

use crate::slurm::moment::Moment;
use jobfence_types::{Bytes, Span};

pub const NULL: &str = "(null)";
const UNITS: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

pub fn or_null(value: Option<impl Display>) -> String {
    value.map_or(NULL.to_owned(), |value| value.to_string())
}

pub fn moment_or(at: Option<Timestamp>, otherwise: &str) -> String {
    at.map_or(otherwise.to_owned(), |at| Moment(at).to_string())
}

pub fn whole_seconds(seconds: f64) -> u64 {
    Span::coarse(seconds).0.as_secs()
}

/// `00:01:05` or `2-03:04:05`.
pub fn clock(seconds: u64) -> String {
    let (days, hours) = (seconds / 86_400, seconds / 3600 % 24);
    let rest = format!("{hours:02}:{:02}:{:02}", seconds / 60 % 60, seconds % 60);
    if days > 0 { format!("{days}-{rest}") } else { rest }
}

/// `1:05`, `3:04:05` or `2-03:04:05`.
pub fn short_clock(seconds: u64) -> String {
    match seconds {
        ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => clock(seconds),
    }
}

/// CPU time, which has milliseconds while it is below an hour: `01:05.250`.
pub fn fine_clock(seconds: f64) -> String {
    let time = std::time::Duration::try_from_secs_f64(seconds).unwrap_or_default();
    match time.as_secs() {
        whole if whole >= 3600 || time.is_zero() => clock(whole),
        whole => format!("{:02}:{:02}.{:03}", whole / 60, whole % 60, time.subsec_millis()),
    }
}

#[derive(Clone, Copy, Default)]
pub enum Units {
    /// The largest unit that loses nothing.
    #[default]
    Fitting,
    /// `--noconvert`: MiB for what was asked for, and KiB for what was measured.
    Unconverted,
    /// An index into `UNITS`.
    Fixed(usize),
}

impl FromStr for Units {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let letter = text.chars().next().map(|letter| letter.to_ascii_uppercase());
        let place = UNITS.iter().position(|unit| Some(*unit) == letter);
        place.map(Self::Fixed).context("write one of K, M, G, T or P")
    }
}

impl Units {
    pub fn asked(self, size: Bytes) -> String {
        self.write(size.0.div_ceil(1 << 20), 1)
    }

    pub fn measured(self, size: Bytes) -> String {
        self.write(size.0.div_ceil(1 << 10), 0)
    }

    fn write(self, count: u64, mut place: usize) -> String {
        let mut count = count as f64;
        match self {
            _ if count == 0.0 => return "0".to_owned(),
            Self::Unconverted => {}
            Self::Fitting => {
                while count >= 1024.0 && count % 512.0 == 0.0 && place + 1 < UNITS.len() {
                    (count, place) = (count / 1024.0, place + 1);
                }
            }
            Self::Fixed(wanted) => {
                let scale = |place: usize| (1u64 << (10 * place)) as f64;
                (count, place) = (count * scale(place) / scale(wanted), wanted);
            }
        }
        let decimals = if count.fract() == 0.0 { 0 } else { 2 };
        format!("{count:.decimals$}{}", UNITS[place])
    }
}

/// Slurm's trackable resources: `cpu=2,mem=2G,node=1`.
pub struct Tres(pub Vec<(&'static str, String)>);

impl Tres {
    /// Sorts by name, as `sacct` does.
    pub fn sorted(mut self) -> Self {
        self.0.sort();
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.retain(|(known, _)| *known != name);
        self
    }
}

impl Display for Tres {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let pairs: Vec<_> = self.0.iter().map(|(name, count)| format!("{name}={count}")).collect();
        f.write_str(&pairs.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_lengths_of_time() {
        assert_eq!(
            [0, 65, 4200, 183_900].map(short_clock),
            ["0:00", "1:05", "1:10:00", "2-03:05:00"]
        );
        assert_eq!([65, 183_900].map(clock), ["00:01:05", "2-03:05:00"]);
        assert_eq!([0.0, 65.25, 3600.5].map(fine_clock), ["00:00:00", "01:05.250", "01:00:00"]);
    }

    #[test]
    fn writes_sizes() {
        let asked =
            |units: Units| [0, 100, 1025, 1536, 2048].map(|mib| units.asked(Bytes::mib(mib)));
        assert_eq!(asked(Units::Fitting), ["0", "100M", "1025M", "1.50G", "2G"]);
        assert_eq!(asked(Units::Unconverted), ["0", "100M", "1025M", "1536M", "2048M"]);
        assert_eq!(asked("g".parse().unwrap()), ["0", "0.10G", "1.00G", "1.50G", "2G"]);
        assert_eq!(Units::Fitting.measured(Bytes(212_740 << 10)), "212740K");
    }
}
