//! Parses the job, array task and step ids on a Slurm command line.

use std::fmt;
use std::str::FromStr;

use anyhow::Context;

use super::steps::StepName;
use jobfence_types::{Array, JobId, JobRef, Summary};

/// `12`, `12_3` or `12_[1-4]`, perhaps with a step: `12.0`.
#[derive(Clone, Debug, PartialEq)]
pub struct JobSelector {
    job: JobId,
    tasks: Option<Array>,
    pub step: Option<StepName>,
    /// Written as `12_*`.
    is_whole_array: bool,
}

impl JobSelector {
    /// Parses a list of ids, separated by commas or spaces outside brackets.
    pub fn list(text: &str) -> anyhow::Result<Vec<Self>> {
        let mut is_inside = false;
        let is_between = |c: char| {
            is_inside = (is_inside || c == '[') && c != ']';
            !is_inside && (c == ',' || c.is_whitespace())
        };
        text.split(is_between).filter(|item| !item.is_empty()).map(str::parse).collect()
    }

    fn parse(text: &str) -> Option<Self> {
        let (job, step) =
            text.split_once('.').map_or((text, None), |(job, step)| (job, Some(step)));
        let is_whole_array = job.ends_with("_*");
        let (job, tasks) = job.split_once('_').unwrap_or((job, "*"));
        Some(Self {
            is_whole_array,
            job: job.parse().ok()?,
            tasks: (tasks != "*").then(|| tasks.parse()).transpose().ok()?,
            step: step.map(str::parse).transpose().ok()?,
        })
    }

    fn only_index(&self) -> Option<u32> {
        if let [index] = self.tasks.as_ref()?.indices() { Some(*index) } else { None }
    }

    /// The reference to send to the daemon, which accepts only a single task or a whole array.
    pub fn reference(&self) -> JobRef {
        JobRef { job: self.job, index: self.only_index() }
    }

    /// Whether this may mean either an array or its last task, which has the same id and is `own`.
    pub fn is_ambiguous_in(&self, own: &Summary) -> bool {
        let is_bare = self.tasks.is_none() && !self.is_whole_array;
        is_bare && own.id == self.job && own.queue.array.is_some_and(|task| task.job == own.id)
    }

    pub fn covers(&self, job: &Summary) -> bool {
        match &self.tasks {
            None => JobRef::from(self.job).covers(job.id, job.queue.array),
            Some(tasks) => job.queue.array.is_some_and(|task| {
                task.job == self.job && tasks.indices().binary_search(&task.index).is_ok()
            }),
        }
    }
}

impl FromStr for JobSelector {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        Self::parse(text).with_context(|| format!("Invalid job id: {text}"))
    }
}

impl fmt::Display for JobSelector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.tasks, self.only_index()) {
            (Some(tasks), None) => write!(f, "{}_[{tasks}]", self.job)?,
            (_, index) => JobRef { job: self.job, index }.fmt(f)?,
        }
        self.step.map_or(Ok(()), |step| write!(f, ".{step}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_ids_tasks_and_steps() {
        let picks = JobSelector::list("12,13_3 14_[1,3-4],15.0,16_2.batch,17_*").unwrap();
        let shown: Vec<_> = picks.iter().map(JobSelector::to_string).collect();
        assert_eq!(shown, ["12", "13_3", "14_[1,3-4]", "15.0", "16_2.batch", "17"]);
        for text in ["x", "12_", "12.", "12.x", "_3", "12_[3-1]", "-1"] {
            assert!(JobSelector::list(text).is_err(), "{text}");
        }
    }
}
