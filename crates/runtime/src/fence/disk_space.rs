//! Measures the free space on the scratch disk, and the space that a job's files use.

use std::collections::BTreeMap;
use std::fs::{self, DirEntry, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::Statvfs;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use walkdir::os::unix::MetadataExt as _;

const MAX_RESERVE_BYTES: u64 = 10 << 30;
const MAX_RESERVE_FILES: u64 = 100_000;

/// Bytes and inodes, since a disk can run out of either.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Amount {
    pub bytes: u64,
    pub files: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Bytes,
    Files,
}

impl Amount {
    pub fn get(self, unit: Unit) -> u64 {
        match unit {
            Unit::Bytes => self.bytes,
            Unit::Files => self.files,
        }
    }

    pub fn from_each(figure: impl Fn(Unit) -> u64) -> Self {
        Self { bytes: figure(Unit::Bytes), files: figure(Unit::Files) }
    }

    /// The usage below `directory`, plus the deleted files that these processes hold open there or
    /// in `mounted_at`. Follows no symbolic link, and can be slow.
    pub fn held_in(directory: &Path, mounted_at: &[PathBuf], pids: &[Pid]) -> Self {
        let walk = walkdir::WalkDir::new(directory).follow_root_links(false).same_file_system(true);
        // Files may vanish during the walk. The bind mounts' source directories are ours, so they are not counted.
        let depth = if mounted_at.is_empty() { 1 } else { 2 };
        let named = walk.min_depth(depth).into_iter().flatten().filter_map(|it| it.metadata().ok());
        let places = [mounted_at, &[directory.to_owned()]].concat();
        let descriptors =
            pids.iter().filter_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok());
        let deleted: BTreeMap<_, _> = (descriptors.flatten().flatten())
            .filter_map(|descriptor| deleted_file(&descriptor, &places))
            .map(|file| (file.ino(), file))
            .collect();
        let total = |sum: Self, bytes| Self { bytes: sum.bytes + bytes, files: sum.files + 1 };
        let named = named.map(|file| bytes_of(file.blocks(), file.nlink(), file.is_dir()));
        named.chain(deleted.values().map(|file| file.blocks() * 512)).fold(Self::default(), total)
    }
}

/// A file's size is divided among its hard links, so that it counts once.
fn bytes_of(blocks: u64, links: u64, is_directory: bool) -> u64 {
    blocks * 512 / if is_directory { 1 } else { links.max(1) }
}

/// Calls `stat` only on deleted files in `places`, since another file may be on a hung NFS server.
fn deleted_file(descriptor: &DirEntry, places: &[PathBuf]) -> Option<Metadata> {
    let target = fs::read_link(descriptor.path()).ok()?;
    let is_meant = target.as_os_str().as_bytes().ends_with(b" (deleted)")
        && places.iter().any(|place| target.starts_with(place));
    is_meant.then(|| fs::metadata(descriptor.path()).ok())?.filter(|file| file.nlink() == 0)
}

/// A disk's free space at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free: Amount,
    /// The space reserved for the node. With less than this free, the disk counts as nearly full.
    pub reserve: Amount,
}

impl Space {
    pub fn of(disk: &Statvfs) -> Self {
        let bytes = |blocks: u64| blocks * disk.fragment_size();
        Self {
            free: Amount { bytes: bytes(disk.blocks_available()), files: disk.files_available() },
            // Btrfs reports 0 inodes, so its inode reserve is 0.
            reserve: Amount {
                bytes: (bytes(disk.blocks()) / 20).min(MAX_RESERVE_BYTES),
                files: (disk.files() / 20).min(MAX_RESERVE_FILES),
            },
        }
    }

    pub fn spare(&self, unit: Unit) -> u64 {
        self.free.get(unit).saturating_sub(self.reserve.get(unit))
    }

    pub fn shortage(&self) -> Option<Unit> {
        [Unit::Bytes, Unit::Files].into_iter().find(|it| self.free.get(*it) < self.reserve.get(*it))
    }

    /// The fair share of a job that starts now with `own` of the node's `all` CPUs. On a nearly
    /// full disk, the job gets up to half of what is left.
    pub fn fair_disk_share(&self, own: u64, all: u64) -> Amount {
        Amount::from_each(|unit| {
            let spare = self.spare(unit);
            let by_cpus = u128::from(spare) * u128::from(own.min(all)) / u128::from(all.max(1));
            let last_room = self.free.get(unit).min(self.reserve.get(unit)).saturating_sub(spare);
            u64::try_from(by_cpus).unwrap_or(spare).max(last_room / 2)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn space(free: u64) -> Space {
        let bytes = |bytes| Amount { bytes, files: 0 };
        Space { free: bytes(free), reserve: bytes(1000) }
    }

    #[test]
    fn a_part_follows_the_jobs_cpus_unless_the_disk_is_nearly_full() {
        let parts = [9000, 1200, 600].map(|free| space(free).fair_disk_share(1, 8).bytes);
        assert_eq!(parts, [1000, 400, 300]);
        assert_eq!([1000, 999].map(|free| space(free).shortage()), [None, Some(Unit::Bytes)]);
    }

    #[test]
    fn links_count_once_and_are_not_followed() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        fs::write(path("file"), [1; 1 << 16]).unwrap();
        fs::hard_link(path("file"), path("again")).unwrap();
        std::os::unix::fs::symlink("/usr", path("link")).unwrap();
        let mut unnamed = tempfile::tempfile_in(directory.path()).unwrap();
        std::io::Write::write_all(&mut unnamed, &[1; 1 << 16]).unwrap();
        let held = Amount::held_in(directory.path(), &[], &[Pid::this()]);
        assert_eq!(held, Amount { bytes: 2 << 16, files: 4 });
    }

    proptest! {
        #![proptest_config(jobfence_types::testing::seeded())]

        #[test]
        fn no_job_within_its_part_fills_the_disk(free in 1..u64::MAX / 2, own: u64, all: u64) {
            prop_assert!(space(free).fair_disk_share(own, all).bytes < free);
        }
    }
}
