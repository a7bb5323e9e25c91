//! Makes a step from a controller's `TaskSet`, which spells out each task.

use super::relay::{Relay, RelayProcess};
use super::step::{Stage, Step, StepLimits};
use super::task::{StepLaunch, TaskSpec};
use crate::fence::StepMeter;
use crate::launch::{Command, Redirects, Terminal};
use crate::supervisor::context::Context;
use crate::supervisor::verdict::Failure;
use jobfence_types::{Task, TaskSet};

/// A step that waits until the job is ready for it.
pub fn waiting(request: Box<TaskSet>) -> Step {
    let limits = StepLimits {
        cpus: request.cpus.clone(),
        gpus: Some(request.gpus.clone()),
        overlaps: true,
        memory: request.memory,
        oom_kills_all: request.oom_kills_all,
        ..StepLimits::default()
    };
    let mut step = Step::new(request.id, request.name.clone(), limits, None);
    step.relay = Some(RelayProcess::outside_job(request.needs_relay));
    step.meter = Some(StepMeter::new(step.task_scopes(request.tasks.len())));
    step.record.request_bytes = request.weight();
    step.stage = Stage::Waiting(Some(request));
    step
}

pub fn command_of(cx: &Context, request: &TaskSet) -> Command {
    Command {
        argv: request.command.clone(),
        script: request.script.clone(),
        logs_in: request.logs_in,
        env: request.env.clone(),
        chdir: request.chdir.clone(),
        umask: request.umask,
        rlimits: request.rlimits.clone(),
        hard_rlimits: request.hard_rlimits.clone(),
        redirects: Redirects::default(),
        ..cx.run.command.clone()
    }
}

/// Launches a step that `waiting` made.
pub fn launch(cx: &mut Context, step: &mut Step, relay: Relay) {
    let Stage::Waiting(Some(request)) = std::mem::replace(&mut step.stage, Stage::Running) else {
        return;
    };
    if let Some((channel, namespaces)) = request.imex_channel.zip(cx.namespaces.as_ref())
        && let Err(error) = cx.fence.grant_imex_channel(channel, namespaces.root())
    {
        let reason = format!("the step could not be set up: {error:#}");
        return step.status.record_failure(Failure::Fault(reason));
    }
    let command = command_of(cx, &request);
    let TaskSet { id, prolog, epilog, relay: io_config, tasks, wrapper, pmix, plugins, .. } =
        *request;
    let shared = StepLaunch {
        step: id,
        command,
        fence: step.fence_plan(&cx.fence.plan),
        prolog,
        epilog,
        wrapper,
        container: None,
        pmix,
        plugins,
        stops_at_start: request.stops_at_start,
    };
    let spec = |Task { command, env, cpus, has_terminal, memory_policy }| TaskSpec {
        memory_policy,
        argv: command,
        env,
        cpus: Some(cpus),
        terminal: has_terminal.then_some(Terminal::Foreground),
    };
    let tasks = tasks.into_iter().map(spec).collect();
    let tmpdir = cx.tmpdir.clone();
    step.launch(cx, shared, tasks, Some(&|_, sockets| relay(&io_config, sockets, &tmpdir)));
}
