//! The time limit, and the warning before it.

use std::time::Instant;

use super::life::Job;
use super::step::Step;
use super::verdict::Failure;
use jobfence_types::{Span, TimeLimit};

impl Job {
    pub fn time_limit(&self) -> TimeLimit {
        TimeLimit::from_seconds(self.report.requested.time_limit_seconds)
    }

    pub fn warning_due(&self) -> Option<Instant> {
        let lead = self.run.warning.filter(|_| !self.warned && !self.is_ending())?.before;
        self.clock.reaches(self.time_limit().0?.0.checked_sub(lead.0).filter(|at| !at.is_zero())?)
    }

    pub fn limit_due(&self) -> Option<(Instant, Span)> {
        let limit = self.time_limit().0.filter(|_| !self.is_ending())?;
        Some((self.clock.reaches(limit.0)?, limit))
    }

    pub fn keep_time(&mut self, now: Instant) -> anyhow::Result<()> {
        if let Some(warning) =
            self.run.warning.filter(|_| self.warning_due().is_some_and(|due| now >= due))
        {
            self.warned = true;
            // As in Slurm, a batch script's shell gets the warning only on request, since the signal would kill it.
            let warns_main = warning.batch_only || self.run.command.script.is_none();
            let is_meant =
                |step: &Step| if step.is_main() { warns_main } else { !warning.batch_only };
            let origin =
                format!("its own --signal warning, {} before the time limit", warning.before);
            self.signal_tasks(is_meant, warning.signal, &origin)?;
        }
        match self.limit_due() {
            Some((due, limit)) if now >= due => {
                self.terminate(&Failure::TimeLimit(limit), "the job reached its time limit")
            }
            _ => Ok(()),
        }
    }
}
