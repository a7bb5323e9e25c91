//! Resolves an id on jobfence's own command line to a job or an array's tasks.

use std::str::FromStr;

use anyhow::bail;

use super::client::{Client, no_such_job};
use super::{render, say};
use jobfence_types::{JobId, JobRef, JobResult, Summary};

/// `12`, `12_3` or `12_*`.
#[derive(Clone, Copy)]
pub struct Target {
    pub name: JobRef,
    /// Written as `12_*`.
    is_whole_array: bool,
}

impl FromStr for Target {
    type Err = <JobRef as FromStr>::Err;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self { name: text.parse()?, is_whole_array: text.trim().ends_with("_*") })
    }
}

/// The job that this command runs in, or whose hook runs it.
pub fn own_job() -> Option<JobId> {
    std::env::var("JOBFENCE_JOB_ID").ok()?.parse().ok()
}

impl Target {
    /// Makes an array's id always mean all tasks. For requests such as `release`, which no job sends to itself.
    pub fn whole(self) -> Self {
        Self { is_whole_array: true, ..self }
    }

    /// The jobs, ordered by array index; never empty. An array's id is also its last task's id. Inside
    /// that task the id means the task alone, as `$SLURM_JOB_ID` does in each of the other tasks.
    pub fn jobs(self, client: &Client) -> anyhow::Result<Vec<Summary>> {
        let (name, mut jobs) = (self.name, client.find(self.name)?);
        if jobs.is_empty() {
            match JobResult::decisive(&client.results(name)?) {
                Some(result) => bail!(
                    "the report of job {name} is older than the journal keeps; {}",
                    render::result(result)
                ),
                None => return Err(no_such_job(name)),
            }
        }
        let is_ambiguous = jobs.len() > 1 && !self.is_whole_array && own_job() == Some(name.job);
        if let Some(own) = jobs.iter().find(|job| is_ambiguous && job.id == name.job) {
            say(format!(
                "{name} is taken to mean this task, {}; for its whole array, write '{name}_*'",
                own.reference()
            ));
            jobs.retain(|job| job.id == name.job);
        }
        Ok(jobs)
    }
}
