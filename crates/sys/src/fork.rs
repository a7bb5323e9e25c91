//! Starting a process inside a cgroup, so that it never runs outside it.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::Mode;
use nix::unistd::Pid;

use super::check;
use super::descriptors::close_range;

/// From `linux/sched.h`. libc's constant has a type that is too narrow to hold it.
const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// The exit code of a child that failed before it could report an error.
const CHILD_FAILED: u8 = 125;

/// The number of signal scope threads. Each runs only while the main thread waits, so it is safe to fork with them.
pub(super) static SPARE_THREADS: AtomicU64 = AtomicU64::new(0);

/// Set once a plugin is loaded. It may have threads, fork handlers and robust mutexes, which need libc's `fork`.
static FORKS_THROUGH_LIBC: AtomicBool = AtomicBool::new(false);

pub(super) fn fork_through_libc() {
    FORKS_THROUGH_LIBC.store(true, Ordering::Relaxed);
}

/// `struct clone_args` of `linux/sched.h`, as of Linux 5.7.
#[repr(C)]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

/// A token that proves that the code runs in a forked child, which never returns to its parent's stack frames.
pub struct Forked(());

impl Forked {
    /// Closes every descriptor above 2 but those given. The child must use no other that it
    /// inherited; their owners are never dropped, since the child ends in `_exit` or `exec`.
    pub fn close_all_except(&self, kept: &[BorrowedFd]) -> io::Result<()> {
        let mut kept: Vec<u32> = kept.iter().map(|fd| fd.as_raw_fd().cast_unsigned()).collect();
        kept.sort_unstable();
        let mut first = 3;
        for fd in kept.into_iter().filter(|fd| *fd >= 3) {
            // SAFETY: the owners live in frames to which this process never returns.
            unsafe { close_range(first, fd - 1) }?;
            first = fd + 1;
        }
        // SAFETY: as above.
        unsafe { close_range(first, u32::MAX) }
    }

    /// The open descriptors above 2, whoever owns them, to name what stays open. `listing` is our `/proc/self/fd`.
    pub fn open_descriptors(&self, listing: BorrowedFd) -> io::Result<Vec<BorrowedFd<'_>>> {
        let entries = nix::dir::Dir::openat(
            listing,
            ".",
            OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?;
        let own = entries.as_raw_fd();
        let numbers = entries
            .into_iter()
            .flatten()
            .filter_map(|it| it.file_name().to_str().ok()?.parse().ok());
        // SAFETY: each is open now. Callers compare the numbers, and do no I/O on them.
        let borrow = |fd| unsafe { BorrowedFd::borrow_raw(fd) };
        Ok(numbers.filter(|fd| *fd > 2 && *fd != own).map(borrow).collect())
    }

    /// Puts each descriptor at its number, to stay open across `exec`. That replaces whatever was
    /// there, so the child must use no other descriptor afterwards but the returned copy of `kept`.
    pub fn renumber(&self, wanted: &[(RawFd, OwnedFd)], kept: BorrowedFd) -> io::Result<OwnedFd> {
        let above = wanted.iter().map(|(number, _)| number.saturating_add(1)).fold(3, RawFd::max);
        let kept = copy_above(kept, above)?;
        let copies = wanted.iter().map(|(_, descriptor)| copy_above(descriptor.as_fd(), above));
        for (copy, (number, _)) in copies.collect::<io::Result<Vec<_>>>()?.iter().zip(wanted) {
            // SAFETY: the owner of what it replaces is never dropped, as in `close_all_except`.
            check(unsafe { libc::dup2(copy.as_raw_fd(), *number) })?;
        }
        Ok(kept)
    }
}

fn copy_above(descriptor: BorrowedFd, lowest: RawFd) -> io::Result<OwnedFd> {
    let copy = fcntl(descriptor, FcntlArg::F_DUPFD_CLOEXEC(lowest))?;
    // SAFETY: `fcntl` has just made this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Like `fork`; returns `None` in the child.
///
/// # Safety
/// If the process has other threads, the child may make only raw system calls.
unsafe fn clone_process(cgroup: Option<BorrowedFd>) -> io::Result<Option<Pid>> {
    let parent_side = |pid: i64| i32::try_from(pid).ok().filter(|pid| *pid != 0).map(Pid::from_raw);
    if let Some(cgroup) = cgroup.filter(|_| !FORKS_THROUGH_LIBC.load(Ordering::Relaxed)) {
        let args = CloneArgs {
            flags: CLONE_INTO_CGROUP,
            exit_signal: libc::SIGCHLD.cast_unsigned().into(),
            cgroup: cgroup.as_raw_fd().cast_unsigned().into(),
            ..CloneArgs::default()
        };
        // SAFETY: `args` is valid for its size. Without CLONE_VM or a stack, the child runs on
        // a copy of our memory, as after `fork`.
        match check(unsafe {
            libc::syscall(libc::SYS_clone3, &raw const args, size_of::<CloneArgs>())
        }) {
            // Container runtimes block clone3 with ENOSYS, so fall back to `fork`. Any other error is a real failure.
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {}
            result => return result.map(parent_side),
        }
    }
    // SAFETY: the caller keeps the child to what is allowed after a fork.
    let child = parent_side(check(unsafe { libc::fork() })?.into());
    if let (None, Some(cgroup)) = (child, cgroup) {
        // SAFETY: raw system calls on static strings, and on a descriptor opened here.
        unsafe {
            let procs = libc::openat(cgroup.as_raw_fd(), c"cgroup.procs".as_ptr(), libc::O_WRONLY);
            if libc::write(procs, c"0".as_ptr().cast(), 1) != 1 || libc::close(procs) != 0 {
                libc::_exit(CHILD_FAILED.into());
            }
        }
    }
    Ok(child)
}

pub(super) fn ensure_one_thread() -> io::Result<()> {
    // The directory has two links of its own, and one for each thread.
    if std::fs::metadata("/proc/self/task")?.nlink() != 3 + SPARE_THREADS.load(Ordering::Relaxed) {
        return Err(io::Error::other("refusing to fork a process that has threads"));
    }
    Ok(())
}

/// Runs `child` in a new process, which exits with its result. Refuses if we have threads of our own.
pub fn fork_into(cgroup: Option<BorrowedFd>, child: impl FnOnce(&Forked) -> u8) -> io::Result<Pid> {
    if !FORKS_THROUGH_LIBC.load(Ordering::Relaxed) {
        ensure_one_thread()?;
    }
    // SAFETY: with one thread no lock is held across the fork, so the child may run any code. A plugin's threads
    // hold no lock of Rust's standard library, and libc's `fork` releases its own in the child.
    if let Some(pid) = unsafe { clone_process(cgroup) }? {
        return Ok(pid);
    }
    SPARE_THREADS.store(0, Ordering::Relaxed);
    let code = catch_unwind(AssertUnwindSafe(|| child(&Forked(())))).unwrap_or(CHILD_FAILED);
    // SAFETY: `_exit` runs no destructor or handler that belongs to the parent.
    unsafe { libc::_exit(code.into()) }
}

/// Sets variables of this process, for a C library that reads them. Refuses if we have threads.
pub fn set_own_variables(variables: &[(&str, &OsStr)]) -> io::Result<()> {
    ensure_one_thread()?;
    // SAFETY: no other thread can be reading the environment.
    variables.iter().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
    Ok(())
}

/// Executes this program again as `jobfence ROLE`, in a session of its own, with an empty
/// environment, `/dev/null` for stdio, and `descriptors` at 3 and up. Safe with threads.
pub fn spawn_role(
    role: &CStr,
    cgroup: Option<BorrowedFd>,
    descriptors: &[BorrowedFd],
) -> io::Result<Pid> {
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    let sources: Vec<BorrowedFd> =
        [null.as_fd(); 3].into_iter().chain(descriptors.iter().copied()).collect();
    let count = RawFd::try_from(sources.len()).map_err(io::Error::other)?;
    // Copies above the targets, so that no `dup2` overwrites a later source.
    let copies = sources.into_iter().map(|source| copy_above(source, count));
    let copies = copies.collect::<io::Result<Vec<_>>>()?;
    let argv = [c"jobfence".as_ptr(), role.as_ptr(), std::ptr::null()];
    let envp = [std::ptr::null()];

    // SAFETY: the child below makes raw system calls only, and allocates nothing.
    if let Some(pid) = unsafe { clone_process(cgroup) }? {
        return Ok(pid);
    }
    // SAFETY: `argv` and `envp` end in NULL and point to live strings. The child never returns,
    // so the owners of the descriptors that it replaces and closes are never dropped.
    unsafe {
        let placed =
            copies.iter().zip(0..).all(|(copy, target)| libc::dup2(copy.as_raw_fd(), target) >= 0);
        if placed && close_range(count.cast_unsigned(), u32::MAX).is_ok() && libc::setsid() >= 0 {
            // The path on disk changes in an upgrade; this link does not.
            libc::execve(c"/proc/self/exe".as_ptr(), argv.as_ptr(), envp.as_ptr());
        }
        libc::_exit(CHILD_FAILED.into())
    }
}
