//! Joins a node's PMI server to the step's other nodes. A fence goes up a tree of nodes to srun, which releases all.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::convert::Infallible;

use anyhow::Context;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};

use super::delivery::Sender;
use super::io_config::{DAEMON_TIMEOUT, Pmi, TIMEOUT};
use jobfence_pmi::{OtherNodes, Pair};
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
    sender: Sender<'a>,
    pmi: &'a Pmi,
    inbox: watch::Sender<Inbox>,
    /// The fences that have been released.
    passed: Cell<u32>,
}

impl<'a> Tree<'a> {
    pub fn new(sender: Sender<'a>, pmi: &'a Pmi) -> Self {
        Self { sender, pmi, inbox: watch::Sender::default(), passed: Cell::new(0) }
    }

    pub async fn receive(
        &self,
        mut arrivals: mpsc::UnboundedReceiver<(u8, Vec<u8>)>,
    ) -> anyhow::Result<Infallible> {
        loop {
            let (_, bytes) = arrivals.recv().await.context("the step's socket has closed")?;
            let (message, passed) = (
                decode(Version::ANY, &bytes).context("another node's PMI message")?,
                self.passed.get(),
            );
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
        let (node, nodes) = ((&self.sender.io_config.node).into(), pmi.nodes_below + 1);
        let entry = PmiMessage::Entry(FenceEntry {
            index: pmi.node_index,
            node,
            nodes,
            sequence,
            pairs: Pairs(pairs),
        });
        match &pmi.parent {
            Some(parent) => {
                let message = ForStep::new(&pmi.path, encode(Version::ANY, &entry));
                let hosts = std::slice::from_ref(parent);
                self.sender
                    .deliver(hosts, Uid::ROOT, (kind::FOR_STEP, &message), |code| code == code::OK)
                    .await?;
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
