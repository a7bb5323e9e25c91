//! Which of the jobs on a disk is furthest over its part. Their supervisors settle that among
//! themselves, so that it needs no daemon.
//!
//! Each holds a read lock on one shared file, from its start up to the job's excess. Whoever finds
//! no lock beyond its own is the furthest. A job that has not been measured locks the whole file,
//! so the others wait for it, and a supervisor's lock goes with its process.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::{FcntlArg, fcntl};

/// A pid fits below this bit, and breaks ties.
const PID_BITS: u32 = 22;

pub struct Ranking {
    file: File,
    /// Where our lock ends, once the job is measured.
    end: Option<i64>,
}

impl Ranking {
    pub fn join(device: u64) -> io::Result<Self> {
        let path = format!("/run/jobfence-scratch.{device}.lock");
        let file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
        fcntl(&file, FcntlArg::F_OFD_SETLK(&from(0, libc::F_RDLCK)))?;
        Ok(Self { file, end: None })
    }

    pub fn forget_excess(&mut self) -> io::Result<()> {
        if self.end.take().is_some() {
            fcntl(&self.file, FcntlArg::F_OFD_SETLK(&from(0, libc::F_RDLCK)))?;
        }
        Ok(())
    }

    /// Publishes the job's excess, and says whether all others are known to have less.
    pub fn is_furthest(&mut self, excess: u64) -> io::Result<bool> {
        let capped = i64::try_from(excess).unwrap_or(i64::MAX).min((i64::MAX >> PID_BITS) - 1);
        let end = capped << PID_BITS | i64::from(std::process::id());
        if self.end != Some(end) {
            self.forget_excess()?;
            fcntl(&self.file, FcntlArg::F_OFD_SETLK(&from(end, libc::F_UNLCK)))?;
            self.end = Some(end);
        }
        let mut beyond = from(end, libc::F_WRLCK);
        fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut beyond))?;
        Ok(i32::from(beyond.l_type) == libc::F_UNLCK)
    }
}

/// From this offset on, without end.
fn from(l_start: i64, kind: i32) -> libc::flock {
    let l_type = i16::try_from(kind).unwrap_or_default();
    libc::flock { l_type, l_whence: 0, l_start, l_len: 0, l_pid: 0 }
}
