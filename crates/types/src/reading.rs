//! Usage samples of a running job, and the durations of its launch and hooks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What a job uses now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Reading {
    pub cpu_seconds: f64,
    /// The part of that in the kernel. Null without a cgroup.
    pub system_seconds: Option<f64>,
    /// How many CPUs it has kept busy since the last reading, but over two minutes at most.
    pub cpus_busy: f64,
    /// Time for which its quota held it back.
    pub throttled_seconds: f64,
    pub anonymous_bytes: u64,
    pub shared_bytes: u64,
    pub cache_bytes: u64,
    pub swap_bytes: u64,
    /// Null at level `watched`, as is the next.
    pub kernel_bytes: Option<u64>,
    pub socket_bytes: Option<u64>,
    /// Null while it maps none.
    pub huge_pages_bytes: Option<u64>,
    pub oom_kills: u64,
    /// Time in which some process waited for `cpu`, `memory` or `io`. Empty where the kernel does not count it.
    pub pressure_seconds: BTreeMap<String, f64>,
    pub pids: u32,
    pub io_read_bytes: u64,
    pub io_write_bytes: u64,
    /// Null without GPUs, and while NVML gives no reading.
    pub gpu_memory_bytes: Option<u64>,
    /// From 0 to 1, since the last reading. Null also for a slice.
    pub gpu_utilization: Option<f64>,
    /// By the card's UUID.
    pub xids: BTreeMap<String, Xids>,
}

impl Reading {
    /// Memory in use, without the page cache, which would grow to fill any limit.
    pub fn held_bytes(&self) -> u64 {
        let others = [self.kernel_bytes, self.socket_bytes, self.huge_pages_bytes];
        let all = others.into_iter().flatten().chain([self.shared_bytes]);
        all.fold(self.anonymous_bytes, u64::saturating_add)
    }
}

/// The errors that a card has raised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Xids {
    pub fatal: u64,
    pub harmless: u64,
    /// The number of the latest.
    pub last: u64,
}

/// Null for what has not happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Timings {
    /// From the job's start until its command ran, less the Prolog.
    pub launch_seconds: Option<f64>,
    pub prolog_seconds: Option<f64>,
    pub epilog_seconds: Option<f64>,
}
