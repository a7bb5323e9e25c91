//! A step's I/O relay. It runs as the user and needs no daemon: it opens the tasks' files, copies their
//! streams to and from srun, and reports each exit to srun.

mod connection;
mod delivery;
mod exits;
mod inbox;
mod input;
mod io_config;
mod mpi;
mod pmi;
mod pmix;
mod readers;
mod stdio;
mod task;
mod x11;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::FutureExt;
use serde::Deserialize;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

pub use io_config::{
    IoConfig, Mpi, Place, Pmi, Pmix, Protocol, Reader, Srun, StepSocket, Streams,
    VERSION as IO_CONFIG_VERSION, Window, X11, message,
};

use connection::Peer;
use delivery::Sender;
use exits::Exits;
use inbox::Inbox;
use input::Input;
use jobfence_runtime::supervisor::RelaySockets;
use jobfence_slurm_proto::wire::numbers::packet;
use readers::Readers;
use stdio::{Outbox, Sink, Stdio};
use task::{MpiTask, Shared};
use x11::Display;

/// How long the step's end waits for a `sattach` to take the last output.
const READER_TIMEOUT: Duration = Duration::from_secs(1);

pub fn relay(
    io_config: &serde_json::Value,
    sockets: RelaySockets,
    tmpdir: &Path,
) -> anyhow::Result<()> {
    ensure!(
        io_config["version"] == io_config::VERSION
            || io_config["version"] == io_config::WITH_ADDITIONS,
        "the job was started by an earlier release, which cannot run this step"
    );
    let io_config = Arc::new(IoConfig::deserialize(io_config)?);
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(serve(io_config, sockets, tmpdir))
}

async fn serve(
    io_config: Arc<IoConfig>,
    sockets: RelaySockets,
    tmpdir: &Path,
) -> anyhow::Result<()> {
    let (input, readers, (to_srun, packets)) =
        (Input::new(tmpdir.to_owned()), Arc::<Readers>::default(), mpsc::channel(64));
    let outbox = Outbox { srun: to_srun, readers: readers.clone() };
    let (all, display) = match open(&io_config, (&input, &outbox), tmpdir) {
        Ok(opened) => opened,
        Err(error) => {
            return send_launch_error(&io_config, &format!("jobfence: {error:#}\n"))
                .await
                .and(Err(error));
        }
    };
    let srun = io_config.srun.as_ref().map(|(srun, _)| srun);
    let inbox = srun.and_then(|srun| srun.socket.as_ref()).map(Inbox::bind).transpose()?;
    let mut carrier = None;
    if let Some((srun, key)) = &io_config.srun {
        let stream = connection::open(srun, key, io_config.streams_to_srun()).await?;
        carrier = Some(tokio::spawn(connection::carry(
            stream,
            (outbox.srun, packets),
            input.clone(),
            Peer::Srun,
        )));
    }
    if let Some(first) = all.first() {
        first
            .say(&io_config.remarks.iter().map(|line| format!("{line}\n")).collect::<String>())
            .await;
    }

    let variables = display.as_ref().map(|display| display.variables.clone());
    let shared = Arc::new(Shared {
        io_config: io_config.clone(),
        variables,
        reasons_given: Mutex::default(),
        pids: watch::Sender::default(),
    });
    let ((exits, exited), (ends, ended), (speaker, last_words)) =
        (watch::channel(Exits::new()), mpsc::unbounded_channel(), oneshot::channel());
    let (mut ranks, mut last_words, mut tasks) =
        (mpi::Ranks { sockets: Vec::new(), pmix: sockets.pmix }, Some(last_words), JoinSet::new());
    for ((stdio, streams), task) in all.into_iter().zip(&io_config.tasks).zip(sockets.tasks) {
        let mut own = None;
        if let Some(mpi) = &io_config.mpi {
            let world_rank = streams.rank.saturating_add(mpi.first_rank);
            let (ours, socket) = matches!(mpi.protocol, Protocol::Pmi2(_))
                .then(jobfence_pmi::socket_pair)
                .transpose()?
                .unzip();
            ranks.sockets.extend(ours.map(|ours| (world_rank, ours)));
            own = Some(MpiTask {
                world_rank,
                socket,
                ends: ends.clone(),
                last_words: last_words.take(),
            });
        }
        tasks.spawn(task::serve(shared.clone(), streams.rank, stdio, task, own, exits.clone()));
    }
    drop((exits, ends));

    let ((for_mpi, arrivals), mut attached) = (mpsc::unbounded_channel(), JoinSet::new());
    let serve_mpi = async {
        let Some((srun, mpi)) = srun.zip(io_config.mpi.as_ref()) else { return Ok(()) };
        mpi::run(
            Sender { io_config: &io_config, srun },
            mpi,
            &mut ranks,
            (ended, arrivals),
            speaker,
        )
        .await
    };
    let take_messages = async {
        let Some(inbox) = &inbox else { return std::future::pending().await };
        loop {
            match inbox.next().await? {
                (message::ATTACH, bytes) => {
                    while attached.try_join_next().is_some() {}
                    attached.spawn(attach(
                        io_config.clone(),
                        serde_json::from_slice(&bytes)?,
                        (readers.clone(), input.clone()),
                        exited.clone(),
                    ));
                }
                // Nothing listens after an abort.
                other => drop(for_mpi.send(other)),
            }
        }
    };
    let report = exits::report_to_srun(&io_config, shared.pids.subscribe(), exited.clone());
    // If an abort cannot be delivered we exit at once, and the supervisor ends this node's tasks.
    let work = async {
        tokio::try_join!(report.map(anyhow::Ok), tasks.join_all().map(anyhow::Ok), serve_mpi)
    };
    let (reported, served, ()) = tokio::select! {
        done = work => done?,
        failed = take_messages => return failed,
    };
    drop(inbox);
    readers.close();
    let (carried, _) = tokio::join!(
        futures_util::future::OptionFuture::from(carrier),
        tokio::time::timeout(READER_TIMEOUT, attached.join_all())
    );
    carried.transpose()?;
    served.into_iter().chain([reported]).chain(display.map(Display::close)).collect()
}

/// Opens all files before any task starts, since opening an output file truncates it.
fn open(
    io_config: &Arc<IoConfig>,
    ends: (&Input, &Outbox),
    tmpdir: &Path,
) -> anyhow::Result<(Vec<Stdio>, Option<Display>)> {
    let all = io_config
        .tasks
        .iter()
        .zip(0..)
        .map(|(streams, local)| Stdio::open(io_config, streams, local, ends));
    let all = all.collect::<anyhow::Result<_>>()?;
    let display = io_config
        .x11
        .as_ref()
        .map(|x11| Display::open(io_config, x11, tmpdir).context("cannot forward X11"));
    Ok((all, display.transpose()?))
}

/// Sends srun the reason why a step cannot start. srun would otherwise print only an error code's generic text.
async fn send_launch_error(io_config: &IoConfig, text: &str) -> anyhow::Result<()> {
    let Some(((srun, key), first)) = io_config.srun.as_ref().zip(io_config.tasks.first()) else {
        return Ok(());
    };
    let (stream, (to_srun, packets)) =
        (connection::open(srun, key, (0, 1)).await?, mpsc::channel(64));
    let sink = Sink::to_srun(
        packet::STDERR,
        first.rank,
        0,
        &Outbox { srun: to_srun.clone(), readers: Arc::default() },
    );
    let say = async move {
        sink.write(text.as_bytes()).await;
        sink.write(&[]).await;
    };
    tokio::join!(
        say,
        connection::carry(stream, (to_srun, packets), Input::new(PathBuf::new()), Peer::Srun)
    );
    Ok(())
}

/// Serves one `sattach`. An error means that it has gone.
async fn attach(
    io_config: Arc<IoConfig>,
    reader: Reader,
    (readers, input): (Arc<Readers>, Input),
    exits: watch::Receiver<Exits>,
) -> anyhow::Result<()> {
    let queue = readers.attach();
    let stream = connection::open(&reader.srun, &reader.key, io_config.streams_to_srun()).await?;
    let task_count = io_config.tasks.iter().filter(|task| task.input == Place::Srun).count();
    // An admin's `sattach` takes no message that the user has signed, so the daemon tells it.
    let report = async {
        if reader.uid == io_config.uid {
            exits::report(&io_config, &reader.srun, exits).await
        } else {
            Ok(())
        }
    };
    tokio::join!(connection::carry(stream, queue, input, Peer::Sattach { task_count }), report).1
}
