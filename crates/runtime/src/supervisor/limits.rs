//! Watches the job's memory, processes and CPU quota, and attributes OOM kills to steps.

use std::time::Instant;

use nix::unistd::Pid;

use super::context::Context;
use super::repairs::Repairs;
use super::steps::{Stage, Steps};
use super::verdict::Failure;
use crate::fence::{Breach, FencePlan, Meter, OomWatch, Process, StepMeter, Throttle};

/// A job that is still over its memory limit after this many kills is growing too fast, and is ended.
const MAX_MEMORY_VICTIMS: usize = 2;

pub struct Limits {
    pub meter: Meter,
    /// Set once the job has adopted a login.
    pub logins: Option<StepMeter>,
    pub oom: Option<OomWatch>,
    pub throttle: Option<Throttle>,
    pub repairs: Repairs,
    /// Processes killed for memory since the job was last within its limit.
    memory_victims: Vec<Pid>,
}

impl Limits {
    pub fn new(plan: &FencePlan, now: Instant) -> Self {
        Self {
            meter: Meter::new(plan, now),
            logins: None,
            oom: None,
            throttle: plan.watched_quota().map(|share| Throttle::new(share, now)),
            repairs: Repairs::new(now),
            memory_victims: Vec::new(),
        }
    }

    /// Takes a sample if one is due. Returns a breach if the job must be killed.
    pub fn measure(
        &mut self,
        cx: &mut Context,
        steps: &mut Steps,
        now: Instant,
    ) -> anyhow::Result<Option<Breach>> {
        if cx.freeze.throttled_until.take_if(|until| now >= *until).is_some() {
            cx.update_freezer()?;
        }
        if now < self.meter.due || steps.has_nothing_to_measure() {
            return Ok(None);
        }
        let cpu_before = self.meter.cpu;
        let mut breach = self.meter.sample(&cx.fence)?;
        let mut meters = steps.live.iter().flat_map(|step| &step.meter).chain(&self.logins);
        let is_behind = meters.any(|meter| meter.is_behind);
        // A breach can come with no new CPU time, since the kernel counts a running process's only at each tick.
        if breach.is_some() || is_behind || self.meter.cpu > cpu_before {
            self.logins.iter_mut().try_for_each(|meter| meter.sample(&cx.fence, None).map(drop))?;
            breach = self.enforce_memory(cx, steps, breach)?;
        }
        if let Some(throttle) =
            self.throttle.as_mut().filter(|_| cx.freeze.throttled_until.is_none())
        {
            cx.freeze.throttled_until = throttle.hold_until(now, self.meter.cpu);
            if cx.freeze.throttled_until.is_some() {
                cx.update_freezer()?;
            }
        }
        Ok(breach)
    }

    pub fn check_oom(&mut self, cx: &Context, steps: &mut Steps) -> anyhow::Result<()> {
        let Some(oom) = &mut self.oom else { return Ok(()) };
        if !oom.refresh(&cx.fence)? {
            if oom.is_at_limit {
                self.meter.sample_at_limit(&cx.fence)?;
            }
            return Ok(());
        }
        // Sample now, while memory use is still close to what it was at the OOM kill.
        self.meter.sample(&cx.fence)?;
        for step in &mut steps.live {
            let Some(kill) = oom.kill_in(&cx.fence, step.id)? else { continue };
            step.record_memory_kill(&match step.limits.memory {
                Some(limit) if OomWatch::has_hit_step_limit(&cx.fence, step.id)? => {
                    Failure::StepMemory(kill.victim, limit)
                }
                _ => Failure::Oom(kill),
            });
        }
        Ok(())
    }

    /// Where the kernel does not enforce memory limits, imitates the OOM killer: kills only the largest process.
    /// Returns a breach only if it must end the whole job.
    fn enforce_memory(
        &mut self,
        cx: &mut Context,
        steps: &mut Steps,
        breach: Option<Breach>,
    ) -> anyhow::Result<Option<Breach>> {
        let mut kills = Vec::new();
        for step in &mut steps.live {
            let has_processes = !matches!(step.stage, Stage::Waiting(_) | Stage::Cleared);
            let Some(meter) = step.meter.as_mut().filter(|_| has_processes) else { continue };
            let limit = step.limits.memory;
            if let Some((largest, limit)) = meter.sample(&cx.fence, limit)?.zip(limit) {
                kills.push((largest.clone(), Failure::StepMemory(Some(largest), limit)));
            }
        }
        let loses_one = cx.run.handling.loses_largest_process && !cx.fence.plan.kill_all_on_oom;
        match breach {
            Some(Breach::Memory { largest, held }) if loses_one => {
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
            .try_for_each(|(victim, failure)| kill_for_memory(cx, steps, &victim, &failure))?;
        Ok(None)
    }
}

fn kill_for_memory(
    cx: &mut Context,
    steps: &mut Steps,
    victim: &Process,
    failure: &Failure,
) -> anyhow::Result<()> {
    let mut owner = None;
    for step in &mut steps.live {
        if owner.is_none() && cx.fence.members(step.scope())?.contains(&victim.pid) {
            owner = Some(step);
        }
    }
    match owner {
        Some(step) => step.record_memory_kill(failure),
        None => cx
            .report
            .note(format!("{victim}, which is in no step, was killed at the job's memory limit")),
    }
    Ok(cx.fence.kill_one(victim.pid)?)
}
