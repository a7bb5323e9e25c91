//! Arrays: one submission that makes many jobs.

use std::collections::BTreeSet;
use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::JobId;
use super::value::{BadValue, text_value};

/// Bounds the cost of parsing an array, which happens before the node's own limit is known.
const MAX_TASKS: usize = 100_001;

/// Slurm's `--array`: `0-15`, `1,3,7`, `0-15:4`, each perhaps with `%N`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    /// Ascending, and never empty.
    indices: Vec<u32>,
    /// The step written after a colon, if all indices are that far apart; else 1.
    step: u32,
    /// How many may run at once.
    pub limit: Option<NonZeroU32>,
}

impl Array {
    /// `None` if `indices` is empty.
    pub fn new(indices: impl IntoIterator<Item = u32>, limit: Option<NonZeroU32>) -> Option<Self> {
        let indices = Vec::from_iter(BTreeSet::from_iter(indices));
        // A short list reads better than a range with a step.
        let step =
            if let [first, second, _, _, _, _, ..] = indices[..] { second - first } else { 1 };
        (!indices.is_empty()).then(|| Self { indices, step: 1, limit }.with_step(step))
    }

    fn with_step(self, step: u32) -> Self {
        let is_even = self.indices.windows(2).all(|pair| pair[1] - pair[0] == step);
        Self { step: if is_even { step } else { 1 }, ..self }
    }

    pub fn indices(&self) -> &[u32] {
        &self.indices
    }

    pub fn least(&self) -> u32 {
        self.indices.first().copied().unwrap_or_default()
    }

    pub fn greatest(&self) -> u32 {
        self.indices.last().copied().unwrap_or_default()
    }

    pub fn step(&self) -> u32 {
        self.step
    }

    fn parse(text: &str) -> Option<Self> {
        let number = |text: &str| text.trim().parse::<u32>().ok();
        let (list, limit) = text.split_once('%').unwrap_or((text, "0"));
        // MATLAB writes the brackets, and squeue puts the limit inside them.
        let limit = number(limit.trim().trim_end_matches(']'))?;
        let (mut indices, mut widest) = (Vec::new(), 1);
        for part in list.trim().trim_start_matches('[').trim_end_matches(']').split(',') {
            let (range, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last, step) = (number(first)?, number(last)?, number(step)?);
            if step == 0 || first > last {
                return None;
            }
            widest = step.max(widest);
            indices.extend((first..=last).step_by(step as usize).take(MAX_TASKS + 1));
            if indices.len() > MAX_TASKS {
                return None;
            }
        }
        Self::new(indices, NonZeroU32::new(limit)).map(|array| array.with_step(widest))
    }
}

impl FromStr for Array {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let fix = "write up to 100,001 indices as 0-15, 1,3,7 or 0-15:4, and %N to run N at once";
        Self::parse(text).ok_or_else(|| BadValue::new(text, "an array", fix))
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let run = |run: &[u32]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run.iter().map(u32::to_string).collect(),
        };
        if self.step > 1 {
            write!(f, "{}-{}:{}", self.least(), self.greatest(), self.step())?;
        } else {
            let runs = self.indices.chunk_by(|a, b| b - a == 1).map(run);
            f.write_str(&runs.collect::<Vec<_>>().join(","))?;
        }
        self.limit.map_or(Ok(()), |limit| write!(f, "%{limit}"))
    }
}

text_value!(
    Array,
    "0-15%4",
    "Indices such as 0-15, 1,3,7 or 0-15:4; %N runs N at once.",
    Array::to_string
);

/// A job's place in its array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ArrayTask {
    /// As in Slurm, this is also the id of its last task.
    pub job: JobId,
    pub index: u32,
    /// How many may run at once.
    #[schema(value_type = Option<u32>)]
    pub limit: Option<NonZeroU32>,
}

/// A job as people name it: `12` or, for one task of an array, `12_3`. An array's id means all of its tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobRef {
    pub job: JobId,
    pub index: Option<u32>,
}

impl JobRef {
    pub fn of(id: JobId, array: Option<ArrayTask>) -> Self {
        Self { job: array.map_or(id, |task| task.job), index: array.map(|task| task.index) }
    }

    pub fn covers(self, id: JobId, array: Option<ArrayTask>) -> bool {
        let own = Self::of(id, array);
        self == own || (self.index.is_none() && [id, own.job].contains(&self.job))
    }
}

impl From<JobId> for JobRef {
    fn from(job: JobId) -> Self {
        Self { job, index: None }
    }
}

impl FromStr for JobRef {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let (job, index) = text.trim().split_once('_').unwrap_or((text, "*"));
        let index = (index != "*").then(|| index.parse()).transpose();
        job.parse().and_then(|job| Ok(Self { job, index: index? })).map_err(|_| {
            BadValue::new(text, "a job's id", "write a number, or ID_INDEX for a task of an array")
        })
    }
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.job)?;
        self.index.map_or(Ok(()), |index| write!(f, "_{index}"))
    }
}

text_value!(
    JobRef,
    "12_3",
    "A job's or an array's id, or ID_INDEX for one task.",
    JobRef::to_string
);

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn reads_slurms_forms() {
        let cases = [
            ("1-9:2%2", "1-9:2%2", 2),
            ("1,3,5", "1,3,5", 1),
            ("3-4:5", "3-3:5", 5),
            ("[1-3]", "1-3", 1),
            ("[1-3%2]", "1-3%2", 1),
            ("7,0,1,2,7%0", "0-2,7", 1),
            ("0-100:10", "0-100:10", 10),
        ];
        for (text, shown, step) in cases {
            let array: Array = text.parse().unwrap();
            assert_eq!((array.to_string().as_str(), array.step()), (shown, step));
        }
        for text in ["", "3-1", "1-3:0", "-1", "a", "1,", "1%x", "0-4294967295"] {
            assert!(text.parse::<Array>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_arrays_id_covers_its_tasks() {
        let task = Some(ArrayTask { job: JobId(5), index: 2, limit: None });
        let covers = |text: &str| text.parse::<JobRef>().unwrap().covers(JobId(7), task);
        assert_eq!(["5", "5_*", "5_2", "7"].map(covers), [true; 4]);
        assert_eq!(["5_3", "7_2", "6"].map(covers), [false; 3]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn survives_a_round_trip(indices in prop::collection::vec(0u32..30, 1..20), scale in 1u32..4, limit in 0u32..3) {
            let array = Array::new(indices.into_iter().map(|index| index * scale), NonZeroU32::new(limit)).unwrap();
            prop_assert_eq!(array.to_string().parse(), Ok(array));
        }
    }
}
