//! The supervisor's state for one job, and its main loop.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::sys::signal::{self, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::Link;
use super::clock::Clock;
use super::disk_watch::DiskWatch;
use super::idleness::Idleness;
use super::pending_steps::PendingStep;
use super::plan::{Plan, Run};
use super::readings::Readings;
use super::signalling::{Delivery, TermReason};
use super::step::Step;
use super::task_set::{Relay, Set};
use super::verdict::Failure;
use crate::fence::{Breach, Fence, JobDirectory, Meter, OomWatch, Scope, Throttle};
use crate::launch::{HelperProcess, LaunchError, NamespaceHelper, NamespaceSetup, Namespaces};
use crate::supervisor::gpu_monitor::Monitor;
use jobfence_sys::{self as sys, Channel, SignalScope};
use jobfence_types::{Cause, Report, Signal, State, StepId, StepReport, Verdict};

/// Poll interval for processes that are expected to exit. SIGCHLD usually arrives first.
pub(super) const RECHECK: Duration = Duration::from_millis(100);
const REPAIR_EVERY: Duration = Duration::from_secs(5);
/// Ended steps beyond this many drop out of the report.
const STEPS_KEPT: usize = 32;

pub(super) struct Job {
    pub report: Report,
    pub run: Run,
    pub fence: Fence,
    pub link: Link,
    pub clock: Clock,
    pub main: Step,
    pub others: Vec<Step>,
    /// Additional steps that are waiting for free CPUs or GPUs of the job.
    pub pending_steps: Vec<PendingStep>,
    pub sets: Vec<Set>,
    pub relay: Relay,
    /// Steps to keep in the report after they end, since the controller has not yet seen their result.
    pub awaited: Vec<StepId>,
    /// Whether the controller ended the job normally, with no failure cause.
    pub is_released: bool,
    /// Whether the controller ended the job with no grace period.
    pub is_killed_at_once: bool,
    /// Processes killed for memory since the job was last within its limit.
    pub memory_victims: Vec<Pid>,
    /// Whether the job's namespaces and GPU share have been set up.
    pub is_set_up: bool,
    pub next_step: StepId,
    pub warned: bool,
    pub idleness: Idleness,
    pub readings: Readings,
    pub suspended_by_admin: bool,
    pub ended_steps: Vec<StepReport>,
    pub signals: SignalFd,
    pub meter: Meter,
    pub gpus: Option<Monitor>,
    /// Set while the namespaces are being created. `namespace_setup` then holds the reply until it is taken.
    pub namespace_helper: Option<NamespaceHelper>,
    pub namespace_setup: Option<Result<NamespaceSetup, LaunchError>>,
    /// The namespace helper's pid, until it is reaped. In a PID namespace it lives as long as the job.
    pub init: Option<Pid>,
    pub namespaces: Option<Namespaces>,
    pub signal_scope: Option<SignalScope>,
    pub deliveries: Vec<Delivery>,
    /// The user's groups as the namespace helper found them, which saves the main step a second lookup.
    pub fresh_groups: Vec<u32>,
    /// Default `TMPDIR`, for a step that has not chosen one.
    pub tmpdir: PathBuf,
    pub directory: Option<JobDirectory>,
    pub disk_watch: Option<DiskWatch>,
    /// The current startup phase, for the report's reason.
    pub preparing: &'static str,
    /// Set once the verdict is decided. It is copied to the report only when teardown is complete.
    pub verdict: Option<Verdict>,
    /// When to kill the command's leftover processes, even if its TaskEpilog is still running.
    pub leftovers_due: Option<Instant>,
    repair_due: Instant,
    /// The share's MPS daemon.
    pub mps: Option<HelperProcess>,
    pub relies_on_mps: bool,
    pub mps_is_unresponsive: bool,
    /// The helper process that is currently being waited for.
    pub helper: Option<HelperProcess>,
    pub oom: Option<OomWatch>,
    pub throttle: Option<Throttle>,
    throttled_until: Option<Instant>,
}

pub(super) fn run_job(
    mut plan: Plan,
    client: Option<Channel>,
    link: Link,
    relay: Relay,
) -> anyhow::Result<()> {
    let cleanup = plan.cleanup.clone();
    let earlier = plan.report.verdict.clone();
    if cleanup.is_some() {
        plan.report.verdict = Verdict::ongoing(State::Completing, "the job is being cleaned up");
    }
    let mut job = Job::new(plan, client, link, relay)?;
    let lived = match cleanup {
        Some(reason) => job.take_over(reason, earlier),
        None => job.begin().and_then(|()| job.supervise()),
    };
    if let Err(error) = lived {
        job.record_failure(&Failure::Fault(format!("{error:#}")));
    }
    job.end();
    Ok(())
}

impl Job {
    fn new(plan: Plan, client: Option<Channel>, link: Link, relay: Relay) -> anyhow::Result<Self> {
        let Plan { report, fence: plan, run, cleanup, .. } = plan;
        // An ignored SIGCHLD, which we may have inherited, would discard exit statuses.
        sys::reset_signal(Signal(libc::SIGCHLD))?;
        let wanted: SigSet = [signal::SIGCHLD, signal::SIGTERM, signal::SIGINT, signal::SIGHUP]
            .into_iter()
            .collect();
        // Block all signals, since a program may signal its parent to say that it is ready.
        SigSet::all().thread_block()?;
        nix::sys::prctl::set_child_subreaper(true)?;
        let now = Instant::now();
        Ok(Self {
            main: Step::unstarted(StepId::MAIN, report.name.clone(), client),
            others: Vec::new(),
            pending_steps: Vec::new(),
            sets: Vec::new(),
            relay,
            awaited: Vec::new(),
            is_released: false,
            is_killed_at_once: false,
            memory_victims: Vec::new(),
            is_set_up: false,
            ended_steps: Vec::new(),
            next_step: if report.requested.assigned { StepId::FIRST_UNASSIGNED } else { StepId(1) },
            warned: false,
            idleness: Idleness::default(),
            readings: Readings::default(),
            suspended_by_admin: false,
            clock: Clock::default(),
            signals: SignalFd::with_flags(&wanted, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?,
            meter: Meter::new(&plan, now),
            gpus: (!plan.gpus.is_empty() && cleanup.is_none())
                .then(|| Monitor::new(run.rules.gpu.clone(), &plan, now)),
            namespace_helper: None,
            namespace_setup: None,
            init: None,
            namespaces: None,
            signal_scope: None,
            deliveries: Vec::new(),
            fresh_groups: Vec::new(),
            tmpdir: "/tmp".into(),
            directory: None,
            disk_watch: None,
            preparing: "its fence is being built",
            verdict: None,
            leftovers_due: None,
            repair_due: now + REPAIR_EVERY,
            mps: None,
            relies_on_mps: false,
            mps_is_unresponsive: false,
            helper: None,
            oom: None,
            throttle: plan.watched_quota().map(|share| Throttle::new(share, now)),
            throttled_until: None,
            fence: if cleanup.is_some() { Fence::abandoned(plan) } else { Fence::new(plan) },
            report,
            run,
            link,
        })
    }

    /// The main loop. Returns when all of the job's remaining processes must be killed.
    fn supervise(&mut self) -> anyhow::Result<()> {
        let mut is_launched = false;
        loop {
            self.start_sets()?;
            let now = Instant::now();
            if !self.main.is_starting() && !std::mem::replace(&mut is_launched, true) {
                self.clock.start(now);
                self.measure_launch()?;
                self.meter.delay_first_sample(&self.fence, now);
            }
            self.keep_time(now)?;
            self.advance_deliveries(now)?;
            self.watch_gpus(now)?;
            let on_gpu =
                self.gpus.as_mut().map(|gpus| gpus.charge(&self.fence)).transpose()?.flatten();
            if let Some(breach) = self.measure(now)?.or(on_gpu) {
                self.record_failure(&Failure::Breach(breach));
                return Ok(());
            }
            if let Some(failure) = self.watch_disk(now, now >= self.repair_due)? {
                self.record_failure(&failure);
                return Ok(());
            }
            self.watch_idleness(now)?;
            self.send_due_reading(now);
            self.repair_limits(now)?;
            if self.main.is_over() && self.main.kill_at.is_none() {
                self.clock.stop(now);
            }
            // During a grace period, TaskEpilogs start only after the SIGKILL, which would otherwise hit them too.
            self.advance_task_epilogs(now, self.main.kill_at.is_none())?;
            self.bound_leftovers(now)?;
            self.finish_other_steps(now)?;
            self.start_pending_steps();
            self.finish_sets(now)?;
            match self.main.kill_at {
                // The grace period covers all processes: a shell dies at once, while its child saves its work.
                Some(_) if self.main.is_over() && self.fence.is_empty(Scope::Job)? => return Ok(()),
                Some(kill_at) if now >= kill_at => {
                    let had_grace = !self.main.launched.is_under_way();
                    self.main.expired_grace = had_grace.then_some(self.run.kill_wait);
                    let grace = self.main.expired_grace.filter(|_| !self.is_killed_at_once);
                    self.others
                        .iter_mut()
                        .filter(|step| step.role.is_some() && !step.is_over())
                        .for_each(|task| task.expired_grace = grace);
                    return Ok(());
                }
                _ => {}
            }
            let has_exited = self.main.is_over() && self.main.kill_at.is_none();
            if has_exited && !self.main.awaits_epilog() && self.drain_leftovers(0, now)? {
                self.note_missed_limit();
                return Ok(());
            }
            self.wait(self.next_deadline(now).saturating_duration_since(Instant::now()))?;
        }
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        [&self.main].into_iter().chain(&self.others)
    }

    pub fn steps_mut(&mut self) -> impl Iterator<Item = &mut Step> {
        [&mut self.main].into_iter().chain(&mut self.others)
    }

    pub fn record_failure(&mut self, failure: &Failure) {
        self.steps_mut()
            .filter(|step| step.role.is_none())
            .for_each(|step| step.record_failure(failure.clone()));
        self.set_ids().into_iter().for_each(|id| self.fail_task_set(id, failure));
    }

    pub fn set_ids(&self) -> Vec<StepId> {
        self.sets.iter().map(|set| set.whole.id).collect()
    }

    pub fn is_ending(&self) -> bool {
        self.main.kill_at.is_some() || self.main.has_run()
    }

    /// Sends SIGTERM, and starts the grace period.
    pub fn terminate(&mut self, failure: &Failure, why: &str) -> anyhow::Result<()> {
        let now = Instant::now();
        if self.is_ending() {
            self.leftovers_due = Some(now);
            self.main.leftovers.is_cut_short = true;
            return Ok(());
        }
        self.clock.resume(now);
        self.throttled_until = None;
        // Record any earlier OOM kill first, since the first failure decides the verdict.
        self.check_oom()?;
        self.advance_launches();
        self.record_failure(failure);
        if self.main.is_starting() {
            // No grace period: nothing has run yet, and a session leader might fork after the SIGTERM.
            self.main.begin_grace(now, Duration::ZERO);
            if self.report.verdict.state == State::Pending {
                self.enter(State::Completing, format!("{why}; its Prolog is left to finish"));
            }
            return Ok(());
        }
        self.send_term(Scope::Job, TermReason::Ending)?;
        let grace = self.run.kill_wait;
        self.main.begin_grace(now, grace.0);
        self.enter(
            State::Completing,
            format!("{why}; it has had SIGTERM, and gets SIGKILL after {grace}"),
        );
        Ok(())
    }

    pub fn update_freezer(&self) -> anyhow::Result<()> {
        let is_held = self.disk_watch.as_ref().is_some_and(DiskWatch::holds_job);
        Ok(self
            .fence
            .set_frozen(self.clock.is_paused() || self.throttled_until.is_some() || is_held)?)
    }

    fn measure(&mut self, now: Instant) -> anyhow::Result<Option<Breach>> {
        if self.throttled_until.take_if(|until| now >= *until).is_some() {
            self.update_freezer()?;
        }
        // Also sample at each limit repair, so that an idle job wakes us once for both.
        if now < self.meter.due.min(self.repair_due) || self.main.has_nothing_to_measure() {
            return Ok(None);
        }
        let cpu_before = self.meter.cpu;
        let mut breach = self.meter.sample(&self.fence)?;
        let kills_one = self.report.requested.follows_slurm() && !self.fence.plan.kill_all_on_oom;
        if kills_one && self.meter.cpu > cpu_before {
            breach = self.enforce_step_memory(breach)?;
        }
        if let Some(throttle) = self.throttle.as_mut().filter(|_| self.throttled_until.is_none()) {
            self.throttled_until = throttle.hold_until(now, self.meter.cpu);
            if self.throttled_until.is_some() {
                self.update_freezer()?;
            }
        }
        Ok(breach)
    }

    fn repair_limits(&mut self, now: Instant) -> anyhow::Result<()> {
        if now < self.repair_due {
            return Ok(());
        }
        self.repair_due = now + REPAIR_EVERY;
        for repair in self.fence.repair().context("the fence was changed, and cannot be fixed")? {
            self.report.limits_repaired = self.report.limits_repaired.saturating_add(1);
            self.report.note(repair);
            self.publish();
        }
        Ok(())
    }

    pub fn watch_gpus(&mut self, now: Instant) -> anyhow::Result<()> {
        let Some(gpus) = &mut self.gpus else { return Ok(()) };
        gpus.poll(now);
        self.fence.helpers.extend(gpus.watcher);
        let has_new_fault = gpus.faults.len() > self.report.gpu_faults.len();
        if let Some(reason) = gpus.fatal.clone() {
            self.terminate(&Failure::Gpu(reason.clone()), &reason)?;
        }
        if has_new_fault {
            self.publish();
        }
        Ok(())
    }

    pub fn finish_other_steps(&mut self, now: Instant) -> anyhow::Result<()> {
        let mut is_measured = false;
        // Steps that start while we wait for MPS are added at the end, so the indices hold.
        for index in (0..self.others.len()).rev() {
            let step = &mut self.others[index];
            let has_time = step.kill_at.is_none_or(|kill_at| now < kill_at);
            let goes_on = if step.is_over() { step.awaits_epilog() } else { has_time };
            if goes_on || self.lingers(index, now)? {
                continue;
            }
            let step = &mut self.others[index];
            if step.role.is_some() && step.is_over() {
                self.check_oom()?;
                if !std::mem::replace(&mut is_measured, true) {
                    self.update_usage()?;
                }
                let task = self.others.remove(index);
                self.finish_task(task);
                continue;
            }
            if !step.is_being_killed {
                // Ending MPS clients is slow and no limit is checked meanwhile, so defer it if this pass is late.
                if now.elapsed() > RECHECK {
                    continue;
                }
                step.is_being_killed = true;
                self.end_mps_clients(self.others[index].scope());
            }
            let step = &self.others[index];
            if step.awaits_epilog() || !(step.is_over() && self.fence.is_empty(step.scope())?) {
                self.fence.kill(step.scope())?;
                step.kill_strays()?;
                continue;
            }
            self.check_oom()?;
            self.update_usage()?;
            let mut step = self.others.remove(index);
            self.fence.remove(step.scope())?;
            let ended = step.judge(&mut self.report);
            let is_for_the_log = ended.verdict.cause != Some(Cause::Exit);
            self.note_ended(ended);
            self.list_steps();
            if is_for_the_log {
                self.publish();
            }
            step.tell_client(&self.report);
        }
        Ok(())
    }

    /// Whether an additional step's command has ended, but its leftover processes are still in their grace period.
    fn lingers(&mut self, index: usize, now: Instant) -> anyhow::Result<bool> {
        let step = &self.others[index];
        if !step.is_over() || step.is_being_killed {
            return Ok(false);
        }
        let is_task = step.role.is_some();
        let is_last = self.others.iter().filter(|other| other.id == step.id).count() == 1;
        Ok(match step.kill_at.or(self.main.kill_at) {
            // For a task, the step as a whole tracks the grace period.
            Some(kill_at) => !is_task && now < kill_at && !self.fence.is_empty(step.scope())?,
            None => is_last && !self.drain_leftovers(index + 1, now)?,
        })
    }

    pub fn note_ended(&mut self, ended: StepReport) {
        if ended.verdict.state == State::OutOfMemory && ended.id != StepId::MAIN {
            self.report
                .note(format!("step {} ran out of memory: {}", ended.id, ended.verdict.reason));
        }
        self.ended_steps.push(ended);
        let mut surplus = self.ended_steps.len().saturating_sub(STEPS_KEPT);
        self.ended_steps.retain(|step| {
            let stays = surplus == 0 || step.id == StepId::MAIN || self.awaited.contains(&step.id);
            surplus = surplus.saturating_sub(1);
            stays
        });
    }

    fn next_deadline(&self, now: Instant) -> Instant {
        let expects_exits = self.steps().any(|step| step.is_over() || step.kill_at.is_some())
            || self.sets.iter().any(|set| {
                set.emptied_at.is_some() || set.whole.kill_at.is_some() || set.relay_due.is_some()
            });
        let sample = (!self.main.has_nothing_to_measure()).then_some(self.meter.due);
        let own = [
            self.warning_due(),
            self.idleness_due(),
            self.limit_due().map(|(due, _)| due),
            sample,
            self.throttled_until,
            self.disk_watch.as_ref().map(|watch| watch.due),
            self.gpus.as_ref().map(|gpus| gpus.due),
            expects_exits.then(|| now + RECHECK),
        ];
        let steps = self.steps().flat_map(|step| {
            [
                step.launch_deadline().filter(|_| !self.clock.is_paused()),
                step.kill_at.filter(|at| *at > now),
            ]
        });
        // `repair_due` keeps the timeout short, which matters: the kernel lets a poll overrun by 0.1 % of it.
        let deliveries = self.deliveries.iter().map(|delivery| delivery.due(now));
        own.into_iter().chain(steps).chain(deliveries).flatten().fold(self.repair_due, Instant::min)
    }
}
