//! The licences that a job asks for, as in `matlab:2,ansys`.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use super::value::BadValue;

/// Slurm's `--licenses`: `matlab:8,stata`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Licences(pub BTreeMap<String, u32>);

impl FromStr for Licences {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let mut counts = BTreeMap::<String, u32>::new();
        for part in text.split([',', ';']).map(str::trim).filter(|part| !part.is_empty()) {
            let (name, count) = part.split_once([':', '*']).unwrap_or((part, "1"));
            let count: u32 =
                count.trim().parse().ok().filter(|_| !name.is_empty()).ok_or_else(|| {
                    BadValue::new(
                        text,
                        "a list of licences",
                        "write NAME[:COUNT], as in matlab:8,stata",
                    )
                })?;
            let sum = counts.entry(name.trim().to_owned()).or_default();
            *sum = sum.saturating_add(count);
        }
        counts.retain(|_, count| *count > 0);
        Ok(Self(counts))
    }
}

impl fmt::Display for Licences {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts: Vec<_> = self.0.iter().map(|(name, count)| format!("{name}:{count}")).collect();
        f.write_str(&parts.join(","))
    }
}
