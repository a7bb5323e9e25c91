//! A snapshot of the node for monitoring. It is built from cached data, without querying supervisors or NVML.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus::proto::MetricFamily;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{GpuList, Status};
use jobfence_types::{Allocation, Enforcement, Reading, Summary, Xids};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RunningJob {
    pub job: Summary,
    pub allocation: Allocation,
    pub enforcement: Enforcement,
    /// Null in the job's first second.
    pub reading: Option<Reading>,
}

impl RunningJob {
    pub fn cpus(&self) -> f64 {
        self.allocation.cpus_of(&self.job.requested).as_f64()
    }
}

#[derive(Default)]
pub struct Backlog {
    pub waiting: u32,
    pub held: u32,
    /// The longest wait among the jobs that are not held.
    pub longest_wait: Duration,
}

pub struct Snapshot {
    pub status: Status,
    /// The minimum enforcement levels in the configuration.
    pub minimum: Enforcement,
    pub jobs: Vec<RunningJob>,
    /// By partition.
    pub backlogs: BTreeMap<String, Backlog>,
    pub gpus: GpuList,
    pub scan_age: Option<Duration>,
    /// XID error counts by GPU UUID.
    pub xids: BTreeMap<String, Xids>,
    pub counters: Vec<MetricFamily>,
}

/// The jobs on each GPU or MIG slice, by GPU index and, for a slice, GPU instance id.
pub type JobsByGpu = BTreeMap<(u32, Option<u32>), Vec<jobfence_types::JobId>>;
