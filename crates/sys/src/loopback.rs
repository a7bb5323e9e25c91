//! Finds out whose a TCP connection from this machine is.

use std::io;
use std::net::SocketAddr;

/// The kernel may leave a socket out of a listing while others come and go.
const TRIES: usize = 3;

/// Whether the socket at `peer` that is connected to our `local` is open, and is our own user's or root's.
pub fn is_own_connection(local: SocketAddr, peer: SocketAddr) -> io::Result<bool> {
    let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    // An IPv6 socket can connect to an IPv4 address.
    for list in [procfs::net::tcp, procfs::net::tcp6].repeat(TRIES) {
        let sockets = match list() {
            Err(procfs::ProcError::NotFound(_)) => continue,
            sockets => sockets.map_err(io::Error::other)?,
        };
        let found = sockets.into_iter().find(|it| {
            (plain(it.local_address), plain(it.remote_address)) == (plain(peer), plain(local))
        });
        if let Some(socket) = found {
            // A socket that has been closed has no inode, and is listed as root's.
            return Ok(
                socket.inode != 0 && [0, nix::unistd::geteuid().as_raw()].contains(&socket.uid)
            );
        }
    }
    Ok(false)
}
