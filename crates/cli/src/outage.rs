//! How long a command waits for a restarting daemon, and the notice that it prints meanwhile.

use std::cell::Cell;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::say;
use jobfence_types::Span;

const TIMEOUT_VARIABLE: &str = "JOBFENCE_DAEMON_TIMEOUT";
const RESTART_TIMEOUT: Span = Span::seconds(300);
/// Long enough for systemd to restart a crashed daemon, and short enough to soon report a stopped one.
const FIRST_CONTACT_TIMEOUT: Span = Span::seconds(10);
const NOTICE_AT_TERMINAL: Duration = Duration::from_secs(1);
/// Long enough that an ordinary restart adds no line to a job's log.
const NOTICE_IN_LOG: Duration = Duration::from_secs(60);

/// What is known of the daemon before the first request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expectation {
    /// Nothing suggests that this node has a daemon.
    None,
    Configured,
    /// The daemon started the job that this command runs in.
    RunsOurJob,
}

pub struct WaitPolicy {
    expectation: Expectation,
    at_terminal: bool,
    /// The timeout that the user set in `JOBFENCE_DAEMON_TIMEOUT`.
    chosen: Option<Span>,
    has_connected: Cell<bool>,
}

impl WaitPolicy {
    pub fn new(expectation: Expectation) -> anyhow::Result<Self> {
        let chosen = std::env::var_os(TIMEOUT_VARIABLE).filter(|text| !text.is_empty());
        let chosen = chosen.map(|text| text.to_string_lossy().parse()).transpose();
        Ok(Self {
            expectation,
            at_terminal: io::stderr().is_terminal(),
            chosen: chosen.context(TIMEOUT_VARIABLE)?,
            has_connected: Cell::new(false),
        })
    }

    pub fn note_connection(&self) {
        self.has_connected.set(true);
    }

    /// `None` (no timeout) inside a batch job: its script would continue after a command that gave
    /// up, and complete without that part of its work.
    pub fn timeout(&self) -> Option<Span> {
        match self.expectation {
            _ if self.chosen.is_some() => self.chosen,
            Expectation::RunsOurJob => self.at_terminal.then_some(RESTART_TIMEOUT),
            _ if self.has_connected.get() => Some(RESTART_TIMEOUT),
            Expectation::Configured => Some(FIRST_CONTACT_TIMEOUT),
            Expectation::None => Some(Span::seconds(0)),
        }
    }
}

/// Retry state of one request while the daemon is unreachable.
pub struct Outage<'a> {
    policy: &'a WaitPolicy,
    socket: &'a Path,
    began: Instant,
    is_announced: bool,
}

impl<'a> Outage<'a> {
    pub fn begin(policy: &'a WaitPolicy, socket: &'a Path) -> Self {
        Self { policy, socket, began: Instant::now(), is_announced: false }
    }

    /// Sleeps until the next try is due. False if it is time to give up.
    pub fn pause(&mut self) -> bool {
        let (waited, timeout) = (self.began.elapsed(), self.policy.timeout());
        if timeout.is_some_and(|timeout| waited >= timeout.0) {
            return false;
        }
        let quiet = if self.policy.at_terminal { NOTICE_AT_TERMINAL } else { NOTICE_IN_LOG };
        if waited >= quiet && !std::mem::replace(&mut self.is_announced, true) {
            let limit = timeout.map_or("for as long as this job runs".to_owned(), |timeout| {
                format!("for up to {timeout}")
            });
            say(format!("waiting for the daemon at {}, {limit}", self.socket.display()));
        }
        std::thread::sleep(backoff(waited));
        true
    }
}

/// The delay before the next retry. It grows, since a job may have thousands of commands waiting.
pub fn backoff(waited: Duration) -> Duration {
    (waited / 4).clamp(Duration::from_millis(50), Duration::from_secs(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_batch_job_waits_without_a_limit() {
        let seconds = |expectation, at_terminal, has_connected| {
            let has_connected = Cell::new(has_connected);
            let policy = WaitPolicy { expectation, at_terminal, chosen: None, has_connected };
            policy.timeout().map(|timeout| timeout.0.as_secs())
        };
        assert_eq!(seconds(Expectation::RunsOurJob, false, false), None);
        assert_eq!(seconds(Expectation::RunsOurJob, false, true), None);
        assert_eq!(seconds(Expectation::RunsOurJob, true, false), Some(300));
        assert_eq!(seconds(Expectation::Configured, false, true), Some(300));
        assert_eq!(seconds(Expectation::Configured, true, false), Some(10));
        assert_eq!(seconds(Expectation::None, true, false), Some(0));
    }
}
