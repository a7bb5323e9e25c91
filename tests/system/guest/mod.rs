//! Tests that need every controller, or that would harm a real machine.

pub mod accidents;
pub mod gpu_limit;
pub mod gpu_numa;
pub mod kernel;
pub mod logins;
pub mod memory;
pub mod pools;
pub mod power;
pub mod slurm;
