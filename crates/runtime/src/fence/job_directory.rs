//! A job's own directory on disk: its `$TMPDIR`, or what lies behind its private `/tmp`.
//!
//! It is directly below a world-writable directory, as in `/var/tmp/jobfence.57`. So it has the same path
//! on all of a job's nodes, and slurmd can create it for a step that inherits `$TMPDIR`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use nix::unistd::{Pid, geteuid, gethostname};
use rustix::fs::{XattrFlags, fsetxattr, lgetxattr};
use serde::{Deserialize, Serialize};

use super::FencePlan;
use super::processes::stat;
use jobfence_types::{JobId, Uid};

const PREFIX: &str = "jobfence.";
const DEFAULT_PARENT: &str = "/var/tmp";
/// An extended attribute that only root can read or write. It holds a `Mark`.
const MARK: &str = "trusted.jobfence";

/// A reserved directory goes when its job ends. This is for a node that never hears of that.
const RESERVED_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// Identifies the directory's daemon and supervisor, for cleanup by a daemon that has no record of the job.
#[derive(Serialize, Deserialize)]
struct Mark {
    /// Needed because several nodes may share the disk.
    host: String,
    socket: PathBuf,
    supervisor: i32,
    start_ticks: u64,
    /// Set while the job has no supervisor yet: when the daemon made the directory.
    #[serde(default)]
    reserved_at: Option<SystemTime>,
}

impl Mark {
    fn read(path: &Path) -> Option<Self> {
        let mut buffer = [0; 1024];
        let length = lgetxattr(path, MARK, &mut buffer).ok()?;
        serde_json::from_slice(&buffer[..length]).ok()
    }

    fn is_ours(&self, socket: &Path) -> bool {
        (&self.host, &*self.socket) == (&host_name(), socket)
    }

    fn is_abandoned(&self, socket: &Path) -> bool {
        let is_gone = || {
            stat(Pid::from_raw(self.supervisor))
                .is_none_or(|it| it.starttime != self.start_ticks || it.state == 'Z')
        };
        self.is_ours(socket)
            && self
                .reserved_at
                .map_or_else(is_gone, |at| at.elapsed().is_ok_and(|age| age > RESERVED_FOR))
    }
}

fn host_name() -> String {
    gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

#[derive(Clone)]
pub struct JobDirectory {
    pub path: PathBuf,
    owner: Uid,
}

impl JobDirectory {
    /// Creates the directory, and also returns it opened. `socket` identifies the daemon that may remove it if we die.
    pub fn create(
        plan: &FencePlan,
        job: JobId,
        (uid, gid): (Uid, u32),
        socket: &Path,
    ) -> io::Result<(Self, File)> {
        let ([usual, spare], owner) = (names(plan, job), owner(plan, uid));
        let path = match make(&usual) {
            Err(_) if Self::reserved(&usual, socket).is_some_and(|it| it.owner == owner) => usual,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                make(&spare).map(|()| spare)?
            }
            made => made.map(|()| usual)?,
        };
        let directory = Self { path, owner };
        let opened = directory.claim((uid, gid), socket, None)?;
        Ok((directory, opened))
    }

    /// Where the `$TMPDIR` of a job without a private `/tmp` usually is.
    pub fn usual_path(disk_directory: &Path, job: JobId) -> PathBuf {
        tmpdir_parent(disk_directory).join(format!("{PREFIX}{job}"))
    }

    /// Makes the `$TMPDIR` of a job that has yet to reach this node, unless it exists. `create` then takes it over.
    pub fn reserve(path: &Path, (uid, gid): (Uid, u32), socket: &Path) -> io::Result<()> {
        match make(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
            made => made?,
        }
        Self { path: path.to_owned(), owner: uid }
            .claim((uid, gid), socket, Some(SystemTime::now()))
            .map(drop)
    }

    /// Fails if `path` is in what is named as a job's directory, but is another user's: anyone can take such a name first.
    pub fn check_owner_above(path: &Path) -> io::Result<()> {
        let top = path.ancestors().skip(1).take_while(|it| Self::is_named_in(it)).last();
        match top.map(fs::symlink_metadata).transpose()? {
            Some(found) if found.uid() != geteuid().as_raw() => Err(nix::Error::EACCES.into()),
            _ => Ok(()),
        }
    }

    /// The directory at `path`, if `reserve` made it and no job has taken it over.
    pub fn reserved(path: &Path, socket: &Path) -> Option<Self> {
        Mark::read(path).filter(|mark| mark.is_ours(socket))?.reserved_at?;
        Some(Self { path: path.to_owned(), owner: Uid(fs::symlink_metadata(path).ok()?.uid()) })
    }

    /// Opens and marks the directory, and gives it to its owner.
    fn claim(
        &self,
        (uid, gid): (Uid, u32),
        socket: &Path,
        reserved_at: Option<SystemTime>,
    ) -> io::Result<File> {
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let opened = File::options().read(true).custom_flags(flags).open(&self.path)?;
        // Its owner could have removed a reserved directory just now, and another user have taken the name.
        if ![self.owner.0, geteuid().as_raw()].contains(&opened.metadata()?.uid()) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let start_ticks = stat(Pid::this()).map_or(0, |own| own.starttime);
        let supervisor = Pid::this().as_raw();
        let mark =
            Mark { host: host_name(), socket: socket.into(), supervisor, start_ticks, reserved_at };
        match fsetxattr(&opened, MARK, &serde_json::to_vec(&mark)?, XattrFlags::empty()) {
            // Without the attribute, a job's directory can still be found through the journal.
            Err(rustix::io::Errno::PERM | rustix::io::Errno::NOTSUP) if reserved_at.is_none() => {}
            Ok(()) => {}
            Err(errno) => return fs::remove_dir(&self.path).and(Err(errno.into())),
        }
        // Clear any set-gid bit or ACL mask inherited from the parent.
        opened.set_permissions(Permissions::from_mode(0o700))?;
        if self.owner == uid && geteuid().is_root() {
            fchown(&opened, Some(uid.0), Some(gid))?;
        }
        Ok(opened)
    }

    pub fn parent(plan: &FencePlan) -> &Path {
        let configured = &*plan.isolation.disk_directory;
        let is_tmpdir = plan.isolation.private_directories.is_empty();
        if is_tmpdir { tmpdir_parent(configured) } else { configured }
    }

    /// Finds the directory of a job whose supervisor is gone.
    pub fn find(
        plan: &FencePlan,
        job: JobId,
        uid: Uid,
        socket: &Path,
        started_at: SystemTime,
    ) -> Option<Self> {
        // If the job removed and recreated the directory, it has no mark.
        let owner = owner(plan, uid);
        let is_remade = |path: &Path| {
            fs::symlink_metadata(path).is_ok_and(|found| {
                found.uid() == owner.0 && found.created().is_ok_and(|at| at >= started_at)
            })
        };
        let is_ours = |path: &PathBuf| match Mark::read(path) {
            Some(mark) => mark.is_abandoned(socket),
            None => is_remade(path),
        };
        let path = names(plan, job).into_iter().rev().find(is_ours)?;
        Some(Self { path, owner })
    }

    /// The job directories in `disk_directory` or `/var/tmp` that this daemon's ended jobs left behind.
    pub fn abandoned(
        disk_directory: &Path,
        socket: &Path,
        is_running: impl Fn(JobId) -> bool,
    ) -> Vec<Self> {
        let parents = BTreeSet::from([disk_directory, Path::new(DEFAULT_PARENT)]);
        let abandoned = |entry: fs::DirEntry| {
            job_of(&entry.file_name()).filter(|job| !is_running(*job))?;
            Mark::read(&entry.path()).filter(|mark| mark.is_abandoned(socket))?;
            Some(Self { path: entry.path(), owner: Uid(entry.metadata().ok()?.uid()) })
        };
        let entries = parents.into_iter().filter_map(|parent| fs::read_dir(parent).ok());
        entries.flatten().flatten().filter_map(abandoned).collect()
    }

    /// Whether `path` is a job's directory, or is inside one.
    pub fn is_named_in(path: &Path) -> bool {
        path.iter().any(|name| job_of(name).is_some())
    }

    /// True if there is nothing left to remove. It never blocks for long.
    pub fn remove_if_empty(&self) -> bool {
        match fs::symlink_metadata(&self.path) {
            // The job may have removed it, and another user taken the name.
            Ok(found) => found.uid() != self.owner.0 || fs::remove_dir(&self.path).is_ok(),
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }

    /// `rm` follows no link, also while the tree is being changed, and copes with any depth.
    pub fn remove(&self) -> anyhow::Result<()> {
        // To `rm`, a bind mount from the same file system looks like any other directory.
        let path = fs::canonicalize(self.path.parent().context("it has no parent")?)?
            .join(self.path.file_name().context("it has no name")?);
        let mounts = procfs::process::Process::myself()?.mountinfo()?;
        if let Some(mount) = mounts.iter().find(|mount| mount.mount_point.starts_with(&path)) {
            anyhow::bail!("{} is still mounted", mount.mount_point.display());
        }
        if !geteuid().is_root() && !path.is_symlink() {
            // Ignore chmod's status: `rm` reports any file that is still inaccessible.
            Command::new("/bin/chmod").args(["-R", "u+rwX", "--"]).arg(&path).output()?;
        }
        let removed =
            Command::new("/bin/rm").args(["-rf", "--one-file-system", "--"]).arg(&path).output()?;
        let complaint = String::from_utf8_lossy(&removed.stderr);
        ensure!(removed.status.success(), "{}", complaint.lines().next().unwrap_or("rm failed"));
        Ok(())
    }
}

fn make(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

/// The directory behind a private `/tmp` belongs to root, so the user reaches it only through the mount.
fn owner(plan: &FencePlan, user: Uid) -> Uid {
    if plan.isolation.private_directories.is_empty() { user } else { Uid::ROOT }
}

/// The parent of each `$TMPDIR`: `disk_directory` if all users can traverse its path, or else `/var/tmp`.
pub fn tmpdir_parent(disk_directory: &Path) -> &Path {
    let is_open = |path: &Path| fs::metadata(path).is_ok_and(|it| it.mode() & libc::S_IXOTH != 0);
    if disk_directory.ancestors().all(is_open) { disk_directory } else { Path::new(DEFAULT_PARENT) }
}

/// The directory's usual path, and a fallback in case that path already exists.
fn names(plan: &FencePlan, job: JobId) -> [PathBuf; 2] {
    let parent = JobDirectory::parent(plan);
    let nanoseconds = plan.marker.get(plan.marker.len().saturating_sub(6)..).unwrap_or_default();
    [format!("{PREFIX}{job}"), format!("{PREFIX}{job}.{nanoseconds}")].map(|name| parent.join(name))
}

fn job_of(name: &OsStr) -> Option<JobId> {
    let rest = std::str::from_utf8(name.as_bytes()).ok()?.strip_prefix(PREFIX)?;
    let (job, suffix) = rest.split_once('.').unwrap_or((rest, "000000"));
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    job.parse().ok().filter(|_| is_number(job) && is_number(suffix) && suffix.len() == 6)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_names_are_recognised() {
        let is_named = |path| JobDirectory::is_named_in(Path::new(path));
        assert!(["/var/tmp/jobfence.57", "/a/jobfence.5.012345/sub/"].map(is_named) == [true; 2]);
        let others = ["/tmp", "/a/jobfence.", "/a/jobfence.0.1", "/a/jobfence.old", "/jobfence.+5"];
        assert!(others.map(is_named) == [false; 5]);
    }
}
