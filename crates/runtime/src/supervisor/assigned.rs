//! Handles jobs that a controller assigned: the controller's requests, memory kills, and the verdict.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use super::life::Job;
use super::signalling::TermReason;
use super::step::Step;
use super::task_set::Set;
use super::verdict::Failure;
use crate::fence::{Breach, Process, Scope};
use crate::launch::ToClient;
use jobfence_types::{
    Bytes, Cause, Reach, Signal, State, StepId, TaskSet, TasksReport, Verdict, check_path,
};

const MAX_CONCURRENT_SETS: usize = 1024;
const MAX_CONCURRENT_TASKS: usize = 4096;
/// Limit on the total size of the steps' environments, which we hold outside the job's memory limit.
const MAX_REQUEST_BYTES: Bytes = Bytes::mib(128);
/// A job that is still over its memory limit after this many kills is growing too fast, and is ended.
const MAX_MEMORY_VICTIMS: usize = 2;

impl Job {
    pub fn queue_set(&mut self, request: Box<TaskSet>, keep: Vec<StepId>) -> anyhow::Result<()> {
        ensure!(self.report.requested.assigned, "no controller has assigned it");
        self.awaited = keep;
        if self.set(request.id).is_some()
            || self.ended_steps.iter().any(|step| step.id == request.id)
        {
            return Ok(());
        }
        ensure!(!self.is_ending(), "the job is ending");
        let waiting = self.sets.iter().filter_map(|set| set.waiting.as_deref()).chain([&*request]);
        let tasks = self.others.len() + waiting.map(|set| set.tasks.len()).sum::<usize>();
        ensure!(
            self.sets.len() < MAX_CONCURRENT_SETS && tasks <= MAX_CONCURRENT_TASKS,
            "a job may have {MAX_CONCURRENT_SETS} steps and {MAX_CONCURRENT_TASKS} tasks at once on a node"
        );
        if request.script.is_some() {
            // The job may have been assigned before its script arrived, so take its name and output paths now.
            let path = |index| {
                request
                    .outputs
                    .get(index)
                    .filter(|path| check_path("output", path).is_ok())
                    .cloned()
            };
            (self.report.name, self.report.output, self.report.error) =
                (request.name.clone(), path(0), path(1));
        }
        let set = Set::new(request);
        ensure!(
            self.sets.iter().chain([&set]).map(|set| set.weight as u64).sum::<u64>()
                <= MAX_REQUEST_BYTES.0,
            "the environments of a job's steps may take {MAX_REQUEST_BYTES} together"
        );
        self.sets.push(set);
        Ok(())
    }

    pub fn signal_set(&mut self, id: StepId, signal: Signal, reach: Reach) -> anyhow::Result<()> {
        let Some(set) = self.set(id) else { return Ok(()) };
        let scope = set.scope();
        ensure!(set.waiting.is_none(), "it is still starting");
        let reaches_all = self.run.rules.signals_children
            || [Signal::KILL, Signal::STOP, Signal::CONT].contains(&signal);
        match reach {
            Reach::Step if reaches_all => self.signal_all(scope, signal),
            Reach::Group => {
                Ok(self.tasks_of(id).try_for_each(|it| it.signal_main(true, signal))?)
            }
            Reach::Step | Reach::Main => {
                let origin = "sent by Slurm, for scancel or the job's own --signal";
                self.signal_tasks(|step| step.id == id && step.role.is_some(), signal, origin)
            }
        }
    }

    pub fn end_set(
        &mut self,
        id: StepId,
        failure: &Failure,
        notice: Option<String>,
        with_grace: bool,
    ) -> anyhow::Result<()> {
        self.check_oom()?;
        self.reap()?;
        let is_news =
            !self.is_ending() && self.set(id).is_some_and(|set| set.whole.kill_at.is_none());
        notice.filter(|_| is_news).into_iter().for_each(|text| self.write_to_step_stderr(id, text));
        self.fail_task_set(id, failure);
        let grace = if with_grace { self.run.kill_wait.0 } else { Duration::ZERO };
        match self.set_kill_deadline(id, Instant::now() + grace) {
            Some(scope) if with_grace && is_news => self.send_term(scope, TermReason::Ending),
            _ => Ok(()),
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

    /// Records a failure for the step and its unfinished tasks. Ignored if all of its tasks have already ended.
    pub fn fail_task_set(&mut self, id: StepId, failure: &Failure) {
        let mut goes_on = false;
        for task in self.tasks_of(id).filter(|task| !task.has_run()) {
            task.record_failure(failure.clone());
            goes_on = true;
        }
        if let Some(set) = self.set(id).filter(|set| goes_on || set.waiting.is_some()) {
            set.whole.record_failure(failure.clone());
        }
    }

    pub fn write_to_step_stderr(&mut self, id: StepId, text: String) {
        let relay = self.tasks_of(id).find_map(|task| task.client.as_ref());
        relay.map(|relay| relay.offer(&ToClient::Stderr { text }));
    }

    pub fn measure_set(&mut self, id: StepId) -> anyhow::Result<TasksReport> {
        let set =
            self.sets.iter_mut().find(|set| set.whole.id == id).context("the step has ended")?;
        let pids = self.fence.members(set.scope())?.into_iter().map(|pid| pid.as_raw()).collect();
        Ok(TasksReport { pids, ..set.meter.report(&self.fence)? })
    }

    pub fn end_assigned(
        &mut self,
        cause: Option<Cause>,
        reason: String,
        with_grace: bool,
        notices: Vec<(StepId, String)>,
    ) -> anyhow::Result<()> {
        if !self.is_ending() {
            self.is_released = cause.is_none();
            self.reap()?;
            notices.into_iter().for_each(|(id, text)| self.write_to_step_stderr(id, text));
            self.terminate(
                &Failure::Ordered(cause.unwrap_or(Cause::Cancel), reason.clone()),
                &reason,
            )?;
        }
        if !with_grace {
            (self.main.kill_at, self.is_killed_at_once) = (Some(Instant::now()), true);
        }
        Ok(())
    }

    /// Where the kernel does not enforce memory limits, imitates the OOM killer: kills only the largest process.
    /// Returns a breach only if it must end the whole job.
    pub fn enforce_step_memory(
        &mut self,
        breach: Option<Breach>,
    ) -> anyhow::Result<Option<Breach>> {
        let mut kills = Vec::new();
        for set in self.sets.iter_mut().filter(|set| set.whole.is_launched && set.ending.is_none())
        {
            if let Some((largest, limit)) =
                set.meter.sample(&self.fence, set.memory)?.zip(set.memory)
            {
                kills.push((largest.clone(), Failure::StepMemory(Some(largest), limit)));
            }
        }
        match breach {
            Some(Breach::Memory { largest, held }) => {
                self.memory_victims.retain(|pid| *pid != largest.pid);
                if self.memory_victims.len() >= MAX_MEMORY_VICTIMS {
                    return Ok(Some(Breach::Memory { largest, held }));
                }
                self.memory_victims.push(largest.pid);
                if kills.is_empty() {
                    kills
                        .push((largest.clone(), Failure::Breach(Breach::Memory { largest, held })));
                }
            }
            None => self.memory_victims.clear(),
            other => return Ok(other),
        }
        kills
            .into_iter()
            .try_for_each(|(victim, failure)| self.kill_for_memory(&victim, &failure))?;
        Ok(None)
    }

    fn kill_for_memory(&mut self, victim: &Process, failure: &Failure) -> anyhow::Result<()> {
        let mut owner = None;
        for step in self.sets.iter().map(|set| &set.whole).chain(self.steps()) {
            if owner.is_none() && self.fence.members(step.own_scope())?.contains(&victim.pid) {
                owner = Some(step.id);
            }
        }
        match owner {
            Some(id) => self.record_memory_kill(id, failure),
            None => self.report.note(format!(
                "{victim}, which is in no step, was killed at the job's memory limit"
            )),
        }
        Ok(self.fence.kill_one(victim.pid)?)
    }

    /// As in Slurm, every task of the step that ends after the kill is reported as out of memory.
    pub fn record_memory_kill(&mut self, id: StepId, failure: &Failure) {
        let is_hit = |step: &&mut Step| step.id == id && !step.is_held_open;
        self.steps_mut().filter(is_hit).for_each(|step| step.record_failure(failure.clone()));
        let Some(set) = self.set(id) else { return };
        set.whole.record_failure(failure.clone());
        if set.oom_kills_all {
            self.set_kill_deadline(id, Instant::now());
        }
    }

    /// The job's verdict: its main step's, else the failure that ended the job early, else its last step's.
    pub fn judge_assigned(&self, own: Verdict) -> Verdict {
        let mut steps = self.ended_steps.iter().filter(|step| step.tasks.is_some());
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
