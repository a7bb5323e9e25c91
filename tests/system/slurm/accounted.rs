//! What `sacct`, `sstat` and `sinfo` show.

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::{Cluster, Layout, Report, assert_has, kill, parent_of, until};

tests![
    every_ending_shows_rightly,
    usage_arrays_and_dependencies_show_rightly,
    sacct_has_slurmds_figures_and_the_gpus,
    a_failed_prolog_holds_the_job_and_drains_the_node
];

const ROWS: &str = "-o State,ExitCode";

fn with_accounting() -> Cluster {
    Cluster::with(&Layout { accounting: true, ..Layout::default() })
}

fn every_ending_shows_rightly() {
    let cluster = with_accounting();
    // These two take slurmctld half a minute.
    let late = cluster.occupy("alice", "-t 5", "", "");
    cluster.root(&format!("scontrol update job={late} EndTime=now+2"));
    let lost = cluster.occupy("bob", "--no-requeue", "", "");
    kill(parent_of(cluster.report("n1", lost)["steps"][0]["pid"].as_i64().unwrap()), SIGKILL);

    let cases = [
        ("true", "COMPLETED 0:0", ["COMPLETED|0:0", "COMPLETED|0:0"]),
        ("exit 3", "FAILED 3:0", ["FAILED|3:0", "FAILED|3:0"]),
        ("kill -USR1 $$", "FAILED 0:10", ["FAILED|0:10", "CANCELLED|0:10"]),
        (
            "tail /dev/zero; true",
            "OUT_OF_MEMORY 0:125",
            ["OUT_OF_MEMORY|0:125", "OUT_OF_MEMORY|0:125"],
        ),
        (
            "trap '' TERM; scancel $SLURM_JOB_ID; sleep 600",
            "CANCELLED 0:9",
            ["CANCELLED by 1001|0:0", "CANCELLED|0:9"],
        ),
    ];
    let ids = cases.map(|(script, ..)| cluster.sbatch("alice", "", script));
    for ((_, ending, rows), id) in cases.iter().zip(ids) {
        assert_eq!(cluster.ending(id), *ending);
        cluster.await_sacct(&format!("{ROWS} -j {id}"), rows);
        assert_eq!(cluster.report("n1", id).text("/state"), ending.split(' ').next().unwrap());
    }

    let again = cluster.occupy("alice", "", "echo run $SLURM_RESTART_COUNT", "");
    cluster.root(&format!("scontrol requeue {again}"));
    cluster.await_output(again, "DUE TO JOB REQUEUE");
    cluster.await_state(again, "PENDING");
    // Within the second of its end, its credential would be revoked.
    cluster.root(&format!("sleep 1; scontrol update job={again} StartTime=now"));
    cluster.await_output(again, "run 1\nready");
    cluster.fixture.open_gate(again);
    cluster.await_sacct(&format!("-D -X -o State -j {again}"), &["REQUEUED", "COMPLETED"]);
    assert_eq!(cluster.report("n1", again)["attempt"], 2);

    assert_eq!(cluster.ending(late), "TIMEOUT 0:15");
    cluster.await_sacct(&format!("{ROWS} -j {late}"), &["TIMEOUT|0:0", "CANCELLED|0:15"]);
    assert_has(cluster.output(late), "DUE TO TIME LIMIT ***");
    cluster.report("n1", late).assert_ended("TIMEOUT", "time limit");
    cluster.await_sacct(&format!("-X -o State -j {lost}"), &["NODE_FAIL"]);
    cluster.report("n1", lost).assert_ended("NODE_FAIL", "supervisor died");
    cluster.await_node("n1", "idle");
}

fn usage_arrays_and_dependencies_show_rightly() {
    let cluster = with_accounting();
    // Rank 1 holds 40 MiB, and both spend a second of CPU.
    let task = "(ulimit -t 1; while :; do :; done) 2> /dev/null; n=$((SLURM_PROCID * 40 + 1))
        dd if=/dev/zero bs=${n}M count=1 status=none | { head -c 1 > /dev/null; echo held $n; until [ -e go ]; do sleep 0.1; done; }";
    let id = cluster.sbatch("alice", "-n2", &format!("srun bash -c '{task}'"));
    ["held 1", "held 41"].iter().for_each(|line| cluster.await_output(id, line));
    let figures = |shown: String| shown.split('|').map(str::to_owned).collect::<Vec<_>>();
    let assert_usage = |figures: &[String]| {
        let mib = figures[0].trim_end_matches('K').parse::<f64>().unwrap()
            / if figures[0].ends_with('K') { 1024.0 } else { 1048576.0 };
        assert!((41.0..70.0).contains(&mib) && figures[1..4] == ["1", "n1", "2"], "{figures:?}");
    };
    const USAGE: &str = "--noconvert -o MaxRSS,MaxRSSTask,MaxRSSNode,NTasks";
    assert_usage(&figures(cluster.alice(&format!("sstat -nP {USAGE} -j {id}.0")).ok()));
    assert_has(
        cluster.alice(&format!("sstat -nP -i -j {id}.batch")).ok(),
        &cluster.report("n1", id)["steps"][0]["pid"].to_string(),
    );
    cluster.alice("touch go").ok();
    cluster.await_sacct(&format!("{ROWS} -j {id}"), &["COMPLETED|0:0"; 3]);
    let shown = figures(cluster.root(&format!("sacct -nP {USAGE},TotalCPU -j {id}.0")));
    assert_usage(&shown);
    assert!(
        (1.2..5.0).contains(&shown[4].trim_start_matches("00:").parse::<f64>().unwrap()),
        "{shown:?}"
    );

    let array = cluster.sbatch(
        "alice",
        "-a 3-5%2 -o out.%A_%a",
        "echo $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID != 4 ]",
    );
    let after = |kind: &str| {
        cluster.sbatch("alice", &format!("-d {kind}:{array} --kill-on-invalid-dep=yes"), "true")
    };
    let (if_good, if_bad) = (after("afterok"), after("afternotok"));
    let rows = [
        format!("{array}_3|COMPLETED"),
        format!("{array}_4|FAILED"),
        format!("{array}_5|COMPLETED"),
    ];
    cluster.await_sacct(
        &format!("-X -o JobID,State -j {array}"),
        &rows.each_ref().map(String::as_str),
    );
    assert_eq!(cluster.fixture.file(&format!("out.{array}_5")), format!("{array} 5"));
    cluster.await_sacct(&format!("-X -o State -j {if_good},{if_bad}"), &["CANCELLED", "COMPLETED"]);
}

fn a_failed_prolog_holds_the_job_and_drains_the_node() {
    for flags in ["", "PrologFlags=Contain"] {
        let hooks = [
            ("Prolog", "[ ! -e $work/broken ] || { echo GPU 0 has ECC errors; exit 3; }"),
            ("Epilog", "log epilog $SLURM_JOB_ID"),
        ];
        let cluster = Cluster::with(&Layout {
            accounting: true,
            hooks: &hooks,
            slurm_conf: flags,
            ..Layout::default()
        });
        let resume = || {
            assert_has(
                cluster.await_node("n1", "drain"),
                "exited with code 3, after saying \"GPU 0 has ECC errors\"",
            );
            cluster.root("scontrol update node=n1 state=resume");
        };
        cluster.root("touch broken");
        let held = cluster.sbatch("alice", "", "echo ran");
        until("the job is held", || {
            cluster.job(held, "Priority") == "0" && cluster.job(held, "JobState") == "PENDING"
        });
        resume();
        let dropped = cluster.sbatch("alice", "--no-requeue", "echo ran");
        cluster.await_sacct(&format!("-X -o State -j {dropped}"), &["CANCELLED by 0"]);
        resume();
        let ran = cluster.alice("srun echo ran");
        assert!(!ran.status.success() && ran.out.is_empty(), "{ran:?}");
        cluster.await_node("n1", "drain");
        cluster.root("rm broken");
        resume();
        assert_eq!(cluster.output(held) + &cluster.output(dropped), "");

        cluster.root(&format!("scontrol release {held}; scontrol update job={held} StartTime=now"));
        assert_eq!(cluster.ending(held), "COMPLETED 0:0");
        assert_eq!(cluster.fixture.file("log"), "epilog 1\nepilog 2\nepilog 3\nepilog 1");
        assert!(cluster.root("jobfence node --json").contains("\"drain\": null"));
        cluster.await_node("n1", "idle");
    }
}

fn sacct_has_slurmds_figures_and_the_gpus() {
    let cluster = Cluster::with(&Layout {
        accounting: true,
        node: "Gres=gpu:1,shard:2",
        slurm_conf: "AccountingStorageTRES=gres/gpu\nPrologFlags=Contain\nProctrackType=proctrack/cgroup\n",
        files: &[(
            "gres.conf",
            "Name=gpu File=/dev/nvidia201\nName=shard Count=2 File=/dev/nvidia201\n",
        )],
        gpus: Some(""),
        ..Layout::default()
    });
    let copy = "dd if=/dev/zero of=/dev/null bs=1M count=300 status=none";
    let jobs = [("alice", 1000), ("bob", 3000)].map(|(user, mib)| {
        let script = format!("./workload {mib} sleep 600 & {copy}; env | grep -c -e ^ROCR_VIS -e ^ZE_AFF -e ^GPU_DEVICE_ORD; sleep 3");
        cluster.occupy(user, "--gres shard:1", &script, "pkill -P $!; kill $! 2> /dev/null; wait")
    });
    let login = "until grep -q step_extern /proc/$$/cgroup; do sleep .1; done; until [ $(cut -d' ' -f14 /proc/$$/stat) -gt 110 ]; do for ((i = 0; i < 9999; i++)); do :; done; done";
    cluster.root(&format!("jobfence adopt --user alice --pid $$ > /dev/null || exit; {login}"));
    let figure = |step: &str, field, key: &str| {
        let mut found = None;
        until(&format!("sacct has {field} {key} of {step}"), || {
            let row = cluster.root(&format!(
                "sacct -a -nP --noconvert -j {step} -o JobID,{field} | sed -n 's/^{step}|//p'"
            ));
            found = row
                .split(',')
                .find_map(|item| {
                    item.strip_prefix(key)?.replace([':', '.'], "").parse::<u64>().ok()
                })
                .filter(|it| *it > 0);
            found.is_some()
        });
        found.unwrap()
    };
    for (id, mib) in jobs.into_iter().zip([1000, 3000]) {
        cluster.fixture.open_gate(id);
        cluster.assert_completes(id, "3\nready");
        let batch = format!("{id}.batch");
        // Each has its own memory on the shared card, with its CUDA context.
        assert!(
            (mib..mib + 900).contains(&(figure(&batch, "TRESUsageInMax", "gres/gpumem=") >> 20))
        );
        for field in ["TRESUsageInMax", "TRESUsageOutMax"] {
            assert!((300..320).contains(&(figure(&batch, field, "fs/disk=") >> 20)), "{field}");
        }
        assert!(figure(&batch, "MaxVMSize", "") > 1 << 20);
        assert_has(
            cluster.root(&format!("sacct -a -nP -j {batch} -o TRESUsageInMax")),
            "gres/gpuutil=",
        );
    }
    assert!(figure(&format!("{}.extern", jobs[0]), "UserCPU", "") > 1000);
}
