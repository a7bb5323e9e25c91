//! What `spank_get_item` tells a plugin about its job and its task.

use jobfence_sys::{SpankError, SpankItem};
use jobfence_types::{OsText, StepPlugins, Uid};

const UID: i32 = 0;
const GID: i32 = 1;
pub const JOB_ID: i32 = 2;
const STEP_ID: i32 = 3;
const NODE_COUNT: i32 = 4;
const NODE_INDEX: i32 = 5;
const LOCAL_TASK_COUNT: i32 = 6;
const TASK_COUNT: i32 = 7;
const CPU_COUNT: i32 = 8;
const ARGV: i32 = 9;
pub const ENVIRONMENT: i32 = 10;
const TASK_INDEX: i32 = 11;
const TASK_RANK: i32 = 12;
const TASK_STATUS: i32 = 13;
const TASK_PID: i32 = 14;
const RANK_OF_PID: i32 = 15;
const INDEX_OF_PID: i32 = 16;
const RANK_OF_INDEX: i32 = 17;
const INDEX_OF_RANK: i32 = 18;
const GROUPS: i32 = 19;
const VERSION: i32 = 20;
const VERSION_YEAR: i32 = 21;
const VERSION_MONTH: i32 = 22;
const VERSION_PATCH: i32 = 23;
const CPUS_PER_TASK: i32 = 24;
const JOB_CORES: i32 = 25;
const JOB_MEMORY: i32 = 26;
const STEP_CORES: i32 = 27;
const STEP_MEMORY: i32 = 28;
const RESTARTS: i32 = 29;
const ARRAY_JOB: i32 = 30;
const ARRAY_TASK: i32 = 31;

/// A Prolog or an Epilog has only the first three.
pub struct Job {
    pub id: u32,
    pub uid: Uid,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub argv: Vec<OsText>,
    pub step: StepPlugins,
}

/// The task that a callback is for.
#[derive(Clone, Copy)]
pub struct Task {
    pub index: u32,
    pub pid: i32,
    /// Its wait status, once it has ended.
    pub status: Option<i32>,
}

/// A plugin loads only under the Slurm that it was built for, so its own release is the site's.
pub fn version(item: i32, [year, month, patch]: [u8; 3]) -> Option<SpankItem> {
    Some(SpankItem::Text(match item {
        VERSION => format!("{year}.{month:02}.{patch}"),
        VERSION_YEAR => year.to_string(),
        VERSION_MONTH => format!("{month:02}"),
        VERSION_PATCH => patch.to_string(),
        _ => return None,
    }))
}

impl Job {
    /// `pids` is empty until the tasks have been forked.
    pub(crate) fn item(
        &self,
        item: i32,
        key: u32,
        task: Option<Task>,
        pids: &[Option<i32>],
    ) -> Result<SpankItem, SpankError> {
        use SpankItem::{Groups, I32, Text, U16, U32, U64, Words};
        let (step, task) = (&self.step, task.ok_or(SpankError::NoTask));
        let count = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
        let rank_of =
            |index: u32| step.ranks.get(index as usize).copied().ok_or(SpankError::NoSuchId);
        let index_of_pid = || match pids.iter().position(|pid| *pid == Some(key.cast_signed())) {
            None if pids.is_empty() => Err(SpankError::NotStarted),
            found => found.map(count).ok_or(SpankError::NoSuchId),
        };
        Ok(match item {
            UID => U32(self.uid.0),
            GID => U32(self.gid),
            JOB_ID => U32(self.id),
            STEP_ID => U32(step.step),
            NODE_COUNT => U32(step.node_count),
            NODE_INDEX => U32(step.node_index),
            LOCAL_TASK_COUNT => U32(count(step.ranks.len())),
            TASK_COUNT => U32(step.task_count),
            CPU_COUNT => U16(step.cpu_count.try_into().unwrap_or(u16::MAX)),
            ARGV => Words(self.argv.clone()),
            TASK_INDEX => U32(task?.index),
            TASK_RANK => U32(rank_of(task?.index)?),
            TASK_STATUS => I32(task?.status.ok_or(SpankError::NoTask)?),
            TASK_PID => I32(task?.pid),
            RANK_OF_PID => U32(rank_of(index_of_pid()?)?),
            INDEX_OF_PID => U32(index_of_pid()?),
            RANK_OF_INDEX => U32(rank_of(key)?),
            INDEX_OF_RANK => U32(count(
                step.ranks.iter().position(|rank| *rank == key).ok_or(SpankError::NoSuchId)?,
            )),
            GROUPS => Groups(self.groups.clone()),
            CPUS_PER_TASK => U32(step.cpus_per_task),
            JOB_CORES => Text(step.job_cores.clone()),
            JOB_MEMORY => U64(step.job_memory_mib),
            STEP_CORES => Text(step.step_cores.clone()),
            STEP_MEMORY => U64(step.step_memory_mib),
            RESTARTS => U32(step.restarts),
            ARRAY_JOB => U32(step.array_job),
            ARRAY_TASK => U32(step.array_task),
            _ => return Err(SpankError::BadArgument),
        })
    }
}
