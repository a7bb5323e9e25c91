//! The process from which a daemon's supervisors are forked.
//!
//! Forking saves each supervisor an `exec`, and lets them share the pages that loading the program dirties.
//! The daemon waits for no reply: if a supervisor never starts, its socket closes, just as when one dies.

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::Context;
use nix::sys::signal::{SIGTERM, SigSet};
use nix::unistd::{Pid, setsid};
use serde::{Deserialize, Serialize};

use super::{Plan, Relay, entry};
use jobfence_sys::{self as sys, Channel, Inherited};
use jobfence_types::{Signal, Span};

pub const ROLE: &CStr = c"supervise-jobs";
/// How long the fork server may take to handle all the requests that its socket can hold.
const TIMEOUT: Span = Span::seconds(30);
/// How long a fork server failure is reported as the reason why a supervisor did not start.
const RECENT: Span = Span::seconds(10);

#[derive(Serialize, Deserialize)]
enum ForkReply {
    /// Reply to a request without descriptors (a ping): all earlier requests have been handled.
    CaughtUp,
    Failure(String),
}

/// The daemon's handle to the fork server, which starts with the first job and exits when this is dropped.
#[derive(Default)]
pub struct ForkServer {
    process: Option<Process>,
    failure: Option<(String, Instant)>,
    /// Our other children: earlier fork servers, and supervisors that were spawned directly.
    unreaped: Vec<Pid>,
}

struct Process {
    pid: Pid,
    channel: Channel,
    has_new_requests: bool,
    /// When the oldest unanswered ping was sent.
    asked_at: Option<Instant>,
}

impl Process {
    fn start() -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let channel = Channel::untrusted(ours)?;
        let pid = sys::spawn_role(ROLE, None, &[theirs.as_fd()])?;
        Ok(Self { pid, channel, has_new_requests: false, asked_at: None })
    }

    /// Returns false if the socket is full, because the fork server is busy or stopped.
    fn send(&self, descriptors: &[BorrowedFd]) -> io::Result<bool> {
        match sys::send_with_descriptors(self.channel.as_fd(), descriptors) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            result => result.map(|()| true),
        }
    }
}

impl ForkServer {
    /// Like `Plan::spawn`, but uses the fork server if it can take the request.
    pub fn spawn(
        &mut self,
        plan: &Plan,
        cgroup: Option<BorrowedFd>,
        descriptors: &[BorrowedFd],
    ) -> io::Result<()> {
        let file = plan.to_file()?;
        let all = [cgroup.as_slice(), &[file.as_fd()], descriptors].concat();
        let process = self.process.take().map_or_else(Process::start, Ok)?;
        match self.process.insert(Process { has_new_requests: true, ..process }).send(&all) {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(_) => self.disconnect(),
        }
        plan.spawn(cgroup, descriptors).map(|supervisor| self.unreaped.push(supervisor))
    }

    /// Reaps exited children, and kills the fork server if it is stuck. That fails the jobs still queued for it.
    pub fn poll(&mut self) {
        self.listen();
        if let Some(process) = &mut self.process {
            if process.asked_at.is_some_and(|then| then.elapsed() > TIMEOUT.0) {
                if let Err(error) = sys::signal_child(process.pid, false, Signal(libc::SIGKILL)) {
                    tracing::error!("cannot kill process {}: {error}", process.pid);
                }
                self.disconnect();
                self.note(format!("the process that forks supervisors was stuck for {TIMEOUT}"));
            } else if std::mem::take(&mut process.has_new_requests) || process.asked_at.is_some() {
                process.asked_at.get_or_insert_with(Instant::now);
                if process.send(&[]).is_err() {
                    self.disconnect();
                }
            }
        }
        self.unreaped.retain(|child| matches!(sys::reap(Some(*child)), Ok(None)));
    }

    pub fn recent_failure(&mut self) -> Option<&str> {
        self.listen();
        let (failure, _) = self.failure.as_ref().filter(|(_, at)| at.elapsed() < RECENT.0)?;
        Some(failure)
    }

    fn listen(&mut self) {
        while let Some(process) = &mut self.process {
            match process.channel.receive() {
                Ok(ForkReply::CaughtUp) => process.asked_at = None,
                Ok(ForkReply::Failure(failure)) => self.note(failure),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => self.disconnect(),
            }
        }
    }

    fn note(&mut self, failure: String) {
        tracing::error!("{failure}");
        self.failure = Some((failure, Instant::now()));
    }

    /// It exits, and the next job starts another.
    pub fn disconnect(&mut self) {
        self.unreaped.extend(self.process.take().map(|process| process.pid));
    }
}

/// Entry point of the fork server process.
pub fn main(relay: Relay) -> anyhow::Result<()> {
    // systemd sends SIGTERM to the daemon's whole unit, but queued requests must still be handled.
    SigSet::from(SIGTERM).thread_block()?;
    let channel = Inherited::claim().next().context("this command is for jobfence's own use")?;
    let channel = Channel::new(channel.into());
    entry::init_process()?;
    // With SIGCHLD ignored, the kernel reaps the supervisors.
    sys::ignore_signal(Signal(libc::SIGCHLD))?;
    loop {
        let mut descriptors = match sys::receive_with_descriptors(channel.as_fd()) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            received => received?,
        };
        // Reply before closing the descriptors, so that the daemon reads the error before EOF.
        if descriptors.is_empty() {
            channel.offer(&ForkReply::CaughtUp);
        } else if let Err(error) = fork(&mut descriptors, relay) {
            channel.offer(&ForkReply::Failure(format!(
                "cannot fork into the supervisors' cgroup: {error}"
            )));
        }
    }
}

fn fork(descriptors: &mut Vec<OwnedFd>, relay: Relay) -> io::Result<Pid> {
    let is_directory = |fd: &OwnedFd| {
        nix::sys::stat::fstat(fd).is_ok_and(|found| found.st_mode & libc::S_IFMT == libc::S_IFDIR)
    };
    let cgroup = descriptors.first().is_some_and(is_directory).then(|| descriptors.remove(0));
    sys::fork_into(cgroup.as_ref().map(AsFd::as_fd), |forked| {
        let kept: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let is_alone = forked.close_all_except(&kept).is_ok() && setsid().is_ok();
        u8::from(!(is_alone && entry::supervise(descriptors.drain(..), relay).is_ok()))
    })
}
