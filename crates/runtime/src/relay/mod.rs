//! The relay of a step from our own `srun`, for several tasks, labels, PMI or `--unbuffered`. It runs as the user, inside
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
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, watch};

pub use config::{Place, RelayConfig, Streams};

use crate::hooks::node_name;
use crate::launch::{self, Descriptors, FromClient, ToClient};
use jobfence_pmi::pmix::{NoPeers, exchange};
use jobfence_pmi::{self as pmi, OneNode, TaskEnd};
use jobfence_sys::Channel;
use jobfence_types::{Cause, PmixWorld, Signal, Verdict};
use output::{Outputs, Sink};

/// `client` gives the step's own stdin, stdout and stderr. `tasks` has one attach connection for each task.
pub fn serve(
    config: &RelayConfig,
    client: Option<&Channel>,
    tasks: Vec<UnixStream>,
    pmix: Option<(UnixStream, PmixWorld)>,
) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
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
        // An enclosing step's PMI socket gives way to ours.
        let inherited =
            further.iter().filter(|it| config.world.is_none() || it.0 != pmi::DESCRIPTOR);
        let numbered = Vec::from_iter(inherited.map(|(number, fd)| (*number, fd.as_fd())));
        let ((ends, ended), (aborts, is_aborted)) =
            (mpsc::unbounded_channel(), watch::channel(false));
        let (mut followers, mut sockets) = (Vec::new(), Vec::new());
        for (rank, ((task, input), (stdio, errors))) in
            tasks.into_iter().zip(inputs).zip(opened).enumerate()
        {
            let pty = terminal.iter().filter(|_| config.terminal_task == Some(rank));
            let all = [&input].into_iter().chain(&stdio).chain(pty).map(AsFd::as_fd);
            let (ours, theirs) =
                config.world.as_ref().map(|_| pmi::socket_pair()).transpose()?.unzip();
            let rank = u32::try_from(rank)?;
            sockets.extend(ours.map(|socket| (rank, socket)));
            let own = theirs.iter().map(|socket| (pmi::DESCRIPTOR, socket.as_fd()));
            hand_over(
                &task,
                &Vec::from_iter(all),
                &Vec::from_iter(own.chain(numbered.iter().copied())),
            )?;
            let messages = (config.tasks.len() > 1).then_some(&messages);
            followers.push(follow(
                rank,
                task,
                errors,
                client,
                messages,
                (ends.clone(), is_aborted.clone()),
            ));
        }
        // Close our copies, so that the rest of a pipeline sees EOF or EPIPE when the tasks close theirs.
        drop((further, ends));
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null).and_then(|()| dup2_stdout(&null))?;
        // The supervisor closes the last connection once the step has no processes left.
        let followers = join_all(followers).inspect(|_| {
            cleared.send_replace(true);
        });
        let serve_pmi = async {
            let abort = match (&config.world, &pmix) {
                (Some(world), _) => {
                    pmi::serve(world, &mut sockets, &OneNode::default(), ended).await
                }
                (_, Some((server, world))) => {
                    exchange(world, server, (&NoPeers, mpsc::unbounded_channel().1), ended).await
                }
                _ => None,
            };
            if let Some(abort) = abort {
                aborts.send_replace(true);
                messages.write(format!("srun: error: {abort}\n").as_bytes())?;
            }
            Ok(())
        };
        let (followed, pumped, served) = tokio::join!(followers, join_all(pumps), serve_pmi);
        pumped.into_iter().chain(followed).chain([served]).collect()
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
    let Descriptors { mut stdio, further, .. } = received.unwrap_or_default();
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
    rank: u32,
    task: UnixStream,
    errors: Sink,
    client: Option<&Channel>,
    messages: Option<&Sink>,
    (ends, mut is_aborted): (mpsc::UnboundedSender<TaskEnd>, watch::Receiver<bool>),
) -> anyhow::Result<()> {
    let mut ends = Some(ends);
    task.set_nonblocking(true)?;
    let mut lines = BufReader::with_capacity(512, tokio::net::UnixStream::from_std(task)?).lines();
    loop {
        let line = tokio::select! {
            line = lines.next_line() => line,
            Ok(()) = is_aborted.changed() => {
                // This fails only if the task has already ended.
                drop(lines.get_mut().write_all(&Channel::encode(&FromClient::Signal { signal: Signal::KILL })?).await);
                continue;
            }
        };
        // An error counts as EOF: the supervisor has closed the connection with our descriptors unread.
        let Ok(Some(line)) = line else { break };
        match serde_json::from_str(&line)? {
            ToClient::Stderr { text } => drop(errors.write(text.as_bytes())?),
            message @ (ToClient::Stopped | ToClient::WantsKeyboard) => {
                client.map(|client| client.offer(&message));
            }
            ToClient::TaskEnded { verdict } => {
                // Nothing listens without PMI, or after an abort.
                drop(ends.take().map(|ends| ends.send(TaskEnd { rank, verdict: verdict.clone() })));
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
