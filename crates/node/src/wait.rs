//! Why a job cannot start now.

use std::path::PathBuf;

use super::Error;
use super::allocator::Shortage;
use jobfence_gpu::Fabric;
use jobfence_types::Bytes;

/// Why a job cannot start now.
#[derive(Debug, thiserror::Error)]
pub enum Wait {
    #[error("the job waits for {0}")]
    Resources(#[from] Shortage),
    #[error("the job waits for a check that its GPUs are idle")]
    GpuScan,
    #[error("the job waits for its MIG slice to be made")]
    SliceCreation,
    #[error("the job waits for GPUs; {0}")]
    Withheld(String),
    #[error("the job waits for GPU {0}; {awaited}", awaited = Fabric::AWAITED)]
    Fabric(u32),
    #[error("the job waits until {} has {asked} to spare", directory.display())]
    Disk { asked: Bytes, directory: PathBuf },
    #[error("the job waits for {asked} of memory; jobs can have only {usable}, since {obstacles}")]
    Memory { asked: Bytes, usable: Bytes, obstacles: String },
    #[error("the job waits until jobs.ports has {0} free")]
    Ports(u32),
    #[error("the node is drained: {0}")]
    Drained(String),
    #[error("the job waits for the node's first health check")]
    Health,
    #[error("the node cannot start jobs: {0}")]
    Failure(#[from] Error),
}
