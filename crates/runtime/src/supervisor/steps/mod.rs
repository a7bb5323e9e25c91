//! A job's steps: those that run, and the reports of those that have ended.

mod environment;
mod gpu_variables;
mod pending;
pub mod set_launch;
mod step;
pub mod task_epilogs;
mod task_set;

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::ensure;

pub use pending::PendingSteps;
pub use step::{KillStage, LAUNCH_TIMEOUT, Step};
pub use task_set::{Relay, Set};

use super::context::Context;
use super::verdict::Failure;
use crate::fence::Scope;
use crate::launch::{Command, HelperProcess, Terminal, ToClient};
use jobfence_sys::{Channel, Exit};
use jobfence_types::{Cause, Report, State, StepId, StepReport, Verdict};

/// Ended steps beyond this many drop out of the report.
const STEPS_KEPT: usize = 32;

pub struct Steps {
    pub main: Step,
    pub others: Vec<Step>,
    pub sets: Vec<Set>,
    pub ended: Vec<StepReport>,
    /// Steps to keep in the report after they end, since the controller has not yet seen their result.
    pub awaited: Vec<StepId>,
    /// Whether the controller ended the job normally, with no failure cause.
    pub is_released: bool,
    /// Whether the controller ended the job with no grace period.
    pub is_killed_at_once: bool,
    /// When to kill the command's leftover processes, even if its TaskEpilog is still running.
    pub leftovers_due: Option<Instant>,
}

impl Steps {
    pub fn new(name: String, client: Option<Channel>) -> Self {
        Self {
            main: Step::unstarted(StepId::MAIN, name, client),
            others: Vec::new(),
            sets: Vec::new(),
            ended: Vec::new(),
            awaited: Vec::new(),
            is_released: false,
            is_killed_at_once: false,
            leftovers_due: None,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Step> {
        [&self.main].into_iter().chain(&self.others)
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Step> {
        [&mut self.main].into_iter().chain(&mut self.others)
    }

    /// The main step is at 0, and the others follow.
    pub fn at(&mut self, index: usize) -> &mut Step {
        match index.checked_sub(1) {
            Some(other) => &mut self.others[other],
            None => &mut self.main,
        }
    }

    pub fn set(&mut self, id: StepId) -> Option<&mut Set> {
        self.sets.iter_mut().find(|set| set.whole.id == id)
    }

    pub fn set_ids(&self) -> Vec<StepId> {
        self.sets.iter().map(|set| set.whole.id).collect()
    }

    pub fn tasks_of(&mut self, id: StepId) -> impl Iterator<Item = &mut Step> {
        self.others.iter_mut().filter(move |step| step.id == id)
    }

    /// The relays and the running TaskEpilogs.
    pub fn helpers(&self) -> impl Iterator<Item = &HelperProcess> {
        let relays = self.sets.iter().filter_map(|set| set.relay.as_ref());
        relays.chain(self.all().filter_map(Step::epilog_helper))
    }

    pub fn helpers_mut(&mut self) -> impl Iterator<Item = &mut HelperProcess> {
        let relays = self.sets.iter_mut().filter_map(|set| set.relay.as_mut());
        let all = [&mut self.main].into_iter().chain(&mut self.others);
        relays.chain(all.filter_map(Step::epilog_helper_mut))
    }

    pub fn is_ending(&self) -> bool {
        self.main.kill_at.is_some() || self.main.has_finished()
    }

    pub fn check_is_open(&self, cx: &Context) -> anyhow::Result<()> {
        ensure!(!self.is_ending(), "the job is ending");
        ensure!(self.main.is_launched, "the job is still starting");
        ensure!(!cx.is_suspended(), "the job is suspended");
        Ok(())
    }

    pub fn start(
        &mut self,
        cx: &mut Context,
        mut step: Step,
        command: Rc<Command>,
        terminal: Option<Terminal>,
    ) {
        step.start(command, terminal, cx);
        self.others.push(step);
    }

    pub fn advance_launches(&mut self, cx: &Context) {
        let now = (!cx.clock.is_paused()).then(Instant::now);
        self.all_mut().for_each(|step| step.advance_launch(now));
    }

    pub fn write_to_stderr(&mut self, id: StepId, text: String) {
        let relay = self.tasks_of(id).find_map(|task| task.client.as_ref());
        relay.map(|relay| relay.offer(&ToClient::Stderr { text }));
    }

    pub fn record_failure(&mut self, failure: &Failure) {
        self.all_mut()
            .filter(|step| !step.is_task())
            .for_each(|step| step.record_failure(failure.clone()));
        self.set_ids().into_iter().for_each(|id| self.fail_task_set(id, failure));
    }

    /// Fails the job with no grace period, as when none of it has run.
    pub fn abort(&mut self, failure: Failure) {
        self.record_failure(&failure);
        self.main.begin_grace(Instant::now(), Duration::ZERO);
    }

    /// Records a failure for the step and its unfinished tasks. Ignored if all of its tasks have already ended.
    pub fn fail_task_set(&mut self, id: StepId, failure: &Failure) {
        let mut goes_on = false;
        for task in self.tasks_of(id).filter(|task| !task.has_finished()) {
            task.record_failure(failure.clone());
            goes_on = true;
        }
        if let Some(set) = self.set(id).filter(|set| goes_on || set.waiting.is_some()) {
            set.whole.record_failure(failure.clone());
        }
    }

    /// As in Slurm, every task of the step that ends after the kill is reported as out of memory.
    pub fn record_memory_kill(&mut self, id: StepId, failure: &Failure) {
        let is_hit = |step: &&mut Step| step.id == id && !step.is_held_open;
        self.all_mut().filter(is_hit).for_each(|step| step.record_failure(failure.clone()));
        let Some(set) = self.set(id) else { return };
        set.whole.record_failure(failure.clone());
        if set.oom_kills_all {
            self.set_kill_deadline(id, Instant::now());
        }
    }

    /// Moves the step's SIGKILL deadline to `kill_at`, unless it is already earlier.
    pub fn set_kill_deadline(&mut self, id: StepId, kill_at: Instant) -> Option<Scope> {
        let hasten =
            |at: &mut Option<Instant>| *at = Some(at.map_or(kill_at, |at| at.min(kill_at)));
        self.tasks_of(id).for_each(|task| hasten(&mut task.kill_at));
        let set = self.set(id)?;
        hasten(&mut set.whole.kill_at);
        set.waiting = None;
        Some(set.scope())
    }

    pub fn cut_others_short(&mut self, now: Instant) {
        let failure = Failure::Cancel("the step was killed when its job ended".to_owned());
        for step in self.others.iter_mut().filter(|step| !step.is_task()) {
            step.begin_grace(now, Duration::ZERO);
            if !step.is_over() {
                step.record_failure(failure.clone());
            }
        }
        for id in self.set_ids() {
            if self.set(id).is_some_and(|set| !set.whole.has_failure()) {
                self.fail_task_set(id, &failure);
            }
            self.set_kill_deadline(id, now);
        }
    }

    /// Reports a task's end to the relay. The task's leftover processes are killed with its step.
    pub fn finish_task(&mut self, mut task: Step, report: &mut Report) {
        let verdict = task.judge(report).verdict;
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

    pub fn note_ended(&mut self, ended: StepReport, report: &mut Report) {
        if ended.verdict.state == State::OutOfMemory && ended.id != StepId::MAIN {
            report.note(format!("step {} ran out of memory: {}", ended.id, ended.verdict.reason));
        }
        self.ended.push(ended);
        let mut surplus = self.ended.len().saturating_sub(STEPS_KEPT);
        self.ended.retain(|step| {
            let stays = surplus == 0 || step.id == StepId::MAIN || self.awaited.contains(&step.id);
            surplus = surplus.saturating_sub(1);
            stays
        });
    }

    /// The reports of the running and the ended steps, by id.
    pub fn list(&self, job: &Report) -> Vec<StepReport> {
        let state = job.verdict.state;
        let mut steps: Vec<_> = self
            .all()
            .filter(|step| !(step.is_task() || step.is_main() && job.requested.assigned))
            .map(|step| step.running_report(state))
            .chain(self.sets.iter().map(|set| set.running_report(state)))
            .chain(self.ended.clone())
            .collect();
        steps.sort_by_key(|step| step.id);
        steps
    }

    /// Judges the steps that are left, lists all in the report, and returns the job's verdict.
    pub fn judge(&mut self, report: &mut Report) -> Verdict {
        let unjudged = self.others.iter_mut().filter(|step| !step.is_task());
        self.ended.extend(unjudged.map(|step| step.judge(report)));
        for set in &mut self.sets {
            let ending = set.ending.take();
            self.ended.push(ending.unwrap_or_else(|| set.judge(set.meter.blank_report(), report)));
        }
        let main = self.main.judge(report);
        let (verdict, main) = if report.requested.assigned {
            (self.judge_assigned(main.verdict), None)
        } else {
            (main.verdict.clone(), Some(main))
        };
        report.steps = main.into_iter().chain(self.ended.clone()).collect();
        report.steps.sort_by_key(|step| step.id);
        verdict
    }

    /// The job's verdict: its main step's, else the failure that ended the job early, else its last step's.
    fn judge_assigned(&self, own: Verdict) -> Verdict {
        let mut steps = self.ended.iter().filter(|step| step.tasks.is_some());
        let deciding = steps
            .clone()
            .find(|step| step.id == StepId::MAIN)
            .or(steps.next_back().filter(|_| self.is_released));
        match deciding {
            Some(step) => step.verdict.clone(),
            None if self.is_released => Verdict {
                state: State::Completed,
                ..Verdict::ended(Cause::Exit, "the job ran no step on this node")
            },
            None => own,
        }
    }
}
