//! Serves a step's ranks with PMI or PMIx, and has the step killed when they cannot go on.

use std::os::unix::net::UnixStream;

use anyhow::Context;
use tokio::sync::{mpsc, oneshot};

use super::delivery::Sender;
use super::io_config::{Mpi, Protocol, message};
use super::pmi::Tree;
use super::pmix::Nodes;
use jobfence_pmi::pmix::exchange;
use jobfence_pmi::{Abort, TaskEnd};
use jobfence_slurm_proto::wire::numbers::{NONE, code, kind};
use jobfence_slurm_proto::wire::{Cancel, StepName};
use jobfence_types::PmixWorld;

pub struct Ranks {
    /// With PMI, each world rank and its socket.
    pub sockets: Vec<(u32, tokio::net::UnixStream)>,
    pub pmix: Option<(UnixStream, PmixWorld)>,
}

/// Serves the tasks until they have ended, or has the step killed. `last_words` then gets the reason.
pub async fn run(
    sender: Sender<'_>,
    mpi: &Mpi,
    ranks: &mut Ranks,
    (ends, mut arrivals): (
        mpsc::UnboundedReceiver<TaskEnd>,
        mpsc::UnboundedReceiver<(u8, Vec<u8>)>,
    ),
    last_words: oneshot::Sender<String>,
) -> anyhow::Result<()> {
    let abort = match &mpi.protocol {
        Protocol::Pmi2(pmi) => {
            let (world, tree) =
                (mpi.pmi_world().context("the step has no PMI")?, Tree::new(sender, pmi));
            tokio::select! {
                abort = jobfence_pmi::serve(&world, &mut ranks.sockets, &tree, ends) => abort,
                Err(error) = tree.receive(arrivals) => Some(Abort::new(error)),
            }
        }
        Protocol::Pmix(pmix) => {
            let (server, world) = ranks.pmix.as_ref().context("the step has no PMIx server")?;
            let (nodes, (passed_on, ours)) =
                (Nodes { sender, mpi, pmix, world }, mpsc::unbounded_channel());
            let sort = async move {
                while let Some((message::PMIX, bytes)) = arrivals.recv().await {
                    // The exchange has ended if this fails.
                    drop(passed_on.send(bytes));
                }
            };
            let abort = tokio::select! {
                abort = exchange(world, server, (&nodes, ours), ends) => abort,
                () = sort => Some(Abort::new(Nodes::mixed("another of its nodes"))),
            };
            if let Some(status) = abort.as_ref().and_then(|abort| abort.status) {
                // The step is killed even if srun has gone.
                drop(nodes.tell_srun_of_abort(status).await);
            }
            abort
        }
    };
    let Some(abort) = abort else { return Ok(()) };
    // This fails only if the first task's streams have, and that is reported.
    drop(last_words.send(format!("jobfence: error: {abort}\n")));
    let name = if mpi.job == sender.srun.job {
        StepName { component: NONE, ..sender.srun.name() }
    } else {
        StepName::new(mpi.job, mpi.step)
    };
    let cancel =
        if abort.is_overrun { Cancel::after_oom_kill(name) } else { Cancel::of_step(name) };
    let (hosts, reader) = &mpi.controllers;
    let is_settled =
        |code| ![code::BUSY, code::TRY_AGAIN].contains(&code) && !code::ON_STANDBY.contains(&code);
    sender
        .deliver(hosts, *reader, (kind::CANCEL_STEP, &cancel), is_settled)
        .await
        .map(drop)
        .context("cannot have the step killed")
}
