//! The manual's worked example, against a real daemon with simulated GPUs.

use std::fs;

use nix::sys::signal::Signal::SIGKILL;
use serde_json::{Value, json};

use super::remote::{Remote, from_manual};
use crate::harness::User::{self, Alice, Bob, Root};
use crate::harness::{Background, Bed, Report, RunExt, assert_has, is_alive, until};

tests![
    the_example_misses_no_event_across_a_restart,
    the_example_does_the_same_over_tls,
    the_example_outlasts_a_refusal_and_its_own_death,
];

const ENDING: &str = "night/train COMPLETED, night/score COMPLETED";

/// Installs the example and the manual's tasks, with `more` in each spec. `train` waits at gate 1.
fn install_example(bed: &Bed, more: &Value) {
    bed.install("bin/scheduler.py", include_str!("../../../examples/scheduler.py"));
    let start = "#!/bin/sh\necho $0 $(id -un) $JOBFENCE_GPUS >> ran\n";
    bed.install("work/train", &format!("{start}read x < gate.1\n"));
    bed.install("work/score", start);
    bed.sh(Root, "mkfifo -m 666 gate.1").ok();
    let mut tasks: Value = from_manual("json").parse().unwrap();
    for task in tasks.as_object_mut().unwrap().values_mut() {
        task["spec"]["chdir"] = json!(bed.work);
        task["spec"].as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    }
    // In the manual's order, which a `Value` does not keep.
    let text = format!("{{\"train\": {}, \"score\": {}}}", tasks["train"], tasks["score"]);
    fs::write(bed.work.join("tasks.json"), text).unwrap();
}

fn schedule(bed: &Bed, user: User, options: &str) -> Background {
    bed.shell(user, &format!("exec scheduler.py --run night tasks.json {options}")).background()
}

/// Up to and including the first that has `last`.
fn lines_until(scheduler: &Background, last: &str) -> Vec<String> {
    let mut lines = vec![scheduler.line()];
    while !lines.last().unwrap().contains(last) {
        lines.push(scheduler.line());
    }
    lines
}

fn run_across_a_restart(mut bed: Bed, mut scheduler: Background) {
    let mut lines = lines_until(&scheduler, "train is RUNNING");
    until("the task runs", || !bed.file("ran").is_empty());
    let pid = bed.main_pid(1);
    bed.stop_daemon(SIGKILL);
    bed.open_gate(1);
    until("the task has ended unseen", || !is_alive(pid));
    bed.start_daemon();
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
    let ran = bed.file("ran");
    assert_eq!((placements.len(), ran.lines().count()), (2, 2), "{lines:#?}\n{ran}");
    for (placement, ran) in placements.into_iter().zip(ran.lines()) {
        let words: Vec<_> = placement.split(' ').collect();
        let job = bed.show(words[3].trim_end_matches(',').parse().unwrap());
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
    let bed = Bed::with_gpus("", "");
    install_example(&bed, &json!({}));
    let scheduler = schedule(&bed, Alice, "--socket $JOBFENCE_SOCKET");
    run_across_a_restart(bed, scheduler);
}

fn the_example_does_the_same_over_tls() {
    let mut bed = Bed::with_gpus_only("");
    let remote = Remote::prepare(&bed);
    bed.configure(&remote.config());
    bed.start_daemon();
    install_example(&bed, &json!({"user": Alice.name()}));
    let files = "--node-certificate ../node.crt --certificate ../planner.crt --key ../planner.key";
    let scheduler = schedule(&bed, Root, &format!("--tls {} {files}", remote.address));
    run_across_a_restart(bed, scheduler);
}

fn the_example_outlasts_a_refusal_and_its_own_death() {
    let bed = Bed::with_gpus("", "");
    install_example(&bed, &json!({"user": Alice.name()}));
    // Keys are per user, so this is none of Alice's tasks, even to a scheduler that runs as root.
    bed.wait(bed.submit(Bob, "--key night/score true"));
    bed.sh(Root, "jobfence drain --reason new-fans").ok();
    let scheduler = schedule(&bed, Root, "--socket $JOBFENCE_SOCKET");
    let refusal = scheduler.line();
    assert_has(&refusal, "night/train is refused for now");
    assert_has(&refusal, "new-fans");
    bed.sh(Root, "jobfence resume").ok();
    lines_until(&scheduler, "train is RUNNING");
    drop(scheduler);

    let mut scheduler = schedule(&bed, Root, "--socket $JOBFENCE_SOCKET");
    bed.open_gate(1);
    lines_until(&scheduler, ENDING);
    assert!(scheduler.wait().success());
    let ran = bed.file("ran");
    let mut programs: Vec<_> = ran.lines().map(|line| line.split(' ').next().unwrap()).collect();
    programs.sort_unstable();
    assert_eq!(programs, ["./score", "./train"]);
}
