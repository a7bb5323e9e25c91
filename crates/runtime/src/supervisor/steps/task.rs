//! A task: one process that we started, and its descendants.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::environment;
use super::status::Status;
use crate::fence::{FencePlan, Scope};
use crate::hooks::{self, Chain, Kind};
use crate::launch::{
    Command, Environment, HelperProcess, Launch, LaunchError, Launched, Next, Terminal, ToClient,
    container_wrapper,
};
use crate::supervisor::context::Context;
use jobfence_sys::{self as sys, Channel, Exit, Reaped};
use jobfence_types::{
    ContainerOptions, CpuSet, JobId, MemoryPolicy, OsText, PmixWorld, Signal, Span, StepId,
    StepPlugins, Wrapper, config,
};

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
    pub wrapper: Option<Wrapper>,
    pub container: Option<ContainerOptions>,
    pub pmix: Option<PmixWorld>,
    pub plugins: Option<StepPlugins>,
    pub stops_at_start: bool,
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
    /// Whether the step's plugins have yet to deal with its end.
    pub awaits_plugins: bool,
    pub stops_at_start: bool,
    /// Whether its relay has yet to be told that it has stopped at its start.
    awaits_stop: bool,
}

impl StepLaunch {
    pub fn new(step: StepId, command: Command, fence: FencePlan) -> Self {
        Self {
            step,
            command,
            fence,
            prolog: None,
            epilog: None,
            wrapper: None,
            container: None,
            pmix: None,
            plugins: None,
            stops_at_start: false,
        }
    }

    /// The words that go before each task's command.
    pub fn wrapper(&self) -> &[OsText] {
        self.wrapper.as_ref().map_or(&[], |wrapper| &wrapper.start)
    }

    pub fn prolog_chain(&self, hooks: &config::Hooks) -> Option<Chain> {
        Chain::with_own(Kind::TaskProlog, hooks, self.prolog.clone())
    }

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
    pub fn new(
        cx: &Context,
        shared: &Rc<StepLaunch>,
        index: u32,
        (spec, scope): (TaskSpec, Scope),
        relay: Option<Channel>,
    ) -> Self {
        let hooks = &cx.run.rules.hooks;
        let prolog = shared.prolog_chain(hooks);
        let has_epilog = shared.epilog_chain(hooks).is_some() || shared.wrapper.is_some();
        Self {
            index,
            spec,
            scope,
            launched: Launched::default(),
            launch_deadline: Instant::now()
                + LAUNCH_TIMEOUT.0
                + prolog.as_ref().map_or(Duration::ZERO, Chain::timeout),
            has_prolog: prolog.is_some() || shared.plugins.is_some(),
            relay_connection: relay,
            status: Status::default(),
            kill_at: None,
            is_killed: false,
            epilog: if has_epilog { TaskEpilog::Due(shared.clone()) } else { TaskEpilog::Done },
            awaits_plugins: false,
            stops_at_start: shared.stops_at_start,
            awaits_stop: shared.stops_at_start,
        }
    }

    pub fn launch<'a>(
        &'a self,
        cx: &'a Context,
        shared: &'a StepLaunch,
        command: &'a Command,
        cgroup: Option<&'a File>,
    ) -> Launch<'a> {
        let launch = Launch::inside(command, &shared.fence, cgroup, cx.namespaces.as_ref());
        Launch {
            signal_scope: cx.signal_scope,
            joins_job: self.scope != Scope::Step(StepId::MAIN),
            client: self.relay_connection.as_ref(),
            affinity: self.spec.cpus.as_ref().map(Some).or(launch.affinity),
            terminal: self.spec.terminal,
            stops_at_start: shared.stops_at_start,
            ..launch
        }
    }

    /// Forks the task. It takes its descriptors from its relay, or else from `client`. An error is left in
    /// `launched.failure`.
    pub fn start(&mut self, cx: &mut Context, shared: &StepLaunch, client: Option<&Channel>) {
        let command = shared.command_of(&self.spec, cx.report.id);
        let prolog = shared.prolog_chain(&cx.run.rules.hooks);
        let prepare = |env: &mut Environment| {
            if command.logs_in {
                hooks::log_in(&command.account, env)?;
            }
            hooks::prepare_task(prolog.as_ref(), env, &cx.tmpdir)?;
            let in_image = shared.container.as_ref().map(|it| container_wrapper(it, &command, env));
            Ok(Next::Execute(in_image.transpose()?.unwrap_or_else(|| shared.wrapper().to_vec())))
        };
        match cx.fence.open_with_gpu_subset(self.scope, &shared.fence) {
            Ok(cgroup) => {
                let launch = self.launch(cx, shared, &command, cgroup.as_ref());
                self.launched =
                    Launch { prepare: Some(&prepare), client: launch.client.or(client), ..launch }
                        .start();
            }
            Err(error) => {
                self.launched.failure = Some(LaunchError::of_node("fence the step")(error))
            }
        }
        cx.fence.helpers.extend(self.launched.leader);
        let session = self.launched.leader.or(self.launched.pid);
        cx.fence.sessions.extend(session.map(|session| (session, self.scope)));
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
        if !self.launched.is_under_way() && std::mem::take(&mut self.awaits_stop) {
            let held = self.relay_connection.as_ref().zip(self.launched.pid);
            held.map(|(relay, pid)| relay.offer(&ToClient::Held { pid: pid.as_raw() }));
        }
        if self.launched.failure.is_none()
            && self.launch_deadline().is_some_and(|at| now >= Some(at))
        {
            let reason = match self.launched.calling.take() {
                Some(plugin) => format!("{plugin} has hung"),
                None => format!(
                    "the launch hung for {LAUNCH_TIMEOUT} on the name service, the client, the working directory or an output file"
                ),
            };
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
        let is_to_be_forked =
            self.awaits_plugins && self.launched.pid.is_none() && self.launched.is_under_way();
        self.unreaped().is_none() && self.launched.leader.is_none() && !is_to_be_forked
    }

    /// Whether the task may be reading its relay's connection, or has left that unread, so that we must not.
    pub fn has_lent_relay(&self) -> bool {
        self.launched.is_under_way() || self.launched.task_pid.is_none()
    }

    /// Names the plugin in which the task has died.
    pub fn take_plugins_failure(&mut self) -> Option<LaunchError> {
        let exit = self.status.exit.filter(|exit| *exit != Exit::Code(0))?;
        Some(LaunchError {
            reason: format!("{} {exit}", self.launched.calling.take()?),
            user_code: Some(1),
        })
    }

    /// During the launch the child is a copy of the supervisor and is not measured, unless it runs a TaskProlog or plugins.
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
