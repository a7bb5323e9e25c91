//! What a controller that places jobs by itself gives the node, and learns from it.

use std::path::PathBuf;

use jobfence_runtime::launch::{Account, Environment};
use jobfence_runtime::supervisor::Handling;
use jobfence_types::{Bytes, CpuSet, Gpu, HookPlugins, JobId, OsText, Slice, Span, Spot};

/// A job with no command of its own. The controller, not the node, decides how cores and memory are divided.
pub struct Assignment {
    pub id: JobId,
    pub name: String,
    pub account: Account,
    pub chdir: OsText,
    pub cpus: CpuSet,
    /// `None` means all the memory available to jobs.
    pub memory: Option<Bytes>,
    pub swap: Bytes,
    /// UUIDs of cards or slices.
    pub gpus: Vec<String>,
    pub share: Option<Fraction>,
    /// Whether the job may open only the IMEX channel that its steps name.
    pub has_own_imex_channel: bool,
    pub handling: Handling,
    pub kill_wait: Span,
    pub hook_variables: Environment,
    pub hook_plugins: HookPlugins,
}

/// A share of the job's single GPU.
#[derive(Clone, Copy)]
pub struct Fraction {
    pub parts: u32,
    pub of: u32,
    pub thread_percent: u32,
}

/// A whole GPU, or a persistent MIG slice of one.
#[derive(Clone, PartialEq)]
pub struct Device {
    pub gpu: Gpu,
    pub slice: Option<Slice>,
    /// The fault for which the GPU was taken out of service, if any.
    pub withdrawn: Option<String>,
    /// Why the GPU has not joined its NVLink fabric, if it has not.
    pub fabric_obstacle: Option<String>,
}

impl Device {
    pub fn uuid(&self) -> &str {
        self.slice.as_ref().map_or(&self.gpu.uuid, |slice| &slice.uuid)
    }
}

/// A job that has only GPUs. Its processes come in cgroups that it borrows.
pub struct GpuAssignment {
    pub name: String,
    /// Shown as its user. It is no account of this node.
    pub owner: String,
    pub comment: String,
    pub gpus: AssignedGpus,
    /// Where its containers have MPS's directory. Without it, a share has no MPS daemon.
    pub mps_directory: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AssignedGpus {
    /// By UUID.
    Whole(Vec<String>),
    /// With its limit in MiB.
    Share(String, u64),
    Slices(Vec<Spot>),
}

/// What a controller may assign of one card.
#[derive(Clone, Debug, PartialEq)]
pub struct AssignableCard {
    pub gpu: Gpu,
    /// Why it takes no job.
    pub obstacle: Option<String>,
    /// The fault for which it was taken out of service.
    pub withdrawn: Option<String>,
    pub can_be_shared: bool,
    /// In MIG mode, the slices that it has or could have, in the order in which to use them. Some overlap.
    pub slices: Option<Vec<PossibleSlice>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PossibleSlice {
    pub spot: Spot,
    pub profile: String,
    pub memory: Bytes,
    /// How many memory slices it takes, from `spot.start` on.
    pub size: u32,
    pub compute_slices: u32,
}
