//! What a launch is given, and what its child says of it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Account, Channel, Environment, Namespaces, Terminal};
use crate::job::{CpuSet, OsText, Ranks, Rlimit, Umask};
use crate::sys::SignalScope;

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

type Prepare<'a> = &'a dyn Fn(&mut Environment) -> Result<Next, LaunchError>;

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub command: &'a Command,
    pub cgroup: Option<BorrowedFd<'a>>,
    /// `None` keeps the parent's; `Some(None)` leaves the choice to the cpuset.
    pub affinity: Option<Option<&'a CpuSet>>,
    pub namespaces: Option<&'a Namespaces>,
    /// `None` for a helper, which the job is not to signal.
    pub signal_scope: Option<SignalScope>,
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
pub struct LaunchError {
    pub reason: String,
    /// The exit code that a shell would give, where the fault is the user's and not the node's.
    pub user_code: Option<u8>,
}

impl LaunchError {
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
    Failed(LaunchError),
}

impl Launch<'_> {
    pub(super) fn fork_failure(&self, cause: io::Error) -> LaunchError {
        if self.joins_job && cause.kind() == io::ErrorKind::WouldBlock {
            LaunchError::of_user("start a process, since the job is at its process limit")(cause)
        } else {
            LaunchError::of_node("start a process")(cause)
        }
    }
}
