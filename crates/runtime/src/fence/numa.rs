//! NUMA nodes that have memory and no CPUs. On GH200 and GB200 these are the GPUs' HBM.

use super::cgroup::{Result, parse, read_file, unless_gone};
use jobfence_types::{Bytes, CpuSet, Gpu};

const NODES: &str = "/sys/devices/system/node";

/// The kernel uses the same list format for NUMA nodes as for CPUs.
pub type NodeSet = CpuSet;

/// Empty on a kernel without NUMA.
fn listed(file: &str) -> Result<NodeSet> {
    let path = format!("{NODES}/{file}");
    parse(Some(&unless_gone(read_file(&path))?.unwrap_or_default()), path)
}

pub(super) fn memory_without_cpus() -> Result<Bytes> {
    let mut sum = Bytes(0);
    for node in listed("has_memory")?.without(&listed("has_cpu")?).iter() {
        let path = format!("{NODES}/node{node}/meminfo");
        let text = read_file(&path)?;
        // As in `Node 1 MemTotal: 99614720 kB`.
        let kib = text.split_whitespace().skip_while(|word| *word != "MemTotal:").nth(1);
        sum.0 += parse::<u64>(kib, path)? * 1024;
    }
    Ok(sum)
}

/// The NUMA nodes from which a job may allocate memory. `None` if no GPU of the host is a NUMA node.
pub(super) fn memory_nodes(all: &[Gpu], own: &[Gpu], has_slices: bool) -> Result<Option<NodeSet>> {
    let nodes_of = |gpus: &[Gpu]| gpus.iter().filter_map(|gpu| gpu.numa_node).collect::<NodeSet>();
    if nodes_of(all).is_empty() {
        return Ok(None);
    }
    // Each MIG slice has its own NUMA node, which NVML does not report.
    let mut nodes = listed(if has_slices { "online" } else { "has_cpu" })?.without(&nodes_of(all));
    nodes.add(&nodes_of(own));
    Ok(Some(nodes))
}
