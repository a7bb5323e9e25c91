//! Creates the `/dev/nvidia-caps` device nodes that give access to a MIG slice.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::cgroup::{Error, Result, field, parse, read_file};
use jobfence_types::{Gpu, Slice};

const MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";
const DIRECTORY: &str = "/dev/nvidia-caps";
/// The driver's default mode for these nodes.
const MODE: u32 = 0o444;

/// Creates the slices' nodes, which the driver does not do and a job cannot. Returns their minor numbers.
pub(super) fn create_slice_nodes(major: u32, gpus: &[Gpu], slices: &[Slice]) -> Result<Vec<u32>> {
    let table = read_file(MINORS)?;
    let mut minors = Vec::new();
    for gpu in gpus {
        for slice in slices.iter().filter(|slice| slice.spot.gpu == gpu.uuid) {
            let instance = format!("gpu{}/gi{}", gpu.minor, slice.gpu_instance);
            for key in [
                format!("{instance}/access"),
                format!("{instance}/ci{}/access", slice.compute_instance),
            ] {
                let minor = parse(field(&table, &key), format!("{key} in {MINORS}"))?;
                let path = path_of(minor);
                ensure_node(&path, makedev(major.into(), u64::from(minor)))
                    .map_err(|cause| Error::new("create", path, cause))?;
                minors.push(minor);
            }
        }
    }
    Ok(minors)
}

pub(super) fn path_of(minor: u32) -> PathBuf {
    Path::new(DIRECTORY).join(format!("nvidia-cap{minor}"))
}

fn ensure_node(path: &Path, number: u64) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.file_type().is_char_device() && found.rdev() == number => return Ok(()),
        // The major changes when the driver is loaded again.
        Ok(_) => fs::remove_file(path)?,
        Err(_) => DirBuilder::new().recursive(true).mode(0o755).create(DIRECTORY)?,
    }
    make_node(path, number, MODE)
}

pub(super) fn make_node(path: &Path, number: u64, mode: u32) -> io::Result<()> {
    mknod(path, SFlag::S_IFCHR, Mode::empty(), number)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}
