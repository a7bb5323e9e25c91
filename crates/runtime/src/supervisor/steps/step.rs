//! A step: one or more tasks that start together, with their limits, their I/O and their result.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::unistd::Pid;

use super::plugins::{Change, Plugins};
use super::pmix::PmixServer;
use super::relay::{RelayProcess, Serve};
use super::status::Status;
use super::task::{StepLaunch, Task, TaskSpec};
use crate::fence::{Fence, FencePlan, Process, Scope, StepFence, StepMeter};
use crate::launch::{HelperProcess, LaunchError, ToClient};
use crate::supervisor::context::Context;
use crate::supervisor::verdict::Failure;
use jobfence_sys::{Channel, Reaped};
use jobfence_types::{
    Bytes, CpuSet, Report, Signal, Span, State, StepId, StepReport, TaskSet, TasksReport, Verdict,
};

/// A step's part of its job. `None` means that only the job's limit holds.
#[derive(Default)]
pub struct StepLimits {
    pub cpus: Option<CpuSet>,
    pub gpus: Option<Vec<String>>,
    /// Whether other steps may have those CPUs and GPUs too.
    pub overlaps: bool,
    pub memory: Option<Bytes>,
    pub time: Option<Span>,
    pub oom_kills_all: bool,
    pub kills_on_bad_exit: bool,
}

/// The processes that outlive a step's tasks.
#[derive(Default)]
pub struct Leftovers {
    pub since: Option<Instant>,
    pub killed: Vec<Process>,
    /// Whether a cancel or an interrupt has ended the grace period early.
    pub is_cut_short: bool,
    /// For each signal that we sent to all of the step's processes, the pids that had a handler for it.
    pub handlers: BTreeMap<i32, BTreeSet<Pid>>,
}

/// In order.
pub enum Stage {
    /// The job is not ready for it. A controller's request is kept here meanwhile.
    Waiting(Option<Box<TaskSet>>),
    Launching,
    Running,
    /// Its tasks have ended, and what they left is being killed.
    Clearing {
        since: Instant,
        gpu_readings: u64,
        killed_at: Option<Instant>,
    },
    /// Its processes are gone and its usage has been read. Its relay may still be writing.
    Cleared,
}

pub struct Step {
    pub id: StepId,
    name: String,
    /// Whether the job ends with this step, and has its verdict.
    pub ends_job: bool,
    pub limits: StepLimits,
    pub stage: Stage,
    /// Those whose end has not yet been handled.
    pub tasks: Vec<Task>,
    pub client: Option<Channel>,
    /// Without one, the only task takes the client's descriptors itself.
    pub relay: Option<RelayProcess>,
    pub pmix: Option<PmixServer>,
    pub plugins: Option<Plugins>,
    /// `None` for a job's own command, whose usage is the job's.
    pub meter: Option<StepMeter>,
    pub status: Status,
    pub leftovers: Leftovers,
    /// When the grace period after SIGTERM ends.
    pub kill_at: Option<Instant>,
    /// Whether it has been told to end. Its relay then has a timeout, and its own time limit no longer matters.
    pub is_hurried: bool,
    pub record: Record,
}

/// What is known of a step beside its status.
pub struct Record {
    requested_at: Timestamp,
    /// The job's clock at the launch.
    launched_at: Duration,
    /// The first task's.
    pid: Option<Pid>,
    /// How many tasks `srun` asked for.
    pub task_count: Option<u32>,
    /// Whether a task has had its descriptors and files.
    pub has_run: bool,
    /// Whether a task has failed, so that the others were ended and their exit status does not count.
    pub is_exit_final: bool,
    /// The approximate size of its request, in bytes.
    pub request_bytes: usize,
    usage: Option<TasksReport>,
}

impl Step {
    pub fn new(id: StepId, name: String, limits: StepLimits, client: Option<Channel>) -> Self {
        Self {
            id,
            name,
            ends_job: false,
            limits,
            stage: Stage::Waiting(None),
            tasks: Vec::new(),
            client,
            relay: None,
            pmix: None,
            plugins: None,
            meter: None,
            status: Status::default(),
            leftovers: Leftovers::default(),
            kill_at: None,
            is_hurried: false,
            record: Record {
                requested_at: Timestamp::now(),
                launched_at: Duration::ZERO,
                pid: None,
                task_count: None,
                has_run: false,
                is_exit_final: false,
                request_bytes: 0,
                usage: None,
            },
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn scope(&self) -> Scope {
        Scope::Step(self.id)
    }

    /// Where each task's processes are. A task that needs no relay needs no cgroup of its own either.
    pub fn task_scopes(&self, count: usize) -> Vec<Scope> {
        let own = |task| Scope::Task { id: self.id, task };
        let scope = |task| if self.relay.is_some() { own(task) } else { self.scope() };
        (0..).take(count).map(scope).collect()
    }

    pub fn fence(&self) -> StepFence<'_> {
        StepFence { id: self.id, memory: self.limits.memory, cpus: self.limits.cpus.as_ref() }
    }

    /// The job's fence, restricted to this step's GPUs.
    pub fn fence_plan(&self, job: &FencePlan) -> FencePlan {
        self.limits.gpus.as_ref().map_or_else(|| job.clone(), |gpus| job.with_gpus(gpus))
    }

    /// Starts the relay, if there is one to `serve`, and then each task. An error becomes the step's failure.
    pub fn launch(
        &mut self,
        cx: &mut Context,
        shared: StepLaunch,
        mut tasks: Vec<TaskSpec>,
        serve: Option<Serve>,
    ) {
        (self.stage, self.record.launched_at) =
            (Stage::Launching, cx.clock.elapsed(Instant::now()));
        let scopes = self.task_scopes(tasks.len());
        if !self.ends_job || self.relay.is_some() {
            self.meter = Some(StepMeter::new(scopes.clone()));
        }
        // If the client has disconnected, the next poll shows a hang-up.
        self.offer(&ToClient::SendDescriptors { takes_further: true });
        let mut connections = match self.build(cx, &shared, &mut tasks, serve) {
            Ok(connections) => connections.into_iter(),
            Err(error) => return self.status.record_failure(Failure::Launch(error)),
        };
        let shared = Rc::new(shared);
        for (index, own) in (0..).zip(tasks.into_iter().zip(scopes)) {
            self.tasks.push(Task::new(cx, &shared, index, own, connections.next()));
        }
        match shared
            .plugins
            .as_ref()
            .map(|facts| Plugins::start(cx, &shared, facts, &mut self.tasks))
        {
            None => {
                self.tasks.iter_mut().for_each(|task| task.start(cx, &shared, self.client.as_ref()))
            }
            Some(Ok(plugins)) => self.plugins = Some(plugins),
            Some(Err(error)) => {
                self.fail_in_plugins(LaunchError::of_node("start the step's plugins")(error))
            }
        }
        // For a task with a terminal, only the session leader's pid is known so far.
        self.record.pid = self.tasks.first().and_then(|it| it.launched.pid.or(it.launched.leader));
        self.advance_launch(None);
    }

    /// Makes the step's cgroup and starts its relay. Returns the relay's connection for each task.
    fn build(
        &mut self,
        cx: &mut Context,
        shared: &StepLaunch,
        tasks: &mut [TaskSpec],
        serve: Option<Serve>,
    ) -> Result<Vec<Channel>, LaunchError> {
        if self.relay.is_some() || self.limits.memory.is_some() || self.limits.cpus.is_some() {
            let built = cx.fence.build_step(self.fence(), self.relay.is_some());
            built.map_err(LaunchError::of_node("fence the step"))?;
        }
        let Some((relay, serve)) = self.relay.as_mut().zip(serve) else { return Ok(Vec::new()) };
        let mut start = || {
            let started =
                shared.pmix.as_ref().map(|world| PmixServer::start(cx, shared, world, tasks));
            let (server, socket) = started.transpose()?.unzip();
            self.pmix = server;
            let peers = (self.client.as_ref(), socket.as_ref().zip(shared.pmix.as_ref()));
            relay.start(cx, (self.id, tasks.len()), &shared.command, peers, serve)
        };
        start().map_err(|error| LaunchError {
            reason: format!("the step could not be set up: {error:#}"),
            // Inside the job's limits, the likely cause is one of those.
            user_code: relay.is_inside_job.then_some(1),
        })
    }

    /// Returns true if the step's report has changed.
    pub fn advance_plugins(
        &mut self,
        cx: &mut Context,
        is_job_ending: bool,
    ) -> anyhow::Result<bool> {
        let Some(plugins) = &mut self.plugins else { return Ok(false) };
        let change = plugins.advance(cx, &mut self.tasks, is_job_ending || self.is_hurried)?;
        let messages = plugins.process.take_output();
        if !messages.is_empty() {
            self.tell(messages);
        }
        let Some(Change::Ended(result)) = change else { return Ok(change.is_some()) };
        self.plugins = None;
        self.advance_launch(None);
        for task in &mut self.tasks {
            task.awaits_plugins = false;
            if task.launched.pid.is_none() {
                task.launched.abandon();
            }
        }
        result.unwrap_or_else(|reason| {
            self.fail_in_plugins(LaunchError { reason, user_code: Some(1) })
        });
        Ok(false)
    }

    fn fail_in_plugins(&mut self, error: LaunchError) {
        let failure = Failure::Launch(error);
        let statuses = self.tasks.iter_mut().map(|task| &mut task.status);
        statuses.chain([&mut self.status]).for_each(|status| status.record_cause(failure.clone()));
        self.set_kill_deadline(Instant::now());
    }

    /// Reads the launch's progress. If `now` is `None`, the launch deadline is not checked.
    pub fn advance_launch(&mut self, now: Option<Instant>) {
        if !matches!(self.stage, Stage::Launching) {
            return;
        }
        for task in &mut self.tasks {
            if let Some(failure) = task.advance_launch(now).map(Failure::Launch) {
                task.status.record_failure(failure.clone());
                self.status.record_failure(failure);
            }
            self.record.has_run |= task.launched.task_pid.is_some();
            if task.index == 0 {
                self.record.pid = task.launched.pid.or(self.record.pid);
            }
        }
        let runs =
            |task: &Task| task.launched.task_pid.is_some() && !task.status.has_launch_failure();
        if !self.is_launching() && self.tasks.iter().any(runs) {
            self.stage = Stage::Running;
            self.offer(&ToClient::Started);
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Waiting(_))
    }

    pub fn is_launching(&self) -> bool {
        self.tasks.iter().any(|task| task.launched.is_under_way())
    }

    /// Whether a task or the relay may be reading the client's connection, so that we must not.
    pub fn has_lent_client(&self) -> bool {
        matches!(self.stage, Stage::Launching)
    }

    pub fn are_tasks_over(&self) -> bool {
        self.tasks.iter().all(Task::is_over)
    }

    /// Whether it was launched, and its tasks and its relay have ended.
    pub fn has_finished(&self) -> bool {
        !self.is_waiting()
            && self.are_tasks_over()
            && self.plugins.is_none()
            && !self.relay.as_ref().is_some_and(RelayProcess::is_running)
    }

    pub fn has_terminal(&self) -> bool {
        self.tasks.iter().any(|task| task.spec.terminal.is_some())
    }

    /// Signals each task's process group.
    pub fn signal_groups(&self, signal: Signal) -> io::Result<()> {
        self.tasks.iter().try_for_each(|task| task.signal(true, signal))
    }

    /// Whether processes are expected to exit that are not our children, so that no SIGCHLD may come.
    pub fn expects_exits(&self) -> bool {
        self.kill_at.is_some()
            || matches!(self.stage, Stage::Clearing { .. })
            || self.relay.as_ref().is_some_and(|relay| relay.deadline.is_some())
            || self
                .tasks
                .iter()
                .any(|task| (task.is_over() && !task.awaits_plugins) || task.kill_at.is_some())
    }

    /// The relay's pid, while it runs among the job's own processes.
    pub fn inside_relay(&self) -> Option<Pid> {
        let relay =
            self.relay.as_ref().filter(|relay| relay.is_inside_job && relay.is_running())?;
        relay.process.as_ref().map(|process| process.pid)
    }

    /// Tells the relay that no more output will come.
    pub fn disconnect_relay(&mut self) {
        self.tasks.iter_mut().for_each(|task| task.relay_connection = None);
        self.relay.iter_mut().for_each(|relay| relay.last_connection = None);
    }

    pub fn awaits_epilog(&self) -> bool {
        self.tasks.iter().any(Task::awaits_epilog)
    }

    /// When the step reaches its own time limit, and that limit.
    pub fn time_limit(&self, cx: &Context) -> Option<(Instant, Span)> {
        let limit = self.limits.time.filter(|_| !self.is_hurried && !self.has_finished())?;
        Some((cx.clock.reaches(self.record.launched_at.checked_add(limit.0)?)?, limit))
    }

    /// The relay, the PMIx server, the plugins' process and the running TaskEpilogs.
    pub fn helpers(&self) -> impl Iterator<Item = &HelperProcess> {
        let relay = self.relay.iter().flat_map(|relay| &relay.process);
        let servers =
            self.pmix.iter().map(|it| &it.process).chain(self.plugins.iter().map(|it| &it.process));
        relay.chain(servers).chain(self.tasks.iter().filter_map(Task::epilog_helper))
    }

    pub fn helpers_mut(&mut self) -> impl Iterator<Item = &mut HelperProcess> {
        let relay = self.relay.iter_mut().flat_map(|relay| &mut relay.process);
        let servers = self
            .pmix
            .iter_mut()
            .map(|it| &mut it.process)
            .chain(self.plugins.iter_mut().map(|it| &mut it.process));
        relay.chain(servers).chain(self.tasks.iter_mut().filter_map(Task::epilog_helper_mut))
    }

    /// Notes the tasks' names before they are reaped, in case the kernel's log does not name an OOM victim.
    pub fn remember_names(&mut self) {
        let is_alone = self.relay.is_none();
        for task in &mut self.tasks {
            let Some(seen) = task.unreaped().map(Process::of) else { continue };
            let status = if is_alone { &mut self.status } else { &mut task.status };
            status.last_seen = Some(seen);
        }
    }

    /// Records a reaped process, if it belongs to this step.
    pub fn claim(&mut self, child: &Reaped, transferred: (u64, u64)) {
        for task in &mut self.tasks {
            if task.claim(child) {
                if let Some(failure) = task.take_plugins_failure().map(Failure::Launch) {
                    task.status.record_failure(failure.clone());
                    self.status.record_failure(failure);
                }
                self.meter
                    .iter_mut()
                    .for_each(|meter| meter.count_reaped(task.index, child, transferred));
                if !self.record.is_exit_final {
                    self.status.record_exit(child.exit);
                }
            }
        }
    }

    /// Records a failure for the step and its unfinished tasks. A step whose tasks have all ended keeps its
    /// result, unless that is the job's.
    pub fn fail(&mut self, failure: &Failure) {
        if self.ends_job || self.is_waiting() || !self.are_tasks_over() {
            self.status.record_failure(failure.clone());
        }
        let unfinished = self.tasks.iter_mut().filter(|task| !task.is_over());
        unfinished.for_each(|task| task.status.record_failure(failure.clone()));
    }

    /// Marks the step and its remaining tasks as out of memory, as Slurm does. It kills nothing, unless `oom_kills_all`.
    pub fn record_memory_kill(&mut self, failure: &Failure) {
        self.status.record_failure(failure.clone());
        self.tasks.iter_mut().for_each(|task| task.status.record_failure(failure.clone()));
        if self.limits.oom_kills_all {
            self.set_kill_deadline(Instant::now());
        }
    }

    /// Tells the step to end, with SIGKILL at `kill_at`. A waiting step is never launched.
    pub fn set_kill_deadline(&mut self, kill_at: Instant) {
        self.is_hurried = true;
        self.kill_tasks_at(kill_at);
        if self.is_waiting() {
            self.stage = Stage::Running;
        }
    }

    /// Moves the SIGKILL deadline to `kill_at`, unless it is already earlier.
    pub fn kill_tasks_at(&mut self, kill_at: Instant) {
        let deadlines = self.tasks.iter_mut().map(|task| &mut task.kill_at);
        for at in deadlines.chain([&mut self.kill_at]) {
            *at = Some(at.map_or(kill_at, |at| at.min(kill_at)));
        }
    }

    /// Call before the step's cgroup is removed. Only the first call reads.
    pub fn read_usage(&mut self, fence: &Fence) -> anyhow::Result<()> {
        if let Some(meter) = self.meter.as_mut().filter(|_| self.record.usage.is_none()) {
            self.record.usage = Some(meter.report(fence)?);
        }
        Ok(())
    }

    fn offer(&self, message: &ToClient) {
        self.client.as_ref().map(|client| client.offer(message));
    }

    /// Writes to the client's stderr, or else to the first task's.
    pub fn tell(&self, text: String) {
        match (&self.client, self.tasks.iter().find(|task| task.relay_connection.is_some())) {
            (None, Some(task)) => task.tell(None, text),
            _ => self.offer(&ToClient::Stderr { text }),
        }
    }

    pub fn tell_client_of_end(&self, job: &Report) {
        self.offer(&ToClient::Ended { step: self.id, report: Box::new(job.clone()) });
    }

    pub fn running_report(&self, state: State) -> StepReport {
        // With a relay, the launch of each task is the relay's to report.
        let verdict = if self.is_waiting() || self.relay.is_none() && self.is_launching() {
            Verdict::ongoing(State::Pending, "the step is starting")
        } else {
            Verdict::ongoing(state, "the step has started")
        };
        StepReport {
            id: self.id,
            name: self.name.clone(),
            pid: self.record.pid.map(Pid::as_raw),
            verdict,
            started_at: Some(self.record.requested_at),
            ended_at: None,
            task_count: self.record.task_count,
            cpu_count: self.limits.cpus.as_ref().map(CpuSet::count),
            tasks: self.meter.as_ref().map(StepMeter::blank_report),
        }
    }

    /// Builds the step's final report. Failures after the first become notes in the job's report.
    pub fn judge(&mut self, job: &mut Report) -> StepReport {
        let judged = self.status.judge(&self.name, job);
        judged.later.iter().for_each(|why| job.note(format!("later in step {}: {why}", self.id)));
        if judged.is_by_our_signal && self.id != StepId::MAIN {
            job.note(format!("in step {}, {}", self.id, judged.verdict.reason));
        }
        let running = self.running_report(State::Completing);
        let was_relayed = self.relay.as_ref().map(RelayProcess::has_succeeded);
        let usage = self.record.usage.take().or(running.tasks.clone());
        StepReport {
            verdict: judged.verdict,
            ended_at: Some(Timestamp::now()),
            tasks: usage.map(|usage| TasksReport { was_relayed, ..usage }),
            ..running
        }
    }
}
