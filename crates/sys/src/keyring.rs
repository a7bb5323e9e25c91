//! The kernel's keyrings; see keyrings(7).

use std::io;

use super::check;

/// Gives this process, and its later children, an empty session keyring. The old one is freed, with
/// its keys, once nothing else refers to it.
pub fn join_new_session_keyring() -> io::Result<()> {
    // A null name asks for an anonymous keyring.
    keyctl(libc::KEYCTL_JOIN_SESSION_KEYRING, 0, 0)
}

/// Makes the user's own keys reachable from the session keyring, as a login does.
pub fn link_user_keyring() -> io::Result<()> {
    match keyctl(libc::KEYCTL_LINK, libc::KEY_SPEC_USER_KEYRING, libc::KEY_SPEC_SESSION_KEYRING) {
        // The user has no such keyring and no quota left to make one, or the job has revoked,
        // restricted or expired its own. A command that needs no key must still start.
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(
                    libc::EDQUOT
                        | libc::EKEYREVOKED
                        | libc::EKEYEXPIRED
                        | libc::EDEADLK
                        | libc::EOPNOTSUPP
                )
            ) =>
        {
            Ok(())
        }
        result => result,
    }
}

/// Does nothing where the kernel has no keyrings, or a container's filter bars them: a job then has none either.
fn keyctl(operation: u32, first: i32, second: i32) -> io::Result<()> {
    let [first, second] = [first, second].map(libc::c_long::from);
    // SAFETY: both of our operations take integers, or a null pointer, and write no memory of ours.
    let result =
        unsafe { libc::syscall(libc::SYS_keyctl, libc::c_long::from(operation), first, second) };
    match check(result) {
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM | libc::EACCES)) =>
        {
            Ok(())
        }
        result => result.map(drop),
    }
}
