//! The relay's work for one task.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot, watch};

use super::exits::{Exits, Pids};
use super::io_config::IoConfig;
use super::stdio::Stdio;
use crate::lock::lock;
use crate::wait_status::wait_status;
use jobfence_pmi::TaskEnd;
use jobfence_runtime::launch::{Descriptors, Environment, FromClient, ToClient};
use jobfence_sys::Channel;
use jobfence_types::{Cause, Signal, Verdict};

pub struct Shared {
    pub io_config: Arc<IoConfig>,
    /// Those that only the relay knows.
    pub variables: Option<Environment>,
    /// The failure reasons already printed, so that tasks that fail in the same way print only one message.
    pub reasons_given: Mutex<BTreeSet<String>>,
    pub pids: watch::Sender<Pids>,
}

/// A task's part in a step with `--mpi`.
pub struct MpiTask {
    pub world_rank: u32,
    /// For PMI.
    pub socket: Option<OwnedFd>,
    pub ends: mpsc::UnboundedSender<TaskEnd>,
    /// The first task's stderr stays open for the reason of an abort.
    pub last_words: Option<oneshot::Receiver<String>>,
}

/// Serves one task: sends it its descriptors, waits for its exit, and drains its output.
pub async fn serve(
    shared: Arc<Shared>,
    rank: u32,
    mut stdio: Stdio,
    task: UnixStream,
    mpi: Option<MpiTask>,
    exits: watch::Sender<Exits>,
) -> anyhow::Result<()> {
    let descriptors = std::mem::take(&mut stdio.descriptors);
    let (channel, socket) =
        (Channel::new(task.try_clone()?), mpi.as_ref().and_then(|it| it.socket.as_ref()));
    // Sending fails if the task has already failed, and then its verdict says why.
    drop(
        shared.variables.as_ref().map(|variables| Descriptors::send_variables(&channel, variables)),
    );
    drop(Descriptors::send(
        &channel,
        &Vec::from_iter(descriptors.iter().map(AsFd::as_fd)),
        &Vec::from_iter(socket.map(|socket| (jobfence_pmi::DESCRIPTOR, socket.as_fd()))),
    ));
    drop((descriptors, channel));
    // `socket` is dropped here, so that the server sees EOF when the task closes its own copy.
    let (ends, last_words) = mpi.map(|it| ((it.world_rank, it.ends), it.last_words)).unzip();
    // Said at once, since an srun whose step is killed may not wait for output.
    let say_last_words = async {
        if let Some(last_words) = last_words.flatten()
            && let Ok(text) = last_words.await
        {
            stdio.say(&text).await;
        }
    };
    let follow = async {
        let note_pid = |pid| shared.pids.send_modify(|pids| pids.extend([(rank, pid)]));
        let verdict = await_verdict(task, &stdio, note_pid).await?;
        note_pid(0);
        if let Some(text) = shared.explain(&verdict) {
            stdio.say(&text).await;
        }
        if let Some((world_rank, ends)) = ends {
            // After an abort, nothing listens.
            drop(ends.send(TaskEnd { rank: world_rank, verdict: verdict.clone() }));
        }
        exits.send_modify(|all| all.push((rank, wait_status(&verdict))));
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
async fn await_verdict(
    task: UnixStream,
    stdio: &Stdio,
    note_pid: impl Fn(u32),
) -> anyhow::Result<Verdict> {
    task.set_nonblocking(true)?;
    let (news, mut orders) = tokio::net::UnixStream::from_std(task)?.into_split();
    let mut news = BufReader::with_capacity(512, news).lines();
    Ok(loop {
        let line = news.next_line().await.ok().flatten();
        match line.map(|line| serde_json::from_str(&line)).transpose()? {
            Some(ToClient::TaskEnded { verdict }) => break verdict,
            Some(ToClient::Stderr { text }) => stdio.say(&text).await,
            Some(ToClient::Held { pid }) => note_pid(pid.cast_unsigned()),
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
        let IoConfig { step, node, .. } = &*self.io_config;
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
