//! Slurm's commands, on the local queue.

pub mod office;
pub mod sacct;
pub mod scancel;
pub mod scontrol;
pub mod sinfo;
pub mod squeue;
