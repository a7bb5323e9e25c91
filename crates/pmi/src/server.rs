//! Serves a node's tasks, and finds out when the program cannot go on.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::abort::{Abort, TaskEnd};
use crate::commands::{answer_pmi1, answer_pmi2};
use crate::message::{Dialect, Message};
use crate::store::Store;
use crate::world::{OtherNodes, World};

/// A socket for one task: our end, and the task's.
pub fn socket_pair() -> std::io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((ours.try_into()?, theirs.into()))
}

/// `tasks` has each rank's socket, which the caller keeps open, so that no rank fails of its own accord after an abort.
/// Returns `None` once `ends` is closed, which means that all tasks have ended.
pub async fn serve(
    world: &World,
    tasks: &mut [(u32, UnixStream)],
    others: &impl OtherNodes,
    mut ends: mpsc::UnboundedReceiver<TaskEnd>,
) -> Option<Abort> {
    let store = &Store::new(world, others, tasks.len());
    let talks = tasks
        .iter_mut()
        .map(|(rank, socket)| async { (*rank, converse(store, *rank, socket).await) });
    let mut conversations = FuturesUnordered::from_iter(talks);
    // A rank is gone once it has ended and its socket, which its children may hold, is closed.
    let (mut closed, mut ended, mut gone) = (BTreeSet::new(), BTreeSet::new(), None);
    loop {
        let rank = tokio::select! {
            biased;
            Some((rank, result)) = conversations.next() => {
                if let Err(error) = result {
                    return Some(Abort::of_rank(rank, error));
                }
                closed.insert(rank);
                rank
            }
            end = ends.recv() => {
                let end = end?;
                // A site's `MpiDefault` gives PMI to every step. Tasks that do not use it do not depend on each other.
                if end.is_overrun() && store.state.borrow().joined.contains(&end.rank) {
                    return Some(end.to_abort());
                }
                if !end.was_ordered() {
                    ended.insert(end.rank);
                }
                end.rank
            }
            () = store.wait_until(|state| state.in_fence > 0), if gone.is_some() => return gone.map(Abort::of_missing),
        };
        gone = gone.or((closed.contains(&rank) && ended.contains(&rank)).then_some(rank));
    }
}

/// Returns once the task has closed its socket.
async fn converse(
    store: &Store<'_, impl OtherNodes>,
    rank: u32,
    socket: &mut UnixStream,
) -> anyhow::Result<()> {
    let mut socket = BufReader::with_capacity(512, socket);
    while let Some((dialect, request)) = Message::read(&mut socket).await? {
        // Such a rank ends only itself, and waits for no reply.
        if request.command() == "abort" && request.get("isworld") == Some("FALSE") {
            continue;
        }
        let has_finished = request.command() == "finalize";
        store.change_quietly(|state| {
            if has_finished {
                state.joined.remove(&rank)
            } else {
                state.joined.insert(rank)
            };
        });
        let reply = match dialect {
            Dialect::Pmi1 => answer_pmi1(store, &request).await?,
            Dialect::Pmi2 => answer_pmi2(store, rank, &request).await?,
        };
        if socket.write_all(reply.encode(dialect).as_bytes()).await.is_err() {
            break;
        }
    }
    Ok(())
}
