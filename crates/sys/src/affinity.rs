//! CPU affinity. libc's fixed mask stops at 1,024 CPUs; the kernel's does not.

use std::io;

use nix::unistd::Pid;

use super::check;
use jobfence_types::CpuSet;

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
    let mut mask: Mask = [if cpus.is_some() { 0 } else { u64::MAX }; _];
    for cpu in cpus.iter().flat_map(|cpus| cpus.iter()).filter(|cpu| *cpu < CpuSet::CAPACITY) {
        mask[usize::from(cpu / 64)] |= 1 << (cpu % 64);
    }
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
