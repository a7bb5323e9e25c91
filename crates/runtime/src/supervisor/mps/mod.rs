//! A GPU share's private MPS daemon. It runs as the job's user, in a cgroup beside the job's `work` cgroup.

mod control;
mod ending_clients;
mod start;

use std::fs;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::Context as _;

pub use control::client_variables;
pub use start::MpsStart;

use super::context::Context;
use crate::fence::{FencePlan, Scope};
use crate::launch::HelperProcess;
use control::Commands;
use ending_clients::EndingClients;
use jobfence_gpu::mps;
use jobfence_types::Report;

/// Timeout for ending the clients, and again for ending the daemon. SIGKILL follows either way.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Mps {
    pub daemon: Option<HelperProcess>,
    /// Whether the server has started, and the daemon has not yet been told to quit.
    is_relied_on: bool,
    is_unresponsive: bool,
    /// One scope at a time, so that many steps that end together start few control programs.
    ending_clients: Option<EndingClients>,
    /// The scope whose clients were ended in this pass of the loop.
    just_ended: Option<Scope>,
}

/// A `quit` that has been sent to the daemon.
pub struct MpsStop {
    /// `None` once the daemon has replied.
    sent: Option<Commands>,
    deadline: Instant,
}

impl Mps {
    fn is_running(&self) -> bool {
        self.daemon.as_ref().is_some_and(|daemon| daemon.exit.is_none())
    }

    fn server_failure(&self) -> Option<String> {
        mps::server_failure(&self.daemon.as_ref()?.output()).map(str::to_owned)
    }

    /// Notes an MPS daemon exit or server failure. The job does not fail, since it may tell its daemon to quit.
    pub fn note_failures(&self, report: &mut Report) {
        if !self.is_relied_on {
            return;
        }
        if let Some(exit) = self.daemon.as_ref().and_then(|daemon| daemon.exit) {
            report.note(format!("the job's MPS daemon {exit}, so no later process had MPS's limit; the job's own limit still held"));
        }
        if let Some(failure) = self.server_failure() {
            report.note(format!("the job's MPS server failed: {failure}"));
        }
    }

    /// Ends the MPS clients in `scope`. Call it on each pass until it returns true, and only then send SIGKILL.
    pub fn end_clients(&mut self, cx: &mut Context, scope: Scope) -> bool {
        if self.just_ended == Some(scope) || self.is_unresponsive || !self.is_running() {
            return true;
        }
        if self.ending_clients.is_some() {
            return false;
        }
        if let Err(error) = self.start_ending_clients(cx, scope) {
            self.give_up(cx, &error);
        }
        self.ending_clients.is_none()
    }

    fn start_ending_clients(&mut self, cx: &mut Context, scope: Scope) -> anyhow::Result<()> {
        if !cx.fence.is_empty(scope)? {
            let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
            self.ending_clients = Some(EndingClients::start(cx, scope, deadline)?);
        }
        Ok(())
    }

    /// Call at the start of each pass.
    pub fn advance(&mut self, cx: &mut Context) {
        self.just_ended = None;
        match self.ending_clients.as_mut().map(|ending| ending.poll(cx)) {
            None | Some(Ok(false)) => {}
            Some(Ok(true)) => self.just_ended = self.ending_clients.take().map(|it| it.scope),
            Some(Err(error)) => self.give_up(cx, &error),
        }
    }

    /// Does not try again: the job can stop its MPS daemon, and could delay each kill.
    fn give_up(&mut self, cx: &mut Context, error: &anyhow::Error) {
        (self.is_unresponsive, self.ending_clients) = (true, None);
        cx.report.note(format!("the job's MPS clients were killed without warning: {error:#}"));
    }

    /// Asks the daemon to quit, so that the server removes its shared memory. One that cannot be asked, or does
    /// not respond, is killed with its cgroup.
    pub fn stop(&mut self, cx: &mut Context) -> Option<MpsStop> {
        self.note_failures(&mut cx.report);
        (self.is_relied_on, self.ending_clients) = (false, None);
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        let sent = self.is_running().then(|| Commands::send(cx, "quit\n", deadline))?.ok()?;
        Some(MpsStop { sent: Some(sent), deadline })
    }

    /// Whether the daemon has quit, or has been given up on.
    pub fn is_stopped(&self, cx: &mut Context, stop: &mut MpsStop) -> bool {
        match stop.sent.as_ref().map(|sent| sent.poll(cx)) {
            Some(Ok(None)) => false,
            Some(Err(_)) => true,
            Some(Ok(Some(_))) | None => {
                stop.sent = None;
                !self.is_running() || cx.has_reached(stop.deadline)
            }
        }
    }
}

/// Removes the daemon's directory, if it is outside the job's mount namespace.
pub fn remove_directory(plan: &FencePlan) -> anyhow::Result<()> {
    let Some(directory) = plan.mps.as_ref().and_then(|mps| mps.temporary_directory.as_ref()) else {
        return Ok(());
    };
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", directory.display())),
    }
}
