//! The I/O connection to srun, or to a sattach.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;

use super::input::Input;
use super::io_config::{Srun, TIMEOUT};
use jobfence_slurm_proto::wire::numbers::packet;
use jobfence_slurm_proto::wire::{Blob, Greeting, PacketHead, Version, decode, encode};
use jobfence_sys as sys;
use jobfence_types::OsText;

pub type Packet = Arc<[u8]>;

pub fn packet(head: &PacketHead, data: &[u8]) -> Packet {
    let length = u32::try_from(data.len()).unwrap_or(u32::MAX);
    [&encode(Version::ANY, &PacketHead { length, ..head.clone() }), data].concat().into()
}

/// A line of ours, for stderr.
pub fn notice(text: &str) -> Packet {
    packet(&PacketHead { kind: packet::STDERR, ..PacketHead::default() }, text.as_bytes())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    /// The tasks' stdin ends with its connection.
    Srun,
    Sattach {
        task_count: usize,
    },
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = tokio::time::timeout(TIMEOUT, TcpStream::connect(address)).await??;
    stream.set_nodelay(true).map(|()| stream)
}

/// `streams` are the numbers of stdouts and of stderrs that will end.
pub async fn open(
    srun: &Srun,
    key: &OsText,
    (stdout_streams, stderr_streams): (u32, u32),
) -> anyhow::Result<TcpStream> {
    let (version, node_index) = (srun.protocol, srun.node_index);
    let greeting = Greeting {
        version: version.number(),
        node_index,
        stdout_streams,
        stderr_streams,
        key: key.as_bytes().into(),
    };
    let open = async {
        let mut stream = connect(srun.streams).await?;
        stream.write_all(&encode(version, &Blob(encode(version, &greeting)))).await.map(|()| stream)
    };
    open.await.with_context(|| format!("cannot reach srun at {}", srun.streams))
}

/// Exchanges packets with srun. Returns once all senders are dropped and all output is sent, or srun has gone.
pub async fn carry(
    stream: TcpStream,
    (outbox, packets): (mpsc::Sender<Packet>, mpsc::Receiver<Packet>),
    input: Input,
    peer: Peer,
) {
    /// How long to wait for srun's EOF. Closing with unread input would reset the connection and lose output.
    const LINGER: Duration = Duration::from_secs(60);
    let (incoming, outgoing) = stream.into_split();
    let receiving = tokio::spawn(
        receive(incoming, outbox.downgrade(), input.clone(), peer).inspect(move |_| {
            if peer == Peer::Srun {
                input.end();
            }
        }),
    );
    drop(outbox);
    // If srun has gone, output is discarded, and the tasks keep running until their step is ended.
    if send(outgoing, packets).await.is_ok() {
        drop(tokio::time::timeout(LINGER, receiving).await);
    }
}

async fn send(outgoing: OwnedWriteHalf, mut packets: mpsc::Receiver<Packet>) -> io::Result<()> {
    let mut outgoing = BufWriter::with_capacity(64 << 10, outgoing);
    while let Some(packet) = packets.recv().await {
        outgoing.write_all(&packet).await?;
        if packets.is_empty() {
            outgoing.flush().await?;
        }
    }
    outgoing.shutdown().await
}

async fn receive(
    incoming: OwnedReadHalf,
    outbox: mpsc::WeakSender<Packet>,
    input: Input,
    peer: Peer,
) -> io::Result<()> {
    let mut incoming = BufReader::new(incoming);
    loop {
        let mut head = [0; PacketHead::SIZE];
        incoming.read_exact(&mut head).await?;
        let head: PacketHead = decode(Version::ANY, &head).map_err(io::Error::other)?;
        let mut buffer = [0; packet::MAX_LENGTH];
        let data = buffer.get_mut(..head.length as usize).ok_or(io::ErrorKind::InvalidData)?;
        incoming.read_exact(data).await?;
        if let Some(outbox) = outbox.upgrade().filter(|_| head.kind == packet::PROBE) {
            outbox
                .send(packet(&PacketHead { kind: packet::PROBE, ..PacketHead::default() }, &[]))
                .await
                .map_err(io::Error::other)?;
        }
        // The tasks on a node that read from srun are either all of them, or the only one that it sends to.
        match head.kind {
            packet::STDIN if matches!(peer, Peer::Sattach { task_count: 2.. }) => {
                if let Some(outbox) = outbox.upgrade().filter(|_| !data.is_empty()) {
                    let text = notice(
                        "jobfence: --input-filter works only where a node has one task that reads\n",
                    );
                    outbox.send(text).await.map_err(io::Error::other)?;
                }
            }
            packet::STDIN | packet::STDIN_FOR_ALL if data.is_empty() => input.end(),
            packet::STDIN | packet::STDIN_FOR_ALL => input.push(data).await,
            _ => {}
        }
    }
}

pub async fn follow_resizes(address: SocketAddr, terminal: OwnedFd) -> io::Result<()> {
    let mut stream = connect(address).await?;
    loop {
        sys::set_window_size(terminal.as_fd(), stream.read_u16().await?, stream.read_u16().await?)?;
    }
}
