//! `srun` and `salloc`.

use nix::sys::signal::Signal::{SIGINT, SIGKILL};

use crate::harness::{
    Cluster, Layout, Report, RunExt, Screen, Slurm, assert_has, full_or_short, is_alive, kill,
    read, until,
};

tests![
    tasks_run_across_two_nodes,
    tasks_run_across_a_node_and_a_real_slurmd,
    a_wide_step_with_a_slurmd_below_us_ends_at_once,
    a_step_waits_for_a_slow_prolog_and_may_be_given_up_meanwhile,
    streams_carry_everything_and_files_are_per_task,
    each_ending_reaches_srun,
    a_terminal_works_and_follows_its_window,
    ctrl_c_and_scancel_reach_the_tasks,
    tasks_are_bound_and_hooks_surround_each,
    what_is_lacking_is_refused_at_once,
    a_lost_relay_or_supervisor_leaves_no_srun_hanging,
    an_allocation_outlives_a_failed_step_but_not_its_supervisor,
];

fn two_nodes() -> Cluster {
    Cluster::with(&Layout { more_nodes: 1, ..Layout::default() })
}

const WHO: &str = "sh -c 'echo $SLURMD_NODENAME $SLURM_NODEID $SLURM_PROCID $SLURM_LOCALID $SLURM_GTIDS $SLURM_NTASKS'";

fn assert_spans_both(cluster: &Cluster) {
    // The nodes share a munged, so in a daemon's first second a forwarded token looks replayed.
    cluster.root("sleep 1");
    let expected = "0: n1 0 0 0 0,1,2 4\n1: n1 0 1 1 0,1,2 4\n2: n1 0 2 2 0,1,2 4\n3: n2 1 3 0 3 4";
    assert_eq!(cluster.alice(&format!("srun -N2 -n4 -l {WHO} | sort")).ok(), expected);
    // With a tree of width 1, each request for the second node goes through the first.
    let through_one = format!(
        "srun -N2 -n4 --treewidth 1 -l {WHO} | sort; echo in | srun -Q -N2 cat; srun -Q -N1 -n1 -r1 {WHO}"
    );
    let id = cluster.sbatch("alice", "-N2 -n4", &through_one);
    assert_eq!(cluster.ending(id), "COMPLETED 0:0");
    assert_eq!(cluster.output(id), format!("{expected}\nin\nin\nin\nin\nn2 0 0 0 0 1"));
    assert_eq!(cluster.alice("cp /bin/echo here; srun -Q -N2 here found").ok(), "found\nfound");
    assert_eq!(cluster.alice("srun -N2 sh -c 'exit $((SLURM_PROCID * 3))'").status.code(), Some(3));
    let failing =
        "srun -N2 --kill-on-bad-exit sh -c '[ $SLURM_PROCID = 1 ] && exit 3; exec sleep 600'";
    assert!(!cluster.alice(failing).status.success());
    ["n1", "n2"].iter().for_each(|node| drop(cluster.await_node(node, "idle")));
}

fn tasks_run_across_two_nodes() {
    let cluster =
        Cluster::with(&Layout { more_nodes: 1, slurm_conf: "TreeWidth=1", ..Layout::default() });
    assert_spans_both(&cluster);
    ["n1", "n2"].iter().for_each(|node| {
        cluster.report(node, 1).assert_ended("COMPLETED", "sh exited with code 0")
    });
    let parts = cluster
        .alice("srun -l -n1 sh -c 'echo a $SLURM_PROCID' : -n2 sh -c 'echo b $SLURM_PROCID' | sort")
        .ok();
    assert_eq!(parts, "0: a 0\n1: b 1\n2: b 2");
}

fn tasks_run_across_a_node_and_a_real_slurmd() {
    // Either may be the batch host, and forward to the other.
    for (ours, theirs) in [("n1", "n2"), ("n2", "n1")] {
        let mut cluster = Cluster::with(&Layout {
            more_nodes: 1,
            absent: &[theirs],
            slurm_conf: "TreeWidth=1",
            ..Layout::default()
        });
        cluster.start("slurmd", "root", &format!("slurmd -D -N {theirs}"));
        cluster.await_node(theirs, "idle");
        assert_spans_both(&cluster);
        cluster.report(ours, 1).assert_ended("COMPLETED", "sh exited with code 0");

        let names = "env | grep -o '^SLURM[A-Z_]*' | grep -v CPU_BIND | sort";
        for launch in [
            "srun -n1 -w NODE sh -c \"$0\"",
            "sbatch -Q --wait -o names -w NODE --wrap \"$0\"; cat names",
        ] {
            let [fenced, plain] = [ours, theirs].map(|node| {
                cluster.enter("alice", &launch.replace("NODE", node)).arg(names).run().ok()
            });
            let only = |these: &str, those: &str| {
                these
                    .lines()
                    .filter(|name| !those.lines().any(|other| other == *name))
                    .collect::<Vec<_>>()
                    .join(" ")
            };
            assert_eq!([only(&plain, &fenced), only(&fenced, &plain)], ["", ""], "{launch}");
        }
    }
}

fn a_wide_step_with_a_slurmd_below_us_ends_at_once() {
    let mut cluster = Cluster::with(&Layout {
        more_nodes: 8,
        absent: &["n9"],
        slurm_conf: "TreeWidth=2",
        ..Layout::default()
    });
    cluster.start("slurmd", "root", "slurmd -D -N n9");
    cluster.await_node("n9", "idle");
    cluster.root("sleep 1");
    // The second step needs the CPUs of the first.
    let id = cluster.sbatch(
        "alice",
        "-N9",
        "srun -Q printenv SLURMD_NODENAME | sort | xargs; srun -Q true",
    );
    cluster.assert_completes(id, "n1 n2 n3 n4 n5 n6 n7 n8 n9");
    assert!(
        !cluster.log("slurmd").contains("sending to slurmctld instead"),
        "{}",
        cluster.log("slurmd")
    );
}

fn a_step_waits_for_a_slow_prolog_and_may_be_given_up_meanwhile() {
    let hooks = [(
        "Prolog",
        "log began; until [ -e $work/go ]; do sleep 0.1; done; [ $SLURM_JOB_ID != 3 ]",
    )];
    // Half of that is how long srun's request is held.
    let cluster = Cluster::with(&Layout {
        hooks: &hooks,
        slurm_conf: "MessageTimeout=6",
        ..Layout::default()
    });
    let [mut patient, mut cancelled, mut failing] = [1, 2, 3].map(|count| {
        let srun = cluster
            .enter("alice", &format!("exec srun -Q touch ran.{count} 2> err.{count}"))
            .background();
        until("its Prolog runs", || cluster.fixture.file("log").lines().count() == count);
        srun
    });
    cluster.alice("scancel 2; sleep 4; touch go").ok();
    assert_eq!(
        [&mut patient, &mut cancelled, &mut failing].map(|srun| srun.wait().success()),
        [true, false, false]
    );
    assert_has(cluster.fixture.file("err.3"), "Job prolog failed");
    (1..=3).for_each(|id| drop(cluster.ending(id)));
    assert_eq!(cluster.root("ls ran.*"), "ran.1");
}

fn streams_carry_everything_and_files_are_per_task() {
    let cluster = two_nodes();
    let digest = cluster.alice("head -c 3000000 /dev/urandom > data; md5sum < data").ok();
    for options in ["", "-u"] {
        assert_eq!(cluster.alice(&format!("srun {options} cat < data | md5sum")).ok(), digest);
    }
    assert_eq!(cluster.alice("srun -N2 -n3 md5sum < data").ok(), [&*digest; 3].join("\n"));
    let only_one_reads = "srun -n2 sh -c 'if [ $SLURM_PROCID = 0 ]; then md5sum; touch read; else until [ -e read ]; do sleep 0.1; done; fi' < data";
    assert_eq!(cluster.alice(only_one_reads).ok(), digest);
    assert_eq!(
        cluster.ending(cluster.sbatch("alice", "-o /dev/stdout", "cat data")),
        "COMPLETED 0:0"
    );
    cluster
        .alice("srun -O -N1 -n200 -o $(printf '%%9t%.0s' $(seq 900)) true")
        .fails(128 + 22, "files are too long");
    assert_eq!(cluster.alice("yes | srun head -n 2").ok(), "y\ny");
    assert_eq!(cluster.alice("echo x | srun -n2 -l -i 1 sh -c 'wc -c' | sort").ok(), "0: 0\n1: 2");
    let both = cluster.alice("srun sh -c 'printf out; echo err > /dev/stderr; sleep 600 &'");
    assert_eq!(both.out, "out");
    assert!(both.err.starts_with("err\njobfence: sleep (pid"), "{}", both.err);

    cluster.alice("echo in > in.0; echo put > in.1; srun -N2 -i in.%t -o 'new/%N-%2t.out' -e err.%J sh -c 'cat; echo oops >&2'").ok();
    assert_eq!(
        [cluster.fixture.file("new/n1-00.out"), cluster.fixture.file("new/n2-01.out")],
        // The srun of 26.05 names the output files for stderr too, to slurmd as well.
        if Slurm::chosen() == Slurm::V26_05 { ["in\noops", "put\noops"] } else { ["in", "put"] }
    );
    cluster.alice("srun -n2 -l -o labelled.%t printf 'a\\nb'").ok();
    assert_eq!(cluster.fixture.file("labelled.1"), "1: a\n1: b");
    // srun exits with the error's number if that is the answer to its launch, and with 1 if it comes later.
    let refused = cluster.alice("srun -o /proc/out.%t true");
    assert!(matches!(refused.status.code(), Some(1 | 181)), "{refused:#?}");
    assert_has(refused.err, "cannot open the output file /proc/out.0");

    cluster.alice("printf '0 echo first\\n* echo rest %%t\\n' > programs").ok();
    assert_eq!(
        cluster.alice("srun -n3 --multi-prog programs | sort").ok(),
        "first\nrest 1\nrest 2"
    );
    assert_eq!(cluster.alice("srun -O -n 60 -N1 echo x | wc -l").ok(), "60");
}

fn each_ending_reaches_srun() {
    let cluster = Cluster::new();
    cluster.alice("srun sh -c 'exit 7'").fails(7, "task 0: Exited with exit code 7");
    cluster.alice("srun sh -c 'kill $$'").fails(143, "task 0: Terminated");
    cluster
        .alice("srun no-such-program")
        .fails(2, "cannot run no-such-program: command not found (No such file");
    let ran = cluster.alice("srun --mem 64M tail /dev/zero");
    assert_has(&ran.err, "64 MiB memory limit");
    ran.fails(1, "task 0: Out Of Memory");
    assert_eq!(cluster.ending(4), "OUT_OF_MEMORY 0:125");

    // A step has its own limit, and its neighbour lives.
    let script = "srun --exact -n1 --mem 100M sh -c 'until [ -e over ]; do sleep 0.1; done; echo survived' &
        srun --exact -n1 --mem 40M dd if=/dev/zero of=/dev/null bs=150M count=100; touch over; wait";
    let id = cluster.sbatch("alice", "-n2 --mem 400M", script);
    assert_eq!(cluster.ending(id), "COMPLETED 0:0");
    ["was killed at the step's 40 MiB memory limit", "survived"]
        .iter()
        .for_each(|part| assert_has(cluster.output(id), part));
    let ran = cluster.alice("srun -n2 --mem 64M --oom-kill-step=1 sh -c '[ $SLURM_PROCID = 0 ] && exec sleep 600; tail /dev/zero'");
    ran.fails(1, "Out Of Memory");
    cluster.alice("srun -O -n16 --mem 200M tail /dev/zero").fails(1, "Out Of Memory");

    // More than a report keeps of ended steps.
    let count = full_or_short(40, 6);
    let id = cluster.sbatch(
        "alice",
        "-n4",
        &format!("for i in $(seq {count}); do srun --exact -n1 echo $i & done 2> /dev/null; wait"),
    );
    assert_eq!(
        (cluster.ending(id), cluster.output(id).lines().count() as u64),
        ("COMPLETED 0:0".to_owned(), count)
    );
}

fn a_terminal_works_and_follows_its_window() {
    let cluster = Cluster::with(&Layout {
        slurm_conf: "LaunchParameters=use_interactive_step",
        ..Layout::default()
    });
    let mut screen = Screen::through(|line| cluster.enter("alice", line));
    screen.press("PS1='inner> ' srun --pty bash --norc --noediting\n", "\ninner> ");
    screen.press("stty size\n", "31 201");
    screen.press("echo $((1 + 1))nap; sleep 600\n", "2nap");
    screen.press("\x03", "inner> ");
    cluster
        .enter("root", "stty rows 40 cols 90")
        .stdin(screen.keyboard.try_clone().unwrap())
        .status()
        .unwrap();
    screen.press(
        "until [ \"$(stty size)\" = '40 90' ]; do sleep 0.1; done; echo $((1 + 2))seen\n",
        "3seen",
    );
    screen.press("exit 5\n", "prompt> ");
    screen.press("echo code $?\n", "code 5");

    screen.press("SHELL=/bin/sh PS1='inner> ' salloc -n2\n", "\ninner> ");
    screen.press(
        "srun -l sh -c 'echo job $JOBFENCE_JOB_ID'; echo step $JOBFENCE_STEP_ID\n",
        "1: job 2",
    );
    screen.press("", "step 0");
    screen.press("", "inner> ");
    screen.press("exit\n", "Relinquishing job allocation 2");
    assert_eq!(cluster.ending(2), "COMPLETED 0:0");
    assert_eq!(cluster.alice("salloc -Q -n2 sh -c 'srun echo a; srun -n1 echo b'").ok(), "a\na\nb");
}

fn ctrl_c_and_scancel_reach_the_tasks() {
    let cluster = two_nodes();
    let mut srun = cluster
        .enter("alice", "exec srun -N2 sh -c 'echo $$; exec sleep 600' 2> /dev/null")
        .background();
    let pids = [srun.line(), srun.line()];
    // The first only shows the tasks' state.
    until("srun gives up", || {
        srun.signal(SIGINT);
        std::thread::sleep(std::time::Duration::from_millis(200));
        srun.has_exited()
    });
    until("the tasks are gone", || !pids.iter().any(is_alive));
    // Which of the two is a race within srun.
    assert!(["CANCELLED", "FAILED 0:2"].iter().any(|ending| cluster.ending(1).starts_with(ending)));

    let task = "trap 'echo task got USR1' USR1; echo started; while :; do sleep 0.1 & wait; done 2> /dev/null";
    let id =
        cluster.sbatch("alice", "", &format!("srun bash -c \"{task}\"; echo srun ended with $?"));
    cluster.await_output(id, "started");
    cluster.enter("bob", &format!("scancel -s USR1 {id}.0")).run();
    cluster.alice(&format!("scancel -s USR1 {id}")).ok();
    cluster.await_output(id, "task got USR1");
    cluster.root(&format!("scontrol notify {id} mind the gap"));
    cluster.await_output(id, "mind the gap");
    cluster.alice(&format!("scancel {id}.0")).ok();
    assert_eq!(cluster.ending(id), "COMPLETED 0:0");
    let output = cluster.output(id);
    [&*format!("*** STEP {id}.0 ON n1 CANCELLED AT"), "srun ended with 137"]
        .iter()
        .for_each(|part| assert_has(&output, part));
    assert_eq!(output.matches("got USR1").count(), 1);
}

fn tasks_are_bound_and_hooks_surround_each() {
    let hooks = [
        (
            "Prolog",
            "log prolog $SLURM_JOB_ID $SLURMD_NODENAME $SLURM_CLUSTER_NAME $SLURM_JOB_PARTITION $SLURM_JOB_CPUS_PER_NODE $SLURM_JOB_COMMENT",
        ),
        ("TaskProlog", "echo export SITE=$SLURM_PROCID"),
        ("TaskEpilog", "log task $SLURM_PROCID"),
        ("Epilog", "log epilog $SLURM_JOB_EXIT_CODE2 $JOBFENCE_STATE"),
    ];
    let cluster = Cluster::with(&Layout { hooks: &hooks, ..Layout::default() });
    cluster.alice("printf '#!/bin/sh\\necho export OWN=$SITE$SITE\\n' > own; printf '#!/bin/sh\\necho bye >&2\\n' > last; chmod +x own last").ok();
    let ran = cluster.alice("srun -n2 --comment '$(id)' --task-prolog $PWD/own --task-epilog $PWD/last sh -c 'echo $SITE $OWN; exit 2' | sort");
    assert_eq!((&*ran.out, ran.err.matches("bye\n").count()), ("0 00\n1 11\n", 2));
    cluster.ending(1);
    let log = cluster.fixture.file("log").replace("task 1\ntask 0", "task 0\ntask 1");
    assert_eq!(log, "prolog 1 n1 test main 2 $(id)\ntask 0\ntask 1\nepilog 2:0 FAILED");
    cluster.alice("srun --task-prolog /no/such true").fails(1, "/no/such");

    let bound = |options: &str| {
        cluster.await_node("n1", "idle");
        cluster.alice(&format!("srun {options} -l awk '/Cpus_allowed_list/ {{ print $2 }}' /proc/self/status | sort | xargs")).ok()
    };
    assert_eq!(bound("-n2"), "0: 0 1: 1");
    assert_eq!(bound("-n2 --cpu-bind=none"), "0: 0-1 1: 0-1");
    assert_eq!(bound("-n4 --cpu-bind=map_cpu:1,0"), "0: 1 1: 0 2: 1 3: 0");
    assert_has(cluster.alice("srun --cpu-bind=verbose true").err, "cpu-bind=MASK - n1, task 0");
}

fn what_is_lacking_is_refused_at_once() {
    let cluster = Cluster::new();
    let cases = [
        ("srun --container /tmp touch ran", "needs an oci.conf"),
        ("jobfence run -- touch ran", "use sbatch or srun"),
    ];
    for (line, message) in cases {
        let ran = cluster.alice(line);
        assert!(!ran.status.success() && ran.err.contains(message), "{line}: {ran:?}");
    }
    assert_has(
        cluster.enter("root", "srun --no-allocate -w n1 touch ran").run().err,
        "without an allocation",
    );
    let id = cluster.sbatch("alice", "--container /tmp", "touch ran");
    assert_eq!(cluster.ending(id), "FAILED 1:0");
    assert_has(cluster.output(id), "needs an oci.conf");
    assert!(!cluster.fixture.work.join("ran").exists());
    cluster.await_node("n1", "idle");
}

fn a_lost_relay_or_supervisor_leaves_no_srun_hanging() {
    let cluster = Cluster::new();
    for (id, kills_supervisor) in [(1, false), (2, true)] {
        let mut srun = cluster
            .enter("alice", "exec srun sh -c 'echo $$; exec sleep 600' 2> err.txt")
            .background();
        let task: i64 = srun.line().parse().unwrap();
        let relay = read(format!(
            "{}/relay_1/cgroup.procs",
            cluster.report("n1", id).text("/allocation/cgroup")
        ));
        // It is the user's, and yet closed to her.
        assert_has(read(format!("/proc/{relay}/status")), "Uid:\t1001\t1001\t1001");
        cluster.alice(&format!("cat /proc/{relay}/environ")).fails(1, "Permission denied");
        kill(
            if kills_supervisor { crate::harness::parent_of(task) } else { relay.parse().unwrap() },
            SIGKILL,
        );
        assert!(!srun.wait().success());
        cluster.ending(id);
        assert!(!is_alive(task) && !is_alive(&relay));
        assert!(!kills_supervisor || cluster.fixture.file("err.txt").contains("supervisor died"));
    }
    cluster.await_node("n1", "idle");
}

fn an_allocation_outlives_a_failed_step_but_not_its_supervisor() {
    let cluster = Cluster::new();
    cluster.alice("salloc --no-shell").ok();
    assert_has(
        cluster.alice("srun --jobid 1 -o /tmp/$(printf %0300d 0).%t true").err,
        "File name too long",
    );
    let supervisor = cluster.alice("srun --jobid 1 sh -c 'echo $PPID'").ok();
    kill(supervisor.parse().unwrap(), SIGKILL);
    until("it has ended here", || cluster.report("n1", 1)["state"] == "NODE_FAIL");
    assert_has(cluster.report("n1", 1).text("/reason"), "the job's supervisor died");
    assert_has(cluster.ending(1), "FAILED");
}
