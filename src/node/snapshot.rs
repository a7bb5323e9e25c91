//! The node at one moment, for those who watch it. Taking it asks no supervisor, and never NVML.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus::proto::MetricFamily;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{GpuList, Node, Result, Status};
use crate::job::{Allocation, Enforcement, Reading, Summary, Xids};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RunningJob {
    pub job: Summary,
    pub allocation: Allocation,
    pub enforcement: Enforcement,
    /// Null in the job's first second.
    pub reading: Option<Reading>,
}

#[derive(Default)]
pub struct Backlog {
    pub waiting: u32,
    pub held: u32,
    /// Of those that are not held.
    pub longest_wait: Duration,
}

pub struct Snapshot {
    pub status: Status,
    /// The least that the configuration asks for.
    pub minimum: Enforcement,
    pub jobs: Vec<RunningJob>,
    /// By partition.
    pub backlogs: BTreeMap<String, Backlog>,
    pub gpus: GpuList,
    pub scan_age: Option<Duration>,
    /// By the card's UUID.
    pub xids: BTreeMap<String, Xids>,
    pub counters: Vec<MetricFamily>,
}

/// The jobs on a card, or with an instance's number on one of its slices.
pub type Tenants = BTreeMap<(u32, Option<u32>), Vec<crate::job::JobId>>;

impl Node {
    /// The GPUs are as last scanned. They are scanned again in time for a further call at the same pace.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.with(|registry| registry.snapshot()).await
    }

    /// By NVML's index.
    pub async fn tenants(&self) -> Result<Tenants> {
        self.with(|registry| Ok(registry.tenants())).await
    }

    /// Why the node starts no job, if that is so.
    pub async fn obstacle(&self) -> Result<Option<String>> {
        self.with(|registry| Ok(registry.closure().map(|wait| wait.to_string()))).await
    }
}
