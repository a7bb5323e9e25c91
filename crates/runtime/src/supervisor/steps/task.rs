//! A task: one process that we started, and its descendants.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::environment;
use super::status::Status;
use crate::fence::{FencePlan, Scope};
use crate::hooks::{self, Chain, Kind};
use crate::launch::{
    Command, Environment, HelperProcess, Launch, LaunchError, Launched, Terminal, ToClient,
};
use crate::supervisor::context::Context;
use jobfence_sys::{self as sys, Channel, Reaped};
use jobfence_types::{CpuSet, JobId, MemoryPolicy, OsText, Signal, Span, StepId, config};

/// How long a name service, a file system or a client may hold up a launch.
pub const LAUNCH_TIMEOUT: Span = Span::seconds(120);

/// What a step's tasks have in common.
pub struct StepLaunch {
    pub step: StepId,
    pub command: Command,
    /// The job's fence, restricted to the step's GPUs.
    pub fence: FencePlan,
    /// The user's own hooks, which run inside the site's.
    pub prolog: Option<OsText>,
    pub epilog: Option<OsText>,
}

/// What is particular to one task.
#[derive(Default)]
pub struct TaskSpec {
    /// Overrides the step's command.
    pub argv: Option<Vec<OsText>>,
    /// Applied on top of the step's environment.
    pub env: Environment,
    /// `None` is all of the job's.
    pub cpus: Option<CpuSet>,
    pub terminal: Option<Terminal>,
    pub memory_policy: Option<MemoryPolicy>,
}

pub enum TaskEpilog {
    /// Not started yet. It gets the task's environment and files.
    Due(Rc<StepLaunch>),
    /// The process and its deadline.
    Running(HelperProcess, Instant),
    Done,
}

pub struct Task {
    pub index: u32,
    pub spec: TaskSpec,
    pub scope: Scope,
    pub launched: Launched,
    launch_deadline: Instant,
    has_prolog: bool,
    /// The connection to the step's relay, which gives the task its descriptors and is told of its end.
    pub relay_connection: Option<Channel>,
    pub status: Status,
    /// When it gets SIGKILL.
    pub kill_at: Option<Instant>,
    /// Whether its MPS clients have been ended, and it has had SIGKILL.
    pub is_killed: bool,
    pub epilog: TaskEpilog,
}

impl StepLaunch {
    pub fn command_of(&self, task: &TaskSpec, job: JobId) -> Command {
        let mut command = self.command.clone();
        environment::describe_fence(&mut command.env, &self.fence, job, self.step);
        command.env.extend(task.env.clone());
        command.argv = task.argv.clone().unwrap_or(command.argv);
        command.memory_policy.clone_from(&task.memory_policy);
        command
    }

    pub fn epilog_chain(&self, hooks: &config::Hooks) -> Option<Chain> {
        Chain::with_own(Kind::TaskEpilog, hooks, self.epilog.clone())
    }
}

impl Task {
    pub fn new(index: u32, spec: TaskSpec, scope: Scope, relay: Option<Channel>) -> Self {
        Self {
            index,
            spec,
            scope,
            launched: Launched::default(),
            launch_deadline: Instant::now(),
            has_prolog: false,
            relay_connection: relay,
            status: Status::default(),
            kill_at: None,
            is_killed: false,
            epilog: TaskEpilog::Done,
        }
    }

    /// Forks the task. It takes its descriptors from its relay, or else from `client`. An error is left in
    /// `launched.failure`.
    pub fn start(&mut self, cx: &mut Context, shared: &Rc<StepLaunch>, client: Option<&Channel>) {
        let (fence, site_hooks) = (&mut cx.fence, &cx.run.rules.hooks);
        let command = shared.command_of(&self.spec, cx.report.id);
        let prolog = Chain::with_own(Kind::TaskProlog, site_hooks, shared.prolog.clone());
        let prepare = |env: &mut Environment| {
            if command.logs_in {
                hooks::log_in(&command.account, env)?;
            }
            hooks::prepare_task(prolog.as_ref(), env, &cx.tmpdir)
        };
        match fence.open_with_gpu_subset(self.scope, &shared.fence) {
            Ok(cgroup) => {
                let namespaces = cx.namespaces.as_ref();
                let launch = Launch::inside(&command, &shared.fence, cgroup.as_ref(), namespaces);
                self.launched = Launch {
                    prepare: Some(&prepare),
                    signal_scope: cx.signal_scope,
                    joins_job: self.scope != Scope::Step(StepId::MAIN),
                    client: self.relay_connection.as_ref().or(client),
                    affinity: self.spec.cpus.as_ref().map(Some).or(launch.affinity),
                    terminal: self.spec.terminal,
                    ..launch
                }
                .start();
            }
            Err(error) => {
                self.launched.failure = Some(LaunchError::of_node("fence the step")(error))
            }
        }
        fence.helpers.extend(self.launched.leader);
        let session = self.launched.leader.or(self.launched.pid);
        fence.sessions.extend(session.map(|session| (session, self.scope)));
        self.has_prolog = prolog.is_some();
        self.launch_deadline = Instant::now()
            + LAUNCH_TIMEOUT.0
            + prolog.as_ref().map_or(Duration::ZERO, Chain::timeout);
        if shared.epilog_chain(site_hooks).is_some() {
            self.epilog = TaskEpilog::Due(shared.clone());
        }
    }

    /// Extends the launch deadline, so that time spent suspended does not count as a hang.
    pub fn defer_launch(&mut self, by: Duration) {
        self.launch_deadline += by;
    }

    pub fn launch_deadline(&self) -> Option<Instant> {
        (self.launched.is_under_way() && self.kill_at.is_none()).then_some(self.launch_deadline)
    }

    /// Reads the launch's progress, and returns a new error. If `now` is `None`, the deadline is not checked.
    pub fn advance_launch(&mut self, now: Option<Instant>) -> Option<LaunchError> {
        self.launched.advance();
        if self.launched.failure.is_none()
            && self.launch_deadline().is_some_and(|at| now >= Some(at))
        {
            let reason = format!(
                "the launch hung for {LAUNCH_TIMEOUT} on the name service, the client, the working directory or an output file"
            );
            self.kill_at = now;
            return Some(LaunchError { reason, user_code: Some(1) });
        }
        self.launched.failure.take()
    }

    /// The first process's pid, until it is reaped and the pid can be reused.
    pub fn unreaped(&self) -> Option<Pid> {
        self.launched.pid.filter(|_| self.status.exit.is_none())
    }

    /// Whether its first process has ended, or never began.
    pub fn is_over(&self) -> bool {
        self.unreaped().is_none() && self.launched.leader.is_none()
    }

    /// During the launch the child is a copy of the supervisor and is not measured, unless it runs a TaskProlog.
    pub fn has_nothing_to_measure(&self) -> bool {
        self.launched.is_under_way() && !(self.has_prolog && self.launched.task_pid.is_some())
    }

    pub fn awaits_epilog(&self) -> bool {
        !matches!(self.epilog, TaskEpilog::Done)
    }

    pub fn epilog_helper(&self) -> Option<&HelperProcess> {
        if let TaskEpilog::Running(helper, _) = &self.epilog { Some(helper) } else { None }
    }

    pub fn epilog_helper_mut(&mut self) -> Option<&mut HelperProcess> {
        if let TaskEpilog::Running(helper, _) = &mut self.epilog { Some(helper) } else { None }
    }

    /// Records a reaped process, if it belongs to this task. Returns true for its first process.
    pub fn claim(&mut self, child: &Reaped) -> bool {
        self.launched.leader.take_if(|leader| *leader == child.pid);
        let is_own = self.unreaped() == Some(child.pid);
        if is_own {
            self.status.exit = Some(child.exit);
        }
        is_own
    }

    pub fn signal(&self, whole_group: bool, signal: Signal) -> io::Result<()> {
        self.unreaped().map_or(Ok(()), |pid| sys::signal_child(pid, whole_group, signal))
    }

    /// Kills what `Fence::kill` cannot reach: the session leader, and a first process that has left the cgroup.
    pub fn kill_strays(&self) -> io::Result<()> {
        self.signal(false, Signal::KILL)?;
        self.launched.leader.map_or(Ok(()), |leader| sys::signal_child(leader, false, Signal::KILL))
    }

    /// Writes to the task's stderr, through its relay or else the step's `client`.
    pub fn tell(&self, client: Option<&Channel>, text: String) {
        self.relay_connection.as_ref().or(client).map(|to| to.offer(&ToClient::Stderr { text }));
    }
}
