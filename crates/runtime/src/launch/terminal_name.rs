//! Gives a host terminal a name in the job's private `/dev/pts`, so that `ttyname` works.
//!
//! devpts has nodes only for its own ptys. So we open an unused pty there, and mount the host's
//! terminal over its node.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::fs::{CWD, Mode, OFlags, fstat, minor, openat};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use super::Namespaces;

pub(super) struct TerminalName {
    /// The master of the unused pty. The name exists as long as this is open.
    pub master: OwnedFd,
    mount: OwnedFd,
    path: String,
}

fn is_same_file(first: impl AsFd, second: impl AsFd) -> bool {
    let identity = |fd: BorrowedFd| fstat(fd).ok().map(|found| (found.st_dev, found.st_ino));
    identity(first.as_fd()).is_some_and(|found| Some(found) == identity(second.as_fd()))
}

impl TerminalName {
    /// Call from outside the job. `None` if the terminal already has a name in the job, is not a
    /// host pty, or the job is at its pty limit. The terminal still works in those cases.
    pub fn reserve(terminal: &OwnedFd, namespaces: &Namespaces) -> Option<Self> {
        let found = fstat(terminal).ok()?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let mount = open_tree(CWD, format!("/dev/pts/{}", minor(found.st_rdev)), flags).ok()?;
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let master = openat(namespaces.root(), "dev/pts/ptmx", flags, Mode::empty()).ok()?;
        if !is_same_file(&mount, terminal) || fstat(&master).ok()?.st_dev == found.st_dev {
            return None;
        }
        let path = rustix::pty::ptsname(&master, Vec::new()).ok()?.into_string().ok()?;
        Some(Self { master, mount, path })
    }

    /// Mounts the terminal over the reserved node. Call as root, inside the job's namespaces.
    pub fn attach(&self) -> io::Result<()> {
        Ok(move_mount(&self.mount, "", CWD, &self.path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
    }

    /// Reopens stdio by the new name, since `ttyname` gives the path by which it was opened. Call as the user.
    pub fn reopen_stdio(&self) -> io::Result<()> {
        let open =
            File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(&self.path);
        let named = match open {
            // A client may pass on a terminal that the user could not open.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(()),
            named => named?,
        };
        if is_same_file(io::stdin(), &named) {
            dup2_stdin(&named)?;
        }
        if is_same_file(io::stdout(), &named) {
            dup2_stdout(&named)?;
        }
        if is_same_file(io::stderr(), &named) {
            dup2_stderr(&named)?;
        }
        Ok(())
    }
}
