//! Pruning the journal changes no answer, and every attempt of a job is accounted for.

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP, SIGTERM};

use crate::harness::User::{self, Alice, Bob, Root};
use crate::harness::{A30, Fixture, Report, assert_has, until};

tests![
    an_unfinished_array_keeps_its_failures,
    a_pruned_job_still_decides_dependencies_and_wait,
    wait_outlasts_the_pruning_of_its_array,
    one_users_sweep_spares_the_history_of_others,
    usage_counts_every_attempt,
];

const SMALL: &str = "--cpus 0.1 --mem 32M";

/// Ends this many jobs, and then has the daemon prune, as it does when it stops.
fn push_out(fixture: &mut Fixture, user: User, jobs: u32) {
    let line = format!("for i in $(seq {jobs}); do jobfence run {SMALL} true; done");
    fixture.sh(user, &line).ok();
    fixture.stop_daemon(SIGTERM);
    fixture.start_daemon();
}

fn await_code(fixture: &Fixture, id: u64, code: &str) {
    until("the queue has decided", || {
        let job = fixture.show(id);
        assert!(job["started_at"].is_null(), "it has run: {job:#}");
        job["standing"]["code"] == code
    });
}

/// Task 1 fails at once, and task 0 waits for its gate.
const ARRAY: &str = "--array 0-1 -- sh -c \
    '[ $SLURM_ARRAY_TASK_ID = 0 ] || exit 3; mkfifo -m 666 gate.2; read x < gate.2'";

fn an_unfinished_array_keeps_its_failures() {
    let mut fixture = Fixture::with_config("journal.keep_jobs = 2");
    fixture.submit(Alice, &format!("{SMALL} {ARRAY}"));
    fixture.sh(Alice, "jobfence wait 1_1").fails(3, "");
    push_out(&mut fixture, Alice, 3);
    fixture.sh(Alice, "jobfence show 3").fails(1, "older than the journal keeps");
    let dependent = fixture.submit(Alice, &format!("{SMALL} -d afterok:1 -- true"));
    until("its gate stands", || fixture.work.join("gate.2").exists());
    fixture.open_gate(2);
    let waited = fixture.sh(Alice, "jobfence wait 1");
    assert_has(&waited.out, "job 1_1 FAILED");
    waited.fails(3, "");
    await_code(&fixture, dependent, "DependencyNeverSatisfied");
}

fn a_pruned_job_still_decides_dependencies_and_wait() {
    let mut fixture = Fixture::with_config("journal.keep_jobs = 1");
    let array = format!("{SMALL} --array 0-1 -- sh -c 'exit $((3 - 3 * SLURM_ARRAY_TASK_ID))'");
    fixture.sh(Alice, &format!("jobfence submit --wait {array}")).fails(3, "job 1_0 FAILED");
    push_out(&mut fixture, Alice, 2);
    assert_eq!(fixture.sh(Alice, "jobfence list --all | sed 1d | cut -d' ' -f1").ok(), "4");
    for (name, status) in [("1", 3), ("1_0", 3), ("2", 3), ("1_1", 0), ("3", 0)] {
        fixture.sh(Alice, &format!("jobfence wait {name}")).fails(status, "");
    }
    let result = fixture.sh(Alice, "jobfence wait 1 --report saved > /dev/null; cat saved").json();
    assert_eq!((result.text("/reference"), result.text("/state")), ("1_0", "FAILED"));
    fixture.sh(Alice, "jobfence show 1").fails(1, "older than the journal keeps; job 1_0 FAILED");
    fixture.sh(Bob, "jobfence wait 1").fails(125, "there is no job 1");

    for never in ["afterok:1", "afterok:2", "afternotok:3", "afternotok:1_1"] {
        let id = fixture.submit(Alice, &format!("{SMALL} -d {never} -- true"));
        await_code(&fixture, id, "DependencyNeverSatisfied");
    }
    for met in ["afterok:3", "afternotok:1", "afterok:1_1"] {
        fixture.sh(Alice, &format!("jobfence submit --wait {SMALL} -d {met} -- true")).ok();
    }
    await_code(&fixture, fixture.submit(Alice, "-d after:3+60 -- true"), "Dependency");
}

fn wait_outlasts_the_pruning_of_its_array() {
    let mut fixture = Fixture::with_config("journal.keep_jobs = 1");
    let script = "i=$SLURM_ARRAY_TASK_ID; [ $i = 0 ] || until [ -e go ]; do sleep .05; done; exit $((i % 2 * 3))";
    fixture.submit(Alice, &format!("{SMALL} --array 0-2 -- sh -c '{script}'"));
    let mut waiter = fixture.spawn(Alice, "wait 1 2>&1");
    assert_has(waiter.line(), "COMPLETED");
    waiter.signal(SIGSTOP);
    fixture.sh(Alice, "touch go; jobfence wait 1").fails(3, "");
    push_out(&mut fixture, Alice, 2);
    fixture.sh(Alice, "jobfence show 1_1").fails(1, "older than the journal keeps");
    waiter.signal(SIGCONT);
    assert_eq!(waiter.line(), "job 1_1 FAILED: sh exited with code 3");
    assert_eq!(waiter.line(), "job 1_2 COMPLETED: sh exited with code 0");
    assert_eq!(waiter.wait().code(), Some(3));
}

fn one_users_sweep_spares_the_history_of_others() {
    let mut fixture = Fixture::with_config("journal.keep_jobs = 5");
    push_out(&mut fixture, Bob, 2);
    push_out(&mut fixture, Alice, 6);
    let kept = "jobfence list --all --tasks | sed 1d | cut -d' ' -f1 | xargs";
    assert_eq!(fixture.sh(Root, kept).ok(), "1 2 6 7 8");
    fixture.sh(Alice, &format!("jobfence submit --wait {SMALL} --array 1-6 true")).ok();
    push_out(&mut fixture, Alice, 0);
    assert_eq!(fixture.sh(Root, kept).ok(), "1 2 9_1 9_2 9_3 9_4 9_5 9_6");
}

fn usage_counts_every_attempt() {
    let mut fixture = Fixture::with_gpus(A30, "");
    let script =
        "[ $SLURM_RESTART_COUNT ] || { sleep 1; jobfence requeue $SLURM_JOB_ID; sleep 600; }";
    let id = fixture.submit(Alice, &format!("--gpus 1 -- sh -c '{script}'"));
    assert_eq!(fixture.wait(id).number("/attempt"), 2.0);
    push_out(&mut fixture, Alice, 0);
    let usage = fixture.sh(Alice, "jobfence usage --json").json();
    for held in ["/total/gpu_hours/held", "/total/cpu_hours/held"] {
        usage.assert_within(held, 1.0 / 3600.0..1.0);
    }
    assert_eq!([usage.number("/total/jobs"), usage.number("/total/failed_jobs")], [1.0, 0.0]);
    assert_eq!(fixture.sh(Bob, "jobfence usage --json").json().number("/total/jobs"), 0.0);
}
