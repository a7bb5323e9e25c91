//! Passes requests to a step's relay: other nodes' MPI messages, and `sattach`.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::agent::Agent;
use super::allocation::os_text;
use super::link::Reply;
use super::refusal::Refusal;
use super::relay::{Pmix, Reader, Srun, StepSocket, message};
use super::requests::Request;
use jobfence_slurm_proto::wire::numbers::{code, kind};
use jobfence_slurm_proto::wire::{Attach, Attached, ForStep};
use jobfence_types::{JobId, Uid};

/// Slurm's limit on the components of a heterogeneous job, whose ids follow the first's.
const MAX_COMPONENTS: u32 = 128;
/// How many of a step's last readers are told of its end, if its relay cannot tell them.
const READERS_KEPT: usize = 16;
const MAX_KEY_BYTES: usize = 4096;

impl Agent {
    /// Unlike slurmd, this opens no path that the sender names. The path only says which step is meant.
    pub async fn pass_to_step(&self, request: &Request) -> Result<u32, Refusal> {
        let ForStep { path, data, .. } = request.read()?;
        let path = path.lossy();
        let mut parts = path.rsplit('.');
        let mut number = || parts.next()?.parse::<u32>().ok();
        let (Some(step), Some(job)) = (number(), number()) else {
            return Err(Refusal::unsupported("bytes can be passed only to a step's MPI server"));
        };
        let kind = match parts.next() {
            Some(Pmix::PATH) => message::PMIX,
            Some("pmix") => message::FOREIGN_PMIX,
            _ => message::PMI2,
        };
        // Not logged: in a wide step, a node may hear of a step before it has launched it.
        let (owner, socket) = match self.find_socket(request.sender, job, step).await {
            Ok(found) => found,
            Err(code) => return Ok(code),
        };
        request.ensure_from(owner)?;
        if let Err(error) = self.deliver(&socket, owner, kind, &data.0).await {
            tracing::debug!(job, "an MPI message is not passed on: {error:#}");
            return Ok(code::TRY_AGAIN);
        }
        Ok(code::OK)
    }

    /// Also returns the step's owner. The error is the code that says whether the step has ended, or is yet to come.
    async fn find_socket(
        &self,
        sender: Uid,
        job: u32,
        step: u32,
    ) -> Result<(Uid, StepSocket), u32> {
        let mut code = code::UNKNOWN_JOB;
        for slot in (job..job.saturating_add(MAX_COMPONENTS)).filter_map(|id| self.jobs.find(id)) {
            let record = &slot.entry.lock().await.record;
            // No credential proves that a job is another's component, so that is believed only of the sender's own.
            let Some(run) = record.run.as_ref().filter(|run| slot.job == job || run.uid == sender)
            else {
                continue;
            };
            let srun = run.find(step).and_then(|id| run.steps.get(&id)?.srun.as_ref());
            match srun.and_then(|srun| srun.socket.as_ref()) {
                Some(socket) if socket.mpi_job == Some(job) => {
                    return Ok((run.uid, socket.clone()));
                }
                None if run.ended_mpi_steps.contains(&(job, step)) => code = code::ALREADY_DONE,
                _ => {}
            }
        }
        Err(code)
    }

    pub async fn attach(&self, request: &Request) -> Result<Reply, Refusal> {
        let (message, site): (Attach, _) = (request.read()?, self.settings.site());
        let answer = |code, tasks, program| {
            Ok(request.reply(kind::ATTACHED, &Attached::new(&site.name, code, tasks, program)))
        };
        let (slot, run) = (self.jobs.find(message.step.job), self.run_of(message.step.job).await);
        let found = slot.zip(run).and_then(|(slot, run)| {
            let id = run.find(message.step.step)?;
            let srun = run.steps.get(&id)?.srun.clone()?;
            Some((slot, run.uid, id, srun.socket.clone()?, srun))
        });
        let Some((slot, owner, id, socket, srun)) = found else {
            return answer(code::UNKNOWN_JOB, Vec::new(), "");
        };
        if request.ensure_from(owner).is_err() {
            tracing::warn!(job = slot.job, by = %request.sender, "refused sattach to another user's step");
            return answer(code::NOT_PERMITTED, Vec::new(), "");
        }
        self.log_request(
            request.sender,
            slot.job,
            &format!("attach to step {}", message.step.step),
        )
        .await;
        let reader = reader(request, &message, srun).map_err(Refusal::malformed)?;
        // First, so that it is told even if the step ends now.
        self.change_run(&slot, |run| {
            run.steps.get_mut(&id).into_iter().for_each(|step| {
                step.readers.drain(..step.readers.len().saturating_sub(READERS_KEPT - 1));
                step.readers.push(reader.clone());
            })
        })
        .await;
        let bytes = serde_json::to_vec(&reader).map_err(Refusal::malformed)?;
        let report = self.node.measure(JobId(slot.job.into()), id).await.ok();
        let (Some(step), Ok(())) = (
            report.as_ref().and_then(|job| job.step(id)),
            self.deliver(&socket, owner, message::ATTACH, &bytes).await,
        ) else {
            return answer(code::UNKNOWN_JOB, Vec::new(), "");
        };
        let pids = step.tasks.iter().flat_map(|tasks| &tasks.task_pids);
        let pid_of = |index| {
            pids.clone().find(|(_, own)| *own == index).map_or(0, |(pid, _)| pid.cast_unsigned())
        };
        answer(
            code::OK,
            reader.srun.ranks.iter().copied().zip((0..).map(pid_of)).collect(),
            &step.name,
        )
    }

    async fn deliver(
        &self,
        socket: &StepSocket,
        owner: Uid,
        kind: u8,
        data: &[u8],
    ) -> anyhow::Result<()> {
        let send = async {
            let address = std::os::unix::net::SocketAddr::from_abstract_name(&socket.name)?.into();
            let mut stream = loop {
                match tokio::net::UnixStream::connect_addr(&address).await {
                    // Any user can fill the backlog, which the relay keeps emptying.
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        tokio::time::sleep(Duration::from_millis(2)).await
                    }
                    connected => break connected?,
                }
            };
            // Another user could have taken the name of a relay that has died.
            ensure!(stream.peer_cred()?.uid() == owner.0, "its socket is another user's");
            // Wait until it has accepted, since bytes in a connection that it never accepts would stay charged to us.
            stream.read_u8().await?;
            stream
                .write_all(&[&[kind][..], &u32::try_from(data.len())?.to_be_bytes()].concat())
                .await?;
            Ok(stream.write_all(data).await?)
        };
        tokio::time::timeout(self.settings.site().message_timeout / 2, send).await?
    }
}

fn reader(request: &Request, message: &Attach, srun: Srun) -> anyhow::Result<Reader> {
    let address = |ports: &[u16]| {
        let port = ports
            .iter()
            .cycle()
            .nth(srun.node_index as usize)
            .context("sattach listens on no port")?;
        anyhow::Ok(SocketAddr::new(request.origin.ip(), *port))
    };
    ensure!(message.key.bytes().len() <= MAX_KEY_BYTES, "its key is too long");
    let (replies, streams) = (address(&message.reply_ports.0)?, address(&message.io_ports.0)?);
    let srun = Srun { protocol: request.reply_version(), replies, streams, socket: None, ..srun };
    Ok(Reader { srun, uid: request.sender, key: os_text(&message.key) })
}
