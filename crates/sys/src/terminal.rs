//! Terminal ioctls.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::check;

/// Makes `terminal` the controlling terminal of the caller's session. Never steals it from another session.
pub fn take_controlling_terminal(terminal: BorrowedFd) -> io::Result<()> {
    // SAFETY: this request takes an integer, and touches none of our memory.
    check(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSCTTY, 0) }).map(drop)
}

pub fn copy_window_size(from: BorrowedFd, to: BorrowedFd) -> io::Result<()> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request writes one `winsize`, which `size` is.
    check(unsafe { libc::ioctl(from.as_raw_fd(), libc::TIOCGWINSZ, &raw mut size) })?;
    write_window_size(to, size)
}

pub fn set_window_size(terminal: BorrowedFd, columns: u16, rows: u16) -> io::Result<()> {
    write_window_size(
        terminal,
        libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    )
}

fn write_window_size(terminal: BorrowedFd, size: libc::winsize) -> io::Result<()> {
    // SAFETY: this request reads one `winsize`.
    check(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &raw const size) }).map(drop)
}
