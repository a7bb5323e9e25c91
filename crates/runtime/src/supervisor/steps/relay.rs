//! A step's relay: the process that gives each task its descriptors, carries their streams, and is told of each exit.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Instant;

use nix::unistd::{dup2_stderr, dup2_stdout};

use crate::fence::Scope;
use crate::launch::{Command, Environment, HelperProcess, Launch, LaunchError, Next, Redirects};
use crate::supervisor::context::Context;
use jobfence_sys::{Channel, Exit};
use jobfence_types::{PmixWorld, StepId};

pub struct RelaySockets {
    /// One attach connection for each task.
    pub tasks: Vec<UnixStream>,
    /// To the step's PMIx server, with the ranks that it serves.
    pub pmix: Option<(UnixStream, PmixWorld)>,
}

/// A controller's code that serves a step: it gets `TaskSet::relay`, its sockets, and the job's `$TMPDIR`.
pub type Relay = fn(&serde_json::Value, RelaySockets, &Path) -> anyhow::Result<()>;

/// What runs in the relay's process. It gets the step's client.
pub type Serve<'a> = &'a dyn Fn(Option<&Channel>, RelaySockets) -> anyhow::Result<()>;

pub struct RelayProcess {
    /// Whether it is held to the job's limits and killed with the job's processes. One that reports the step's
    /// end to a controller is not, since it has to outlive them.
    pub is_inside_job: bool,
    /// Whether the tasks are cancelled if it exits.
    pub is_needed: bool,
    pub process: Option<HelperProcess>,
    /// The last task's connection, kept open until the step has no processes left.
    pub last_connection: Option<Channel>,
    /// When it is killed, once the step is being ended.
    pub deadline: Option<Instant>,
}

impl RelayProcess {
    pub fn inside_job() -> Self {
        Self { is_inside_job: true, ..Self::outside_job(false) }
    }

    pub fn outside_job(is_needed: bool) -> Self {
        Self {
            is_inside_job: false,
            is_needed,
            process: None,
            last_connection: None,
            deadline: None,
        }
    }

    pub fn scope(&self, id: StepId) -> Scope {
        Scope::Relay { id, is_inside_job: self.is_inside_job }
    }

    pub fn is_running(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.exit.is_none())
    }

    pub fn has_succeeded(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.exit == Some(Exit::Code(0)))
    }

    /// Forks the relay. Returns our end of each task's connection.
    pub fn start(
        &mut self,
        cx: &mut Context,
        (id, task_count): (StepId, usize),
        command: &Command,
        (client, pmix): (Option<&Channel>, Option<(&UnixStream, &PmixWorld)>),
        serve: Serve,
    ) -> anyhow::Result<Vec<Channel>> {
        let pairs = (0..task_count).map(|_| UnixStream::pair()).collect::<io::Result<Vec<_>>>()?;
        let (ours, theirs): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let ours = ours.into_iter().map(Channel::untrusted).collect::<io::Result<_>>()?;
        let cgroup = cx.fence.open_relay(id, self.is_inside_job)?;
        let work = || {
            let tasks = theirs.iter().map(UnixStream::try_clone).collect::<Result<_, _>>()?;
            let pmix = pmix
                .map(|(socket, world)| socket.try_clone().map(|it| (it, world.clone())))
                .transpose()?;
            serve(client, RelaySockets { tasks, pmix })
        };
        let sockets = theirs.iter().chain(pmix.map(|(socket, _)| socket));
        let kept = Vec::from_iter(sockets.map(AsFd::as_fd).chain(client.map(AsFd::as_fd)));
        let process =
            fork_as_user(cx, command, (cgroup.as_ref(), self.is_inside_job), &kept, work)?;
        if !self.is_inside_job {
            cx.fence.helpers.insert(process.pid);
        }
        self.process = Some(process);
        Ok(ours)
    }
}

/// Runs `work` in a fork of ours, as the user, who cannot trace it. Its error is its output.
pub fn fork_as_user(
    cx: &Context,
    command: &Command,
    (cgroup, joins_job): (Option<&File>, bool),
    kept: &[BorrowedFd],
    work: impl Fn() -> anyhow::Result<()>,
) -> io::Result<HelperProcess> {
    let work = || {
        nix::sys::prctl::set_dumpable(false)?;
        // Block all signals, so that a `pkill -u` does not cut off the tasks that survive it.
        nix::sys::signal::SigSet::all().thread_block()?;
        work()
    };
    let run = |_: &mut Environment| match with_null_stdio(work) {
        Ok(()) => Ok(Next::Exit),
        Err(error) => Err(LaunchError { reason: format!("{error:#}"), user_code: Some(1) }),
    };
    let command = Command {
        chdir: "/".into(),
        redirects: Redirects::default(),
        hard_rlimits: Default::default(),
        ..command.clone()
    };
    let launch = Launch::inside(&command, &cx.fence.plan, cgroup, cx.namespaces.as_ref());
    HelperProcess::launch(Launch { prepare: Some(&run), kept, joins_job, ..launch }, "")
}

/// Runs `work` with stdout and stderr on `/dev/null`. Otherwise a task whose output file is `/dev/stdout`
/// would get the pipe from which we read the relay's errors.
fn with_null_stdio(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    let (null, ours) = (File::create("/dev/null")?, io::stderr().as_fd().try_clone_to_owned()?);
    dup2_stdout(&null).and_then(|()| dup2_stderr(&null))?;
    let result = work();
    dup2_stderr(ours)?;
    result
}
