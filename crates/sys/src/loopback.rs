//! Finds out whose a TCP connection from this machine is.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

/// The kernel may leave a socket out of a listing while others come and go.
const TRIES: usize = 3;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_ESTABLISHED: u8 = 1;

#[derive(Debug, PartialEq)]
struct Owner {
    uid: u32,
    /// 0 once the socket has been closed. It is then listed as root's.
    inode: u64,
}

/// Whether the socket at `peer` that is connected to our `local` is open, and is our own user's or root's.
pub fn is_own_connection(local: SocketAddr, peer: SocketAddr) -> io::Result<bool> {
    // The listing walks the kernel's whole table of connections, but needs no `tcp_diag` module.
    let owner =
        look_up(local, peer).map_or_else(|| find_in_listing(local, peer), |it| Ok(Some(it)))?;
    Ok(owner
        .is_some_and(|it| it.inode != 0 && [0, nix::unistd::geteuid().as_raw()].contains(&it.uid)))
}

/// Asks sock_diag(7) for one established IPv4 connection. `None` if it gives no such answer.
fn look_up(local: SocketAddr, peer: SocketAddr) -> Option<Owner> {
    let (IpAddr::V4(source), IpAddr::V4(destination)) = (peer.ip(), local.ip()) else {
        return None;
    };
    let request = [
        // nlmsghdr
        &72_u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &u16::try_from(libc::NLM_F_REQUEST).ok()?.to_ne_bytes(),
        &[0; 8],
        // inet_diag_req_v2, for any state
        &[u8::try_from(libc::AF_INET).ok()?, u8::try_from(libc::IPPROTO_TCP).ok()?, 0, 0],
        &[0xff; 4],
        // inet_diag_sockid, with no interface and no cookie
        &peer.port().to_be_bytes(),
        &local.port().to_be_bytes(),
        &source.octets(),
        &[0; 12],
        &destination.octets(),
        &[0; 16],
        &[0xff; 8],
    ];
    let (flags, diag) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkSockDiag);
    let kernel = socket(AddressFamily::Netlink, SockType::Datagram, flags, diag).ok()?;
    send(kernel.as_raw_fd(), &request.concat(), MsgFlags::empty()).ok()?;
    // An nlmsghdr and an inet_diag_msg, which ends with the uid and the inode.
    let mut reply = [0; 88];
    let length = recv(kernel.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT).ok()?;
    let number = |at: usize| Some(u32::from_ne_bytes(*reply.get(at..)?.first_chunk()?));
    // Where there is no such connection, the kernel answers with any listener on the peer's port.
    let is_found = length == reply.len()
        && reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes()
        && reply[17] == TCP_ESTABLISHED;
    is_found.then_some(Owner { uid: number(80)?, inode: number(84)?.into() })
}

fn find_in_listing(local: SocketAddr, peer: SocketAddr) -> io::Result<Option<Owner>> {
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
            return Ok(Some(Owner { uid: socket.uid, inode: socket.inode }));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn the_lookup_agrees_with_the_listing_and_takes_no_listener_for_a_connection() {
        let [listener, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert_eq!(look_up(local, peer).unwrap(), find_in_listing(local, peer).unwrap().unwrap());
        assert!(is_own_connection(local, peer).unwrap());
        assert!(!is_own_connection(local, other.local_addr().unwrap()).unwrap());
        drop(client);
        assert!(!is_own_connection(local, peer).unwrap());
    }
}
