//! Sets of CPUs, and fractions of one.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use super::value::{BadValue, scaled_decimal, text_value};

/// Logical CPUs, written in the kernel's list form: `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CpuSet(BTreeSet<u16>);

impl CpuSet {
    /// The kernel's largest `NR_CPUS`.
    pub const CAPACITY: u16 = 8192;

    pub fn iter(&self) -> impl Iterator<Item = u16> + '_ {
        self.0.iter().copied()
    }

    pub fn count(&self) -> u32 {
        u32::try_from(self.0.len()).unwrap_or(u32::MAX)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        !self.0.is_disjoint(&other.0)
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }

    pub fn within(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    pub fn add(&mut self, other: &Self) {
        self.0.extend(other.iter());
    }
}

impl FromIterator<u16> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u16>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl FromStr for CpuSet {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let number = |text: &str| text.trim().parse::<u16>().ok().filter(|n| *n < Self::CAPACITY);
        let mut ranges = Vec::new();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (number(first), number(last)) {
                (Some(first), Some(last)) if first <= last => ranges.push((first, last)),
                _ => return Err(BadValue::new(text, "a list of CPUs", "write it as 0-3,8")),
            }
        }
        // Each CPU is visited once, however often a request repeats a range.
        ranges.sort_unstable();
        let mut cpus = BTreeSet::new();
        for (first, last) in ranges {
            let unseen = cpus.last().map_or(first, |highest| first.max(highest + 1));
            cpus.extend(unseen..=last);
        }
        Ok(Self(cpus))
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let cpus: Vec<u16> = self.iter().collect();
        let runs = cpus.chunk_by(|a, b| a + 1 == *b).filter_map(|run| match run {
            [only] => Some(only.to_string()),
            [first, .., last] => Some(format!("{first}-{last}")),
            [] => None,
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

text_value!(CpuSet, "0-3,8", "A list of logical CPUs.", CpuSet::to_string);

/// CPU time per second, in thousandths of a CPU: the finest quota that `cpu.max` can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CpuShare(u32);

impl CpuShare {
    pub fn whole(cpus: u32) -> Self {
        Self(cpus.saturating_mul(1000))
    }

    pub fn percent(of_one: u8) -> Self {
        Self(u32::from(of_one) * 10)
    }

    pub fn thousandths(self) -> u64 {
        self.0.into()
    }

    pub fn as_f64(self) -> f64 {
        f64::from(self.0) / 1000.0
    }

    /// The fewest CPUs on which the whole share can be used.
    pub fn cpus_needed(self) -> u32 {
        self.0.div_ceil(1000)
    }
}

impl FromStr for CpuShare {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        scaled_decimal(text.trim(), 1000)
            .and_then(|thousandths| u32::try_from(thousandths).ok())
            .filter(|thousandths| *thousandths > 0)
            .map(Self)
            .ok_or_else(|| {
                BadValue::new(text, "a CPU share", "write a number above 0, such as 0.5")
            })
    }
}

impl fmt::Display for CpuShare {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.as_f64().fmt(f)
    }
}

text_value!(CpuShare, "0.5", "A number of CPUs, in steps of 0.001.", |s: &CpuShare| s.as_f64());

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn merges_and_orders_ranges() {
        assert_eq!("8, 2-3,0-2,1\n".parse::<CpuSet>().unwrap().to_string(), "0-3,8");
        for text in ["3-1", "a", "0-99999", "1--2", "-1"] {
            assert!(text.parse::<CpuSet>().is_err(), "{text}");
        }
    }

    #[test]
    fn shares_are_exact() {
        assert_eq!("0.07".parse(), Ok(CpuShare(70)));
        assert_eq!("1.001".parse::<CpuShare>().unwrap().cpus_needed(), 2);
        for text in ["0", "-1", "NaN", "inf", "0,5"] {
            assert!(text.parse::<CpuShare>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn sets_survive_a_round_trip(cpus in prop::collection::btree_set(0u16..64, 0..40)) {
            let set = CpuSet(cpus);
            prop_assert_eq!(set.to_string().parse(), Ok(set));
        }
    }
}
