//! No step, task or attempt erases the output of another, unless it was asked to.

use crate::harness::User::Alice;
use crate::harness::{Fixture, Report, assert_has, until};

tests![
    steps_inherit_the_jobs_open_mode,
    a_job_that_runs_again_keeps_its_earlier_log,
    a_preempted_job_keeps_its_earlier_log,
    tasks_that_share_a_file_all_keep_their_output,
];

/// Ends the first attempt, and queues a second.
const REQUEUE: &str = "[ $SLURM_RESTART_COUNT ] || { jobfence requeue $SLURM_JOB_ID; sleep 600; }";

fn steps_inherit_the_jobs_open_mode() {
    let fixture = Fixture::with_links("");
    let steps = "srun -o f echo a; srun -o f echo b";
    let twice = format!("{steps}; {REQUEUE}");
    let overriding = "srun -o f echo a; srun --open-mode truncate -o f echo b";
    for (submit, script, lines) in [
        ("sbatch -W --open-mode append --wrap", steps, "old a b"),
        ("sbatch -W --open-mode append --wrap", &twice, "old a b a b"),
        (
            "sbatch -W --open-mode append --export NONE --wrap",
            "srun -n1 -l -o f echo a",
            "old 0: a",
        ),
        ("sbatch -W --open-mode append --wrap", overriding, "b"),
        ("jobfence submit -W --open-mode append -- sh -c", steps, "old a b"),
        ("SLURM_OPEN_MODE=append sh -c", steps, "old a b"),
        ("sbatch -W --wrap", steps, "b"),
        ("sbatch -W --wrap", &twice, "b a b"),
        ("sbatch -W --open-mode truncate --wrap", &twice, "b"),
    ] {
        let script = format!("PATH={}:$PATH; {script}", fixture.beside("bin").display());
        let line = format!("echo old > f; {submit} '{script}' > /dev/null && xargs < f");
        assert_eq!(fixture.sh(Alice, &line).ok(), lines, "{submit} {script}");
    }
}

fn a_job_that_runs_again_keeps_its_earlier_log() {
    let fixture = Fixture::with_links("");
    let script = format!("echo run$SLURM_RESTART_COUNT | tee -a /dev/stderr; {REQUEUE}");
    for (options, lines) in [("", "run run1"), ("--open-mode truncate", "run1")] {
        for submit in
            ["sbatch -W -o out -e err {} --wrap", "jobfence submit -W -o out -e err {} sh -c"]
        {
            let submit = submit.replace("{}", options);
            fixture.sh(Alice, &format!("echo runs before | tee out err; {submit} '{script}'")).ok();
            for file in ["out", "err"] {
                let kept = fixture.sh(Alice, &format!("grep ^run {file} | xargs")).ok();
                assert_eq!(kept, lines, "{submit}");
            }
        }
    }
    let id = fixture.start(Alice, "-- sh -c 'echo ready; exec sleep 600'");
    fixture.sh(Alice, &format!("jobfence requeue --hold {id}")).ok();
    until("it is back", || fixture.show(id)["attempt"] == 2);
    assert_has(fixture.sh(Alice, &format!("jobfence logs {id}")).ok(), "ready");
}

fn a_preempted_job_keeps_its_earlier_log() {
    let fixture = Fixture::with_config(
        "[queue]\ndefault_partition = 'main'\npartitions = { main = { preempts = ['spare'] }, spare = {} }",
    );
    let script = "echo ready$SLURM_RESTART_COUNT; [ $SLURM_RESTART_COUNT ] || exec sleep 600";
    let id = fixture.start(Alice, &format!("--exclusive --partition spare -- sh -c '{script}'"));
    fixture.run(Alice, "true").0.ok();
    fixture.wait(id).assert_ended("COMPLETED", "code 0");
    assert_eq!(fixture.output(id), "ready\nready1");
}

fn tasks_that_share_a_file_all_keep_their_output() {
    let fixture = Fixture::with_links("");
    let array = |options: &str| {
        let submit =
            format!("sbatch -W -Q --array 0-9 {options} --wrap 'echo $SLURM_ARRAY_TASK_ID'");
        fixture.sh(Alice, &submit)
    };
    array("-o out.log").fails(0, "share the file out.log, so they append");
    assert_eq!(fixture.sh(Alice, "sort out.log | xargs").ok(), "0 1 2 3 4 5 6 7 8 9");
    assert_eq!(fixture.sh(Alice, "jobfence logs 1 | wc -l").ok(), "11", "it is printed once");
    array("-H -o out.log --open-mode truncate --test-only").fails(0, "erases the others' output");
    assert_eq!(array("-H -o out.%a --test-only").err.lines().count(), 1);
}
