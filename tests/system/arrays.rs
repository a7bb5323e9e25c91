//! An array's id stands for all of its tasks, except in the task that has the same id.

use serde_json::{Value, json};

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, RunExt, assert_has, until};

tests![
    show_logs_and_list_give_the_whole_array,
    the_last_task_requeues_itself_alone,
    the_last_task_is_told_what_its_id_means,
    a_large_array_is_changed_and_run_again_without_copies,
    a_bulk_request_refuses_each_job_alone_and_is_done_once,
];

const SMALL: &str = "--cpus 0.1 --mem 32M";

fn show_logs_and_list_give_the_whole_array() {
    let fixture = Fixture::new();
    let script = "echo task $SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID != 0 ]";
    fixture.submit(Alice, &format!("{SMALL} --hold --array 0-2 -- sh -c '{script}'"));
    fixture.sh(Alice, "jobfence release 1_2; jobfence wait 1_2").ok();
    assert_eq!(fixture.show(1)["state"], "PENDING");
    let early = fixture.sh(Alice, "jobfence logs 1");
    assert_has(&early.out, "task 2");
    early.fails(0, "2 of the 3 tasks have not started");

    let followed =
        fixture.sh(Alice, "jobfence release 1; jobfence logs -f 1 | sed 's|/.*/||'").ok();
    let each = |task| format!("==> jobfence-1_{task}.out <==\ntask {task}");
    assert_eq!(followed, [0, 1, 2].map(each).join("\n"));
    let shown = fixture.sh(Alice, "jobfence show 1 | tr -s ' '").ok();
    let head =
        "state FAILED\ntasks 2 COMPLETED, 1 FAILED\nfailed task 0 FAILED: sh exited with code 1";
    assert_has(shown, head);
    let array = fixture.show(1);
    assert_eq!([array.text("/state"), array.text("/array/state")], ["FAILED"; 2]);
    assert_eq!(array.text("/array/failures/0/reference"), "1_0");
    assert_has(fixture.sh(Alice, "jobfence show 1_2 | tr -s ' '").ok(), "job 1_2 (sh)");
    let listed = fixture
        .sh(Alice, "jobfence list --all --tasks | sed 1d | tr -s ' ' | cut -d' ' -f1,3")
        .ok();
    assert_eq!(listed, "1_0 FAILED\n1_1 COMPLETED\n1_2 COMPLETED");
    let events = fixture.spawn(Alice, "events --after 0 --job 1");
    assert_has([(); 3].map(|()| events.line()).concat(), "job 1_0 PENDING");
    fixture.sh(Bob, "jobfence show 1").fails(1, "belongs to");
}

/// Starts an array of two whose last task runs `line` once both run, and returns its id.
fn array_whose_last_task_runs(fixture: &Fixture, line: &str) -> u64 {
    let script = format!(
        "j=$SLURM_ARRAY_JOB_ID; echo $SLURM_ARRAY_TASK_ID >> runs.$j
         until [ $(wc -l < runs.$j) -gt 1 ]; do sleep .05; done
         [ $SLURM_JOB_ID != $j ] || [ $SLURM_RESTART_COUNT ] || {{ {line}; }} 2> said.$j
         until [ -e end.$j ]; do sleep .05; done"
    );
    fixture.submit(Alice, &format!("{SMALL} --array 0-1 -- sh -c '{script}'"))
}

fn the_last_task_requeues_itself_alone() {
    let fixture = Fixture::with_links("");
    for (line, runs) in [
        ("jobfence requeue $SLURM_JOB_ID", "0 1 1"),
        ("scontrol requeue $SLURM_JOB_ID", "0 1 1"),
        ("jobfence requeue $SLURM_JOB_ID\\_*", "0 0 1 1"),
        ("scontrol requeue $SLURM_JOB_ID\\_*", "0 0 1 1"),
    ] {
        let id = array_whose_last_task_runs(&fixture, line);
        until("the last task runs again", || {
            fixture.file(&format!("runs.{id}")).matches('1').count() == 2
        });
        let ended =
            format!("touch end.{id}; jobfence wait {id} > /dev/null; sort runs.{id} | xargs");
        assert_eq!(fixture.sh(Alice, &ended).ok(), runs, "{line}");
    }
}

fn the_last_task_is_told_what_its_id_means() {
    let fixture = Fixture::with_links("");
    for (line, said, states) in [
        (
            "jobfence cancel $SLURM_JOB_ID",
            "1 is taken to mean this task, 1_1",
            "COMPLETED: CANCELLED:",
        ),
        ("scancel $SLURM_JOB_ID", "as in Slurm all tasks are meant", "CANCELLED: CANCELLED:"),
    ] {
        let id = array_whose_last_task_runs(&fixture, line);
        let ended = format!(
            "jobfence wait {id}_1 > /dev/null; touch end.{id}; jobfence wait {id} | cut -d' ' -f3 | xargs"
        );
        assert_eq!(fixture.sh(Alice, &ended).ok(), states);
        assert_has(fixture.file(&format!("said.{id}")), said);
    }
}

/// A copy of the environment for each task would be over the user's quota.
fn a_large_array_is_changed_and_run_again_without_copies() {
    let mut fixture = Fixture::with_links("");
    let sbatch = "v=$(printf %0100000d 0); A=$v B=$v C=$v sbatch -o out -H -a 1-1100 --mem 32 --wrap 'echo ${#C}'";
    fixture.sh(Alice, sbatch).ok();
    let counted = |fixture: &Fixture, format: &str| {
        fixture.sh(Alice, &format!("squeue -hr -o '{format}' | sort | uniq -c | xargs")).ok()
    };
    fixture.sh(Alice, "scontrol update job 1_7 name=odd && jobfence update 1 --mem 40M").ok();
    assert_eq!(counted(&fixture, "%j %m"), "1 odd 40M 1099 wrap 40M");
    fixture.sh(Alice, "jobfence update 1 --mem 9000G").fails(1, "mem");
    fixture.sh(Alice, "jobfence cancel 1").ok();
    let waited = fixture.sh(Alice, "jobfence wait 1 | cut -d' ' -f2,3").out;
    assert_eq!(
        waited,
        String::from_iter((1..=1100).map(|index| format!("1_{index} CANCELLED:\n")))
    );
    fixture.sh(Alice, "jobfence requeue 1 --hold --mem 48M").fails(0, "1100 of 1100 tasks");
    fixture.stop_daemon(nix::sys::signal::SIGKILL);
    fixture.start_daemon();
    assert_eq!(counted(&fixture, "%j %m %r"), "1 odd 48M JobHeldUser 1099 wrap 48M JobHeldUser");
    fixture.sh(Alice, "scontrol release 1_1000 && jobfence wait 1_1000").ok();
    assert_eq!(fixture.file("out"), "100000");
    assert_eq!(
        fixture.sh(Alice, "jobfence hold 1 --json | grep -c '^  \"held\": true'").ok(),
        "1099"
    );
    // The fixture would end the tasks one by one.
    fixture.sh(Alice, "jobfence cancel 1").ok();
}

fn a_bulk_request_refuses_each_job_alone_and_is_done_once() {
    let fixture = Fixture::new();
    fixture.submit(Alice, "--hold --begin now+1hour --array 0-1 true");
    fixture.submit(Bob, "--hold --begin now+1hour true");
    let ask = |action: &str, user, key: &str, ids: &[u64]| {
        let body = json!({"ids": ids, "action": action}).to_string();
        let length = body.len();
        let request = format!(
            "POST /v1/bulk HTTP/1.0\r\nidempotency-key: {key}\r\ncontent-length: {length}\r\n\r\n{body}"
        );
        let answer =
            fixture.shell(user, "probe talk $JOBFENCE_SOCKET").feed(request.as_bytes()).ok();
        let answer: Value = serde_json::from_str(answer.lines().last().unwrap()).unwrap();
        let each = |it: &Value| format!("{} {}", it["id"], it.text("/error/code"));
        Vec::from_iter(answer["refused"].as_array().unwrap().iter().map(each))
    };
    let refused = |user, key, ids: &[u64]| ask("release", user, key, ids);
    assert_eq!(refused(Bob, "a", &[1, 2]), ["1 forbidden", "2 forbidden"]);
    assert_eq!(refused(Alice, "b", &[3, 1, 2, 2, 9]), ["3 forbidden", "9 not_found"]);
    fixture.sh(Alice, "jobfence hold 1_0").ok();
    assert_eq!(refused(Alice, "b", &[1, 2]), [""; 0]);
    assert_eq!([1, 2, 3].map(|id| fixture.show(id)["held"] == true), [false, true, true]);
    assert_eq!(refused(Root, "c", &[1, 2, 3]), ["3 invalid", "1 conflict"]);
    assert_eq!(ask("hold", Alice, "d", &[1, 2]), [""; 0]);
    fixture.sh(Alice, "jobfence release 1_0").ok();
    assert_eq!(ask("hold", Alice, "d", &[1, 2]), [""; 0]);
    assert_eq!([1, 2].map(|id| fixture.show(id)["held"] == true), [true, false]);
}
