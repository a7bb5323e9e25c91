//! `sinfo`, and `scontrol` on the node.

use super::queue_fixture::QueueFixture;
use crate::harness::{Fixture, User};

tests![follows_the_nodes_state, counts_gpus_by_a_type_that_jobs_can_ask_for];

fn follows_the_nodes_state() {
    let queue_fixture = QueueFixture::new();
    queue_fixture.prints(
        "sinfo",
        &[
            "PARTITION      AVAIL  TIMELIMIT  NODES  STATE NODELIST",
            "main*             up   infinite      1   idle n1",
            "shortpartition    up    1:30:00      1   idle n1",
        ],
    );
    queue_fixture.prints("sinfo -o %P", &["PARTITION", "main*", "shortpartition"]);
    let node = queue_fixture.node();
    let memory = node["memory_bytes"].as_u64().unwrap() >> 20;
    let cpus = queue_fixture.sh(User::Alice, "sinfo -ho %c").ok();

    let id = queue_fixture.occupy(User::Alice, "--exclusive --mem 100");
    queue_fixture.prints(
        "sinfo -p main -N -o '%N %C %G %m %t'",
        &[
            "NODELIST CPUS(A/I/O/T) GRES MEMORY STATE",
            &format!("n1 {cpus}/0/0/{cpus} (null) {memory} alloc"),
        ],
    );
    let drain = "scontrol update NodeName=n1 State=DRAIN Reason='fan swap'";
    queue_fixture.refuses(drain, "root");
    queue_fixture
        .sh(User::Root, "scontrol update nodename=n1 state=drain")
        .fails(1, "specify a reason");
    queue_fixture
        .sh(User::Root, "scontrol update node=n2 state=down reason=x")
        .fails(1, "Invalid node name");
    queue_fixture.prints_for(User::Root, drain, &[]);
    queue_fixture.prints("sinfo -ho '%t %T %E %U'", &["drng draining fan swap root(0)"]);
    queue_fixture.prints("sinfo -Rh | cut -c1-31,51-", &["fan swap             root       n1"]);

    queue_fixture.release(id);
    queue_fixture.await_node("drained");
    queue_fixture.prints(
        "sinfo -h -t drain -O statecomplete:,cpusstate:",
        &[&format!("idle+drain0/0/{cpus}/{cpus}")],
    );
    queue_fixture.prints("sinfo -hN -t idle,mix -n n2", &[]);
    queue_fixture.prints(
        r"scontrol show node | grep -oP ' State=\S+|Reason=[^@]+'",
        &[" State=IDLE+DRAIN", "Reason=fan swap [root"],
    );
    queue_fixture.prints_for(
        User::Root,
        "scontrol update NodeName=n1 State=DOWN Reason=x; sinfo -ho %t",
        &["down"],
    );
    queue_fixture.prints_for(
        User::Root,
        "scontrol update NodeName=n1 State=RESUME; sinfo -ho %t",
        &["idle"],
    );
}

fn counts_gpus_by_a_type_that_jobs_can_ask_for() {
    let fixture = Fixture::with_gpus("", "");
    let show = |line: &str| fixture.sh(User::Alice, &format!("jobfence {line}")).ok();
    let kind = "gpu:nvidia_a100-sxm4-80gb";
    assert_eq!(show("sinfo -ho %G"), format!("{kind}:2,gpu:tesla_t4:1"));
    fixture.occupy(User::Alice, &format!("--cpus 0.1 --mem 100 --gres {kind}:1"));
    assert_eq!(show("sinfo -hO gresused:"), format!("{kind}:1,gpu:tesla_t4:0"));
    assert_eq!(show("squeue -hO tres-alloc:"), "cpu=1,mem=100M,node=1,billing=1,gres/gpu=1");
}
