//! Joins a node's PMI server to the step's other nodes. A fence goes up a tree of nodes to srun, which releases all.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};

use super::io_config::{DAEMON_TIMEOUT, IoConfig, Pmi, Srun, TIMEOUT};
use crate::link;
use jobfence_pmi::{Abort, OtherNodes, Pair, TaskEnd};
use jobfence_slurm_proto::wire::numbers::{code, kind};
use jobfence_slurm_proto::wire::{
    FenceEntry, ForStep, Pairs, PmiMessage, Text, Version, Wire, decode, encode,
};
use jobfence_types::Uid;

/// The messages that have arrived, by the number of their fence. A node below may be one fence ahead of us.
#[derive(Default)]
struct Inbox {
    /// Then by the sender's index, since a sender may repeat itself.
    entries: BTreeMap<u32, BTreeMap<u32, FenceEntry>>,
    releases: BTreeMap<u32, Pairs>,
}

pub struct Tree<'a> {
    io_config: &'a IoConfig,
    srun: &'a Srun,
    pmi: &'a Pmi,
    listener: tokio::net::UnixListener,
    inbox: watch::Sender<Inbox>,
    /// The fences that have been released.
    passed: Cell<u32>,
}

impl<'a> Tree<'a> {
    pub fn new(io_config: &'a IoConfig, srun: &'a Srun, pmi: &'a Pmi) -> anyhow::Result<Self> {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&pmi.socket)?)?;
        listener.set_nonblocking(true)?;
        let (listener, inbox) = (listener.try_into()?, watch::Sender::default());
        Ok(Self { io_config, srun, pmi, listener, inbox, passed: Cell::new(0) })
    }

    /// Serves the tasks until they have ended, or has the step killed. `last_words` then gets the reason.
    pub async fn run(
        &self,
        tasks: &mut [(u32, UnixStream)],
        ends: mpsc::UnboundedReceiver<TaskEnd>,
        last_words: oneshot::Sender<String>,
    ) -> anyhow::Result<()> {
        let Some(abort) = self.serve(tasks, ends).await else { return Ok(()) };
        // This fails only if the first task's streams have, and that is reported.
        drop(last_words.send(format!("jobfence: error: {abort}\n")));
        let message = ForStep::new(&self.pmi.abort_path(), vec![abort.is_overrun.into()]);
        self.tell_node(&self.pmi.own_daemon, &message).await
    }

    async fn serve(
        &self,
        tasks: &mut [(u32, UnixStream)],
        ends: mpsc::UnboundedReceiver<TaskEnd>,
    ) -> Option<Abort> {
        let world = self.pmi.world();
        tokio::select! {
            abort = jobfence_pmi::serve(&world, tasks, self, ends) => abort,
            Err(error) = self.receive() => {
                let rank = self.srun.ranks.first()?.saturating_add(self.pmi.first_rank);
                Some(Abort { rank, reason: format!("its node cannot read another's PMI message: {error:#}"), is_overrun: false })
            }
        }
    }

    async fn receive(&self) -> anyhow::Result<Infallible> {
        loop {
            let (mut stream, _) = self.listener.accept().await?;
            let mut bytes = Vec::new();
            // Anyone can connect to an abstract socket. A daemon that dies in the middle has not answered the sender.
            if stream.peer_cred()?.uid() != Uid::ROOT.0 {
                continue;
            }
            let Ok(length) = stream.read_u32().await else { continue };
            if stream.take(length.into()).read_to_end(&mut bytes).await.ok()
                != Some(length as usize)
            {
                continue;
            }
            let (message, passed) = (decode(Version::ANY, &bytes)?, self.passed.get());
            self.inbox.send_modify(|inbox| match message {
                PmiMessage::Entry(entry) if entry.sequence > passed => {
                    inbox.entries.entry(entry.sequence).or_default().insert(entry.index, entry);
                }
                PmiMessage::Release(release) if release.sequence > passed => {
                    inbox.releases.insert(release.sequence, release.pairs);
                }
                _ => {}
            });
        }
    }

    /// Tries again while that node's daemon restarts, or has yet to launch the step.
    async fn tell_node(
        &self,
        (host, port): &(String, u16),
        message: &ForStep,
    ) -> anyhow::Result<()> {
        let (signer, version, began) =
            (self.io_config.signer(), self.srun.protocol, Instant::now());
        let send = async || {
            let frame =
                signer.frame(version, kind::FOR_STEP, &encode(version, message), Uid::ROOT).await?;
            let reply = link::exchange((&**host, *port), &frame, TIMEOUT).await?;
            let code = reply.and_then(|it| it.as_code()).context("there is no reply")?;
            ensure!(code == code::OK, "it is refused with the code {code}");
            Ok(())
        };
        loop {
            match send().await {
                Err(_) if began.elapsed() < DAEMON_TIMEOUT => {
                    let pause = (began.elapsed() / 2)
                        .clamp(Duration::from_millis(10), Duration::from_secs(2));
                    tokio::time::sleep(pause).await
                }
                result => {
                    return result
                        .with_context(|| format!("cannot reach the node at {host}:{port}"));
                }
            }
        }
    }

    async fn tell_srun(&self, message: &PmiMessage) -> anyhow::Result<TcpStream> {
        let send = async {
            let (mut stream, bytes) =
                (TcpStream::connect(self.pmi.srun).await?, encode(Version::ANY, message));
            stream
                .write_all(&[&u32::try_from(bytes.len())?.to_be_bytes()[..], &bytes].concat())
                .await?;
            anyhow::Ok(stream)
        };
        // srun accepts one node at a time, so a wide step may fill its backlog.
        tokio::time::timeout(DAEMON_TIMEOUT, send)
            .await?
            .with_context(|| format!("cannot reach srun at {}", self.pmi.srun))
    }

    async fn ask_srun<T: Wire>(&self, message: PmiMessage) -> anyhow::Result<T> {
        const MAX_REPLY: u32 = 64 << 10;
        let (mut stream, mut bytes) = (self.tell_srun(&message).await?, Vec::new());
        let read = async {
            let length = stream.read_u32().await?;
            stream.take(length.min(MAX_REPLY).into()).read_to_end(&mut bytes).await
        };
        tokio::time::timeout(TIMEOUT, read).await?.context("srun does not answer")?;
        Ok(decode(Version::ANY, &bytes)?)
    }
}

impl OtherNodes for Tree<'_> {
    async fn fence(&self, own: Vec<Pair>) -> anyhow::Result<Vec<Pair>> {
        let (pmi, sequence, mut arrivals) =
            (self.pmi, self.passed.get() + 1, self.inbox.subscribe());
        let covered = |inbox: &Inbox| -> u64 {
            inbox
                .entries
                .get(&sequence)
                .into_iter()
                .flat_map(BTreeMap::values)
                .map(|it| u64::from(it.nodes))
                .sum()
        };
        arrivals.wait_for(|inbox| covered(inbox) >= pmi.nodes_below.into()).await?;
        let mut pairs =
            Vec::from_iter(own.into_iter().map(|(key, value)| (key.into(), value.into())));
        self.inbox.send_modify(|inbox| {
            pairs.extend(
                inbox
                    .entries
                    .remove(&sequence)
                    .into_iter()
                    .flatten()
                    .flat_map(|(_, it)| it.pairs.0),
            )
        });
        let (node, nodes) = ((&self.io_config.node).into(), pmi.nodes_below + 1);
        let entry = PmiMessage::Entry(FenceEntry {
            index: pmi.node_index,
            node,
            nodes,
            sequence,
            pairs: Pairs(pairs),
        });
        match &pmi.parent {
            Some(parent) => {
                self.tell_node(parent, &ForStep::new(&pmi.path(), encode(Version::ANY, &entry)))
                    .await?
            }
            None => drop(self.tell_srun(&entry).await?),
        }
        arrivals.wait_for(|inbox| inbox.releases.contains_key(&sequence)).await?;
        self.passed.set(sequence);
        let mut all = Vec::new();
        self.inbox.send_modify(|inbox| {
            inbox.entries.remove(&sequence);
            all = inbox.releases.remove(&sequence).unwrap_or_default().0;
        });
        Ok(all.into_iter().map(|(key, value)| (key.lossy(), value.lossy())).collect())
    }

    async fn publish(&self, name: &str, port: &str) -> anyhow::Result<bool> {
        Ok(self
            .ask_srun::<u32>(PmiMessage::Publish { name: name.into(), port: port.into() })
            .await?
            == code::OK)
    }

    async fn unpublish(&self, name: &str) -> anyhow::Result<bool> {
        Ok(self.ask_srun::<u32>(PmiMessage::Unpublish { name: name.into() }).await? == code::OK)
    }

    async fn look_up(&self, name: &str) -> anyhow::Result<Option<String>> {
        let port: Text = self.ask_srun(PmiMessage::LookUp { name: name.into() }).await?;
        Ok(Some(port.lossy()).filter(|it| !it.is_empty()))
    }
}
