//! Outgoing connections, each with one request and at most one reply.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, ToSocketAddrs};

use super::site::Site;
use jobfence_slurm_proto::wire::numbers::{code, kind};
use jobfence_slurm_proto::wire::{Header, Version, Wire, decode, encode};

/// The version in which we speak to slurmctld.
pub const VERSION: Version = Version::NEWEST;
const MAX_REPLY: u32 = 4 << 20;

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
    let talk = async {
        let mut stream = TcpStream::connect(address).await?;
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
    };
    tokio::time::timeout(timeout, talk).await?
}

/// The client of the site's slurmctld hosts, of which one is active.
#[derive(Default)]
pub struct Controllers {
    last_in_charge: AtomicUsize,
}

impl Controllers {
    /// Tries each slurmctld, starting with the last active one. The caller may retry after any error.
    pub async fn ask(&self, site: &Site, kind: u16, body: &impl Wire) -> anyhow::Result<Reply> {
        let (first, body) = (self.last_in_charge.load(Ordering::Relaxed), encode(VERSION, body));
        let mut failures = Vec::new();
        for (index, controller) in
            site.controllers.iter().enumerate().cycle().skip(first).take(site.controllers.len())
        {
            // Each attempt needs a new token, since a token is valid only once.
            let frame = site.authenticator().frame(VERSION, kind, &body, site.slurm_user).await?;
            let reply =
                exchange((&*controller.host, controller.port), &frame, site.message_timeout).await;
            match reply.map_err(Into::into).and_then(ensure_final) {
                Ok(reply) => {
                    self.last_in_charge.store(index, Ordering::Relaxed);
                    return Ok(reply);
                }
                Err(error) => failures.push(format!("{controller}: {error}")),
            }
        }
        bail!("no slurmctld answers ({})", failures.join("; "))
    }
}

fn ensure_final(reply: Option<Reply>) -> anyhow::Result<Reply> {
    let reply = reply.context("it hung up; its log says why, and it may not speak protocol 42")?;
    match reply.as_code() {
        Some(code) if code::ON_STANDBY.contains(&code) => bail!("it is on standby"),
        Some(code::BUSY | code::TRY_AGAIN) => bail!("it is busy"),
        Some(code::BAD_TOKEN) => bail!("it refuses our MUNGE token; compare keys and clocks"),
        Some(code::BAD_VERSION) => bail!("it does not speak protocol 42"),
        _ => Ok(reply),
    }
}
