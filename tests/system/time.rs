//! Time limits, cancelling, signals and suspension.

use std::time::Duration;

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Report, assert_has, read, until};

tests![
    the_limit_warns_then_terminates_all_then_kills,
    a_child_keeps_its_grace_when_its_shell_dies,
    a_clean_exit_at_the_limit_is_still_a_timeout,
    a_scripts_shell_is_warned_only_on_request,
    cancel_names_who_and_needs_no_grace_if_obeyed,
    signals_reach_the_main_process_or_all,
    suspension_freezes_the_job_and_its_clock,
    a_suspended_job_can_be_cancelled,
    only_root_raises_a_limit,
];

/// The probe's log, less its times, in a fixed order.
fn heard(output: &str) -> Vec<&str> {
    let mut lines: Vec<_> =
        output.lines().filter_map(|line| Some(line.rsplit_once(' ')?.0)).collect();
    lines.sort_unstable();
    lines
}

fn the_limit_warns_then_terminates_all_then_kills() {
    let (ran, report) =
        Fixture::new().run(Alice, "-t 2s --signal USR1@1 --kill-wait 1 -- probe stubborn");
    report.assert_ended("TIMEOUT", "reached its 2s time limit, and was killed 1s after SIGTERM");
    assert_eq!(heard(&ran.out), ["child TERM", "parent TERM", "parent USR1"]);
    assert!(ran.out.find("USR1") < ran.out.find("TERM"));
    assert_eq!((report.number("/signal"), ran.status.code()), (9.0, Some(124)));
    assert!(report.number("/usage/elapsed_seconds") >= 3.0);
}

fn a_child_keeps_its_grace_when_its_shell_dies() {
    let fixture = Fixture::new();
    let child = r#"trap \"sleep 0.5; echo saved; exit\" TERM; echo ready; sleep 600 & wait"#;
    let id = fixture.start(Alice, &format!(r#"--kill-wait 9m -- sh -c "sh -c '{child}'; true""#));
    fixture.sh(Alice, &format!("jobfence cancel {id}")).ok();
    fixture.wait(id).assert_ended("CANCELLED", "cancelled");
    assert_eq!(fixture.output(id), "ready\nsaved");
}

fn a_clean_exit_at_the_limit_is_still_a_timeout() {
    let (ran, report) =
        Fixture::new().run(Alice, r#"-t 0:02 -- sh -c 'trap "exit 0" TERM; sleep 600 & wait'"#);
    report.assert_ended("TIMEOUT", "2s time limit");
    assert_eq!((report.number("/exit_code"), ran.status.code()), (0.0, Some(124)));
}

fn a_scripts_shell_is_warned_only_on_request() {
    let fixture = Fixture::new();
    std::fs::write(
        fixture.work.join("job.sh"),
        "#!/bin/sh\ntrap 'echo warned' USR1\nsleep 600 & wait; wait\n",
    )
    .unwrap();
    let (asked, _) = fixture.run(Alice, "-t 3s --signal B:USR1@1 --script job.sh");
    assert_eq!(asked.out, "warned\n");
    let (plain, report) = fixture.run(Alice, "-t 2s --signal USR1@1 --script job.sh");
    report.assert_ended("TIMEOUT", "time limit");
    assert_eq!(plain.out, "");
    assert_has(plain.err, "trap the signal and only then write B:SIGUSR1@1s");
}

fn cancel_names_who_and_needs_no_grace_if_obeyed() {
    let fixture = Fixture::new();
    for user in [Alice, Root] {
        let id = fixture.occupy(Alice, "--kill-wait 9m");
        fixture.sh(user, &format!("jobfence cancel {id}")).ok();
        let report = fixture.wait(id);
        report.assert_ended("CANCELLED", &format!("cancelled by {}", user.name()));
        assert_eq!(report["signal"], 15);
    }
    fixture.run(Alice, "true").0.ok();
    fixture.sh(Alice, "jobfence cancel 3").fails(0, "had already ended as COMPLETED");
}

fn signals_reach_the_main_process_or_all() {
    let fixture = Fixture::new();
    let id = fixture.start(Alice, "-- probe stubborn");
    fixture.sh(Alice, &format!("jobfence signal {id} usr1 && jobfence signal --all {id} 15")).ok();
    until("all three arrive", || {
        heard(&fixture.output(id)) == ["child TERM", "parent TERM", "parent USR1"]
    });
    fixture.sh(Alice, &format!("jobfence signal {id} KILL")).ok();
    fixture.wait(id).assert_ended("FAILED", "killed by SIGKILL");
    fixture.sh(Alice, &format!("jobfence signal {id} USR1")).fails(1, "is FAILED, not running");
}

fn suspension_freezes_the_job_and_its_clock() {
    let fixture = Fixture::new();
    let id = fixture.start(Alice, "-- sh -c 'echo ready; while :; do :; done'");
    let suspended = fixture.sh(Alice, &format!("jobfence suspend {id} --json")).json();
    assert_eq!(suspended["state"], "SUSPENDED");
    assert_has(read(fixture.cgroup(id).join("work/cgroup.events")), "frozen 1");
    // A running clock would pass this limit during the sleep.
    let limit = suspended.number("/usage/elapsed_seconds") + 1.0;
    fixture.sh(Alice, &format!("jobfence update {id} --time {limit:.3}s")).ok();
    std::thread::sleep(Duration::from_millis(1500));
    let later = fixture.show(id);
    for pointer in ["/state", "/usage/cpu_seconds", "/usage/elapsed_seconds"] {
        assert_eq!(later.pointer(pointer), suspended.pointer(pointer));
    }
    fixture.sh(Alice, &format!("jobfence resume {id}")).ok();
    let ended = fixture.wait(id);
    ended.assert_ended("TIMEOUT", "time limit");
    assert!(ended.number("/usage/suspended_seconds") >= 1.5);
    assert!(ended.number("/usage/elapsed_seconds") >= limit - 0.01);
    assert!(ended.number("/usage/cpu_seconds") > suspended.number("/usage/cpu_seconds"));
}

fn a_suspended_job_can_be_cancelled() {
    let fixture = Fixture::new();
    let id = fixture.start(
        Alice,
        r#"--kill-wait 9m -- sh -c 'trap "exit 3" TERM; sleep 600 & echo ready; wait'"#,
    );
    fixture.sh(Root, &format!("jobfence suspend {id}")).ok();
    fixture
        .sh(Alice, &format!("jobfence suspend {id}; jobfence resume {id}"))
        .fails(1, "only root may resume");
    fixture.sh(Alice, &format!("jobfence cancel {id}")).ok();
    let report = fixture.wait(id);
    report.assert_ended("CANCELLED", "cancelled");
    assert_eq!(report["exit_code"], 3);
}

fn only_root_raises_a_limit() {
    let fixture = Fixture::new();
    let running = fixture.occupy(Alice, "--exclusive -t 10");
    let pending = fixture.submit(Alice, "-t 10 -- true");
    for id in [running, pending] {
        fixture
            .sh(Alice, &format!("jobfence update {id} --time unlimited"))
            .fails(1, "only root may raise");
        fixture.sh(Root, &format!("jobfence update {id} --time 1h")).ok();
        assert_eq!(fixture.show(id).number("/requested/time_limit_seconds"), 3600.0);
    }
    fixture.sh(Alice, &format!("jobfence update {running} --time 1ms")).ok();
    fixture.wait(running).assert_ended("TIMEOUT", "1ms time limit");
}
