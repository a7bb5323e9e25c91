//! Signal dispositions, and signals by number: `nix` knows no real-time signal.

use std::io;

use nix::sys::signal::SigSet;
use nix::unistd::Pid;

use super::check;
use jobfence_types::Signal;

/// Gives a signal its default action.
pub fn reset_signal(signal: Signal) -> io::Result<()> {
    // The kernel's `struct sigaction`, all zeros: SIG_DFL, no flags, no mask. The raw call also
    // reaches the two signals that glibc keeps for itself, which a parent may have left ignored.
    let default = [0usize; 4];
    let no_old = std::ptr::null_mut::<u8>();
    // SAFETY: `default` is as large as the kernel's struct, and installs no handler.
    check(unsafe { libc::syscall(libc::SYS_rt_sigaction, signal.0, &raw const default, no_old, 8) })
        .map(drop)
}

/// Leaves no signal ignored, handled or blocked.
pub fn reset_signals() -> io::Result<()> {
    (1..=libc::SIGRTMAX())
        .map(Signal)
        .filter(|signal| ![Signal::KILL, Signal::STOP].contains(signal))
        .try_for_each(reset_signal)?;
    Ok(SigSet::empty().thread_set_mask()?)
}

pub fn ignore_signal(signal: Signal) -> io::Result<()> {
    // SAFETY: SIG_IGN installs no handler.
    let old = unsafe { libc::signal(signal.0, libc::SIG_IGN) };
    if old == libc::SIG_ERR { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub fn is_ignored(signal: Signal) -> io::Result<bool> {
    // SAFETY: `sigaction` holds integers and an optional pointer, so all zeros is valid.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: with no new action, the call only fills `action`.
    check(unsafe { libc::sigaction(signal.0, std::ptr::null(), &raw mut action) })?;
    Ok(action.sa_sigaction == libc::SIG_IGN)
}

/// Signals a child, or the process group that it leads. The child must not have been reaped:
/// until then no other process or group can take its number.
pub fn signal_child(child: Pid, whole_group: bool, signal: Signal) -> io::Result<()> {
    if child.as_raw() <= 1 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: the call takes integers only.
    match check(unsafe {
        libc::kill(if whole_group { -child.as_raw() } else { child.as_raw() }, signal.0)
    }) {
        Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error),
        // The child has not made its group yet, or has left it.
        Err(_) if whole_group => signal_child(child, false, signal),
        _ => Ok(()),
    }
}

/// Makes this process stop after its next `execve`, before the program's first instruction. Keep the result until then.
///
/// The `execve` closes the writing end of a pipe, and the reading end, which stays open, sends SIGSTOP for that.
pub fn stop_after_exec() -> io::Result<(io::PipeReader, io::PipeWriter)> {
    use std::os::fd::AsRawFd;
    const F_SETSIG: i32 = 10;
    let (reader, writer) = io::pipe()?;
    let settings = [
        (libc::F_SETFD, 0),
        (libc::F_SETOWN, nix::unistd::getpid().as_raw()),
        (F_SETSIG, libc::SIGSTOP),
        (libc::F_SETFL, libc::O_ASYNC),
    ];
    for (command, value) in settings {
        // SAFETY: each of these commands takes an integer, and the descriptor is open.
        super::check(unsafe { libc::fcntl(reader.as_raw_fd(), command, value) })?;
    }
    Ok((reader, writer))
}
