//! Project quotas, as XFS and ext4 have them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use super::check;
use jobfence_types::Bytes;

// From `linux/quota.h` and `linux/fs.h`.
const PRJQUOTA: i32 = 2;
const QUOTA_BLOCK: u64 = 1024;
const FS_IOC_FSGETXATTR: libc::Ioctl = 0x801c_581f;
const FS_IOC_FSSETXATTR: libc::Ioctl = 0x401c_5820;
const FS_XFLAG_PROJINHERIT: u32 = 0x200;

/// `struct fsxattr`.
#[repr(C)]
#[derive(Default)]
struct FsXattr {
    flags: u32,
    extent_size: u32,
    extents: u32,
    project: u32,
    rest: [u32; 3],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Project(pub u32);

impl Project {
    /// The project of a directory; 0 means none.
    pub fn of(directory: &File) -> io::Result<Self> {
        Ok(Self(attributes(directory)?.project))
    }

    /// Charges all that is made below the directory to this project.
    pub fn assign(self, directory: &File) -> io::Result<()> {
        let old = attributes(directory)?;
        let new = FsXattr { flags: old.flags | FS_XFLAG_PROJINHERIT, project: self.0, ..old };
        // SAFETY: the request reads one `fsxattr`, which `new` is.
        check(unsafe { libc::ioctl(directory.as_raw_fd(), FS_IOC_FSSETXATTR, &raw const new) })
            .map(drop)
    }

    /// The project's bytes and inodes on the file system that holds `on`. Needs Linux 5.14.
    pub fn usage(self, on: &File) -> io::Result<(Bytes, u64)> {
        match self.control(on, libc::Q_GETQUOTA, blank()) {
            // XFS has no record of a project that was never used.
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok((Bytes(0), 0)),
            found => found.map(|found| (Bytes(found.dqb_curspace), found.dqb_curinodes)),
        }
    }

    /// 0 is no limit.
    pub fn set_limits(self, on: &File, bytes: Bytes, files: u64) -> io::Result<()> {
        let limits = libc::dqblk {
            dqb_bhardlimit: bytes.0.div_ceil(QUOTA_BLOCK),
            dqb_ihardlimit: files,
            dqb_valid: libc::QIF_LIMITS,
            ..blank()
        };
        self.control(on, libc::Q_SETQUOTA, limits).map(drop)
    }

    fn control(self, on: &File, command: i32, mut record: libc::dqblk) -> io::Result<libc::dqblk> {
        let command = libc::QCMD(command, PRJQUOTA);
        // SAFETY: both commands take one `dqblk`, which `record` is.
        check(unsafe {
            libc::syscall(libc::SYS_quotactl_fd, on.as_raw_fd(), command, self.0, &raw mut record)
        })?;
        Ok(record)
    }
}

fn blank() -> libc::dqblk {
    // SAFETY: `dqblk` holds only integers, so all zeros is a valid value.
    unsafe { std::mem::zeroed() }
}

fn attributes(directory: &File) -> io::Result<FsXattr> {
    let mut found = FsXattr::default();
    // SAFETY: the request writes one `fsxattr`, which `found` is.
    check(unsafe { libc::ioctl(directory.as_raw_fd(), FS_IOC_FSGETXATTR, &raw mut found) })?;
    Ok(found)
}
