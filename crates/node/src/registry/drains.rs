//! Sets and clears the node's drains. Each cause has its own entry, so clearing one leaves the others.

use jiff::Timestamp;

use super::Registry;
use crate::accounts::own_uid;
use crate::jobs::Phase;
use crate::state_dir::Attempt;
use crate::status::{Drain, DrainCause};
use crate::{Error, Result};
use jobfence_runtime::supervisor::SupervisorRequest;
use jobfence_types::{Bytes, Cause, Happening, JobId, Report, StepId, Uid};

/// Free space needed on the state disk, for the journal's WAL and the final reports of running jobs.
const MIN_ROOM: Bytes = Bytes::mib(16);

/// Logs steps newly ended by a cause other than their own exit. The main step's end is logged as the job's.
fn log_killed_steps(known: &Report, report: &Report) {
    let is_new = |id| known.step(id).is_none_or(|old| old.verdict.cause.is_none());
    for step in report.steps.iter().filter(|step| step.id != StepId::MAIN) {
        if let Some(cause) =
            step.verdict.cause.filter(|cause| *cause != Cause::Exit && is_new(step.id))
        {
            tracing::info!(job = %report.id, user = report.user, step = %step.id, %cause, reason = step.verdict.reason, "a step ended");
        }
    }
}

impl Registry {
    pub(super) fn has_drain(&self, cause: DrainCause) -> bool {
        self.drains.iter().any(|drain| drain.cause == cause)
    }

    /// Sets an admin's drain or down state, replacing the previous one.
    pub fn drain(&mut self, by: Uid, reason: String, is_down: bool) -> Result<()> {
        let cause = if is_down { DrainCause::Down } else { DrainCause::Admin };
        let drain = Drain { reason, cause, job: None, by, since: Timestamp::now() };
        self.change_drains(by, Some(drain), |old| old.cause <= DrainCause::Admin)?;
        self.end_jobs_if_down();
        Ok(())
    }

    /// Clears all drains. A full disk, or a health check that still fails, drains the node again.
    pub fn resume(&mut self, by: Uid) -> Result<()> {
        self.change_drains(by, None, |_| true)
    }

    pub fn lift_lasting_drains(&mut self, by: Timestamp) -> Result<()> {
        self.change_drains(own_uid(), None, |drain| {
            !drain.cause.clears_itself() && drain.since <= by
        })
    }

    /// Sets the automatic drain for this cause and job, or clears it if `reason` is `None`.
    pub fn set_own_drain(
        &mut self,
        cause: DrainCause,
        job: Option<JobId>,
        reason: Option<String>,
    ) -> Result<()> {
        let is_same = |old: &Drain| (old.cause, old.job) == (cause, job);
        let old = self.drains.iter().find(|old| is_same(old));
        if old.map(|old| &old.reason) == reason.as_ref() {
            return Ok(());
        }
        let (by, since) = (own_uid(), old.map_or_else(Timestamp::now, |old| old.since));
        self.change_drains(
            by,
            reason.map(|reason| Drain { reason, cause, job, by, since }),
            is_same,
        )
    }

    fn change_drains(
        &mut self,
        by: Uid,
        new: Option<Drain>,
        is_over: impl Fn(&Drain) -> bool,
    ) -> Result<()> {
        let mut drains: Vec<Drain> =
            self.drains.iter().filter(|old| !is_over(old)).cloned().collect();
        if new.is_none() && drains.len() == self.drains.len() {
            return Ok(());
        }
        drains.extend(new.clone());
        drains.sort_by_key(|drain| drain.cause);
        let what = match new.as_ref().or(drains.first()) {
            Some(drain) => Happening::Drained { by: drain.by, reason: drain.reason.clone() },
            None => Happening::Resumed { by },
        };
        match self.journal.set_drains(&drains, what) {
            Ok(event) => self.announce(event),
            // A full-disk drain must apply even if it cannot be journalled. A restarted daemon detects it again.
            Err(_) if new.as_ref().is_some_and(|drain| drain.cause == DrainCause::FullDisk) => {}
            Err(error) => return Err(error.into()),
        }
        for old in self.drains.iter().filter(|old| is_over(old) && new.is_none()) {
            tracing::info!(%by, reason = old.reason, "no longer drained");
        }
        if let Some(drain) = new {
            tracing::warn!(%by, cause = ?drain.cause, reason = drain.reason, "drained");
        }
        self.drains = drains;
        self.reconcile_slices();
        self.notifier.node_changed();
        Ok(())
    }

    /// Also called periodically, since a supervisor may have missed the request.
    pub(super) fn end_jobs_if_down(&self) {
        let Some(down) = self.drains.iter().find(|drain| drain.cause == DrainCause::Down) else {
            return;
        };
        let request =
            SupervisorRequest::Fail { reason: format!("the node was set down: {}", down.reason) };
        for job in self.jobs.values().filter(|job| matches!(job.phase, Phase::Started(_))) {
            if let Err(error) = self.state_dir.tell(Attempt::of(&job.report), &request) {
                tracing::debug!(job = %job.report.id, "cannot end it yet: {error}");
            }
        }
    }

    /// Drains the node or withdraws GPUs for failures in a report. Only new ones count, so a `resume` is not undone.
    pub(super) fn act_on_new_faults(&mut self, report: &Report) -> Result<()> {
        self.withdraw_faulty(report)?;
        let (id, known) = (report.id, &self.live(report.id)?.report);
        let has_new_failure = report.hook_failures.len() > known.hook_failures.len();
        let was_stuck = known.unkillable_pid.is_some();
        if report.limits_repaired > known.limits_repaired {
            tracing::warn!(job = %id, user = report.user, what = report.notes.last(), "repaired a limit");
        }
        log_killed_steps(known, report);
        if has_new_failure {
            let reason = format!("for job {id}, {}", report.hook_failures.join("; and "));
            self.set_own_drain(DrainCause::Hook, Some(id), Some(reason))?;
        }
        match report.unkillable_pid {
            Some(_) if was_stuck => Ok(()),
            pid => self.set_own_drain(
                DrainCause::Unkillable,
                Some(id),
                pid.map(|_| format!("in job {id}, {}", report.verdict.reason)),
            ),
        }
    }

    /// If the state disk is full, drains the node and returns an error. Otherwise clears that drain.
    pub(super) fn check_state_disk(&mut self) -> Result<()> {
        let (room, size) =
            self.state_dir.room().map_err(Error::unavailable("measure the state disk"))?;
        // Hysteresis: clearing the drain takes twice as much free space, so that it does not flap.
        let least = MIN_ROOM.0.min(size.0 / 16) << u8::from(self.has_drain(DrainCause::FullDisk));
        let reason = (room.0 < least)
            .then(|| format!("the state disk is full ({})", self.config.state_dir.display()));
        self.set_own_drain(DrainCause::FullDisk, None, reason.clone())?;
        reason.map_or(Ok(()), |reason| {
            Err(Error::Unavailable(format!("{reason}, so the node takes no job")))
        })
    }

    /// Records a health check's result, and sets or clears its drain.
    pub fn take_health(&mut self, result: std::result::Result<(), String>) -> Result<()> {
        if let Err(reason) = &result {
            tracing::warn!(reason, "unhealthy");
        }
        self.set_own_drain(
            DrainCause::HealthCheck,
            None,
            result.err().filter(|_| self.config.hooks.health_check_drains),
        )?;
        if std::mem::take(&mut self.awaits_health) {
            self.notifier.node_changed();
        }
        Ok(())
    }
}
