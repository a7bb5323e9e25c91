//! The relay's part of PMIx: does the server's fences and fetches, and finds out when the program cannot go on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;

use super::messages::{self, FromServer, PeerMessage, ToServer, Topic};
use super::peers::{Peers, Transport};
use crate::abort::{Abort, TaskEnd};
use jobfence_types::PmixWorld;

/// The node's own ranks.
#[derive(Default)]
struct Ranks {
    /// For each that has connected, whether it has yet to finalize.
    joined: BTreeMap<u32, bool>,
    ended: BTreeSet<u32>,
    /// Whether another node waits for this one.
    is_awaited: bool,
}

impl Ranks {
    /// A rank that ends well without finalizing may have done its work, and the others may need no more of it.
    fn end(&mut self, end: &TaskEnd, world: &PmixWorld) -> Option<Abort> {
        if end.was_ordered() {
            return None;
        }
        self.ended.insert(end.rank);
        let has_failed = end.verdict.signal.is_some() || end.verdict.exit_code != Some(0);
        (self.joined.get(&end.rank) == Some(&true) && has_failed && world.size() > 1)
            .then(|| end.to_abort())
    }

    /// A rank that has ended without joining, once the step is known to use PMIx.
    fn missing(&self) -> Option<Abort> {
        let is_used = self.is_awaited
            || self.joined.iter().any(|(rank, is_in)| *is_in && !self.ended.contains(rank));
        self.ended
            .iter()
            .find(|rank| is_used && !self.joined.contains_key(rank))
            .copied()
            .map(Abort::of_missing)
    }
}

/// `arrivals` has the other nodes' messages. Returns `None` once `ends` is closed, which means that all tasks have
/// ended. The server then exits. After an abort it stays until then too, so that no rank fails of its own accord.
pub async fn exchange(
    world: &PmixWorld,
    server: &UnixStream,
    (transport, arrivals): (&impl Transport, mpsc::UnboundedReceiver<Vec<u8>>),
    mut ends: mpsc::UnboundedReceiver<TaskEnd>,
) -> Option<Abort> {
    let served = async {
        server.set_nonblocking(true)?;
        let mut socket = tokio::net::UnixStream::from_std(server.try_clone()?)?;
        let ((from_server, mut to_server), (replies, mut unsent)) =
            (socket.split(), mpsc::unbounded_channel());
        let send = async {
            while let Some(reply) = unsent.recv().await {
                // If the server has died, the supervisor ends the step and says why.
                drop(messages::write(&mut to_server, reply).await);
            }
            std::future::pending().await
        };
        let peers = Peers::new(world, transport);
        tokio::select! {
            result = serve(world, &peers, (from_server, replies), arrivals, &mut ends) => result,
            result = send => result,
        }
    };
    let abort = served.await.unwrap_or_else(|error| Some(Abort::new(error)));
    let server = server.try_clone();
    tokio::spawn(async move {
        while ends.recv().await.is_some() {}
        // If this fails, the supervisor kills the server.
        drop(server.and_then(|server| server.shutdown(Shutdown::Both)));
    });
    abort
}

async fn serve(
    world: &PmixWorld,
    peers: &Peers<'_, impl Transport>,
    (server, replies): (tokio::net::unix::ReadHalf<'_>, mpsc::UnboundedSender<ToServer>),
    mut arrivals: mpsc::UnboundedReceiver<Vec<u8>>,
    ends: &mut mpsc::UnboundedReceiver<TaskEnd>,
) -> anyhow::Result<Option<Abort>> {
    let mut requests = std::pin::pin!(messages::read_all(server).fuse());
    let mut work = FuturesUnordered::<LocalBoxFuture<anyhow::Result<()>>>::new();
    let mut ranks = Ranks::default();
    let send =
        |message| replies.send(message).map_err(|_| anyhow::anyhow!("the server takes no reply"));
    let reply =
        |ticket| move |data: anyhow::Result<_>| send(ToServer::Reply { ticket, data: data? });
    loop {
        tokio::select! {
            biased;
            Some(request) = requests.next() => match request? {
                FromServer::Connected { rank } => drop(ranks.joined.insert(rank, true)),
                FromServer::Finalized { rank, ticket } => {
                    ranks.joined.insert(rank, false);
                    send(ToServer::Reply { ticket, data: None })?;
                }
                FromServer::Abort { rank, status } => {
                    let abort = Abort::of_rank(rank, format!("it has called MPI_Abort with the code {status}"));
                    return Ok(Some(Abort { status: Some(status), ..abort }));
                }
                FromServer::Fence { ranks, data, ticket } => {
                    work.push(peers.fence(ranks, data).map(|all| all.map(Some)).map(reply(ticket)).boxed_local());
                }
                FromServer::Fetch { rank, ticket } => work.push(peers.fetch(rank, ticket).map(reply(ticket)).boxed_local()),
                FromServer::Fetched { node, ticket, data } => work.push(Box::pin(async move {
                    // A node that has ended meanwhile needs no answer.
                    drop(peers.send_data(node, &Topic::Fetch(ticket), &data).await);
                    Ok(())
                })),
                FromServer::Failed(reason) => anyhow::bail!(reason),
            },
            end = ends.recv() => {
                let Some(end) = end else { return Ok(None) };
                if let Some(abort) = ranks.end(&end, world) {
                    return Ok(Some(abort));
                }
            }
            Some(bytes) = arrivals.recv() => match messages::decode(&bytes)? {
                PeerMessage::Probe => ranks.is_awaited = true,
                PeerMessage::Fetch { rank, from, ticket } => send(ToServer::Fetch { rank, node: from, ticket })?,
                PeerMessage::Data { topic, from, offset, total, bytes } => {
                    ranks.is_awaited |= matches!(topic, Topic::Fence { ranks: None, .. });
                    peers.receive((topic, from), offset, total, bytes)?;
                }
            },
            Some(done) = work.next() => done?,
        }
        if let Some(abort) = ranks.missing() {
            return Ok(Some(abort));
        }
    }
}
