//! The node and its partitions, with the figures that `sinfo` and `scontrol` give for them.

use std::collections::BTreeMap;

use nix::unistd::User;
use procfs::{Current, LoadAverage, Meminfo};

use super::notation::{Tres, Units, or_null, whole_seconds};
use crate::client::Client;
use jobfence_node::{GpuStatus, NodeState, QueueStatus, SliceOrigin, Status};
use jobfence_types::{Bytes, CpuSet, TimeLimit};

pub struct Machine {
    pub status: Status,
    pub queue: QueueStatus,
    /// By type: how many there are, and how many of them jobs hold.
    gpus: BTreeMap<String, (u32, u32)>,
}

/// One state in Slurm's three spellings.
pub struct StateWords {
    pub short: &'static str,
    pub long: &'static str,
    pub complete: &'static str,
}

impl Machine {
    pub fn fetch(client: &Client) -> anyhow::Result<Self> {
        let mut gpus = BTreeMap::<String, (u32, u32)>::new();
        for (kind, is_held) in client.gpus()?.gpus.iter().flat_map(offered) {
            let (total, held) = gpus.entry(kind).or_default();
            (*total, *held) = (*total + 1, *held + u32::from(is_held));
        }
        Ok(Self { status: client.status()?, queue: client.queue()?, gpus })
    }

    pub fn features(&self) -> String {
        or_null(Some(self.status.features.join(",")).filter(|all| !all.is_empty()))
    }

    pub fn state(&self) -> StateWords {
        let is_full = self.status.free_cpus.is_empty();
        let (short, long, complete) = match self.status.state {
            NodeState::Idle => ("idle", "idle", "idle"),
            NodeState::Mixed if is_full => ("alloc", "allocated", "allocated"),
            NodeState::Mixed => ("mix", "mixed", "mixed"),
            NodeState::Draining if is_full => ("drng", "draining", "allocated+drain"),
            NodeState::Draining => ("drng", "draining", "mixed+drain"),
            NodeState::Drained => ("drain", "drained", "idle+drain"),
            NodeState::Down => ("down", "down", "down"),
        };
        StateWords { short, long, complete }
    }

    pub fn cpus(&self) -> u32 {
        self.status.cpus.count()
    }

    /// The CPUs that jobs hold exclusively. Jobs with only a CPU quota do not count.
    pub fn allocated_cpus(&self) -> u32 {
        self.status.cpus.without(&self.status.free_cpus).count()
    }

    /// Sockets, cores in each, and threads in each of those. A NUMA node counts as a socket.
    pub fn shape(&self) -> (usize, usize, u32) {
        let sockets = &self.status.numa_nodes;
        let cores = sockets.iter().map(|socket| socket.cores.len()).max();
        let threads = sockets.iter().flat_map(|socket| &socket.cores).map(CpuSet::count).max();
        (sockets.len(), cores.unwrap_or(0), threads.unwrap_or(0))
    }

    pub fn memory_mib(&self) -> u64 {
        self.status.memory_bytes >> 20
    }

    pub fn allocated_mib(&self) -> u64 {
        self.status.allocated_memory_bytes() >> 20
    }

    pub fn scratch_mib(&self) -> u64 {
        self.status.disk_scratch_bytes >> 20
    }

    fn gres_by(&self, count: fn(&(u32, u32)) -> u32) -> String {
        let kinds = self.gpus.iter().map(|(kind, counts)| format!("gpu:{kind}:{}", count(counts)));
        or_null(kinds.reduce(|all, next| format!("{all},{next}")))
    }

    pub fn gres(&self) -> String {
        self.gres_by(|(total, _)| *total)
    }

    pub fn gres_used(&self) -> String {
        self.gres_by(|(_, held)| *held)
    }

    pub fn tres(&self) -> Tres {
        let mut all = tres(self.cpus(), self.memory_mib(), self.gpus.values().map(|it| it.0).sum());
        let more = [("node", "1".to_owned()), ("billing", self.cpus().to_string())];
        let place = all.0.iter().take_while(|(name, _)| !name.starts_with("gres")).count();
        all.0.splice(place..place, more);
        all
    }

    pub fn allocated_tres(&self) -> Tres {
        tres(self.allocated_cpus(), self.allocated_mib(), self.gpus.values().map(|it| it.1).sum())
    }

    /// The name of the user who drained the node.
    pub fn drained_by(&self) -> Option<String> {
        let uid = self.status.drain.as_ref()?.by;
        Some(User::from_uid(uid.0.into()).ok().flatten().map_or(uid.to_string(), |user| user.name))
    }
}

/// The card, or its permanent MIG slices: each one's `--gres` type, and whether a job holds it.
fn offered(card: &GpuStatus) -> Vec<(String, bool)> {
    let lasting = card.slices.iter().filter(|slice| !matches!(slice.origin, SliceOrigin::OnDemand));
    let slices: Vec<_> =
        lasting.map(|slice| (slice.profile.clone(), slice.holder.is_some())).collect();
    let model = card.gpu.name.to_ascii_lowercase().replace([' ', ':', ','], "_");
    if slices.is_empty() { vec![(model, !card.holders.is_empty())] } else { slices }
}

fn tres(cpus: u32, memory_mib: u64, gpus: u32) -> Tres {
    let memory = Units::Fitting.asked(Bytes::mib(memory_mib));
    let all = [("cpu", cpus.to_string()), ("mem", memory), ("gres/gpu", gpus.to_string())];
    Tres(all.into_iter().filter(|(_, count)| count != "0").collect())
}

/// `None` for no limit.
pub fn limit_seconds(limit: Option<TimeLimit>) -> Option<u64> {
    limit?.as_seconds().map(whole_seconds)
}

/// The daemon's socket is local, so this host is the node.
pub fn load() -> String {
    LoadAverage::current().map_or("N/A".to_owned(), |load| format!("{:.2}", load.five))
}

pub fn free_mib() -> String {
    Meminfo::current().map_or("N/A".to_owned(), |memory| (memory.mem_free >> 20).to_string())
}
