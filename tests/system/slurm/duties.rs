//! The rest of slurmd's duties, each beside slurmd where that can do it here.

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::{Cluster, Layout, Report, RunExt, assert_has, kill, parent_of, until};

tests![
    limits_that_are_not_propagated_are_the_daemons,
    scontrol_lists_the_nodes_steps_and_processes,
    scontrol_reboot_runs_the_sites_program,
    hooks_get_what_slurmd_gives_them,
    serial_prologs_do_not_overlap,
    a_job_may_have_many_threads,
    pam_limits_a_job_or_keeps_it_out,
    reserved_cores_and_memory_binding_are_obeyed,
    a_wide_step_ends_without_a_wait,
    an_oom_kill_ends_the_step_on_every_node_if_asked,
    a_part_that_fails_gives_the_job_its_state,
    a_task_that_reads_no_stdin_holds_up_no_other,
];

/// slurmd first, which shows that the expectation is right.
const BOTH: [&str; 2] = ["n2", "n1"];

fn on_both(cluster: &Cluster, line: &str) -> [String; 2] {
    BOTH.map(|node| cluster.alice(&line.replace("NODE", node)).ok())
}

fn limits_that_are_not_propagated_are_the_daemons() {
    let cluster = Cluster::beside_slurmd(Layout::default());
    let show = "bash -c 'for limit in n c s m; do ulimit -S$limit; done; ulimit -Hm'";
    let [theirs, ours] =
        on_both(&cluster, &format!("ulimit -Sn 300; srun -Q -w NODE --propagate=NONE {show}"));
    assert_eq!(ours, theirs);
    let mail =
        BOTH.map(|node| cluster.sbatch("alice", &format!("-w {node} --export=NONE"), "echo $MAIL"));
    mail.into_iter().for_each(|id| cluster.assert_completes(id, "/var/mail/alice"));
}

fn scontrol_lists_the_nodes_steps_and_processes() {
    let cluster = Cluster::beside_slurmd(Layout::default());
    let script = "srun -n2 sh -c 'echo $$ > pid.$SLURM_JOB_ID.$SLURM_PROCID; exec sleep 600' &
        until [ -s pid.$SLURM_JOB_ID.0 -a -s pid.$SLURM_JOB_ID.1 ]; do sleep .1; done
        scontrol listjobs | tr -s ' '; scontrol liststeps | tr -s ' ' | sort
        scontrol listpids $SLURM_JOB_ID.0 | grep -c \"^$(cat pid.$SLURM_JOB_ID.1) *$SLURM_JOB_ID *0 *1 *1 *$\"
        scontrol listpids | grep -c \"^$$ .* batch \"";
    let [theirs, ours] = BOTH.map(|node| {
        let id = cluster.sbatch("alice", &format!("-n2 -w {node}"), script);
        assert_eq!(cluster.ending(id), "COMPLETED 0:0", "{}", cluster.output(id));
        cluster.output(id).replace(&format!("\n{id} "), "\nID ")
    });
    // What follows is srun's word on its step, which the job's end cuts short.
    assert_eq!(Vec::from_iter(ours.lines().take(7)), Vec::from_iter(theirs.lines().take(7)));
    assert_eq!(cluster.root("ls /var/lib/slurm/n1"), "");

    // These two go to the node that the host's name finds.
    let slurm_conf = "NodeName=ctl Port=7009 RealMemory=500\nSlurmdPort=7009\n";
    let mut cluster = Cluster::with(&Layout { slurm_conf, absent: &["n1"], ..Layout::default() });
    cluster.start_node_with("n9", "-N ctl");
    let id = cluster.sbatch("alice", "-w ctl", "scontrol pidinfo $$; scontrol show slurmd");
    assert_eq!(cluster.ending(id), "COMPLETED 0:0");
    for part in ["Slurm JobId=1", "Active Steps             = 1\n", "(jobfence "] {
        assert_has(cluster.output(id), part);
    }
}

fn scontrol_reboot_runs_the_sites_program() {
    let slurm_conf = "RebootProgram=\"/usr/bin/touch /tmp/rebooted\"\nSlurmdParameters=config_overrides,shutdown_on_reboot\n";
    let mut cluster = Cluster::with(&Layout { slurm_conf, ..Layout::default() });
    cluster.root("scontrol reboot nextstate=resume n1");
    until("the daemon has stopped", || cluster.has_exited("n1"));
    cluster.root("rm /tmp/rebooted; sleep 1");
    cluster.start_node_with("n1", "-b");
    cluster.await_node("n1", "idle");
    assert_eq!(cluster.alice("srun -Q echo ran").ok(), "ran");
}

fn hooks_get_what_slurmd_gives_them() {
    let note = "echo $PWD $SLURM_JOB_CORE_SPEC_COUNT $SLURM_JOB_CORE_SPEC_TYPE $((SLURM_JOB_END_TIME - $(date +%s) < 60)) > /tmp/$SLURMD_NODENAME";
    let files = &[("epilog", &*format!("#!/bin/bash\nPATH=/usr/bin\n{note}\n"))];
    let layout = Layout {
        more_nodes: 1,
        absent: &BOTH,
        files,
        slurm_conf: "Epilog=/etc/slurm/epilog\n",
        ..Layout::default()
    };
    let mut cluster = Cluster::with(&layout);
    cluster.root("chmod +x /etc/slurm/epilog; chown -R slurm /etc/slurm");
    cluster.start_slurmd("n2");
    cluster.start_node_with("n1", "");
    cluster.alice("srun -Q -N2 -t 600 true").ok();
    BOTH.iter().for_each(|node| drop(cluster.await_node(node, "idle")));
    let [theirs, ours] = BOTH.map(|node| cluster.root(&format!("cat /tmp/{node}")));
    assert!(ours == theirs && ours.ends_with(" 1"), "{ours:?}, {theirs:?}");
}

fn serial_prologs_do_not_overlap() {
    let hook = "mkdir /tmp/alone && sleep .5 && rmdir /tmp/alone";
    let hooks = &[("Prolog", hook), ("Epilog", hook)];
    let cluster =
        Cluster::with(&Layout { hooks, slurm_conf: "PrologFlags=Serial\n", ..Layout::default() });
    let jobs = [(); 4].map(|()| cluster.sbatch("alice", "", "echo ran"));
    jobs.into_iter().for_each(|id| cluster.assert_completes(id, "ran"));
    cluster.await_node("n1", "idle");
}

fn a_job_may_have_many_threads() {
    let threads = "import threading as t; t.stack_size(65536); go = t.Event()
all = [t.Thread(target=go.wait) for _ in range(1100)]
[one.start() for one in all]; __import__(\"time\").sleep(2); go.set(); print(len(all))";
    assert_eq!(
        Cluster::new().alice(&format!("srun -Q -c1 --mem 400 python3 -c '{threads}'")).ok(),
        "1100"
    );
}

fn pam_limits_a_job_or_keeps_it_out() {
    let cluster = Cluster::beside_slurmd(Layout {
        slurm_conf: "UsePAM=1\nPropagateResourceLimits=NONE\n",
        ..Layout::default()
    });
    cluster.write("/usr/local/bin/note", "#!/bin/sh\necho $PAM_USER $PAM_TYPE >> /tmp/sessions\n");
    let service = "auth required pam_permit.so\naccount required pam_deny.so\nsession requisite pam_succeed_if.so quiet user != bob\n\
        session required pam_limits.so\nsession required pam_exec.so /usr/local/bin/note\n";
    cluster.write("/etc/pam.d/slurm", service);
    cluster.write("/etc/security/limits.conf", "alice soft nofile 700\nalice hard nofile 800\n");
    cluster.root("chmod +x /usr/local/bin/note");
    for node in BOTH {
        assert_eq!(
            cluster.alice(&format!("srun -Q -w {node} bash -c 'ulimit -Sn; ulimit -Hn'")).ok(),
            "700\n800"
        );
        until("the session is closed", || {
            cluster.root("cat /tmp/sessions") == "alice open_session\nalice close_session"
        });
        cluster.root("rm /tmp/sessions");
    }
    let refused = cluster.enter("bob", "srun -Q -w n1 touch /tmp/ran").run();
    assert_has(refused.err, "PAM refuses bob on this node");
    cluster.await_node("n1", "idle");
    cluster.root("test ! -e /tmp/ran");
}

fn reserved_cores_and_memory_binding_are_obeyed() {
    let cluster = Cluster::with(&Layout {
        node: "CoreSpecCount=1",
        slurm_conf: "TaskPlugin=task/affinity\n",
        ..Layout::default()
    });
    assert_has(cluster.root("scontrol show node n1"), "CPUSpecList=3");
    assert_eq!(
        cluster
            .root("nproc=$(taskset -pc $(cat /run/slurmd-n1.pid)); echo ${nproc##* } | tr -d 0-9"),
        ""
    );
    let policy = |bind| {
        cluster
            .alice(&format!("srun -Q --mem-bind={bind} cut -d' ' -f2 /proc/self/numa_maps | uniq"))
    };
    assert_eq!(
        [policy("local").ok(), policy("prefer,map_mem:0").ok(), policy("none").ok()],
        ["bind:0", "prefer:0", "default"]
    );
    assert_has(policy("map_mem:900").err, "bind the task's memory");
}

fn a_wide_step_ends_without_a_wait() {
    // slurmd is the root of the tree, and the first jobfence node has the other seven below it.
    let mut cluster =
        Cluster::with(&Layout { more_nodes: 8, absent: &["n1"], ..Layout::default() });
    cluster.start_slurmd_with("n1", "-vvvv -L /tmp/slurmd");
    cluster.occupy("alice", "-N9", "srun true", "");
    let log = || cluster.root("grep Rank /tmp/slurmd; true");
    until("slurmd has stopped waiting", || log().contains("Rank 0 sending complete"));
    assert_has(log(), "Rank 0 got all children completions");
}

fn an_oom_kill_ends_the_step_on_every_node_if_asked() {
    let cluster = Cluster::with(&Layout { more_nodes: 1, ..Layout::default() });
    let ran = cluster.alice("srun -Q -N2 --oom-kill-step sh -c '[ $SLURM_NODEID = 1 ] && exec tail /dev/zero; sleep 600'");
    assert_has(ran.err, "Out Of Memory");
    assert_eq!(cluster.ending(1), "OUT_OF_MEMORY 0:125");
}

fn a_part_that_fails_gives_the_job_its_state() {
    let files =
        &[("gres.conf", "Name=gpu File=/dev/nvidia201\nName=shard Count=4 File=/dev/nvidia201\n")];
    let cluster = Cluster::with(&Layout { more_nodes: 1, ..Layout::default() });
    let on_second = |options| {
        let id = cluster.sbatch(
            "alice",
            &format!("-N2 {options}"),
            "srun -N1 -w n2 sh -c 'echo up; exec sleep 600'; sleep 600",
        );
        cluster.await_output(id, "up");
        kill(parent_of(cluster.report("n2", id)["steps"][0]["pid"].as_i64().unwrap()), SIGKILL);
        id
    };
    let id = on_second("--no-requeue");
    assert_has(cluster.ending(id), "FAILED");
    assert_has(cluster.output(id), "the job has failed on n2: ");
    assert_eq!(cluster.report("n2", id).text("/state"), "NODE_FAIL");
    let id = on_second("");
    until("it is requeued", || cluster.job(id, "Restarts") == "1");
    drop(cluster);

    let cluster = Cluster::with(&Layout {
        node: "Gres=gpu:1,shard:4",
        files,
        gpus: Some(""),
        ..Layout::default()
    });
    cluster.alice("salloc -Q --no-shell --gres shard:1").ok();
    cluster.alice(
        "srun --jobid 1 sh -c './workload 3000 sleep 600 & ./workload 3000 sleep 600; wait'",
    );
    assert_eq!(cluster.ending(1), "OUT_OF_MEMORY 0:125");
}

fn a_task_that_reads_no_stdin_holds_up_no_other() {
    let cluster = Cluster::new();
    let task = "[ $SLURM_PROCID = 0 ] || until [ -e first ]; do sleep .1; done; cksum; touch first";
    let sum = cluster.alice("seq 3000000 | cksum").ok();
    assert_eq!(
        cluster.alice(&format!("seq 3000000 | srun -Q -n2 sh -c '{task}'")).ok(),
        format!("{sum}\n{sum}")
    );
}
