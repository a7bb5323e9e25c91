//! Shared code of the Slurm commands that show and control jobs: presents our jobs and node in Slurm's terms.

pub mod columns;
pub mod entry;
pub mod machine;
pub mod node_states;
pub mod notation;
pub mod pick;
pub mod selection;
pub mod states;
pub mod steps;
pub mod tool;
