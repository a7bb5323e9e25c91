//! A job from its fence to its verdict.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::sys::signal::{self, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::Link;
use super::clock::Clock;
use super::plan::Run;
use super::share;
use super::step::Step;
use super::verdict::Trouble;
use crate::fence::{Breach, Fence, FencePlan, Meter, OomWatch, Process, Scope, Throttle};
use crate::gpu::Monitor;
use crate::job::{Report, Signal, Span, State, StepId, StepReport, TimeLimit};
use crate::launch::{Channel, Errand};
use crate::{config, sys};

/// After this long, a process that SIGKILL has not ended is named in the report.
const KILL_PATIENCE: Duration = Duration::from_secs(5);
/// How soon to look again at processes that are expected to go. SIGCHLD usually comes first.
const RECHECK: Duration = Duration::from_millis(100);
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
    pub next_step: StepId,
    pub warned: bool,
    pub suspended_by_admin: bool,
    pub ended_steps: Vec<StepReport>,
    pub signals: SignalFd,
    pub meter: Meter,
    pub gpus: Option<Monitor>,
    pub gpu_config: config::Gpu,
    /// The share's MPS daemon.
    pub mps: Option<Errand>,
    pub relies_on_mps: bool,
    pub mps_is_deaf: bool,
    /// The one that is being waited for.
    pub errand: Option<Errand>,
    pub oom: Option<OomWatch>,
    throttle: Option<Throttle>,
    throttled_until: Option<Instant>,
}

pub(super) fn live(
    report: Report,
    plan: FencePlan,
    gpu_config: config::Gpu,
    run: Run,
    client: Option<Channel>,
    link: Link,
) -> anyhow::Result<()> {
    let mut job = Job::new(report, plan, gpu_config, run, client, link)?;
    if let Err(error) = job.begin().and_then(|()| job.supervise()) {
        job.suffer(&Trouble::Fault(format!("{error:#}")));
    }
    job.sweep();
    job.conclude();
    Ok(())
}

impl Job {
    fn new(
        report: Report,
        plan: FencePlan,
        gpu_config: config::Gpu,
        run: Run,
        client: Option<Channel>,
        link: Link,
    ) -> anyhow::Result<Self> {
        // An ignored SIGCHLD, which we may have inherited, would discard exit statuses.
        sys::reset_signal(Signal(libc::SIGCHLD))?;
        let wanted: SigSet = [signal::SIGCHLD, signal::SIGTERM, signal::SIGINT, signal::SIGHUP]
            .into_iter()
            .collect();
        // All of them, since a program may signal its parent to say that it is ready.
        SigSet::all().thread_block()?;
        nix::sys::prctl::set_child_subreaper(true)?;
        let now = Instant::now();
        Ok(Self {
            main: Step::unstarted(StepId::MAIN, report.name.clone(), client),
            others: Vec::new(),
            ended_steps: Vec::new(),
            next_step: StepId(1),
            warned: false,
            suspended_by_admin: false,
            clock: Clock::default(),
            signals: SignalFd::with_flags(&wanted, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?,
            meter: Meter::new(&plan, now),
            gpus: (!plan.gpus.is_empty()).then(|| Monitor::new(gpu_config.clone(), &plan, now)),
            gpu_config,
            mps: None,
            relies_on_mps: false,
            mps_is_deaf: false,
            errand: None,
            oom: None,
            throttle: plan.watched_quota().map(|share| Throttle::new(share, now)),
            throttled_until: None,
            fence: Fence::new(plan),
            report,
            run,
            link,
        })
    }

    /// No instruction of the job runs before its whole fence stands.
    fn begin(&mut self) -> anyhow::Result<()> {
        self.link.outcome.iter().try_for_each(super::OutcomeFile::mark_begun)?;
        self.fence
            .build()
            .map_err(|error| anyhow::anyhow!("the fence could not be built: {error}"))?;
        self.oom = OomWatch::open(&self.fence)?;
        self.prepare_share()?;
        if self.is_ending() {
            return Ok(());
        }
        let (name, command, client) =
            (self.report.name.clone(), self.run.command.clone(), self.main.client.take());
        self.main = Step::start(
            StepId::MAIN,
            name,
            command,
            client,
            self.run.terminal,
            &mut self.fence,
            &self.report,
        );
        Ok(())
    }

    /// Returns when nothing of the job has a right to go on.
    fn supervise(&mut self) -> anyhow::Result<()> {
        loop {
            let now = Instant::now();
            if !self.main.is_starting() {
                self.clock.start(now);
            }
            self.keep_time(now)?;
            self.watch_gpus(now)?;
            let on_gpu =
                self.gpus.as_mut().map(|gpus| gpus.charge(&self.fence)).transpose()?.flatten();
            if let Some(breach) = self.measure(now)?.or(on_gpu) {
                self.suffer(&Trouble::Breach(breach));
                return Ok(());
            }
            self.finish_other_steps(now)?;
            match self.main.kill_at {
                // The grace is every process's: a shell dies at once, while its child saves its work.
                Some(_) if self.main.is_over() && self.fence.is_empty(Scope::Job)? => return Ok(()),
                Some(kill_at) if now >= kill_at => {
                    let had_grace = !self.main.launched.is_under_way();
                    self.main.spent_grace = had_grace.then_some(self.run.kill_wait);
                    return Ok(());
                }
                None if self.main.is_over() => return self.note_leftovers(),
                _ => {
                    self.wait(self.next_deadline(now).saturating_duration_since(Instant::now()))?
                }
            }
        }
    }

    /// Kills until nothing is left. An error cannot end this, as the job would still be there.
    fn sweep(&mut self) {
        let began = Instant::now();
        for step in self.steps_mut() {
            step.begin_grace(began, Duration::ZERO);
        }
        for step in &mut self.others {
            step.suffer(Trouble::Cancel("the step was killed when its job ended".to_owned()));
        }
        let lifted = self.fence.lift_throttles();
        self.note_failure(lifted.map_err(Into::into));
        self.end_mps_clients(Scope::Job);
        self.kill_all(Scope::Job);
        let stopped = self.stop_mps();
        self.note_failure(stopped);
        if self.fence.plan.mps.is_some() {
            self.kill_all(Scope::Mps);
        }
    }

    fn kill_all(&mut self, scope: Scope) {
        let began = Instant::now();
        loop {
            match self.kill_once(scope, began.elapsed()) {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => {
                    self.note_failure(Err(error));
                    std::thread::sleep(RECHECK);
                }
            }
        }
    }

    fn kill_once(&mut self, scope: Scope, so_far: Duration) -> anyhow::Result<bool> {
        self.reap()?;
        if self.steps().all(Step::is_over) && self.fence.is_empty(scope)? {
            return Ok(true);
        }
        self.fence.kill(scope)?;
        self.steps().try_for_each(Step::kill_strays)?;
        if so_far >= KILL_PATIENCE
            && let Some(pid) = self.fence.members(scope)?.first()
        {
            self.enter(
                State::Completing,
                format!(
                    "{} has not yet died of SIGKILL, so the job keeps its resources",
                    Process::of(*pid)
                ),
            );
        }
        self.wait((so_far / 2).clamp(Duration::from_millis(2), Duration::from_secs(1)))?;
        Ok(false)
    }

    fn conclude(mut self) {
        let finished = self.gpus.as_mut().map_or(Ok(()), Monitor::finish);
        self.note_failure(finished.map_err(Into::into));
        if let Some(fault) = self.gpus.as_ref().and_then(|gpus| gpus.faults.first()) {
            self.suffer(&Trouble::Gpu(fault.reason.clone()));
        }
        // The counters go with the cgroup, so they are read first.
        let read = self.reap().and_then(|()| self.check_oom()).and_then(|()| self.update_usage());
        if self.main.launched.pid.is_some() {
            self.note_failure(read);
        }
        self.note_unseen_excess();
        let mut steps = std::mem::take(&mut self.others);
        self.ended_steps.extend(steps.iter_mut().map(|step| step.judge(&mut self.report)));
        let main = self.main.judge(&mut self.report);
        let cleared = share::clear_up(&self.fence, &self.gpu_config);
        self.note_failure(cleared);
        let removed = self.fence.remove(Scope::Job);
        self.note_failure(removed.map_err(Into::into));
        self.report.verdict = main.verdict.clone();
        self.report.steps = [main].into_iter().chain(self.ended_steps).collect();
        self.report.steps.sort_by_key(|step| step.id);
        self.report.ended_at = Some(Timestamp::now());
        self.link.conclude(&mut self.report);
        for step in steps.into_iter().chain([self.main]) {
            step.tell_client(&self.report);
        }
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        [&self.main].into_iter().chain(&self.others)
    }

    pub fn steps_mut(&mut self) -> impl Iterator<Item = &mut Step> {
        [&mut self.main].into_iter().chain(&mut self.others)
    }

    fn suffer(&mut self, trouble: &Trouble) {
        self.steps_mut().for_each(|step| step.suffer(trouble.clone()));
    }

    pub fn is_ending(&self) -> bool {
        self.main.kill_at.is_some() || self.main.has_run()
    }

    /// Sends SIGTERM to every process, and starts the grace.
    pub fn terminate(&mut self, trouble: &Trouble, why: &str) -> anyhow::Result<()> {
        if self.is_ending() {
            return Ok(());
        }
        let now = Instant::now();
        self.clock.resume(now);
        self.throttled_until = None;
        // A kill that came before must be on record before this is.
        self.check_oom()?;
        self.advance_launches();
        self.suffer(trouble);
        if self.main.is_starting() {
            // Nothing has run that could use a grace, and a leader may fork after the signal.
            self.main.begin_grace(now, Duration::ZERO);
            return Ok(());
        }
        self.signal_all(Scope::Job, &[Signal::TERM, Signal::CONT])?;
        let grace = self.run.kill_wait;
        self.main.begin_grace(now, grace.0);
        self.enter(
            State::Completing,
            format!("{why}; it has had SIGTERM, and gets SIGKILL after {grace}"),
        );
        Ok(())
    }

    pub fn signal_all(&self, scope: Scope, signals: &[Signal]) -> anyhow::Result<()> {
        let sent = self.fence.signal_frozen(scope, signals);
        if self.fence.stands() {
            self.settle_freezer()?;
        }
        Ok(sent?)
    }

    pub fn settle_freezer(&self) -> anyhow::Result<()> {
        Ok(self.fence.set_frozen(self.clock.is_paused() || self.throttled_until.is_some())?)
    }

    pub fn time_limit(&self) -> TimeLimit {
        TimeLimit::from_seconds(self.report.requested.time_limit_seconds)
    }

    fn warning_due(&self) -> Option<Instant> {
        let lead = self.run.warning.filter(|_| !self.warned && !self.is_ending())?.before;
        self.clock.reaches(self.time_limit().0?.0.checked_sub(lead.0).filter(|at| !at.is_zero())?)
    }

    fn limit_due(&self) -> Option<(Instant, Span)> {
        let limit = self.time_limit().0.filter(|_| !self.is_ending())?;
        Some((self.clock.reaches(limit.0)?, limit))
    }

    fn keep_time(&mut self, now: Instant) -> anyhow::Result<()> {
        if let Some(warning) =
            self.run.warning.filter(|_| self.warning_due().is_some_and(|due| now >= due))
        {
            self.warned = true;
            // As in Slurm, a script's shell is warned only on request, since it would die of it.
            let main =
                (warning.batch_only || self.run.command.script.is_none()).then_some(&self.main);
            let others = self.others.iter().filter(|_| !warning.batch_only);
            main.into_iter()
                .chain(others)
                .try_for_each(|step| step.signal_main(false, warning.signal))?;
        }
        match self.limit_due() {
            Some((due, limit)) if now >= due => {
                self.terminate(&Trouble::TimeLimit(limit), "the job reached its time limit")
            }
            _ => Ok(()),
        }
    }

    fn measure(&mut self, now: Instant) -> anyhow::Result<Option<Breach>> {
        if self.throttled_until.take_if(|until| now >= *until).is_some() {
            self.settle_freezer()?;
        }
        // Until the launch is over, the child is a copy of us and not the job.
        if now < self.meter.due || self.main.launched.is_under_way() {
            return Ok(None);
        }
        let breach = self.meter.sample(&self.fence)?;
        if let Some(throttle) = self.throttle.as_mut().filter(|_| self.throttled_until.is_none()) {
            self.throttled_until = throttle.hold_until(now, self.meter.cpu);
            if self.throttled_until.is_some() {
                self.settle_freezer()?;
            }
        }
        Ok(breach)
    }

    pub fn watch_gpus(&mut self, now: Instant) -> anyhow::Result<()> {
        let Some(gpus) = &mut self.gpus else { return Ok(()) };
        gpus.tend(now);
        self.fence.helpers.extend(gpus.watcher);
        match gpus.faults.first().map(|fault| fault.reason.clone()) {
            Some(reason) => self.terminate(&Trouble::Gpu(reason.clone()), &reason),
            None => Ok(()),
        }
    }

    fn finish_other_steps(&mut self, now: Instant) -> anyhow::Result<()> {
        // Steps that start while we wait for MPS are added at the end, so the indices hold.
        for index in (0..self.others.len()).rev() {
            let step = &mut self.others[index];
            if !step.is_over() && step.kill_at.is_none_or(|kill_at| now < kill_at) {
                continue;
            }
            if !step.is_doomed {
                // That takes time, in which no limit is watched.
                if now.elapsed() > RECHECK {
                    continue;
                }
                step.is_doomed = true;
                self.end_mps_clients(self.others[index].scope());
            }
            let step = &self.others[index];
            if !(step.is_over() && self.fence.is_empty(step.scope())?) {
                self.fence.kill(step.scope())?;
                step.kill_strays()?;
                continue;
            }
            self.check_oom()?;
            self.update_usage()?;
            let mut step = self.others.remove(index);
            self.fence.remove(step.scope())?;
            let ended = step.judge(&mut self.report);
            if ended.verdict.state == State::OutOfMemory {
                self.report
                    .note(format!("step {} ran out of memory: {}", ended.id, ended.verdict.reason));
            }
            self.ended_steps.push(ended);
            self.ended_steps.drain(..self.ended_steps.len().saturating_sub(STEPS_KEPT));
            self.list_steps();
            step.tell_client(&self.report);
        }
        Ok(())
    }

    fn next_deadline(&self, now: Instant) -> Instant {
        let expects_exits = self.steps().any(|step| step.is_over() || step.kill_at.is_some());
        let sample = (!self.main.launched.is_under_way()).then_some(self.meter.due);
        let own = [
            self.warning_due(),
            self.limit_due().map(|(due, _)| due),
            sample,
            self.throttled_until,
            self.gpus.as_ref().map(|gpus| gpus.due),
            expects_exits.then(|| now + RECHECK),
        ];
        let steps = self
            .steps()
            .flat_map(|step| [step.launch_deadline(), step.kill_at.filter(|at| *at > now)]);
        // The kernel lets a poll run late by a thousandth of its length.
        own.into_iter().chain(steps).flatten().fold(now + Duration::from_secs(5), Instant::min)
    }
}
