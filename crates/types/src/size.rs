//! Amounts of memory and data.

use std::fmt;
use std::str::FromStr;

use super::value::{BadValue, scaled_decimal, split_number, text_value};

/// A number of bytes. As in Slurm, units are binary and a bare number means MiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

const UNITS: [(&str, u64); 5] =
    [("P", 1 << 50), ("T", 1 << 40), ("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)];

/// The kernel keeps sizes in signed integers.
const TOO_LARGE: u64 = 1 << 62;

impl Bytes {
    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    /// Rounds up to whole MiB and multiplies by `count`, saturating at the largest size that can be parsed back.
    pub fn whole_mib_times(self, count: u32) -> Self {
        let mib = self.0.div_ceil(1 << 20).saturating_mul(count.into());
        Self::mib(mib.min((TOO_LARGE >> 20) - 1))
    }

    /// The shortest spelling that loses nothing.
    fn exact(&self) -> String {
        match UNITS.iter().find(|(_, size)| self.0 >= *size && self.0.is_multiple_of(*size)) {
            Some((unit, size)) => format!("{}{unit}", self.0 / size),
            None => format!("{}B", self.0),
        }
    }
}

impl FromStr for Bytes {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let (number, unit) = split_number(text.trim());
        let scale = match unit.to_ascii_uppercase().as_str() {
            "" => Some(1 << 20),
            "B" => Some(1),
            unit => UNITS.iter().find_map(|(prefix, size)| {
                matches!(unit.strip_prefix(prefix)?, "" | "B" | "I" | "IB").then_some(*size)
            }),
        };
        let fix = "write a number and a unit (B, K, M, G or T), such as 64M or 1.5G";
        scale
            .and_then(|scale| scaled_decimal(number, scale))
            .filter(|bytes| *bytes < TOO_LARGE)
            .map(Self)
            .ok_or_else(|| BadValue::new(text, "a size", fix))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some((unit, size)) = UNITS.iter().find(|(_, size)| self.0 >= *size) else {
            return write!(f, "{} B", self.0);
        };
        let number = format!("{:.1}", self.0 as f64 / *size as f64);
        write!(f, "{} {unit}iB", number.trim_end_matches(".0"))
    }
}

text_value!(
    Bytes,
    "1.5G",
    "A size in B, K, M, G or T (binary). A bare number is MiB.",
    Bytes::exact
);

/// Serializes `Bytes` as a plain integer, for fields that are named `*_bytes`.
pub(super) mod count {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Bytes;

    pub fn serialize<S: Serializer>(bytes: &Bytes, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_u64(bytes.0)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Bytes, D::Error> {
        u64::deserialize(input).map(Bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn reads_every_spelling_of_a_unit() {
        for text in ["1536", "1536M", "1536mb", "1.5G", "1.5 GiB", "1.5gi", " 1572864k "] {
            assert_eq!(text.parse(), Ok(Bytes::mib(1536)), "{text}");
        }
    }

    #[test]
    fn refuses_what_is_no_size() {
        for text in ["", "M", ".", "-1G", "1,5G", "1.2.3G", "12X", "1e3", "9999999P", "1 G B"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_rounded_or_multiplied_size_reads_back() {
        assert_eq!(Bytes(1).whole_mib_times(3), Bytes::mib(3));
        for (size, count) in [(TOO_LARGE - 1, 1), (4000 << 40, 2000), (1 << 61, u32::MAX)] {
            let size = Bytes(size).whole_mib_times(count);
            assert_eq!(size.exact().parse(), Ok(size));
        }
    }

    #[test]
    fn shows_sizes_for_people() {
        let shown = [0, 1023, 64 << 20, 100 << 20, 1536 << 20].map(|n| Bytes(n).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "64 MiB", "100 MiB", "1.5 GiB"]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn survives_a_round_trip(count in 0u64..1 << 40, shift in 0..21) {
            let size = Bytes(count << shift);
            prop_assert_eq!(size.exact().parse(), Ok(size));
        }
    }
}
