//! A node's GPUs, and what a job's report says of them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::size::count;
use super::{Bytes, CpuSet, Level};

/// One card. Its minor number, NVML index and CUDA ordinal all differ: it is known by its UUID,
/// and fenced by its minor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
    /// As in `/dev/nvidia<minor>`.
    pub minor: u32,
    /// NVML's, as in `nvidia-smi -i`. Null in the report of a job from an earlier release.
    pub index: Option<u32>,
    /// As sysfs writes it: `0000:3b:00.0`.
    pub pci_address: String,
    /// 0 for a card that has no memory of its own.
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub memory_bytes: Bytes,
    /// What shares may add up to: less what the driver keeps, what a display takes, and some headroom.
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub usable_memory_bytes: Bytes,
    /// Empty if the driver does not say.
    #[schema(value_type = String)]
    pub near_cpus: CpuSet,
    /// Where the kernel has the card's memory as a NUMA node, as on GH200 and GB200.
    pub numa_node: Option<u16>,
    /// For each NVLink that leads straight to another card, that card's PCI address.
    #[serde(default)]
    pub nvlink_peers: Vec<String>,
    /// The level at which a share of it is held; `none` if it cannot be shared.
    #[serde(default)]
    pub share_level: Level,
}

impl Gpu {
    /// The model name in the form that a request uses.
    pub fn model(&self) -> String {
        words(&self.name)
    }

    /// The card's number for hooks and Slurm's variables: the NVML index, or the minor in an earlier release's job.
    pub fn host_number(&self) -> u32 {
        self.index.unwrap_or(self.minor)
    }

    /// Whether the kernel manages the card's memory, so that only per-process figures show what jobs use.
    pub fn has_system_memory(&self) -> bool {
        self.numa_node.is_some() || self.memory_bytes.0 == 0
    }

    pub fn links_to(&self, other: &Self) -> usize {
        self.nvlink_peers.iter().filter(|peer| **peer == other.pci_address).count()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GpuUsage {
    /// Sampled, and summed over the job's GPUs or, for a share, over its processes.
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub memory_peak_bytes: Bytes,
    /// The mean part of the time in which a kernel ran, from 0 to 1. Null for a slice.
    pub utilization: Option<f64>,
    /// Time for which NVML gave no reading, so that a peak or a fault may have been missed.
    pub unwatched_seconds: f64,
}

/// Why a GPU is unfit for further jobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GpuFault {
    pub uuid: String,
    pub reason: String,
}

pub fn words(name: &str) -> String {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_ascii_lowercase()
}
