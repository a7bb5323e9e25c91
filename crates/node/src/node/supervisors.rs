//! Sends requests to supervisors, follows their reports, and recovers when one dies.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::started::{Origin, Started};
use crate::state_dir::{Attempt, StateDir};
use crate::{Error, Node, Result};
use jobfence_runtime::supervisor::{Envelope, Outcome, Reply, SupervisorRequest, UsageSample};
use jobfence_sys::Channel;
use jobfence_types::{JobId, Reading, Report};

const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
enum Recovery {
    Finish(Box<Report>),
    Requeue,
    GiveUp,
    Cleanup(&'static str),
    RunEpilog(Box<Report>),
}

/// What to do about a job whose supervisor is gone.
fn recovery(outcome: Outcome, origin: &Origin) -> Recovery {
    match (outcome, origin) {
        (Outcome::Ended(report), _) => Recovery::Finish(report),
        (Outcome::Judged(report), _) => Recovery::RunEpilog(report),
        // The `Begun` mark is not synced to disk, so after a power cut its absence proves nothing.
        (_, Origin::AdoptedAfterReboot) => {
            Recovery::Cleanup("the node went down while the job was running")
        }
        (Outcome::Untouched, Origin::Adopted) => Recovery::Requeue,
        (Outcome::Untouched, Origin::Spawned(..)) => Recovery::GiveUp,
        (Outcome::Begun, _) => {
            Recovery::Cleanup("the job's supervisor died, so the job was killed")
        }
    }
}

/// Follows a job until its ending is in the journal.
pub async fn follow(node: Node, mut started: Started) {
    let mut connected = match &mut started.origin {
        Origin::Spawned(stream) => stream.take(),
        _ => None,
    };
    let mut cleaned_up = false;
    loop {
        match follow_once(&node, &started, connected.take(), &mut cleaned_up).await {
            Ok(true) => break,
            Ok(false) => tokio::time::sleep(RETRY / 100).await,
            Err(error) => {
                tracing::error!(job = %started.attempt.id, "{error}; trying again");
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

/// True once the job needs no more following.
async fn follow_once(
    node: &Node,
    started: &Started,
    connected: Option<UnixStream>,
    cleaned_up: &mut bool,
) -> Result<bool> {
    let attempt = started.attempt;
    match connected.map_or_else(
        || {
            node.state_dir.tell(
                attempt,
                &SupervisorRequest::Watch { readings: true, is_current: false, polls: true },
            )
        },
        Ok,
    ) {
        Ok(stream) => return listen(node, attempt.id, stream).await,
        // Only a live supervisor holds the listener, so these errors prove that it is dead, without a pid check.
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound
            ) => {}
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
            ) =>
        {
            return Ok(false);
        }
        Err(error) => return Err(Error::unavailable("reach the supervisor")(error)),
    }
    let outcome =
        node.state_dir.outcome(attempt).map_err(Error::unavailable("read the outcome"))?;
    let (reason, judged) = match recovery(outcome, &started.origin) {
        Recovery::Finish(report) => {
            return node.with(|registry| registry.finish(*report)).await.map(|()| true);
        }
        Recovery::Requeue => {
            return node.with(move |registry| registry.undo_start(attempt.id)).await.map(|()| true);
        }
        Recovery::GiveUp => {
            return node
                .with(move |registry| registry.give_up_start(attempt.id))
                .await
                .map(|()| true);
        }
        Recovery::Cleanup(reason) => (reason, None),
        Recovery::RunEpilog(report) => ("its Epilog was cut short", Some(*report)),
    };
    if std::mem::replace(cleaned_up, true) {
        tokio::time::sleep(RETRY).await;
    }
    node.with(move |registry| registry.cleanup(attempt.id, reason, judged)).await?;
    Ok(false)
}

async fn listen(node: &Node, id: JobId, stream: UnixStream) -> Result<bool> {
    let stream = tokio::net::UnixStream::from_std(stream)
        .map_err(Error::unavailable("watch the supervisor"))?;
    let mut lines = BufReader::with_capacity(1024, stream).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        if line.starts_with("{\"reading\"")
            && let Ok(UsageSample { reading }) = serde_json::from_str(&line)
        {
            node.change(move |registry| registry.take_reading(id, reading)).await?;
            continue;
        }
        // A line is truncated if the supervisor dies, or drops the connection in the middle of a write.
        let Ok(report) = serde_json::from_str::<Report>(&line) else { break };
        if report.verdict.state.has_ended() {
            // Retry until the report is journalled, since the supervisor may have failed to save it.
            while let Err(error) = node
                .with({
                    let report = report.clone();
                    |registry| registry.finish(report)
                })
                .await
            {
                tracing::error!(job = %report.id, "{error}; trying again");
                tokio::time::sleep(RETRY).await;
            }
            // Acknowledge the report, so that the supervisor can skip syncing its outcome file.
            drop(lines.into_inner().into_inner().write_all(b"\n").await);
            return Ok(true);
        }
        node.with(|registry| registry.observe(report)).await?;
    }
    Ok(false)
}

/// An error also if the supervisor is of an earlier release, and so sends its readings unasked.
pub async fn ask_for_reading(state_dir: &StateDir, attempt: Attempt) -> io::Result<Reading> {
    let stream =
        tokio::net::UnixStream::from_std(state_dir.tell(attempt, &SupervisorRequest::Sample)?)?;
    let line = BufReader::with_capacity(1024, stream).lines().next_line().await?;
    Ok(serde_json::from_str::<UsageSample>(&line.unwrap_or_default())?.reading)
}

/// Sends a request to a supervisor. The outer error means no reply, and the inner error a refusal.
pub async fn ask(
    state_dir: &StateDir,
    attempt: Attempt,
    request: &SupervisorRequest,
    client: Option<&Channel>,
) -> io::Result<Result<Report>> {
    let exchange = async {
        let (bytes, stream) = (Envelope::encode(request)?, state_dir.call(attempt, client)?);
        // The supervisor waits only briefly for the request, so what fits is sent before other tasks get their turn.
        let sent = io::Write::write(&mut &stream, &bytes)?;
        let mut stream = tokio::net::UnixStream::from_std(stream)?;
        stream.write_all(&bytes[sent..]).await?;
        let line = BufReader::new(stream)
            .lines()
            .next_line()
            .await?
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(match serde_json::from_str(&line)? {
            Reply::Done(report) => Ok(*report),
            Reply::Refused(reason) => Err(Error::Conflict(format!("job {}: {reason}", attempt.id))),
        })
    };
    let timeout =
        Duration::from_secs(if matches!(request, SupervisorRequest::Report) { 2 } else { 10 });
    tokio::time::timeout(timeout, exchange).await?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_runs_again_only_if_it_provably_never_began() {
        let spawned = || Origin::Spawned(None);
        assert_eq!(recovery(Outcome::Untouched, &Origin::Adopted), Recovery::Requeue);
        assert_eq!(recovery(Outcome::Untouched, &spawned()), Recovery::GiveUp);
        let after_reboot = recovery(Outcome::Untouched, &Origin::AdoptedAfterReboot);
        assert!(matches!(after_reboot, Recovery::Cleanup(_)));
        for origin in [spawned(), Origin::Adopted, Origin::AdoptedAfterReboot] {
            assert!(matches!(recovery(Outcome::Begun, &origin), Recovery::Cleanup(_)));
            let report = || Box::new(Report::sample());
            assert_eq!(recovery(Outcome::Ended(report()), &origin), Recovery::Finish(report()));
            assert_eq!(recovery(Outcome::Judged(report()), &origin), Recovery::RunEpilog(report()));
        }
    }
}
