//! One job's parts, and the operations that span several of them.

use std::time::{Duration, Instant};

use nix::sys::signal;

use super::containers::Containers;
use super::context::Context;
use super::gpu_monitor::Monitor;
use super::idleness::Idleness;
use super::isolation::Isolation;
use super::limits::Limits;
use super::link::Link;
use super::mps::Mps;
use super::notices::Notices;
use super::plan::Plan;
use super::readings::Readings;
use super::signals::{Signals, TermReason};
use super::steps::{PendingSteps, Step, Steps};
use super::suspension::Suspension;
use super::terminal_notices::{TerminalNotices, tell_terminals};
use super::tmpdir::Tmpdir;
use super::verdict::Failure;
use super::warning::{DelayedEnding, Warning};
use crate::fence::{Fence, Scope};
use crate::launch::HelperProcess;
use jobfence_sys::{self as sys, Channel};
use jobfence_types::{Cause, Efficiency, Reading, State, StepId, Usage, Verdict};

/// For reports that are sent unasked, several of which come with each step.
const COUNTERS_LIFETIME: Duration = Duration::from_millis(500);

pub struct Job {
    pub cx: Context,
    pub link: Link,
    pub steps: Steps,
    pub pending_steps: PendingSteps,
    pub containers: Containers,
    pub limits: Limits,
    pub gpus: Option<Monitor>,
    pub mps: Mps,
    pub isolation: Isolation,
    pub tmpdir: Option<Tmpdir>,
    pub signals: Signals,
    pub suspension: Suspension,
    pub warning: Warning,
    pub terminal_notices: TerminalNotices,
    pub idleness: Idleness,
    pub readings: Readings,
    pub notices: Notices,
    /// What the job's start is waiting for, for the report's reason.
    pub preparing: &'static str,
    /// Set once the verdict is decided. It is copied to the report only when teardown is complete.
    pub verdict: Option<Verdict>,
    counters_read_at: Instant,
}

impl Job {
    pub fn new(plan: Plan, client: Option<Channel>, link: Link) -> Self {
        let Plan { report, fence: plan, run, cleanup, .. } = plan;
        let now = Instant::now();
        let first_step = if run.has_main_step { StepId(1) } else { StepId::FIRST_UNASSIGNED };
        let main = run.has_main_step.then(|| Steps::with_main(report.name.clone(), client));
        let mut fence = if cleanup.is_some() { Fence::abandoned(plan) } else { Fence::new(plan) };
        fence.set_borrowed(&report.borrowed_cgroups);
        let plan = &fence.plan;
        Self {
            link,
            containers: Containers::default(),
            steps: main.unwrap_or_default(),
            pending_steps: PendingSteps::new(first_step),
            limits: Limits::new(plan, now),
            gpus: (!plan.gpus.is_empty() && cleanup.is_none())
                .then(|| Monitor::new(run.rules.gpu.clone(), plan, now)),
            mps: Mps::default(),
            isolation: Isolation::default(),
            tmpdir: None,
            signals: Signals::default(),
            suspension: Suspension::default(),
            warning: Warning::default(),
            terminal_notices: TerminalNotices::default(),
            idleness: Idleness::default(),
            readings: Readings::default(),
            notices: Notices::default(),
            preparing: "its fence is being built",
            verdict: None,
            counters_read_at: now,
            cx: Context::new(report, run, fence),
        }
    }

    /// Sends SIGTERM, and starts the grace period.
    pub fn terminate(&mut self, failure: &Failure, why: &str) -> anyhow::Result<()> {
        let now = Instant::now();
        if self.steps.is_ending() {
            self.steps.ending.leftovers_due = Some(now);
            self.steps.main_mut().into_iter().for_each(|main| main.leftovers.is_cut_short = true);
            return Ok(());
        }
        self.cx.clock.resume(now);
        self.cx.freeze.throttled_until = None;
        // Record any earlier OOM kill first, since the first failure decides the verdict.
        self.check_oom()?;
        self.steps.advance_launches(&self.cx);
        self.steps.record_failure(failure);
        if self.steps.is_starting() {
            // No grace period: nothing has run yet, and a session leader might fork after the SIGTERM.
            self.steps.begin_grace(Duration::ZERO);
            if self.cx.report.verdict.state == State::Pending {
                self.enter(State::Completing, format!("{why}; its Prolog is left to finish"));
            }
            return Ok(());
        }
        self.containers.tell_why(&mut self.cx, &mut self.steps);
        self.containers.send_term(&self.cx)?;
        let grace = self.cx.run.kill_wait;
        if matches!(
            failure,
            Failure::TimeLimit(_) | Failure::Ordered(Cause::Preemption | Cause::Idle, _)
        ) {
            let text = format!("{why}; what still runs in {grace} is killed");
            tell_terminals(&self.cx, &self.steps, Scope::Job, None, &text)?;
        }
        self.send_term(Scope::Job, TermReason::Ending)?;
        self.steps.begin_grace(grace.0);
        self.enter(
            State::Completing,
            format!("{why}; it has had SIGTERM, and gets SIGKILL after {grace}"),
        );
        Ok(())
    }

    /// Like `terminate`, but a job with `--signal` first gets that warning, and its lead time.
    pub fn terminate_after_warning(&mut self, cause: Cause, reason: String) -> anyhow::Result<()> {
        if self.warning.delayed.is_some() {
            return Ok(());
        }
        let failure = Failure::Ordered(cause, reason.clone());
        let Some(lead) = Warning::lead(&self.cx, &self.steps) else {
            return self.terminate(&failure, &reason);
        };
        self.check_oom()?;
        // The verdict is decided now: a job that saves its state and exits 0 has not done all of its work.
        self.steps.main_mut().into_iter().for_each(|main| main.fail(&failure));
        self.warning.send(
            &self.cx,
            &mut self.steps,
            &format!("{lead} before it was to be ended"),
        )?;
        let news =
            format!("{reason}; it has had its --signal warning, and gets SIGTERM after {lead}");
        self.tell_user(format!("jobfence: {news}\n"));
        self.enter(State::Completing, news);
        self.warning.delayed = Some(DelayedEnding { due: Instant::now() + lead.0, cause, reason });
        Ok(())
    }

    /// Ends one step. `notice` is for its stderr, unless it is already being ended.
    pub fn end_step(
        &mut self,
        id: StepId,
        failure: &Failure,
        notice: Option<String>,
        with_grace: bool,
    ) -> anyhow::Result<()> {
        // Record any earlier OOM kill and exit first, since those decide the verdict.
        self.check_oom()?;
        self.reap()?;
        let is_job_ending = self.steps.is_ending();
        let Some(step) = self.steps.get(id) else { return Ok(()) };
        let is_news = !is_job_ending && step.kill_at.is_none();
        notice.filter(|_| is_news).into_iter().for_each(|text| step.tell(text));
        step.fail(failure);
        let grace = if with_grace { self.cx.run.kill_wait.0 } else { Duration::ZERO };
        step.set_kill_deadline(Instant::now() + grace);
        if with_grace && is_news {
            self.send_term(Scope::Step(id), TermReason::Ending)
        } else {
            Ok(())
        }
    }

    pub fn advance_plugins(&mut self) {
        let (is_ending, mut has_changed) = (self.steps.is_ending(), false);
        for step in &mut self.steps.live {
            let advanced = step.advance_plugins(&mut self.cx, is_ending);
            self.cx.note_failure(advanced.map(|changed| has_changed |= changed));
        }
        if has_changed {
            self.publish();
        }
    }

    pub fn send_term(&mut self, scope: Scope, reason: TermReason) -> anyhow::Result<()> {
        self.signals.send_term(&self.cx, &self.steps, scope, reason)
    }

    pub fn check_oom(&mut self) -> anyhow::Result<()> {
        self.limits.check_oom(&self.cx, &mut self.steps)
    }

    pub fn watch_gpus(&mut self, now: Instant) -> anyhow::Result<()> {
        let Some(gpus) = &mut self.gpus else { return Ok(()) };
        gpus.poll(now);
        self.cx.fence.helpers.extend(gpus.watcher);
        if let Some(held) = gpus.held(now) {
            let cards = u32::try_from(self.cx.fence.plan.gpus.len()).unwrap_or(u32::MAX);
            // The watcher sums over the job's cards, so a step with only some of them gets no figure.
            let all = self.cx.fence.plan.slices.len().max(self.cx.fence.plan.gpus.len());
            let has_gpus = |step: &&mut Step| {
                !step.tasks.is_empty()
                    && step.limits.gpus.as_ref().is_none_or(|own| own.len() >= all)
            };
            let meters =
                self.steps.live.iter_mut().filter(has_gpus).flat_map(|step| &mut step.meter);
            meters.for_each(|meter| meter.count_gpus(held, gpus.busy, cards));
        }
        let has_new_fault = gpus.faults.len() > self.cx.report.gpu_faults.len();
        if let Some(reason) = gpus.fatal.clone() {
            self.terminate(&Failure::Gpu(reason.clone()), &reason)?;
        }
        if has_new_fault {
            self.publish();
        }
        Ok(())
    }

    pub fn reap(&mut self) -> anyhow::Result<()> {
        if self.limits.oom.is_some() {
            self.steps.live.iter_mut().for_each(Step::remember_names);
        }
        // Bounded, so that a job that creates orphans endlessly cannot starve the timers.
        for _ in 0..256 {
            let Some(pid) = sys::ended_child()? else { return Ok(()) };
            let is_metered = self.steps.live.iter().any(|step| {
                step.meter.is_some() && step.tasks.iter().any(|task| task.unreaped() == Some(pid))
            });
            let transferred = if is_metered { crate::fence::syscall_io(pid) } else { (0, 0) };
            let Some(child) = sys::reap(Some(pid))? else { continue };
            // Read launch progress first: a session leader sends the command's pid before either can be reaped.
            self.steps.advance_launches(&self.cx);
            self.steps.live.iter_mut().for_each(|step| step.claim(&child, transferred));
            self.helpers().for_each(|helper| helper.claim(&child));
            self.cx.fence.mps_daemon.take_if(|daemon| *daemon == child.pid);
            if let Some(gpus) = &mut self.gpus {
                gpus.watcher.take_if(|watcher| *watcher == child.pid);
            }
            // Count an init's usage, since it is that of the orphans that it reaped.
            let was_init = self.isolation.init.take_if(|init| *init == child.pid).is_some()
                && self.cx.report.requested.isolate_pids;
            if !self.cx.fence.helpers.remove(&child.pid) || was_init {
                self.limits.meter.count_reaped(&child);
            }
        }
        Ok(signal::raise(signal::SIGCHLD)?)
    }

    pub fn helpers(&mut self) -> impl Iterator<Item = &mut HelperProcess> {
        let measuring =
            self.tmpdir.as_mut().and_then(|tmpdir| tmpdir.watch.as_mut()?.helper.as_mut());
        self.cx
            .helpers_mut()
            .chain(measuring)
            .chain(&mut self.mps.daemon)
            .chain(self.steps.live.iter_mut().flat_map(Step::helpers_mut))
    }

    /// Sets the job's state and reason, and notifies the daemon if they changed.
    pub fn enter(&mut self, state: State, reason: impl Into<String>) {
        let verdict = Verdict::ongoing(state, reason);
        if verdict != self.cx.report.verdict {
            self.cx.report.verdict = verdict;
            self.publish();
        }
    }

    pub fn publish(&mut self) {
        let updated = self.update_report(COUNTERS_LIFETIME);
        self.cx.note_failure(updated);
        self.list_steps();
        self.link.publish(&self.cx.report);
    }

    pub fn list_steps(&mut self) {
        if self.verdict.is_none() {
            self.cx.report.steps = self.steps.list(&self.cx.report);
        }
    }

    pub fn update_usage(&mut self) -> anyhow::Result<()> {
        self.update_report(Duration::ZERO)
    }

    /// The kernel's counters take a file for each process, and are read only if those in the report are this old.
    fn update_report(&mut self, max_age: Duration) -> anyhow::Result<()> {
        if self.verdict.is_some() || !self.cx.fence.can_be_read() {
            return Ok(());
        }
        let now = Instant::now();
        let seconds = |time: Duration| time.as_millis() as f64 / 1e3;
        let launch_cpu_seconds = self.cx.report.usage.launch_cpu_seconds;
        let mut read = Ok(());
        if now >= self.counters_read_at + max_age {
            let usage = self.limits.meter.usage(&self.cx.fence);
            read = usage.map(|usage| self.cx.report.usage = Usage { launch_cpu_seconds, ..usage });
            self.counters_read_at = now;
        }
        let usage = &mut self.cx.report.usage;
        usage.elapsed_seconds = seconds(self.cx.clock.elapsed(now));
        usage.suspended_seconds = seconds(self.cx.clock.paused(now));
        self.tmpdir.iter().flat_map(|tmpdir| &tmpdir.watch).for_each(|watch| watch.describe(usage));
        usage.oom_kills = self.limits.oom.as_ref().map_or(0, |oom| oom.kills);
        usage.gpu = self.gpus.as_ref().map(|gpus| gpus.usage(now));
        self.cx.report.efficiency = Efficiency::of(usage, &self.cx.report.requested);
        if let Some(gpus) = &self.gpus {
            self.cx.report.gpu_faults.clone_from(&gpus.faults);
            gpus.notes.iter().for_each(|note| self.cx.report.note(note));
        }
        if let Some(logins) = &mut self.limits.logins {
            self.cx.report.logins = Some(Box::new(logins.report(&self.cx.fence)?));
        }
        self.mps.note_failures(&mut self.cx.report);
        if self.limits.meter.strayed {
            self.cx.report.note("the job moved threads off its CPUs, and they were put back");
        }
        Ok(read?)
    }

    /// Sends the daemon a usage sample, if it wants them.
    pub fn send_reading(&mut self, now: Instant) {
        if !self.readings.are_wanted || self.link.daemon.is_none() {
            return;
        }
        if !self.readings.has_sent_one() {
            // Send the report too, so that the daemon gets the launch timings.
            self.publish();
        }
        if self.link.is_polled() && self.cx.report.is_read_on_demand() {
            return self.readings.skip(now);
        }
        let sent =
            self.readings.send(&self.cx, &mut self.limits, self.gpus.as_ref(), &mut self.link, now);
        self.cx.note_failure(sent);
    }

    pub fn take_reading(&mut self) -> anyhow::Result<Reading> {
        let is_running =
            self.steps.is_open && self.verdict.is_none() && self.cx.fence.can_be_read();
        anyhow::ensure!(is_running, "it is not running");
        self.readings.answer(&self.cx, &mut self.limits, self.gpus.as_ref(), Instant::now())
    }

    pub fn tell_user(&mut self, text: String) {
        self.notices.tell(&mut self.cx, self.steps.main(), text);
    }
}
