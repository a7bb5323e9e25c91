//! File and process operations on one cgroup v2 directory.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

pub use super::kernel_text::{Error, Result};
pub(super) use super::kernel_text::{field, parse, unless_gone};
use jobfence_sys::PidFd;
use jobfence_types::Signal;

/// Process names are any bytes, so no kernel file may be assumed to be UTF-8.
pub(super) fn read_file(path: impl AsRef<Path>) -> Result<String> {
    // These files report size 0, so `fs::read` would waste a `stat` and then use many small reads.
    let mut bytes = Vec::with_capacity(4096);
    File::open(&path)
        .and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes))
        .map_err(|cause| Error::new("read", path.as_ref(), cause))?;
    Ok(String::from_utf8_lossy(&bytes).trim_end().to_owned())
}

pub(super) fn is_cgroup2(path: &Path) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC)
}

/// Where cgroup v2 is mounted, on a unified or a hybrid host.
pub fn hierarchy_root() -> Option<&'static Path> {
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
        .map(Path::new)
        .into_iter()
        .find(|path| is_cgroup2(path))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// The cgroup of a process. `None` if that is outside the hierarchy that we can see.
    pub(super) fn of_process(top: &Path, pid: impl std::fmt::Display) -> Result<Option<Self>> {
        let lines = read_file(format!("/proc/{pid}/cgroup"))?;
        let path = lines.lines().find_map(|line| line.strip_prefix("0::/"));
        // Seen from a cgroup namespace, a cgroup outside it starts with `..`.
        Ok(path.filter(|path| !path.starts_with("..")).map(|path| Self(top.join(path))))
    }

    pub fn child(&self, name: impl AsRef<Path>) -> Self {
        Self(self.0.join(name))
    }

    pub(super) fn name(&self) -> &str {
        self.0.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// Fails if the cgroup exists, since a cgroup that was once killed must not be reused.
    pub fn create(&self) -> Result<()> {
        fs::DirBuilder::new()
            .mode(0o755)
            .create(&self.0)
            .map_err(|cause| Error::new("create", &self.0, cause))
    }

    pub fn ensure(&self) -> Result<()> {
        match self.create() {
            Err(error) if error.cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    pub fn open(&self) -> Result<File> {
        File::open(&self.0).map_err(|cause| Error::new("open", &self.0, cause))
    }

    pub fn has(&self, file: &str) -> bool {
        self.0.join(file).exists()
    }

    pub fn read(&self, file: &str) -> Result<String> {
        read_file(self.0.join(file))
    }

    pub fn number<T: std::str::FromStr>(&self, file: &str) -> Result<T> {
        parse(Some(&self.read(file)?), self.0.join(file))
    }

    pub fn counter(&self, file: &str, key: &str) -> Result<u64> {
        parse(field(&self.read(file)?, key), self.0.join(file))
    }

    pub fn write(&self, file: &str, value: &str) -> Result<()> {
        let path = self.0.join(file);
        File::options()
            .write(true)
            .open(&path)
            .and_then(|mut file| file.write_all(value.as_bytes()))
            .map_err(|cause| Error::new(format!("write {value:?} to"), path, cause))
    }

    pub fn children(&self) -> Result<Vec<Self>> {
        let list = || -> io::Result<Vec<Self>> {
            let mut children = Vec::new();
            // A link count of 2 means no subdirectories. That is the usual case, and saves listing many files.
            if fs::metadata(&self.0)?.nlink() == 2 {
                return Ok(children);
            }
            for entry in fs::read_dir(&self.0)? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    children.push(Self(entry.path()));
                }
            }
            Ok(children)
        };
        Ok(unless_gone(list().map_err(|cause| Error::new("list", &self.0, cause)))?
            .unwrap_or_default())
    }

    /// The processes in this cgroup and its descendants.
    pub fn processes(&self) -> Result<Vec<Pid>> {
        let own = unless_gone(self.read("cgroup.procs"))?.unwrap_or_default();
        // A process of another PID namespace shows as 0.
        let own = own.lines().filter_map(|line| line.parse().ok()).filter(|pid| *pid > 0);
        let mut pids: Vec<Pid> = own.map(Pid::from_raw).collect();
        for child in self.children()? {
            pids.extend(child.processes()?);
        }
        Ok(pids)
    }

    pub fn is_populated(&self) -> Result<bool> {
        Ok(unless_gone(self.counter("cgroup.events", "populated"))? == Some(1))
    }

    /// Kills the cgroup's processes, or removes the cgroup if it has none. True once it is removed.
    pub(super) fn destroy(&self) -> Result<bool> {
        if !self.is_populated()? {
            return self.remove().map(|()| true);
        }
        // The file is missing before Linux 5.14.
        unless_gone(self.write("cgroup.kill", "1"))?;
        signal_each(|| Ok(self.processes()?.into_iter().collect()), &[Signal::KILL])?;
        Ok(false)
    }

    /// Removes the cgroup and its descendants, which must hold no process.
    pub fn remove(&self) -> Result<()> {
        self.children()?.iter().try_for_each(Self::remove)?;
        unless_gone(fs::remove_dir(&self.0).map_err(|cause| Error::new("remove", &self.0, cause)))
            .map(drop)
    }
}

/// Sends the signals, in order, to every process that `list` gives.
pub(super) fn signal_each(
    list: impl Fn() -> Result<BTreeSet<Pid>>,
    signals: &[Signal],
) -> Result<()> {
    let mut listed: Vec<Pid> = list()?.into_iter().collect();
    // Parents usually have lower pids. Stopping them first and continuing them last hides their children's stops.
    if signals == [Signal::CONT] {
        listed.reverse();
    }
    for batch in listed.chunks(512) {
        let failed = |pid: &Pid, cause| Error::new("signal", format!("/proc/{pid}"), cause);
        let mut handles = Vec::new();
        for pid in batch {
            handles.extend(
                PidFd::open(*pid).map_err(|cause| failed(pid, cause))?.map(|handle| (pid, handle)),
            );
        }
        // List again, since a pid may have been reused by another process before its pidfd was opened.
        let members = list()?;
        for (pid, handle) in handles.iter().filter(|(pid, _)| members.contains(pid)) {
            match signals.iter().try_for_each(|signal| handle.signal(*signal)) {
                // An ordinary user cannot signal a setuid program. If it outlives the
                // kill, the report names it.
                Err(cause) if cause.raw_os_error() == Some(libc::EPERM) => {}
                result => result.map_err(|cause| failed(pid, cause))?,
            }
        }
    }
    Ok(())
}
