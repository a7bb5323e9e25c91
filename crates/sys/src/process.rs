//! System calls on processes: pidfds, reaping, `kcmp` and securebits.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::unistd::Pid;

use super::check;
use jobfence_types::{Bytes, Signal};

/// A pidfd, which refers to the same process even after its pid is reused.
pub struct PidFd(OwnedFd);

impl PidFd {
    /// `None` if the process is gone.
    pub fn open(pid: Pid) -> io::Result<Option<Self>> {
        // SAFETY: the call takes integers only.
        let fd = match check(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) }) {
            // EINVAL and ENOENT mean that the pid now belongs to a thread or an exiting process.
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::ESRCH | libc::EINVAL | libc::ENOENT)
                ) =>
            {
                return Ok(None);
            }
            result => RawFd::try_from(result?).map_err(io::Error::other)?,
        };
        // SAFETY: the kernel has just made this descriptor.
        Ok(Some(Self(unsafe { OwnedFd::from_raw_fd(fd) })))
    }

    /// Succeeds too if the process is gone.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        let no_info = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the one pointer is NULL, which the call allows.
        let sent = unsafe {
            libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), signal.0, no_info, 0)
        };
        match check(sent) {
            Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error),
            _ => Ok(()),
        }
    }
}

/// Readable once the process has ended.
impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(u8),
    Signal(Signal),
}

impl std::fmt::Display for Exit {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => write!(f, "was killed by {signal}"),
        }
    }
}

/// A child that has ended. The figures cover the descendants that it waited for.
pub struct Reaped {
    pub pid: Pid,
    pub exit: Exit,
    pub cpu: Duration,
    /// The largest resident size that one process reached.
    pub largest_resident: Bytes,
    pub read: Bytes,
    pub written: Bytes,
    pub major_faults: u64,
}

/// A child that has ended, and is left to be reaped. Its entry in `/proc` can be read until then.
pub fn ended_child() -> io::Result<Option<Pid>> {
    // SAFETY: `siginfo_t` holds only integers and pointers, so all zeros is a valid value.
    let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: the pointer is to a live value of the type that the call fills.
    match check(unsafe { libc::waitid(libc::P_ALL, 0, &raw mut info, flags) }) {
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Ok(None),
        result => result?,
    };
    // SAFETY: `waitid` has set the pid, or else left it 0.
    Ok(Some(unsafe { info.si_pid() }).filter(|pid| *pid != 0).map(Pid::from_raw))
}

/// Reaps the given child, or any, if it has ended.
pub fn reap(child: Option<Pid>) -> io::Result<Option<Reaped>> {
    let mut status = 0;
    // SAFETY: `rusage` holds only integers, so all zeros is a valid value.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    let wanted = child.map_or(-1, Pid::as_raw);
    // SAFETY: both pointers are to live values of the types that the call fills.
    let pid = match check(unsafe {
        libc::wait4(wanted, &raw mut status, libc::WNOHANG | libc::__WALL, &raw mut usage)
    }) {
        Ok(0) => return Ok(None),
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Ok(None),
        result => Pid::from_raw(result?),
    };
    let exit = if libc::WIFEXITED(status) {
        Exit::Code(libc::WEXITSTATUS(status).to_le_bytes()[0])
    } else if libc::WIFSIGNALED(status) {
        Exit::Signal(Signal(libc::WTERMSIG(status)))
    } else {
        // A child that asked to be traced reports its stops too. It has not ended.
        return reap(child);
    };
    let time = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec.unsigned_abs())
            + Duration::from_micros(time.tv_usec.unsigned_abs())
    };
    Ok(Some(Reaped {
        pid,
        exit,
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        largest_resident: Bytes(usage.ru_maxrss.unsigned_abs() * 1024),
        read: Bytes(usage.ru_inblock.unsigned_abs() * 512),
        written: Bytes(usage.ru_oublock.unsigned_abs() * 512),
        major_faults: usage.ru_majflt.unsigned_abs(),
    }))
}

/// Whether two processes are known to have one address space, as after `vfork`.
pub fn share_memory(first: Pid, second: Pid) -> bool {
    /// From `linux/kcmp.h`.
    const KCMP_VM: i32 = 1;
    // SAFETY: with KCMP_VM the call takes integers only.
    unsafe { libc::syscall(libc::SYS_kcmp, first.as_raw(), second.as_raw(), KCMP_VM, 0, 0) == 0 }
}

/// Permanently stops `exec` from giving capabilities back to uid 0.
pub fn deny_root_its_capabilities() -> io::Result<()> {
    let wanted = libc::SECBIT_NOROOT | libc::SECBIT_NOROOT_LOCKED;
    // SAFETY: this option takes integers only.
    let bits = check(unsafe { libc::prctl(libc::PR_GET_SECUREBITS, 0, 0, 0, 0) })?;
    if bits & wanted == wanted {
        return Ok(());
    }
    // SAFETY: as above.
    check(unsafe {
        libc::prctl(libc::PR_SET_SECUREBITS, libc::c_long::from(bits | wanted), 0, 0, 0)
    })
    .map(drop)
}
