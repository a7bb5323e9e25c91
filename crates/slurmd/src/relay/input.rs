//! The stdin that srun sends, which each of the node's tasks reads at its own pace.
//!
//! srun is read as fast as the fastest task reads. What a slower task has yet to read goes to a file.

use std::collections::VecDeque;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;

/// How much the fastest task may leave unread before srun has to wait.
const AHEAD: u64 = 1 << 20;
const IN_MEMORY: usize = 4 << 20;
/// The most that the file takes. Beyond that the slowest task sets the pace.
const ON_DISK: u64 = 1 << 30;
/// Where the directory is memory too, the file counts against the relay's own limit.
const ON_TMPFS: u64 = 16 << 20;
const CHUNK: usize = 64 << 10;

struct Stream {
    /// The last bytes that arrived, from the offset `recent_from` on.
    recent: VecDeque<u8>,
    recent_from: u64,
    /// Earlier bytes that a task still needs, each at its offset. It is named, so that the job's disk use counts it.
    earlier: Option<NamedTempFile>,
    /// The offset at which that file is full.
    earlier_until: u64,
    directory: PathBuf,
    /// Each task's offset. `None` once it has closed its stdin.
    readers: Vec<Option<u64>>,
    has_ended: bool,
}

impl Stream {
    fn end(&self) -> u64 {
        self.recent_from + self.recent.len() as u64
    }

    /// Makes room in memory. Fails, and changes nothing, if a task needs bytes that the disk does not take.
    fn trim(&mut self) -> io::Result<()> {
        while self.recent.len() > IN_MEMORY {
            let oldest = &self.recent.as_slices().0[..CHUNK.min(self.recent.as_slices().0.len())];
            let next = self.recent_from + oldest.len() as u64;
            if self.readers.iter().flatten().all(|offset| *offset >= next) {
                self.earlier = None;
            } else {
                if self.earlier.is_none() {
                    let is_memory = statfs(&self.directory)?.filesystem_type() == TMPFS_MAGIC;
                    self.earlier_until =
                        self.recent_from + if is_memory { ON_TMPFS } else { ON_DISK };
                    self.earlier = Some(NamedTempFile::with_prefix_in(".stdin-", &self.directory)?);
                }
                let file = self.earlier.as_ref().filter(|_| next <= self.earlier_until);
                file.ok_or(io::ErrorKind::StorageFull)?
                    .as_file()
                    .write_all_at(oldest, self.recent_from)?;
            }
            self.recent.drain(..oldest.len());
            self.recent_from = next;
        }
        Ok(())
    }

    fn chunk_at(&self, offset: u64) -> io::Result<Vec<u8>> {
        let length = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        if let Some(skipped) = offset.checked_sub(self.recent_from) {
            return Ok(self.recent.range(length(skipped)..).take(CHUNK).copied().collect());
        }
        let mut chunk = vec![0; length(self.recent_from - offset).min(CHUNK)];
        let file = self.earlier.as_ref().ok_or(io::ErrorKind::NotFound)?;
        file.as_file().read_exact_at(&mut chunk, offset).map(|()| chunk)
    }
}

#[derive(Clone)]
pub struct Input(watch::Sender<Stream>);

impl Input {
    pub fn new(directory: PathBuf) -> Self {
        let stream = Stream {
            recent: VecDeque::new(),
            recent_from: 0,
            earlier: None,
            earlier_until: 0,
            directory,
            readers: Vec::new(),
            has_ended: false,
        };
        Self(watch::Sender::new(stream))
    }

    /// Copies the whole stream to a task's stdin, and then closes that.
    pub fn feed(&self, mut stdin: pipe::Sender) {
        let (stream, reader) = (self.0.clone(), self.0.borrow().readers.len());
        stream.send_modify(|stream| stream.readers.push(Some(0)));
        tokio::spawn(async move {
            let (mut changes, mut offset) = (stream.subscribe(), 0);
            let copy = async {
                loop {
                    let is_ready = |stream: &Stream| stream.has_ended || stream.end() > offset;
                    let chunk = changes
                        .wait_for(is_ready)
                        .await
                        .map_err(io::Error::other)?
                        .chunk_at(offset)?;
                    if chunk.is_empty() {
                        return io::Result::Ok(());
                    }
                    stdin.write_all(&chunk).await?;
                    offset += chunk.len() as u64;
                    stream.send_modify(|stream| stream.readers[reader] = Some(offset));
                }
            };
            // An error means that the task has closed its stdin.
            drop(copy.await);
            stream.send_modify(|stream| stream.readers[reader] = None);
        });
    }

    /// Adds what srun sent. Returns once a task wants more.
    pub async fn push(&self, data: &[u8]) {
        let mut has_room = true;
        self.0.send_modify(|stream| {
            stream.recent.extend(data);
            has_room = stream.trim().is_ok();
        });
        let wants_more = |stream: &Stream| {
            let offsets = stream.readers.iter().flatten();
            // With a full disk the slowest task sets the pace.
            let pace = if has_room { offsets.max() } else { offsets.min() };
            pace.is_none_or(|offset| stream.end() - offset < AHEAD)
        };
        // This fails only without a sender, and we are one.
        drop(self.0.subscribe().wait_for(wants_more).await);
    }

    pub fn end(&self) {
        self.0.send_modify(|stream| stream.has_ended = true);
    }
}
