//! The parent's side of a launch. It never waits for the child, which can hang on a name
//! service or a file system, and is then killed like any other process of the job.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::command::Progress;
use super::namespaces::{fork_inside, fork_last_inside};
use super::{Command, Launch, LaunchError, Namespaces, child, session_leader};
use crate::fence::FencePlan;
use jobfence_sys as sys;
use jobfence_sys::Channel;

/// A failure quotes a path or an argument, which can have 128 KiB and be escaped twice.
const MAX_PROGRESS_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Launched {
    /// The command's process. With a terminal, it is known only once the session leader has forked it.
    pub pid: Option<Pid>,
    /// The terminal's session leader, which stays outside the fence.
    pub leader: Option<Pid>,
    /// The command's pid inside the job, known once the launch has reached `prepare`.
    pub task_pid: Option<Pid>,
    pub failure: Option<LaunchError>,
    /// The plugin that the child has called, and that has not returned.
    pub calling: Option<String>,
    has_plugins: bool,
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
            as_root: None,
            client: None,
            terminal: None,
            stdio: None,
            kept: &[],
            joins_job: false,
            stops_at_start: false,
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
        let (mut launched, theirs) = Launched::expect()?;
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

    /// Starts it from a child of the supervisor's. A process in between exits at once, so that the supervisor adopts it.
    pub(crate) fn start_for_supervisor(&self, progress: &Channel) -> io::Result<()> {
        let fork = || match (self.terminal, self.client) {
            (Some(terminal), Some(client)) => sys::fork_into(None, |forked| {
                progress.offer(&Progress::Led(Pid::this().as_raw()));
                session_leader::run(forked, self, terminal, client, progress)
            })
            .map(drop),
            _ => fork_last_inside(self.namespaces, self.cgroup, |forked| {
                child::run(forked, self, None, progress)
            })
            .and_then(|pid| progress.send(&Progress::Forked(pid.as_raw()))),
        };
        let between = sys::fork_into(None, |_| {
            fork().err().map(|cause| progress.offer(&Progress::Failed(self.fork_failure(cause))));
            0
        })?;
        match waitpid(between, None) {
            // A plugin may ignore SIGCHLD, or reap it first.
            Ok(_) | Err(Errno::ECHILD) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Launched {
    /// A launch that is yet to fork, and the channel on which it reports.
    pub(crate) fn expect() -> io::Result<(Self, Channel)> {
        let (ours, theirs) = UnixStream::pair()?;
        let progress = Some(Channel::untrusted_up_to(ours, MAX_PROGRESS_BYTES)?);
        Ok((Self { progress, ..Self::default() }, Channel::new(theirs)))
    }

    /// Stops waiting for a process that cannot be killed.
    pub fn abandon(&mut self) {
        self.progress = None;
    }

    /// While the launch is under way, becomes readable when `advance` has a message to read.
    pub fn notifier(&self) -> Option<BorrowedFd<'_>> {
        self.progress.as_ref().map(AsFd::as_fd)
    }

    pub fn is_under_way(&self) -> bool {
        self.progress.is_some()
    }

    /// The user can trace a child that has reached a plugin's `task_init`. So this is bounded, believes only the first
    /// pid, and takes no later failure for the node's.
    pub fn advance(&mut self) {
        let mut reads_left = 64;
        while let Some(progress) = &mut self.progress {
            match progress.take() {
                Ok(Some(message)) => self.take(message),
                Ok(None) if reads_left == 0 => return,
                Ok(None) => match progress.fill() {
                    Ok(()) => reads_left -= 1,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                    Err(_) => self.progress = None,
                },
                Err(_) => self.progress = None,
            }
        }
    }

    fn take(&mut self, message: Progress) {
        match message {
            Progress::Led(_) | Progress::Forked(_) if self.pid.is_some() => {}
            Progress::Led(pid) => self.leader = Some(Pid::from_raw(pid)),
            Progress::Forked(pid) => self.pid = Some(Pid::from_raw(pid)),
            Progress::Calling(plugin) => (self.calling, self.has_plugins) = (plugin, true),
            Progress::Preparing(pid) => self.task_pid = self.task_pid.or(Some(Pid::from_raw(pid))),
            Progress::Failed(mut failure) => {
                if self.has_plugins && self.task_pid.is_some() {
                    failure.user_code.get_or_insert(1);
                }
                self.failure = Some(failure);
            }
        }
    }
}
