//! A client of `munged`. It uses the socket directly, since libmunge's calls block and cannot be cancelled.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout_at};

use super::auth::{Authenticator, DecodedToken, Error, Hash, Purpose, Signer};
use super::hostlist;
use super::wire::{
    Blob, Malformed, NodeAddresses, Reader, Text, Version, Wire, Writer, decode, encode,
};
use jobfence_types::Uid;

/// Slurm's id of `auth/munge`.
const PLUGIN_ID: u32 = 101;
/// The magic number and protocol version 4, which every MUNGE release since 0.5 uses.
const PREAMBLE: [u8; 5] = [0x00, 0x60, 0x6d, 0x4b, 4];
const ENCODE: u8 = 2;
const DECODE: u8 = 4;
const SITE_DEFAULT: u8 = 1;
const ANYONE: u32 = u32::MAX;
const EXPIRED: u8 = 15;
const REPLAYED: u8 = 17;
/// munged's own limit.
const MAX_MESSAGE: u32 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// munged rejects a request with a higher retry count.
const MAX_RETRIES: u8 = 5;

/// The site's settings for creating tokens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MungeConfig {
    pub socket: PathBuf,
    /// In seconds. 0 is munged's default.
    pub ttl: u32,
    pub hash: Hash,
}

impl From<Malformed> for Error {
    fn from(error: Malformed) -> Self {
        Self::new(format!("munged is not understood: {error}"))
    }
}

#[async_trait]
impl Signer for MungeConfig {
    fn plugin_id(&self) -> u32 {
        PLUGIN_ID
    }

    fn hash(&self) -> Hash {
        self.hash
    }

    async fn encode_token(&self, payload: &[u8], reader: Uid) -> Result<Text, Error> {
        // The cipher, the MAC, the compression, and the length of a realm.
        let mut request = Writer {
            version: Version::ANY,
            bytes: vec![SITE_DEFAULT, SITE_DEFAULT, SITE_DEFAULT, 0],
        };
        [self.ttl, reader.0, ANYONE].iter().for_each(|number| number.put(&mut request));
        Blob(payload.to_vec()).put(&mut request);
        let answer = call(&self.socket, ENCODE, request.bytes).await?;
        let mut input = Reader::new(Version::ANY, &answer);
        take_result(&mut input, None)?;
        Ok(Text::pull(&mut input)?)
    }
}

#[async_trait]
impl Authenticator for MungeConfig {
    async fn decode_addresses(
        &self,
        token: &Text,
    ) -> Result<(Uid, Vec<(String, SocketAddr)>), Error> {
        let token = self.decode_token(token, Purpose::Credential).await?;
        let NodeAddresses { addresses, nodes, .. } =
            decode(Version::ANY, &token.payload).map_err(Error::new)?;
        let names =
            hostlist::expand_at_most(&nodes.lossy(), addresses.len()).map_err(Error::new)?;
        let known =
            names.into_iter().zip(addresses).filter_map(|(name, address)| Some((name, address.0?)));
        Ok((token.uid, known.collect()))
    }

    async fn decode_token(&self, token: &Text, _: Purpose) -> Result<DecodedToken, Error> {
        let answer = call(&self.socket, DECODE, encode(Version::ANY, token)).await?;
        let input = &mut Reader::new(Version::ANY, &answer);
        let was_decoded = take_result(input, Some(REPLAYED))?;
        let (_cipher, _mac, _compression) = (u8::pull(input)?, u8::pull(input)?, u8::pull(input)?);
        let (_realm, _ttl, _origin) = (take_short(input)?, u32::pull(input)?, take_short(input)?);
        let (made_at, _decoded_at) = (u32::pull(input)?, u32::pull(input)?);
        let (uid, _gid, _readers) = (u32::pull(input)?, u32::pull(input)?, u64::pull(input)?);
        Ok(DecodedToken {
            uid: Uid(uid),
            made_at: made_at.into(),
            payload: Blob::pull(input)?.0,
            was_decoded,
        })
    }
}

fn take_short(input: &mut Reader) -> Result<Vec<u8>, Malformed> {
    (0..u8::pull(input)?).map(|_| u8::pull(input)).collect()
}

/// Reads munged's result code. Returns true if it is the `tolerated` error.
fn take_result(input: &mut Reader, tolerated: Option<u8>) -> Result<bool, Error> {
    match (u8::pull(input)?, take_short(input)?) {
        (0, _) => Ok(false),
        (error, _) if Some(error) == tolerated => Ok(true),
        (error, words) => Err(Error {
            message: format!("munged says: {}", Text::from(words).lossy()),
            has_expired: error == EXPIRED,
        }),
    }
}

/// Sends a request, and retries it to survive a restart of munged, as slurmd does.
async fn call(socket: &Path, kind: u8, body: Vec<u8>) -> Result<Vec<u8>, Error> {
    let (deadline, body) = (Instant::now() + TIMEOUT, encode(Version::ANY, &Blob(body)));
    let mut times_sent = 0;
    let cause = loop {
        let attempt = async {
            let mut stream = UnixStream::connect(socket).await?;
            // munged may have decoded an earlier attempt. The retry count stops it from reporting a replay.
            let request = [&PREAMBLE[..], &[kind, times_sent], &body].concat();
            times_sent = (times_sent + 1).min(MAX_RETRIES);
            stream.write_all(&request).await?;
            read_answer(&mut stream, kind).await
        };
        match timeout_at(deadline, attempt).await.map_err(io::Error::from).flatten() {
            Ok(answer) => return Ok(answer),
            Err(cause)
                if cause.kind() == io::ErrorKind::InvalidData
                    || Instant::now() + RETRY_PAUSE >= deadline =>
            {
                break cause;
            }
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    };
    Err(Error::new(format!("munged does not answer on {}: {cause}", socket.display())))
}

async fn read_answer(stream: &mut UnixStream, kind: u8) -> io::Result<Vec<u8>> {
    let mut head = [0; 7];
    stream.read_exact(&mut head).await?;
    let length = stream.read_u32().await?;
    if !head.starts_with(&PREAMBLE) || head[5] != kind + 1 || length > MAX_MESSAGE {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it speaks another protocol"));
    }
    let mut answer = vec![0; length as usize];
    stream.read_exact(&mut answer).await.map(|_| answer)
}
