//! Measures the hugetlb pages that a job maps. The memory controller does not count them, and systemd
//! delegates no `hugetlb` controller, so they are sampled.

use std::collections::BTreeSet;

use nix::unistd::Pid;

use super::cgroup::{field, read_file};
use jobfence_types::Bytes;

pub(super) struct Mapped {
    pub bytes: Bytes,
    /// The process that maps the most.
    pub largest: Pid,
}

/// `None` if these processes map none.
pub(super) fn mapped_by(members: &BTreeSet<Pid>) -> Option<Mapped> {
    // A process may end at any moment, and an ordinary user may not read a setuid program's maps.
    let read = |pid: Pid, file| read_file(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let number = |text: &str, key| field(text, key)?.parse::<u64>().ok();
    let (mut private, mut shared, mut largest) = (0, 0, None);
    for &pid in members {
        let status = read(pid, "status");
        let Some(kib @ 1..) = number(&status, "HugetlbPages:") else { continue };
        let parent = field(&status, "PPid:").and_then(|pid| pid.parse().ok()).map(Pid::from_raw);
        // Between `vfork` and `exec`, a child shows its parent's pages as its own.
        if parent.is_some_and(|it| members.contains(&it) && jobfence_sys::share_memory(pid, it)) {
            continue;
        }
        // Read only for processes that have huge pages, since this walks the page tables.
        let maps = read(pid, "smaps_rollup");
        private += number(&maps, "Private_Hugetlb:").unwrap_or(0);
        // The kernel does not report which processes share which pages. Taking the maximum never counts one twice.
        shared = shared.max(number(&maps, "Shared_Hugetlb:").unwrap_or(0));
        largest = largest.max(Some((kib, pid)));
    }
    largest.map(|(_, largest)| Mapped { bytes: Bytes((private + shared) * 1024), largest })
}
