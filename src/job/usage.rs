//! What a job used.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::size::count;
use super::{Bytes, GpuUsage, Request};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// All kinds together, reclaimable file cache included.
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub memory_peak_bytes: Bytes,
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub anonymous_peak_bytes: Bytes,
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub shared_peak_bytes: Bytes,
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub cache_peak_bytes: Bytes,
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub swap_peak_bytes: Bytes,
    /// Whether the total peak comes from sampling, and not from the kernel's own record.
    pub memory_peak_sampled: bool,
    pub cpu_seconds: f64,
    /// The part of `cpu_seconds` from before the job's clock started: the launch and the TaskProlog.
    #[serde(default)]
    pub launch_cpu_seconds: f64,
    /// Time on the job's clock, which stops while it is suspended.
    pub elapsed_seconds: f64,
    pub suspended_seconds: f64,
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub io_read_bytes: Bytes,
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub io_write_bytes: Bytes,
    /// Processes and threads at one time.
    pub pids_peak: u32,
    pub pids_limit_hit: bool,
    /// Files in the job's own `/dev/shm`. They count as shared memory too.
    #[serde(default, with = "count")]
    #[schema(value_type = u64)]
    pub scratch_memory_peak_bytes: Bytes,
    #[serde(default, with = "count")]
    #[schema(value_type = u64)]
    pub scratch_disk_peak_bytes: Bytes,
    /// What the job left in its scratch, in memory and on disk.
    #[serde(default, with = "count")]
    #[schema(value_type = u64)]
    pub scratch_discarded_bytes: Bytes,
    #[serde(default)]
    pub scratch_limit_hit: bool,
    pub oom_kills: u64,
    /// Null for a job without GPUs.
    pub gpu: Option<GpuUsage>,
}

impl Usage {
    /// The peak without file cache, which would fill any limit.
    pub fn held_peak(&self) -> Bytes {
        Bytes(self.anonymous_peak_bytes.0 + self.shared_peak_bytes.0).min(self.memory_peak_bytes)
    }

    /// The CPU time that `elapsed_seconds` spans.
    pub fn clocked_cpu_seconds(&self) -> f64 {
        ((self.cpu_seconds - self.launch_cpu_seconds).max(0.0) * 1e6).round() / 1e6
    }

    /// How many CPUs the job kept busy, on average.
    pub fn busy_cpus(&self) -> Option<f64> {
        (self.elapsed_seconds > 0.0).then(|| self.clocked_cpu_seconds() / self.elapsed_seconds)
    }
}

/// Used against asked for, where 1 is all of it. Null where nothing was asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Efficiency {
    /// Anonymous and shared memory: cache would fill any limit.
    pub memory: Option<f64>,
    pub cpu: Option<f64>,
    pub time: Option<f64>,
}

impl Efficiency {
    pub fn of(usage: &Usage, request: &Request) -> Self {
        let ratio = |used: f64, asked: Option<f64>| {
            asked.filter(|asked| *asked > 0.0).map(|asked| (used / asked * 1e4).round() / 1e4)
        };
        let cpu_seconds = request.cpu.share().map(|share| share.as_f64() * usage.elapsed_seconds);
        Self {
            memory: ratio(usage.held_peak().0 as f64, Some(request.memory_bytes.0 as f64)),
            cpu: ratio(usage.clocked_cpu_seconds(), cpu_seconds),
            time: ratio(usage.elapsed_seconds, request.time_limit_seconds),
        }
    }
}
