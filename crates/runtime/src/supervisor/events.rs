//! Polls the job's event sources, and dispatches their events.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use nix::poll::PollFlags;
use nix::sys::signal::{self, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::disk_watch::{DIRECTORY_CHANGED, DiskWatch};
use super::gpu_monitor::Monitor;
use super::job::Job;
use super::repairs::{CGROUP_CHANGED, REPAIR_EVERY};
use super::steps::Step;
use super::verdict::Failure;
use super::{clients, requests};
use crate::launch::HelperProcess;
use jobfence_sys::{self as sys, wait_for};
use jobfence_types::{Signal, StepId};

#[derive(Clone, Copy)]
enum Source {
    Signals,
    Requests,
    Daemon,
    Oom,
    Launch,
    Helpers,
    NamespaceHelper,
    Gpus,
    Client(StepId),
    /// The relay's connection for one task.
    Relay(StepId, u32),
}

/// Blocks all signals, becomes the reaper of the job's orphans, and returns the signals that we act on.
pub fn take_over_signals() -> anyhow::Result<SignalFd> {
    // An ignored SIGCHLD, which we may have inherited, would discard exit statuses.
    sys::reset_signal(Signal(libc::SIGCHLD))?;
    let wanted: SigSet = [
        signal::SIGCHLD,
        signal::SIGTERM,
        signal::SIGINT,
        signal::SIGHUP,
        CGROUP_CHANGED,
        DIRECTORY_CHANGED,
    ]
    .into_iter()
    .collect();
    // Block all signals, since a program may signal its parent to say that it is ready.
    SigSet::all().thread_block()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    Ok(SignalFd::with_flags(&wanted, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

/// Sleeps until there is an event or a part of the job is due, and handles the events.
pub fn wait(job: &mut Job, signals: &SignalFd) -> anyhow::Result<()> {
    let timeout = job
        .cx
        .take_wakeup()
        .map_or(REPAIR_EVERY, |at| at.saturating_duration_since(Instant::now()));
    let (sources, descriptors): (Vec<_>, Vec<_>) = sources(job, signals).into_iter().unzip();
    let ready = wait_for(&descriptors, timeout)?;
    for (source, _) in sources.into_iter().zip(ready).filter(|(_, ready)| *ready) {
        match source {
            Source::Client(id) => clients::read_client(job, id)?,
            Source::Relay(id, task) => clients::read_relay(job, id, task)?,
            Source::Signals => take_signals(job, signals)?,
            Source::Daemon => job.link.daemon = None,
            Source::Oom => job.check_oom()?,
            Source::Requests => requests::take_request(job)?,
            Source::Gpus => job.gpus.iter_mut().for_each(|gpus| gpus.read(Instant::now())),
            Source::Helpers => job.helpers().for_each(HelperProcess::read),
            Source::NamespaceHelper => job.isolation.read_reply(),
            Source::Launch => {}
        }
    }
    job.steps.advance_launches(&job.cx);
    Ok(())
}

fn sources<'a>(job: &'a Job, signals: &'a SignalFd) -> Vec<(Source, (BorrowedFd<'a>, PollFlags))> {
    let mut sources = Vec::new();
    let mut add = |source, fd: Option<BorrowedFd<'a>>, flags| {
        sources.extend(fd.map(|fd| (source, (fd, flags))))
    };
    let (readable, hang_up) = (PollFlags::POLLIN, PollFlags::empty());
    // Clients come first, so that a Ctrl-C is recorded before the exit that it causes.
    for step in &job.steps.live {
        // During a launch the child reads the connection, and only a hang-up wakes us.
        let wanted = |is_lent| if is_lent { hang_up } else { readable };
        let client = step.client.as_ref().map(AsFd::as_fd);
        add(Source::Client(step.id), client, wanted(step.has_lent_client()));
        add(Source::Launch, step.plugins.as_ref().and_then(|it| it.notifier()), readable);
        for task in &step.tasks {
            let relay = task.relay_connection.as_ref().map(AsFd::as_fd);
            add(Source::Relay(step.id, task.index), relay, wanted(task.has_lent_relay()));
            add(Source::Launch, task.launched.notifier(), readable);
        }
    }
    add(Source::Signals, Some(signals.as_fd()), readable);
    add(Source::Oom, job.limits.oom.as_ref().map(|oom| oom.notifier()), PollFlags::POLLPRI);
    // Before the requests, one of which may be the next daemon's.
    add(Source::Daemon, job.link.daemon.as_ref().map(AsFd::as_fd), hang_up);
    // Requests take effect in order, so none is accepted while one awaits its reply.
    let listener = job.link.listener.as_ref().filter(|_| job.link.awaits_reply.is_none());
    add(Source::Requests, listener.map(AsFd::as_fd), readable);
    add(Source::Gpus, job.gpus.as_ref().and_then(Monitor::notifier), readable);
    add(Source::NamespaceHelper, job.isolation.notifier(), hang_up);
    for helper in
        job.cx.helpers().chain(&job.mps.daemon).chain(job.steps.live.iter().flat_map(Step::helpers))
    {
        add(Source::Helpers, helper.notifier(), readable);
    }
    sources
}

fn take_signals(job: &mut Job, signals: &SignalFd) -> anyhow::Result<()> {
    while let Some(info) = signals.read_signal()? {
        let signal = Signal(info.ssi_signo.cast_signed());
        if signal.0 == CGROUP_CHANGED as i32 {
            job.limits.repairs.request_check();
        } else if signal.0 == DIRECTORY_CHANGED as i32 {
            job.tmpdir
                .iter_mut()
                .flat_map(|tmpdir| &mut tmpdir.watch)
                .for_each(DiskWatch::note_use);
        } else if signal.is_interrupt() {
            let why = format!("the job's supervisor got {signal}, as when the node shuts down");
            job.terminate(&Failure::Fault(why.clone()), &why)?;
        }
    }
    job.reap()
}
