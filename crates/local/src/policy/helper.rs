//! The daemon's side of one policy run: starts the helper process, serves its requests, and kills it.

use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};

use super::protocol::{Ending, Fault, FromHelper, ROLE, Task};
use super::records::Job;
use super::transcript::{Transcript, one_line};
use jobfence_types::{Bytes, Span};

/// Added to the script's timeout, which the helper enforces itself, to allow for start-up and reading the file.
const GRACE: Duration = Duration::from_secs(10);
const MAX_ANSWER: Bytes = Bytes::mib(32);

/// Runs the helper. `jobs` is awaited only if the script reads them. `Err` is a node failure, not a script failure.
pub async fn run(
    task: &Task,
    jobs: impl Future<Output = anyhow::Result<Vec<Job>>>,
) -> anyhow::Result<(Ending, Transcript)> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("jobfence").arg(ROLE).kill_on_drop(true);
    command.env_clear().envs(std::env::var_os("TZ").map(|zone| ("TZ", zone)));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = command.spawn().context("cannot start its helper")?;
    let timeout = Span(task.script.timeout.0 + GRACE);
    tokio::time::timeout(timeout.0, converse(child, task, jobs))
        .await
        .unwrap_or_else(|_| Ok(failed(format!("it gave no answer in {timeout}"))))
}

async fn converse(
    mut child: Child,
    task: &Task,
    jobs: impl Future<Output = anyhow::Result<Vec<Job>>>,
) -> anyhow::Result<(Ending, Transcript)> {
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
    let mut output = BufReader::new(output.take(MAX_ANSWER.0));
    let mut jobs = Some(jobs);
    send(&mut input, task).await?;
    loop {
        let mut line = Vec::new();
        output.read_until(b'\n', &mut line).await?;
        if output.get_ref().limit() == 0 {
            return Ok(failed(format!("the job that it made is larger than {MAX_ANSWER}")));
        }
        if !line.ends_with(b"\n") {
            let end = child.wait_with_output().await?;
            let words = one_line(String::from_utf8_lossy(&end.stderr).trim());
            return Ok(failed(format!("its helper died ({}) {words}", end.status)));
        }
        match serde_json::from_slice(&line).context("cannot understand its helper")? {
            FromHelper::Done(ending, transcript) => {
                child.kill().await.context("cannot reap its helper")?;
                return Ok((ending, transcript));
            }
            FromHelper::WantJobs => {
                let jobs = jobs.take().context("its helper asked twice for the jobs")?;
                send(&mut input, &jobs.await?).await?;
            }
        }
    }
}

async fn send(input: &mut ChildStdin, message: &impl Serialize) -> anyhow::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    match input.write_all(&line).await {
        // The helper has exited, and its output says why.
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}

fn failed(problem: String) -> (Ending, Transcript) {
    (Ending::Failed(Fault::nowhere(problem.trim_end())), Transcript::default())
}
