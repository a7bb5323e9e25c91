//! Gives each task its stdout and stderr. Output that several tasks share goes through pipes, and is copied in whole lines.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use anyhow::Context;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{OpenptyResult, openpty};
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};
use tokio::net::unix::pipe;

use super::config::{Place, RelayConfig};
use crate::launch::create_output;
use jobfence_types::OsText;

/// A longer line is copied in pieces.
const MAX_LINE: usize = 64 * 1024;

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

/// Copies one of a task's streams until the task and its descendants have closed it.
type Pump = LocalBoxFuture<'static, anyhow::Result<()>>;

pub struct Outputs<'a> {
    config: &'a RelayConfig,
    /// Each task's stdout and stderr.
    sinks: Vec<[Sink; 2]>,
    /// How many tasks write to each sink, by its identity.
    writers: BTreeMap<(u64, u64), usize>,
    messages: Sink,
    pumps: Vec<Pump>,
}

impl<'a> Outputs<'a> {
    /// Opens the files, each once.
    pub fn new(config: &'a RelayConfig) -> anyhow::Result<Self> {
        let stdout = Sink::of_step(io::stdout().as_fd(), "stdout")?;
        let stderr = Sink::of_step(io::stderr().as_fd(), "stderr")?;
        let mut files = BTreeMap::<Vec<u8>, Sink>::new();
        let mut open = |path: OsText| {
            if let Some(sink) = files.get(path.as_bytes()) {
                return Ok(sink.clone());
            }
            let sink = create_output(&path, config.appends)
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
        Ok(Self { config, sinks, writers, messages: stderr, pumps: Vec::new() })
    }

    /// Returns a task's stdout and stderr, and the sink of the latter.
    pub fn open(&mut self, task: usize) -> anyhow::Result<([OwnedFd; 2], Sink)> {
        let ([output, error], streams) = (self.sinks[task].clone(), &self.config.tasks[task]);
        let stdout = self.connect(task, &output, &streams.output, self.config.is_unbuffered)?;
        // One pipe for both keeps the order of a task's lines.
        let stderr = if output.identity == error.identity && !self.config.is_unbuffered {
            stdout.try_clone()?
        } else {
            self.connect(task, &error, &streams.error, false)?
        };
        Ok(([stdout, stderr], error))
    }

    fn connect(
        &mut self,
        task: usize,
        sink: &Sink,
        place: &Place,
        needs_pty: bool,
    ) -> anyhow::Result<OwnedFd> {
        let RelayConfig { is_labelled, is_unbuffered, terminal_task, tasks, .. } = self.config;
        let is_alone = self.writers.get(&sink.identity) == Some(&1) && !is_labelled && !needs_pty;
        let is_own_terminal = *terminal_task == Some(task) && sink.file.is_terminal();
        if is_alone || is_own_terminal || *place == Place::Nowhere {
            return Ok(sink.file.as_fd().try_clone_to_owned()?);
        }
        let (ours, theirs): (OwnedFd, OwnedFd) = if needs_pty {
            open_pty().context("cannot make a terminal for --unbuffered")?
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
        self.pumps.push(pump(from, lines, sink.clone()).boxed_local());
        Ok(theirs)
    }

    /// The sink for the relay's own messages, and the pumps.
    pub fn into_parts(self) -> (Sink, Vec<Pump>) {
        (self.messages, self.pumps)
    }
}

/// C and Python write each line at once only to a terminal.
fn open_pty() -> nix::Result<(OwnedFd, OwnedFd)> {
    let OpenptyResult { master, slave } = openpty(None, None)?;
    let mut modes = tcgetattr(&slave)?;
    modes.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&slave, SetArg::TCSANOW, &modes)?;
    Ok((master, slave))
}

/// Ending early closes the pipe, so the task too sees that its output cannot be written.
async fn pump(from: pipe::Receiver, mut lines: Lines, to: Sink) -> anyhow::Result<()> {
    loop {
        from.readable().await?;
        // The buffer does not live across an `await`, so a step of many tasks holds one and not thousands.
        let (ready, is_over) = {
            let mut buffer = [0; 16 * 1024];
            match from.try_read(&mut buffer) {
                Ok(length @ 1..) => (lines.push(&buffer[..length]), false),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                // A pty's master returns an error where a pipe returns EOF.
                _ => (lines.take(lines.unwritten.len()), true),
            }
        };
        if !to.write(&ready)? || is_over {
            return Ok(());
        }
        // `readable` alone would let one busy task starve the others.
        tokio::task::yield_now().await;
    }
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
        self.unwritten.extend(data);
        let all = &self.unwritten;
        // A progress bar ends each update with a bare CR.
        let updates = all.windows(2).rposition(|pair| pair[0] == b'\r' && pair[1] != b'\n');
        let updates = updates.map(|last| last + 1).filter(|_| self.label.is_none());
        self.take(match whole_lines(all).or(updates) {
            Some(length) if self.waits_for_newline => length,
            None if self.waits_for_newline && all.len() < MAX_LINE => 0,
            _ => all.len(),
        })
    }

    fn take(&mut self, length: usize) -> Vec<u8> {
        let taken = Vec::from_iter(self.unwritten.drain(..length));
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
