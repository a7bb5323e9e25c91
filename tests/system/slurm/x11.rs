//! X11 forwarding, to a real Xvfb that wants its cookie.

use crate::harness::User::Root;
use crate::harness::{Cluster, Layout, RunExt, assert_has};

tests![a_step_opens_the_users_display];

const GEOMETRY: &str = "xdotool getdisplaygeometry";

fn a_step_opens_the_users_display() {
    let slurm_conf = "PrologFlags=X11\nProctrackType=proctrack/cgroup\n";
    let mut cluster = Cluster::with(&Layout { slurm_conf, more_nodes: 1, ..Layout::default() });
    cluster
        .alice("xauth -f cookies add ctl/unix:7 . 00112233445566778899aabbccddeeff 2> /dev/null")
        .ok();
    // On TCP alone, in the cluster's network, which has loopback only.
    let xvfb = "exec Xvfb :7 -displayfd 1 -auth cookies -screen 0 321x123x8 -listen tcp -nolisten unix -nolisten local -nolock -noreset 2> /dev/null";
    let mut xvfb = cluster.fixture.shell(Root, xvfb);
    let server = cluster.on_network(|| xvfb.background());
    assert_eq!(server.line(), "7");
    let user = "export DISPLAY=localhost:7 XAUTHORITY=$PWD/cookies;";
    let run = |line: &str| cluster.alice(&format!("{user} {line}"));
    let ran = run(&format!("srun -Q --x11 -N2 sh -c '[ $DISPLAY != localhost:7 ] && {GEOMETRY}'"));
    assert_eq!(ran.ok(), "321 123\n321 123");
    assert_has(
        run(&format!("srun -Q --x11 env XAUTHORITY=/dev/null {GEOMETRY}")).err,
        "Authorization required",
    );
    assert_eq!(run("srun -Q --x11=first -N2 -l printenv DISPLAY | grep -c localhost:7").ok(), "1");

    let task = format!("echo ready; read word; {GEOMETRY}");
    let mut step = cluster
        .enter("alice", &format!("{user} salloc -Q --x11 -w n1 srun sh -c '{task}'"))
        .background();
    assert_eq!(step.line(), "ready");
    cluster.crash_between_requests("n1");
    step.send("");
    assert_eq!(step.line(), "321 123");
    cluster.start_node("n1");
}
