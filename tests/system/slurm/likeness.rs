//! Our `squeue`, `sacct`, `sinfo`, `scontrol` and `scancel` against Slurm's own, on the same jobs.

use std::time::{Duration, Instant};

use crate::commands::queue_fixture::QueueFixture;
use crate::harness::{Cluster, Layout, RunExt, Slurm, TIMEOUT, User};

tests![our_commands_print_what_slurms_do];

/// Options that `sbatch` and `jobfence submit` both take, and a script.
const JOBS: [(&str, &str); 9] = [
    ("-J okay -t 5", "true"),
    ("-J failing -t 5", "exit 42"),
    ("-J killed -t 5", "kill -9 $$"),
    ("-J greedy -t 5", "tail /dev/zero; true"),
    ("-J a-very-long-name -p shortpartition -t 1:10:00 -L matlab:2", "sleep 600"),
    ("-J cancelled -t 5", "touch started; sleep 600"),
    ("-J held --hold -t 2-03:05:00 --comment note --nice=5", "true"),
    ("-J after -d afterok:5 -t 30", "true"),
    ("-J array --hold --array 1-9%2 -t 30", "true"),
];

/// What the order of equals or the clock would change is sorted or left out.
const LINES: [&str; 33] = [
    "squeue -j 7,8,9 -S i",
    "squeue -l -j 7 | tail -n +2",
    "squeue --start -j 7",
    "squeue -r -j 9_1,9_2 -S i",
    "squeue --noheader -o '%i %t' -t all -u root | sort",
    "squeue -j 1,5,9 --states=all --Format=jobarrayid,state --noheader --array | sort",
    "squeue -t all -S i -o '%.5i|%9j|%T|%l|%m|%C|%D|%a|%b|%E|%k|%N|%P|%u|%g|%W|%y|%F|%K|%B|%d'",
    "squeue -t all -j 1,2,4,5,6,7,8 -S -i -o '%i %r %R'",
    "squeue -t all -j 2,3,4,6 -S i -O jobid:.4,exit_code,tres-alloc:40x,statecompact:",
    "squeue -s -o '%i %j %P %u %N'",
    "squeue -j 99",
    "sacct -j 1,2,3,4,5,6,7,8,9",
    "sacct -b -p -j 2",
    "sacct -o JobID,State,NodeList --parsable2 -j 6 -j 9",
    "sacct -X --noheader --format=jobid,state%20 --job 4,6",
    "sacct -X -P --clusters all -n --format=JobIdRaw,State -S now-1hour -E now --name failing",
    "sacct -j 2,5,7 -o jobid%-5,user,uid,reqmem,reqcpus,ncpus,nnodes,ntasks,timelimit,nodelist",
    "sacct -j 2,7 -P --units=G -o alloctres,reqtres,timelimitraw,derivedexitcode",
    "sacct -X -n -s F,OOM -S now-1hour -E now -o job",
    "sinfo",
    "sinfo -s",
    "sinfo -l | tail -n +2",
    "sinfo -N",
    "sinfo -t idle",
    "sinfo -N -o '%N %G %t %L'; sinfo -o '%N %T %F'",
    "sinfo -O partition,gres:10,statelong:.12",
    "sinfo -R",
    r"for id in 1 2 4 6 7 8 9; do scontrol show job $id | grep -oP '\b(Job(Id|Name|State)|Array\w+|Reason|Dependency|ExitCode|TimeLimit|UserId|ReqTRES|MinMemoryNode|Nice)=\S+'; done",
    r"scontrol show partition | grep -oP '\b(PartitionName|Default|DefaultTime|MaxTime|State)=\S+'",
    "scontrol show lic; scontrol show hostnames 'a[08-10],b'",
    "scontrol show config | grep MinJobAge",
    "scontrol show job 99",
    "scancel 99 1",
];

fn our_commands_print_what_slurms_do() {
    let slurm_conf =
        "Licenses=matlab:8\nPartitionName=shortpartition Nodes=ALL MaxTime=90 DefaultTime=10\n";
    // Our commands print what this release's do.
    let release = Some(Slurm::V24_11);
    let theirs =
        Cluster::with(&Layout { accounting: true, slurm_conf, release, ..Layout::default() });
    let ours = QueueFixture::new();
    for (options, script) in JOBS {
        let options = format!("--mem 100 -A root {options}");
        let id = theirs.sbatch("root", &options, script);
        let line = format!("--cpus 0.1 {options} -- bash -c '{script}'");
        assert_eq!(ours.submit(User::Root, &line), id);
    }
    let cancel = "until [ -e started ]; do sleep 0.1; done; scancel 6";
    theirs.root(cancel);
    ours.sh(User::Root, cancel).ok();

    let difference = |line: &str| {
        let [expected, found] = [theirs.enter("root", line).run(), ours.sh(User::Root, line)]
            .map(|ran| format!("{}{}", ran.out, ran.status));
        (found != expected).then(|| format!("$ {line}\nSlurm:\n{expected}\nours:\n{found}\n"))
    };
    // The jobs take a moment to end, and Slurm's accounting lags.
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let differences: String = LINES.into_iter().filter_map(difference).collect();
        if differences.is_empty() {
            break;
        }
        assert!(Instant::now() < deadline, "{differences}");
        std::thread::sleep(Duration::from_secs(1));
    }
}
