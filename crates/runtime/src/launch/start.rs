//! The parent's side of a launch. It never waits for the child, which can hang on a name
//! service or a file system, and is then killed like any other process of the job.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::unistd::Pid;

use super::command::Progress;
use super::namespaces::fork_inside;
use super::{Command, Launch, LaunchError, Namespaces, child, session_leader};
use crate::fence::FencePlan;
use jobfence_sys as sys;
use jobfence_sys::Channel;

#[derive(Default)]
pub struct Launched {
    /// The command's process. With a terminal, it is known only once the session leader has forked it.
    pub pid: Option<Pid>,
    /// The terminal's session leader, which stays outside the fence.
    pub leader: Option<Pid>,
    /// The command's pid inside the job, known once the launch has reached `prepare`.
    pub task_pid: Option<Pid>,
    pub failure: Option<LaunchError>,
    /// Closes when the child executes the command, or dies.
    progress: Option<Channel>,
}

impl<'a> Launch<'a> {
    /// A launch inside the job's fence, with no client.
    pub fn inside(
        command: &'a Command,
        plan: &'a FencePlan,
        cgroup: Option<&'a File>,
        namespaces: Option<&'a Namespaces>,
    ) -> Self {
        Self {
            command,
            cgroup: cgroup.map(AsFd::as_fd),
            affinity: plan.cpus.as_ref().map(|_| plan.watched_cpus()),
            namespaces,
            signal_scope: None,
            prepare: None,
            client: None,
            terminal: None,
            stdio: None,
            kept: &[],
            joins_job: false,
        }
    }

    pub fn start(&self) -> Launched {
        let forked = match self.signal_scope {
            Some(scope) => scope.run(|| self.fork()),
            None => self.fork(),
        };
        forked.unwrap_or_else(|cause| Launched {
            failure: Some(self.fork_failure(cause)),
            ..Launched::default()
        })
    }

    fn fork(&self) -> io::Result<Launched> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let theirs = Channel::new(theirs);
        let mut launched = Launched { progress: Some(Channel::new(ours)), ..Launched::default() };
        if let (Some(terminal), Some(client)) = (self.terminal, self.client) {
            launched.leader = Some(sys::fork_into(None, |forked| {
                session_leader::run(forked, self, terminal, client, &theirs)
            })?);
        } else {
            launched.pid = Some(fork_inside(self.namespaces, self.cgroup, |forked| {
                child::run(forked, self, None, &theirs)
            })?);
        }
        Ok(launched)
    }
}

impl Launched {
    /// While the launch is under way, becomes readable when `advance` has a message to read.
    pub fn notifier(&self) -> Option<BorrowedFd<'_>> {
        self.progress.as_ref().map(AsFd::as_fd)
    }

    pub fn is_under_way(&self) -> bool {
        self.progress.is_some()
    }

    pub fn advance(&mut self) {
        while let Some(progress) = &mut self.progress {
            match progress.receive() {
                Ok(Progress::Forked(pid)) => self.pid = Some(Pid::from_raw(pid)),
                Ok(Progress::Preparing(pid)) => self.task_pid = Some(Pid::from_raw(pid)),
                Ok(Progress::Failed(failure)) => self.failure = Some(failure),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => self.progress = None,
            }
        }
    }
}
