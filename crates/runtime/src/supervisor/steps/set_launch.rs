//! Starts a step of several tasks: its relay, and then each task.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use anyhow::Context as _;
use nix::unistd::{dup2_stderr, dup2_stdout};

use super::Steps;
use super::step::{Part, Step, TaskInfo};
use super::task_set::Relay;
use crate::launch::{
    Command, Environment, HelperProcess, Launch, LaunchError, Next, Redirects, Terminal,
};
use crate::supervisor::context::Context;
use crate::supervisor::verdict::Failure;
use jobfence_sys::Channel;
use jobfence_types::TaskSet;

/// A launch error is not returned, but recorded as the step's failure.
pub fn start(
    cx: &mut Context,
    steps: &mut Steps,
    relay: Relay,
    task_set: &TaskSet,
) -> anyhow::Result<()> {
    let started = start_tasks(cx, steps, relay, task_set);
    // For a task with a terminal, only the session leader's pid is known so far.
    let first = steps.tasks_of(task_set.id).next();
    let pid = first.and_then(|task| task.launched.pid.or(task.launched.leader));
    let set = steps.set(task_set.id).context("a step was lost")?;
    (set.whole.is_launched, set.pid) = (true, pid.map(|pid| pid.as_raw()));
    if let Err(error) = started {
        let reason = format!("the step could not be set up: {error:#}");
        set.whole.record_failure(Failure::Fault(reason));
    }
    Ok(())
}

pub fn command_of(cx: &Context, task_set: &TaskSet) -> Command {
    Command {
        argv: task_set.command.clone(),
        script: task_set.script.clone(),
        logs_in: task_set.logs_in,
        env: task_set.env.clone(),
        chdir: task_set.chdir.clone(),
        umask: task_set.umask,
        rlimits: task_set.rlimits.clone(),
        redirects: Redirects::default(),
        ..cx.run.command.clone()
    }
}

fn start_tasks(
    cx: &mut Context,
    steps: &mut Steps,
    relay: Relay,
    task_set: &TaskSet,
) -> anyhow::Result<()> {
    if let Some((channel, namespaces)) = task_set.imex_channel.zip(cx.namespaces.as_ref()) {
        cx.fence.grant_imex_channel(channel, namespaces.root())?;
    }
    let pairs =
        task_set.tasks.iter().map(|_| UnixStream::pair()).collect::<io::Result<Vec<_>>>()?;
    let (ours, theirs): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    let clients = ours.into_iter().map(Channel::untrusted).collect::<io::Result<Vec<_>>>()?;
    let command = Rc::new(command_of(cx, task_set));
    let relay = start_relay(cx, relay, task_set, &command, theirs)?;
    steps.set(task_set.id).context("a step was lost")?.relay = Some(relay);
    for ((index, task), client) in (0..).zip(task_set.tasks.iter().cloned()).zip(clients) {
        let terminal = task.has_terminal.then_some(Terminal::Foreground);
        let mut step = Step::unstarted(task_set.id, task_set.name.clone(), Some(client));
        step.part = Part {
            cpus: Some(task.cpus.clone()),
            gpus: Some(task_set.gpus.clone()),
            overlaps: true,
        };
        step.task_info = Some(Box::new(TaskInfo {
            index,
            task,
            prolog: task_set.prolog.clone(),
            epilog: task_set.epilog.clone(),
            needs_client: task_set.needs_relay,
        }));
        steps.start(cx, step, command.clone(), terminal);
    }
    Ok(())
}

fn start_relay(
    cx: &mut Context,
    relay: Relay,
    task_set: &TaskSet,
    command: &Command,
    tasks: Vec<UnixStream>,
) -> anyhow::Result<HelperProcess> {
    let cgroup = cx.fence.build_step(task_set.id, task_set.memory)?;
    let serve = || {
        nix::sys::prctl::set_dumpable(false)?;
        // Block all signals, so that a `pkill -u` does not cut off the output of tasks that survive it.
        nix::sys::signal::SigSet::all().thread_block()?;
        relay(&task_set.relay, tasks.iter().map(UnixStream::try_clone).collect::<Result<_, _>>()?)
    };
    let run = |_: &mut Environment| match with_null_stdio(serve) {
        Ok(()) => Ok(Next::Exit),
        Err(error) => Err(LaunchError { reason: format!("{error:#}"), user_code: Some(1) }),
    };
    let command = Command { chdir: "/".into(), ..command.clone() };
    let kept: Vec<_> = tasks.iter().map(AsFd::as_fd).collect();
    let launch = Launch::inside(&command, &cx.fence.plan, cgroup.as_ref(), cx.namespaces.as_ref());
    let relay = HelperProcess::launch(Launch { prepare: Some(&run), kept: &kept, ..launch }, "")?;
    cx.fence.helpers.insert(relay.pid);
    Ok(relay)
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
