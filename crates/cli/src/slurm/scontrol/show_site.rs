//! `scontrol show` for the node, the partitions, the licences and the settings.

use anyhow::ensure;
use jiff::Timestamp;

use super::record::Record;
use crate::slurm::moment::Moment;
use crate::slurm::view::machine::{self, Machine, limit_seconds};
use crate::slurm::view::notation::{clock, or_null};
use crate::slurm::view::selection::MIN_JOB_AGE_SECONDS;
use crate::slurm::view::tool::{CLUSTER_NAME, SLURM_VERSION};
use jobfence_node::{QueueStatus, Status};
use jobfence_slurm_proto::hostlist;
use jobfence_types::{Bytes, printable};

/// Scripts match this exact text.
pub fn ping(status: &Status) -> String {
    format!("Slurmctld(primary) at {} is UP", printable(&status.name))
}

pub fn node(names: Option<&str>, node: &Machine) -> anyhow::Result<Vec<Record>> {
    let name = &node.status.name;
    for asked in hostlist::expand(names.unwrap_or_default())? {
        ensure!(asked == *name, "Node {asked} not found");
    }
    let ((sockets, cores, threads), cpus) = (node.shape(), node.cpus());
    let (memory, held, free) = (node.memory_mib(), node.allocated_mib(), machine::free_mib());
    let state = node.state().complete.to_ascii_uppercase();
    let partitions: Vec<_> = node.queue.partitions.keys().map(String::as_str).collect();
    let mut lines = vec![
        format!("NodeName={name} Arch={} CoresPerSocket={cores}", std::env::consts::ARCH),
        format!(
            "CPUAlloc={} CPUEfctv={cpus} CPUTot={cpus} CPULoad={}",
            node.allocated_cpus(),
            machine::load()
        ),
        format!("AvailableFeatures={}", node.features()),
        format!("ActiveFeatures={}", node.features()),
        format!("Gres={}", node.gres()),
        format!("NodeAddr={name} NodeHostName={name} Version={SLURM_VERSION}"),
        format!("RealMemory={memory} AllocMem={held} FreeMem={free} Sockets={sockets}"),
        format!("State={state} ThreadsPerCore={threads} TmpDisk={}", node.scratch_mib()),
        format!("Partitions={}", partitions.join(",")),
        format!("CfgTRES={}", node.tres().without("node")),
        format!("AllocTRES={}", node.allocated_tres()),
    ];
    let drain = node.status.drain.as_ref().zip(node.drained_by());
    lines.extend(
        drain.map(|(drain, by)| format!("Reason={} [{by}@{}]", drain.reason, Moment(drain.since))),
    );
    Ok(vec![Record::Block(lines)])
}

pub fn partitions(name: Option<&str>, node: &Machine) -> anyhow::Result<Vec<Record>> {
    let all = &node.queue.partitions;
    if let Some(name) = name {
        ensure!(all.contains_key(name), "Partition {name} not found");
    }
    let mib = |size: Bytes| (size.0 >> 20).to_string();
    let wanted = all.iter().filter(|(own, _)| name.is_none_or(|name| name == *own));
    let records = wanted.map(|(name, partition)| {
        let is_preempted = all.values().any(|other| other.preempts.contains(name));
        let most = partition.max_mem.map_or("UNLIMITED".to_owned(), mib);
        let usual =
            partition.default_mem_per_cpu.map(|size| format!("DefMemPerCPU={} ", mib(size)));
        Record::Block(vec![
            format!("PartitionName={name}"),
            format!("Default={}", if *name == node.queue.default_partition { "YES" } else { "NO" }),
            format!(
                "DefaultTime={}",
                limit_seconds(partition.default_time).map_or("NONE".into(), clock)
            ),
            format!(
                "MaxNodes=1 MaxTime={}",
                limit_seconds(partition.max_time).map_or("UNLIMITED".into(), clock)
            ),
            format!("Nodes={}", node.status.name),
            format!("PriorityJobFactor={}", partition.priority),
            format!("PreemptMode={}", if is_preempted { "REQUEUE" } else { "OFF" }),
            format!("State=UP TotalCPUs={} TotalNodes=1", node.cpus()),
            format!("{}MaxMemPerNode={most}", usual.unwrap_or_default()),
            format!("TRES={}", node.tres()),
        ])
    });
    Ok(records.collect())
}

pub fn licences(name: Option<&str>, queue: &QueueStatus) -> anyhow::Result<Vec<Record>> {
    if let Some(name) = name {
        ensure!(queue.licenses.contains_key(name), "License {name} not found");
    }
    if queue.licenses.is_empty() {
        return Ok(vec![Record::Remark("No licenses configured")]);
    }
    let wanted = queue.licenses.iter().filter(|(own, _)| name.is_none_or(|name| name == *own));
    let records = wanted.map(|(name, licence)| {
        let (total, used) = (licence.total, licence.used);
        let counts = format!(
            "Total={total} Used={used} Free={} Reserved=0 Remote=no",
            total.saturating_sub(used)
        );
        Record::Compact(vec![format!("LicenseName={name}"), counts])
    });
    Ok(records.collect())
}

pub fn config(node: &Machine) -> Vec<String> {
    let licences = node.queue.licenses.iter().map(|(name, it)| format!("{name}:{}", it.total));
    let settings = [
        ("ClusterName", CLUSTER_NAME.to_owned()),
        ("JOBFENCE_VERSION", node.status.version.clone()),
        ("Licenses", or_null(licences.reduce(|all, next| format!("{all},{next}")))),
        ("MaxArraySize", node.queue.max_array_size.to_string()),
        ("MinJobAge", format!("{MIN_JOB_AGE_SECONDS} sec")),
        ("SLURM_VERSION", SLURM_VERSION.to_owned()),
        ("SlurmctldHost[0]", printable(&node.status.name)),
    ];
    let head = format!("Configuration data as of {}", Moment(Timestamp::now()));
    let lines = settings.map(|(key, value)| format!("{key:23} = {value}"));
    [head].into_iter().chain(lines).chain([String::new(), ping(&node.status)]).collect()
}
