//! The manual's worked example, against a real daemon with simulated GPUs.

use std::fs;

use nix::sys::signal::Signal::SIGKILL;
use serde_json::{Value, json};

use super::remote::{Remote, from_manual};
use crate::harness::User::{self, Alice, Bob, Root};
use crate::harness::{Background, Fixture, Report, RunExt, assert_has, is_alive, until};

tests![
    the_example_misses_no_event_across_a_restart,
    the_example_does_the_same_over_tls,
    the_example_outlasts_a_refusal_and_its_own_death,
];

const ENDING: &str = "night/train COMPLETED, night/score COMPLETED";

/// Installs the example and the manual's tasks, with `more` in each spec. `train` waits at gate 1.
fn install_example(fixture: &Fixture, more: &Value) {
    fixture.install("bin/scheduler.py", include_str!("../../../examples/scheduler.py"));
    let start = "#!/bin/sh\necho $0 $(id -un) $JOBFENCE_GPUS >> ran\n";
    fixture.install("work/train", &format!("{start}read x < gate.1\n"));
    fixture.install("work/score", start);
    fixture.sh(Root, "mkfifo -m 666 gate.1").ok();
    let mut tasks: Value = from_manual("json").parse().unwrap();
    for task in tasks.as_object_mut().unwrap().values_mut() {
        task["spec"]["chdir"] = json!(fixture.work);
        task["spec"].as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    }
    // In the manual's order, which a `Value` does not keep.
    let text = format!("{{\"train\": {}, \"score\": {}}}", tasks["train"], tasks["score"]);
    fs::write(fixture.work.join("tasks.json"), text).unwrap();
}

fn schedule(fixture: &Fixture, user: User, options: &str) -> Background {
    fixture.shell(user, &format!("exec scheduler.py --run night tasks.json {options}")).background()
}

/// Up to and including the first that has `last`.
fn lines_until(scheduler: &Background, last: &str) -> Vec<String> {
    let mut lines = vec![scheduler.line()];
    while !lines.last().unwrap().contains(last) {
        lines.push(scheduler.line());
    }
    lines
}

fn run_across_a_restart(mut fixture: Fixture, mut scheduler: Background) {
    let mut lines = lines_until(&scheduler, "train is RUNNING");
    until("the task runs", || !fixture.file("ran").is_empty());
    let pid = fixture.main_pid(1);
    fixture.stop_daemon(SIGKILL);
    fixture.open_gate(1);
    until("the task has ended unseen", || !is_alive(pid));
    fixture.start_daemon();
    lines.extend(lines_until(&scheduler, ENDING));
    assert!(scheduler.wait().success());

    // A card that is still being handed on may cost `score` a refusal, and so an id and cursors.
    let (events, others): (Vec<_>, Vec<_>) =
        lines.iter().partition(|line| line.starts_with("event"));
    let seen: Vec<_> = events.iter().map(|line| line.split_once(": night/").unwrap().1).collect();
    let states = ["PENDING", "RUNNING", "COMPLETED"];
    let expected = ["train", "score"].map(|task| states.map(|state| format!("{task} is {state}")));
    assert_eq!(seen, expected.concat());

    let placements: Vec<_> = others.iter().filter(|line| line.contains(" is job ")).collect();
    let ran = fixture.file("ran");
    assert_eq!((placements.len(), ran.lines().count()), (2, 2), "{lines:#?}\n{ran}");
    for (placement, ran) in placements.into_iter().zip(ran.lines()) {
        let words: Vec<_> = placement.split(' ').collect();
        let job = fixture.show(words[3].trim_end_matches(',').parse().unwrap());
        assert_eq!(job.text("/allocation/cpus"), words[6]);
        let sorted = |list: &str| {
            let mut cards: Vec<_> = list.trim_matches(['[', ']']).split(',').collect();
            cards.sort_unstable();
            cards.join(",")
        };
        let ran: Vec<_> = ran.split(' ').collect();
        assert_eq!((ran[1], sorted(ran[2])), (Alice.name().as_str(), sorted(words[9])));
    }
}

fn the_example_misses_no_event_across_a_restart() {
    let fixture = Fixture::with_gpus("", "");
    install_example(&fixture, &json!({}));
    let scheduler = schedule(&fixture, Alice, "--socket $JOBFENCE_SOCKET");
    run_across_a_restart(fixture, scheduler);
}

fn the_example_does_the_same_over_tls() {
    let mut fixture = Fixture::with_gpus_only("");
    let remote = Remote::prepare(&fixture);
    fixture.configure(&remote.config());
    fixture.start_daemon();
    install_example(&fixture, &json!({"user": Alice.name()}));
    let files = "--node-certificate ../node.crt --certificate ../planner.crt --key ../planner.key";
    let scheduler = schedule(&fixture, Root, &format!("--tls {} {files}", remote.address));
    run_across_a_restart(fixture, scheduler);
}

fn the_example_outlasts_a_refusal_and_its_own_death() {
    let fixture = Fixture::with_gpus("", "");
    install_example(&fixture, &json!({"user": Alice.name()}));
    // Keys are per user, so this is none of Alice's tasks, even to a scheduler that runs as root.
    fixture.wait(fixture.submit(Bob, "--key night/score true"));
    fixture.sh(Root, "jobfence drain --reason new-fans").ok();
    let scheduler = schedule(&fixture, Root, "--socket $JOBFENCE_SOCKET");
    let refusal = scheduler.line();
    assert_has(&refusal, "night/train is refused for now");
    assert_has(&refusal, "new-fans");
    fixture.sh(Root, "jobfence resume").ok();
    lines_until(&scheduler, "train is RUNNING");
    drop(scheduler);

    let mut scheduler = schedule(&fixture, Root, "--socket $JOBFENCE_SOCKET");
    fixture.open_gate(1);
    lines_until(&scheduler, ENDING);
    assert!(scheduler.wait().success());
    let ran = fixture.file("ran");
    let mut programs: Vec<_> = ran.lines().map(|line| line.split(' ').next().unwrap()).collect();
    programs.sort_unstable();
    assert_eq!(programs, ["./score", "./train"]);
}
