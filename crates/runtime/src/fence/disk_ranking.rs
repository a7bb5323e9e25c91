//! Finds the job that most exceeds its fair share of a disk. The supervisors decide this among
//! themselves with file locks, so that it needs no daemon.
//!
//! Each supervisor read-locks one shared file from offset 0 up to its job's excess. The one that finds no lock
//! beyond its own has the largest excess. An unmeasured job locks the whole file, so the others wait
//! until it is measured. A lock is released when its supervisor exits.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::{FcntlArg, fcntl};

/// The low bits of a lock's end offset hold the supervisor's pid, which breaks ties.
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

    /// Publishes the job's excess, and returns whether all other jobs are known to have less.
    pub fn has_largest_excess(&mut self, excess: u64) -> io::Result<bool> {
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

/// A lock range from `l_start` to infinity.
fn from(l_start: i64, kind: i32) -> libc::flock {
    let l_type = i16::try_from(kind).unwrap_or_default();
    libc::flock { l_type, l_whence: 0, l_start, l_len: 0, l_pid: 0 }
}
