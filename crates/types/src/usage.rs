//! What a job used.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::size::count;
use super::{Bytes, GpuUsage, Request};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// All kinds together, reclaimable file cache included. 0 if it was never measured.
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
    /// The part of the cache that was mapped, or read more than once. Null where it was not measured.
    pub working_cache_peak_bytes: Option<u64>,
    /// The most that one ended process had resident, mapped files included. Null if none grew past its launch.
    pub process_peak_bytes: Option<u64>,
    /// Inodes, pipes, page tables and the like, but no kernel caches. Null at level `watched`.
    pub kernel_peak_bytes: Option<u64>,
    /// The buffers of network sockets. Null at level `watched`.
    pub socket_peak_bytes: Option<u64>,
    /// Reserved huge pages. Null if it was not seen to map any.
    pub huge_pages_peak_bytes: Option<u64>,
    /// Time spent waiting for memory, or to read evicted pages again. Null unless the job was at its limit, and the kernel counts it.
    pub memory_stall_seconds: Option<f64>,
    /// What was read again after it had been evicted. Null unless the job was at its limit.
    pub memory_refault_bytes: Option<u64>,
    /// The most CPUs that it kept busy between two samples, which are 1 to 30 s apart. Null for a job under a second.
    pub busy_cpus_peak: Option<f64>,
    /// The file systems of its directories and files that had no room when it ended.
    #[serde(default)]
    pub full_file_systems: Vec<FullFileSystem>,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct FullFileSystem {
    pub mount_point: String,
    pub lacks: Lack,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Lack {
    Space,
    Inodes,
    /// The user's, or the directory's.
    Quota,
}

impl std::fmt::Display for FullFileSystem {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let detail = match self.lacks {
            Lack::Space => "",
            Lack::Inodes => " (no inodes left)",
            Lack::Quota => " (disk quota exceeded)",
        };
        write!(f, "the file system {} was full{detail}", super::printable(&self.mount_point))
    }
}

impl Usage {
    /// The peak without file cache, which would fill any limit.
    /// `None` if the job ended before its memory was split into kinds.
    pub fn held_peak(&self) -> Option<Bytes> {
        let others = [self.kernel_peak_bytes, self.socket_peak_bytes, self.huge_pages_peak_bytes];
        let others: u64 = others.into_iter().flatten().sum();
        let held = Bytes(self.anonymous_peak_bytes.0 + self.shared_peak_bytes.0 + others);
        // Every live process has some anonymous memory.
        (self.anonymous_peak_bytes.0 > 0).then(|| held.min(self.memory_peak_bytes))
    }

    /// The least memory in which the same run is neither killed nor stalled, as far as the
    /// measurements tell: all but the cache that it used only once.
    pub fn memory_needed(&self) -> Option<Bytes> {
        const ENOUGH_SAMPLES_AFTER_SECONDS: f64 = 1.0;
        if self.memory_peak_sampled && self.elapsed_seconds < ENOUGH_SAMPLES_AFTER_SECONDS {
            return None;
        }
        let (total, cache) = (self.memory_peak_bytes.0, self.cache_peak_bytes.0);
        let working = self.working_cache_peak_bytes.unwrap_or(cache).min(cache);
        // A spike between two samples shows only in the kernel's total peak.
        let held = self.held_peak()?.0.max(total.saturating_sub(cache));
        // Page cache that grew later can hide that spike, but a process's own peak RSS still shows it.
        let needed = (held + working).max(self.process_peak_bytes.unwrap_or_default());
        Some(Bytes(needed.min(total) + self.swap_peak_bytes.0))
    }

    /// Whether the job spent much of its time rereading pages that its memory limit had evicted.
    pub fn is_stalled_on_memory(&self, request: &Request) -> bool {
        let Some(refaulted) = self.memory_refault_bytes else { return false };
        match self.memory_stall_seconds {
            // The kernel counts only part of the rereading time, so a tenth is significant. It also counts
            // reclaim for data that is read once, which more memory would not avoid, so require refaults too.
            Some(stalled) => {
                stalled >= (self.elapsed_seconds / 10.0).max(0.5)
                    && refaulted >= request.memory_bytes.0 / 4
            }
            None => refaulted / 20 >= request.memory_bytes.0,
        }
    }

    /// What may have slowed the job or made it fail, though no limit ended it; a clause each.
    pub fn hindrances(&self, request: &Request) -> Vec<String> {
        let stall = self.is_stalled_on_memory(request).then(|| {
            let time = self.memory_stall_seconds.map(|stalled| {
                format!(
                    " for at least {:.0}% of its time",
                    (stalled / self.elapsed_seconds).min(1.0) * 100.0
                )
            });
            format!(
                "the job was stalled on memory{} at its {} limit, and had to read {} again",
                time.unwrap_or_default(),
                request.memory_bytes,
                Bytes(self.memory_refault_bytes.unwrap_or_default())
            )
        });
        let full = self.full_file_systems.iter().map(|full| format!("{full} when the job ended"));
        stall.into_iter().chain(full).collect()
    }

    /// False for a job that never ran, or whose supervisor was lost before it reported any CPU time.
    pub fn has_cpu_time(&self) -> bool {
        self.cpu_seconds > 0.0
    }

    /// The CPU time that `elapsed_seconds` spans.
    pub fn clocked_cpu_seconds(&self) -> f64 {
        ((self.cpu_seconds - self.launch_cpu_seconds).max(0.0) * 1e6).round() / 1e6
    }

    /// How many CPUs the job kept busy, on average.
    pub fn busy_cpus(&self) -> Option<f64> {
        (self.elapsed_seconds > 0.0 && self.has_cpu_time())
            .then(|| self.clocked_cpu_seconds() / self.elapsed_seconds)
    }
}

/// Used against asked for, where 1 is all of it. Null where nothing was asked for, or measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Efficiency {
    /// Without cache, which would fill any limit.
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
            memory: usage
                .held_peak()
                .and_then(|held| ratio(held.0 as f64, Some(request.memory_bytes.0 as f64))),
            cpu: ratio(usage.clocked_cpu_seconds(), cpu_seconds).filter(|_| usage.has_cpu_time()),
            time: ratio(usage.elapsed_seconds, request.time_limit_seconds),
        }
    }
}
