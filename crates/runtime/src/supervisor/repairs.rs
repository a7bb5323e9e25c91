//! Puts back the limits that were changed from outside.
//!
//! A write to a cgroup's file raises a signal, and the daemon looks for what raises none, for all jobs at once.
//! Without one of these, the limits are polled.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use nix::sys::signal::Signal;

use super::context::Context;
use super::steps::{Step, Steps};
use jobfence_sys as sys;
use jobfence_types::StepId;

/// Also the least time between two checks, since the kernel's own counters raise the signal too.
pub const REPAIR_EVERY: Duration = Duration::from_secs(5);
pub const CGROUP_CHANGED: Signal = Signal::SIGIO;

pub struct Repairs {
    checked_at: Instant,
    /// Set while nothing has changed since the last check.
    watch: Option<Watch>,
}

struct Watch {
    _cgroups: Vec<File>,
    steps: Vec<StepId>,
}

fn running(steps: &Steps) -> impl Iterator<Item = &Step> {
    steps.live.iter().filter(|step| !step.tasks.is_empty())
}

impl Repairs {
    pub fn new(now: Instant) -> Self {
        Self { checked_at: now, watch: None }
    }

    pub fn request_check(&mut self) {
        self.watch = None;
    }

    pub fn due(&self, steps: &Steps) -> Option<Instant> {
        let covers_all = |watch: &Watch| running(steps).all(|step| watch.steps.contains(&step.id));
        (!self.watch.as_ref().is_some_and(covers_all)).then_some(self.checked_at + REPAIR_EVERY)
    }

    /// Checks the limits, if that is due. Returns a message for each that it has put back.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        steps: &Steps,
        daemon_polls: bool,
        now: Instant,
    ) -> anyhow::Result<Vec<String>> {
        // No signal says that a disk has been added.
        let may_rest = daemon_polls && cx.fence.plan.request.io.is_empty();
        self.watch.take_if(|_| !may_rest);
        if self.due(steps).is_none_or(|due| now < due) {
            return Ok(Vec::new());
        }
        let steps = Vec::from_iter(running(steps).map(|step| step.fence()));
        let watch = || {
            let cgroups = cx.fence.open_limited(&steps).ok()?;
            cgroups
                .iter()
                .try_for_each(|cgroup| sys::signal_next_change(cgroup, CGROUP_CHANGED))
                .ok()?;
            Some(Watch { _cgroups: cgroups, steps: steps.iter().map(|step| step.id).collect() })
        };
        // Watch first, so that no change falls between the check and the watch.
        (self.checked_at, self.watch) = (now, may_rest.then(watch).flatten());
        cx.fence.repair(&steps).context("the fence was changed, and cannot be fixed")
    }
}
