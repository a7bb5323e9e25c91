//! Handles the daemon's requests. The daemon has already authorized the caller.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::SndBufForce;
use nix::unistd::Pid;

use super::life::Job;
use super::protocol::VERSION;
use super::step::Step;
use super::verdict::Failure;
use super::{Envelope, Reply, SupervisorRequest};
use crate::fence::Scope;
use jobfence_sys as sys;
use jobfence_sys::Channel;
use jobfence_types::{Report, Signal, State, Steps};

/// A daemon that stalls in the middle of a request can block the supervisor's timers for this long.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(1);
const ON_REQUEST: &str = "sent on request";
const FREEZE_TIMEOUT: Duration = Duration::from_secs(3);

impl Job {
    /// Handles one request. Only a fence failure is an error: a bad or refused request does not affect the job.
    pub(super) fn take_request(&mut self) -> anyhow::Result<()> {
        let Some(Ok((stream, _))) = self.link.listener.as_ref().map(|listener| listener.accept())
        else {
            return Ok(());
        };
        let Ok((mut daemon, descriptor)) = open_request_channel(&stream) else { return Ok(()) };
        let mut measured = None;
        let done = match daemon.receive() {
            Ok(Envelope {
                version: VERSION,
                request: SupervisorRequest::Watch { readings, is_current },
            }) => {
                self.readings.begin(readings);
                stream.set_nonblocking(true)?;
                if self.report.requested.assigned {
                    // Make room for a report with many steps. If this fails, the daemon only reconnects more often.
                    setsockopt(&stream, SndBufForce, &(4 << 20)).unwrap_or_default();
                }
                self.link.watcher = Some(daemon);
                if !is_current {
                    self.publish();
                }
                return Ok(());
            }
            Ok(Envelope {
                version: VERSION,
                request: SupervisorRequest::Cancel { reason, by },
            }) => {
                (self.report.requeue, self.report.requeue_mode) = (Some(false), None);
                self.report.cancelled_by = self.report.cancelled_by.or(by);
                self.terminate(&Failure::Cancel(reason.clone()), &reason)?;
                self.publish();
                Ok(())
            }
            Ok(Envelope { version: VERSION, request: SupervisorRequest::Fail { reason } }) => {
                self.terminate(&Failure::Fault(reason.clone()), &reason)?;
                Ok(())
            }
            Ok(Envelope { version: VERSION, request: SupervisorRequest::SetCpus { cpus } }) => {
                self.report
                    .allocation
                    .iter_mut()
                    .for_each(|allocation| allocation.cpus = cpus.clone());
                self.fence.plan.cpus = Some(cpus);
                return Ok(self.fence.pin(true).map(drop)?);
            }
            Ok(Envelope {
                version: VERSION,
                request: SupervisorRequest::End { cause, reason, with_grace, notices },
            }) => {
                self.end_assigned(cause, reason, with_grace, notices)?;
                Ok(())
            }
            Ok(Envelope { version: VERSION, request: SupervisorRequest::Measure { step } }) => {
                self.measure_set(step).map(|tasks| measured = Some((step, tasks)))
            }
            Ok(Envelope { version: VERSION, request }) => {
                self.apply_request_once(request, descriptor)
            }
            Ok(Envelope { version, .. }) => {
                Err(anyhow::anyhow!("its supervisor speaks version {VERSION}, not {version}"))
            }
            Err(error) => {
                Err(anyhow::anyhow!("its supervisor did not understand the request: {error}"))
            }
        };
        let reply = done.and_then(|()| self.update_usage()).map_or_else(
            |error| Reply::Refused(format!("{error:#}")),
            |()| {
                self.list_steps();
                let mut report = Box::new(self.report.clone());
                for step in &mut report.steps {
                    if let Some((_, tasks)) = measured.take_if(|(id, _)| *id == step.id) {
                        step.tasks = Some(tasks);
                    }
                }
                if self.main.is_starting() && !self.is_ending() {
                    let doing = match &self.main.launched {
                        launch if launch.task_pid.is_some() => "its TaskProlog is running",
                        launch if launch.is_under_way() => {
                            "it looks up its user, and opens its files"
                        }
                        _ => self.preparing,
                    };
                    report.verdict.reason = format!("the job is starting: {doing}");
                }
                Reply::Done(report)
            },
        );
        daemon.offer(&reply);
        Ok(())
    }

    fn apply_request_once(
        &mut self,
        request: SupervisorRequest,
        descriptor: Option<OwnedFd>,
    ) -> anyhow::Result<()> {
        let key = request.key().cloned();
        if key.as_ref().is_some_and(|key| self.report.has_applied(key)) {
            return Ok(());
        }
        self.apply_request(request, descriptor).map(|()| self.report.mark_applied(key))
    }

    fn apply_request(
        &mut self,
        request: SupervisorRequest,
        descriptor: Option<OwnedFd>,
    ) -> anyhow::Result<()> {
        match request {
            SupervisorRequest::Watch { .. }
            | SupervisorRequest::Report
            | SupervisorRequest::Cancel { .. }
            | SupervisorRequest::Fail { .. }
            | SupervisorRequest::End { .. }
            | SupervisorRequest::Measure { .. }
            | SupervisorRequest::SetCpus { .. } => Ok(()),
            SupervisorRequest::StartTasks { set, keep } => self.queue_set(set, keep),
            SupervisorRequest::SignalTasks { step, signal, reach } => {
                self.signal_set(step, signal, reach)
            }
            SupervisorRequest::EndTasks { step, cause, reason, notice, with_grace } => {
                self.end_set(step, &Failure::Ordered(cause, reason), notice, with_grace)
            }
            SupervisorRequest::Tell { step, text } => {
                self.write_to_step_stderr(step, text);
                Ok(())
            }
            SupervisorRequest::Adopt { pid } => {
                self.check_is_open()?;
                self.fence.adopt(Pid::from_raw(pid))
            }
            SupervisorRequest::Signal { signal, all, .. } => {
                ensure!(!self.main.is_starting(), "it is still starting");
                if all {
                    return self.signal_all(Scope::Job, signal);
                }
                self.signal_tasks(|_| true, signal, ON_REQUEST)
            }
            SupervisorRequest::SignalSteps { steps, signal, all, .. } => {
                self.signal_steps(steps, signal, all)
            }
            SupervisorRequest::Requeue { requeue_mode, reason, .. } => {
                ensure!(
                    self.report.requeue != Some(false),
                    "it may not run again: it is in the foreground, was cancelled, or has --no-requeue"
                );
                self.report.requeue_mode = Some(requeue_mode);
                self.terminate(&Failure::Cancel(reason.clone()), &reason)?;
                self.publish();
                Ok(())
            }
            SupervisorRequest::Relabel { name, comment } => {
                let Report { name: own_name, queue, .. } = &mut self.report;
                name.into_iter().for_each(|name| *own_name = name);
                queue.comment = comment.or(queue.comment.take()).filter(|text| !text.is_empty());
                self.publish();
                Ok(())
            }
            SupervisorRequest::Suspend { by_admin } => {
                self.suspend()?;
                self.suspended_by_admin |= by_admin;
                Ok(())
            }
            SupervisorRequest::Resume { by_admin } => {
                ensure!(
                    by_admin || !self.suspended_by_admin,
                    "root suspended it, so only root may resume it"
                );
                self.suspended_by_admin = false;
                ensure!(!self.is_ending(), "it is ending");
                let paused_for = self.clock.resume(Instant::now());
                self.steps_mut().for_each(|step| step.defer_launch(paused_for));
                self.update_freezer()?;
                self.enter(State::Running, "the job is running");
                Ok(())
            }
            SupervisorRequest::SetTimeLimit { limit, may_raise } => {
                ensure!(!self.is_ending(), "it is ending");
                let raises = limit.is_longer_than(self.time_limit());
                ensure!(
                    may_raise || !raises,
                    "only root may raise its time limit of {}",
                    self.time_limit()
                );
                self.warned &= !raises;
                self.report.requested.time_limit_seconds = limit.as_seconds();
                self.publish();
                Ok(())
            }
            SupervisorRequest::StartStep { spec, terminal } => {
                let client = Channel::untrusted(
                    descriptor.context("the request came without a client")?.into(),
                )?;
                self.queue_step(spec, terminal, client);
                Ok(())
            }
        }
    }

    fn signal_steps(&mut self, steps: Steps, signal: Signal, all: bool) -> anyhow::Result<()> {
        ensure!(!self.main.is_starting(), "it is still starting");
        let has_script = self.run.command.script.is_some();
        let is_script = |step: &Step| step.is_main() && has_script;
        let is_meant = |step: &Step| match steps {
            Steps::Main => step.is_main(),
            Steps::Further => !is_script(step),
            Steps::One(id) => step.id == id,
        };
        if let Steps::One(id) = steps {
            ensure!(self.steps().any(|step| step.id == id), "it has no running step {id}");
        }
        if !all && ![Signal::STOP, Signal::CONT].contains(&signal) {
            return self.signal_tasks(is_meant, signal, ON_REQUEST);
        }
        if all {
            let scopes =
                Vec::from_iter(self.steps().filter(|it| is_meant(it)).map(Step::own_scope));
            return scopes.into_iter().try_for_each(|scope| self.signal_all(scope, signal));
        }
        let mut meant = self.steps().filter(|step| is_meant(step));
        Ok(meant.try_for_each(|step| step.signal_main(!is_script(step), signal))?)
    }

    fn suspend(&mut self) -> anyhow::Result<()> {
        ensure!(!self.is_ending(), "it is ending");
        ensure!(
            self.steps().all(|step| step.role.is_some() || !step.is_starting()),
            "it is still starting"
        );
        let asked_at = Instant::now();
        self.fence.set_frozen(true)?;
        if !self.fence.wait_until_frozen(FREEZE_TIMEOUT)? {
            self.update_freezer()?;
            bail!("a process is in uninterruptible I/O and does not freeze; the job runs on");
        }
        self.clock.pause(asked_at);
        self.enter(State::Suspended, "the job is frozen, and its clock is stopped");
        Ok(())
    }
}

fn open_request_channel(stream: &UnixStream) -> io::Result<(Channel, Option<OwnedFd>)> {
    stream.set_read_timeout(Some(DAEMON_TIMEOUT))?;
    stream.set_write_timeout(Some(DAEMON_TIMEOUT))?;
    let descriptor = sys::receive_with_descriptors(stream.as_fd())?.pop();
    Ok((Channel::new(stream.try_clone()?), descriptor))
}
