//! Runs each task's TaskEpilog. The TaskProlog is part of the task's launch.

use std::time::{Duration, Instant};

use super::Steps;
use super::task::{StepLaunch, Task, TaskEpilog};
use crate::fence::Scope;
use crate::hooks;
use crate::launch::{Environment, HelperProcess, Launch, Redirects, descriptor_named_by};
use crate::supervisor::context::Context;
use jobfence_sys::Exit;
use jobfence_types::StepId;

/// How long past its deadline a TaskEpilog may take to die. After that it is left to the job's final kill.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// Starts the TaskEpilogs of tasks that have ended, and cleans up those that have exited or timed out.
pub fn advance(
    cx: &mut Context,
    steps: &mut Steps,
    now: Instant,
    may_start: bool,
) -> anyhow::Result<()> {
    for step in &mut steps.live {
        for task in &mut step.tasks {
            let scope = scope(step.id, task);
            task.epilog = match std::mem::replace(&mut task.epilog, TaskEpilog::Done) {
                TaskEpilog::Due(shared) if may_start && task.is_over() => {
                    start(cx, task, &shared, now).unwrap_or_else(|error| {
                        cx.report.note(format!("cannot run the TaskEpilog: {error:#}"));
                        TaskEpilog::Done
                    })
                }
                TaskEpilog::Running(helper, deadline)
                    if helper.exit.is_some() || now >= deadline =>
                {
                    if !clear(cx, scope, deadline)? {
                        task.epilog = TaskEpilog::Running(helper, deadline);
                        continue;
                    }
                    if helper.exit != Some(Exit::Code(0)) {
                        let (id, ending) = (step.id, helper.exit_summary());
                        cx.report.note(format!("the TaskEpilog of step {id} {ending}"));
                    }
                    let text = Some(helper.output()).filter(|text| !text.is_empty());
                    text.into_iter().for_each(|text| task.tell(step.client.as_ref(), text));
                    TaskEpilog::Done
                }
                other => other,
            };
        }
    }
    Ok(())
}

fn scope(id: StepId, task: &Task) -> Scope {
    Scope::TaskEpilog { id, task: matches!(task.scope, Scope::Task { .. }).then_some(task.index) }
}

fn start(
    cx: &mut Context,
    task: &Task,
    shared: &StepLaunch,
    now: Instant,
) -> anyhow::Result<TaskEpilog> {
    let Some(pid) = task.launched.task_pid else { return Ok(TaskEpilog::Done) };
    let chain = shared.epilog_chain(&cx.run.rules.hooks);
    let cleanup = shared.wrapper.as_ref().map_or(&[][..], |wrapper| &wrapper.cleanup);
    let mut command = shared.command_of(&task.spec, cx.report.id);
    // It has none of the client's descriptors.
    let error = command.redirects.error.take().filter(|path| descriptor_named_by(path).is_none());
    command.redirects = Redirects { error, append: true, ..Redirects::default() };
    let scope = scope(shared.step, task);
    let cgroup = cx.fence.open_with_gpu_subset(scope, &shared.fence)?;
    let run = |env: &mut Environment| {
        hooks::run_task_epilog((cleanup, chain.as_ref()), env, pid, &cx.tmpdir)
    };
    let launch = Launch::inside(&command, &cx.fence.plan, cgroup.as_ref(), cx.namespaces.as_ref());
    let launch = Launch { signal_scope: cx.signal_scope, joins_job: true, ..launch };
    let helper = HelperProcess::launch(Launch { prepare: Some(&run), ..launch }, "")?;
    cx.fence.sessions.insert(helper.pid, scope);
    Ok(TaskEpilog::Running(
        helper,
        now + chain.map_or(cx.run.rules.hooks.timeout.0, |it| it.timeout()),
    ))
}

/// Kills what is left of a TaskEpilog. Returns true once that is gone, or has been given up on.
fn clear(cx: &Context, scope: Scope, deadline: Instant) -> anyhow::Result<bool> {
    if cx.fence.is_empty(scope)? {
        cx.fence.remove(scope)?;
    } else if Instant::now() < deadline + EXIT_TIMEOUT {
        cx.fence.kill(scope)?;
        return Ok(false);
    }
    Ok(true)
}
