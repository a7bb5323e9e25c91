//! The supervisor, which runs one job from start to end. It is a separate process, with one thread and
//! no async runtime, so that the job does not depend on the daemon.

mod assigned;
mod beginning;
mod cleanup;
mod clock;
mod disk_watch;
mod ending;
mod environment;
pub mod fork_server;
#[cfg(test)]
mod formats;
mod full_disks;
mod gpu_monitor;
mod gpu_variables;
mod helper_processes;
mod hooks;
mod idleness;
mod isolation;
mod leftovers;
mod life;
mod mps;
mod notices;
mod outcome;
mod pending_steps;
mod plan;
mod protocol;
mod readings;
mod reporting;
mod requests;
mod share;
mod signalling;
mod step;
mod task_set;
mod timekeeping;
mod tmpdir;
mod verdict;
mod wakeups;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use anyhow::Context;
use nix::poll::PollFlags;

pub use beginning::UNBUILT_FENCE;
pub use outcome::{Outcome, OutcomeFile};
pub use plan::{Admitted, Plan, ROLE, Rules};
pub use protocol::{Envelope, Reply, SupervisorRequest, UsageSample};
pub use task_set::Relay;

use jobfence_sys::{self as sys, Channel, Inherited};
use jobfence_types::Report;

/// How long to wait for the daemon to journal the job's end, before syncing the outcome file ourselves.
const RECEIPT_TIMEOUT: Duration = Duration::from_millis(200);

/// The entry point of `jobfence supervise`, which `Plan::spawn` starts.
pub fn main(relay: Relay) -> anyhow::Result<()> {
    let inherited = Inherited::claim();
    init_process()?;
    supervise(inherited, relay)
}

fn init_process() -> anyhow::Result<()> {
    nix::sys::prctl::set_name(c"jobfence")?;
    Ok(std::env::set_current_dir("/")?)
}

fn supervise(mut given: impl Iterator<Item = OwnedFd>, relay: Relay) -> anyhow::Result<()> {
    let mut next = || given.next().context("this command is for jobfence's own use");
    let plan = Plan::read(File::from(next()?))?;
    let mut link = Link::default();
    if plan.has_daemon {
        link.listener = Some(UnixListener::from(next()?));
        link.outcome = Some(OutcomeFile::from(File::from(next()?)));
    }
    let client = plan.run.attached.then(&mut next).transpose()?;
    let client = client.map(|socket| Channel::untrusted(socket.into())).transpose()?;
    life::run_job(plan, client, link, relay)
}

/// The supervisor's connections to the daemon, and its outcome file. All `None` for a job without a daemon.
#[derive(Default)]
struct Link {
    listener: Option<UnixListener>,
    outcome: Option<OutcomeFile>,
    watcher: Option<Channel>,
}

impl Link {
    /// Sends to the daemon. One that is not keeping up is disconnected; it reconnects and gets the latest report.
    fn publish(&mut self, news: &impl serde::Serialize) {
        self.watcher.take_if(|watcher| !watcher.offer(news));
    }

    /// Writes the report to the outcome file, and syncs it.
    fn save(&self, report: &mut Report, awaits_epilog: bool) {
        self.store(report, |file, report| file.record(report, awaits_epilog).and(file.sync()));
    }

    fn store(&self, report: &mut Report, how: impl Fn(&OutcomeFile, &Report) -> io::Result<()>) {
        if let Some(Err(error)) = self.outcome.as_ref().map(|file| how(file, report)) {
            report.note(format!("the outcome could not be saved: {error}"));
        }
    }

    /// Makes the final report durable, and waits briefly for the daemon to journal it, so that a client
    /// that learns of the job's end from us gets the same answer from the daemon.
    fn conclude(&mut self, report: &mut Report) {
        self.store(report, |file, report| file.record(report, false));
        self.publish(report);
        if !self.wait_for_ack(RECEIPT_TIMEOUT) {
            self.store(report, |file, _| file.sync());
            self.wait_for_ack(Duration::from_secs(2));
        }
    }

    /// Whether the daemon acknowledges in time. EOF does not count, since a daemon that dies also closes the socket.
    fn wait_for_ack(&mut self, timeout: Duration) -> bool {
        self.watcher.as_mut().is_some_and(|watcher| {
            sys::wait_for(&[(&*watcher, PollFlags::POLLIN)], timeout) == Ok(vec![true])
                && watcher.fill().is_ok()
        })
    }
}
