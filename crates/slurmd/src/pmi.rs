//! The daemon's part of `--mpi=pmi2`: places a step's node in the tree, and passes messages to the step's relay.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::agent::Agent;
use super::refusal::Refusal;
use super::relay::{Pmi, PmiSocket};
use super::requests::Request;
use super::step_tree::place_in_tree;
use jobfence_slurm_proto::hostlist;
use jobfence_slurm_proto::wire::numbers::{NONE, code, mpi, step};
use jobfence_slurm_proto::wire::{ForStep, StepLaunch, Text};
use jobfence_types::Uid;

/// Slurm's limit on the components of a heterogeneous job, whose ids follow the first's.
const MAX_COMPONENTS: u32 = 128;
const DEFAULT_TREE_WIDTH: usize = 16;
const MAX_NODES: u32 = 1 << 16;
const MAX_MAPPING_BYTES: usize = 64 << 10;

impl Agent {
    /// `host` is srun's. `None` unless the step asks for PMI.
    pub async fn plan_pmi(
        &self,
        message: &StepLaunch,
        host: IpAddr,
    ) -> anyhow::Result<Option<Pmi>> {
        // As under slurmd, `salloc`'s shell gets none.
        if message.mpi != mpi::PMI2 || message.step.step == step::INTERACTIVE {
            return Ok(None);
        }
        let site = self.settings.site();
        let variable = |name: &str| {
            let value = message
                .env
                .iter()
                .find_map(|it| it.bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            value.map(String::from_utf8_lossy).with_context(|| format!("srun has not set {name}"))
        };
        let [port, nodes, mapping] = Pmi::FOR_THE_NODE.map(variable);
        let is_combined = message.component != NONE;
        let (count, size, offset) = match is_combined {
            true => (
                message.combined_node_count,
                message.combined_task_count,
                message.combined_node_offset,
            ),
            false => (message.node_count, message.task_count, 0),
        };
        let own = hostlist::position(&message.nodes.lossy(), &site.name)?
            .context("this node is not among the step's")?;
        let node_index = u32::try_from(own)?.saturating_add(offset);
        ensure!(node_index < count && count <= MAX_NODES, "the step's count of nodes is wrong");
        let mapping = mapping?.into_owned();
        ensure!(mapping.len() <= MAX_MAPPING_BYTES, "the map of the step's ranks is too long");
        let asked = variable("SLURM_PMI2_TREE_WIDTH")
            .ok()
            .and_then(|it| it.parse().ok())
            .filter(|width| *width >= 2);
        let width = asked
            .or(site.settings.number("TreeWidth")?)
            .filter(|width| *width > 0)
            .unwrap_or(DEFAULT_TREE_WIDTH);
        // srun is the tree's root.
        let (above, below) = place_in_tree(node_index as usize + 1, count as usize + 1, width);
        let parent = match above.and_then(|index| index.checked_sub(1)) {
            Some(index) => {
                let names = hostlist::expand(&nodes?)?;
                let name =
                    names.get(index).context("srun's list of the step's nodes is too short")?;
                let found = self
                    .addresses_of(std::slice::from_ref(name), &Text::default())
                    .await
                    .remove(name);
                Some(
                    found
                        .map(|it| (it.host, it.port))
                        .with_context(|| format!("{name:?} has no address"))?,
                )
            }
            None => None,
        };
        let random =
            getrandom::u64().map_err(|error| anyhow::anyhow!("cannot name a socket: {error}"))?;
        let leader = Some(message.combined_leader).filter(|id| ![0, NONE].contains(id));
        Ok(Some(Pmi {
            socket: PmiSocket {
                job: leader.unwrap_or(message.step.job),
                name: format!("jobfence-pmi-{random:016x}"),
            },
            step: message.step.step,
            size,
            first_rank: Some(message.rank_offset).filter(|it| *it != NONE).unwrap_or(0),
            mapping,
            srun: SocketAddr::new(host, port?.parse().context("SLURM_PMI2_SRUN_PORT")?),
            node_index,
            nodes_below: below.try_into()?,
            parent,
            controllers: (
                site.contact.hosts.iter().map(|it| (it.host.clone(), it.port)).collect(),
                site.contact.reader,
            ),
            spool: site.settings.get("SlurmdSpoolDir").unwrap_or("/var/spool/slurmd").to_owned(),
        }))
    }

    /// Unlike slurmd, this opens no path that the sender names. The path only says which step is meant.
    pub async fn pass_to_step(&self, request: &Request) -> Result<u32, Refusal> {
        let ForStep { path, data, .. } = request.read()?;
        let path = path.lossy();
        let mut parts = path.rsplit('.').map(str::parse::<u32>);
        let (Some(Ok(step)), Some(Ok(job))) = (parts.next(), parts.next()) else {
            return Err(Refusal::unsupported("bytes can be passed only to a step's PMI server"));
        };
        // Not logged: in a wide step, a node may hear of a step before it has launched it.
        let Some((owner, socket)) = self.find_socket(request.sender, job, step).await else {
            return Ok(code::UNKNOWN_JOB);
        };
        request.ensure_from(owner)?;
        let timeout = self.settings.site().message_timeout / 2;
        let done = tokio::time::timeout(timeout, deliver(&socket, owner, &data.0)).await;
        if let Err(error) = done.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            tracing::debug!(job, "a PMI message is not passed on: {error:#}");
            return Ok(code::TRY_AGAIN);
        }
        Ok(code::OK)
    }

    /// Also returns the step's owner.
    async fn find_socket(&self, sender: Uid, job: u32, step: u32) -> Option<(Uid, PmiSocket)> {
        for id in job..job.saturating_add(MAX_COMPONENTS) {
            // No credential proves that a job is another's component, so that is believed only of the sender's own.
            let Some(run) = self.run_of(id).await.filter(|run| id == job || run.uid == sender)
            else {
                continue;
            };
            let socket =
                run.find(step).and_then(|id| run.steps.get(&id)?.srun.as_ref()?.pmi_socket.clone());
            if let Some(socket) = socket.filter(|socket| socket.job == job) {
                return Some((run.uid, socket));
            }
        }
        None
    }
}

async fn deliver(socket: &PmiSocket, owner: Uid, data: &[u8]) -> anyhow::Result<()> {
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
    stream.write_u32(data.len().try_into()?).await?;
    Ok(stream.write_all(data).await?)
}
