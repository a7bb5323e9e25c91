//! Under Slurm, with what only the guest can do.

use crate::harness::{Cluster, Layout, assert_has, read, until};

tests![
    a_leftover_that_cannot_be_killed_does_not_keep_the_job_running,
    an_mpi_rank_that_overruns_is_named_and_harms_no_other_job,
];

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

fn an_mpi_rank_that_overruns_is_named_and_harms_no_other_job() {
    let cluster = Cluster::with(&Layout { more_nodes: 1, ..Layout::default() });
    // `tests/run` puts Open MPI there.
    cluster.root("cp -r /usr/local/lib/mpi/. .; chmod -R a+rX .");
    let srun = "HOME=$PWD LD_LIBRARY_PATH=$PWD OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp \
        OMPI_MCA_btl_tcp_if_include=lo srun --mpi=pmix ./allreduce";
    let good = cluster.sbatch("bob", "-N2 --mem 200", &format!("{srun} gate go"));
    cluster.await_output(good, "ready\nready");
    let (bad, line) = (good + 1, srun.replace("srun ", "srun -N2 --mem 150 "));
    let ran = cluster.alice(&format!("{line} overrun"));
    assert_eq!(cluster.ending(bad), "OUT_OF_MEMORY 0:125");
    assert_has(ran.err, "because of MPI rank 1: allreduce (pid ");
    assert_eq!(cluster.report("n2", bad)["enforcement"]["memory"], "kernel");
    cluster.root("touch go");
    cluster.assert_completes(good, "ready\nready\nsize 2, sum 1");
}
