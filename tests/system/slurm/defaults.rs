//! Under default settings, a well-behaved job keeps its files and hears its signals as under slurmd.

use crate::harness::{Cluster, Layout, assert_has, until};

tests![
    a_job_reads_and_keeps_files_in_the_nodes_tmp,
    the_epilog_saves_what_a_job_wrote_in_the_prologs_directories,
    temporary_files_do_not_count_as_memory,
    job_container_tmpfs_gives_private_directories_under_base_path,
    a_signal_reaches_tasks_and_not_their_children,
    signal_children_processes_reaches_the_children_too,
    a_script_that_traps_cont_hears_the_term_of_a_cancel,
    pkill_reaches_only_its_own_job,
    steps_append_to_a_file_if_their_job_does,
    a_suspended_job_hears_tstp_and_then_cont,
    no_option_is_ignored_in_silence,
];

/// Slurm's own daemon first, so that a wrong expectation fails there.
const BOTH: [&str; 2] = ["n2", "n1"];

fn a_job_reads_and_keeps_files_in_the_nodes_tmp() {
    let cluster = Cluster::beside_slurmd(Layout::default());
    cluster.alice("echo ticket | tee /tmp/krb5cc_1001 > /var/tmp/input").ok();
    for node in BOTH {
        let read = cluster.alice(&format!("srun -Q -w {node} cat /tmp/krb5cc_1001 /var/tmp/input"));
        assert_eq!(read.ok(), "ticket\nticket", "{node}");

        let id = cluster.sbatch(
            "alice",
            &format!("-w {node} -D /nope -o $PWD/out.%j"),
            &format!("echo x > result.{node}"),
        );
        assert_eq!(cluster.ending(id), "COMPLETED 0:0");
        assert_has(cluster.output(id), "going to /tmp instead");
        assert_eq!(cluster.root(&format!("cat /tmp/result.{node}")), "x");
    }
}

fn the_epilog_saves_what_a_job_wrote_in_the_prologs_directories() {
    // The test's own name is in each, since /dev/shm is the host's.
    let places = "{/tmp,/dev/shm,/run/user/$SLURM_JOB_UID}/$(basename ${work%/*}).$SLURM_JOB_ID";
    let prolog = format!("install -d -o $SLURM_JOB_UID {places}");
    let epilog = format!("for place in {places}; do log $(cat $place/result); rm -r $place; done");
    let hooks = [("Prolog", &*prolog), ("Epilog", &*epilog)];
    let cluster = Cluster::beside_slurmd(Layout { hooks: &hooks, ..Layout::default() });
    for node in BOTH {
        let script =
            format!("work=$PWD; for place in {places}; do dirname $place > $place/result; done");
        cluster.assert_completes(cluster.sbatch("alice", &format!("-w {node}"), &script), "");
        assert_eq!(cluster.root("cat log; : > log"), "/tmp\n/dev/shm\n/run/user/1001", "{node}");
    }
}

fn temporary_files_do_not_count_as_memory() {
    let cluster = Cluster::beside_slurmd(Layout { node: "TmpDisk=1000", ..Layout::default() });
    // `sort` holds all of its temporary files until its output is read.
    let script = "yes $(printf %0999d 0) | head -n 150000 | sort -S 8M --batch-size 64 | { read -r; sleep 1; wc -l; }";
    let jobs = [("n2", "--tmp 900"), ("n1", "--tmp 900"), ("n1", "")]
        .map(|(node, tmp)| cluster.sbatch("alice", &format!("-w {node} --mem 64 {tmp}"), script));
    jobs.into_iter().for_each(|id| cluster.assert_completes(id, "149999"));
}

fn job_container_tmpfs_gives_private_directories_under_base_path() {
    let mut cluster = Cluster::with(&Layout {
        more_nodes: 1,
        absent: &BOTH,
        slurm_conf: "JobContainerType=job_container/tmpfs\nPrologFlags=Contain\n",
        files: &[("job_container.conf", "BasePath=none\n")],
        ..Layout::default()
    });
    let base = cluster.fixture.beside("base").display().to_string();
    cluster.write(
        "/etc/slurm/job_container.conf",
        &format!("AutoBasePath=true\nBasePath={base}.%n Dirs=/tmp,/scratch\n"),
    );
    cluster.root("mkdir -m 1777 /scratch; touch /tmp/nodes /scratch/nodes /var/tmp/nodes");
    cluster.start_slurmd("n2");
    cluster.start_node("n1");
    for node in BOTH {
        cluster.await_node(node, "idle");
        let id = cluster.occupy(
            "alice",
            &format!("-w {node}"),
            "ls /tmp/nodes /scratch/nodes /var/tmp/nodes 2> /dev/null; echo a > /tmp/own; echo b > /scratch/own",
            "srun cat /tmp/own /scratch/own",
        );
        let kept = |places: &str| {
            cluster.root(&format!("find {places} -name own -exec cat {{}} + | sort"))
        };
        assert_eq!(kept(&format!("{base}.{node}")), "a\nb", "{node}");
        assert_eq!(kept("/tmp /scratch"), "", "{node}");
        let other = cluster.alice(&format!("srun -Q -w {node} find /tmp /scratch -name own"));
        assert_eq!(other.ok(), "", "{node}");

        cluster.fixture.open_gate(id);
        cluster.assert_completes(id, "/var/tmp/nodes\nready\na\nb");
        until("its directories are gone", || {
            cluster.alice(&format!("ls -d {base}.{node}")).status.success()
                && cluster
                    .root(&format!("find {base}.{node} -name own 2> /dev/null; true"))
                    .is_empty()
        });
    }
}

/// Sends USR1 to a task that handles it, and returns the status of its child, which does not.
/// That is 138 if the signal killed the child, and 143 if the task had to.
fn status_of_a_tasks_child(
    cluster: &Cluster,
    node: &str,
    step: &str,
    awaits_child: bool,
) -> String {
    let task = format!(
        "trap 'echo heard' USR1; sleep 600 & child=$!; echo started
        until [ -e over.$SLURM_JOB_ID ]; do sleep 0.1; done
        {awaits_child} || kill $child; wait $child; echo status $?"
    );
    let id = cluster.sbatch(
        "alice",
        &format!("-w {node}"),
        &format!("srun -e /dev/null bash -c \"$(cat << 'END'\n{task}\nEND\n)\""),
    );
    cluster.await_output(id, "started");
    cluster.alice(&format!("scancel -s USR1 {id}{step}")).ok();
    cluster.await_output(id, "heard");
    cluster.alice(&format!("touch over.{id}")).ok();
    assert_eq!(cluster.ending(id), "COMPLETED 0:0");
    let output = cluster.output(id);
    output.strip_prefix("started\nheard\nstatus ").unwrap_or(&output).to_owned()
}

/// Not on slurmd, which has no cgroups here, and with `proctrack/linuxproc` signals every process.
fn a_signal_reaches_tasks_and_not_their_children() {
    let cluster = Cluster::with(&Layout {
        slurm_conf: "ProctrackType=proctrack/cgroup\n",
        ..Layout::default()
    });
    for step in ["", ".0"] {
        assert_eq!(status_of_a_tasks_child(&cluster, "n1", step, false), "143");
    }
}

fn signal_children_processes_reaches_the_children_too() {
    let cluster = Cluster::beside_slurmd(Layout {
        files: &[("cgroup.conf", "CgroupPlugin=disabled\nSignalChildrenProcesses=yes\n")],
        ..Layout::default()
    });
    for node in BOTH {
        assert_eq!(status_of_a_tasks_child(&cluster, node, "", true), "138", "{node}");
    }
}

fn a_script_that_traps_cont_hears_the_term_of_a_cancel() {
    let cluster = Cluster::beside_slurmd(Layout { node: "CPUs=8", ..Layout::default() });
    let script = "trap 'echo TERM; exit 0' TERM; trap 'echo CONT' CONT
        for i in $(seq 3000); do sleep .2 & [ $i = 2 ] && echo started; wait $!; done";
    for node in BOTH {
        let jobs = [(); 8].map(|()| cluster.sbatch("alice", &format!("-w {node}"), script));
        for id in jobs {
            cluster.await_output(id, "started");
            cluster.alice(&format!("scancel {id}")).ok();
        }
        let terms = jobs.map(|id| {
            cluster.ending(id);
            cluster.output(id).lines().filter(|line| *line == "TERM").count()
        });
        // slurmd's pause between the signals is fixed, so a shell that has to wait for a CPU misses its trap there.
        let is_right = if node == "n1" { terms == [1; 8] } else { terms.iter().max() == Some(&1) };
        assert!(is_right, "{node}: {terms:?}");
    }
}

/// Not on slurmd, where it reaches every job of its user.
fn pkill_reaches_only_its_own_job() {
    let cluster = Cluster::new();
    // No other process on the host has this name.
    let marker = format!("marker-{}", cluster.fixture.beside("").file_name().unwrap().display());
    let start = format!(
        "(exec -a {marker} sleep 600) & until [ \"$(< /proc/$!/comm)\" = sleep ]; do :; done"
    );
    let neighbour =
        cluster.occupy("alice", "", &start, "kill -USR1 $!; wait $! 2> /dev/null; echo $?");
    let script = format!(
        "{start}; pkill -KILL -f {marker} 2> /dev/null; wait $! 2> /dev/null; echo $?
        {start}; echo pkill -KILL -f {marker} | srun sh 2> /dev/null; wait $! 2> /dev/null; echo $?"
    );
    // A step reaches its own job's script, too.
    let id = cluster.sbatch("alice", "-e /dev/null", &script);
    cluster.assert_completes(id, "137\n137");
    cluster.fixture.open_gate(neighbour);
    assert_eq!(cluster.ending(neighbour), "COMPLETED 0:0");
    assert_eq!(cluster.output(neighbour).lines().last(), Some("138"));
}

fn steps_append_to_a_file_if_their_job_does() {
    let cluster = Cluster::beside_slurmd(Layout::default());
    for node in BOTH {
        let script = format!("srun -Q -o {node} echo a; srun -Q -o {node} echo b");
        let id = cluster.sbatch("alice", &format!("-w {node} --open-mode append"), &script);
        cluster.assert_completes(id, "");
        assert_eq!(cluster.fixture.file(node), "a\nb");
    }
}

fn a_suspended_job_hears_tstp_and_then_cont() {
    let cluster = Cluster::beside_slurmd(Layout::default());
    // Opening the pipe for both directions lets `read` wait with no child that could stop.
    let script = "trap 'echo TSTP' TSTP; trap 'echo CONT; exit 0' CONT; mkfifo pipe.$SLURM_JOB_ID
        echo started; while :; do read -t 0.1 <> pipe.$SLURM_JOB_ID; done";
    for node in BOTH {
        let id = cluster.sbatch("alice", &format!("-w {node}"), script);
        cluster.await_output(id, "started");
        cluster.root(&format!("scontrol suspend {id}"));
        cluster.await_output(id, "TSTP");
        cluster.root(&format!("scontrol resume {id}"));
        cluster.assert_completes(id, "started\nTSTP\nCONT");
    }
}

fn no_option_is_ignored_in_silence() {
    let cluster =
        Cluster::with(&Layout { gpus: Some(""), node: "Gres=gpu:1", ..Layout::default() });
    assert_has(cluster.alice("srun --profile=task true").err, "--profile has no effect on n1");
    assert_eq!(cluster.alice("srun -Q --profile=none true").err, "");
    let id = cluster.sbatch("alice", "--profile=all", "true");
    cluster.assert_completes(id, "jobfence: --profile has no effect on n1");
    let id = cluster.sbatch("alice", "--gres=gpu:1 --gpu-freq=low", "srun true");
    cluster.assert_completes(id, "jobfence: --gpu-freq has no effect on n1");
    let id = cluster.sbatch("alice", "--mem-bind=local --cpu-freq=low", "srun true");
    cluster.assert_completes(id, "jobfence: --cpu-freq has no effect on n1");
}
