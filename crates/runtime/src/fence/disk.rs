//! The scratch disk of `--tmp`: an ext4 image in an `O_TMPFILE` file. The image is preallocated, so no job can
//! fill the node's disk, and its space is freed at the last unmount, or after a power failure.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::{Statvfs, statvfs};

use super::{Space, Unit, can_mount};
use jobfence_sys as sys;
use jobfence_types::{Bytes, config};

const MKFS: [&str; 2] = ["/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"];

pub(super) struct Disk {
    path: PathBuf,
    _device: File,
    size: Bytes,
}

/// The size of an image with `size` usable bytes, plus ext4's metadata and reserve.
fn image_size(size: Bytes) -> u64 {
    (size.0 + size.0 / 16 + (2 << 20)).next_multiple_of(1 << 20)
}

fn spare(disk: &Statvfs) -> u64 {
    Space::of(disk).spare(Unit::Bytes)
}

fn mkfs() -> Option<&'static Path> {
    MKFS.into_iter().map(Path::new).find(|path| path.exists())
}

/// The total `--tmp` space for all jobs, given that running jobs hold `held`; or why `--tmp` is unavailable.
pub fn disk_scratch_offer(config: &config::Isolation, held: Bytes) -> Result<Bytes, String> {
    let needs = [
        (can_mount(), "mounting needs root with CAP_SYS_ADMIN"),
        (config.has_scratch(), "isolation.scratch is off"),
        (Path::new("/dev/loop-control").exists(), "there is no /dev/loop-control"),
        (mkfs().is_some(), "mkfs.ext4 (e2fsprogs) is not installed"),
    ];
    if let Some((_, why)) = needs.into_iter().find(|(is_met, _)| !is_met) {
        return Err(why.to_owned());
    }
    let directory = &config.disk_directory;
    let disk = statvfs(directory)
        .map_err(|errno| format!("{} cannot be used: {errno}", directory.display()))?;
    Ok(config.disk_total.unwrap_or(Bytes::mib((spare(&disk) / 8 * 7 + held.0) >> 20)))
}

/// Whether the disk can spare that much at this moment.
pub fn disk_has_room(directory: &Path, size: Bytes) -> bool {
    statvfs(directory).is_ok_and(|disk| image_size(size) <= spare(&disk))
}

impl Disk {
    pub fn make(directory: &Path, size: Bytes) -> anyhow::Result<Self> {
        let (length, spare) = (image_size(size), spare(&statvfs(directory)?));
        ensure!(length <= spare, "it has only {} to spare", Bytes(spare));
        let image = File::options()
            .read(true)
            .write(true)
            .mode(0o600)
            .custom_flags(libc::O_TMPFILE)
            .open(directory)?;
        fallocate(&image, FallocateFlags::empty(), 0, length.try_into()?).context("fallocate")?;
        let (path, device) = sys::attach_loop_device(&image).context("no loop device")?;
        // A discard would free the preallocated space. No journal is needed, since nothing here survives a crash.
        let made = Command::new(mkfs().context("mkfs.ext4 is gone")?)
            .args(["-qF", "-b4096", "-i8192", "-I256", "-m0", "-O^has_journal,^resize_inode"])
            .arg("-Enodiscard,lazy_itable_init=1")
            .arg(&path)
            .stdin(Stdio::null())
            .output()?;
        ensure!(
            made.status.success(),
            "mkfs.ext4: {}",
            String::from_utf8_lossy(&made.stderr).trim()
        );
        Ok(Self { path, _device: device, size })
    }

    /// Mounts the image, and fills the excess with a ballast file so that only the requested size is free.
    pub fn mount(&self, at: &Path, flags: MsFlags) -> anyhow::Result<()> {
        mount(Some(&self.path), at, Some("ext4"), flags, Some("noinit_itable"))?;
        let free = statvfs(at).map(|disk| disk.blocks_available() * disk.fragment_size())?;
        // The directories, and the extents of large files, take a few blocks too.
        let surplus =
            free.checked_sub(self.size.0 + (64 << 10)).context("it came out too small")?;
        let ballast = File::create(at.join("ballast"))?;
        Ok(fallocate(&ballast, FallocateFlags::empty(), 0, surplus.max(1).try_into()?)?)
    }
}
