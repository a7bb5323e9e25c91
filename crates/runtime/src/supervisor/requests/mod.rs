//! Handles the daemon's requests. The daemon has already authorized the caller.

mod controller;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::SndBufForce;
use nix::unistd::Pid;

use super::job::Job;
use super::protocol::{Envelope, Reply, SupervisorRequest, UsageSample, VERSION};
use super::signals::{signal_all, signal_tasks};
use super::steps::Step;
use super::verdict::Failure;
use crate::fence::{Scope, StepMeter};
use jobfence_sys::{self as sys, Channel};
use jobfence_types::{Report, Signal, State, StepId, Steps, TasksReport};

/// A daemon that stalls in the middle of a request can block the supervisor's timers for this long.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(1);
const ON_REQUEST: &str = "sent on request";

/// Handles one request. Only a fence failure is an error: a bad or refused request does not affect the job.
pub fn take_request(job: &mut Job) -> anyhow::Result<()> {
    let Some(Ok((stream, _))) = job.link.listener.as_ref().map(|listener| listener.accept()) else {
        return Ok(());
    };
    let Ok((mut daemon, descriptor)) = open_request_channel(&stream) else { return Ok(()) };
    let mut measured = None;
    let done = match receive(&mut daemon) {
        Ok(request) if job.cx.report.requested.borrows_cgroups && request.needs_own_processes() => {
            Err(anyhow::anyhow!("its processes are in containers, which only their runtime steers"))
        }
        Ok(SupervisorRequest::Watch { readings, is_current, polls }) => {
            job.readings.begin(readings);
            stream.set_nonblocking(true)?;
            // Make room for a report with many steps. If this fails, the daemon only reconnects more often.
            setsockopt(&stream, SndBufForce, &(4 << 20)).unwrap_or_default();
            (job.link.daemon, job.link.daemon_polls) = (Some(daemon), polls);
            job.limits.repairs.request_check();
            if !is_current {
                job.publish();
            }
            return Ok(());
        }
        Ok(SupervisorRequest::CheckLimits) => {
            job.limits.repairs.request_check();
            return Ok(());
        }
        Ok(SupervisorRequest::Sample) => match job.take_reading() {
            Ok(reading) => {
                daemon.offer(&UsageSample { reading });
                return Ok(());
            }
            Err(error) => Err(error),
        },
        Ok(SupervisorRequest::Cancel { reason, by }) => {
            let report = &mut job.cx.report;
            (report.requeue, report.requeue_mode) = (Some(false), None);
            report.cancelled_by = report.cancelled_by.or(by);
            job.terminate(&Failure::Cancel(reason.clone()), &reason)?;
            job.publish();
            Ok(())
        }
        Ok(SupervisorRequest::Fail { reason }) => {
            job.terminate(&Failure::Fault(reason.clone()), &reason)?;
            Ok(())
        }
        Ok(SupervisorRequest::SetCpus { cpus }) => {
            job.cx
                .report
                .allocation
                .iter_mut()
                .for_each(|allocation| allocation.cpus = cpus.clone());
            return Ok(job.cx.fence.set_cpus(cpus)?);
        }
        Ok(SupervisorRequest::End { cause, reason, with_grace, notices }) => {
            controller::end_job(job, cause, reason, with_grace, notices)?;
            Ok(())
        }
        Ok(SupervisorRequest::Measure { step }) => {
            controller::measure(job, step).map(|tasks| measured = Some((step, tasks)))
        }
        Ok(SupervisorRequest::Suspend { .. }) if job.warning.delayed.is_some() => {
            Err(anyhow::anyhow!("it is ending"))
        }
        Ok(SupervisorRequest::Suspend { by_admin }) => {
            let begun = job.suspension.begin(&mut job.cx, &job.steps, by_admin);
            if begun.is_ok() {
                job.link.awaits_reply = Some(daemon);
                return Ok(());
            }
            begun
        }
        // The step starts only after this reply, whose usage nobody reads.
        Ok(
            request @ (SupervisorRequest::StartTasks { .. } | SupervisorRequest::StartStep { .. }),
        ) => {
            let done = apply_request(job, request, descriptor);
            daemon.offer(&reply(job, done, None));
            return Ok(());
        }
        Ok(request) => apply_request_once(job, request, descriptor),
        Err(error) => Err(error),
    };
    let done = done.and_then(|()| job.update_usage());
    daemon.offer(&reply(job, done, measured));
    Ok(())
}

/// Replies to a request to suspend, once the job has frozen or has failed to.
pub fn finish_suspending(job: &mut Job) {
    let Some(done) = job.suspension.poll(&mut job.cx, &job.steps) else { return };
    if done.is_ok() {
        job.enter(State::Suspended, "the job is frozen, and its clock is stopped");
    }
    if let Some(daemon) = job.link.awaits_reply.take() {
        let done = done.and_then(|()| job.update_usage());
        daemon.offer(&reply(job, done, None));
    }
}

fn receive(daemon: &mut Channel) -> anyhow::Result<SupervisorRequest> {
    match daemon.receive() {
        Ok(Envelope { version: VERSION, request }) => Ok(request),
        Ok(Envelope { version, .. }) => {
            bail!("its supervisor speaks version {VERSION}, not {version}")
        }
        Err(error) => bail!("its supervisor did not understand the request: {error}"),
    }
}

fn reply(
    job: &mut Job,
    done: anyhow::Result<()>,
    mut measured: Option<(StepId, TasksReport)>,
) -> Reply {
    if let Err(error) = done {
        return Reply::Refused(format!("{error:#}"));
    }
    job.list_steps();
    let mut report = Box::new(job.cx.report.clone());
    for step in &mut report.steps {
        if let Some((_, tasks)) = measured.take_if(|(id, _)| *id == step.id) {
            step.tasks = Some(tasks);
        }
    }
    if job.steps.is_starting() && !job.steps.is_ending() {
        let doing = match job.steps.main().filter(|main| main.is_launching()) {
            Some(main) if main.record.has_run => "its TaskProlog is running",
            Some(_) => "it looks up its user, and opens its files",
            None => job.preparing,
        };
        report.verdict.reason = format!("the job is starting: {doing}");
    }
    Reply::Done(report)
}

fn apply_request_once(
    job: &mut Job,
    request: SupervisorRequest,
    descriptor: Option<OwnedFd>,
) -> anyhow::Result<()> {
    let key = request.key().cloned();
    if key.as_ref().is_some_and(|key| job.cx.report.has_applied(key)) {
        return Ok(());
    }
    apply_request(job, request, descriptor).map(|()| job.cx.report.mark_applied(key))
}

fn apply_request(
    job: &mut Job,
    request: SupervisorRequest,
    descriptor: Option<OwnedFd>,
) -> anyhow::Result<()> {
    match request {
        SupervisorRequest::Watch { .. }
        | SupervisorRequest::CheckLimits
        | SupervisorRequest::Sample
        | SupervisorRequest::Report
        | SupervisorRequest::Cancel { .. }
        | SupervisorRequest::Fail { .. }
        | SupervisorRequest::End { .. }
        | SupervisorRequest::Measure { .. }
        | SupervisorRequest::Suspend { .. }
        | SupervisorRequest::SetCpus { .. } => Ok(()),
        SupervisorRequest::StartTasks { set, keep } => controller::queue(job, set, keep),
        SupervisorRequest::StartHelper { role } => {
            ensure!(job.steps.main().is_none(), "no controller has assigned it");
            ensure!(!job.steps.is_ending(), "the job is ending");
            job.steps.helpers.push(role, descriptor.context("the request came without a socket")?)
        }
        SupervisorRequest::Borrow { container } => {
            job.containers.add(&mut job.cx, &mut job.steps, container)
        }
        SupervisorRequest::LowerMemory { limit } => controller::lower_memory(job, limit),
        SupervisorRequest::SignalTasks { step, signal, reach } => {
            controller::signal(job, step, signal, reach)
        }
        SupervisorRequest::EndTasks { step, cause, reason, notice, with_grace } => {
            job.end_step(step, &Failure::Ordered(cause, reason), notice, with_grace)
        }
        SupervisorRequest::Tell { step, text } => {
            job.steps.get(step).into_iter().for_each(|step| step.tell(text.clone()));
            Ok(())
        }
        SupervisorRequest::Adopt { pid } => {
            job.steps.check_is_open(&job.cx)?;
            job.cx.fence.adopt(Pid::from_raw(pid))?;
            job.limits.logins.get_or_insert_with(|| StepMeter::new(vec![Scope::Logins]));
            Ok(())
        }
        SupervisorRequest::Signal { signal, all, .. } => {
            ensure!(!job.steps.is_starting(), "it is still starting");
            if all {
                return signal_all(&job.cx, &mut job.steps, Scope::Job, signal);
            }
            signal_tasks(&mut job.steps, |_| true, signal, ON_REQUEST)
        }
        SupervisorRequest::SignalSteps { steps, signal, all, .. } => {
            signal_steps(job, steps, signal, all)
        }
        SupervisorRequest::Requeue { requeue_mode, reason, .. } => {
            ensure!(
                job.cx.report.requeue != Some(false),
                "it may not run again: it is in the foreground, was cancelled, or has --no-requeue"
            );
            job.cx.report.requeue_mode = Some(requeue_mode);
            // A job that answers its warning with a requeue still ends for what it was warned of.
            match job.warning.delayed.take() {
                Some(ending) => job.terminate(
                    &Failure::Ordered(ending.cause, ending.reason.clone()),
                    &ending.reason,
                )?,
                None => job.terminate(&Failure::Cancel(reason.clone()), &reason)?,
            }
            job.publish();
            Ok(())
        }
        SupervisorRequest::Relabel { name, comment } => {
            let Report { name: own_name, queue, .. } = &mut job.cx.report;
            name.into_iter().for_each(|name| *own_name = name);
            queue.comment = comment.or(queue.comment.take()).filter(|text| !text.is_empty());
            job.publish();
            Ok(())
        }
        SupervisorRequest::Resume { by_admin } => {
            job.suspension.resume(&mut job.cx, &mut job.steps, by_admin)?;
            job.enter(State::Running, "the job is running");
            Ok(())
        }
        SupervisorRequest::SetTimeLimit { limit, may_raise } => {
            ensure!(!job.steps.is_ending() && job.warning.delayed.is_none(), "it is ending");
            let raises = limit.is_longer_than(job.cx.time_limit());
            ensure!(
                may_raise || !raises,
                "only root may raise its time limit of {}",
                job.cx.time_limit()
            );
            job.warning.is_sent &= !raises;
            job.cx.report.requested.time_limit_seconds = limit.as_seconds();
            job.publish();
            Ok(())
        }
        SupervisorRequest::StartStep { spec, terminal, additions } => {
            let client = Channel::untrusted(
                descriptor.context("the request came without a client")?.into(),
            )?;
            job.pending_steps.push(&job.cx, &job.steps, additions.restore(*spec), terminal, client);
            job.pending_steps.start_those_that_fit(&mut job.cx, &mut job.steps);
            Ok(())
        }
    }
}

fn signal_steps(job: &mut Job, steps: Steps, signal: Signal, all: bool) -> anyhow::Result<()> {
    ensure!(!job.steps.is_starting(), "it is still starting");
    let has_script = job.cx.run.command.script.is_some();
    let is_script = |step: &Step| step.ends_job && has_script;
    let is_meant = |step: &Step| match steps {
        Steps::Main => step.id == StepId::MAIN,
        Steps::Further => !is_script(step),
        Steps::One(id) => step.id == id,
    };
    if let Steps::One(id) = steps {
        ensure!(job.steps.get(id).is_some(), "it has no running step {id}");
    }
    if !all && ![Signal::STOP, Signal::CONT].contains(&signal) {
        return signal_tasks(&mut job.steps, is_meant, signal, ON_REQUEST);
    }
    if all {
        let scopes =
            Vec::from_iter(job.steps.live.iter().filter(|it| is_meant(it)).map(Step::scope));
        return scopes
            .into_iter()
            .try_for_each(|scope| signal_all(&job.cx, &mut job.steps, scope, signal));
    }
    for step in job.steps.live.iter().filter(|step| is_meant(step)) {
        step.tasks.iter().try_for_each(|task| task.signal(!is_script(step), signal))?;
    }
    Ok(())
}

fn open_request_channel(stream: &UnixStream) -> io::Result<(Channel, Option<OwnedFd>)> {
    stream.set_read_timeout(Some(DAEMON_TIMEOUT))?;
    stream.set_write_timeout(Some(DAEMON_TIMEOUT))?;
    let descriptor = sys::receive_with_descriptors(stream.as_fd())?.pop();
    Ok((Channel::new(stream.try_clone()?), descriptor))
}
