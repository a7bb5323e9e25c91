//! A step that runs its command several times at once, as `srun` asks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::checks::{check_process, check_program};
use super::{Invalid, Mpi, OsText, check_path};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ranks {
    pub count: u32,
    /// How many of the job's CPUs each task takes. The step waits until no other such step has them.
    pub cpus_each: Option<u32>,
    /// How many of the job's GPUs the whole step takes. It waits for them likewise.
    pub gpus: Option<u32>,
    /// Whether the step takes its CPUs and GPUs without waiting.
    pub overlap: bool,
    /// How many of the step's GPUs each task is shown.
    pub gpus_each: Option<u32>,
    /// Put the rank before each line.
    pub label: bool,
    /// Patterns, which may hold `%t`; or `none`, `all` or one task's rank.
    pub input: Option<OsText>,
    pub output: Option<OsText>,
    pub error: Option<OsText>,
    pub append: bool,
    /// End all tasks once one has failed.
    pub kill_on_bad_exit: bool,
    /// Give each task a terminal as its stdout, so that it writes each line at once.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unbuffered: bool,
    /// The server through which the ranks of an MPI program find each other.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mpi: Option<Mpi>,
    /// A command for each task, in place of the step's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub programs: Vec<Vec<OsText>>,
}

impl Ranks {
    pub const MAX_COUNT: u32 = 4096;

    pub fn cpus(&self) -> Option<u32> {
        self.cpus_each.map(|each| each.saturating_mul(self.count))
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        if !(1..=Self::MAX_COUNT).contains(&self.count) {
            return Err(Invalid::new(
                "ranks.count",
                format!("give 1 to {} tasks", Self::MAX_COUNT),
            ));
        }
        if self.cpus_each == Some(0) {
            return Err(Invalid::new("ranks.cpus_each", "it cannot be 0"));
        }
        if self.gpus_each.is_some_and(|each| each > Self::MAX_COUNT) {
            return Err(Invalid::new("ranks.gpus_each", "no node has so many"));
        }
        if ![0, self.count as usize].contains(&self.programs.len()) {
            return Err(Invalid::new("ranks.programs", "give one command for each task"));
        }
        for command in &self.programs {
            check_program(command)?;
            check_process(command, &BTreeMap::new(), None)?;
        }
        [("input", &self.input), ("output", &self.output), ("error", &self.error)]
            .into_iter()
            .try_for_each(|(field, path)| path.iter().try_for_each(|path| check_path(field, path)))
    }
}
