//! A true power cut. `tests/run` kills QEMU between these two, and boots the same disk again.

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Cluster, Fixture, Layout, Report, assert_has, read, until};

// In this order, since the one under Slurm syncs the disk, and each looks for cgroups that are left.
tests![before_the_cut_under_slurm, before_the_cut, after_the_cut_under_slurm, after_the_cut];

const PLACE: &str = "/srv/power-cut";

fn before_the_cut() {
    let mut fixture = Fixture::at(PLACE);
    let epilog = "log epilog $SLURM_JOB_ID $JOBFENCE_STATE; sync $work/log; [ $SLURM_JOB_ID != 4 ] || [ -e $work/later ] || sleep 600";
    fixture.configure(&fixture.install_hooks(&[("epilog", epilog)]));
    fixture.sh(Root, "df --output=avail -m /var/tmp | tail -n 1 > free; sync").ok();
    fixture.start_daemon();
    fixture.occupy(Alice, "--cpus 1 --mem 32M --tmp 200M");
    fixture.start(Alice, "--cpus 1 --mem 32M --requeue -- sh -c 'echo ready $SLURM_RESTART_COUNT; [ -e later ] || sleep 600'");
    fixture.run(Bob, "--cpus 1 --mem 32M true").0.ok();
    fixture.submit(Bob, "--cpus 1 --mem 32M -- sh -c 'exit 4'");
    until("the Epilog hangs", || fixture.file("log").contains("epilog 4"));
    fixture.sh(Root, "jobfence drain --reason storm").ok();
    fixture.submit(Bob, "--cpus 1 --mem 32M true");
    // Nothing is stopped, and nothing synced.
    std::mem::forget(fixture);
}

fn after_the_cut() {
    let mut fixture = Fixture::at(PLACE);
    fixture.sh(Root, "touch later").ok();
    fixture.start_daemon();
    fixture.wait(1).assert_ended("NODE_FAIL", "the node went down");
    fixture.wait(3).assert_ended("COMPLETED", "code 0");
    fixture.wait(4).assert_ended("FAILED", "code 4");
    assert_eq!(fixture.await_node("drained").text("/drain/reason"), "storm");
    fixture.sh(Root, "jobfence resume").ok();
    fixture.wait(5).assert_ended("COMPLETED", "code 0");
    let again = fixture.wait(2);
    again.assert_ended("COMPLETED", "code 0");
    assert_has(again.text("/notes/0"), "attempt 1 ended as NODE_FAIL: the node went down");
    assert_eq!(fixture.output(2), "ready 1");
    let epilogs = "1 NODE_FAIL,2 COMPLETED,2 NODE_FAIL,3 COMPLETED,4 FAILED,4 FAILED,5 COMPLETED";
    assert_eq!(fixture.sh(Root, "cut -d' ' -f2- log | sort | paste -sd,").ok(), epilogs);
    assert_eq!(
        fixture.sh(Root, "ls ../state/running; losetup; find /sys/fs/cgroup -name 'job_*'").ok(),
        ""
    );
    let free = |text: String| text.trim().parse::<i64>().unwrap();
    let now = free(fixture.sh(Root, "df --output=avail -m /var/tmp | tail -n 1").ok());
    assert!(now > free(read(fixture.work.join("free"))) - 100, "the scratch disk is still there");
}

/// Two nodes and their slurmctld, with `auth/slurm`.
fn cluster() -> Cluster {
    const PLACE: &str = "/srv/power-cut-slurm";
    let state = format!("{PLACE}/slurmctld");
    std::process::Command::new("install").args(["-d", "-o", "slurm", &state]).status().unwrap();
    // slurmctld keeps a requeued job back until its credential has expired.
    let slurm_conf =
        &format!("StateSaveLocation={state}\nAuthInfo=cred_expire=20\nMinJobAge=3600\n");
    Cluster::with(&Layout {
        more_nodes: 1,
        has_key: true,
        place: Some(PLACE),
        slurm_conf,
        absent: &["n1", "n2"],
        ..Layout::default()
    })
}

fn before_the_cut_under_slurm() {
    let mut cluster = cluster();
    ["n1", "n2"].into_iter().for_each(|name| cluster.start_node(name));
    cluster.root("cp -r /usr/local/lib/mpi/. .; chmod -R a+rX .; install -m 666 /dev/null runs");
    let note = "echo $SLURM_JOB_ID ${SLURM_RESTART_COUNT-0} >> runs; sync runs";
    let mpi = "HOME=$PWD LD_LIBRARY_PATH=$PWD OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp \
        OMPI_MCA_btl_tcp_if_include=lo srun --mpi=pmix ./allreduce gate go";
    assert_eq!(cluster.ending(cluster.sbatch("bob", "", note)), "COMPLETED 0:0");
    cluster.await_output(
        cluster.sbatch("alice", "-N2 --mem 200 --requeue", &format!("{note}; {mpi}")),
        "ready\nready",
    );
    cluster.occupy("bob", "--no-requeue", note, "");
    cluster.sbatch("bob", "--hold", note);
    // It saves its state every few seconds, and forgets what came after.
    cluster.stop("slurmctld", nix::sys::signal::SIGTERM);
    cluster.root("sync -f runs");
    std::mem::forget(cluster);
}

fn after_the_cut_under_slurm() {
    let mut cluster = cluster();
    cluster.root("touch go; scontrol release 4");
    ["n1", "n2"].into_iter().for_each(|name| cluster.start_node(name));
    cluster.assert_completes(2, "ready\nready\nsize 2, sum 1");
    assert_has(cluster.ending(3), "NODE_FAIL");
    assert_eq!([1, 4].map(|id| cluster.ending(id)), ["COMPLETED 0:0"; 2]);
    assert_eq!(cluster.root("sort runs | paste -sd,"), "1 0,2 0,2 1,3 0,4 0");
    assert_eq!(
        cluster.root("find ../n?.state/running -type f; find /sys/fs/cgroup -name 'job_*'"),
        ""
    );
}
