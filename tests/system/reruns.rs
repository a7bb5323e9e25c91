//! What a job ran, and running it again after its end.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, RunExt, Screen, assert_has, until};

tests![
    its_owner_sees_what_a_job_ran_and_nobody_else,
    the_failed_tasks_of_a_sweep_run_again_with_more_memory,
    dependants_follow_the_new_result,
    an_ended_job_runs_again_until_its_environment_is_erased,
    a_rerun_is_checked_as_a_new_job_is,
    wait_shows_an_arrays_progress_at_a_terminal,
];

const SMALL: &str = "--cpus 0.5 --mem 32M";

fn journal_has(fixture: &Fixture, text: &str) -> bool {
    fixture.sh(Root, &format!("cat ../state/journal.db* | grep -qa {text}")).status.success()
}

fn its_owner_sees_what_a_job_ran_and_nobody_else() {
    let fixture = Fixture::with_links("");
    let script = "#!/bin/sh\n\ttrue hidden-script \x1b[2J\n";
    fixture.shell(Alice, "cat > job.sh").feed(script.as_bytes()).ok();
    fixture
        .sh(Alice, "TOKEN=hidden-value sbatch -W --mem=32M job.sh 'hidden argument'; rm job.sh")
        .ok();
    fixture.run(Alice, "-- true hidden-word").0.ok();
    fixture.submit(Alice, "--hold --array 0-1 -- true hidden-task");

    let line = "sbatch -W --mem=32M job.sh 'hidden argument'";
    for user in [Alice, Root] {
        let shown = fixture.sh(user, "jobfence show 1 | tr -s ' '").ok();
        for part in [
            &format!("submit line {line}"),
            "arguments 'hidden argument'",
            &format!("directory {}", fixture.work.display()),
            "true hidden-script \\u{1b}",
        ] {
            assert_has(&shown, part);
        }
        assert_has(
            fixture.sh(user, "jobfence show 2 | tr -s ' '").ok(),
            "command true hidden-word",
        );
        assert_eq!(fixture.sh(user, "sacct -j 1 -nXP -o SubmitLine").ok(), line);
        assert_eq!(
            fixture.sh(user, "sacct -B -j 1").out,
            format!("Batch Script for 1\n{}\n{script}\n", "-".repeat(80))
        );
        for command in ["jobfence show 1 --script", "scontrol write batch_script 1 -"] {
            assert_eq!(fixture.sh(user, command).out, script);
        }
    }
    assert_eq!(
        fixture.sh(Alice, "scontrol write batch_script 1; cat slurm-1.sh").out,
        format!("batch script for job 1 written to slurm-1.sh\n{script}")
    );
    fixture
        .sh(Alice, "jobfence show 2 --script")
        .fails(1, "has no script; it runs true hidden-word");
    assert_eq!(fixture.show(2)["submission"]["command"], json!(["true", "hidden-word"]));
    fixture.sh(Alice, "jobfence requeue 1 && jobfence wait 1").ok();

    let everything = "for id in 1 2 3 4; do
            jobfence show $id; jobfence show $id --json; jobfence show $id --script; jobfence requeue $id --json
            sacct -B -j $id; scontrol write batch_script $id -; scontrol -d show job $id; sstat -a -j $id
        done
        jobfence list -a; jobfence list -at --json; sacct -aDP -o ALL; squeue -t all -o %all; timeout 1 jobfence events --after 0 --json
        for route in jobs{,/{1,2,3,4}{,/submission,/usage?step=1}} {jobs,reports}?all=true attempts results?job=1 overview; do
            curl -s --unix-socket $JOBFENCE_SOCKET http://jobfence/v1/$route
        done";
    let seen_by = |user| fixture.sh(user, &format!("exec 2>&1; {everything}")).out;
    let bobs = seen_by(Bob);
    assert!(!bobs.contains("hidden") && bobs.contains("belongs to"), "{bobs}");
    let own = seen_by(Alice);
    assert!(own.contains("hidden-task") && !own.contains("hidden-value"), "{own}");
}

fn the_failed_tasks_of_a_sweep_run_again_with_more_memory() {
    let fixture = Fixture::with_links("");
    let task = "echo $SLURM_ARRAY_TASK_ID >> ran; [ $((SLURM_ARRAY_TASK_ID % 15)) != 4 ] || exec probe hog 64 1500";
    fixture
        .sh(Alice, &format!("jobfence submit --wait --array 0-99%4 {SMALL} -- sh -c '{task}'"))
        .fails(137, "OUT_OF_MEMORY");
    let listed = fixture.sh(Bob, "jobfence list --all | sed 1d").ok();
    assert!(
        listed.starts_with("1_* ") && listed.ends_with("93 COMPLETED, 7 OUT_OF_MEMORY"),
        "{listed}"
    );
    assert_eq!(fixture.sh(Bob, "jobfence list --all --tasks").ok().lines().count(), 101);

    let shown = fixture.sh(Alice, "jobfence show 1").ok();
    assert_has(&shown, "tasks 4-94:15 OUT_OF_MEMORY; task 4: ");
    assert_has(&shown, "jobfence requeue 1 --failed --mem SIZE");
    fixture
        .sh(Alice, "jobfence requeue 1 --failed --mem 128M")
        .fails(0, "7 of 100 tasks are queued again");
    assert_eq!(fixture.sh(Alice, "jobfence wait 1").ok().matches("COMPLETED").count(), 100);

    assert_eq!(fixture.file("ran").lines().count(), 107);
    let attempts =
        fixture.sh(Alice, "sacct -DnXP -j 1_19,1_20 -o JobID,State,ReqMem,Restarts").ok();
    assert_eq!(attempts, "1_19|OUT_OF_MEMORY|32M|0\n1_19|COMPLETED|128M|1\n1_20|COMPLETED|32M|0");
    let task = fixture.sh(Alice, "jobfence show 1_19 --json").json();
    assert_eq!((task.text("/attempts/0/cause"), task.number("/attempt")), ("memory_limit", 2.0));
    assert_has(fixture.sh(Alice, "jobfence show 1_19").ok(), " of 32 MiB  ");
    fixture.sh(Alice, "jobfence requeue 1 --failed").fails(1, "nothing of job 1 has failed");
}

fn dependants_follow_the_new_result() {
    let mut fixture = Fixture::with_links("");
    let parent = fixture.submit(Alice, &format!("{SMALL} -- test -e mended"));
    let child = fixture.submit(Alice, &format!("{SMALL} -d afterok:{parent} -- true"));
    let code = |fixture: &Fixture| fixture.show(child).text("/standing/code").to_owned();
    until("it can never run", || code(&fixture) == "DependencyNeverSatisfied");
    fixture.sh(Alice, &format!("touch mended; scontrol requeuehold {parent}")).ok();
    assert_eq!(code(&fixture), "Dependency");
    fixture.stop_daemon(Signal::SIGKILL);
    fixture.start_daemon();
    assert_eq!(code(&fixture), "Dependency");
    fixture.sh(Alice, &format!("scontrol release {parent}")).ok();
    fixture.wait(child).assert_ended("COMPLETED", "code 0");
}

fn an_ended_job_runs_again_until_its_environment_is_erased() {
    let fixture = Fixture::new();
    let submit = |secret: &str, options: &str| {
        let line =
            format!("SECRET={secret} jobfence submit --wait {SMALL} {options} -- printenv SECRET");
        fixture.sh(Alice, &line).ok();
    };
    submit("swordfish", "");
    submit("marlin", "--no-requeue");
    fixture.sh(Alice, "SECRET=pike jobfence run -- true").ok();
    submit("sturgeon", "--array 0-1");
    until("what cannot run again is erased", || {
        !journal_has(&fixture, "marlin") && !journal_has(&fixture, "pike")
    });
    fixture.sh(Alice, "jobfence requeue 2").fails(1, "--no-requeue");
    fixture.sh(Alice, "jobfence requeue 3").fails(1, "foreground");
    fixture.sh(Alice, "jobfence requeue 1 && jobfence requeue 4 && jobfence wait 1 4").ok();
    assert_eq!(
        [fixture.output(1), fixture.file("jobfence-4_0.out")],
        ["swordfish\nswordfish", "sturgeon\nsturgeon"]
    );

    fixture.sh(Alice, "jobfence requeue --hold 4_1").ok();
    fixture.configure("journal.keep_environment_for = 0");
    fixture.sh(Root, "jobfence reload").ok();
    until("it is erased", || !journal_has(&fixture, "swordfish"));
    fixture.sh(Alice, "jobfence requeue 1").fails(1, "its environment was erased");
    assert_eq!(fixture.show(1)["submission"]["command"], json!(["printenv", "SECRET"]));
    fixture.sh(Alice, "jobfence release 4_1 && jobfence wait 4").ok();
    assert_eq!(fixture.file("jobfence-4_1.out").matches("sturgeon").count(), 3);
    until("the array's is erased", || !journal_has(&fixture, "sturgeon"));
}

fn a_rerun_is_checked_as_a_new_job_is() {
    let fixture = Fixture::with_config(
        "jobs.max_unfinished_per_user = 1\nqueue.partitions.main.max_time = '1h'",
    );
    fixture.sh(Alice, &format!("jobfence submit --wait {SMALL} -t 1s -- sh -c '[ $SLURM_RESTART_COUNT ] || sleep 600; sleep 2'")).fails(124, "TIMEOUT");
    fixture.sh(Alice, "jobfence requeue 1 --time 2h").fails(1, "its partition allows 1h");
    fixture.sh(Alice, "jobfence requeue 1 --mem 900T").fails(1, "can never be granted");
    let other = fixture.submit(Alice, "--hold true");
    fixture.sh(Alice, "jobfence requeue 1").fails(1, "the limit of 1 unfinished jobs");
    fixture.sh(Root, &format!("jobfence hold {other}")).ok();
    fixture
        .sh(
            Alice,
            &format!("jobfence cancel {other}; jobfence requeue {other}; jobfence release {other}"),
        )
        .fails(1, "only root may release it");
    assert_eq!(fixture.show(other)["attempt"], 1);
    fixture.sh(Alice, &format!("jobfence requeue {other} --mem 1G")).fails(1, "has not ended");
    fixture.sh(Alice, &format!("jobfence cancel {other}; jobfence requeue 1 --time 10m")).ok();
    fixture.wait(1).assert_ended("COMPLETED", "code 0");
}

fn wait_shows_an_arrays_progress_at_a_terminal() {
    let fixture = Fixture::new();
    let task = "[ $SLURM_ARRAY_TASK_ID != 0 ] || until [ -e go ]; do sleep 0.1; done; exit $((SLURM_ARRAY_TASK_ID % 2))";
    fixture.submit(Alice, &format!("--array 0-3 {SMALL} -- sh -c '{task}'"));
    let mut screen = Screen::open(&fixture);
    screen.press("jobfence wait 1\n", "array 1: 3 of 4 ended; 1 RUNNING, 1 COMPLETED, 2 FAILED");
    fixture.sh(Alice, "touch go").ok();
    screen.press("", "array 1: 2 COMPLETED, 2 FAILED\r\ntasks 1,3 FAILED; task 1: sh exited with code 1\r\nprompt> ");
}
