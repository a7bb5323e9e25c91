//! Job teardown: kills what is left, decides the verdict, runs the Epilog, and sends the final report.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::life::{Job, RECHECK};
use super::share;
use super::step::Step;
use super::verdict::Failure;
use crate::fence::{Process, Scope};
use crate::supervisor::gpu_monitor::Monitor;
use jobfence_types::{Cause, State, Verdict};

/// After this long, a process that SIGKILL has not ended is named in the report.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(5);

impl Job {
    pub fn end(mut self) {
        self.kill_remaining_processes();
        let finished = self.finish_disk_watch();
        self.note_failure(finished);
        let verdict = match &self.verdict {
            Some(verdict) => verdict.clone(),
            None => self.judge(),
        };
        self.verdict = Some(verdict.clone());
        let told = self.tell_ending(&verdict);
        self.note_failure(told);
        self.take_down();
        // Keep `$TMPDIR` for the Epilog to copy from, unless it is private or has filled the disk.
        let is_private = !self.fence.plan.isolation.private_directories.is_empty();
        if is_private || verdict.cause == Some(Cause::ScratchLimit) {
            self.remove_directory_on_disk(true);
        }
        self.run_epilog(&verdict);
        self.remove_directory_on_disk(false);
        self.report.verdict = verdict;
        self.report.ended_at = Some(Timestamp::now());
        self.link.conclude(&mut self.report);
        for step in self.others.into_iter().chain([self.main]) {
            step.tell_client(&self.report);
        }
    }

    /// Kills until no process is left. Errors are only noted, since returning early would leave the job running.
    fn kill_remaining_processes(&mut self) {
        let began = Instant::now();
        self.clock.stop(began);
        self.main.begin_grace(began, Duration::ZERO);
        self.pending_steps.clear();
        self.cut_other_steps_short(began);
        let lifted = self.fence.lift_throttles();
        self.note_failure(lifted.map_err(Into::into));
        self.end_mps_clients(Scope::Job);
        self.kill_all(Scope::Job);
        if self.steps().any(Step::awaits_epilog) {
            let finished = self.finish_task_epilogs();
            self.note_failure(finished);
            self.kill_all(Scope::Job);
        }
        if self.report.requested.assigned {
            let finished = self.finish_all_sets();
            self.note_failure(finished);
        }
        let stopped = self.stop_mps();
        self.note_failure(stopped);
        if self.fence.plan.mps.is_some() {
            self.kill_all(Scope::Mps);
        }
        if self.report.requested.assigned {
            self.kill_all(Scope::Whole);
        }
        let stopped = self.stop_init();
        self.note_failure(stopped);
    }

    pub fn cut_other_steps_short(&mut self, now: Instant) {
        let failure = Failure::Cancel("the step was killed when its job ended".to_owned());
        for step in self.others.iter_mut().filter(|step| step.role.is_none()) {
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

    /// Waits until each step's relay has reported how the step ended.
    fn finish_all_sets(&mut self) -> anyhow::Result<()> {
        let deadline = Instant::now() + 2 * KILL_TIMEOUT;
        while !self.sets.is_empty() {
            let now = Instant::now();
            anyhow::ensure!(now < deadline, "a step's relay hangs");
            self.finish_other_steps(now)?;
            self.finish_sets(now)?;
            self.wait(if self.sets.is_empty() { Duration::ZERO } else { RECHECK })?;
        }
        Ok(())
    }

    fn kill_all(&mut self, scope: Scope) {
        let began = Instant::now();
        loop {
            match self.kill_once(scope, began.elapsed()) {
                Ok(true) => break,
                Ok(false) => {}
                Err(error) => {
                    self.note_failure(Err(error));
                    std::thread::sleep(RECHECK);
                }
            }
        }
        if let Some(pid) = self.report.unkillable_pid.take() {
            self.report.note(format!(
                "pid {pid} took {:.0} s to die of SIGKILL",
                began.elapsed().as_secs_f64()
            ));
        }
    }

    fn kill_once(&mut self, scope: Scope, so_far: Duration) -> anyhow::Result<bool> {
        self.reap()?;
        if self.steps().all(Step::is_over) && self.fence.is_empty(scope)? {
            return Ok(true);
        }
        self.fence.kill(scope)?;
        self.steps().try_for_each(Step::kill_strays)?;
        let unkillable_after = self.run.rules.unkillable_after.0.max(Duration::from_secs(1));
        if so_far >= KILL_TIMEOUT.min(unkillable_after)
            && let Some(&pid) = self.fence.members(scope)?.first()
        {
            let is_hopeless = so_far >= unkillable_after;
            self.report.unkillable_pid = is_hopeless.then_some(pid.as_raw());
            let when = if is_hopeless { "does not die" } else { "has not yet died" };
            self.enter(
                State::Completing,
                format!("{} {when} of SIGKILL, so the job keeps its resources", Process::of(pid)),
            );
        }
        self.wait((so_far / 2).clamp(Duration::from_millis(2), Duration::from_secs(1)))?;
        Ok(false)
    }

    fn judge(&mut self) -> Verdict {
        let finished = self.gpus.as_mut().map_or(Ok(()), Monitor::finish);
        self.note_failure(finished.map_err(Into::into));
        if let Some(reason) = self.gpus.as_ref().and_then(|gpus| gpus.fatal.clone()) {
            self.record_failure(&Failure::Gpu(reason));
        }
        if self.gpus.as_ref().is_some_and(|gpus| !gpus.xids.is_empty()) {
            self.send_reading(Instant::now());
        }
        // Read the counters now, since they are lost when the cgroup is removed.
        let read = self.reap().and_then(|()| self.check_oom()).and_then(|()| self.update_usage());
        if self.main.launched.pid.is_some() {
            self.note_failure(read);
        }
        self.note_unseen_excess();
        self.note_hindrances();
        let unjudged = self.others.iter_mut().filter(|step| step.role.is_none());
        self.ended_steps.extend(unjudged.map(|step| step.judge(&mut self.report)));
        for set in &mut self.sets {
            let ending = set.ending.take();
            self.ended_steps.push(
                ending.unwrap_or_else(|| set.judge(set.meter.blank_report(), &mut self.report)),
            );
        }
        let main = self.main.judge(&mut self.report);
        let (verdict, main) = if self.report.requested.assigned {
            (self.judge_assigned(main.verdict), None)
        } else {
            (main.verdict.clone(), Some(main))
        };
        self.report.steps = main.into_iter().chain(self.ended_steps.clone()).collect();
        self.report.steps.sort_by_key(|step| step.id);
        verdict
    }

    fn take_down(&mut self) {
        (self.oom, self.gpus) = (None, None);
        let discarded = self.discard_namespaces();
        self.note_failure(discarded);
        let left = self.renew_keyring();
        self.note_failure(left);
        let cleared = share::clear_up(&self.fence, &self.run.rules.gpu);
        self.note_failure(cleared);
        let removed = self.fence.remove(Scope::Job);
        self.note_failure(removed.map_err(Into::into));
    }
}
