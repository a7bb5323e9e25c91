//! Runs a step of several tasks, from the controller's request to its end. Each task is a `Step` in `Job::others`.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::unistd::{dup2_stderr, dup2_stdout};

use super::ending::KILL_TIMEOUT;
use super::isolation::Files;
use super::life::Job;
use super::step::{Part, Step, TaskInfo};
use super::verdict::{Failure, shorten};
use crate::fence::{Scope, StepMeter};
use crate::launch::{
    Command, Environment, HelperProcess, Launch, LaunchError, Next, Redirects, Terminal, ToClient,
};
use jobfence_sys::{Channel, Exit};
use jobfence_types::{Bytes, Report, State, StepId, StepReport, TaskSet, TasksReport, printable};

/// A controller's code that serves a step: it gets `TaskSet::relay`, and one attach connection for each task.
/// It runs as the user, in a fork that the user cannot trace.
pub type Relay = fn(&serde_json::Value, Vec<UnixStream>) -> anyhow::Result<()>;

/// How long the relay of a step that was killed may take to pass on the last output.
const RELAY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for new readings from the GPU watcher after a step has failed.
const READING_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Set {
    /// The step as a whole. It has no process, and collects the tasks' failures and their worst exit status.
    pub whole: Step,
    /// The request, until the job is ready to start it.
    pub waiting: Option<Box<TaskSet>>,
    pub memory: Option<Bytes>,
    pub oom_kills_all: bool,
    pub meter: StepMeter,
    pub relay: Option<HelperProcess>,
    /// The final report, held from when the step's processes are gone until its relay finishes.
    pub ending: Option<StepReport>,
    /// When the last task ended, and the number of GPU readings at that time.
    pub emptied_at: Option<(Instant, u64)>,
    pub weight: usize,
    pub relay_due: Option<Instant>,
    pid: Option<i32>,
}

impl Set {
    pub fn new(task_set: Box<TaskSet>) -> Self {
        Self {
            whole: Step::unstarted(task_set.id, task_set.name.clone(), None),
            memory: task_set.memory,
            oom_kills_all: task_set.oom_kills_all,
            meter: StepMeter::new(task_set.id, task_set.tasks.len()),
            weight: task_set.weight(),
            emptied_at: None,
            waiting: Some(task_set),
            relay: None,
            ending: None,
            relay_due: None,
            pid: None,
        }
    }

    pub fn scope(&self) -> Scope {
        self.whole.own_scope()
    }

    pub fn judge(&mut self, tasks: TasksReport, job: &mut Report) -> StepReport {
        StepReport { tasks: Some(tasks), pid: self.pid, ..self.whole.judge(job) }
    }

    pub fn running_report(&self, state: State) -> StepReport {
        StepReport {
            pid: self.pid,
            tasks: Some(self.meter.blank_report()),
            ..self.whole.running_report(state)
        }
    }
}

impl Job {
    pub fn set(&mut self, id: StepId) -> Option<&mut Set> {
        self.sets.iter_mut().find(|set| set.whole.id == id)
    }

    pub fn tasks_of(&mut self, id: StepId) -> impl Iterator<Item = &mut Step> {
        self.others.iter_mut().filter(move |step| step.id == id)
    }

    /// Starts the waiting steps. The job's first step decides which temporary directories stay shared with the host.
    pub fn start_sets(&mut self) -> anyhow::Result<()> {
        while let Some(task_set) = self.sets.iter().find_map(|set| set.waiting.clone()) {
            let files = Files { outputs: &task_set.outputs, inputs: &task_set.inputs };
            if !self.is_ending()
                && !self.is_set_up
                && let Some(failure) =
                    self.set_up_namespaces(&self.command_of(&task_set), &files)?
            {
                self.stop_init()?;
                self.fail_task_set(task_set.id, &Failure::Launch(failure));
                self.set_kill_deadline(task_set.id, Instant::now());
                continue;
            }
            if self.is_ending() || self.clock.is_paused() {
                return Ok(());
            }
            // The step may have been ended meanwhile.
            if self.set(task_set.id).and_then(|set| set.waiting.take()).is_some() {
                let started = self.start_set(&task_set);
                // For a task with a terminal, only the session leader's pid is known so far.
                let pid = self
                    .tasks_of(task_set.id)
                    .next()
                    .and_then(|task| task.launched.pid.or(task.launched.leader));
                let set = self.set(task_set.id).context("a step was lost")?;
                (set.whole.is_launched, set.pid) = (true, pid.map(|pid| pid.as_raw()));
                if let Err(error) = started {
                    set.whole.record_failure(Failure::Fault(format!(
                        "the step could not be set up: {error:#}"
                    )));
                }
                self.publish();
            }
        }
        Ok(())
    }

    fn command_of(&self, task_set: &TaskSet) -> Command {
        Command {
            argv: task_set.command.clone(),
            script: task_set.script.clone(),
            logs_in: task_set.logs_in,
            env: task_set.env.clone(),
            chdir: task_set.chdir.clone(),
            umask: task_set.umask,
            rlimits: task_set.rlimits.clone(),
            redirects: Redirects::default(),
            ..self.run.command.clone()
        }
    }

    fn start_set(&mut self, task_set: &TaskSet) -> anyhow::Result<()> {
        if let Some((channel, namespaces)) = task_set.imex_channel.zip(self.namespaces.as_ref()) {
            self.fence.grant_imex_channel(channel, namespaces.root())?;
        }
        let pairs =
            task_set.tasks.iter().map(|_| UnixStream::pair()).collect::<io::Result<Vec<_>>>()?;
        let (ours, theirs): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let clients = ours.into_iter().map(Channel::untrusted).collect::<io::Result<Vec<_>>>()?;
        let command = Rc::new(self.command_of(task_set));
        self.start_relay(task_set, &command, theirs)?;
        for ((index, task), client) in (0..).zip(task_set.tasks.iter().cloned()).zip(clients) {
            let terminal = task.has_terminal.then_some(Terminal::Foreground);
            let mut step = Step::unstarted(task_set.id, task_set.name.clone(), Some(client));
            step.part = Part {
                cpus: Some(task.cpus.clone()),
                gpus: Some(task_set.gpus.clone()),
                overlaps: true,
            };
            step.role = Some(Box::new(TaskInfo {
                index,
                task,
                prolog: task_set.prolog.clone(),
                epilog: task_set.epilog.clone(),
                needs_client: task_set.needs_relay,
            }));
            self.start_step(Some(step), command.clone(), terminal);
        }
        Ok(())
    }

    fn start_relay(
        &mut self,
        task_set: &TaskSet,
        command: &Command,
        tasks: Vec<UnixStream>,
    ) -> anyhow::Result<()> {
        let cgroup = self.fence.build_step(task_set.id, task_set.memory)?;
        let serve = || {
            nix::sys::prctl::set_dumpable(false)?;
            // Block all signals, so that a `pkill -u` does not cut off the output of tasks that survive it.
            nix::sys::signal::SigSet::all().thread_block()?;
            (self.relay)(
                &task_set.relay,
                tasks.iter().map(UnixStream::try_clone).collect::<Result<_, _>>()?,
            )
        };
        let run = |_: &mut Environment| match with_null_stdio(serve) {
            Ok(()) => Ok(Next::Exit),
            Err(error) => Err(LaunchError { reason: format!("{error:#}"), user_code: Some(1) }),
        };
        let command = Command { chdir: "/".into(), ..command.clone() };
        let kept: Vec<_> = tasks.iter().map(AsFd::as_fd).collect();
        let launch =
            Launch::inside(&command, &self.fence.plan, cgroup.as_ref(), self.namespaces.as_ref());
        let relay =
            HelperProcess::launch(Launch { prepare: Some(&run), kept: &kept, ..launch }, "")?;
        self.fence.helpers.insert(relay.pid);
        self.set(task_set.id).context("a step was lost")?.relay = Some(relay);
        Ok(())
    }

    /// Reports a task's end to the relay. The task's leftover processes are killed with its step.
    pub fn finish_task(&mut self, mut task: Step) {
        let verdict = task.judge(&mut self.report).verdict;
        task.client.as_ref().map(|relay| relay.offer(&ToClient::TaskEnded { verdict }));
        let Some(Set { whole, .. }) = self.set(task.id) else { return };
        let gravity = |exit: &Option<Exit>| match exit {
            Some(Exit::Signal(_)) => 256,
            Some(Exit::Code(code)) => i32::from(*code),
            None => -1,
        };
        whole.last_signal = task.last_signal.take().or(whole.last_signal.take());
        whole.exit = std::cmp::max_by_key(task.exit, whole.exit, gravity);
        whole.expired_grace = whole.expired_grace.or(task.expired_grace);
        task.first_failure().into_iter().for_each(|failure| whole.record_failure(failure.clone()));
    }

    pub fn finish_sets(&mut self, now: Instant) -> anyhow::Result<()> {
        // Steps that are requested while we wait for MPS are appended, so the indices stay valid.
        for index in (0..self.sets.len()).rev() {
            let id = self.sets[index].whole.id;
            if self.sets[index].waiting.is_some() || self.tasks_of(id).next().is_some() {
                continue;
            }
            if self.sets[index].ending.is_none()
                && self.clear_set(index, now)?
                && self.has_fresh_gpu_readings(index, now)
            {
                self.judge_set(index)?;
            }
            if self.sets[index].ending.is_some() && self.poll_relay_exit(index, now)? {
                self.retire_set(index)?;
            }
        }
        Ok(())
    }

    /// Kills the tasks' leftover processes, once any grace period is over. Returns true when none is left, or when
    /// they survive SIGKILL: the step's end must still be reported, and the job's teardown deals with them.
    fn clear_set(&mut self, index: usize, now: Instant) -> anyhow::Result<bool> {
        let set = &mut self.sets[index];
        let (emptied_at, _) = *set.emptied_at.get_or_insert_with(|| {
            let gpus = self.gpus.as_ref();
            gpus.filter(|_| set.whole.exit != Some(Exit::Code(0))).inspect(|gpus| gpus.hurry());
            (now, gpus.map_or(0, |gpus| gpus.readings))
        });
        let (scope, kill_at) = (
            set.scope(),
            set.whole.kill_at.or(self.main.kill_at).map_or(emptied_at, |at| at.max(emptied_at)),
        );
        if self.fence.is_empty(scope)? {
            return Ok(true);
        }
        if now >= kill_at + KILL_TIMEOUT {
            // The unkillable process holds the relay's pipes open, so make the relay's timeout apply.
            set.whole.kill_at = Some(kill_at);
            return Ok(true);
        }
        if now >= kill_at {
            if !std::mem::replace(&mut set.whole.is_being_killed, true) {
                self.end_mps_clients(scope);
            }
            self.fence.kill(scope)?;
        }
        Ok(false)
    }

    /// Whether the GPU readings are recent enough to show if a GPU fault made the step fail.
    /// That takes two more readings, since the first may have begun before the failure.
    fn has_fresh_gpu_readings(&self, index: usize, now: Instant) -> bool {
        let Set { whole, emptied_at, .. } = &self.sets[index];
        let Some((gpus, (since, readings))) = self.gpus.as_ref().zip(*emptied_at) else {
            return true;
        };
        whole.has_failure()
            || whole.exit == Some(Exit::Code(0))
            || gpus.fatal.is_some()
            || gpus.readings >= readings + 2
            || now >= since + READING_TIMEOUT
    }

    fn judge_set(&mut self, index: usize) -> anyhow::Result<()> {
        self.check_oom()?;
        let set = &mut self.sets[index];
        let fault = self.gpus.as_ref().and_then(|gpus| gpus.fatal.clone());
        if let Some(reason) = fault.filter(|_| set.whole.exit != Some(Exit::Code(0))) {
            set.whole.record_failure(Failure::Gpu(reason));
        }
        let tasks = set.meter.report(&self.fence)?;
        set.ending = Some(set.judge(tasks, &mut self.report));
        set.emptied_at = None;
        if self.fence.is_empty(set.scope())? {
            self.fence.remove(set.scope())?;
        }
        Ok(())
    }

    /// Returns true once the relay has exited. It may wait for a slow reader only if the step is not being ended.
    fn poll_relay_exit(&mut self, index: usize, now: Instant) -> anyhow::Result<bool> {
        let set = &mut self.sets[index];
        let Some(relay) = set.relay.as_ref().filter(|relay| relay.exit.is_none()) else {
            return Ok(true);
        };
        let has_failed = matches!(set.whole.first_failure(), Some(Failure::Launch(_)));
        if (has_failed || set.whole.kill_at.or(self.main.kill_at).is_some())
            && now >= *set.relay_due.get_or_insert(now + RELAY_TIMEOUT)
        {
            relay.kill()?;
        }
        Ok(false)
    }

    fn retire_set(&mut self, index: usize) -> anyhow::Result<()> {
        let Set { whole, relay, ending: Some(mut ended), .. } = self.sets.remove(index) else {
            return Ok(());
        };
        let was_relayed = relay.as_ref().is_some_and(|relay| relay.exit == Some(Exit::Code(0)));
        ended.tasks =
            Some(TasksReport { was_relayed: Some(was_relayed), ..ended.tasks.unwrap_or_default() });
        if let Some(relay) = relay.filter(|_| !was_relayed) {
            let output = relay.output();
            match (output.trim_end().strip_prefix("jobfence: "), whole.first_failure()) {
                // Use the relay's error, since the tasks know only that their descriptors never arrived.
                (Some(cause), Some(Failure::Launch(LaunchError { user_code: Some(_), .. }))) => {
                    ended.verdict.reason = shorten(printable(cause))
                }
                _ => self.report.note(format!(
                    "the relay of step {} {}",
                    ended.id,
                    relay.exit_summary()
                )),
            }
        }
        self.note_ended(ended);
        self.publish();
        Ok(self.fence.remove(Scope::Relay(whole.id))?)
    }
}

/// Runs `work` with stdout and stderr on `/dev/null`. Otherwise a task whose output file is `/dev/stdout`
/// would get the pipe from which we read the relay's errors.
fn with_null_stdio(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    let (null, ours) =
        (std::fs::File::create("/dev/null")?, io::stderr().as_fd().try_clone_to_owned()?);
    dup2_stdout(&null).and_then(|()| dup2_stderr(&null))?;
    let result = work();
    dup2_stderr(ours)?;
    result
}
