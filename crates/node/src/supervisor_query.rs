//! Recovers a job that the journal has lost, by querying its supervisor or reading its outcome file.

use std::io::{self, BufRead, BufReader};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};

use super::state_dir::{Attempt, StateDir};
use jobfence_runtime::supervisor::{Outcome, Reply, SupervisorRequest};
use jobfence_types::{Report, Span, State, Verdict};

const TIMEOUT: Span = Span::seconds(10);

pub enum SupervisorAnswer {
    NeverBegan,
    /// The job's report, in an unfinished state even if the job has ended, so that `follow` records the end.
    Began(Box<Report>),
    /// Its supervisor died, and left no report.
    Lost,
}

/// Blocks, so call it only at daemon startup. Uses only requests that supervisors of earlier releases understand.
pub fn query_attempt(state_dir: &StateDir, attempt: Attempt) -> anyhow::Result<SupervisorAnswer> {
    let give_up = Instant::now() + TIMEOUT.0;
    let report = loop {
        let error = match ask(state_dir, attempt) {
            Ok(report) => break report,
            Err(error) => error,
        };
        if matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound) {
            match state_dir.outcome(attempt).context("cannot read an outcome")? {
                Outcome::Untouched => return Ok(SupervisorAnswer::NeverBegan),
                Outcome::Begun => return Ok(SupervisorAnswer::Lost),
                Outcome::Judged(report) | Outcome::Ended(report) => break *report,
            }
        }
        if Instant::now() >= give_up {
            // Continuing would allocate this job's resources to another job.
            bail!(
                "it lacks job {}, whose supervisor lives but gave no report in {TIMEOUT} ({error}); \
                 start the daemon again when that process runs, or kill it",
                attempt.id
            );
        }
        // A supervisor that closes the connection is about to exit, so retry.
        std::thread::sleep(Duration::from_millis(50));
    };
    // Clear the end and the failures, so that `follow` sees them as new, journals them and drains the node as usual.
    let verdict = match report.verdict.state.has_ended() {
        true => Verdict::ongoing(State::Completing, "the job is ending"),
        false => report.verdict.clone(),
    };
    let (hook_failures, unkillable_pid) = (Vec::new(), None);
    let report = Report { verdict, ended_at: None, hook_failures, unkillable_pid, ..report };
    Ok(SupervisorAnswer::Began(Box::new(report)))
}

fn ask(state_dir: &StateDir, attempt: Attempt) -> io::Result<Report> {
    let stream = state_dir.tell(attempt, &SupervisorRequest::Report)?;
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(TIMEOUT.0))?;
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    match serde_json::from_str(&line)? {
        Reply::Done(report) => Ok(*report),
        Reply::Refused(reason) => Err(io::Error::other(reason)),
    }
}
