//! Outgoing connections, each with one request and at most one reply.

use std::io;
use std::time::Duration;

use anyhow::ensure;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, ToSocketAddrs};

use jobfence_slurm_proto::wire::numbers::kind;
use jobfence_slurm_proto::wire::{Header, Version, Wire, decode, encode};

/// The longest has a configless site's files.
const MAX_REPLY: u32 = 16 << 20;

pub struct Reply {
    pub version: Version,
    pub kind: u16,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn of(version: Version, kind: u16, body: &impl Wire) -> Self {
        Self { version, kind, body: encode(version, body) }
    }

    pub fn code(code: u32) -> Self {
        Self::of(Version::ANY, kind::CODE, &code)
    }

    pub fn as_code(&self) -> Option<u32> {
        self.read(kind::CODE).ok()
    }

    pub fn read<T: Wire>(&self, kind: u16) -> anyhow::Result<T> {
        ensure!(self.kind == kind, "the reply has type {}, not {kind}", self.kind);
        Ok(decode(self.version, &self.body)?)
    }
}

/// Sends a frame and reads the reply. `None` if the peer closes without replying, as it does for some requests.
pub async fn exchange(
    address: impl ToSocketAddrs,
    frame: &[u8],
    timeout: Duration,
) -> io::Result<Option<Reply>> {
    tokio::time::timeout(timeout, async {
        exchange_on(&mut TcpStream::connect(address).await?, frame).await
    })
    .await?
}

/// Reads no further than the reply.
pub async fn exchange_on(stream: &mut TcpStream, frame: &[u8]) -> io::Result<Option<Reply>> {
    stream.set_nodelay(true)?;
    stream.write_all(frame).await?;
    let length = match stream.read_u32().await {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        length => length?,
    };
    if length > MAX_REPLY {
        return Err(io::Error::other("the reply is too long"));
    }
    let mut bytes = Vec::new();
    stream.take(length.into()).read_to_end(&mut bytes).await?;
    let mut body = &bytes[..];
    let header = Header::pull(&mut body).map_err(io::Error::other)?;
    if body.len() != header.body_length as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    // A peer of another version answers with a code alone, whose layout is always the same.
    let version = Version::from_number(header.version).unwrap_or(Version::ANY);
    Ok(Some(Reply { version, kind: header.kind, body: body.to_vec() }))
}
