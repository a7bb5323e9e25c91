//! Works out each task's NUMA memory policy from `--mem-bind`.

use anyhow::ensure;

use super::binding::entries;
use super::topology::Topology;
use jobfence_slurm_proto::wire::numbers::memory_bind as flag;
use jobfence_types::{CpuSet, MemoryPolicy};

/// `cpus` has each task's.
pub fn divide(
    flags: u16,
    list: &str,
    topology: &Topology,
    cpus: &[CpuSet],
) -> anyhow::Result<Vec<Option<MemoryPolicy>>> {
    const HIGHEST_NODE: u16 = 1023;
    let (has, ids) = (|bit| flags & bit != 0, topology.numa_ids.iter().copied());
    let near = |cpus: &CpuSet| {
        ids.clone()
            .zip(&topology.numa_nodes)
            .filter(|(_, node)| node.overlaps(cpus))
            .map(|(id, _)| id)
            .collect()
    };
    let nodes: Vec<CpuSet> = if has(flag::MAP | flag::MASKS) {
        entries(list, has(flag::MASKS), HIGHEST_NODE)?
    } else if has(flag::RANK) {
        ids.clone().map(|id| [id].into_iter().collect()).collect()
    } else if has(flag::LOCAL) {
        cpus.iter().map(near).collect()
    } else {
        return Ok(vec![None; cpus.len()]);
    };
    ensure!(
        !nodes.is_empty() && !nodes.iter().any(CpuSet::is_empty),
        "--mem-bind leaves a task no NUMA node"
    );
    let policy = |nodes| Some(MemoryPolicy { nodes, is_preference: has(flag::PREFER) });
    Ok(nodes.into_iter().cycle().take(cpus.len()).map(policy).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_gets_its_nodes() {
        let cpus = ["1", "0-1", "2"].map(|list| list.parse().unwrap());
        let nodes = |flags, list| {
            let policies = divide(flags, list, &Topology::sample(), &cpus).ok()?;
            Some(
                Vec::from_iter(policies.into_iter().flatten().map(|it| it.nodes.to_string()))
                    .join(" "),
            )
        };
        assert_eq!(nodes(flag::LOCAL, "").unwrap(), "1 0-1 0");
        assert_eq!(nodes(flag::RANK, "").unwrap(), "0 1 0");
        assert_eq!(nodes(flag::MAP, "1*2,0").unwrap(), "1 1 0");
        assert_eq!(nodes(flag::MASKS, "0x3").unwrap(), "0-1 0-1 0-1");
        assert_eq!(
            [nodes(flag::VERBOSE, ""), nodes(flag::MASKS, "0")],
            [Some(String::new()), None]
        );
    }
}
