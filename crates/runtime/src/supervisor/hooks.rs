//! When each of the site's hooks runs, and what its failure means. The TaskProlog is part of a launch.

use std::time::{Duration, Instant};

use anyhow::Context;

use super::life::{Job, RECHECK};
use super::step::{Step, TaskEpilog};
use super::verdict::Failure;
use crate::fence::{HookOwner, Scope};
use crate::hooks::{self, Chain, Kind, RootRun};
use crate::launch::{Command, Environment, HelperProcess, Launch, Redirects, ToClient};
use jobfence_sys::Exit;
use jobfence_types::{Report, State, Verdict};

/// How long past its deadline a TaskEpilog may take to die. After that it is left to the job's final kill.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

impl Job {
    /// A TaskProlog that is missing or unsafe would fail every job, so it counts as a failed Prolog.
    /// Root makes that check, since a user must not be able to drain the node.
    pub fn run_prolog(&mut self) -> anyhow::Result<()> {
        let chains = self.prolog_chains();
        if chains.iter().all(Option::is_none) {
            return Ok(());
        }
        let (began, has_prolog) = (Instant::now(), chains[0].is_some());
        let mut chains = chains.into_iter().flatten();
        let ran = chains.try_for_each(|chain| self.run_as_root(chain, self.run.prolog_env.clone()));
        self.report.timings.prolog_seconds = has_prolog.then(|| began.elapsed().as_secs_f64());
        match ran {
            Err(reason) => {
                self.abort(Failure::Prolog(reason.clone()));
                self.enter(State::Completing, reason);
            }
            Ok(()) if self.is_ending() => {}
            Ok(()) => self.enter(State::Running, "the job is running"),
        }
        Ok(())
    }

    pub fn prolog_chains(&self) -> [Option<Chain>; 2] {
        [Kind::Prolog, Kind::TaskProlog].map(|kind| Chain::of(kind, &self.run.rules.hooks))
    }

    pub fn run_epilog(&mut self, verdict: &Verdict) {
        let Some(chain) = Chain::of(Kind::Epilog, &self.run.rules.hooks) else { return };
        // Save the verdict first, so that it survives if the supervisor dies during the Epilog.
        let mut judged = Report { verdict: verdict.clone(), ..self.report.clone() };
        self.link.save(&mut judged, true);
        self.enter(
            State::Completing,
            format!("the job is {}, and its Epilog is running", verdict.state),
        );
        let mut env = self.run.prolog_env.clone();
        hooks::describe_ending(&mut env, &judged);
        let began = Instant::now();
        if let Err(reason) = self.run_as_root(chain, env) {
            self.report.note(reason);
        }
        self.report.timings.epilog_seconds = Some(began.elapsed().as_secs_f64());
    }

    fn run_as_root(&mut self, chain: Chain, env: Environment) -> Result<(), String> {
        let (cgroups, owner) =
            (self.fence.plan.hook_cgroups.clone(), HookOwner::Job(self.report.id));
        RootRun { chain, env, input: None }
            .carry_out(&cgroups, owner, |helper, deadline| self.wait_for_helper(helper, deadline))
            .inspect_err(|reason| self.report.hook_failures.push(reason.clone()))
    }

    /// Starts the TaskEpilogs of steps that have ended, and cleans up those that have exited or timed out.
    pub fn advance_task_epilogs(&mut self, now: Instant, may_start: bool) -> anyhow::Result<()> {
        for index in 0..=self.others.len() {
            let step = self.step_at(index);
            let next = match std::mem::replace(&mut step.epilog, TaskEpilog::Done) {
                TaskEpilog::Due(command) if may_start && step.has_run() => {
                    self.start_task_epilog(index, &command, now).unwrap_or_else(|error| {
                        self.report.note(format!("cannot run the TaskEpilog: {error:#}"));
                        TaskEpilog::Done
                    })
                }
                TaskEpilog::Running(helper, deadline)
                    if helper.exit.is_some() || now >= deadline =>
                {
                    self.clean_up_task_epilog(index, helper, deadline)?
                }
                other => other,
            };
            self.step_at(index).epilog = next;
        }
        Ok(())
    }

    /// Lets the command's leftover processes live while the TaskEpilog may stop them, for one grace period at most.
    pub fn bound_leftovers(&mut self, now: Instant) -> anyhow::Result<()> {
        if !(self.main.has_run() && self.main.awaits_epilog() && self.main.kill_at.is_none()) {
            return Ok(());
        }
        self.enter(State::Completing, "the command has ended, and its TaskEpilog is running");
        if now >= *self.leftovers_due.get_or_insert(now + self.run.kill_wait.0) {
            self.cut_other_steps_short(now);
            self.kill_main_leftovers()?;
        }
        Ok(())
    }

    /// Runs the remaining TaskEpilogs, those of the steps that were killed, and waits for them.
    pub fn finish_task_epilogs(&mut self) -> anyhow::Result<()> {
        if self.fence.work_cgroup_exists() {
            self.fence.set_frozen(false)?;
        }
        loop {
            self.advance_task_epilogs(Instant::now(), true)?;
            if !self.steps().any(Step::awaits_epilog) {
                return Ok(());
            }
            anyhow::ensure!(
                self.meter.sample(&self.fence)?.is_none(),
                "the TaskEpilog was killed for passing the job's limits"
            );
            self.wait(RECHECK / 4)?;
        }
    }

    /// The main step is at 0, and the others follow.
    pub fn step_at(&mut self, index: usize) -> &mut Step {
        match index.checked_sub(1) {
            Some(other) => &mut self.others[other],
            None => &mut self.main,
        }
    }

    fn start_task_epilog(
        &mut self,
        index: usize,
        shared: &Command,
        now: Instant,
    ) -> anyhow::Result<TaskEpilog> {
        let step = self.steps().nth(index).context("its step is gone")?;
        let Some(task) = step.launched.task_pid else { return Ok(TaskEpilog::Done) };
        let chain = step.epilog_chain(&self.run.rules.hooks).context("there is none")?;
        let plan = step.part_of(&self.fence.plan);
        let mut command = step.own_command(shared, &plan, self.report.id);
        command.redirects = Redirects {
            error: command.redirects.error.take(),
            append: true,
            ..Redirects::default()
        };
        let cgroup = self.fence.open_with_gpu_subset(
            Scope::TaskEpilog { id: step.id, task: step.task(), session: None },
            &plan,
        )?;
        let run = |env: &mut Environment| hooks::run_task_epilog(&chain, env, task, &self.tmpdir);
        let launch =
            Launch::inside(&command, &self.fence.plan, cgroup.as_ref(), self.namespaces.as_ref());
        let launch = Launch { signal_scope: self.signal_scope, joins_job: true, ..launch };
        let helper = HelperProcess::launch(Launch { prepare: Some(&run), ..launch }, "")?;
        Ok(TaskEpilog::Running(helper, now + chain.timeout()))
    }

    fn clean_up_task_epilog(
        &mut self,
        index: usize,
        helper: HelperProcess,
        deadline: Instant,
    ) -> anyhow::Result<TaskEpilog> {
        let (id, task) = (self.step_at(index).id, self.step_at(index).task());
        let scope = Scope::TaskEpilog { id, task, session: Some(helper.pid) };
        if self.fence.is_empty(scope)? {
            self.fence.remove(scope)?;
        } else if Instant::now() < deadline + EXIT_TIMEOUT {
            self.fence.kill(scope)?;
            return Ok(TaskEpilog::Running(helper, deadline));
        }
        if helper.exit != Some(Exit::Code(0)) {
            self.report.note(format!("the TaskEpilog of step {id} {}", helper.exit_summary()));
        }
        let text = helper.output();
        if let Some(client) = self.step_at(index).client.as_ref().filter(|_| !text.is_empty()) {
            client.offer(&ToClient::Stderr { text });
        }
        Ok(TaskEpilog::Done)
    }
}
