//! The node's duties beside running jobs.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::{Cluster, Layout, Report, RunExt, assert_has, read, until};

tests![
    drains_are_mirrored_and_an_admins_own_stands,
    a_failed_epilog_or_health_check_drains_with_its_reason,
    a_job_is_suspended_preempted_or_ended_here,
    slurms_files_are_read_again_and_doctor_lists_their_gaps,
    a_reload_keeps_slurms_hooks_and_slurms_orders_are_logged,
    a_node_can_go_back_to_slurmd_and_return,
    a_login_and_private_pids_work_in_an_allocation,
];

fn drains_are_mirrored_and_an_admins_own_stands() {
    let cluster = Cluster::new();
    let own_drain = || cluster.enter("root", "jobfence node --json").run().json()["drain"].clone();
    cluster.root("jobfence drain --reason 'fan \"swap\"'");
    assert_eq!(cluster.await_node("n1", "drain"), "jobfence: fan \"swap\"");
    cluster.root("jobfence resume");
    cluster.await_node("n1", "idle");

    cluster.root("jobfence drain --reason again");
    cluster.await_node("n1", "drain");
    cluster.root("scontrol update node=n1 state=resume");
    until("the node hears of it", || own_drain().is_null());

    cluster.root("scontrol update node=n1 state=drain reason=theirs; jobfence drain --reason ours; sleep 1; jobfence resume; sleep 1");
    assert_eq!(cluster.await_node("n1", "drain"), "theirs");
    cluster.root("scontrol update node=n1 state=down reason=theirs; jobfence drain --reason ours; sleep 1; jobfence resume; sleep 1");
    assert_eq!(cluster.root("sinfo -h -o %E"), "theirs");
    cluster.root("jobfence drain --reason ours; scontrol update node=n1 state=resume");
    until("ours takes its place", || cluster.root("sinfo -h -o %E") == "jobfence: ours");
    cluster.root("jobfence resume");

    let id = cluster.occupy("alice", "--no-requeue", "", "");
    cluster.root("jobfence drain --down --reason fire");
    assert_has(cluster.ending(id), "NODE_FAIL");
    cluster.root("scontrol update node=n1 state=resume");
    assert_eq!(cluster.alice("srun -Q echo back").ok(), "back");
}

fn a_failed_epilog_or_health_check_drains_with_its_reason() {
    let hooks = [
        ("Epilog", "echo disk is gone; exit 4"),
        ("HealthCheckProgram", "log $SLURMD_NODENAME; exit 1"),
    ];
    let cluster = Cluster::with(&Layout {
        hooks: &hooks,
        slurm_conf: "HealthCheckInterval=1",
        ..Layout::default()
    });
    // The second must not start in the moment between the first's end and the drain.
    let [first, second] = [(); 2].map(|()| cluster.sbatch("alice", "--exclusive", "true"));
    assert_eq!(cluster.ending(first), "COMPLETED 0:0");
    assert_has(
        cluster.await_node("n1", "drain"),
        "exited with code 4, after saying \"disk is gone\"",
    );
    // Slurm's own check runs when slurmctld says, and its status means nothing.
    until("it has run thrice", || cluster.fixture.file("log").starts_with("n1\nn1\nn1"));
    assert_eq!(cluster.job(second, "JobState"), "PENDING");

    let mut cluster = Cluster::with(&Layout {
        absent: &["n1"],
        config: "[hooks]\nhealth_check = \"check\"\nhealth_check_interval = \"1s\"",
        ..Layout::default()
    });
    cluster.fixture.install_hooks(&[("check", "[ ! -e $work/sick ] || { echo too hot; exit 1; }")]);
    cluster.start_node("n1");
    cluster.root("touch sick");
    assert_has(cluster.await_node("n1", "drain"), "too hot");
    cluster.root("rm sick");
    cluster.await_node("n1", "idle");
}

fn a_job_is_suspended_preempted_or_ended_here() {
    let slurm_conf = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=urgent Nodes=ALL PriorityTier=9";
    let cluster = Cluster::with(&Layout { slurm_conf, ..Layout::default() });
    let id = cluster.occupy("alice", "-n4", "trap 'echo saving; exit 0' TERM", "");
    let events =
        format!("{}/work/cgroup.events", cluster.report("n1", id).text("/allocation/cgroup"));
    cluster.root(&format!("scontrol suspend {id}"));
    until("it is frozen", || read(&events).contains("frozen 1"));
    // Slurm lends its cores out meanwhile.
    assert_eq!(cluster.enter("bob", "srun -n4 echo lent | wc -l").run().ok(), "4");
    cluster.root(&format!("scontrol resume {id}"));
    until("it thaws", || read(&events).contains("frozen 0"));
    // A task that is still starting does not put a suspension off.
    cluster.alice("printf '#!/bin/sh\\ntouch slow; sleep 600' > hook; chmod +x hook").ok();
    let _slow = cluster
        .enter(
            "alice",
            &format!("exec srun --jobid {id} -n1 --task-prolog $PWD/hook true 2> /dev/null"),
        )
        .background();
    until("its hook runs", || cluster.fixture.work.join("slow").exists());
    cluster.root(&format!("scontrol suspend {id}"));
    until("it is frozen", || read(&events).contains("frozen 1"));
    cluster.root(&format!("scontrol resume {id}"));
    until("it thaws", || read(&events).contains("frozen 0"));
    assert_eq!(
        cluster.alice(&format!("jobfence exec {id} -- printenv SLURM_CLUSTER_NAME")).ok(),
        "test"
    );

    assert_eq!(cluster.enter("bob", "srun -Q -p urgent -n4 true").run().ok(), "");
    assert_has(cluster.ending(id), "PREEMPTED");
    ["DUE TO PREEMPTION ***", "saving"]
        .iter()
        .for_each(|part| assert_has(cluster.output(id), part));
    cluster.report("n1", id).assert_ended("PREEMPTED", "Slurm preempted the job");

    let id = cluster.occupy("alice", "", "", "");
    cluster.alice(&format!("jobfence cancel {id}")).ok();
    assert_has(cluster.ending(id), "CANCELLED");
}

fn a_reload_keeps_slurms_hooks_and_slurms_orders_are_logged() {
    let hooks = &[("TaskProlog", "echo print theirs")];
    let cluster = Cluster::with(&Layout { hooks, ..Layout::default() });
    let table = cluster.fixture.install_hooks(&[("task_prolog", "echo print ours")]);
    let file = cluster.fixture.beside("n1.toml");
    std::fs::write(&file, format!("{}\n{table}", read(&file))).unwrap();
    assert_eq!(cluster.root("jobfence reload"), "applied: hooks.task_prolog");
    assert_eq!(cluster.alice("srun -Q true").ok(), "theirs\nours");
    cluster.root("scontrol reconfigure");
    until("it is read", || cluster.log("n1").contains("read Slurm's configuration again"));
    assert_eq!(cluster.alice("srun -Q true").ok(), "theirs\nours");

    let id = cluster.occupy("alice", "", "", "");
    cluster.alice(&format!("scancel {id}")).ok();
    let line = format!("to end it: the job was cancelled in Slurm job={id} user=\"alice\" by=");
    until("the order is logged", || cluster.log("n1").contains(&line));
}

fn slurms_files_are_read_again_and_doctor_lists_their_gaps() {
    let mut cluster =
        Cluster::with(&Layout { slurm_conf: "HashPlugin=hash/sha3\n", ..Layout::default() });
    cluster.fixture.install_hooks(&[("late", "echo print hello")]);
    let line = format!("taskprolog={}", cluster.fixture.beside("late").display());
    cluster.root(&format!("cd /etc/slurm; echo '{line}' > more.conf; echo 'Include more.conf' >> slurm.conf; scontrol reconfigure"));
    until("it is read", || cluster.log("n1").contains("read Slurm's configuration again"));
    assert_eq!(cluster.alice("srun -Q true").ok(), "hello");
    cluster.root("echo TaskEpilog=/no/such >> /etc/slurm/more.conf; scontrol reconfigure");
    until("it is refused", || {
        cluster
            .log("n1")
            .contains("old configuration: hooks.task_epilog: there is no file /no/such")
    });
    // No job runs without the hook, and the node notices by itself when the file is right again.
    assert_has(cluster.await_node("n1", "drain"), "there is no file /no/such");
    cluster.root("sed -i /TaskEpilog/d /etc/slurm/more.conf");
    cluster.await_node("n1", "idle");
    assert_eq!(cluster.alice("srun -Q true").ok(), "hello");

    let arguments = cluster.node_arguments("n1");
    cluster.root("cd /etc/slurm; printf VSizeFactor=110 > more.conf; echo optional x11.so > plugstack.conf.d/a.conf");
    let diagnosis = cluster.root(&format!("jobfence doctor {arguments}"));
    for part in [
        "node n1 of the cluster test",
        "VSizeFactor=110: virtual memory is not limited",
        "--mpi=pmix ",
        "optional SPANK plugin x11.so",
    ] {
        assert_has(&diagnosis, part);
    }
    cluster.root("echo > /etc/slurm/more.conf; scontrol shutdown");
    until("the daemon stops", || cluster.has_exited("n1"));

    let refusals = [
        ("echo AuthType=auth/none > /etc/slurm/more.conf", "only auth/munge"),
        (
            "echo > /etc/slurm/more.conf; chown alice /etc/slurm/more.conf",
            "more.conf belongs to uid 1001",
        ),
    ];
    for (damage, message) in refusals {
        cluster.root(damage);
        cluster.enter("root", &format!("jobfence daemon {arguments}")).run().fails(1, message);
        assert_has(
            cluster.enter("root", &format!("! jobfence doctor {arguments}")).run().ok(),
            message,
        );
    }
}

fn a_node_can_go_back_to_slurmd_and_return() {
    let mut cluster = Cluster::new();
    let is_fenced = |cluster: &Cluster| {
        cluster.alice("srun -Q sh -c 'echo ${JOBFENCE_JOB_ID+yes}'").ok() == "yes"
    };
    assert!(is_fenced(&cluster));
    cluster.await_node("n1", "idle");
    cluster.stop("n1", SIGTERM);
    cluster.start("slurmd", "root", "slurmd -D -N n1");
    until("slurmd registers", || !cluster.root("sinfo -h -o %v").contains("jobfence"));
    assert!(!is_fenced(&cluster));
    cluster.await_node("n1", "idle");
    cluster
        .enter("root", &format!("jobfence daemon {}", cluster.node_arguments("n1")))
        .run()
        .fails(1, "is slurmd still running?");
    cluster.stop("slurmd", SIGKILL);
    cluster.start_node("n1");
    assert!(is_fenced(&cluster));
}

fn a_login_and_private_pids_work_in_an_allocation() {
    let cluster = Cluster::with(&Layout {
        slurm_conf: "PrologFlags=Alloc",
        config: "[isolation]\npids = true\nscratch = true",
        ..Layout::default()
    });
    cluster.alice("salloc --no-shell -n2").ok();
    let mut login = cluster
        .enter(
            "root",
            "jobfence adopt --user alice --pid $$ > /dev/null && echo in && exec sleep 600",
        )
        .background();
    assert_eq!(login.line(), "in");
    cluster.alice("srun --jobid 1 -n1 sh -c 'echo kept > /tmp/note'").ok();
    assert_eq!(
        cluster.alice("srun --jobid 1 -n1 sh -c 'cat /tmp/note; pgrep -c slurmctld; true'").ok(),
        "kept\n0"
    );
    cluster.alice("scancel 1").ok();
    assert!(!login.wait().success());
    cluster.ending(1);
    let id = cluster.sbatch("alice", "-J named", "echo hello");
    cluster.ending(id);
    assert_eq!(
        [
            cluster.report("n1", id).text("/name"),
            &cluster.alice(&format!("jobfence logs {id}")).ok()
        ],
        ["named", "hello"]
    );
    assert_eq!(cluster.root("ls -A /run/jobfence-spool; ls /tmp | grep -c note || true"), "0");
}
