//! The idioms under slurmctld.

use super::idioms::{Machine, Way};
use crate::harness::{Cluster, Layout};

tests![idioms_work_the_same_under_slurmctld];

fn idioms_work_the_same_under_slurmctld() {
    // slurmctld starts jobs once a second, so the node claims room for many.
    let cluster = Cluster::with(&Layout { node: "CPUs=16 RealMemory=4000", ..Layout::default() });
    Machine { fixture: &cluster.fixture, shell: &|line| cluster.enter("alice", line) }
        .compare_with_bare_shell(Way::Sbatch);
}
