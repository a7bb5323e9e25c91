//! The supervisor's open handles to a job's scratch file systems, for measuring and discarding them.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;
use nix::sys::statvfs::fstatvfs;

use super::plan::{SCRIPT, SPOOL, source_name};
use jobfence_sys as sys;
use jobfence_types::{Bytes, Usage};

/// ext4 can refuse a write with a few blocks still free.
const MIN_FREE_BYTES: u64 = 32 << 10;

pub struct Scratch {
    memory: File,
    /// The root of the `--tmp` file system, and its free bytes before the job started.
    disk: Option<(File, u64)>,
    pub(super) memory_device: u64,
}

/// The free bytes, the bytes in use, and whether it is full.
fn read(root: &File) -> io::Result<(u64, u64, bool)> {
    let found = fstatvfs(root)?;
    let free = found.blocks_available() * found.fragment_size();
    let used = (found.blocks() - found.blocks_free()) * found.fragment_size();
    Ok((free, used, free < MIN_FREE_BYTES || found.files_free() == 0))
}

impl Scratch {
    pub(super) fn new(memory: File, disk: Option<File>) -> io::Result<Self> {
        let disk = disk.map(|disk| read(&disk).map(|(free, ..)| (disk, free))).transpose()?;
        Ok(Self { memory_device: memory.metadata()?.dev(), memory, disk })
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        [&self.memory]
            .into_iter()
            .chain(self.disk.as_ref().map(|(disk, _)| disk))
            .map(AsFd::as_fd)
            .collect()
    }

    pub fn from_descriptors(descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let mut roots = descriptors.into_iter().map(File::from);
        Self::new(roots.next().ok_or(io::ErrorKind::UnexpectedEof)?, roots.next())
    }

    /// Updates the peaks, and returns the bytes now used in the job's tmpfs.
    pub(super) fn sample(&self, peaks: &mut Usage) -> io::Result<u64> {
        let (_, in_memory, is_full) = read(&self.memory)?;
        peaks.scratch_memory_peak_bytes = peaks.scratch_memory_peak_bytes.max(Bytes(in_memory));
        peaks.scratch_limit_hit |= is_full;
        if let Some((disk, room)) = &self.disk {
            let (free, _, is_full) = read(disk)?;
            peaks.scratch_disk_peak_bytes =
                peaks.scratch_disk_peak_bytes.max(Bytes(room.saturating_sub(free)));
            peaks.scratch_limit_hit |= is_full;
        }
        Ok(in_memory)
    }

    /// What the job has left in memory, and in the file system of `--tmp`.
    pub fn left(&self) -> io::Result<(Bytes, Bytes)> {
        // Do not count our copy of the job's script. The job may have removed it.
        let script = format!("{}/{SCRIPT}", source_name(Path::new(SPOOL)));
        let script = fstatat(&self.memory, &*script, AtFlags::AT_SYMLINK_NOFOLLOW);
        let ours = script.map_or(0, |found| found.st_blocks.unsigned_abs() * 512);
        let on_disk =
            self.disk.as_ref().map(|(disk, room)| read(disk).map(|it| room.saturating_sub(it.0)));
        Ok((Bytes(read(&self.memory)?.1.saturating_sub(ours)), Bytes(on_disk.unwrap_or(Ok(0))?)))
    }

    /// Drops pending writes. The files are freed once the job's mount namespace is gone too.
    pub fn discard(self) -> io::Result<()> {
        self.disk.map_or(Ok(()), |(disk, _)| sys::abandon_ext4(&disk))
    }
}
