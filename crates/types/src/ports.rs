//! The TCP ports that the node gives to jobs.

use std::ops::RangeInclusive;
use std::str::FromStr;

use super::value::{BadValue, text_value};

/// The most ports that one job may ask for.
pub const MAX_PORTS: u32 = 64;
const FIRST_UNPRIVILEGED: u16 = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortRange(pub RangeInclusive<u16>);

impl FromStr for PortRange {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let ends = first.trim().parse().ok().zip(last.trim().parse().ok());
        ends.filter(|(first, last)| (FIRST_UNPRIVILEGED..=*last).contains(first))
            .map(|(first, last)| Self(first..=last))
            .ok_or_else(|| {
                BadValue::new(text, "a range of ports", "write FIRST-LAST, within 1024-65535")
            })
    }
}

text_value!(PortRange, "25000-28999", "FIRST-LAST.", |range: &PortRange| {
    format!("{}-{}", range.0.start(), range.0.end())
});
