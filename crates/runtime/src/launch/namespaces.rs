//! Handles to a job's namespaces. The supervisor holds them open and stays outside; its children enter them.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::{CloneFlags, setns};
use nix::unistd::{Pid, chroot, fchdir};

use jobfence_sys::{self as sys, Forked};

pub struct Namespaces {
    mount: OwnedFd,
    /// The job's root directory. Entering a mount namespace would otherwise undo a `chroot`.
    root: OwnedFd,
    ipc: OwnedFd,
    pid: Option<OwnedFd>,
}

impl Namespaces {
    pub(super) fn of_this_process(with_pid: bool) -> io::Result<Self> {
        let paths = ["/proc/self/ns/mnt", "/", "/proc/self/ns/ipc"]
            .into_iter()
            .chain(with_pid.then_some("/proc/self/ns/pid"));
        Self::from_descriptors(
            paths.map(|path| File::open(path).map(Into::into)).collect::<Result<_, _>>()?,
        )
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    pub(crate) fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        [&self.mount, &self.root, &self.ipc].into_iter().chain(&self.pid).map(AsFd::as_fd).collect()
    }

    pub(super) fn from_descriptors(descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let mut all = descriptors.into_iter();
        let mut next = || all.next().ok_or(io::ErrorKind::UnexpectedEof);
        Ok(Self { mount: next()?, root: next()?, ipc: next()?, pid: all.next() })
    }

    /// Enters all but the PID namespace, which a process can only join at fork.
    pub(crate) fn enter(&self) -> nix::Result<()> {
        setns(&self.ipc, CloneFlags::CLONE_NEWIPC)?;
        setns(&self.mount, CloneFlags::CLONE_NEWNS)?;
        fchdir(&self.root)?;
        chroot(".")
    }
}

/// Starts a child of ours in the job's PID namespace, if it has one.
pub(super) fn fork_inside(
    namespaces: Option<&Namespaces>,
    cgroup: Option<BorrowedFd>,
    child: impl FnOnce(&Forked) -> u8,
) -> io::Result<Pid> {
    match namespaces.and_then(|all| all.pid.as_ref()) {
        Some(pid) => fork_after(|| setns(pid, CloneFlags::CLONE_NEWPID), cgroup, child),
        None => sys::fork_into(cgroup, child),
    }
}

/// Like `fork_inside`, for a process that has no later child.
pub(super) fn fork_last_inside(
    namespaces: Option<&Namespaces>,
    cgroup: Option<BorrowedFd>,
    child: impl FnOnce(&Forked) -> u8,
) -> io::Result<Pid> {
    namespaces
        .and_then(|all| all.pid.as_ref())
        .map_or(Ok(()), |pid| setns(pid, CloneFlags::CLONE_NEWPID))?;
    sys::fork_into(cgroup, child)
}

/// Forks a child in the PID namespace that `switch` selects, and restores ours for later children.
pub(super) fn fork_after(
    switch: impl FnOnce() -> nix::Result<()>,
    cgroup: Option<BorrowedFd>,
    child: impl FnOnce(&Forked) -> u8,
) -> io::Result<Pid> {
    let own = File::open("/proc/self/ns/pid")?;
    switch()?;
    let forked = sys::fork_into(cgroup, child);
    setns(own, CloneFlags::CLONE_NEWPID)?;
    forked
}
