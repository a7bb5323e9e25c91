//! `squeue`, and what all five commands have in common.

use super::queue_fixture::{QueueFixture, SMALL};
use crate::harness::{User, assert_has};

tests![
    lists_filters_and_sorts,
    workflow_engines_can_read_it,
    text_stays_text_and_paths_stay_private,
    no_option_is_dropped_silently,
];

fn lists_filters_and_sorts() {
    let queue_fixture = QueueFixture::new();
    queue_fixture.running("-J first -t 5 -L matlab:2");
    queue_fixture.held("-J second -p shortpartition -A proj --nice 5");
    queue_fixture.submit(User::Bob, &format!("{SMALL} -J third -d afterok:1 -- true"));
    let array = queue_fixture.held("-J arr --array 1-4,7%2");
    assert_eq!(array, 4);

    let alice = User::Alice.name();
    queue_fixture.prints(
        "squeue -j 2,4",
        &[
            "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
            &format!("       4_[1-4,7%2]      main      arr {alice:>8} PD       0:00      1 (JobHeldUser)"),
            &format!("                 2 shortpart   second {alice:>8} PD       0:00      1 (JobHeldUser)"),
        ],
    );
    queue_fixture.prints(
        "squeue -h -S i -o '%i|%t|%l|%m|%C|%a|%E|%R|%W|%y' -j 1,2,3",
        &[
            "1|R|5:00|100M|1|(null)|(null)|n1|matlab:2|0",
            "2|PD|10:00|100M|1|proj|(null)|(JobHeldUser)|(null)|5",
            "3|PD|UNLIMITED|100M|1|(null)|afterok:1(unfulfilled)|(Dependency)|(null)|0",
        ],
    );
    let cases = [
        ("--me -t R,CF", "1"),
        (&format!("-u {}", User::Bob.name()), "3"),
        ("-n first,third -S -i", "3 1"),
        ("-p shortpartition", "2"),
        ("-A proj", "2"),
        ("-w n1", "1"),
        ("-L matlab", "1"),
        ("-j 4_2,4_3", "4_[2-3%2]"),
        ("-r --job '4_[3-7]'", "4_3 4_4 4_7"),
        ("--start -n first,second", "2"),
        ("-s", "1.batch"),
    ];
    for (options, ids) in cases {
        queue_fixture.prints(&format!("squeue -ho %i {options} | xargs"), &[ids]);
    }
    queue_fixture.prints("SQUEUE_FORMAT='%.3i %j' jobfence squeue -j1", &["JOB NAME", "  1 first"]);
    queue_fixture.prints("squeue -j1 -O name:.6,state:4x", &["  NAMESTATx", " firstRUNNx"]);
    queue_fixture.refuses("squeue -j 99", "squeue: error: Invalid job id specified");
}

fn workflow_engines_can_read_it() {
    let queue_fixture = QueueFixture::new();
    queue_fixture.ended("-J uuid", "true");
    queue_fixture.ended("-J uuid", "tail /dev/zero");
    queue_fixture.running("-J uuid");
    queue_fixture.held("--array 1-2");
    let nextflow = format!("squeue --noheader -o '%i %t' -t all -p main -u {}", User::Alice.name());
    queue_fixture.prints(&nextflow, &["1 CD", "2 OOM", "4_[1-2] PD", "3 R"]);
    queue_fixture.prints(
        "squeue -j 1,4 --states=all --Format=jobarrayid,state --noheader --array",
        &[
            "1                   COMPLETED           ",
            "4_1                 PENDING             ",
            "4_2                 PENDING             ",
        ],
    );
    queue_fixture.prints(
        "squeue '--format=%i|%T' --states=all --noheader --name uuid",
        &["1|COMPLETED", "2|OUT_OF_MEMORY", "3|RUNNING"],
    );
    queue_fixture.prints("squeue --noheader --format='%i %t' --job '1,3,99'", &["3 R"]);
    queue_fixture.prints("squeue --noheader -o '%i %t' -t all --only-job-state -j 1", &["1 CD"]);
    queue_fixture.prints("squeue -h -j 1", &[]);
}

fn text_stays_text_and_paths_stay_private() {
    let queue_fixture = QueueFixture::new();
    queue_fixture.held("-J 'é|x' --comment 'a b|c'");
    queue_fixture.prints("squeue -ho '%.1j %j %k'", &["é é|x a b|c"]);
    queue_fixture.prints("squeue -ho '%j|%k'", &[r"é\u{7c}x|a b\u{7c}c"]);
    queue_fixture.prints("sacct -nP -o jobname,state", &[r"é\u{7c}x|PENDING"]);
    queue_fixture.prints("squeue -ho %Z", &[queue_fixture.work.to_str().unwrap()]);
    queue_fixture.prints_for(User::Bob, "squeue -ho '%i %Z'", &["1 (null)"]);
    queue_fixture.prints_for(
        User::Bob,
        "scontrol show job 1 | grep -c 'JobState\\|WorkDir\\|StdOut'",
        &["1"],
    );
}

fn no_option_is_dropped_silently() {
    let queue_fixture = QueueFixture::new();
    let version = format!("slurm 24.11.5 (jobfence {})", env!("CARGO_PKG_VERSION"));
    for name in ["squeue", "sacct", "sinfo", "scontrol", "scancel"] {
        queue_fixture.prints(&format!("{name} --version"), &[&version]);
        assert_has(
            queue_fixture.sh(User::Alice, &format!("{name} --help")).ok(),
            "This is jobfence's",
        );
        queue_fixture.refuses(&format!("{name} --no-such"), "unrecognized option '--no-such'");
        queue_fixture.refuses(&format!("{name} --json"), "--json is not supported");
    }
    let warnings = [
        ("squeue -R x", "squeue: warning: --reservation is ignored: there are no reservations\n"),
        ("sinfo -M far", "sinfo: warning: --clusters is ignored: the only cluster is jobfence\n"),
        ("sacct -o MaxVMSize", "sacct: warning: MaxVMSize is not recorded, and stays empty\n"),
    ];
    for (line, warning) in warnings {
        let ran = queue_fixture.sh(User::Alice, line);
        assert_eq!((ran.status.code(), &*ran.err), (Some(0), warning));
    }
    queue_fixture.refuses("squeue -o %99999i", "99999 is too wide a column");
    queue_fixture.refuses("squeue -O colour", "there is no field \"colour\"");
    queue_fixture.refuses("squeue -t asleep", "invalid --states \"asleep\"");
    queue_fixture.refuses("squeue -u no-such-user", "there is no such user");
}
