//! Loop devices, and the ext4 file systems on them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use super::check;

// From `linux/loop.h`.
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
const LO_FLAGS_DIRECT_IO: u32 = 16;
// From `linux/ext4.h`.
const EXT4_IOC_SHUTDOWN: libc::Ioctl = 0x8004_587d;
const EXT4_GOING_FLAGS_NOLOGFLUSH: u32 = 2;

/// `struct loop_config`, with the fields that stay zero merged into byte arrays.
#[repr(C, align(8))]
struct LoopConfig {
    fd: u32,
    block_size: u32,
    before_flags: [u8; 52],
    flags: u32,
    after_flags: [u8; 240],
}
const _: () = assert!(size_of::<LoopConfig>() == 304);

/// Attaches the file to a loop device, which detaches itself once it is neither open nor mounted.
pub fn attach_loop_device(backing: &File) -> io::Result<(PathBuf, File)> {
    let control = File::open("/dev/loop-control")?;
    let config = LoopConfig {
        fd: backing.as_raw_fd().cast_unsigned(),
        block_size: 4096,
        before_flags: [0; 52],
        // Direct I/O, so that nothing is cached twice. The kernel drops that flag where it is unsupported.
        flags: LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO,
        after_flags: [0; 240],
    };
    // Someone else may take the free device first.
    for _ in 0..256 {
        // SAFETY: this request takes no argument.
        let number = check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let device = File::options().read(true).write(true).open(&path)?;
        // SAFETY: `config` is live, and has the size and layout that the request reads.
        match check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config) }) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            result => return result.map(|_| (path, device)),
        }
    }
    Err(io::Error::from_raw_os_error(libc::EBUSY))
}

/// Shuts down an ext4 file system and drops its pending writes, which an unmount would wait for.
pub fn abandon_ext4(directory: &File) -> io::Result<()> {
    let how = EXT4_GOING_FLAGS_NOLOGFLUSH;
    // SAFETY: the request reads one `u32`, which is live.
    check(unsafe { libc::ioctl(directory.as_raw_fd(), EXT4_IOC_SHUTDOWN, &raw const how) })
        .map(drop)
}
