//! What a node's server and relay, and the relays of different nodes, send each other.

use anyhow::Context;
use futures_util::{Stream, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Limits one fence's data, which the relay holds within its own memory limit.
pub const MAX_DATA: usize = 16 << 20;

/// Names a request, so that its reply can.
pub type Ticket = u64;

#[derive(Serialize, Deserialize)]
pub enum FromServer {
    Connected {
        rank: u32,
    },
    /// The rank waits for the reply, so the relay knows of this before the rank's exit.
    Finalized {
        rank: u32,
        ticket: Ticket,
    },
    Abort {
        rank: u32,
        status: i32,
    },
    Fence {
        ranks: Option<Vec<u32>>,
        data: Vec<u8>,
        ticket: Ticket,
    },
    Fetch {
        rank: u32,
        ticket: Ticket,
    },
    /// Answers `ToServer::Fetch`.
    Fetched {
        node: usize,
        ticket: Ticket,
        data: Vec<u8>,
    },
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub enum ToServer {
    Reply {
        ticket: Ticket,
        data: Option<Vec<u8>>,
    },
    /// Another node wants a local rank's data.
    Fetch {
        rank: u32,
        node: usize,
        ticket: Ticket,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Topic {
    /// Fences among the same ranks happen in the same order on every node.
    Fence {
        ranks: Option<Vec<u32>>,
        number: u64,
    },
    Fetch(Ticket),
}

/// Nodes of different releases read it, so a variant may only be added at the end.
#[derive(Debug, Serialize, Deserialize)]
pub enum PeerMessage {
    /// Only finds out whether the step still runs there.
    Probe,
    Fetch {
        rank: u32,
        from: usize,
        ticket: Ticket,
    },
    Data {
        topic: Topic,
        from: usize,
        offset: usize,
        total: usize,
        bytes: Vec<u8>,
    },
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    postcard::from_bytes(bytes).context("a PMIx message is malformed")
}

pub async fn write(
    to: &mut (impl AsyncWrite + Unpin),
    message: impl Serialize,
) -> anyhow::Result<()> {
    let bytes = postcard::to_stdvec(&message)?;
    drop(message);
    to.write_u32(bytes.len().try_into()?).await?;
    Ok(to.write_all(&bytes).await?)
}

/// Ends when the other side has gone.
pub fn read_all<T: DeserializeOwned>(
    from: impl AsyncRead + Unpin,
) -> impl Stream<Item = anyhow::Result<T>> {
    stream::unfold(from, async |mut from| {
        let length = from.read_u32().await.ok()? as usize;
        if length > 2 * MAX_DATA {
            return Some((Err(too_much()), from));
        }
        let mut bytes = vec![0; length];
        from.read_exact(&mut bytes).await.ok()?;
        Some((decode(&bytes), from))
    })
}

pub fn too_much() -> anyhow::Error {
    anyhow::anyhow!("they exchange more than {} MiB at once", MAX_DATA >> 20)
}
