//! `sattach`.

use crate::harness::{Cluster, Layout, RunExt, assert_has, until};

tests![readers_get_output_and_exits_as_under_slurmd, a_reader_that_has_stopped_holds_up_nobody];

fn readers_get_output_and_exits_as_under_slurmd() {
    let cluster = Cluster::beside_slurmd(Layout::default());
    for node in ["n2", "n1"] {
        let task = "echo early; read word; echo $word; exit $((SLURM_PROCID * 3))";
        let id = cluster.sbatch(
            "alice",
            &format!("-w {node} -n2"),
            &format!("mkfifo in.{node}; srun sh -c '{task}' <> in.{node}"),
        );
        cluster.await_output(id, "early\nearly");
        let stranger = cluster.enter("bob", &format!("sattach {id}.0")).run();
        assert!(!stranger.out.contains("early"), "{stranger:?}");
        let attach = |user| {
            let reader = cluster
                .enter(user, &format!("sattach -l --output-filter 1 {id}.0 2> /dev/null; echo $?"))
                .background();
            assert_eq!(reader.line(), "1: early");
            reader
        };
        let (mut first, second) = (attach("alice"), attach("alice"));
        first.send("typed");
        for reader in [first, second] {
            assert_eq!([reader.line(), reader.line()], ["1: typed", "3"]);
        }
        assert_eq!(cluster.ending(id), "FAILED 3:0");
        assert_has(cluster.output(id), "typed\n");
    }
}

fn a_reader_that_has_stopped_holds_up_nobody() {
    let mut cluster = Cluster::new();
    let task = "echo ready; until [ -e go ]; do sleep .1; done; seq 4000000; until [ -e end ]; do echo tick; sleep .1; done";
    let id = cluster.sbatch("alice", "", &format!("srun sh -c '{task}' > whole"));
    until("it runs", || cluster.fixture.file("whole") == "ready");
    let line = format!(
        "sattach {id}.0 2>&1 | {{ head -n1; until [ -e wake ]; do sleep .1; done; grep --line-buffered -o 'too slow'; echo gone; }}"
    );
    let (slow, admin) = (
        cluster.enter("alice", &line).background(),
        cluster
            .enter("root", &format!("sattach {id}.0 2>&1 | sed -un 1p; echo ended"))
            .background(),
    );
    assert_eq!([slow.line(), admin.line()], ["ready"; 2]);
    cluster.crash_between_requests("n1");
    cluster.start_node("n1");
    cluster.alice("touch go").ok();
    until("srun has all of it", || cluster.root("tail -n1 whole") == "tick");
    cluster.alice("touch wake").ok();
    assert_eq!(slow.line(), "too slow");
    cluster.alice("touch end").ok();
    cluster.assert_completes(id, "");
    assert_eq!(cluster.root("grep -c '^[0-9]' whole"), "4000000");
    assert_eq!(admin.line(), "ended");
}
