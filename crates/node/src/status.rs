//! The API types for the node's status, drains and GPUs.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use jobfence_gpu::Sensors;
use jobfence_types::{Bytes, CpuSet, Cursor, Enforcement, Gpu, JobId, Summary, Uid};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Idle,
    Mixed,
    /// Drained, with jobs still running.
    Draining,
    Drained,
    /// Drained, and its jobs are ended.
    Down,
}

impl std::fmt::Display for NodeState {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// Why the node is drained. Listed with the most severe cause first.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum DrainCause {
    Down,
    #[default]
    Admin,
    /// A Prolog or Epilog failed.
    Hook,
    /// The journal was damaged and replaced, and the extent of the loss is unknown.
    DamagedJournal,
    /// The health check failed. This drain and those listed after it clear automatically when their cause does.
    HealthCheck,
    Unkillable,
    FullDisk,
    /// The controller allocates more memory than jobs can have.
    Memory,
}

impl std::fmt::Display for DrainCause {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl DrainCause {
    pub fn clears_itself(self) -> bool {
        self >= Self::HealthCheck
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Drain {
    pub reason: String,
    #[serde(default)]
    pub cause: DrainCause,
    /// The job that caused the drain.
    pub job: Option<JobId>,
    /// Who set the drain. The daemon's own uid if the node drained itself.
    pub by: Uid,
    #[schema(value_type = String, format = DateTime)]
    pub since: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NumaNode {
    pub id: u32,
    /// Each entry is one core's threads.
    #[schema(value_type = Vec<String>)]
    pub cores: Vec<CpuSet>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = NodeStatus)]
pub struct Status {
    pub name: String,
    pub version: String,
    /// What a job's `constraint` is matched against.
    #[serde(default)]
    pub features: Vec<String>,
    pub state: NodeState,
    /// The first of `drains`.
    pub drain: Option<Drain>,
    /// Every reason for which no job starts, gravest first.
    pub drains: Vec<Drain>,
    /// The strongest level that a job can get here.
    pub enforcement: Enforcement,
    #[schema(value_type = String)]
    pub cpus: CpuSet,
    /// The CPUs that no job holds exclusively.
    #[schema(value_type = String)]
    pub free_cpus: CpuSet,
    pub numa_nodes: Vec<NumaNode>,
    /// The total memory available to jobs.
    pub memory_bytes: u64,
    pub free_memory_bytes: u64,
    /// The part of `memory_bytes` that is neither free nor a running job's, such as files left in a tmpfs.
    #[serde(default)]
    pub withheld_memory_bytes: u64,
    /// What is using the withheld memory.
    pub withheld_memory_reason: Option<String>,
    /// Reserved as huge pages, and no part of `memory_bytes`.
    #[serde(default)]
    pub huge_pages_bytes: u64,
    /// The memory reserved for the node itself.
    pub reserved_memory_bytes: u64,
    /// The total disk space available to jobs for `tmp`.
    pub disk_scratch_bytes: u64,
    pub running_jobs: usize,
    pub pending_jobs: usize,
    /// The latest event. Follow from here to miss nothing after this answer.
    pub cursor: Cursor,
}

impl Status {
    /// The sum of the running jobs' memory limits.
    pub fn allocated_memory_bytes(&self) -> u64 {
        self.memory_bytes.saturating_sub(self.free_memory_bytes + self.withheld_memory_bytes)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum GpuState {
    Free,
    Allocated,
    Shared,
    Withheld,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct GpuStatus {
    #[serde(flatten)]
    pub gpu: Gpu,
    pub used_memory_bytes: u64,
    #[serde(default)]
    pub sensors: Sensors,
    pub state: GpuState,
    /// Why the GPU would not be given to a new job.
    pub reason: Option<String>,
    pub holders: Vec<GpuHolder>,
    /// Null unless it is in MIG mode.
    pub mig_profiles: Option<Vec<String>>,
    pub slices: Vec<SliceStatus>,
}

impl GpuStatus {
    /// The total GPU memory that this card's jobs may use.
    pub fn allocated_memory(&self) -> Bytes {
        let whole = self.gpu.memory_bytes.0;
        Bytes(match self.mig_profiles {
            Some(_) => {
                self.slices.iter().filter(|it| it.holder.is_some()).map(|it| it.memory_bytes).sum()
            }
            None => self.holders.iter().map(|holder| holder.memory_bytes.unwrap_or(whole)).sum(),
        })
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SliceOrigin {
    /// Made for one job, and destroyed after it.
    OnDemand,
    Layout,
    /// Made by someone else: used, and never destroyed.
    Foreign,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SliceStatus {
    /// Null unless it has exactly one compute instance.
    pub uuid: Option<String>,
    pub profile: String,
    /// Its first memory slice.
    pub start: u32,
    pub memory_bytes: u64,
    pub used_memory_bytes: u64,
    pub origin: SliceOrigin,
    /// Why it would not be given to a job.
    pub reason: Option<String>,
    pub holder: Option<Summary>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct GpuHolder {
    pub job: Summary,
    /// The limit of a share; null for the whole card, or for slices.
    pub memory_bytes: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct GpuList {
    pub driver_version: Option<String>,
    /// Why the list is empty, short or out of date.
    pub problem: Option<String>,
    /// Whether each share gets an MPS daemon.
    pub mps: bool,
    pub gpus: Vec<GpuStatus>,
}
