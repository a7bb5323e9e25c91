//! A step that runs its command several times at once, as `srun` asks.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Invalid, OsText, check_path};

const MAX_RANKS: u32 = 4096;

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
}

impl Ranks {
    pub fn cpus(&self) -> Option<u32> {
        self.cpus_each.map(|each| each.saturating_mul(self.count))
    }

    /// Whether the step's main process is our task leader, with the tasks in its process group.
    pub fn keeps_a_leader(&self) -> bool {
        self.count > 1 || self.label
    }

    /// Whether there is nothing to do but run the command.
    pub fn is_plain(&self) -> bool {
        !self.keeps_a_leader()
            && [&self.input, &self.output, &self.error].iter().all(|it| it.is_none())
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        if !(1..=MAX_RANKS).contains(&self.count) {
            return Err(Invalid::new("ranks.count", format!("give 1 to {MAX_RANKS} tasks")));
        }
        if self.cpus_each == Some(0) {
            return Err(Invalid::new("ranks.cpus_each", "it cannot be 0"));
        }
        if self.gpus_each.is_some_and(|each| each > MAX_RANKS) {
            return Err(Invalid::new("ranks.gpus_each", "no node has so many"));
        }
        [("input", &self.input), ("output", &self.output), ("error", &self.error)]
            .into_iter()
            .try_for_each(|(field, path)| path.iter().try_for_each(|path| check_path(field, path)))
    }
}
