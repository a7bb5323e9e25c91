//! Measures the node's memory, and the part that tmpfs files and kernel objects keep from jobs.

use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;

use super::cgroup::{Cgroup, Result, field, parse, read_file, unless_gone};
use jobfence_types::Bytes;

/// Only these are measured, since the path to any other mount may lead through a dead NFS server.
const USUAL_TMPFS: [&str; 4] = ["/tmp", "/var/tmp", "/dev/shm", "/run"];

/// From `/proc/meminfo`.
pub(super) struct MemInfo {
    pub total: Bytes,
    pub swap: Bytes,
    /// Files in any tmpfs, and shared memory.
    pub shared: Bytes,
    /// The pools of all page sizes, used or not.
    pub huge_pages: Bytes,
}

impl MemInfo {
    pub fn read() -> Result<Self> {
        let path = "/proc/meminfo";
        let text = read_file(path)?;
        let size = |kib| parse::<u64>(kib, path).map(|kib| Bytes(kib.saturating_mul(1024)));
        Ok(Self {
            total: size(field(&text, "MemTotal:"))?,
            swap: size(field(&text, "SwapTotal:"))?,
            shared: size(field(&text, "Shmem:"))?,
            // A kernel without huge pages has no such line.
            huge_pages: size(field(&text, "Hugetlb:").or(Some("0")))?,
        })
    }
}

/// Memory that stays in use after its processes have gone, and that the kernel cannot reclaim.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Unreclaimable {
    /// The contents of tmpfs files, and shared memory.
    pub shared: u64,
    /// Kernel objects, such as the inodes of those files.
    pub slab: u64,
}

impl Unreclaimable {
    /// Includes descendant cgroups, even removed ones. `None` if the cgroup has no memory controller.
    pub fn of_cgroup(path: &Path) -> Result<Option<Self>> {
        let Some(stat) = unless_gone(Cgroup(path.to_owned()).read("memory.stat"))? else {
            return Ok(None);
        };
        let figure = |key| parse(field(&stat, key), path.join("memory.stat"));
        Ok(Some(Self { shared: figure("shmem")?, slab: figure("slab_unreclaimable")? }))
    }

    pub fn total(self) -> Bytes {
        Bytes(self.shared + self.slab)
    }

    pub fn without(self, part: Self) -> Self {
        Self {
            shared: self.shared.saturating_sub(part.shared),
            slab: self.slab.saturating_sub(part.slab),
        }
    }

    pub fn least(self, other: Self) -> Self {
        Self { shared: self.shared.min(other.shared), slab: self.slab.min(other.slab) }
    }
}

/// The bytes used in each of `USUAL_TMPFS` that is a tmpfs, largest first.
pub fn tmpfs_usage() -> Result<Vec<(PathBuf, Bytes)>> {
    let mounts = read_file("/proc/self/mounts")?;
    let is_tmpfs = |place: &&str| {
        // Columns: source, mount point, type. The last mount on a path hides the others.
        let rows = mounts.lines().map(|row| row.split(' ').skip(1).take(2).collect::<Vec<_>>());
        rows.rev()
            .find(|row| row.first() == Some(place))
            .is_some_and(|row| row.ends_with(&["tmpfs"]))
    };
    let measure = |place: &str| {
        let found =
            statvfs(place).map_err(|cause| super::Error::new("measure", place, cause.into()))?;
        let used = (found.blocks() - found.blocks_free()) * found.fragment_size();
        Ok((PathBuf::from(place), Bytes(used)))
    };
    let mut usage: Vec<_> =
        USUAL_TMPFS.into_iter().filter(is_tmpfs).map(measure).collect::<Result<_>>()?;
    usage.sort_by_key(|(_, used)| std::cmp::Reverse(*used));
    Ok(usage)
}

pub(super) fn swap_total() -> Result<Bytes> {
    Ok(MemInfo::read()?.swap)
}
