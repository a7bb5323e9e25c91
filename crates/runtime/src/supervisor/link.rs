//! The supervisor's connections to the daemon, and its outcome file.

use std::io;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nix::poll::PollFlags;

use super::outcome::OutcomeFile;
use jobfence_sys::{self as sys, Channel};
use jobfence_types::Report;

/// How long to wait for the daemon to journal the job's end, before syncing the outcome file ourselves.
const RECEIPT_TIMEOUT: Duration = Duration::from_millis(200);

/// All `None` for a job without a daemon.
#[derive(Default)]
pub struct Link {
    pub listener: Option<UnixListener>,
    pub outcome: Option<OutcomeFile>,
    /// The connection on which the daemon gets our reports.
    pub daemon: Option<Channel>,
    /// What that daemon's `Watch` said.
    pub daemon_polls: bool,
    /// The connection of a request to suspend, while the job is freezing.
    pub awaits_reply: Option<Channel>,
}

impl Link {
    /// Whether a daemon is there that checks the device filter, and asks for readings.
    pub fn is_polled(&self) -> bool {
        self.daemon.is_some() && self.daemon_polls
    }

    /// Sends to the daemon. One that is not keeping up is disconnected; it reconnects and gets the latest report.
    pub fn publish(&mut self, news: &impl serde::Serialize) {
        self.daemon.take_if(|daemon| !daemon.offer(news));
    }

    /// Writes the report to the outcome file, and syncs it.
    pub fn save(&self, report: &mut Report, awaits_epilog: bool) {
        self.store(report, |file, report| file.record(report, awaits_epilog).and(file.sync()));
    }

    fn store(&self, report: &mut Report, how: impl Fn(&OutcomeFile, &Report) -> io::Result<()>) {
        if let Some(Err(error)) = self.outcome.as_ref().map(|file| how(file, report)) {
            report.note(format!("the outcome could not be saved: {error}"));
        }
    }

    /// Makes the final report durable, and waits briefly for the daemon to journal it, so that a client
    /// that learns of the job's end from us gets the same answer from the daemon.
    pub fn conclude(&mut self, report: &mut Report) {
        self.store(report, |file, report| file.record(report, false));
        self.publish(report);
        if !self.wait_for_ack(RECEIPT_TIMEOUT) {
            self.store(report, |file, _| file.sync());
            self.wait_for_ack(Duration::from_secs(2));
        }
    }

    /// Whether the daemon acknowledges in time. EOF does not count, since a daemon that dies also closes the socket.
    fn wait_for_ack(&mut self, timeout: Duration) -> bool {
        self.daemon.as_mut().is_some_and(|daemon| {
            sys::wait_for(&[(&*daemon, PollFlags::POLLIN)], timeout) == Ok(vec![true])
                && daemon.fill().is_ok()
        })
    }
}
