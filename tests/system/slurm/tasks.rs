//! How a step's tasks are started and ended, beside slurmd.

use crate::harness::{Cluster, Layout, assert_has};

tests![rare_options_work_as_under_slurmd, a_users_task_epilog_cannot_skip_the_sites];

/// Shell lines, in which `$on` names the node, each with what it must print.
const CASES: &[(&str, &str)] = &[
    ("sbatch -Q -W $on -o out -n9 -O --wrap 'srun -Q echo'; wc -l < out", "9"),
    (r"printf '0 echo a\\\nb \\\nc\n' > programs; srun -Q $on --multi-prog programs", "ab c"),
    ("srun -Q $on /no/such 2>&1 | grep -c 'No such file'", "1"),
    // The task is stopped in its own program, until the debugger lets it go.
    (
        "srun $on --debugger-test echo ran > out 2> err & until grep -q pid: err; do sleep .1; done
        pid=$(grep -o 'pid:[0-9]*' err | cut -c5-); ps -o s=,comm= $pid; cat out; kill -CONT $pid; wait; cat out",
        "T echo\nran",
    ),
];

fn rare_options_work_as_under_slurmd() {
    let cluster = Cluster::beside_slurmd(Layout::default());
    for node in ["n2", "n1"] {
        for (line, expected) in CASES {
            assert_eq!(
                cluster.alice(&format!("on=-w{node}; rm -f err; {line}")).ok(),
                *expected,
                "{node}: {line}"
            );
        }
    }
    // Under slurmd it sometimes runs before its SIGTERM comes.
    let held = cluster.sbatch("alice", "-w n1", "srun --debugger-test touch ran");
    cluster.await_output(held, "pid:");
    cluster.root(&format!("scancel {held}"));
    cluster.ending(held);
    assert!(!cluster.fixture.work.join("ran").exists());
}

fn a_users_task_epilog_cannot_skip_the_sites() {
    let cluster =
        Cluster::with(&Layout { hooks: &[("TaskEpilog", "log site")], ..Layout::default() });
    for (text, status) in [("exit 1", "status=256"), ("sleep 600", "status=9")] {
        let line = format!(
            "printf '#!/bin/sh\\n{text}' > own; chmod +x own; srun --task-epilog ./own true"
        );
        assert_has(cluster.alice(&line).err, &format!("error: TaskEpilog failed {status}"));
    }
    assert_eq!(cluster.fixture.file("log"), "site\nsite");
}
