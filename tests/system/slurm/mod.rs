//! The node under Debian's real slurmctld, munged and clients. `accounted` and `likeness` add slurmdbd, which the guest lacks.

pub mod accounted;
pub mod alike;
pub mod cases;
pub mod cloud;
pub mod defaults;
pub mod duties;
pub mod gpus;
pub mod likeness;
pub mod mpi;
pub mod newest;
pub mod node;
pub mod oci;
pub mod pmix;
pub mod restarts;
pub mod sattach;
pub mod sbcast;
pub mod settings;
pub mod sites;
pub mod spank;
pub mod steps;
pub mod switching;
pub mod tasks;
pub mod trust;
pub mod x11;
