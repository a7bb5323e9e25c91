//! Suspends and resumes the job.

use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};

use super::context::Context;
use super::steps::Steps;

const FREEZE_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Suspension {
    is_by_admin: bool,
    /// While the job is freezing: when that was requested, and whether by an admin.
    request: Option<(Instant, bool)>,
}

impl Suspension {
    /// Starts to freeze the job. `poll` gives the result.
    pub fn begin(&mut self, cx: &mut Context, steps: &Steps, by_admin: bool) -> anyhow::Result<()> {
        ensure!(!steps.is_ending(), "it is ending");
        let holds_up_client = steps.live.iter().any(|it| it.client.is_some() && it.is_launching());
        ensure!(!(steps.is_starting() || holds_up_client), "it is still starting");
        let asked_at = Instant::now();
        cx.fence.set_frozen(true)?;
        (self.request, cx.freeze.is_being_suspended) = (Some((asked_at, by_admin)), true);
        Ok(())
    }

    /// The result of `begin`, once there is one. After an error the job runs on.
    pub fn poll(&mut self, cx: &mut Context, steps: &Steps) -> Option<anyhow::Result<()>> {
        let (asked_at, by_admin) = self.request?;
        let result = match cx.fence.is_frozen() {
            _ if steps.is_ending() => Err(anyhow!("it is ending")),
            Ok(true) => Ok(()),
            Ok(false) if asked_at.elapsed() < FREEZE_TIMEOUT => {
                cx.wake_at(Instant::now() + POLL_INTERVAL);
                return None;
            }
            Ok(false) => Err(anyhow!(
                "a process is in uninterruptible I/O and does not freeze; the job runs on"
            )),
            Err(error) => Err(error.into()),
        };
        (self.request, cx.freeze.is_being_suspended) = (None, false);
        if result.is_err() {
            return Some(cx.update_freezer().and(result));
        }
        cx.clock.pause(asked_at);
        self.is_by_admin |= by_admin;
        Some(result)
    }

    pub fn resume(
        &mut self,
        cx: &mut Context,
        steps: &mut Steps,
        by_admin: bool,
    ) -> anyhow::Result<()> {
        ensure!(by_admin || !self.is_by_admin, "root suspended it, so only root may resume it");
        self.is_by_admin = false;
        ensure!(!steps.is_ending(), "it is ending");
        let paused_for = cx.clock.resume(Instant::now());
        let tasks = steps.live.iter_mut().flat_map(|step| &mut step.tasks);
        tasks.for_each(|task| task.defer_launch(paused_for));
        cx.update_freezer()
    }
}
