//! Why the node starts no jobs. Each cause stands by itself, so one that passes lifts no other.

use jiff::Timestamp;

use super::{Phase, Registry};
use crate::job::{Bytes, Cause, Happening, JobId, Report, StepId, Uid};
use crate::node::state_dir::Attempt;
use crate::node::status::{Drain, DrainCause};
use crate::node::{Error, Result};
use crate::supervisor::SupervisorRequest;

/// Room for the journal's log, and for the endings of the jobs that run.
const MIN_ROOM: Bytes = Bytes::mib(16);

pub(super) fn own_uid() -> Uid {
    Uid(nix::unistd::geteuid().as_raw())
}

/// The main step's end is the job's, and is logged as that.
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

    /// An admin's word takes the place of the last one.
    pub fn drain(&mut self, by: Uid, reason: String, is_down: bool) -> Result<()> {
        let cause = if is_down { DrainCause::Down } else { DrainCause::Admin };
        let drain = Drain { reason, cause, job: None, by, since: Timestamp::now() };
        self.change_drains(by, Some(drain), |old| old.cause <= DrainCause::Admin)?;
        self.end_jobs_if_down();
        Ok(())
    }

    /// A full disk, or a health check that still fails, drains the node again.
    pub fn resume(&mut self, by: Uid) -> Result<()> {
        self.change_drains(by, None, |_| true)
    }

    pub fn lift_lasting_drains(&mut self, by: Timestamp) -> Result<()> {
        self.change_drains(own_uid(), None, |drain| {
            !drain.cause.clears_itself() && drain.since <= by
        })
    }

    /// Without a reason, ends that drain.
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
            // That one cannot wait for room, and the next daemon would find it again.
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
        self.notify_change();
        Ok(())
    }

    /// Repeated, since a supervisor may have missed it.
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

    /// Acts on what is new in a supervisor's report, so that an admin's `resume` stands.
    pub(super) fn handle_report(&mut self, report: &Report) -> Result<()> {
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

    /// Drains the node while the state disk is full, and then fails.
    pub(super) fn check_disk(&mut self) -> Result<()> {
        let (room, size) =
            self.state_dir.room().map_err(Error::unavailable("measure the state disk"))?;
        // Twice as much ends the drain, so that it does not flap.
        let least = MIN_ROOM.0.min(size.0 / 16) << u8::from(self.has_drain(DrainCause::FullDisk));
        let reason = (room.0 < least)
            .then(|| format!("the state disk is full ({})", self.config.state_dir.display()));
        self.set_own_drain(DrainCause::FullDisk, None, reason.clone())?;
        reason.map_or(Ok(()), |reason| {
            Err(Error::Unavailable(format!("{reason}, so the node takes no job")))
        })
    }

    /// Takes a health check's result.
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
            self.notify_change();
        }
        Ok(())
    }
}
