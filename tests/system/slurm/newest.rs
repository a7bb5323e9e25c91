//! What only Slurm 26.05 can show: the protocols after 42, an upgrade to it, and its new messages.

use nix::sys::signal::Signal::SIGTERM;

use super::cloud::assert_runs_steps_on_both;
use crate::harness::{Cluster, Layout, RunExt, Slurm, assert_has, until};

tests![
    each_protocol_can_be_pinned,
    jobs_outlive_an_upgrade_of_the_controller,
    a_running_jobs_memory_can_be_lowered,
    power_actions_and_the_health_checks_state_reach_their_programs,
];

fn newest(layout: Layout) -> Layout {
    Layout { release: Some(Slurm::V26_05), ..layout }
}

fn each_protocol_can_be_pinned() {
    for protocol in [42, 43, 44] {
        let config = &format!("slurm.protocol = {protocol}");
        let cluster = Cluster::with(&newest(Layout {
            more_nodes: 1,
            config,
            slurm_conf: "PrologFlags=Alloc\n",
            ..Layout::default()
        }));
        assert_has(cluster.log("n1"), &format!("in protocol {protocol} "));
        assert_runs_steps_on_both(&cluster);
        let parts = cluster
            .alice("srun -Q -w n1 printenv SLURM_PROCID : -w n2 printenv SLURM_PROCID | sort");
        assert_eq!(parts.ok(), "0\n1");

        let id = cluster.occupy("alice", "-w n1", "", "");
        cluster.root(&format!("scontrol suspend {id}"));
        until("it is frozen", || cluster.report("n1", id)["state"] == "SUSPENDED");
        cluster.root(&format!("scontrol resume {id}; scancel {id}"));
        assert_eq!(cluster.ending(id), "CANCELLED 0:15");
        cluster.root("jobfence drain --reason fans");
        assert_eq!(cluster.await_node("n1", "drain"), "jobfence: fans");
    }
}

fn jobs_outlive_an_upgrade_of_the_controller() {
    let mut cluster = Cluster::with(&Layout {
        release: Some(Slurm::V24_11),
        other_release: Some(Slurm::V26_05),
        ..Layout::default()
    });
    assert_has(cluster.log("n1"), "in protocol 42 ");
    let id = cluster.occupy("alice", "", "", "srun echo step");
    cluster.stop("slurmctld", SIGTERM);
    let later = "chroot /other";
    cluster.start("slurmctld", "root", &format!("{later} slurmctld -D"));
    until("the node has followed", || cluster.log("n1").contains("in protocol 45 "));
    let work = cluster.fixture.work.display();
    let mixed = format!(
        "{later} su alice -c 'cd {work}; salloc -Q srun echo later'; su alice -c 'salloc -Q srun echo earlier'"
    );
    assert_eq!(cluster.root(&mixed), "later\nearlier");
    cluster.fixture.open_gate(id);
    cluster.assert_completes(id, "ready\nstep");
}

fn a_running_jobs_memory_can_be_lowered() {
    let slurm_conf = "PrologFlags=Contain\nProctrackType=proctrack/cgroup\n";
    let cluster = Cluster::with(&newest(Layout { slurm_conf, ..Layout::default() }));
    let hold = |mib| format!("$(head -c {mib}M /dev/zero | tr '\\0' x)");
    let id = cluster.occupy(
        "alice",
        "--mem 600",
        &format!("a={}", hold(40)),
        &format!("b={}; sleep 600", hold(250)),
    );
    let limit = || cluster.report("n1", id)["requested"]["memory_bytes"].as_u64().unwrap() >> 20;
    cluster.root(&format!("scontrol update job={id} MinMemoryNode=200"));
    until("both know", || limit() == 200 && cluster.job(id, "AllocTRES").contains("mem=200M"));
    cluster.root(&format!("scontrol update job={id} MinMemoryNode=31"));
    until("it is refused", || cluster.log("n1").contains("would be killed at a limit of 31 MiB"));
    assert_eq!(limit(), 200);
    cluster.fixture.open_gate(id);
    assert_eq!(cluster.ending(id), "OUT_OF_MEMORY 0:125");
}

fn power_actions_and_the_health_checks_state_reach_their_programs() {
    let mut cluster = Cluster::with(&newest(Layout { absent: &["n1"], ..Layout::default() }));
    cluster.write(
        "/usr/local/bin/note",
        "#!/bin/sh\necho \"$* $SLURM_NODE_NAME $SLURM_NODE_IS_HEALTHY.\" >> /tmp/notes\n",
    );
    let settings = "PowerAction=soft Location=slurmd Program=\"/usr/local/bin/note soft\"
        PowerAction=off Location=slurmd Program=\"/usr/local/bin/note off\"
        SuspendProgram=off
        ResumeProgram=/bin/true
        SuspendTime=3600
        HealthCheckProgram=/usr/local/bin/note
        HealthCheckInterval=5
        SlurmctldParameters=health_check_report";
    cluster
        .root(&format!("chmod +x /usr/local/bin/note; echo '{settings}' >> /etc/slurm/slurm.conf"));
    cluster.stop("slurmctld", SIGTERM);
    cluster.start_controller();
    cluster.start_node("n1");
    let noted = |line: &str| {
        until(line, || {
            cluster.enter("root", "cat /tmp/notes").run().out.lines().any(|it| it.trim() == line)
        })
    };
    noted("yes.");
    cluster.root("scontrol power down n1");
    noted("off n1 n1 .");
}
