//! Workflow engines from PyPI, unmodified, on our own Slurm-style commands.

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Ran, RunExt, assert_has, clients, until};

tests![
    snakemake_runs_a_workflow,
    submitit_runs_functions,
    submitit_resumes_after_each_preemption,
    python_writes_its_log_at_once,
    dask_runs_workers,
    parsl_runs_pilots
];

fn run(line: &str) -> (Fixture, Ran) {
    let fixture = Fixture::with_links("[queue.partitions]\nmain.preempts = ['spare']\nspare = {}");
    // The cache is in root's home, which the user cannot enter.
    let install =
        r#"{ cp -al "$0" ../python 2> /dev/null || cp -a "$0/." ../python; } && cp "$1"/* ."#;
    fixture
        .shell(Root, install)
        .arg(clients())
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients"))
        .run()
        .ok();
    let python = fixture.beside("python").display().to_string();
    let setup = format!(
        "export HOME=$PWD PYTHONPATH={python} PATH={python}/bin:$PATH USER={}",
        Alice.name()
    );
    let ran = fixture.sh(Alice, &format!("{setup}; {line}"));
    (fixture, ran)
}

/// Of every job, sorted, once all have ended.
fn states(fixture: &Fixture) -> String {
    until("no job is left", || fixture.sh(Alice, "squeue -h").ok().is_empty());
    fixture.sh(Alice, "sacct -nXP -o state | cut -d' ' -f1 | sort | xargs").ok()
}

fn snakemake_runs_a_workflow() {
    let (fixture, ran) = run("snakemake --executor slurm --jobs 4 --keep-going --latency-wait 1 \
        --default-resources mem_mb=1000 runtime=5 --slurm-init-seconds-before-status-checks 2 \
        --seconds-between-status-checks 2");
    assert_has(&ran.err, "failed, SLURM status is: 'FAILED'");
    ran.fails(1, "Error in rule broken");
    assert_eq!(fixture.file("sum.txt"), "25 in job step 0");
    assert_eq!(states(&fixture), "COMPLETED COMPLETED COMPLETED FAILED");
}

fn submitit_runs_functions() {
    let (_, ran) = run("/usr/bin/python3 with_submitit.py");
    assert_eq!(ran.ok(), "slurm\n[4, 9, 16]\nTrue\nresumed\nFAILED CANCELLED");
}

fn submitit_resumes_after_each_preemption() {
    let (fixture, ran) = run("/usr/bin/python3 preempted.py");
    assert_eq!(ran.ok(), "3\n['run 1', 'run 2', 'run 3']");
    until("no job is left", || fixture.sh(Alice, "squeue -h").ok().is_empty());
    assert_eq!(
        fixture.sh(Alice, "sacct -DnXP -j 1 -o state | xargs").ok(),
        "PREEMPTED PREEMPTED COMPLETED"
    );
}

fn python_writes_its_log_at_once() {
    let fixture = Fixture::new();
    let python = "--cpus 0.5 -- /usr/bin/python3 -c 'print(\"ready\"); open(\"printed\", \"w\"); import time; time.sleep(600)'";
    let buffered = fixture.submit(Alice, &format!("--env PYTHONUNBUFFERED= {python}"));
    until("it has printed", || fixture.work.join("printed").exists());
    fixture.start(Alice, python);
    assert_eq!(fixture.output(buffered), "");
}

fn dask_runs_workers() {
    let (fixture, ran) = run("/usr/bin/python3 with_dask.py");
    assert_eq!(ran.ok(), "285\nlab\nZeroDivisionError\n7");
    let states = states(&fixture);
    // The other worker is told to stop just before its job is cancelled.
    assert!(["CANCELLED FAILED", "COMPLETED FAILED"].contains(&&*states), "{states}");
}

fn parsl_runs_pilots() {
    let (fixture, ran) = run("/usr/bin/python3 with_parsl.py");
    assert_eq!(ran.ok(), "[6, 4]\nZeroDivisionError\nBadStateException");
    assert_eq!(states(&fixture), "CANCELLED FAILED");
}
