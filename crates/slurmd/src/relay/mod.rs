//! A step's I/O relay. It runs as the user and needs no daemon: it opens the tasks' files, copies their
//! streams to and from srun, and reports each exit to srun.

mod connection;
mod input;
mod io_config;
mod pmi;
mod stdio;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::FutureExt;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

pub use io_config::{
    IoConfig, Place, Pmi, PmiSocket, Srun, Streams, VERSION as IO_CONFIG_VERSION,
    WITH_PMI as IO_CONFIG_WITH_PMI, Window,
};

use super::lock::lock;
use super::wait_status::wait_status;
use input::Input;
use io_config::DAEMON_TIMEOUT;
use jobfence_pmi::TaskEnd;
use jobfence_runtime::launch::{Descriptors, FromClient, ToClient};
use jobfence_slurm_proto::wire::numbers::{code, kind, packet};
use jobfence_slurm_proto::wire::{Greeting, Launched, TasksExited, Wire};
use jobfence_sys::Channel;
use jobfence_types::{Cause, Signal, Verdict};
use stdio::{Sink, Stdio};

/// A task's rank and wait status.
type Exit = (u32, u32);

struct Shared {
    io_config: IoConfig,
    /// The failure reasons already printed, so that tasks that fail in the same way print only one message.
    reasons_given: Mutex<BTreeSet<String>>,
}

/// A task's part in a step with PMI.
struct PmiTask {
    world_rank: u32,
    socket: OwnedFd,
    ends: mpsc::UnboundedSender<TaskEnd>,
    /// The first task's stderr stays open for the reason of an abort.
    last_words: Option<oneshot::Receiver<String>>,
}

pub fn relay(
    io_config: &serde_json::Value,
    tasks: Vec<UnixStream>,
    tmpdir: &Path,
) -> anyhow::Result<()> {
    ensure!(
        io_config["version"] == io_config::VERSION || io_config["version"] == io_config::WITH_PMI,
        "the job was started by an earlier release, which cannot run this step"
    );
    let shared = Arc::new(Shared {
        io_config: IoConfig::deserialize(io_config)?,
        reasons_given: Mutex::default(),
    });
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(
        shared,
        tasks,
        Input::new(tmpdir.to_owned()),
    ))
}

async fn serve(shared: Arc<Shared>, tasks: Vec<UnixStream>, input: Input) -> anyhow::Result<()> {
    let io_config = &shared.io_config;
    let (outbox, packets) = mpsc::channel(64);
    // Open all files before any task starts, since opening an output file truncates it.
    let opened = io_config
        .tasks
        .iter()
        .zip(0..)
        .map(|(streams, local)| Stdio::open(io_config, streams, local, (&input, &outbox)));
    let all = match opened.collect::<anyhow::Result<Vec<_>>>() {
        Ok(all) => all,
        Err(error) => {
            return send_launch_error(io_config, &format!("jobfence: {error:#}\n"))
                .await
                .and(Err(error));
        }
    };
    let mut running = JoinSet::new();
    let count = |place: fn(&Streams) -> &Place| {
        io_config.tasks.iter().map(|task| u32::from(*place(task) == Place::Srun)).sum()
    };
    if let Some(stream) =
        connect(io_config, count(|task| &task.output), count(|task| &task.error)).await?
    {
        running.spawn(async move {
            connection::carry(stream, outbox, packets, input).await;
            Ok(())
        });
    }
    if let Some(first) = all.first() {
        first
            .say(&io_config.remarks.iter().map(|line| format!("{line}\n")).collect::<String>())
            .await;
    }
    let (exits, exited) = mpsc::unbounded_channel();
    let with_pmi = io_config.srun.as_ref().map(|(srun, _)| srun).zip(io_config.pmi.as_ref());
    let tree = with_pmi.map(|(srun, pmi)| pmi::Tree::new(io_config, srun, pmi)).transpose()?;
    let ((ends, ended), (speaker, last_words)) = (mpsc::unbounded_channel(), oneshot::channel());
    let (mut sockets, mut last_words) = (Vec::new(), Some(last_words));
    for ((stdio, streams), task) in all.into_iter().zip(&io_config.tasks).zip(tasks) {
        let mut own = None;
        if let Some((_, pmi)) = with_pmi {
            let ((ours, socket), world_rank) =
                (jobfence_pmi::socket_pair()?, streams.rank.saturating_add(pmi.first_rank));
            sockets.push((world_rank, ours));
            own = Some(PmiTask {
                world_rank,
                socket,
                ends: ends.clone(),
                last_words: last_words.take(),
            });
        }
        running.spawn(serve_task(shared.clone(), streams.rank, stdio, task, own, exits.clone()));
    }
    drop((exits, ends));
    let serve_pmi = async {
        let Some(tree) = &tree else { return Ok(()) };
        tree.run(&mut sockets, ended, speaker).await
    };
    // If an abort cannot be delivered we exit at once, and the supervisor ends this node's tasks.
    let (reported, ()) = tokio::try_join!(report(io_config, exited).map(anyhow::Ok), serve_pmi)?;
    running.join_all().await.into_iter().chain([reported]).collect()
}

/// Opens the I/O connection to srun. `None` for a batch script.
async fn connect(
    io_config: &IoConfig,
    stdout_streams: u32,
    stderr_streams: u32,
) -> anyhow::Result<Option<TcpStream>> {
    let Some((srun, key)) = &io_config.srun else { return Ok(None) };
    let greeting = Greeting {
        version: srun.protocol.number(),
        node_index: srun.node_index,
        stdout_streams,
        stderr_streams,
        key: key.as_bytes().into(),
    };
    let stream = connection::open(srun.streams, srun.protocol, &greeting).await;
    stream.map(Some).with_context(|| format!("cannot reach srun at {}", srun.streams))
}

/// Sends srun the reason why a step cannot start. srun would otherwise print only an error code's generic text.
async fn send_launch_error(io_config: &IoConfig, text: &str) -> anyhow::Result<()> {
    let Some((stream, first)) = connect(io_config, 0, 1).await?.zip(io_config.tasks.first()) else {
        return Ok(());
    };
    let (outbox, packets) = mpsc::channel(64);
    let sink = Sink::to_srun(packet::STDERR, first.rank, 0, &outbox);
    let say = async move {
        sink.write(text.as_bytes()).await;
        sink.write(&[]).await;
    };
    tokio::join!(say, connection::carry(stream, outbox, packets, Input::new(PathBuf::new())));
    Ok(())
}

/// Serves one task: sends it its descriptors, waits for its exit, and drains its output.
async fn serve_task(
    shared: Arc<Shared>,
    rank: u32,
    mut stdio: Stdio,
    task: UnixStream,
    pmi: Option<PmiTask>,
    exits: mpsc::UnboundedSender<Exit>,
) -> anyhow::Result<()> {
    let descriptors = std::mem::take(&mut stdio.descriptors);
    // Sending fails if the task has already failed, and then its verdict says why.
    drop(Descriptors::send(
        &Channel::new(task.try_clone()?),
        &Vec::from_iter(descriptors.iter().map(AsFd::as_fd)),
        &Vec::from_iter(pmi.iter().map(|pmi| (jobfence_pmi::DESCRIPTOR, pmi.socket.as_fd()))),
    ));
    drop(descriptors);
    // `socket` is dropped here, so that the server sees EOF when the task closes its own copy.
    let (ends, last_words) = pmi.map(|it| ((it.world_rank, it.ends), it.last_words)).unzip();
    // Said at once, since an srun whose step is killed may not wait for output.
    let say_last_words = async {
        if let Some(last_words) = last_words.flatten()
            && let Ok(text) = last_words.await
        {
            stdio.say(&text).await;
        }
    };
    let follow = async {
        let verdict = await_verdict(task, &stdio).await?;
        if let Some(text) = shared.explain(&verdict) {
            stdio.say(&text).await;
        }
        if let Some((world_rank, ends)) = ends {
            // After an abort, nothing listens.
            drop(ends.send(TaskEnd { rank: world_rank, verdict: verdict.clone() }));
        }
        exits.send((rank, wait_status(&verdict)))?;
        drop(exits);
        anyhow::Ok(())
    };
    tokio::join!(follow, say_last_words).0?;
    stdio.pumps.join_all().await;
    for sink in stdio.sinks {
        sink.write(&[]).await;
    }
    Ok(())
}

/// Acts on the supervisor's messages about one task, until it has ended.
async fn await_verdict(task: UnixStream, stdio: &Stdio) -> anyhow::Result<Verdict> {
    task.set_nonblocking(true)?;
    let (news, mut orders) = tokio::net::UnixStream::from_std(task)?.into_split();
    let mut news = BufReader::with_capacity(512, news).lines();
    Ok(loop {
        let line = news.next_line().await.ok().flatten();
        match line.map(|line| serde_json::from_str(&line)).transpose()? {
            Some(ToClient::TaskEnded { verdict }) => break verdict,
            Some(ToClient::Stderr { text }) => stdio.say(&text).await,
            // Continue the task, since there is no shell to do so after Ctrl-Z.
            Some(ToClient::Stopped) => {
                orders
                    .write_all(&Channel::encode(&FromClient::Signal { signal: Signal::CONT })?)
                    .await?
            }
            Some(_) => {}
            None => break Verdict::ended(Cause::NodeFault, "the job's supervisor died"),
        }
    })
}

impl Shared {
    /// The error line for a task's end. `None` if it needs no explanation, or Slurm has already reported it.
    fn explain(&self, verdict: &Verdict) -> Option<String> {
        let IoConfig { step, node, .. } = &self.io_config;
        // Use Slurm's wording, since tools search for it.
        let start = match verdict.cause? {
            Cause::Exit
            | Cause::Signal
            | Cause::Interrupt
            | Cause::Cancel
            | Cause::TimeLimit
            | Cause::Preemption => return None,
            Cause::MemoryLimit | Cause::GpuMemoryLimit => {
                format!("Detected an oom_kill event in StepId={step} on {node}")
            }
            _ => format!("StepId={step} on {node}"),
        };
        let is_new = lock(&self.reasons_given).insert(verdict.reason.clone());
        is_new.then(|| format!("jobfence: error: {start}: {}\n", verdict.reason))
    }
}

/// Reports the launch and each exit to srun. If that fails, the daemon tries again when the step has ended.
async fn report(
    io_config: &IoConfig,
    mut exited: mpsc::UnboundedReceiver<Exit>,
) -> anyhow::Result<()> {
    let (mut exits, mut result) = (Vec::new(), Ok(()));
    let srun = io_config.srun.as_ref().map(|(srun, _)| srun);
    if let Some(srun) = srun {
        result = send_with_retries(
            io_config,
            srun,
            kind::LAUNCHED,
            &Launched::new(srun.name(), code::OK, &io_config.node, srun.ranks.clone()),
        )
        .await;
    }
    while exited.recv_many(&mut exits, usize::from(u16::MAX)).await > 0 {
        let mut by_status: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
        exits.drain(..).for_each(|(rank, status)| by_status.entry(status).or_default().push(rank));
        for (status, ranks) in by_status {
            if let (Some(srun), Ok(())) = (srun, &result) {
                result = send_with_retries(
                    io_config,
                    srun,
                    kind::TASKS_EXITED,
                    &TasksExited::new(srun.name(), srun.reported(status), ranks),
                )
                .await;
            }
        }
    }
    result
}

async fn send_with_retries(
    io_config: &IoConfig,
    srun: &Srun,
    kind: u16,
    body: &(impl Wire + Sync),
) -> anyhow::Result<()> {
    let (signer, began) = (io_config.signer(), std::time::Instant::now());
    for pause in [100, 200, 400, 800].map(Duration::from_millis) {
        if srun.tell(&*signer, io_config.uid, kind, body).await.is_ok() {
            return Ok(());
        }
        // The daemon serves the sack socket, and may be restarting.
        while io_config.sack.is_some()
            && began.elapsed() < DAEMON_TIMEOUT
            && signer.encode_token(&[], io_config.uid).await.is_err()
        {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        tokio::time::sleep(pause).await;
    }
    srun.tell(&*signer, io_config.uid, kind, body)
        .await
        .with_context(|| format!("cannot reach srun at {}", srun.replies))
}
