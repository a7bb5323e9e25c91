//! The I/O connection to srun.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;

use super::input::Input;
use super::io_config::TIMEOUT;
use jobfence_slurm_proto::wire::numbers::packet;
use jobfence_slurm_proto::wire::{Blob, Greeting, PacketHead, Version, decode, encode};
use jobfence_sys as sys;

pub type Outbox = mpsc::Sender<Vec<u8>>;

pub fn packet(head: &PacketHead, data: &[u8]) -> Vec<u8> {
    let length = u32::try_from(data.len()).unwrap_or(u32::MAX);
    [&encode(Version::ANY, &PacketHead { length, ..head.clone() }), data].concat()
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = tokio::time::timeout(TIMEOUT, TcpStream::connect(address)).await??;
    stream.set_nodelay(true).map(|()| stream)
}

pub async fn open(
    address: SocketAddr,
    version: Version,
    greeting: &Greeting,
) -> io::Result<TcpStream> {
    let mut stream = connect(address).await?;
    stream.write_all(&encode(version, &Blob(encode(version, greeting)))).await.map(|()| stream)
}

/// Exchanges packets with srun. Returns once all senders are dropped and all output is sent, or srun has gone.
pub async fn carry(
    stream: TcpStream,
    outbox: Outbox,
    packets: mpsc::Receiver<Vec<u8>>,
    input: Input,
) {
    /// How long to wait for srun's EOF. Closing with unread input would reset the connection and lose output.
    const LINGER: Duration = Duration::from_secs(60);
    let (incoming, outgoing) = stream.into_split();
    let receiving = tokio::spawn(
        receive(incoming, outbox.downgrade(), input.clone()).inspect(move |_| input.end()),
    );
    drop(outbox);
    // If srun has gone, output is discarded, and the tasks keep running until their step is ended.
    if send(outgoing, packets).await.is_ok() {
        drop(tokio::time::timeout(LINGER, receiving).await);
    }
}

async fn send(outgoing: OwnedWriteHalf, mut packets: mpsc::Receiver<Vec<u8>>) -> io::Result<()> {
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
    outbox: mpsc::WeakSender<Vec<u8>>,
    input: Input,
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
