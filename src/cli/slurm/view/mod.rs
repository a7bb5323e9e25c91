//! What the commands that show and steer jobs share: Slurm's words for our jobs and our node.

pub mod columns;
pub mod entry;
pub mod machine;
pub mod notation;
pub mod pick;
pub mod selection;
pub mod states;
pub mod steps;
pub mod tool;
