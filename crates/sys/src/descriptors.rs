//! Passing descriptors between processes, and waiting on them.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

use super::check;

/// The descriptors that `spawn_role` put at 3 and up, in order.
pub struct Inherited(std::vec::IntoIter<OwnedFd>);

impl Inherited {
    pub fn claim() -> Self {
        Self((3..).map_while(claim_unowned).collect::<Vec<_>>().into_iter())
    }

    /// Takes ownership of every inherited descriptor above 2.
    pub fn claim_all() -> io::Result<Vec<OwnedFd>> {
        let mut claimed = Vec::new();
        for entry in std::fs::read_dir("/proc/self/fd")? {
            let number = entry?.file_name().to_str().and_then(|name| name.parse().ok());
            claimed.extend(number.filter(|fd| *fd > 2).and_then(claim_unowned));
        }
        Ok(claimed)
    }

    pub fn close_all() -> io::Result<()> {
        Self::claim_all().map(drop)
    }
}

/// Every descriptor that this program opens is close-on-exec, and each one claimed here is
/// made so. One that lacks the flag therefore has no owner yet.
fn claim_unowned(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: these two commands take integers, and change nothing but the flag.
    let is_unowned = unsafe {
        libc::fcntl(fd, libc::F_GETFD) == 0 && libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) == 0
    };
    // SAFETY: the descriptor is open and has no other owner, as argued above.
    is_unowned.then(|| unsafe { OwnedFd::from_raw_fd(fd) })
}

impl Iterator for Inherited {
    type Item = OwnedFd;

    fn next(&mut self) -> Option<OwnedFd> {
        self.0.next()
    }
}

/// A memfd with this content, as input for a child. Unlike a pipe, it never blocks us on the reader.
pub fn memory_file(content: &[u8]) -> io::Result<File> {
    let file = File::from(memfd_create(c"input", MFdFlags::MFD_CLOEXEC)?);
    file.write_all_at(content, 0)?;
    Ok(file)
}

/// Sends one marker byte that carries the descriptors.
pub fn send_with_descriptors(socket: BorrowedFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
    send_bytes_with_descriptors(socket, b"\n", descriptors)
}

pub fn send_bytes_with_descriptors(
    socket: BorrowedFd,
    bytes: &[u8],
    descriptors: &[BorrowedFd],
) -> io::Result<()> {
    let numbers: Vec<RawFd> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&numbers)];
    let rights = if numbers.is_empty() { &[][..] } else { &rights };
    sendmsg::<()>(
        socket.as_raw_fd(),
        &[IoSlice::new(bytes)],
        rights,
        MsgFlags::MSG_NOSIGNAL,
        None,
    )?;
    Ok(())
}

/// Receives what `send_with_descriptors` sent: at most five descriptors.
pub fn receive_with_descriptors(socket: BorrowedFd) -> io::Result<Vec<OwnedFd>> {
    receive_byte_with_descriptors(socket).map(|(_, descriptors)| descriptors)
}

pub fn receive_byte_with_descriptors(socket: BorrowedFd) -> io::Result<(u8, Vec<OwnedFd>)> {
    let mut marker = [0];
    let mut buffers = [IoSliceMut::new(&mut marker)];
    let mut space = nix::cmsg_space!([RawFd; 5]);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), flags)?;
    if message.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut descriptors = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(numbers) = control {
            // SAFETY: the kernel has just installed these for us, so nothing else owns them.
            descriptors.extend(numbers.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    Ok((marker[0], descriptors))
}

/// Waits for any of the descriptors, and says which are ready.
pub fn wait_for(sources: &[(impl AsFd, PollFlags)], timeout: Duration) -> nix::Result<Vec<bool>> {
    let mut fds: Vec<PollFd> =
        sources.iter().map(|(source, events)| PollFd::new(source.as_fd(), *events)).collect();
    match ppoll(&mut fds, Some(timeout.into()), None) {
        Err(errno) if errno != Errno::EINTR => Err(errno),
        _ => Ok(fds.iter().map(|fd| fd.any().unwrap_or(true)).collect()),
    }
}

/// # Safety
/// No value that owns a descriptor in the range may be used or dropped afterwards.
pub(super) unsafe fn close_range(first: u32, last: u32) -> io::Result<()> {
    if first > last {
        return Ok(());
    }
    // SAFETY: the call takes integers only; the caller answers for the owners.
    check(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) }).map(drop)
}
