//! Serves a node's tasks, and finds out when the program cannot go on.

use std::collections::BTreeSet;
use std::fmt;
use std::os::fd::OwnedFd;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::commands::{answer_pmi1, answer_pmi2};
use crate::message::{Dialect, Message};
use crate::store::Store;
use crate::world::{OtherNodes, World};
use jobfence_types::{Cause, Signal, Verdict};

pub struct TaskEnd {
    pub rank: u32,
    pub verdict: Verdict,
}

fn is_overrun(verdict: &Verdict) -> bool {
    // Every task that runs gets the cause of a memory kill. A shell reports its child's SIGKILL as 137.
    let was_killed = verdict.signal == Some(Signal::KILL) || verdict.exit_code == Some(137);
    was_killed && matches!(verdict.cause, Some(Cause::MemoryLimit | Cause::GpuMemoryLimit))
}

/// A socket for one task: our end, and the task's.
pub fn socket_pair() -> std::io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((ours.try_into()?, theirs.into()))
}

/// Why every rank of the step must be killed.
#[derive(Debug, PartialEq)]
pub struct Abort {
    pub rank: u32,
    pub reason: String,
    pub is_overrun: bool,
}

impl fmt::Display for Abort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the step is ended because of MPI rank {}: {}", self.rank, self.reason)
    }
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
                    return Some(Abort { rank, reason: format!("{error:#}"), is_overrun: false });
                }
                closed.insert(rank);
                rank
            }
            end = ends.recv() => {
                let TaskEnd { rank, verdict } = end?;
                // A site's `MpiDefault` gives PMI to every step. Tasks that do not use it do not depend on each other.
                if is_overrun(&verdict) && store.state.borrow().joined.contains(&rank) {
                    return Some(Abort { rank, reason: verdict.reason, is_overrun: true });
                }
                // A step that is being ended anyway keeps its grace and its reason.
                if !matches!(verdict.cause, Some(Cause::Cancel | Cause::TimeLimit | Cause::Preemption)) {
                    ended.insert(rank);
                }
                rank
            }
            () = store.wait_until(|state| state.in_fence > 0), if gone.is_some() => {
                let reason = "it has ended, and the other ranks wait for it".to_owned();
                return Some(Abort { rank: gone?, reason, is_overrun: false });
            }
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
