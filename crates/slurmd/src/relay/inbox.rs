//! Takes the daemon's messages for a step: those of other nodes' MPI servers, and each `sattach`.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::io_config::StepSocket;
use jobfence_types::Uid;

pub struct Inbox(tokio::net::UnixListener);

impl Inbox {
    pub fn bind(socket: &StepSocket) -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&socket.name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener.try_into()?))
    }

    /// The next message's kind and bytes.
    pub async fn next(&self) -> io::Result<(u8, Vec<u8>)> {
        loop {
            // A message is cut short if the daemon dies. Its sender then repeats it.
            if let Ok(message) = read(self.0.accept().await?.0).await {
                return Ok(message);
            }
        }
    }
}

async fn read(mut stream: UnixStream) -> io::Result<(u8, Vec<u8>)> {
    // Anyone can connect to an abstract socket.
    if stream.peer_cred()?.uid() != Uid::ROOT.0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    // The daemon waits for a byte before it sends.
    stream.write_u8(0).await?;
    let (kind, mut bytes) = (stream.read_u8().await?, vec![0; stream.read_u32().await? as usize]);
    stream.read_exact(&mut bytes).await.map(|_| (kind, bytes))
}
