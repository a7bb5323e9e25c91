//! Chooses TCP ports that no job has, and no process uses.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use tokio::net::TcpSocket;

use jobfence_types::{JobId, PortRange};

/// `None` if too few are free.
pub fn choose_ports(
    range: &PortRange,
    count: u32,
    job: JobId,
    held: &BTreeSet<u16>,
) -> Option<Vec<u16>> {
    let all = range.0.clone();
    // Each job starts at another place, so that a forgotten ssh tunnel does not reach the next job.
    let start = usize::try_from(job.0.wrapping_mul(count.into()) % all.len() as u64).ok()?;
    let candidates = all.clone().skip(start).chain(all.take(start));
    let free = candidates.filter(|port| !held.contains(port) && !is_in_use(*port));
    Some(Vec::from_iter(free.take(count as usize))).filter(|ports| ports.len() == count as usize)
}

/// Binds and does not listen, so that no client can connect meanwhile.
fn is_in_use(port: u16) -> bool {
    let is_taken = |probe: std::io::Result<TcpSocket>, address: SocketAddr| {
        // As servers do, so that connections in TIME_WAIT do not count.
        probe
            .and_then(|it| it.set_reuseaddr(true).and_then(|()| it.bind(address)))
            .is_err_and(|it| it.kind() == ErrorKind::AddrInUse)
    };
    is_taken(TcpSocket::new_v4(), (Ipv4Addr::UNSPECIFIED, port).into())
        || is_taken(TcpSocket::new_v6(), (Ipv6Addr::UNSPECIFIED, port).into())
}
