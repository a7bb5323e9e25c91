//! Taking over a job whose supervisor is gone, in order to end it.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::OutcomeFile;
use super::clock::Clock;
use super::life::Job;
use super::verdict::Failure;
use crate::fence::HookOwner;
use crate::hooks::RootRun;
use jobfence_types::{Cause, StepId, Verdict};

impl Job {
    /// If the `earlier` verdict is final, the job had ended and only its Epilog was interrupted.
    pub fn take_over(&mut self, reason: String, earlier: Verdict) -> anyhow::Result<()> {
        self.abort(Failure::Fault(reason.clone()));
        self.find_directory_on_disk();
        if earlier.state.has_ended() {
            self.report.note("its Epilog was cut short, and was run again");
            self.verdict = Some(earlier);
        } else {
            self.restore_from_report(&reason);
            self.link.outcome.iter().try_for_each(OutcomeFile::mark_begun)?;
        }
        RootRun::clear(&self.fence.plan.hook_cgroups, HookOwner::Job(self.report.id))
    }

    fn restore_from_report(&mut self, reason: &str) {
        let seconds = |count: f64| Duration::try_from_secs_f64(count).unwrap_or_default();
        let suspended = seconds(self.report.usage.suspended_seconds);
        let since_start = self
            .report
            .started_at
            .map(|at| seconds(Timestamp::now().duration_since(at).as_secs_f64()));
        // The wall clock may have been set back.
        let known = seconds(self.report.usage.elapsed_seconds);
        let elapsed = since_start.unwrap_or_default().saturating_sub(suspended).max(known);
        self.clock = Clock::stopped_at(Instant::now(), elapsed, suspended);
        self.ended_steps = self
            .report
            .steps
            .iter()
            .filter(|step| step.id != StepId::MAIN || step.tasks.is_some())
            .cloned()
            .collect();
        for step in self.ended_steps.iter_mut().filter(|step| !step.verdict.state.has_ended()) {
            step.verdict = Verdict::ended(Cause::NodeFault, reason);
        }
    }
}
