//! Gives each task its stdout and stderr. Output that several tasks share goes through pipes, and is copied in whole lines.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use anyhow::Context;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::net::unix::pipe;
use tokio::sync::watch;

use super::config::{Place, RelayConfig};
use crate::launch::{FromClient, create_output, open_output_pty, path_here};
use jobfence_sys::Channel;
use jobfence_types::{OsText, Signal};

/// A longer line is copied in pieces.
const MAX_LINE: usize = 64 * 1024;

const READ_SIZE: usize = 16 * 1024;
/// The most that a user can make a pipe hold, by default.
const MAX_PIPE_SIZE: usize = 1 << 20;

/// An open file, pipe or terminal that output goes to.
#[derive(Clone)]
pub struct Sink {
    file: Rc<File>,
    name: Rc<str>,
    /// The device and inode.
    identity: (u64, u64),
    is_regular: bool,
}

impl Sink {
    fn new(file: File, name: String) -> io::Result<Self> {
        let found = file.metadata()?;
        let (identity, is_regular) = ((found.dev(), found.ino()), found.is_file());
        Ok(Self { file: file.into(), name: name.into(), identity, is_regular })
    }

    fn of_step(own: BorrowedFd, name: &str) -> io::Result<Self> {
        Self::new(own.try_clone_to_owned()?.into(), format!("the step's {name}"))
    }

    /// Returns false if the reader is gone.
    pub fn write(&self, mut data: &[u8]) -> anyhow::Result<bool> {
        while !data.is_empty() {
            // Other steps may write to the same pipe, and only a short write to one is atomic.
            let short = data.get(..libc::PIPE_BUF).filter(|_| !self.is_regular);
            let length = short.and_then(whole_lines).unwrap_or(data.len());
            match (&*self.file).write(&data[..length]) {
                Ok(written) => data = &data[written..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let writable = PollFd::new(self.file.as_fd(), PollFlags::POLLOUT);
                    poll(&mut [writable], PollTimeout::NONE)?;
                }
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(false),
                Err(error) => return Err(error).context(format!("cannot write to {}", self.name)),
            }
        }
        Ok(true)
    }
}

/// Copies one of a task's streams until it is closed, or the step has no processes left. Then it closes the
/// stream, so that a task too learns if its output cannot be written.
type Pump = LocalBoxFuture<'static, anyhow::Result<()>>;

pub struct Outputs<'a> {
    config: &'a RelayConfig,
    /// Each task's stdout and stderr.
    sinks: Vec<[Sink; 2]>,
    /// How many tasks write to each sink, by its identity.
    writers: BTreeMap<(u64, u64), usize>,
    messages: Sink,
    pumps: Vec<Pump>,
    /// Becomes true when the step has no processes left.
    is_cleared: watch::Receiver<bool>,
}

impl<'a> Outputs<'a> {
    /// Opens the files, each once.
    pub fn new(
        config: &'a RelayConfig,
        further: &[(RawFd, OwnedFd)],
        is_cleared: watch::Receiver<bool>,
    ) -> anyhow::Result<Self> {
        let stdout = Sink::of_step(io::stdout().as_fd(), "stdout")?;
        let stderr = Sink::of_step(io::stderr().as_fd(), "stderr")?;
        let mut files = BTreeMap::<Vec<u8>, Sink>::new();
        let mut open = |path: OsText| {
            if let Some(sink) = files.get(path.as_bytes()) {
                return Ok(sink.clone());
            }
            let sink = path_here(&path, further)
                .and_then(|path| create_output(&path, config.appends))
                .and_then(|file| Sink::new(file, path.to_string()))
                .with_context(|| format!("cannot open the output file {path}"))?;
            files.insert(path.as_bytes().to_vec(), sink.clone());
            anyhow::Ok(sink)
        };
        let (mut sinks, mut writers) = (Vec::new(), BTreeMap::new());
        for task in &config.tasks {
            let output = task.output.path().map_or_else(|| Ok(stdout.clone()), &mut open)?;
            let error = task.error.path().map_or_else(|| Ok(stderr.clone()), &mut open)?;
            *writers.entry(output.identity).or_default() += 1;
            *writers.entry(error.identity).or_default() +=
                usize::from(error.identity != output.identity);
            sinks.push([output, error]);
        }
        Ok(Self { config, sinks, writers, messages: stderr, pumps: Vec::new(), is_cleared })
    }

    /// Returns a task's stdout and stderr, and the sink of the latter.
    pub fn open(
        &mut self,
        task: usize,
        connection: &UnixStream,
    ) -> anyhow::Result<([OwnedFd; 2], Sink)> {
        let ([output, error], streams) = (self.sinks[task].clone(), &self.config.tasks[task]);
        let stdout = self.connect(
            task,
            &output,
            &streams.output,
            self.config.is_unbuffered.then_some(connection),
        )?;
        // One pipe for both keeps the order of a task's lines.
        let stderr = if output.identity == error.identity && !self.config.is_unbuffered {
            stdout.try_clone()?
        } else {
            self.connect(task, &error, &streams.error, None)?
        };
        Ok(([stdout, stderr], error))
    }

    fn connect(
        &mut self,
        task: usize,
        sink: &Sink,
        place: &Place,
        pty_for: Option<&UnixStream>,
    ) -> anyhow::Result<OwnedFd> {
        let needs_pty = pty_for.is_some();
        let RelayConfig { is_labelled, is_unbuffered, terminal_task, tasks, .. } = self.config;
        let is_alone = self.writers.get(&sink.identity) == Some(&1) && !is_labelled && !needs_pty;
        let is_own_terminal = *terminal_task == Some(task) && sink.file.is_terminal();
        if is_alone || is_own_terminal || *place == Place::Nowhere {
            return Ok(sink.file.as_fd().try_clone_to_owned()?);
        }
        let (ours, theirs): (OwnedFd, OwnedFd) = if needs_pty {
            open_output_pty().context("cannot make a terminal for --unbuffered")?
        } else {
            io::pipe().map(|(ours, theirs)| (ours.into(), theirs.into()))?
        };
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let width = (tasks.len() - 1).to_string().len();
        let lines = Lines {
            label: is_labelled.then(|| format!("{task:width$}: ")),
            waits_for_newline: *is_labelled || !is_unbuffered,
            unwritten: Vec::new(),
        };
        let from = pipe::Receiver::from_owned_fd_unchecked(ours)?;
        let (to, is_cleared) = (sink.clone(), self.is_cleared.clone());
        let supervisor = pty_for.map(UnixStream::try_clone).transpose()?.map(Channel::new);
        let copy = async move {
            let has_reader = pump(&from, lines, &to, is_cleared).await?;
            // A closed pty would give the task only an error, where a closed pipe gives SIGPIPE.
            if let Some(supervisor) = supervisor.filter(|_| !has_reader) {
                supervisor.offer(&FromClient::Signal { signal: Signal(libc::SIGPIPE) });
            }
            Ok(())
        };
        self.pumps.push(copy.boxed_local());
        Ok(theirs)
    }

    /// The sink for the relay's own messages, and the pumps.
    pub fn into_parts(self) -> (Sink, Vec<Pump>) {
        (self.messages, self.pumps)
    }
}

/// Returns false if the reader of `to` is gone.
async fn pump(
    from: &pipe::Receiver,
    mut lines: Lines,
    to: &Sink,
    mut is_cleared: watch::Receiver<bool>,
) -> anyhow::Result<bool> {
    loop {
        tokio::select! {
            biased;
            _ = is_cleared.wait_for(|is| *is) => break,
            ready = from.readable() => ready?,
        }
        // The buffer does not live across an `await`, so a step of many tasks holds one and not thousands.
        let ready = {
            let mut buffer = [0; READ_SIZE];
            match from.try_read(&mut buffer) {
                Ok(length @ 1..) => lines.push(&buffer[..length]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                // A pty's master returns an error where a pipe returns EOF.
                _ => break,
            }
        };
        if !to.write(&ready)? {
            return Ok(false);
        }
        // `readable` alone would let one busy task starve the others.
        tokio::task::yield_now().await;
    }
    // A process outside the step may hold the pipe open, so take only what it holds now.
    let (mut buffer, mut left) = ([0; READ_SIZE], MAX_PIPE_SIZE);
    while let (Ok(length @ 1..), 1..) = (nix::unistd::read(from, &mut buffer), left) {
        left = left.saturating_sub(length);
        if !to.write(&lines.push(&buffer[..length]))? {
            return Ok(false);
        }
    }
    to.write(&lines.take(lines.unwritten.len()))
}

/// The length of the whole lines at the start of `data`.
fn whole_lines(data: &[u8]) -> Option<usize> {
    data.iter().rposition(|byte| *byte == b'\n').map(|last| last + 1)
}

/// Cuts a stream into whole lines, and labels them.
struct Lines {
    label: Option<String>,
    waits_for_newline: bool,
    unwritten: Vec<u8>,
}

impl Lines {
    /// Returns what is to be written now.
    fn push(&mut self, data: &[u8]) -> Vec<u8> {
        // What was held has no line's end, unless its last byte is a CR.
        let searched = self.unwritten.len().saturating_sub(1);
        self.unwritten.extend_from_slice(data);
        let (all, new) = (&self.unwritten, &self.unwritten[searched..]);
        // A progress bar ends each update with a bare CR.
        let updates = || {
            let has_any = self.label.is_none() && new.contains(&b'\r');
            let pairs = has_any.then(|| new.windows(2));
            pairs?.rposition(|pair| pair[0] == b'\r' && pair[1] != b'\n').map(|last| last + 1)
        };
        self.take(match whole_lines(new).or_else(updates).map(|length| searched + length) {
            Some(length) if self.waits_for_newline => length,
            None if self.waits_for_newline && all.len() < MAX_LINE => 0,
            _ => all.len(),
        })
    }

    fn take(&mut self, length: usize) -> Vec<u8> {
        let rest = self.unwritten.split_off(length);
        let taken = std::mem::replace(&mut self.unwritten, rest);
        let Some(label) = &self.label else { return taken };
        let lines = taken.split_inclusive(|byte| *byte == b'\n');
        let parts =
            lines.flat_map(|it| [label.as_bytes(), it.strip_suffix(b"\n").unwrap_or(it), b"\n"]);
        Vec::from_iter(parts).concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(label: Option<&str>, waits_for_newline: bool, reads: &[&str]) -> Vec<String> {
        let label = label.map(str::to_owned);
        let mut lines = Lines { label, waits_for_newline, unwritten: Vec::new() };
        let mut all = Vec::from_iter(reads.iter().map(|read| lines.push(read.as_bytes())));
        all.push(lines.take(lines.unwritten.len()));
        all.into_iter().map(|bytes| String::from_utf8(bytes).unwrap()).collect()
    }

    #[test]
    fn a_line_is_held_until_it_is_whole() {
        assert_eq!(written(None, true, &["a\nb", "c\r", "\nd"]), ["a\n", "", "bc\r\n", "d"]);
        assert_eq!(written(Some("1: "), true, &["a\n\nb"]), ["1: a\n1: \n", "1: b\n"]);
        assert_eq!(written(None, false, &["a\nb"]), ["a\nb", ""]);
    }

    #[test]
    fn progress_bars_and_endless_lines_are_not_held() {
        assert_eq!(written(None, true, &["\r1%", "\r2%"]), ["\r", "1%\r", "2%"]);
        let long = "x".repeat(MAX_LINE);
        assert_eq!(written(None, true, &[&long]), [&long, ""]);
    }
}
