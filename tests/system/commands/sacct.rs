//! `sacct`.

use super::queue_fixture::QueueFixture;
use crate::harness::User;

tests![
    every_ending_has_slurms_rows,
    steps_and_usage_show,
    sruns_are_numbered_from_zero,
    chooses_by_user_state_and_period
];

fn every_ending_has_slurms_rows() {
    let queue_fixture = QueueFixture::new();
    let by_alice = format!("CANCELLED by {}|0:0", User::Alice.account().uid);
    let cancel = "scancel $JOBFENCE_JOB_ID; sleep 600";
    let trapped = format!("trap \"exit 0\" TERM; {cancel} & wait");
    let cases = [
        ("", "true", "COMPLETED 0:0", ["COMPLETED|0:0", "COMPLETED|0:0"]),
        ("", "exit 42", "FAILED 42:0", ["FAILED|42:0", "FAILED|42:0"]),
        ("", "kill -9 $$", "FAILED 0:9", ["FAILED|0:9", "CANCELLED|0:9"]),
        ("", "tail /dev/zero; true", "OUT_OF_MEMORY 0:125", ["OUT_OF_MEMORY|0:125"; 2]),
        ("-t 1s", "sleep 600", "TIMEOUT 0:15", ["TIMEOUT|0:0", "CANCELLED|0:15"]),
        ("", cancel, "CANCELLED 0:15", [&by_alice, "CANCELLED|0:15"]),
        ("", &trapped, "CANCELLED 0:0", [&by_alice, "COMPLETED|0:0"]),
    ];
    for (options, script, shown, rows) in cases {
        let id = queue_fixture.ended(options, script);
        queue_fixture.prints(&format!("sacct -nP -o State,ExitCode -j {id}"), &rows);
        assert_eq!(queue_fixture.ending(id), shown);
    }
}

fn steps_and_usage_show() {
    let queue_fixture = QueueFixture::new();
    let step = "jobfence exec $JOBFENCE_JOB_ID --";
    let hold_memory = "x=$(head -c 20M /dev/zero | tr \"\\0\" x)";
    queue_fixture.ended(
        "-J a-very-long-name -A proj",
        &format!("{hold_memory}; {step} sleep 1; {step} false; true"),
    );
    queue_fixture.prints(
        "sacct",
        &[
            "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode ",
            "------------ ---------- ---------- ---------- ---------- ---------- -------- ",
            "1            a-very-lo+       main       proj          1  COMPLETED      0:0 ",
            "1.batch           batch                  proj          1  COMPLETED      0:0 ",
            "1.0               sleep                  proj          1  COMPLETED      0:0 ",
            "1.1               false                  proj          1     FAILED      1:0 ",
        ],
    );
    queue_fixture.prints("sacct -nbp -j 1.1", &["1.1|FAILED|1:0|"]);
    queue_fixture.prints("sacct -nX -o jobid%3,jobname%-4,derived", &["  1 a-v+             1:0 "]);
    queue_fixture.prints(
        "sacct -nXP --delimiter=';' --units=G -o ReqMem,AllocTRES,MaxRSS,Timelimit",
        &["0.10G;billing=1,cpu=1,mem=0.10G,node=1;;UNLIMITED"],
    );
    let shown = |options: &str| queue_fixture.sh(User::Alice, &format!("sacct -nP {options}")).ok();
    let peak = queue_fixture.show(1)["usage"]["memory_peak_bytes"].as_u64().unwrap();
    assert!(peak > 20 << 20, "{peak}");
    assert_eq!(shown("-j 1.batch --noconvert -o MaxRSS"), format!("{}K", peak.div_ceil(1024)));
    assert!(shown("-j 1.0 -o ElapsedRaw").parse::<u64>().unwrap() >= 1);
    let cpu = shown("-X -o TotalCPU");
    assert!(cpu.len() == "00:00.000".len() && cpu.as_str() > "00:00.000", "{cpu}");
}

fn sruns_are_numbered_from_zero() {
    let queue_fixture = QueueFixture::new();
    queue_fixture
        .sh(User::Alice, "sbatch --wait -n 2 --mem 100 --wrap 'srun true; srun -n 1 false; true'")
        .ok();
    queue_fixture.sh(User::Alice, "srun --mem 100 -n 2 true").ok();
    queue_fixture.wait(2);
    queue_fixture.prints(
        "sacct -nP -o JobID,JobName,NTasks,State -j 1,2",
        &[
            "1|wrap||COMPLETED",
            "1.batch|batch|1|COMPLETED",
            "1.0|true|2|COMPLETED",
            "1.1|false|1|FAILED",
            "2|true||COMPLETED",
            "2.0|true|2|COMPLETED",
        ],
    );
}

fn chooses_by_user_state_and_period() {
    let queue_fixture = QueueFixture::new();
    queue_fixture.ended("-J uuid", "false");
    queue_fixture.running("-J uuid");
    queue_fixture.submit(User::Bob, "--hold -- true");
    queue_fixture.held("--array 0-3%2");
    let cases = [
        ("-S now-1hour", "1 2 4_[0-3%2]"),
        ("-S now-1hour -a", "1 2 3 4_[0-3%2]"),
        (&format!("-u {}", User::Bob.name()), "3"),
        ("-s R", "2"),
        ("-s F,TO -S now-1hour", "1"),
        ("-s R -S now-1hour -E now", "1 2"),
        ("-S now-2days -E now-1day", ""),
        ("--array -j 3,4_1,4_2", "3 4_1 4_2"),
    ];
    for (options, ids) in cases {
        queue_fixture.prints(&format!("sacct -nX -o JobID {options} | xargs"), &[ids]);
    }
    let snakemake = "sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State \
        --starttime $(date -d '2 days ago' +%FT%H:00) --endtime now --name uuid";
    queue_fixture.prints(snakemake, &["1|FAILED", "2|RUNNING"]);
    queue_fixture.prints(
        "sacct -o JobID,State,NodeList --parsable2 -j 1 -j 4",
        &[
            "JobID|State|NodeList",
            "1|FAILED|n1",
            "1.batch|FAILED|n1",
            "4_[0-3%2]|PENDING|None assigned",
        ],
    );
    queue_fixture.prints(
        "sacct -X --noheader --format=jobid,state%20 --job '1,2'",
        &["1                          FAILED ", "2                         RUNNING "],
    );
    queue_fixture.refuses("sacct -o colour", "Invalid field requested: \"colour\"");
    queue_fixture.refuses("sacct -S soon", "invalid --starttime \"soon\"");
    queue_fixture.refuses("sacct -S now+1hour", "after its end");
}
