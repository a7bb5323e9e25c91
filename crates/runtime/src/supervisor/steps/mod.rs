//! A job's steps: those that run, and the reports of those that have ended.
//!
//! A job is an allocation. It holds `step`s, and a step holds `task`s. `ranks` makes a step from a command, and
//! `task_set` from a controller's request; from there on both are the same.

pub mod connection;
mod environment;
mod gpu_variables;
mod helpers;
mod pending;
mod plugin_host;
mod plugins;
mod pmix;
pub mod ranks;
mod relay;
mod status;
mod step;
mod task;
pub mod task_epilogs;
pub mod task_set;

use std::time::{Duration, Instant};

use anyhow::ensure;

pub use gpu_variables::container_variables;
pub use pending::PendingSteps;
pub use relay::{Relay, RelaySockets};
pub use status::Status;
pub use step::{Stage, Step, StepLimits};
pub use task::{LAUNCH_TIMEOUT, Task, TaskEpilog};

use super::context::Context;
use super::verdict::Failure;
use helpers::Helpers;
use jobfence_sys::Channel;
use jobfence_types::{Cause, Report, Span, State, StepId, StepReport, Verdict};

/// Ended steps beyond this many drop out of the report.
const STEPS_KEPT: usize = 32;
/// Each task takes a few of the supervisor's descriptors.
pub const MAX_CONCURRENT_TASKS: usize = 4096;

#[derive(Default)]
pub struct Steps {
    pub live: Vec<Step>,
    pub ended: Vec<StepReport>,
    /// Steps to keep in the report after they end, since the controller has not yet seen their result.
    pub awaited: Vec<StepId>,
    /// Whether the job's setup is over, so that it takes steps.
    pub is_open: bool,
    pub ending: JobEnding,
    pub helpers: Helpers,
}

/// How the job as a whole is being ended.
#[derive(Default)]
pub struct JobEnding {
    /// When the grace period after SIGTERM ends.
    pub kill_at: Option<Instant>,
    /// Gives the verdict, if no step does.
    pub status: Status,
    /// Whether the controller ended the job normally, with no failure cause.
    pub is_released: bool,
    /// Whether the controller ended the job with no grace period.
    pub is_killed_at_once: bool,
    /// When to kill the command's leftover processes, even if its TaskEpilog is still running.
    pub leftovers_due: Option<Instant>,
}

impl Steps {
    /// For a job that has a command, and ends with it.
    pub fn with_main(name: String, client: Option<Channel>) -> Self {
        let mut main = Step::new(StepId::MAIN, name, StepLimits::default(), client);
        main.ends_job = true;
        Self { live: vec![main], ..Self::default() }
    }

    /// The step that the job ends with. A job without one lasts until its controller releases it.
    pub fn main(&self) -> Option<&Step> {
        self.live.first().filter(|step| step.ends_job)
    }

    pub fn main_mut(&mut self) -> Option<&mut Step> {
        self.live.first_mut().filter(|step| step.ends_job)
    }

    pub fn further(&self) -> impl Iterator<Item = &Step> {
        self.live.iter().filter(|step| !step.ends_job)
    }

    pub fn get(&mut self, id: StepId) -> Option<&mut Step> {
        self.live.iter_mut().find(|step| step.id == id)
    }

    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.live.iter().flat_map(|step| &step.tasks)
    }

    /// The main step's status, or else the job's own.
    pub fn status(&self) -> &Status {
        self.main().map_or(&self.ending.status, |main| &main.status)
    }

    pub fn is_starting(&self) -> bool {
        !self.is_open || self.main().is_some_and(Step::is_launching)
    }

    pub fn is_ending(&self) -> bool {
        self.ending.kill_at.is_some() || self.main().is_some_and(Step::has_finished)
    }

    pub fn has_nothing_to_measure(&self) -> bool {
        self.main().is_some_and(|main| main.tasks.iter().any(Task::has_nothing_to_measure))
    }

    pub fn check_is_open(&self, cx: &Context) -> anyhow::Result<()> {
        ensure!(!self.is_ending(), "the job is ending");
        ensure!(self.is_open, "the job is still starting");
        ensure!(!cx.is_suspended(), "the job is suspended");
        Ok(())
    }

    pub fn advance_launches(&mut self, cx: &Context) {
        let now = (!cx.clock.is_paused()).then(Instant::now);
        self.live.iter_mut().for_each(|step| step.advance_launch(now));
        // A launch that hangs may not die, and only the teardown reports that.
        let mut of_main = self.main().into_iter().flat_map(|main| &main.tasks);
        if of_main.any(|task| {
            task.launched.is_under_way() && task.kill_at.is_some_and(|at| Instant::now() >= at)
        }) {
            self.begin_grace(Duration::ZERO);
        }
    }

    /// Records a failure of the whole job.
    pub fn record_failure(&mut self, failure: &Failure) {
        self.ending.status.record_failure(failure.clone());
        self.live.iter_mut().for_each(|step| step.fail(failure));
    }

    /// Sets when the job gets SIGKILL, unless that has been set.
    pub fn begin_grace(&mut self, grace: Duration) {
        self.ending.kill_at.get_or_insert(Instant::now() + grace);
    }

    /// Fails the job with no grace period, as when none of it has run.
    pub fn abort(&mut self, failure: Failure) {
        self.record_failure(&failure);
        self.begin_grace(Duration::ZERO);
    }

    /// Notes, for the verdicts, that the job is about to get SIGKILL at the end of its grace period.
    pub fn record_expired_grace(&mut self, grace: Span) {
        // A launch that is under way has had no SIGTERM.
        let grace = Some(grace).filter(|_| !self.main().is_some_and(Step::is_launching));
        self.ending.status.expired_grace = grace;
        let of_steps = grace.filter(|_| !self.ending.is_killed_at_once);
        for step in self.live.iter_mut().filter(|step| step.ends_job || !step.are_tasks_over()) {
            step.status.expired_grace = of_steps;
            let unfinished = step.tasks.iter_mut().filter(|task| !task.is_over());
            unfinished.for_each(|task| task.status.expired_grace = of_steps);
        }
    }

    pub fn cut_further_short(&mut self, now: Instant) {
        let failure = Failure::Cancel("the step was killed when its job ended".to_owned());
        for step in self.live.iter_mut().filter(|step| !step.ends_job) {
            if !step.status.has_failure() {
                step.fail(&failure);
            }
            step.set_kill_deadline(now);
        }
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
        let running = self.live.iter().map(|step| step.running_report(job.verdict.state));
        let mut steps = Vec::from_iter(running.chain(self.ended.clone()));
        steps.sort_by_key(|step| step.id);
        steps
    }

    /// Judges the steps that are left, lists all in the report, and returns the job's verdict.
    pub fn judge(&mut self, report: &mut Report) -> Verdict {
        self.ended.extend(self.live.iter_mut().map(|step| step.judge(report)));
        report.steps.clone_from(&self.ended);
        report.steps.sort_by_key(|step| step.id);
        // The first of these: step 0; for a released job, its controller's last step; the failure that ended the job.
        let main = self.ended.iter().find(|step| step.id == StepId::MAIN);
        let last = self.ended.iter().rfind(|step| step.id < StepId::FIRST_UNASSIGNED);
        match main.or(last.filter(|_| self.ending.is_released)) {
            Some(step) => step.verdict.clone(),
            None if self.ending.is_released => Verdict {
                state: State::Completed,
                ..Verdict::ended(
                    Cause::Exit,
                    match report.requested.borrows_cgroups {
                        true => "its containers no longer need it",
                        false => "the job ran no step on this node",
                    },
                )
            },
            None => {
                let judged = self.ending.status.judge(&report.name, report);
                judged.later.iter().for_each(|why| report.note(format!("later: {why}")));
                judged.verdict
            }
        }
    }
}
