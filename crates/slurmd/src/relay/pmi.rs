//! Joins a node's PMI server to the step's other nodes. A fence goes up a tree of nodes to srun, which releases all.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};

use super::io_config::{DAEMON_TIMEOUT, IoConfig, Pmi, Srun, TIMEOUT};
use crate::link;
use jobfence_pmi::{Abort, OtherNodes, Pair, TaskEnd};
use jobfence_slurm_proto::wire::numbers::{NONE, code, kind};
use jobfence_slurm_proto::wire::{
    Cancel, FenceEntry, ForStep, Pairs, PmiMessage, StepName, Text, Version, Wire, decode, encode,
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
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&pmi.socket.name)?)?;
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
        let (job, step) = (self.pmi.socket.job, self.pmi.step);
        let name = if job == self.srun.job {
            StepName { component: NONE, ..self.srun.name() }
        } else {
            StepName::new(job, step)
        };
        let cancel =
            if abort.is_overrun { Cancel::after_oom_kill(name) } else { Cancel::of_step(name) };
        // With the user's own token, so that slurmctld checks whose step it is.
        let (hosts, reader) = &self.pmi.controllers;
        let is_settled = |code| {
            ![code::BUSY, code::TRY_AGAIN].contains(&code) && !code::ON_STANDBY.contains(&code)
        };
        self.deliver(hosts, *reader, (kind::CANCEL_STEP, &cancel), is_settled)
            .await
            .context("cannot have the step killed")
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
            // Anyone can connect to an abstract socket. The daemon waits for a byte before it sends.
            if stream.peer_cred()?.uid() != Uid::ROOT.0 || stream.write_u8(0).await.is_err() {
                continue;
            }
            // A message is cut short if the daemon dies. Its sender then repeats it.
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

    /// Tries the hosts in turn until one's reply code `is_settled`. A daemon may be restarting, or have yet to launch the step.
    async fn deliver(
        &self,
        hosts: &[(String, u16)],
        reader: Uid,
        (kind, body): (u16, &impl Wire),
        is_settled: impl Fn(u32) -> bool,
    ) -> anyhow::Result<()> {
        let (signer, version, began) =
            (self.io_config.signer(), self.srun.protocol, Instant::now());
        let send = async |host: &str, port: u16| {
            let frame = signer.frame(version, kind, &encode(version, body), reader).await?;
            let reply = link::exchange((host, port), &frame, TIMEOUT).await?;
            let code = reply.and_then(|it| it.as_code()).context("there is no reply")?;
            ensure!(is_settled(code), "it is refused with the code {code}");
            Ok(())
        };
        for (host, port) in hosts.iter().cycle() {
            match send(host, *port).await {
                Err(_) if began.elapsed() < DAEMON_TIMEOUT => {
                    let pause = (began.elapsed() / 2)
                        .clamp(Duration::from_millis(10), Duration::from_secs(2));
                    tokio::time::sleep(pause).await
                }
                result => return result.with_context(|| format!("cannot reach {host}:{port}")),
            }
        }
        bail!("there is no host to send to")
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
                let message = ForStep::new(&pmi.path(), encode(Version::ANY, &entry));
                let hosts = std::slice::from_ref(parent);
                self.deliver(hosts, Uid::ROOT, (kind::FOR_STEP, &message), |code| code == code::OK)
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
