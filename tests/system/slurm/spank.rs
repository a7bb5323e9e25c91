//! SPANK plugins: `tests/spank/probe.c` under slurmd and under jobfence, and Debian's own.

use nix::sys::signal::Signal::SIGTERM;

use super::settings::failed_settings;
use crate::harness::User::Root;
use crate::harness::{Cluster, Layout, Report, RunExt, Slurm, assert_has, until};

tests![
    a_plugin_sees_the_same_as_under_slurmd,
    tasks_share_a_plugins_container_inside_the_fence,
    a_plugin_that_fails_ends_only_its_step_and_is_named,
    no_job_or_step_runs_without_a_required_plugin,
];

const PLUGIN_LIST: &str = "/etc/slurm/plugstack.conf.d/probe.conf";

/// Builds the plugin, and lists it. It logs to `calls`.
pub fn install(cluster: &Cluster, slurm: Slurm) {
    let release = if slurm == Slurm::V26_05 { "0x1a0500" } else { "0x180b00" };
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/spank/probe.c");
    let build = format!(
        "cc -DRELEASE={release} -shared -fPIC \"$0\" -o probe.so; install -m 666 /dev/null calls"
    );
    cluster.fixture.shell(Root, &build).arg(source).run().ok();
    cluster.root(&format!(
        "cp probe.so /usr/lib; echo required /usr/lib/probe.so $PWD/calls > {PLUGIN_LIST}"
    ));
}

fn with_plugin(layout: Layout) -> Cluster {
    let cluster = Cluster::with(&layout);
    install(&cluster, Slurm::chosen());
    cluster
}

fn a_plugin_sees_the_same_as_under_slurmd() {
    let mut cluster = with_plugin(Layout { absent: &["n1"], ..Layout::default() });
    cluster.root(&format!("echo optional spank_pbs.so >> {PLUGIN_LIST}"));
    let print = "printenv PROBE_EARLY PROBE_LATE PBS_JOBNAME; env | grep -c ^_SLURM_SPANK";
    let [slurmds, ours] = [true, false].map(|is_slurmd| {
        if is_slurmd {
            cluster.start_slurmd("n1")
        } else {
            cluster.start_node("n1")
        }
        cluster.await_node("n1", "idle");
        let step =
            cluster.alice(&format!("srun -Q -n2 -o 0 --probe-word=one sh -c '{print}; exit 3'"));
        assert_has(&step.out, "probe says one");
        cluster.await_node("n1", "idle");
        let id = cluster.sbatch("alice", "-e /dev/null -n1 --probe-word=two", print);
        cluster.ending(id);
        cluster.await_node("n1", "idle");
        cluster.stop(if is_slurmd { "slurmd" } else { "n1" }, SIGTERM);
        // That line comes through the task's stderr, so it has no fixed place among the others.
        let printed = step.out.replacen("probe says one\n", "", 1);
        (printed, cluster.output(id), cluster.root("cat calls; : > calls"))
    });
    assert_eq!((&ours.0, &ours.1), (&slurmds.0, &slurmds.1));
    assert_has(&ours.1, "early\nlate\nsbatch\n0");
    let sorted = |log: &str| {
        let mut lines = Vec::from_iter(log.lines().map(str::to_owned));
        lines.sort();
        lines
    };
    let (expected, found) = (sorted(&slurmds.2), sorted(&ours.2));
    assert!(expected == found, "slurmd:\n{}\njobfence:\n{}", expected.join("\n"), found.join("\n"));
    // Each task runs its own two callbacks beside the others.
    let order = |log: &str| {
        let names = log
            .lines()
            .filter_map(|line| line.split(' ').next())
            .filter(|name| !name.starts_with("task_init"));
        Vec::from_iter(names).join(" ")
    };
    assert_eq!(order(&ours.2), order(&slurmds.2));
    assert!(order(&ours.2).starts_with("init job_prolog init option init_post_opt user_init task_post_fork task_post_fork task_exit"));
}

fn tasks_share_a_plugins_container_inside_the_fence() {
    let hooks = &[("TaskProlog", "echo export FROM_PROLOG=$(ls /mnt)")];
    let cluster = with_plugin(Layout {
        gpus: Some(""),
        node: "Gres=gpu:1,mps:100",
        hooks,
        ..Layout::default()
    });
    let inside =
        "echo $FROM_PROLOG; test -d $CUDA_MPS_PIPE_DIRECTORY && readlink /proc/self/ns/user";
    let ran = cluster.alice(&format!(
        "srun -Q -n3 --gres=mps:50 --probe-box boxed sh -c '{inside}' | sort | uniq -c | cut -c7-19"
    ));
    assert_eq!(ran.ok(), "3 boxed\n3 boxed as 0\n3 user:[40265");
    let id = cluster.sbatch("alice", "--probe-box --mem 64", "boxed tail /dev/zero");
    assert_eq!(cluster.ending(id), "OUT_OF_MEMORY 0:125");
    let on_terminal = cluster.alice("script -qec 'srun -Q --pty --probe-box boxed tty' /dev/null");
    assert_has(on_terminal.ok(), "/dev/pts/");

    // It cleans up after a job that is cancelled, and through a restart of the daemon.
    let mut cluster = cluster;
    let id = cluster.sbatch("alice", "--probe-box", "trap '' TERM; boxed sleep 600");
    cluster.await_output(id, "boxed");
    cluster.stop("n1", SIGTERM);
    cluster.start_node("n1");
    cluster.root(&format!(": > calls; scancel {id}"));
    cluster.await_node("n1", "idle");
    assert_eq!(cluster.root("cut -d' ' -f1 calls | xargs"), "task_exit exit job_epilog");
    assert_has(cluster.root("grep task_exit calls"), " 13=9 ");
}

fn a_plugin_that_fails_ends_only_its_step_and_is_named() {
    let cluster = with_plugin(Layout { config: "[hooks]\ntimeout = '3s'", ..Layout::default() });
    let neighbour = cluster.occupy("bob", "", "", "echo unharmed");
    let cases = [
        (
            "init_post_opt:crash",
            "the SPANK plugin probe.so, in init_post_opt, was killed by SIGSEGV",
        ),
        ("user_init:error", "the SPANK plugin probe.so has failed in user_init"),
        ("user_init:hang", "the SPANK plugin probe.so, in user_init, has hung for 3s"),
        (
            "task_init_privileged:error",
            "the SPANK plugin probe.so has failed in task_init_privileged",
        ),
        ("task_post_fork:error", "the SPANK plugin probe.so has failed in task_post_fork"),
        ("task_init:crash", "the SPANK plugin probe.so, in task_init, was killed by SIGSEGV"),
        ("task_init:error", "probe: task_init fails as asked"),
        ("task_exit:crash", "the SPANK plugin probe.so, in task_exit, was killed by SIGSEGV"),
    ];
    let steps = cases.map(|(how, _)| {
        format!(
            "srun -Q -n2 --probe-fail={how} touch ran.{how} 2> err.{how} && echo {how} succeeded"
        )
    });
    let id =
        cluster.sbatch("alice", "-n2", &format!("{}\nsrun -Q -n1 echo next", steps.join("\n")));
    cluster.assert_completes(id, "next");
    for (how, reason) in cases {
        assert_has(cluster.fixture.file(&format!("err.{how}")), reason);
    }
    assert_eq!(cluster.root("ls ran.*"), "ran.task_exit:crash");
    assert_has(cluster.report("n1", id).text("/steps/1/reason"), "probe.so");
    // A step that hangs in a task can be cancelled.
    let hung = cluster.sbatch("alice", "--probe-fail=task_init:hang", "true");
    until("it hangs", || cluster.root("tail -n1 calls").starts_with("task_init "));
    cluster.root(&format!("scancel {hung}"));
    assert!(cluster.ending(hung).starts_with("CANCELLED"));
    cluster.fixture.open_gate(neighbour);
    cluster.assert_completes(neighbour, "ready\nunharmed");
    cluster.await_node("n1", "idle");
}

fn no_job_or_step_runs_without_a_required_plugin() {
    // Only the node has the plugin, so Slurm's commands are given a configuration without it.
    let mut cluster = Cluster::with(&Layout {
        slurm_conf: "PlugStackConfig=/dev/null\n",
        config: "[slurm]\nconf = \"/etc/slurm/node.conf\"",
        files: &[("node.conf", "Include slurm.conf\nPlugStackConfig=/etc/slurm/plugstack.conf\n")],
        ..Layout::default()
    });
    let running = cluster.occupy("alice", "", "", "echo finished");
    assert_eq!(failed_settings(&cluster), "");
    // slurmd reads this file for each step, so no `scontrol reconfigure` need follow.
    cluster.root(r"printf '# caf\351\nrequired jail.so\n' > /etc/slurm/plugstack.conf.d/a.conf");
    assert_has(failed_settings(&cluster), "required SPANK plugin jail.so");

    let sent = cluster.sbatch("alice", "--no-requeue", "touch ran");
    assert_has(cluster.await_node("n1", "drng"), "required SPANK plugin jail.so");
    until("the node has turned it down", || cluster.report("n1", sent)["state"] == "NODE_FAIL");
    assert_has(cluster.report("n1", sent).text("/reason"), "jail.so");
    let step = cluster.alice(&format!("srun --jobid {running} touch ran"));
    assert_has(step.err, "required SPANK plugin jail.so");

    // Neither a restart nor an admin's resume lets a job in, and the running one is unharmed.
    cluster.stop("n1", SIGTERM);
    cluster.start_node("n1");
    cluster.root(&format!("scancel {sent}; scontrol update node=n1 state=resume"));
    cluster.fixture.open_gate(running);
    cluster.assert_completes(running, "ready\nfinished");
    assert_has(cluster.await_node("n1", "drain"), "jail.so");
    assert!(!cluster.fixture.work.join("ran").exists());

    cluster.root("echo optional jail.so > /etc/slurm/plugstack.conf.d/a.conf");
    cluster.await_node("n1", "idle");
    assert_eq!(cluster.alice("srun -Q echo step").ok(), "step");

    // Root runs no file that a user could change, and an option is not dropped with its plugin.
    install(&cluster, Slurm::chosen());
    cluster
        .root(&format!("sed -i s/required/optional/ {PLUGIN_LIST}; chmod o+w /usr/lib/probe.so"));
    let ran = cluster.alice("SLURM_CONF=/etc/slurm/node.conf srun --probe-box touch ran");
    assert_has(ran.err, "--probe-box needs the SPANK plugin probe, which this node has not loaded");
    assert_has(cluster.log("n1"), "optional SPANK plugin probe.so (");
    assert!(!cluster.fixture.work.join("ran").exists());
}
