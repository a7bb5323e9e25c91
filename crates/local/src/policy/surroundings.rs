//! Describes the node and its partitions to a policy script.

use std::collections::BTreeMap;

use super::records::{Devices, GPU, Partition, View};
use jobfence_node::{GpuList, GpuStatus, Status};
use jobfence_types::Bytes;
use jobfence_types::config::Queue;

pub struct Surroundings<'a> {
    pub queue: &'a Queue,
    pub node: Capacity,
}

pub struct Capacity {
    pub(super) name: String,
    pub(super) total: View,
    free: View,
    taken: View,
    is_drained: bool,
}

impl Capacity {
    pub fn of(status: &Status, list: &GpuList) -> Self {
        let view = |cpu_count, memory_bytes, counts: fn(&GpuStatus) -> bool| {
            let mut gpus = Devices::default();
            for card in list.gpus.iter().filter(|card| counts(card)) {
                *gpus.typed.entry(card.gpu.model()).or_default() += 1;
                gpus.total_count += 1;
            }
            let gpus = (!list.gpus.is_empty()).then(|| (GPU.to_owned(), gpus));
            View { cpu_count, memory_bytes, device_map: gpus.into_iter().collect() }
        };
        Self {
            name: status.name.clone(),
            total: view(status.cpus.count(), status.memory_bytes, |_| true),
            free: view(status.free_cpus.count(), status.free_memory_bytes, |card| {
                card.holders.is_empty() && card.reason.is_none()
            }),
            taken: view(
                status.cpus.without(&status.free_cpus).count(),
                status.allocated_memory_bytes(),
                |card| !card.holders.is_empty(),
            ),
            is_drained: status.drain.is_some(),
        }
    }

    /// A node without jobs or GPUs.
    pub fn idle(name: String, cpu_count: u32, memory: Bytes) -> Self {
        let total = View { cpu_count, memory_bytes: memory.0, ..View::default() };
        Self { name, free: total.clone(), total, taken: View::default(), is_drained: false }
    }
}

impl Surroundings<'_> {
    pub(super) fn partitions(&self) -> Vec<Partition> {
        let node = &self.node;
        let partitions = self.queue.partitions.iter().map(|(name, partition)| Partition {
            name: name.clone(),
            hostlist: node.name.clone(),
            state: node.is_drained.into(),
            total_nodes: 1,
            alive_nodes: (!node.is_drained).into(),
            default_mem_per_cpu: partition.default_mem_per_cpu.unwrap_or_default().0,
            max_mem_per_node: partition.max_mem.unwrap_or_default().0,
            res_total: node.total.clone(),
            res_avail: node.free.clone(),
            res_alloc: node.taken.clone(),
            ..Partition::default()
        });
        partitions.collect()
    }

    pub(super) fn qos_priorities(&self) -> BTreeMap<String, i32> {
        self.queue.qos.iter().map(|(name, qos)| (name.clone(), qos.priority)).collect()
    }
}
