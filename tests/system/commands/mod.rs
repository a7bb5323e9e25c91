//! Slurm's commands, on the local queue.

pub mod queue_fixture;
pub mod sacct;
pub mod scancel;
pub mod scontrol;
pub mod sinfo;
pub mod squeue;
