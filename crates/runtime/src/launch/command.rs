//! The parameters of a launch, and the progress and errors that the child reports.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Account, Environment, Namespaces, Terminal};
use jobfence_sys::{Channel, SignalScope};
use jobfence_types::{CpuSet, MemoryPolicy, OsText, Rlimit, Umask};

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
    /// Those that differ from the daemon's. They are trusted, and may be higher.
    pub hard_rlimits: BTreeMap<Rlimit, Option<u64>>,
    pub memory_policy: Option<MemoryPolicy>,
    pub redirects: Redirects,
    /// As under Slurm: fall back to `/tmp` if `chdir` fails, search the working directory after
    /// `PATH`, and exit with the errno if `exec` fails.
    pub is_lenient: bool,
    /// Whether `env` goes on top of what the user's login shell sets.
    pub logs_in: bool,
    /// Where to write the script. With `None` it goes in a memfd.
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

impl Redirects {
    /// The same files, with a relative path taken from `directory`.
    pub fn below(&self, directory: &OsText) -> Self {
        let join =
            |path: &Option<OsText>| Some(directory.as_path().join(path.as_ref()?.as_path()).into());
        let Self { input, output, error, append } = self;
        Self { input: join(input), output: join(output), error: join(error), append: *append }
    }
}

/// What the child does after `prepare` returns.
pub enum Next {
    /// With these words before the command.
    Execute(Vec<OsText>),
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
    /// `None` for a helper process, which the job must not be able to signal.
    pub signal_scope: Option<SignalScope>,
    /// Runs in the child, as the user, with the working directory and the files in place.
    pub prepare: Option<Prepare<'a>>,
    /// Runs in the child while it is root. Set where plugins fork the child, who are already in the job's namespaces.
    pub as_root: Option<&'a dyn Fn() -> Result<(), LaunchError>>,
    pub client: Option<&'a Channel>,
    pub terminal: Option<Terminal>,
    /// Stdin, stdout and stderr, for a process that has no client.
    pub stdio: Option<&'a [OwnedFd; 3]>,
    /// Extra descriptors to keep open for `prepare`.
    pub kept: &'a [BorrowedFd<'a>],
    /// Whether the job already has processes, and so may be at its process limit.
    pub joins_job: bool,
    /// Whether the command is stopped before its first instruction, for a debugger.
    pub stops_at_start: bool,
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
pub(crate) enum Progress {
    /// The pid of a session leader that plugins have forked.
    Led(i32),
    Forked(i32),
    /// Names the plugin that the child is about to call, or with `None` says that it has returned.
    Calling(Option<String>),
    /// The child has reached `prepare`. Holds its pid in its own PID namespace.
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
