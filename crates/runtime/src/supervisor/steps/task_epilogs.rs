//! Runs each step's TaskEpilog. The TaskProlog is part of the step's launch.

use std::time::{Duration, Instant};

use anyhow::Context as _;

use super::Steps;
use super::step::{Step, TaskEpilog};
use crate::fence::Scope;
use crate::hooks;
use crate::launch::{Command, Environment, HelperProcess, Launch, Redirects, ToClient};
use crate::supervisor::context::Context;
use jobfence_sys::Exit;

/// How long past its deadline a TaskEpilog may take to die. After that it is left to the job's final kill.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// Starts the TaskEpilogs of steps that have ended, and cleans up those that have exited or timed out.
pub fn advance(
    cx: &mut Context,
    steps: &mut Steps,
    now: Instant,
    may_start: bool,
) -> anyhow::Result<()> {
    for step in steps.all_mut() {
        step.epilog = match std::mem::replace(&mut step.epilog, TaskEpilog::Done) {
            TaskEpilog::Due(command) if may_start && step.has_finished() => {
                start(cx, step, &command, now).unwrap_or_else(|error| {
                    cx.report.note(format!("cannot run the TaskEpilog: {error:#}"));
                    TaskEpilog::Done
                })
            }
            TaskEpilog::Running(helper, deadline) if helper.exit.is_some() || now >= deadline => {
                clean_up(cx, step, helper, deadline)?
            }
            other => other,
        };
    }
    Ok(())
}

fn start(cx: &Context, step: &Step, shared: &Command, now: Instant) -> anyhow::Result<TaskEpilog> {
    let Some(task) = step.launched.task_pid else { return Ok(TaskEpilog::Done) };
    let chain = step.epilog_chain(&cx.run.rules.hooks).context("there is none")?;
    let plan = step.part_of(&cx.fence.plan);
    let mut command = step.own_command(shared, &plan, cx.report.id);
    command.redirects =
        Redirects { error: command.redirects.error.take(), append: true, ..Redirects::default() };
    let cgroup = cx.fence.open_with_gpu_subset(
        Scope::TaskEpilog { id: step.id, task: step.task(), session: None },
        &plan,
    )?;
    let run = |env: &mut Environment| hooks::run_task_epilog(&chain, env, task, &cx.tmpdir);
    let launch = Launch::inside(&command, &cx.fence.plan, cgroup.as_ref(), cx.namespaces.as_ref());
    let launch = Launch { signal_scope: cx.signal_scope, joins_job: true, ..launch };
    let helper = HelperProcess::launch(Launch { prepare: Some(&run), ..launch }, "")?;
    Ok(TaskEpilog::Running(helper, now + chain.timeout()))
}

fn clean_up(
    cx: &mut Context,
    step: &Step,
    helper: HelperProcess,
    deadline: Instant,
) -> anyhow::Result<TaskEpilog> {
    let (id, task) = (step.id, step.task());
    let scope = Scope::TaskEpilog { id, task, session: Some(helper.pid) };
    if cx.fence.is_empty(scope)? {
        cx.fence.remove(scope)?;
    } else if Instant::now() < deadline + EXIT_TIMEOUT {
        cx.fence.kill(scope)?;
        return Ok(TaskEpilog::Running(helper, deadline));
    }
    if helper.exit != Some(Exit::Code(0)) {
        cx.report.note(format!("the TaskEpilog of step {id} {}", helper.exit_summary()));
    }
    let text = helper.output();
    if let Some(client) = step.client.as_ref().filter(|_| !text.is_empty()) {
        client.offer(&ToClient::Stderr { text });
    }
    Ok(TaskEpilog::Done)
}
