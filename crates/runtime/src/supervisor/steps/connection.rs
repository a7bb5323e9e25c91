//! The attach connection of a step's client, or of a task's relay.

use std::io;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::Pid;

use crate::launch::FromClient;
use jobfence_sys::Channel;

/// Reads what has arrived into `messages`. An error means that the peer is gone, or does not follow the protocol.
pub fn read(connection: &mut Channel, messages: &mut Vec<FromClient>) -> io::Result<()> {
    match connection.fill() {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
        _ => {}
    }
    while let Some(message) = connection.take()? {
        messages.push(message);
    }
    Ok(())
}

pub fn pid_of(connection: &Channel) -> Option<Pid> {
    Some(Pid::from_raw(getsockopt(connection, PeerCredentials).ok()?.pid()))
}
