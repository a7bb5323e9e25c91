//! The daemon's part of `--mpi=pmi2`: places a step's node in the tree, and passes messages to the step's relay.

use std::net::{IpAddr, SocketAddr};
use std::os::linux::net::SocketAddrExt;

use anyhow::{Context, ensure};
use tokio::io::AsyncWriteExt;

use super::agent::Agent;
use super::refusal::Refusal;
use super::relay::{Pmi, Srun};
use super::requests::Request;
use super::step_tree::place_in_tree;
use jobfence_slurm_proto::hostlist;
use jobfence_slurm_proto::wire::numbers::{NONE, code, kind, mpi};
use jobfence_slurm_proto::wire::{Cancel, ForStep, StepLaunch, StepName, Text};
use jobfence_types::Uid;

/// Slurm's limit on the components of a heterogeneous job, whose ids follow the first's.
const MAX_COMPONENTS: u32 = 128;
const DEFAULT_TREE_WIDTH: usize = 16;

impl Agent {
    /// `host` is srun's. `None` unless the step asks for PMI.
    pub async fn plan_pmi(
        &self,
        message: &StepLaunch,
        host: IpAddr,
    ) -> anyhow::Result<Option<Pmi>> {
        if message.mpi != mpi::PMI2 {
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
        ensure!(node_index < count, "this node is not among the step's");
        let asked = variable("SLURM_PMI2_TREE_WIDTH")
            .ok()
            .and_then(|it| it.parse().ok())
            .filter(|width| *width >= 2);
        let width = asked.or(site.settings.number("TreeWidth")?).unwrap_or(DEFAULT_TREE_WIDTH);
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
            job: leader.unwrap_or(message.step.job),
            step: message.step.step,
            size,
            first_rank: Some(message.rank_offset).filter(|it| *it != NONE).unwrap_or(0),
            mapping: mapping?.into_owned(),
            srun: SocketAddr::new(host, port?.parse().context("SLURM_PMI2_SRUN_PORT")?),
            node_index,
            nodes_below: below.try_into()?,
            parent,
            own_daemon: (site.listen.host.clone(), site.listen.port),
            spool: site.settings.get("SlurmdSpoolDir").unwrap_or("/var/spool/slurmd").to_owned(),
            socket: format!("jobfence-pmi-{random:016x}"),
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
        let Some((owner, srun, pmi)) = self.find_pmi(job, step).await else {
            return Ok(code::UNKNOWN_JOB);
        };
        request.ensure_from(owner)?;
        let done = if path == pmi.abort_path() {
            let name = if job == srun.job { srun.name() } else { StepName::new(job, step) };
            let name = StepName { component: NONE, ..name };
            self.log_request(request.sender, srun.job, "abort an MPI step").await;
            let cancel =
                if data.0 == [1] { Cancel::after_oom_kill(name) } else { Cancel::of_step(name) };
            self.tell(kind::CANCEL_STEP, &cancel).await.map(drop)
        } else {
            let timeout = self.settings.site().message_timeout / 2;
            tokio::time::timeout(timeout, deliver(&pmi, owner, &data.0))
                .await
                .unwrap_or_else(|it| Err(it.into()))
        };
        Ok(done.map_or_else(
            |error| {
                tracing::debug!(job, "a PMI message is not passed on: {error:#}");
                code::TRY_AGAIN
            },
            |()| code::OK,
        ))
    }

    async fn find_pmi(&self, job: u32, step: u32) -> Option<(Uid, Srun, Pmi)> {
        for id in job..job.saturating_add(MAX_COMPONENTS) {
            let Some(run) = self.run_of(id).await else { continue };
            let srun = run.find(step).and_then(|id| run.steps.get(&id)?.srun.clone());
            if let Some(pmi) =
                srun.as_ref().and_then(|it| it.pmi.clone()).filter(|pmi| pmi.job == job)
            {
                return Some((run.uid, srun?, *pmi));
            }
        }
        None
    }
}

async fn deliver(pmi: &Pmi, owner: Uid, data: &[u8]) -> anyhow::Result<()> {
    let address = std::os::unix::net::SocketAddr::from_abstract_name(&pmi.socket)?;
    let mut stream = tokio::net::UnixStream::connect_addr(&address.into()).await?;
    // Another user could have taken the name of a relay that has died.
    ensure!(stream.peer_cred()?.uid() == owner.0, "its socket is another user's");
    stream.write_u32(data.len().try_into()?).await?;
    Ok(stream.write_all(data).await?)
}
