//! The sack socket, on which a process that holds no key has its tokens signed and verified under `auth/slurm`.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::auth::{Error, Hash, Signer};
use super::slurm_key::PLUGIN_ID;
use super::wire::{Blob, Malformed, Reader, Text, Version, Wire, Writer};
use jobfence_types::Uid;

pub const SOCKET: &str = "/run/slurm/sack.socket";
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// A token with a user's identity has a few KiB.
const MAX_MESSAGE: u32 = 64 << 10;
const CREATE: u32 = 64001;
const VERIFY: u32 = 64002;

#[derive(Debug, PartialEq)]
pub enum Request {
    /// The reply is the token.
    Create { reader: Uid, payload: Vec<u8> },
    /// The reply is a code, 0 for a good token.
    Verify(Text),
}

impl Request {
    pub async fn receive(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let _version = stream.read_u16().await?;
        // The length counts itself.
        let length = stream.read_u32().await?.saturating_sub(4);
        Self::parse(&read_exactly(stream, length).await?).map_err(io::Error::other)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut input = Reader::new(Version::ANY, bytes);
        match u32::pull(&mut input)? {
            CREATE => Ok(Self::Create {
                reader: Uid(u32::pull(&mut input)?),
                payload: input.finish::<Blob>()?.0,
            }),
            VERIFY => input.finish().map(Self::Verify),
            _ => Err(Malformed { field: "", problem: "is of an unknown kind" }),
        }
    }
}

async fn read_exactly(stream: &mut (impl AsyncRead + Unpin), length: u32) -> io::Result<Vec<u8>> {
    if length > MAX_MESSAGE {
        return Err(io::Error::other(format!(
            "it has {length} bytes, and the most is {MAX_MESSAGE}"
        )));
    }
    let mut bytes = vec![0; length as usize];
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

/// Signs as the calling process's own user.
pub struct Client {
    pub socket: PathBuf,
    pub hash: Hash,
}

#[async_trait]
impl Signer for Client {
    fn plugin_id(&self) -> u32 {
        PLUGIN_ID
    }

    fn hash(&self) -> Hash {
        self.hash
    }

    async fn encode_token(&self, payload: &[u8], reader: Uid) -> Result<Text, Error> {
        let mut request = Writer::new(Version::ANY);
        Version::OLDEST.number().put(&mut request);
        let length = u32::try_from(payload.len() + 16).map_err(Error::new)?;
        [length, CREATE, reader.0].iter().for_each(|number| number.put(&mut request));
        Blob(payload.to_vec()).put(&mut request);
        let call = async {
            let mut stream = UnixStream::connect(&self.socket).await?;
            stream.write_all(&request.bytes).await?;
            let length = stream.read_u32().await?;
            read_exactly(&mut stream, length).await
        };
        let token = tokio::time::timeout(TIMEOUT, call).await.map_err(io::Error::from).flatten();
        let token = token.map_err(|cause| {
            Error::new(format!("{} does not answer: {cause}", self.socket.display()))
        })?;
        Ok(token.strip_suffix(&[0]).unwrap_or(&token).into())
    }
}
