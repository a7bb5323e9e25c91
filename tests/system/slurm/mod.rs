//! The node under Debian 13's real slurmctld, munged and clients. `accounted` and `likeness` add slurmdbd, which the guest lacks.

pub mod accounted;
pub mod alike;
pub mod cases;
pub mod defaults;
pub mod gpus;
pub mod likeness;
pub mod node;
pub mod restarts;
pub mod settings;
pub mod steps;
pub mod trust;
