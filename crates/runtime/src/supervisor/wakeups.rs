//! Polls the job's event sources, and dispatches their events.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use nix::sys::signal;

use super::life::Job;
use super::signalling::TermReason;
use super::step::Step;
use super::verdict::Failure;
use crate::fence::OomWatch;
use crate::launch::{HelperProcess, NamespaceHelper};
use crate::supervisor::gpu_monitor::Monitor;
use jobfence_sys::{self as sys, wait_for};
use jobfence_types::{Signal, StepId};

#[derive(Clone, Copy)]
enum Source {
    Signals,
    Requests,
    Oom,
    Launch,
    Helpers,
    NamespaceHelper,
    Gpus,
    Client(StepId, Option<u32>),
}

impl Job {
    pub fn wait(&mut self, timeout: Duration) -> anyhow::Result<()> {
        let mut sources: Vec<(Source, (BorrowedFd, PollFlags))> = Vec::new();
        // Clients come first, so that a Ctrl-C is recorded before the exit that it causes.
        for step in self.steps() {
            let wanted =
                if step.launched.is_under_way() { PollFlags::empty() } else { PollFlags::POLLIN };
            sources.extend(
                step.client
                    .as_ref()
                    .map(|client| (Source::Client(step.id, step.task()), (client.as_fd(), wanted))),
            );
            sources.extend(
                step.launched.notifier().map(|fd| (Source::Launch, (fd, PollFlags::POLLIN))),
            );
        }
        sources.push((Source::Signals, (self.signals.as_fd(), PollFlags::POLLIN)));
        sources.extend(
            self.oom.as_ref().map(|oom| (Source::Oom, (oom.notifier(), PollFlags::POLLPRI))),
        );
        sources.extend(
            self.link
                .listener
                .as_ref()
                .map(|listener| (Source::Requests, (listener.as_fd(), PollFlags::POLLIN))),
        );
        let readings = self.gpus.as_ref().and_then(Monitor::notifier);
        sources.extend(readings.map(|fd| (Source::Gpus, (fd, PollFlags::POLLIN))));
        let words = self
            .helper
            .iter()
            .chain(&self.mps)
            .chain(self.sets.iter().filter_map(|set| set.relay.as_ref()))
            .chain(self.steps().filter_map(Step::epilog_helper))
            .filter_map(HelperProcess::notifier);
        sources.extend(self.namespace_helper.as_ref().map(|namespace_helper| {
            (Source::NamespaceHelper, (namespace_helper.notifier(), PollFlags::empty()))
        }));
        sources.extend(words.map(|fd| (Source::Helpers, (fd, PollFlags::POLLIN))));
        let (sources, descriptors): (Vec<_>, Vec<_>) = sources.into_iter().unzip();
        let ready = wait_for(&descriptors, timeout)?;
        for (source, _) in sources.into_iter().zip(ready).filter(|(_, ready)| *ready) {
            match source {
                Source::Client(id, task) => self.handle_client_input(id, task)?,
                Source::Signals => self.take_signals()?,
                Source::Oom => self.check_oom()?,
                Source::Requests => self.take_request()?,
                Source::Gpus => self.gpus.iter_mut().for_each(|gpus| gpus.read(Instant::now())),
                Source::Helpers => self.helpers().for_each(HelperProcess::read),
                Source::NamespaceHelper => {
                    self.namespace_setup = self.namespace_helper.take().map(NamespaceHelper::finish)
                }
                Source::Launch => {}
            }
        }
        self.advance_launches();
        Ok(())
    }

    pub fn advance_launches(&mut self) {
        let now = (!self.clock.is_paused()).then(Instant::now);
        self.steps_mut().for_each(|step| step.advance_launch(now));
    }

    fn handle_client_input(&mut self, id: StepId, task: Option<u32>) -> anyhow::Result<()> {
        let grace = self.run.kill_wait;
        let is_meant = |step: &&mut Step| (step.id, step.task()) == (id, task);
        let mut signals = Vec::new();
        let step = self.steps_mut().find(is_meant);
        let is_lost = step.is_some_and(|step| !step.handle_client_input(&mut signals));
        signals.into_iter().try_for_each(|signal| self.pass_on(id, task, signal))?;
        let Some(step) = self.steps_mut().find(is_meant).filter(|step| is_lost && !step.has_run())
        else {
            return Ok(());
        };
        // A task that is still starting notices the lost client itself, and reports a better reason.
        if step
            .role
            .as_ref()
            .is_some_and(|role| !role.needs_client || step.launched.task_pid.is_none())
        {
            return Ok(());
        }
        let why = "the job was cancelled because its client went away";
        if step.is_main() {
            return self.terminate(&Failure::Cancel(why.to_owned()), why);
        }
        step.record_failure(Failure::Cancel(why.replace("job", "step")));
        step.begin_grace(Instant::now(), grace.0);
        let scope = step.scope();
        self.send_term(scope, TermReason::Ending)
    }

    fn take_signals(&mut self) -> anyhow::Result<()> {
        while let Some(info) = self.signals.read_signal()? {
            let signal = Signal(info.ssi_signo.cast_signed());
            if signal.is_interrupt() {
                let why = format!("the job's supervisor got {signal}, as when the node shuts down");
                self.terminate(&Failure::Fault(why.clone()), &why)?;
            }
        }
        self.reap()
    }

    pub fn reap(&mut self) -> anyhow::Result<()> {
        if self.oom.is_some() {
            self.steps_mut().for_each(Step::remember_name);
        }
        // Bounded, so that a job that creates orphans endlessly cannot starve the timers.
        for _ in 0..256 {
            let Some(child) = sys::reap(None)? else { return Ok(()) };
            // Read launch progress first: a session leader sends the command's pid before either can be reaped.
            self.advance_launches();
            let task = self
                .steps_mut()
                .filter_map(|step| step.claim(&child).then(|| (step.id, step.task())))
                .last();
            if let Some((id, Some(task))) = task {
                self.set(id).into_iter().for_each(|set| set.meter.count_reaped(task, &child));
            }
            self.helpers().for_each(|helper| helper.claim(&child));
            self.fence.mps_daemon.take_if(|daemon| *daemon == child.pid);
            if let Some(gpus) = &mut self.gpus {
                gpus.watcher.take_if(|watcher| *watcher == child.pid);
            }
            // Count an init's usage, since it is that of the orphans that it reaped.
            let was_init = self.init.take_if(|init| *init == child.pid).is_some()
                && self.report.requested.isolate_pids;
            if !self.fence.helpers.remove(&child.pid) || was_init {
                self.meter.count_reaped(&child);
            }
        }
        Ok(signal::raise(signal::SIGCHLD)?)
    }

    pub fn check_oom(&mut self) -> anyhow::Result<()> {
        let Some(oom) = &mut self.oom else { return Ok(()) };
        if !oom.refresh(&self.fence)? {
            if oom.is_at_limit {
                self.meter.sample_at_limit(&self.fence)?;
            }
            return Ok(());
        }
        // Sample now, while memory use is still close to what it was at the OOM kill.
        self.meter.sample(&self.fence)?;
        for step in [&mut self.main].into_iter().chain(&mut self.others) {
            if step.role.is_none()
                && !step.is_held_open
                && let Some(kill) = oom.kill_in(&self.fence, step.id)?
            {
                step.record_failure(Failure::Oom(kill));
            }
        }
        let mut failures = Vec::new();
        for set in &self.sets {
            let id = set.whole.id;
            failures.extend(match (oom.kill_in(&self.fence, id)?, set.memory) {
                (Some(kill), Some(limit)) if OomWatch::has_hit_step_limit(&self.fence, id)? => {
                    Some((id, Failure::StepMemory(kill.victim, limit)))
                }
                (kill, _) => kill.map(|kill| (id, Failure::Oom(kill))),
            });
        }
        failures.iter().for_each(|(id, failure)| self.record_memory_kill(*id, failure));
        Ok(())
    }
}
