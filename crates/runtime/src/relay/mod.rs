//! The relay of a step from our own `srun`, for several tasks, labels or `--unbuffered`. It runs as the user, inside
//! the job's limits. It gives each task its descriptors, copies their output in whole lines, and reports each bad exit.

mod config;
mod input;
mod output;

use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, anyhow};
use futures_util::FutureExt;
use futures_util::future::join_all;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::watch;

pub use config::{Place, RelayConfig, Streams};

use crate::hooks::node_name;
use crate::launch::{self, Descriptors, ToClient};
use jobfence_sys::Channel;
use jobfence_types::{Cause, Verdict};
use output::{Outputs, Sink};

/// `client` gives the step's own stdin, stdout and stderr. `tasks` has one attach connection for each task.
pub fn serve(
    config: &RelayConfig,
    client: Option<&Channel>,
    tasks: Vec<UnixStream>,
) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(async {
        let (terminal, further) = take_stdio(config, client)?;
        let wants_keyboard = std::io::stdin().is_terminal()
            && config.terminal_task.is_none()
            && config.tasks.iter().any(|task| task.input == Place::Step);
        if let Some(client) = client.filter(|_| wants_keyboard) {
            client.offer(&ToClient::WantsKeyboard);
        }
        // Open all files before any task starts, so that none runs if one cannot.
        let (cleared, is_cleared) = watch::channel(false);
        let inputs = input::open(config, &further)?;
        let mut outputs = Outputs::new(config, &further, is_cleared)?;
        let opened = tasks.iter().enumerate().map(|(rank, task)| outputs.open(rank, task));
        let opened = opened.collect::<anyhow::Result<Vec<_>>>()?;
        let (messages, pumps) = outputs.into_parts();
        let numbered = Vec::from_iter(further.iter().map(|(number, fd)| (*number, fd.as_fd())));
        let mut followers = Vec::new();
        for (rank, ((task, input), (stdio, errors))) in
            tasks.into_iter().zip(inputs).zip(opened).enumerate()
        {
            let pty = terminal.iter().filter(|_| config.terminal_task == Some(rank));
            let all = [&input].into_iter().chain(&stdio).chain(pty).map(AsFd::as_fd);
            hand_over(&task, &Vec::from_iter(all), &numbered)?;
            let messages = (config.tasks.len() > 1).then_some(&messages);
            followers.push(follow(rank, task, errors, client, messages));
        }
        // Close our copies, so that the rest of a pipeline sees EOF or EPIPE when the tasks close theirs.
        drop(further);
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null).and_then(|()| dup2_stdout(&null))?;
        // The supervisor closes the last connection once the step has no processes left.
        let followers = join_all(followers).inspect(|_| {
            cleared.send_replace(true);
        });
        let (followed, pumped) = tokio::join!(followers, join_all(pumps));
        pumped.into_iter().chain(followed).collect()
    })
}

type ExtraDescriptors = Vec<(RawFd, OwnedFd)>;

/// Makes the step's streams our own stdio, so that `/dev/stdout` names the step's. Returns the client's terminal
/// and its other descriptors.
fn take_stdio(
    config: &RelayConfig,
    client: Option<&Channel>,
) -> anyhow::Result<(Option<OwnedFd>, ExtraDescriptors)> {
    let count = 3 + usize::from(config.has_terminal);
    let received = client.map(|client| Descriptors::receive(client, count)).transpose();
    let received = received.map_err(|error| anyhow!(error.reason))?;
    let Descriptors { mut stdio, further } = received.unwrap_or_default();
    if let [input, output, error, ..] = &stdio[..] {
        dup2_stdin(input).and_then(|()| dup2_stdout(output)).and_then(|()| dup2_stderr(error))?;
    }
    launch::redirect(&config.redirects.below(&config.chdir), &further)
        .map_err(|error| anyhow!(error.reason))?;
    Ok((stdio.pop().filter(|_| config.has_terminal), further))
}

fn hand_over(
    task: &UnixStream,
    stdio: &[BorrowedFd],
    further: &[(RawFd, BorrowedFd)],
) -> anyhow::Result<()> {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
    match Descriptors::send(&Channel::new(task.try_clone()?), stdio, further) {
        // The task has already failed, and its verdict says why.
        Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(()),
        sent => sent.context("cannot give a task its descriptors"),
    }
}

/// Acts on the supervisor's messages about one task, until it closes the connection. A bad exit is told to `messages`.
async fn follow(
    rank: usize,
    task: UnixStream,
    errors: Sink,
    client: Option<&Channel>,
    messages: Option<&Sink>,
) -> anyhow::Result<()> {
    task.set_nonblocking(true)?;
    let mut lines = BufReader::with_capacity(512, tokio::net::UnixStream::from_std(task)?).lines();
    // An error counts as EOF: the supervisor has closed the connection with our descriptors unread.
    while let Ok(Some(line)) = lines.next_line().await {
        match serde_json::from_str(&line)? {
            ToClient::Stderr { text } => drop(errors.write(text.as_bytes())?),
            message @ (ToClient::Stopped | ToClient::WantsKeyboard) => {
                client.map(|client| client.offer(&message));
            }
            ToClient::TaskEnded { verdict } => {
                if let Some((messages, what)) = messages.zip(describe_bad_exit(&verdict)) {
                    let line = format!("srun: error: {}: task {rank}: {what}\n", node_name());
                    messages.write(line.as_bytes())?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}

fn describe_bad_exit(verdict: &Verdict) -> Option<String> {
    match (verdict.cause, verdict.exit_code, verdict.signal) {
        (Some(Cause::Launch), ..) => Some(verdict.reason.clone()),
        (_, Some(code @ 1..), _) => Some(format!("Exited with exit code {code}")),
        (_, _, signal) => signal.map(|signal| format!("Killed by {signal}")),
    }
}
