//! The parent's side of a launch. It never waits for the child, which can hang on a name
//! service or a file system, and is then killed like any other process of the job.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::namespaces::fork_inside;
use super::{Account, Channel, Environment, Namespaces, Terminal, child, leader};
use crate::fence::FencePlan;
use crate::job::{CpuSet, OsText, Ranks, Rlimit, Umask};
use crate::sys;

/// What to run, as whom and where.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<OsText>,
    pub script: Option<OsText>,
    pub env: Environment,
    pub chdir: OsText,
    pub account: Account,
    /// False where the job keeps the ids and groups of the process that starts it.
    pub assume_account: bool,
    pub umask: Umask,
    pub rlimits: BTreeMap<Rlimit, Option<u64>>,
    pub redirects: Redirects,
    /// As under Slurm: `/tmp` stands in for a missing directory, the working directory ends the
    /// search path, and a failed `exec` exits with its errno.
    pub follows_slurm: bool,
    /// Whether `env` goes on top of what the user's login shell sets.
    pub logs_in: bool,
    pub ranks: Option<Ranks>,
    /// Where the script is put, if not in an unnamed file.
    pub script_path: Option<PathBuf>,
}

/// Files that take the place of the client's descriptors, or of `/dev/null`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Redirects {
    pub input: Option<OsText>,
    pub output: Option<OsText>,
    pub error: Option<OsText>,
    pub append: bool,
}

/// What the child does once it has prepared.
pub enum Next {
    Execute,
    Exit,
}

type Prepare<'a> = &'a dyn Fn(&mut Environment) -> Result<Next, Failure>;

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub command: &'a Command,
    pub cgroup: Option<BorrowedFd<'a>>,
    /// `None` keeps the parent's; `Some(None)` leaves the choice to the cpuset.
    pub affinity: Option<Option<&'a CpuSet>>,
    pub namespaces: Option<&'a Namespaces>,
    /// Runs in the child, as the user, with the working directory and the files in place.
    pub prepare: Option<Prepare<'a>>,
    pub client: Option<&'a Channel>,
    pub terminal: Option<Terminal>,
    /// Stdin, stdout and stderr, for a process that has no client.
    pub stdio: Option<&'a [OwnedFd; 3]>,
    /// Further descriptors that `prepare` uses.
    pub kept: &'a [BorrowedFd<'a>],
    /// Whether the job already has processes, which may have used up its limit.
    pub joins_job: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    /// The exit code that a shell would give, where the fault is the user's and not the node's.
    pub user_code: Option<u8>,
}

impl Failure {
    pub fn of_node<E: Display>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |cause| Self { reason: format!("cannot {action}: {cause}"), user_code: None }
    }

    pub fn of_user<E: Display>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |cause| Self { user_code: Some(1), ..Self::of_node(action)(cause) }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Progress {
    Forked(i32),
    /// With the child's pid as it knows it.
    Preparing(i32),
    Failed(Failure),
}

#[derive(Default)]
pub struct Launched {
    /// The command's process. With a terminal it is known only once the leader has made it.
    pub pid: Option<Pid>,
    /// The terminal's session leader, which stays outside the fence.
    pub leader: Option<Pid>,
    /// The command's pid inside the job, known once the launch has reached `prepare`.
    pub task_pid: Option<Pid>,
    pub failure: Option<Failure>,
    /// Closes when the child executes the command, or dies.
    progress: Option<Channel>,
}

impl<'a> Launch<'a> {
    /// Of a process with no client.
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
            prepare: None,
            client: None,
            terminal: None,
            stdio: None,
            kept: &[],
            joins_job: false,
        }
    }

    pub fn start(&self) -> Launched {
        self.fork().unwrap_or_else(|cause| Launched {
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
                leader::run(forked, self, terminal, client, &theirs)
            })?);
        } else {
            launched.pid = Some(fork_inside(self.namespaces, self.cgroup, |forked| {
                child::run(forked, self, None, &theirs)
            })?);
        }
        Ok(launched)
    }

    pub(super) fn fork_failure(&self, cause: io::Error) -> Failure {
        if self.joins_job && cause.kind() == io::ErrorKind::WouldBlock {
            Failure::of_user("start a process, since the job is at its process limit")(cause)
        } else {
            Failure::of_node("start a process")(cause)
        }
    }
}

impl Launched {
    /// While the launch is under way, becomes readable when there is news for `advance`.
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
