//! The state directory: the journal, and a socket and an outcome file for each running job.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use nix::sys::statvfs::fstatvfs;
use nix::unistd::geteuid;

use jobfence_runtime::supervisor::{Envelope, Outcome, OutcomeFile, SupervisorRequest};
use jobfence_sys as sys;
use jobfence_sys::Channel;
use jobfence_types::{Bytes, JobId, Report};

/// One run of a job. A job that is queued again keeps its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attempt {
    pub id: JobId,
    number: u32,
}

impl Attempt {
    pub fn of(report: &Report) -> Self {
        Self { id: report.id, number: report.attempt }
    }

    fn stem(self) -> String {
        format!("{}.{}", self.id, self.number)
    }
}

pub struct StateDir {
    pub journal: PathBuf,
    pub gpu_lock: PathBuf,
    /// The `running` directory. Its file lock keeps out a second daemon.
    running: File,
}

impl StateDir {
    pub fn claim(path: &Path) -> anyhow::Result<Self> {
        let claim = || {
            let running = path.join("running");
            DirBuilder::new().recursive(true).mode(0o755).create(path)?;
            // Anyone who can write here can forge a job, and so run any command as any user.
            ensure_private(path, 0o022)?;
            DirBuilder::new().recursive(true).mode(0o700).create(&running)?;
            ensure_private(&running, 0o077)?;
            let running = File::open(running)?;
            running.try_lock().context("another daemon is using it")?;
            anyhow::Ok(Self {
                journal: path.join("journal.db"),
                gpu_lock: path.join("gpu-helper.lock"),
                running,
            })
        };
        claim().with_context(|| format!("state_dir {}", path.display()))
    }

    /// The path goes through `/proc/self/fd`, since a Unix socket's path is limited to 107 bytes.
    fn file(&self, attempt: Attempt, kind: &str) -> PathBuf {
        self.directory().join(format!("{}.{kind}", attempt.stem()))
    }

    fn directory(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.running.as_raw_fd()).into()
    }

    /// The bytes that the daemon can still write (0 if no inode is free), and the file system's size.
    pub fn room(&self) -> io::Result<(Bytes, Bytes)> {
        let disk = fstatvfs(&self.running)?;
        // ext4 reports this many blocks as free, but does not let even root use them.
        const EXT4_RESERVED_BLOCKS: u64 = 4096;
        let roots =
            disk.blocks_free().saturating_sub(disk.blocks_available() + EXT4_RESERVED_BLOCKS);
        let blocks = disk.blocks_available() + if geteuid().is_root() { roots } else { 0 };
        // Some file systems report no inode counts.
        let has_inodes = disk.files() == 0 || disk.files_free() > 0;
        Ok((
            Bytes(blocks * disk.fragment_size() * u64::from(has_inodes)),
            Bytes(disk.blocks() * disk.fragment_size()),
        ))
    }

    /// Creates the listening socket and the outcome file that a new supervisor inherits.
    pub fn prepare(&self, attempt: Attempt) -> io::Result<(UnixListener, OutcomeFile)> {
        let outcome = OutcomeFile::reserve(&self.file(attempt, "outcome"))?;
        let socket = self.file(attempt, "socket");
        remove_if_present(&socket)?;
        let listener = UnixListener::bind(socket)?;
        listener.set_nonblocking(true)?;
        Ok((listener, outcome))
    }

    /// Connects to a supervisor without blocking, and sends the marker that starts a request, with the client's fd.
    pub fn call(&self, attempt: Attempt, client: Option<&Channel>) -> io::Result<UnixStream> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let stream = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        connect(stream.as_raw_fd(), &UnixAddr::new(&self.file(attempt, "socket"))?)?;
        sys::send_with_descriptors(stream.as_fd(), client.map(AsFd::as_fd).as_slice())?;
        Ok(stream.into())
    }

    /// Sends a request, which must be short enough that the write cannot block.
    pub fn tell(&self, attempt: Attempt, request: &SupervisorRequest) -> io::Result<UnixStream> {
        let stream = self.call(attempt, None)?;
        io::Write::write_all(&mut &stream, &Envelope::encode(request)?)?;
        Ok(stream)
    }

    pub fn outcome(&self, attempt: Attempt) -> io::Result<Outcome> {
        OutcomeFile::read(&self.file(attempt, "outcome"))
    }

    pub fn forget(&self, attempt: Attempt) -> io::Result<()> {
        ["socket", "outcome"]
            .iter()
            .try_for_each(|kind| remove_if_present(&self.file(attempt, kind)))
    }

    /// The attempts that have a socket or an outcome file.
    pub fn attempts(&self) -> io::Result<std::collections::BTreeSet<Attempt>> {
        let parse = |entry: fs::DirEntry| {
            let path = entry.path();
            let (id, number) = path.file_stem()?.to_str()?.split_once('.')?;
            Some(Attempt { id: id.parse().ok()?, number: number.parse().ok()? })
        };
        fs::read_dir(self.directory())?.filter_map(|entry| entry.map(parse).transpose()).collect()
    }

    /// Removes the files of all other attempts. A crash between journalling a job's end and `forget` leaves such files.
    pub fn forget_all_but(&self, kept: impl Iterator<Item = Attempt>) -> io::Result<()> {
        let kept: std::collections::BTreeSet<String> = kept.map(Attempt::stem).collect();
        for entry in fs::read_dir(self.directory())? {
            let path = entry?.path();
            if !path
                .file_stem()
                .and_then(|stem| stem.to_str())
                .is_some_and(|stem| kept.contains(stem))
            {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

fn ensure_private(path: &Path, forbidden: u32) -> anyhow::Result<()> {
    let found = fs::metadata(path)?;
    ensure!(
        found.uid() == geteuid().as_raw() && found.mode() & forbidden == 0,
        "{} has owner {} and mode {:o}, which lets others in; give it to uid {} with mode {:o}",
        path.display(),
        found.uid(),
        found.mode() & 0o7777,
        geteuid(),
        0o777 & !forbidden
    );
    Ok(())
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
