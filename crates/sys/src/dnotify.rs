//! A signal for the next change in a directory. With inotify, root could watch for only 128 jobs by default.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::sys::signal::Signal;

use super::check;

const F_SETSIG: libc::c_int = 10;
const DN_MODIFY: libc::c_int = 2;
const DN_CREATE: libc::c_int = 4;

/// Sends this process `signal` once, when an entry is made or written to. Closing `directory` cancels that.
pub fn signal_next_change(directory: &File, signal: Signal) -> io::Result<()> {
    for (command, argument) in
        [(F_SETSIG, signal as libc::c_int), (libc::F_NOTIFY, DN_MODIFY | DN_CREATE)]
    {
        // SAFETY: the descriptor is open, and both commands take an integer.
        check(unsafe { libc::fcntl(directory.as_raw_fd(), command, argument) })?;
    }
    Ok(())
}
