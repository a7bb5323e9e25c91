//! Measures a job's open tmpfs and memfd files, which count in no process's RSS unless they are mapped.

use std::collections::BTreeMap;
use std::fs::{self, DirEntry, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::unistd::Pid;

use super::FencePlan;

/// Only these directories are examined, since a `stat` of a file on a hung NFS server would never return.
const USUAL_PLACES: [&str; 2] = ["/dev/shm", "/tmp"];

pub(super) struct MemoryFiles {
    places: Vec<&'static str>,
    since: SystemTime,
}

impl MemoryFiles {
    /// Skips the job's private directories: they are measured as a whole, and may be on disk unlike the host's.
    pub fn from_now(plan: &FencePlan) -> Self {
        let isolation = &plan.isolation;
        let is_private = |place: &str| {
            isolation.scratch && place == "/dev/shm"
                || isolation.private_directories.iter().any(|path| path == Path::new(place))
        };
        let is_tmpfs = |place: &&str| {
            !is_private(place)
                && statfs(*place).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC)
        };
        // File times come from a coarse clock, which lags.
        let since = SystemTime::now() - Duration::from_millis(20);
        Self { places: USUAL_PLACES.into_iter().filter(is_tmpfs).collect(), since }
    }

    /// The bytes in the files that these processes have open for writing, and that are newer than
    /// the job. An older file, or one that is only read, may be someone else's. Those on the device
    /// `counted` are left out.
    pub fn written_by(&self, pids: impl Iterator<Item = Pid>, counted: Option<u64>) -> u64 {
        // Processes and descriptors may vanish during the scan.
        let descriptors =
            pids.filter_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok()).flatten().flatten();
        let files: BTreeMap<_, _> = descriptors
            .filter_map(|descriptor| self.own_file(&descriptor))
            .filter(|file| Some(file.dev()) != counted)
            .map(|file| ((file.dev(), file.ino()), file.blocks() * 512))
            .collect();
        files.values().sum()
    }

    fn own_file(&self, descriptor: &DirEntry) -> Option<Metadata> {
        let target = fs::read_link(descriptor.path()).ok()?;
        let in_memory = target.to_string_lossy().starts_with("/memfd:")
            || self.places.iter().any(|place| target.starts_with(Path::new(place)));
        // The link's own mode tells how the file was opened.
        if !in_memory || descriptor.metadata().ok()?.mode() & libc::S_IWUSR == 0 {
            return None;
        }
        fs::metadata(descriptor.path())
            .ok()
            .filter(|file| file.created().is_ok_and(|born| born >= self.since))
    }
}
