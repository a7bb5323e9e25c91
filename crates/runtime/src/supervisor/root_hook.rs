//! Runs the Prolog or the Epilog, and then kills what it left running.

use std::time::{Duration, Instant};

use super::context::{Awaited, Context};
use crate::fence::HookOwner;
use crate::hooks::{self, Chain, RootRun};
use crate::launch::{Environment, HelperProcess};

const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub struct RootHook {
    run: RootRun,
    stage: Stage,
}

enum Stage {
    Running(Awaited),
    /// The hook has ended, and its cgroup is being emptied.
    Clearing {
        ran: Result<(), String>,
        deadline: Instant,
    },
}

impl RootHook {
    pub fn start(cx: &mut Context, chain: Chain, env: Environment) -> Self {
        let run = RootRun { chain, env, input: None };
        let stage = match run.start(&cx.fence.plan.hook_cgroups, HookOwner::Job(cx.report.id)) {
            Ok(helper) => {
                Stage::Running(cx.await_helper(helper, Instant::now() + run.chain.timeout()))
            }
            Err(error) => clearing(&run, Err(error)),
        };
        Self { run, stage }
    }

    /// The hook's result, once it has ended. A failure is also recorded in the report.
    pub fn poll(&mut self, cx: &mut Context) -> Option<Result<(), String>> {
        let (ran, deadline) = match &self.stage {
            Stage::Running(helper) => {
                self.stage = clearing(&self.run, cx.poll_helper(helper).transpose()?);
                return self.poll(cx);
            }
            Stage::Clearing { ran, deadline } => (ran, *deadline),
        };
        let result = match cx.fence.plan.hook_cgroups.clear(HookOwner::Job(cx.report.id)) {
            Ok(false) if Instant::now() < deadline => {
                cx.wake_at(Instant::now() + POLL_INTERVAL);
                return None;
            }
            Ok(_) => ran.clone(),
            Err(error) => self.run.judge(Err(error.into())),
        };
        Some(result.inspect_err(|reason| cx.report.hook_failures.push(reason.clone())))
    }
}

fn clearing(run: &RootRun, ran: anyhow::Result<HelperProcess>) -> Stage {
    Stage::Clearing { ran: run.judge(ran), deadline: Instant::now() + hooks::EXIT_TIMEOUT }
}
