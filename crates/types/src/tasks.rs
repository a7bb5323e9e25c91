//! Steps of several tasks, as a controller starts them in a job that it has assigned.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Bytes, CpuSet, OsText, PmixWorld, Rlimit, StepId, StepPlugins, Umask};

/// A step's tasks. The format must stay compatible: older supervisors read it, and the journal stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskSet {
    /// The job's verdict is that of `StepId::MAIN`, if it has such a step.
    pub id: StepId,
    pub name: String,
    pub command: Vec<OsText>,
    /// If set, `command` holds the script's arguments.
    pub script: Option<OsText>,
    /// The complete environment: no default variables are added.
    pub env: BTreeMap<String, OsText>,
    /// Whether `env` goes on top of what the user's login shell sets.
    pub logs_in: bool,
    pub chdir: OsText,
    pub umask: Umask,
    pub rlimits: BTreeMap<Rlimit, Option<u64>>,
    /// Those that differ from the daemon's.
    #[serde(default)]
    pub hard_rlimits: BTreeMap<Rlimit, Option<u64>>,
    /// The step's memory limit, within the job's own.
    pub memory: Option<Bytes>,
    /// The step's CPUs, among the job's.
    #[serde(default)]
    pub cpus: Option<CpuSet>,
    pub oom_kills_all: bool,
    /// The UUIDs of the job's cards or slices that the step may open. Its tasks are not isolated
    /// from each other's GPUs, since that would break peer traffic over NVLink.
    pub gpus: Vec<String>,
    /// The job's own IMEX channel, where its controller gives them out.
    pub imex_channel: Option<u32>,
    /// The user's own hooks, which run inside the site's.
    pub prolog: Option<OsText>,
    pub epilog: Option<OsText>,
    /// Files that the relay opens, which private scratch must not hide. For a script, its stdout and stderr.
    pub outputs: Vec<OsText>,
    pub inputs: Vec<OsText>,
    /// I/O config for the controller's relay, which gives each task its stdio and is notified of its exit.
    pub relay: serde_json::Value,
    /// Whether the tasks are cancelled if the relay exits.
    pub needs_relay: bool,
    pub tasks: Vec<Task>,
    #[serde(default)]
    pub pmix: Option<PmixWorld>,
    #[serde(default)]
    pub plugins: Option<StepPlugins>,
    #[serde(default)]
    pub wrapper: Option<Wrapper>,
    /// Whether each task waits for SIGCONT before its first instruction, for a debugger.
    #[serde(default)]
    pub stops_at_start: bool,
}

/// A program that runs each task's command, as in a container. Both of its commands run as the user, inside the job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wrapper {
    /// Goes before the task's command.
    pub start: Vec<OsText>,
    /// Runs once the task has ended in any way, with its environment.
    pub cleanup: Vec<OsText>,
}

impl TaskSet {
    /// The approximate size of this step's description, in bytes.
    pub fn weight(&self) -> usize {
        const OVERHEAD: usize = 64;
        let own = self
            .tasks
            .iter()
            .flat_map(|task| task.command.iter().flatten().chain(task.env.values()));
        let texts = self
            .command
            .iter()
            .chain(&self.script)
            .chain(self.env.values())
            .chain(&self.outputs)
            .chain(&self.inputs)
            .chain(self.plugins.iter().flat_map(|it| &it.options).flat_map(|it| &it.value))
            .chain(own);
        texts
            .map(|text| text.as_bytes().len() + OVERHEAD)
            .chain(self.env.keys().map(String::len))
            .chain(self.pmix.iter().map(|world| world.size() * size_of::<u32>()))
            .sum()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Task {
    /// Overrides the step's command.
    pub command: Option<Vec<OsText>>,
    /// Applied on top of the step's environment.
    pub env: BTreeMap<String, OsText>,
    /// The task's CPU affinity. The enforced limit is still the step's CPUs.
    pub cpus: CpuSet,
    pub has_terminal: bool,
    #[serde(default)]
    pub memory_policy: Option<MemoryPolicy>,
}

/// The NUMA nodes from which a task gets its memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryPolicy {
    pub nodes: CpuSet,
    /// Whether the first node is only preferred, and others serve when it is full.
    pub is_preference: bool,
}

/// Which of a step's processes a signal is for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// Each task's first process.
    Main,
    Group,
    /// As `Main`, unless the site signals children too, or the signal stops, continues or kills.
    #[serde(rename = "all")]
    Step,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TasksReport {
    pub count: u32,
    /// Whether its relay did all of its work. Null until the step has ended, and if it had none.
    pub was_relayed: Option<bool>,
    pub user_microseconds: u64,
    pub system_microseconds: u64,
    pub cpu_microseconds: Spread,
    pub memory_peak_bytes: Spread,
    pub io_read_bytes: Spread,
    pub io_write_bytes: Spread,
    /// What its system calls read and wrote, whether a disk, the cache or a pipe served them.
    #[serde(default)]
    pub syscall_read_bytes: Spread,
    #[serde(default)]
    pub syscall_write_bytes: Spread,
    /// Sampled.
    #[serde(default)]
    pub virtual_peak_bytes: Spread,
    #[serde(default)]
    pub major_faults: Spread,
    /// The job's GPU memory at its most while the step ran. Null unless the step had all of the job's GPUs.
    #[serde(default)]
    pub gpu_memory_peak_bytes: Option<u64>,
    /// The job's mean over the same time, from 0 to 1 for each GPU, and summed over them.
    #[serde(default)]
    pub gpu_utilization: Option<f64>,
    /// Listed only on request.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pids: Vec<i32>,
    /// Listed only on request: the pid of each running task, and its index.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub task_pids: Vec<(i32, u32)>,
}

/// One figure over a step's tasks on this node, which count from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Spread {
    pub least: u64,
    pub least_task: u32,
    pub most: u64,
    pub most_task: u32,
    pub total: u64,
}

impl Spread {
    pub fn of(figures: impl Iterator<Item = u64> + Clone) -> Self {
        let (least, least_task) = figures.clone().zip(0..).min().unwrap_or_default();
        let (most, most_task) = figures.clone().zip(0..).max().unwrap_or_default();
        Self { least, least_task, most, most_task, total: figures.fold(0, u64::saturating_add) }
    }
}
