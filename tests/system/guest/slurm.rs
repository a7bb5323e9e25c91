//! Under Slurm, with what only the guest can do.

use crate::harness::{Cluster, Layout, assert_has, read, until};

tests![a_leftover_that_cannot_be_killed_does_not_keep_the_job_running];

fn a_leftover_that_cannot_be_killed_does_not_keep_the_job_running() {
    let cluster = Cluster::with(&Layout {
        config: "[jobs]\nunkillable_after = \"10s\"",
        ..Layout::default()
    });
    // A write to a frozen file system sleeps beyond the reach of SIGKILL.
    cluster.root("truncate -s 16M disk; mkfs.ext4 -q disk; mkdir /frozen; mount -o loop disk /frozen; chmod 777 /frozen; fsfreeze --freeze /frozen");
    let id = cluster.occupy("alice", "", "echo > /frozen/file & echo $! > stuck", "");
    until("it is stuck", || {
        read(format!("/proc/{}/status", cluster.fixture.file("stuck"))).contains("State:\tD")
    });
    cluster.fixture.open_gate(id);
    cluster.await_state(id, "COMPLETING");
    until("the node is drained", || {
        cluster.root("sinfo -h -o %E").contains("does not die of SIGKILL")
    });
    cluster.root("fsfreeze --unfreeze /frozen");
    assert_has(cluster.ending(id), "COMPLETED");
    cluster.await_node("n1", "idle");
}
