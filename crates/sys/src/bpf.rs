//! Loading a cgroup device program, and attaching it. The numbers are from `linux/bpf.h`.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use super::check;

const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_QUERY: i32 = 16;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// A program attached further down can then only deny more.
const ALLOW_MULTI: u32 = 2;

/// `struct bpf_insn`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub opcode: u8,
    pub registers: u8,
    pub offset: i16,
    pub immediate: i32,
}

/// `union bpf_attr`: a command's leading fields, then zeros. Later kernels write results into
/// later fields regardless of the size passed, so the struct has room for those.
#[repr(C, align(8))]
struct Attributes<T>(T, [u8; 256]);

/// # Safety
/// `fields` must be the leading fields of the command, without padding, and each pointer in
/// them must be valid for what the command does with it.
unsafe fn bpf<T>(command: i32, fields: T) -> io::Result<(i64, T)> {
    let mut attributes = Attributes(fields, [0; 256]);
    // SAFETY: the kernel stays within `attributes`; the caller answers for the pointers.
    let result = check(unsafe {
        libc::syscall(libc::SYS_bpf, command, &raw mut attributes, size_of::<T>())
    })?;
    Ok((result, attributes.0))
}

pub fn load_device_program(program: &[Instruction]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        instructions: u64,
        licence: u64,
    }
    let load = Load {
        kind: PROG_TYPE_CGROUP_DEVICE,
        count: u32::try_from(program.len()).map_err(io::Error::other)?,
        instructions: program.as_ptr().expose_provenance() as u64,
        // The licence only restricts which BPF helpers may be called, and the program calls none.
        licence: c"".as_ptr().expose_provenance() as u64,
    };
    // SAFETY: the kernel reads `count` instructions and one C string, which outlive the call.
    let (fd, _) = unsafe { bpf(PROG_LOAD, load) }?;
    let fd = RawFd::try_from(fd).map_err(io::Error::other)?;
    // SAFETY: the kernel has just made this descriptor, close-on-exec.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// The program stays attached for as long as the cgroup exists, even after this process exits.
pub fn attach_device_program(cgroup: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    let fields = [
        cgroup.as_raw_fd().cast_unsigned(),
        program.as_raw_fd().cast_unsigned(),
        ATTACH_CGROUP_DEVICE,
        ALLOW_MULTI,
    ];
    // SAFETY: these fields are integers.
    unsafe { bpf(PROG_ATTACH, fields) }.map(drop)
}

/// How many device programs are attached directly to this cgroup.
pub fn count_device_programs(cgroup: BorrowedFd) -> io::Result<u32> {
    // The target, the type, two sets of flags, a NULL list for the ids, and the count.
    let fields = [cgroup.as_raw_fd().cast_unsigned(), ATTACH_CGROUP_DEVICE, 0, 0, 0, 0, 0, 0];
    // SAFETY: the one pointer is NULL, which asks for the count alone.
    unsafe { bpf(PROG_QUERY, fields) }.map(|(_, fields)| fields[6])
}
