//! System V shared memory, which outlives the process that made it.

use std::io;

use super::check;

pub fn make_shared_memory(key: i32, bytes: usize) -> io::Result<()> {
    // SAFETY: the call takes integers only.
    check(unsafe { libc::shmget(key, bytes, libc::IPC_CREAT | libc::IPC_EXCL | 0o600) }).map(drop)
}

/// False if no segment has this key.
pub fn remove_shared_memory(key: i32) -> io::Result<bool> {
    // SAFETY: the call takes integers only.
    let id = match check(unsafe { libc::shmget(key, 0, 0) }) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        id => id?,
    };
    // SAFETY: IPC_RMID reads no buffer, so NULL is allowed.
    check(unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) }).map(|_| true)
}
