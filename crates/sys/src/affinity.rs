//! CPU affinity and NUMA memory policy. libc's fixed mask stops at 1,024 CPUs; the kernel's does not.

use std::io;

use nix::unistd::Pid;

use super::check;
use jobfence_types::{CpuSet, MemoryPolicy};

type Mask = [u64; CpuSet::CAPACITY as usize / 64];

pub fn affinity(thread: Pid) -> io::Result<CpuSet> {
    let mut mask: Mask = [0; _];
    // SAFETY: the kernel writes at most the given size, which is that of `mask`.
    let written = check(unsafe {
        libc::syscall(
            libc::SYS_sched_getaffinity,
            thread.as_raw(),
            size_of::<Mask>(),
            &raw mut mask,
        )
    })?;
    let known = u16::try_from(written * 8).unwrap_or(CpuSet::CAPACITY).min(CpuSet::CAPACITY);
    Ok((0..known).filter(|cpu| mask[usize::from(cpu / 64)] >> (cpu % 64) & 1 == 1).collect())
}

/// `None` allows every CPU, which leaves the choice to the thread's cpuset.
pub fn set_affinity(thread: Pid, cpus: Option<&CpuSet>) -> io::Result<()> {
    let mask = cpus.map_or([u64::MAX; _], mask_of);
    // SAFETY: the kernel reads at most the given size, which is that of `mask`.
    check(unsafe {
        libc::syscall(
            libc::SYS_sched_setaffinity,
            thread.as_raw(),
            size_of::<Mask>(),
            &raw const mask,
        )
    })
    .map(drop)
}

/// Applies to the calling thread, and is inherited through `fork` and `exec`.
pub fn set_memory_policy(policy: &MemoryPolicy) -> io::Result<()> {
    /// The kernel's highest limit on NUMA nodes.
    const NODES: usize = 1024;
    let mode = if policy.is_preference { libc::MPOL_PREFERRED } else { libc::MPOL_BIND };
    let mask = mask_of(&policy.nodes);
    const { assert!(NODES < size_of::<Mask>() * 8) };
    // SAFETY: the kernel reads `NODES` bits, which `mask` has.
    check(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, &raw const mask, NODES + 1) })
        .map(drop)
}

fn mask_of(set: &CpuSet) -> Mask {
    let mut mask: Mask = [0; _];
    for bit in set.iter().filter(|bit| *bit < CpuSet::CAPACITY) {
        mask[usize::from(bit / 64)] |= 1 << (bit % 64);
    }
    mask
}
