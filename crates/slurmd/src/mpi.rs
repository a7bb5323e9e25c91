//! Works out a node's place among the ranks of a step with `--mpi`.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, ensure};

use super::agent::Agent;
use super::helper;
use super::relay::{Mpi, Pmi, Pmix, Protocol};
use super::step_tree::place_in_tree;
use jobfence_slurm_proto::hostlist;
use jobfence_slurm_proto::wire::numbers::{NONE, launch_flag, mpi, step};
use jobfence_slurm_proto::wire::{StepLaunch, Text};
use jobfence_types::PmixWorld;

/// The helper that finds out whether libpmix loads.
pub const PMIX_ROLE: &str = "pmix-version";
const DEFAULT_TREE_WIDTH: usize = 16;
const MAX_NODES: u32 = 1 << 16;
const MAX_PMIX_RANKS: usize = 1 << 18;
const MAX_MAPPING_BYTES: usize = 64 << 10;

pub fn run_pmix_helper() -> anyhow::Result<()> {
    helper::answer(&jobfence_pmi::pmix::library_version()?)
}

/// A launch, with all components of a heterogeneous step as one.
struct Layout<'a> {
    message: &'a StepLaunch,
    /// srun's.
    host: IpAddr,
    job: u32,
    node_index: u32,
    node_count: u32,
    size: u32,
}

impl Layout<'_> {
    fn variable(&self, name: &str) -> anyhow::Result<Cow<'_, str>> {
        let value = self
            .message
            .env
            .iter()
            .find_map(|it| it.bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        value.map(String::from_utf8_lossy).with_context(|| format!("srun has not set {name}"))
    }

    fn port_of_srun(&self, name: &str) -> anyhow::Result<SocketAddr> {
        Ok(SocketAddr::new(
            self.host,
            self.variable(name)?.parse().with_context(|| name.to_owned())?,
        ))
    }
}

impl Agent {
    /// `host` is srun's. `None` unless the step asks for PMI or PMIx.
    pub async fn plan_mpi(
        &self,
        message: &StepLaunch,
        host: IpAddr,
    ) -> anyhow::Result<Option<(Mpi, Option<PmixWorld>)>> {
        // The daemons of `mpirun` are PMIx servers themselves.
        let has_pmix =
            mpi::PMIX.contains(&message.mpi) && message.flags & launch_flag::EXTERNAL_LAUNCHER == 0;
        // As under slurmd, `salloc`'s shell gets none.
        if !(has_pmix || message.mpi == mpi::PMI2) || message.step.step == step::INTERACTIVE {
            return Ok(None);
        }
        let site = self.settings.site();
        let (node_count, size, offset) = match message.component {
            NONE => (message.node_count, message.task_count, 0),
            _ => (
                message.combined_node_count,
                message.combined_task_count,
                message.combined_node_offset,
            ),
        };
        let own = hostlist::position(&message.nodes.lossy(), &site.name)?
            .context("this node is not among the step's")?;
        let node_index = u32::try_from(own)?.saturating_add(offset);
        ensure!(
            node_index < node_count && node_count <= MAX_NODES,
            "the step's count of nodes is wrong"
        );
        let job = Some(message.combined_leader)
            .filter(|id| ![0, NONE].contains(id))
            .unwrap_or(message.step.job);
        let layout = Layout { message, host, job, node_index, node_count, size };
        let (protocol, world) = if has_pmix {
            self.plan_pmix(&layout)
                .await
                .map(|(pmix, world)| (Protocol::Pmix(pmix), Some(world)))?
        } else {
            (Protocol::Pmi2(self.plan_pmi(&layout).await?), None)
        };
        let controllers = (
            site.contact.hosts.iter().map(|it| (it.host.clone(), it.port)).collect(),
            site.contact.reader,
        );
        let first_rank = Some(message.rank_offset).filter(|it| *it != NONE).unwrap_or(0);
        Ok(Some((Mpi { job, step: message.step.step, first_rank, controllers, protocol }, world)))
    }

    async fn plan_pmi(&self, layout: &Layout<'_>) -> anyhow::Result<Pmi> {
        let (site, [port, nodes, mapping]) = (self.settings.site(), Pmi::FOR_THE_NODE);
        let mapping = layout.variable(mapping)?.into_owned();
        ensure!(mapping.len() <= MAX_MAPPING_BYTES, "the map of the step's ranks is too long");
        let asked = layout
            .variable("SLURM_PMI2_TREE_WIDTH")
            .ok()
            .and_then(|it| it.parse().ok())
            .filter(|width| *width >= 2);
        let width = asked
            .or(site.settings.number("TreeWidth")?)
            .filter(|width| *width > 0)
            .unwrap_or(DEFAULT_TREE_WIDTH);
        // srun is the tree's root.
        let (above, below) =
            place_in_tree(layout.node_index as usize + 1, layout.node_count as usize + 1, width);
        let mut parent = None;
        if let Some(index) = above.and_then(|index| index.checked_sub(1)) {
            let names = hostlist::expand(&layout.variable(nodes)?)?;
            let name = names.get(index).context("srun's list of the step's nodes is too short")?;
            let found =
                self.addresses_of(std::slice::from_ref(name), &Text::default()).await.remove(name);
            parent = Some(
                found
                    .map(|it| (it.host, it.port))
                    .with_context(|| format!("{name:?} has no address"))?,
            );
        }
        let spool = site.settings.get("SlurmdSpoolDir").unwrap_or("/var/spool/slurmd");
        Ok(Pmi {
            size: layout.size,
            mapping,
            srun: layout.port_of_srun(port)?,
            node_index: layout.node_index,
            nodes_below: below.try_into()?,
            parent,
            path: format!("{spool}/sock.pmi2.{}.{}", layout.job, layout.message.step.step),
        })
    }

    async fn plan_pmix(&self, layout: &Layout<'_>) -> anyhow::Result<(Pmix, PmixWorld)> {
        static HAS_LIBRARY: AtomicBool = AtomicBool::new(false);
        if !HAS_LIBRARY.load(Ordering::Relaxed) {
            helper::ask::<String>(&[PMIX_ROLE], self.settings.site().message_timeout / 2).await?;
            HAS_LIBRARY.store(true, Ordering::Relaxed);
        }
        let message = layout.message;
        let (names, ranks): (_, Vec<_>) = match message.component {
            NONE => (&message.nodes, message.layout.0.iter().map(|node| &node.ranks).collect()),
            _ => (&message.combined_nodes, message.combined_ranks.0.iter().collect()),
        };
        let names = hostlist::expand_at_most(&names.lossy(), layout.node_count as usize)?;
        ensure!(
            names.len() == ranks.len() && names.len() == layout.node_count as usize,
            "the step's list of nodes is wrong"
        );
        ensure!(
            ranks.iter().map(|own| own.len()).sum::<usize>() <= MAX_PMIX_RANKS,
            "PMIx serves at most {MAX_PMIX_RANKS} ranks"
        );
        let found = if names.len() > 1 {
            self.addresses_of(&names, &Text::default()).await
        } else {
            Default::default()
        };
        let addresses =
            names.iter().map(|name| found.get(name).map(|it| (it.host.clone(), it.port))).collect();
        // srun sorts the nodes of all components by name, so `node_index` is no index into these.
        let own_name = &self.settings.site().name;
        let own = names.iter().position(|it| it == own_name).context("this node has no rank")?;
        let nodes = names.into_iter().zip(ranks.into_iter().cloned()).collect();
        let world = PmixWorld::new(&format!("{}.{}", layout.job, message.step.step), nodes, own);
        Ok((
            Pmix {
                addresses,
                abort_agent: layout.port_of_srun("SLURM_PMIXP_ABORT_AGENT_PORT").ok(),
            },
            world,
        ))
    }
}
