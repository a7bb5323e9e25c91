//! Reads a cgroup's `memory.stat` and its pressure stall (PSI) times.

use super::cgroup::{Cgroup, Result, field, parse};

/// In bytes. The first five kinds do not overlap.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct MemoryStat {
    pub anonymous: u64,
    pub shared: u64,
    /// Reclaimable memory: the page cache, and the dentry and inode caches.
    pub cache: u64,
    pub kernel: u64,
    pub socket: u64,
    /// The part of `cache` that is mapped, or has been read more than once.
    pub working_cache: u64,
    /// The total that was read again after it had been evicted.
    pub refaulted: u64,
}

impl MemoryStat {
    pub fn read(cgroup: &Cgroup) -> Result<Self> {
        let (text, path) = (cgroup.read("memory.stat")?, cgroup.0.join("memory.stat"));
        let figure = |key| parse::<u64>(field(&text, key), &path);
        // Older kernels lack some of these keys.
        let sum = |keys: &[&str]| -> u64 {
            keys.iter().filter_map(|key| field(&text, key)?.parse::<u64>().ok()).sum()
        };
        let (shared, kernel_caches) = (figure("shmem")?, figure("slab_reclaimable")?);
        // The `kernel` key was added in Linux 5.18.
        let kernel = sum(&["kernel"]).max(sum(&["slab", "kernel_stack", "pagetables", "percpu"]));
        let refaults = ["workingset_refault", "workingset_refault_file", "workingset_refault_anon"];
        Ok(Self {
            anonymous: figure("anon")?,
            shared,
            // The kernel counts shared memory as file cache too.
            cache: figure("file")?.saturating_sub(shared) + kernel_caches,
            kernel: kernel.saturating_sub(kernel_caches),
            socket: figure("sock")?,
            working_cache: figure("file_mapped")?.max(figure("active_file")?),
            refaulted: sum(&refaults).saturating_mul(procfs::page_size()),
        })
    }
}

/// Time stalled by a memory limit. Memory PSI omits most waits for evicted pages, which count as I/O.
/// So this is the larger of memory PSI and the share of I/O PSI that was spent on refaults.
pub(super) fn stall_seconds(cgroup: &Cgroup, refaulted: u64, read: u64) -> Option<f64> {
    let reread_part = (refaulted as f64 / read.max(1) as f64).min(1.0);
    let rereading = read_pressure(cgroup, "io", "full")? * reread_part;
    Some((pressure_seconds(cgroup, "memory")?.max(rereading) * 1e3).round() / 1e3)
}

/// Time in which some process waited for `cpu`, `memory` or `io`.
pub(super) fn pressure_seconds(cgroup: &Cgroup, resource: &str) -> Option<f64> {
    read_pressure(cgroup, resource, "some")
}

/// A kernel without PSI lacks the file, or refuses to read it.
fn read_pressure(cgroup: &Cgroup, resource: &str, row: &str) -> Option<f64> {
    let text = cgroup.read(&format!("{resource}.pressure")).ok()?;
    let row = text.lines().find(|line| line.starts_with(row))?;
    let micros = row.split_ascii_whitespace().find_map(|word| word.strip_prefix("total="))?;
    Some(micros.parse::<u64>().ok()? as f64 / 1e6)
}
