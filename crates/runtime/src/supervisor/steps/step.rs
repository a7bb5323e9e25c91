//! One step of a job, or one task of a step: a command, all that it starts, and the client that watches it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::Pid;

use super::environment;
use crate::fence::{FencePlan, OomKill, Process, Scope};
use crate::hooks::{self, Chain, Kind};
use crate::launch::{
    Command, Environment, FromClient, HelperProcess, Launch, LaunchError, Launched, Terminal,
    ToClient,
};
use crate::supervisor::context::Context;
use crate::supervisor::verdict::{self, Facts, Failure};
use jobfence_sys::{self as sys, Channel, Exit, Reaped};
use jobfence_types::{
    Allocation, Cause, CpuSet, JobId, OsText, Ranks, Report, Signal, Span, State, StepId,
    StepReport, Task, Verdict, config,
};

/// How long a name service, a file system or a client may hold up a launch.
pub const LAUNCH_TIMEOUT: Span = Span::seconds(120);

#[derive(Default)]
pub struct Leftovers {
    pub since: Option<Instant>,
    pub killed: Vec<Process>,
    /// Whether a cancel or an interrupt has ended the grace period early.
    pub is_cut_short: bool,
    /// For each signal that we sent to all of the step's processes, the pids that had a handler for it.
    pub handlers: BTreeMap<i32, BTreeSet<Pid>>,
}

/// How far the kill of a step has come.
#[derive(Clone, Copy, PartialEq)]
pub enum KillStage {
    NotBegun,
    EndingMpsClients,
    Sigkill,
}

pub enum TaskEpilog {
    /// Not started yet. Holds the step's command, whose environment and files it gets. A step's tasks share one.
    Due(Rc<Command>),
    /// The process and its deadline.
    Running(HelperProcess, Instant),
    Done,
}

/// The extra fields of a `Step` that is one task of a task set.
pub struct TaskInfo {
    pub index: u32,
    pub task: Task,
    pub prolog: Option<OsText>,
    pub epilog: Option<OsText>,
    pub needs_client: bool,
}

/// The job's CPUs and GPUs that a step may use. `None` means all of them.
#[derive(Default)]
pub struct Part {
    pub cpus: Option<CpuSet>,
    pub gpus: Option<Vec<String>>,
    /// Whether other steps may have them too.
    pub overlaps: bool,
}

pub struct Step {
    pub id: StepId,
    /// Set if this is one task of a task set.
    pub task_info: Option<Box<TaskInfo>>,
    pub part: Part,
    /// Whether the main process is a task leader, with the tasks in its process group.
    is_led: bool,
    /// The main step of an assigned job has no process, and lasts until it is ended.
    pub is_held_open: bool,
    name: String,
    /// `false` while the job is being prepared.
    pub is_launched: bool,
    pub launched: Launched,
    /// When the step was requested.
    started_at: Timestamp,
    task_count: Option<u32>,
    launch_deadline: Instant,
    session: Option<Pid>,
    /// The main process's pid and name when last seen.
    last_seen: Option<Process>,
    pub exit: Option<Exit>,
    pub client: Option<Channel>,
    /// The last interrupt signal that the step's client reported.
    pub interrupt: Option<Signal>,
    /// The last signal that we sent its tasks, and where that came from.
    pub last_signal: Option<(Signal, String)>,
    pub leftovers: Leftovers,
    /// In order of occurrence. The first decides the verdict.
    failures: Vec<Failure>,
    /// When the grace period after SIGTERM ends.
    pub kill_at: Option<Instant>,
    pub expired_grace: Option<Span>,
    pub kill_stage: KillStage,
    has_prolog: bool,
    pub epilog: TaskEpilog,
}

impl Step {
    /// Launches the step. A launch error is not returned, but recorded as the step's failure.
    pub fn start(&mut self, shared: Rc<Command>, terminal: Option<Terminal>, cx: &mut Context) {
        let (fence, site_hooks) = (&mut cx.fence, &cx.run.rules.hooks);
        self.task_count = shared.ranks.as_ref().map(|ranks| ranks.count);
        let task_info = self.task_info.as_deref();
        let plan = self.part_of(&fence.plan);
        let command = self.own_command(&shared, &plan, cx.report.id);
        let prolog = Chain::with_own(
            Kind::TaskProlog,
            site_hooks,
            task_info.and_then(|task_info| task_info.prolog.clone()),
        );
        let prepare = |env: &mut Environment| {
            if command.logs_in {
                hooks::log_in(&command.account, env)?;
            }
            hooks::prepare_task(prolog.as_ref(), env, &cx.tmpdir)
        };
        // If the client has disconnected, the next poll shows a hang-up.
        self.client
            .as_ref()
            .map(|client| client.offer(&ToClient::SendDescriptors { takes_further: true }));
        match fence.open_with_gpu_subset(self.own_scope(), &plan) {
            Ok(cgroup) => {
                let launch =
                    Launch::inside(&command, &plan, cgroup.as_ref(), cx.namespaces.as_ref());
                self.launched = Launch {
                    prepare: Some(&prepare),
                    signal_scope: cx.signal_scope,
                    joins_job: !self.is_main(),
                    client: self.client.as_ref(),
                    affinity: self.part.cpus.as_ref().map(Some).or(launch.affinity),
                    terminal,
                    ..launch
                }
                .start();
            }
            Err(error) => {
                self.launched.failure = Some(LaunchError::of_node("fence the step")(error))
            }
        }
        fence.helpers.extend(self.launched.leader);
        self.is_launched = true;
        self.is_led = command.ranks.as_ref().is_some_and(Ranks::keeps_a_leader);
        self.session = self.launched.leader.or(self.launched.pid);
        self.failures.extend(self.launched.failure.take().map(Failure::Launch));
        self.has_prolog = prolog.is_some();
        self.launch_deadline = Instant::now()
            + LAUNCH_TIMEOUT.0
            + prolog.as_ref().map_or(Duration::ZERO, Chain::timeout);
        if self.epilog_chain(site_hooks).is_some() {
            self.epilog = TaskEpilog::Due(shared);
        }
    }

    /// `plan` is this step's part of the fence.
    pub fn own_command(&self, shared: &Command, plan: &FencePlan, job: JobId) -> Command {
        let mut command = shared.clone();
        environment::describe_fence(&mut command.env, plan, job, self.id);
        command.ranks.iter().for_each(|ranks| hooks::describe_ranks(&mut command.env, ranks));
        if let Some(TaskInfo { task, .. }) = self.task_info.as_deref() {
            command.env.extend(task.env.clone());
            command.argv = task.command.clone().unwrap_or(command.argv);
        }
        command
    }

    /// Extends the launch deadline, so that time spent suspended does not count as a hang.
    pub fn defer_launch(&mut self, by: Duration) {
        self.launch_deadline += by;
    }

    /// The fence plan, restricted to this step's GPUs.
    pub fn part_of(&self, plan: &FencePlan) -> FencePlan {
        self.part.gpus.as_ref().map_or_else(|| plan.clone(), |gpus| plan.with_gpus(gpus))
    }

    pub fn epilog_chain(&self, hooks: &config::Hooks) -> Option<Chain> {
        Chain::with_own(
            Kind::TaskEpilog,
            hooks,
            self.task_info.as_ref().and_then(|task_info| task_info.epilog.clone()),
        )
    }

    pub fn task(&self) -> Option<u32> {
        self.task_info.as_ref().map(|task_info| task_info.index)
    }

    pub fn is_task(&self) -> bool {
        self.task_info.is_some()
    }

    pub fn is_main(&self) -> bool {
        self.id == StepId::MAIN && !self.is_task()
    }

    pub fn unstarted(id: StepId, name: String, client: Option<Channel>) -> Self {
        Self {
            id,
            task_info: None,
            part: Part::default(),
            is_led: false,
            is_held_open: false,
            name,
            is_launched: false,
            launched: Launched::default(),
            started_at: Timestamp::now(),
            task_count: None,
            launch_deadline: Instant::now() + LAUNCH_TIMEOUT.0,
            session: None,
            last_seen: None,
            exit: None,
            client,
            interrupt: None,
            last_signal: None,
            leftovers: Leftovers::default(),
            failures: Vec::new(),
            kill_at: None,
            expired_grace: None,
            kill_stage: KillStage::NotBegun,
            has_prolog: false,
            epilog: TaskEpilog::Done,
        }
    }

    /// The main step ends with the job, and takes all of the job's processes with it.
    pub fn scope(&self) -> Scope {
        if self.is_main() { Scope::Job } else { self.own_scope() }
    }

    pub fn own_scope(&self) -> Scope {
        match self.task() {
            Some(task) => Scope::Task { id: self.id, task },
            None => Scope::Step { id: self.id, session: self.session },
        }
    }

    pub fn launch_deadline(&self) -> Option<Instant> {
        self.launched
            .is_under_way()
            .then_some(self.launch_deadline)
            .filter(|_| self.kill_at.is_none())
    }

    /// Reads the launch's progress. If `now` is `None`, the launch deadline is not checked.
    pub fn advance_launch(&mut self, now: Option<Instant>) {
        if !self.launched.is_under_way() {
            return;
        }
        self.launched.advance();
        if let Some(failure) = self.launched.failure.take() {
            self.record_failure(Failure::Launch(failure));
        } else if self.launch_deadline().is_some_and(|deadline| now >= Some(deadline)) {
            let reason = format!(
                "the launch hung for {LAUNCH_TIMEOUT} on the name service, the client, the working directory or an output file"
            );
            self.record_failure(Failure::Launch(LaunchError { reason, user_code: Some(1) }));
            self.kill_at = now;
        } else if !self.launched.is_under_way() && self.failures.is_empty() {
            self.client.as_ref().map(|client| client.offer(&ToClient::Started));
        }
    }

    /// The main process's pid, until it is reaped and the pid can be reused.
    fn unreaped(&self) -> Option<Pid> {
        self.launched.pid.filter(|_| self.exit.is_none())
    }

    /// Whether its main process has ended, or never began.
    pub fn is_over(&self) -> bool {
        self.unreaped().is_none() && self.launched.leader.is_none() && !self.is_held_open
    }

    pub fn is_starting(&self) -> bool {
        !self.is_launched || self.launched.is_under_way()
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

    /// Whether it was launched, and is over.
    pub fn has_finished(&self) -> bool {
        self.is_launched && self.is_over()
    }

    pub fn remember_name(&mut self) {
        self.last_seen = self.unreaped().map(Process::of).or(self.last_seen.take());
    }

    /// Records a reaped process, if it belongs to this step. Returns true for the main process.
    pub fn claim(&mut self, child: &Reaped) -> bool {
        self.launched.leader.take_if(|leader| *leader == child.pid);
        let is_own = self.unreaped() == Some(child.pid);
        if is_own {
            self.exit = Some(child.exit);
        }
        is_own
    }

    /// The main process, if it is a task leader.
    pub fn task_leader(&self) -> Option<Pid> {
        self.unreaped().filter(|_| self.is_led)
    }

    pub fn client_pid(&self) -> Option<Pid> {
        let peer = getsockopt(self.client.as_ref()?, PeerCredentials).ok()?;
        Some(Pid::from_raw(peer.pid()))
    }

    pub fn signal_main(&self, whole_group: bool, signal: Signal) -> io::Result<()> {
        self.unreaped()
            .map_or(Ok(()), |pid| sys::signal_child(pid, whole_group || self.is_led, signal))
    }

    /// Kills what `Fence::kill` cannot reach: the session leader, and a main process that has left the cgroup.
    pub fn kill_strays(&self) -> io::Result<()> {
        self.signal_main(false, Signal::KILL)?;
        self.launched.leader.map_or(Ok(()), |leader| sys::signal_child(leader, false, Signal::KILL))
    }

    pub fn has_failure(&self) -> bool {
        !self.failures.is_empty()
    }

    pub fn first_failure(&self) -> Option<&Failure> {
        self.failures.first()
    }

    /// Records a failure, unless one of the same kind is already recorded.
    pub fn record_failure(&mut self, failure: Failure) {
        let kind = std::mem::discriminant(&failure);
        // A TaskProlog's death can be reported before the OOM kill that caused it.
        let explains_launch = matches!(
            (&failure, &self.failures[..]),
            (Failure::Oom(_) | Failure::StepMemory(..), [Failure::Launch(_)])
        );
        if self.failures.iter().all(|known| std::mem::discriminant(known) != kind) {
            self.failures.insert(if explains_launch { 0 } else { self.failures.len() }, failure);
        }
    }

    /// Appends the signals that the client wants forwarded. Returns false if the client has disconnected.
    pub fn handle_client_input(&mut self, signals: &mut Vec<Signal>) -> bool {
        // During the launch the child reads this socket, and only a hang-up wakes us.
        let heard = !self.launched.is_under_way() && self.read_client(signals).is_ok();
        self.client.take_if(|_| !heard);
        heard
    }

    fn read_client(&mut self, signals: &mut Vec<Signal>) -> io::Result<()> {
        match self.client.as_mut().map(Channel::fill) {
            Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
        while let Some(message) = self.client.as_mut().map(Channel::take).transpose()?.flatten() {
            if let FromClient::Signal { signal } | FromClient::Typed { signal } = message {
                self.interrupt =
                    Some(signal).filter(|signal| signal.is_interrupt()).or(self.interrupt);
                self.leftovers.is_cut_short |=
                    self.has_finished() && matches!(signal.0, libc::SIGINT | libc::SIGQUIT);
            }
            if let FromClient::Signal { signal } = message {
                signals.push(signal);
            }
        }
        Ok(())
    }

    pub fn begin_grace(&mut self, now: Instant, grace: Duration) {
        self.is_held_open = false;
        self.kill_at.get_or_insert(now + grace);
    }

    pub fn running_report(&self, state: State) -> StepReport {
        let verdict = if self.is_starting() {
            Verdict::ongoing(State::Pending, "the step is starting")
        } else {
            Verdict::ongoing(state, "the step has started")
        };
        StepReport {
            id: self.id,
            name: self.name.clone(),
            pid: self.launched.pid.map(Pid::as_raw),
            verdict,
            started_at: Some(self.started_at),
            ended_at: None,
            task_count: self.task_count,
            cpu_count: self.part.cpus.as_ref().map(CpuSet::count),
            tasks: None,
        }
    }

    /// Builds the step's final report. Failures after the first become notes in the job's report.
    pub fn judge(&mut self, job: &mut Report) -> StepReport {
        if let Some(Failure::Oom(OomKill { victim: victim @ None, .. })) = self.failures.first_mut()
            && self.exit == Some(Exit::Signal(Signal::KILL))
            && self.expired_grace.is_none()
            && job.usage.oom_kills == 1
        {
            victim.clone_from(&self.last_seen);
        }
        let facts = Facts {
            name: &self.name,
            failure: self.failures.first(),
            exit: self.exit,
            interrupt: self.interrupt,
            expired_grace: self.expired_grace,
            request: &job.requested,
            usage: &job.usage,
            gpu_limit: job.allocation.as_ref().and_then(Allocation::gpu_memory_limit),
        };
        let mut verdict = verdict::judge(&facts);
        // Skip a task's failures, which are also recorded for its step.
        let is_news =
            |failure: &&Failure| !matches!(failure, Failure::Launch(_)) && !self.is_task();
        let later: Vec<String> = self
            .failures
            .iter()
            .skip(1)
            .filter(is_news)
            .map(|failure| verdict::explain(failure, &facts).1)
            .collect();
        for reason in later {
            job.note(format!("later in step {}: {reason}", self.id));
        }
        if let Some(origin) = self.origin_of_fatal_signal(&verdict) {
            verdict.reason = format!("{}, which was {origin}", verdict.reason);
            if self.id != StepId::MAIN && !self.is_task() {
                job.note(format!("in step {}, {}", self.id, verdict.reason));
            }
        }
        StepReport {
            verdict,
            ended_at: Some(Timestamp::now()),
            ..self.running_report(State::Completing)
        }
    }

    fn origin_of_fatal_signal(&self, verdict: &Verdict) -> Option<String> {
        let (signal, origin) = self.last_signal.as_ref()?;
        match (verdict.cause?, self.exit?) {
            (Cause::Signal, Exit::Signal(fatal)) if fatal == *signal => Some(origin.clone()),
            // A task leader, or an `srun` that is the command, exits with 128 + N when signal N kills a task.
            (Cause::Exit, Exit::Code(code)) if i32::from(code) == 128 + signal.0 => {
                Some(format!("for {signal}, {origin}"))
            }
            _ => None,
        }
    }

    pub fn tell_client(self, job: &Report) {
        self.client.map(|client| {
            client.offer(&ToClient::Ended { step: self.id, report: Box::new(job.clone()) })
        });
    }
}
