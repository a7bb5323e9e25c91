//! What the kernel says that a cgroup's memory is, and how long its processes have waited.

use super::cgroup::{Cgroup, Result, field, parse};

/// In bytes. The first five kinds do not overlap.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct MemoryStat {
    pub anonymous: u64,
    pub shared: u64,
    /// What the kernel can drop: file contents, and its own caches of names and inodes.
    pub cache: u64,
    pub kernel: u64,
    pub socket: u64,
    /// The part of `cache` that is mapped, or has been read more than once.
    pub working_cache: u64,
    /// All that was read again after it had been evicted.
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
        // The total came with Linux 5.18.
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

/// Time lost to a memory limit. The kernel's figure leaves out the wait for most evicted pages,
/// which it counts as I/O, so the part of that which went on rereading is taken if it is more.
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
