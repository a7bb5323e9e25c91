//! Opens one task's stdin, stdout and stderr, and connects them to srun, files or a terminal.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::Context;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::pty::{OpenptyResult, openpty};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::connection::{self, Packet};
use super::input::Input;
use super::io_config::{IoConfig, Place, Streams, Window};
use super::readers::Readers;
use jobfence_runtime::launch::{create_output, open_input, open_output_pty};
use jobfence_slurm_proto::wire::PacketHead;
use jobfence_slurm_proto::wire::numbers::packet;
use jobfence_sys as sys;

/// For one stream of all tasks together, since the relay has little memory.
const READ_BUFFERS: usize = 1 << 20;
const PIPE_SIZE: usize = 64 << 10;

#[derive(Clone)]
pub struct Outbox {
    pub srun: mpsc::Sender<Packet>,
    pub readers: Arc<Readers>,
}

/// Where a stream's bytes go.
#[derive(Clone)]
pub enum Sink {
    Srun(PacketHead, Outbox),
    /// A file, and the label that precedes each line.
    File(Arc<File>, String),
}

impl Sink {
    pub fn to_srun(kind: u16, rank: u32, local: u16, outbox: &Outbox) -> Self {
        // The I/O protocol has only 16 bits for the rank.
        let rank = u16::try_from(rank % (1 << 16)).unwrap_or_default();
        Self::Srun(PacketHead { kind, rank, local, length: 0 }, outbox.clone())
    }

    /// Errors (srun gone, disk full) lose the output but stop nothing. Empty `data` sends srun EOF.
    pub async fn write(&self, data: &[u8]) {
        match self {
            Self::Srun(head, outbox) => {
                for part in data.chunks(packet::MAX_LENGTH).chain(data.is_empty().then_some(data)) {
                    let packet = connection::packet(head, part);
                    outbox.readers.publish(&packet);
                    drop(outbox.srun.send(packet).await);
                }
            }
            Self::File(file, label) => {
                let lines = data
                    .split_inclusive(|byte| *byte == b'\n')
                    .flat_map(|line| [label.as_bytes(), line]);
                drop((&**file).write_all(&lines.collect::<Vec<_>>().concat()));
            }
        }
    }
}

pub struct Stdio {
    /// For the task: stdin, stdout, stderr and, if it has one, its terminal.
    pub descriptors: Vec<OwnedFd>,
    /// The sinks of stdout and stderr. The relay's own messages go to the last.
    pub sinks: Vec<Sink>,
    /// The output copiers. They end when the task and all its descendants have closed their output.
    pub pumps: JoinSet<()>,
    pub has_terminal: bool,
    input: Input,
    read_size: usize,
}

impl Stdio {
    pub fn open(
        io_config: &IoConfig,
        streams: &Streams,
        local: u16,
        (input, outbox): (&Input, &Outbox),
    ) -> anyhow::Result<Self> {
        let window = io_config.window.filter(|_| streams.rank == 0);
        let mut stdio = Self {
            descriptors: Vec::new(),
            sinks: Vec::new(),
            pumps: JoinSet::new(),
            has_terminal: window.is_some(),
            input: input.clone(),
            read_size: (READ_BUFFERS / io_config.tasks.len().max(1))
                .clamp(packet::MAX_LENGTH, PIPE_SIZE),
        };
        let to_srun = |kind| Sink::to_srun(kind, streams.rank, local, outbox);
        if let Some(window) = window {
            stdio
                .open_terminal(window, to_srun(packet::STDOUT))
                .context("cannot make a terminal")?;
            return Ok(stdio);
        }
        stdio.open_input(streams)?;
        for (kind, place, what) in
            [(packet::STDOUT, &streams.output, "output"), (packet::STDERR, &streams.error, "error")]
        {
            let sink = match place {
                Place::Srun => to_srun(kind),
                Place::Nowhere => Sink::File(Arc::new(File::create("/dev/null")?), String::new()),
                Place::File(path) => {
                    let file = create_output(path, io_config.appends)
                        .with_context(|| format!("cannot open the {what} file {path}"))?;
                    let label =
                        io_config.label_width.map(|width| format!("{:width$}: ", streams.rank));
                    Sink::File(Arc::new(file), label.unwrap_or_default())
                }
            };
            stdio.open_output(sink, io_config.is_buffered, kind == packet::STDOUT)?;
        }
        Ok(stdio)
    }

    fn open_input(&mut self, streams: &Streams) -> anyhow::Result<()> {
        let input = match &streams.input {
            Place::Nowhere => File::open("/dev/null")?.into(),
            Place::File(path) => open_input(path)
                .with_context(|| format!("cannot open the input file {path}"))?
                .into(),
            Place::Srun => {
                let (theirs, ours) = io::pipe()?;
                self.feed(ours.into())?;
                theirs.into()
            }
        };
        self.descriptors.push(input);
        Ok(())
    }

    fn open_output(&mut self, sink: Sink, is_buffered: bool, is_stdout: bool) -> io::Result<()> {
        let (ours, theirs): (OwnedFd, OwnedFd) = match &sink {
            Sink::File(file, label) if label.is_empty() => {
                self.descriptors.push(file.as_fd().try_clone_to_owned()?);
                self.sinks.push(sink);
                return Ok(());
            }
            Sink::Srun(..) if is_stdout && !is_buffered => open_output_pty()?,
            _ => io::pipe().map(|(ours, theirs)| (ours.into(), theirs.into()))?,
        };
        self.descriptors.push(theirs);
        let by_lines = is_buffered || matches!(sink, Sink::File(..));
        self.pump(ours, sink, by_lines)
    }

    fn open_terminal(&mut self, window: Window, sink: Sink) -> io::Result<()> {
        let OpenptyResult { master, slave } = openpty(None, None)?;
        sys::set_window_size(master.as_fd(), window.columns, window.rows)?;
        if let Some(address) = window.resizes {
            // If this connection fails, the terminal keeps its initial size.
            tokio::spawn(connection::follow_resizes(address, master.try_clone()?));
        }
        self.descriptors = vec![slave.try_clone()?, slave.try_clone()?, slave.try_clone()?, slave];
        self.feed(master.try_clone()?)?;
        self.pump(master, sink, false)
    }

    fn feed(&self, ours: OwnedFd) -> io::Result<()> {
        self.input.feed(pipe::Sender::from_owned_fd_unchecked(without_blocking(ours)?)?);
        Ok(())
    }

    fn pump(&mut self, ours: OwnedFd, sink: Sink, by_lines: bool) -> io::Result<()> {
        let mut output = pipe::Receiver::from_owned_fd_unchecked(without_blocking(ours)?)?;
        self.sinks.push(sink.clone());
        let size = self.read_size;
        self.pumps.spawn(async move {
            let (mut buffer, mut filled) = (vec![0; size], 0);
            // An error counts as EOF: a pty master returns an error where a pipe returns EOF.
            while let Ok(length @ 1..) = output.read(&mut buffer[filled..]).await {
                let mut rest = &buffer[..filled + length];
                while let Some(part) = take_packet(&mut rest, by_lines) {
                    sink.write(part).await;
                }
                let end = filled + length;
                filled = rest.len();
                buffer.copy_within(end - filled..end, 0);
            }
            if filled > 0 {
                sink.write(&buffer[..filled]).await;
            }
        });
        Ok(())
    }

    pub async fn say(&self, text: &str) {
        let text = if self.has_terminal { text.replace('\n', "\r\n") } else { text.to_owned() };
        if let Some(sink) = self.sinks.last().filter(|_| !text.is_empty()) {
            sink.write(text.as_bytes()).await;
        }
    }
}

/// Takes what fits in a packet. With `by_lines` that ends with a line, unless one line is longer.
fn take_packet<'a>(rest: &mut &'a [u8], by_lines: bool) -> Option<&'a [u8]> {
    let window = &rest[..rest.len().min(packet::MAX_LENGTH)];
    let length = match by_lines.then(|| window.iter().rposition(|byte| *byte == b'\n')) {
        Some(Some(last)) => last + 1,
        Some(None) if window.len() < packet::MAX_LENGTH => 0,
        _ => window.len(),
    };
    rest.split_off(..length).filter(|part| !part.is_empty())
}

fn without_blocking(descriptor: OwnedFd) -> io::Result<OwnedFd> {
    fcntl(&descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(descriptor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_ends_with_a_line_unless_the_line_is_longer() {
        let text = [&[b'a'; 600][..], b"\n", &[b'b'; 600], b"\n", &[b'c'; 1500], b"\nd"].concat();
        let lengths = |by_lines| {
            let mut rest = &text[..];
            Vec::from_iter(std::iter::from_fn(|| take_packet(&mut rest, by_lines)).map(<[u8]>::len))
        };
        assert_eq!(lengths(true), [601, 601, 1024, 477]);
        assert_eq!(lengths(false), [1024, 1024, 656]);
    }
}
