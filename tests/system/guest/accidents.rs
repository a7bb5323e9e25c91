//! Accidents, each committed by an ordinary user beside another user's job.

use serde_json::Value;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Bed, MIB, Ran, Report, assert_has, until};

tests![
    takes_300_mb_under_a_64_mb_limit,
    a_child_is_killed_and_the_script_exits_0,
    with_group_kill_the_next_line_never_runs,
    forks_3000_times,
    a_true_fork_bomb_can_be_cancelled,
    spins_in_more_threads_than_it_has_cores,
    leaves_setsid_and_nohup_daemons,
    ignores_sigterm_at_its_time_limit,
    others_start_during_a_grace,
    a_200_mib_spike_lasts_100_ms,
];

/// Runs the accident, and checks that the neighbour is unharmed and that nothing is left.
fn beside_a_neighbour<T>(accident: impl FnOnce(&Bed) -> T) -> T {
    let bed = Bed::new();
    let neighbour = bed.occupy(Bob, "-c 1 --mem 64M");
    let jobs = bed.cgroup(neighbour).parent().unwrap().to_owned();
    let result = accident(&bed);
    assert_eq!(bed.sh(Root, "pgrep -a -u alice").out, "");
    assert_eq!(
        bed.sh(Root, &format!("find {jobs:?} -name 'job_*' -printf '%f '")).ok(),
        format!("job_{neighbour}")
    );
    bed.release(neighbour);
    result
}

fn commit(args: &str) -> (Ran, Value) {
    let (ran, report) = beside_a_neighbour(|bed| bed.run(Alice, args));
    for resource in ["memory", "cpu", "pids"] {
        assert_eq!(report["enforcement"][resource], "kernel");
    }
    (ran, report)
}

fn takes_300_mb_under_a_64_mb_limit() {
    let (_, report) = commit("--mem 64M -- probe hog 300 0");
    let pid = &report["steps"][0]["pid"];
    report.assert_ended(
        "OUT_OF_MEMORY",
        &format!("probe (pid {pid}) was killed at the job's 64 MiB memory limit (peak 64 MiB)"),
    );
    assert_eq!(report["usage"]["memory_peak_sampled"], false);
}

fn a_child_is_killed_and_the_script_exits_0() {
    let (ran, report) = commit("--mem 64M -- sh -c 'probe hog 256 0 & echo $!; wait; exit 0'");
    report.assert_ended("OUT_OF_MEMORY", &format!("probe (pid {})", ran.out.trim()));
    assert_eq!((report.number("/exit_code"), ran.status.code()), (0.0, Some(137)));
}

fn with_group_kill_the_next_line_never_runs() {
    let (ran, report) = commit("--mem 64M --oom-kill-job -- sh -c 'probe hog 256 0; echo next'");
    report.assert_ended("OUT_OF_MEMORY", "probe (pid");
    assert_eq!(ran.out, "");
}

fn forks_3000_times() {
    let (ran, report) = commit("-- probe forks 3000 0");
    report.assert_ended("FAILED", "hit its limit of 1024 processes");
    assert_eq!((ran.out.trim(), report.number("/usage/pids_peak")), ("1023", 1024.0));
}

fn a_true_fork_bomb_can_be_cancelled() {
    beside_a_neighbour(|bed| {
        let bomb = "trap \"\" TERM; f() { f | f & }; f; exec probe hog 1 600000";
        let id = bed
            .submit(Alice, &format!("--pids 100 --kill-wait 1 -o /dev/null -- bash -c '{bomb}'"));
        until("it hits its limit", || bed.show(id)["usage"]["pids_limit_hit"] == true);
        bed.run(Bob, "--mem 16M true").0.ok();
        bed.sh(Alice, &format!("jobfence cancel {id}")).ok();
        bed.wait(id).assert_ended("CANCELLED", "killed 1s after SIGTERM");
    });
}

fn spins_in_more_threads_than_it_has_cores() {
    let (ran, report) = commit("-c 1 -- probe spin 8 2000");
    assert_eq!(ran.ok(), report.text("/allocation/cpus"));
    report.assert_within("/efficiency/cpu", 0.1..1.1);
}

fn leaves_setsid_and_nohup_daemons() {
    let (_, report) = commit("-- sh -c 'setsid sleep 600 & nohup sleep 600 & sleep 0.5'");
    report.assert_ended("COMPLETED", "code 0");
    assert_has(report["notes"].to_string(), "and 1 more outlived the command");
}

fn ignores_sigterm_at_its_time_limit() {
    let (ran, report) = commit("-t 3s --kill-wait 2 -- probe stubborn");
    report.assert_ended("TIMEOUT", "reached its 3s time limit, and was killed 2s after SIGTERM");
    for who in ["parent", "child"] {
        let arrival = ran.out.lines().find_map(|line| line.strip_prefix(&format!("{who} TERM ")));
        let late_ms = arrival.unwrap().parse::<i64>().unwrap() - 3000;
        println!("SIGTERM reached the {who} {late_ms} ms after the limit");
        assert!(late_ms.abs() <= 100);
    }
}

fn others_start_during_a_grace() {
    beside_a_neighbour(|bed| {
        let id = bed.start(Alice, "-t 1s --kill-wait 9m -- probe stubborn");
        until("its grace begins", || bed.show(id)["state"] == "COMPLETING");
        bed.run(Bob, "true").0.ok();
        bed.sh(Alice, &format!("jobfence signal --all {id} KILL")).ok();
        bed.wait(id).assert_ended("TIMEOUT", "1s time limit");
    });
}

fn a_200_mib_spike_lasts_100_ms() {
    let (_, report) = commit("--mem 300M -- probe spike 200 100");
    report.assert_ended("COMPLETED", "code 0");
    report.assert_within("/usage/memory_peak_bytes", 200.0 * MIB..210.0 * MIB);
}
