//! A wall clock that jumps, for the daemon and its supervisors alone.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Report, assert_has, kill, parent_of, until};

tests![
    a_jump_forward_ends_no_job_and_wipes_no_history,
    a_jump_back_stretches_no_limit_and_drops_no_fresh_ending,
];

const SMALL: &str = "--cpus 0.1 --mem 32M";

/// Supervisors inherit no environment, so the library comes by `/etc`, in a mount namespace.
fn fixture_with_its_own_clock(config: &str) -> Fixture {
    let mut fixture = Fixture::without_daemon();
    fixture.configure(config);
    let etc = fixture.beside("etc");
    let script =
        format!("mount -t overlay -o lowerdir={}:/etc etc /etc && exec \"$@\"", etc.display());
    fixture.install("with-clock", &script);
    fixture.install("etc/ld.so.preload", fixture.beside("bin/clock.so").to_str().unwrap());
    fixture.install("etc/clock-offset", "0000000000000");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clock.c");
    fixture.sh(Root, &format!("cc -shared -fPIC -O1 {source} -o ../bin/clock.so")).ok();
    fixture.wrapper = "unshare --mount --propagation private sh ../with-clock";
    fixture.start_daemon();
    fixture
}

/// In place, and in one write, since it is read at any time.
fn set_clock(fixture: &Fixture, days: i64) {
    let file =
        std::fs::File::options().write(true).open(fixture.beside("etc/clock-offset")).unwrap();
    let offset = format!("{:013}", days * 86_400);
    std::os::unix::fs::FileExt::write_all_at(&file, offset.as_bytes(), 0).unwrap();
}

fn hours_used(fixture: &Fixture) -> f64 {
    let inside = format!("nsenter --mount --target {}", fixture.daemon_pid());
    let statement =
        fixture.sh(Root, &format!("{inside} jobfence usage --since 9999d --json")).json();
    assert_eq!(statement["total"]["jobs"], 4);
    statement.number("/total/cpu_hours/held")
}

fn a_jump_forward_ends_no_job_and_wipes_no_history() {
    let mut fixture = fixture_with_its_own_clock("");
    fixture.run(Alice, "true").0.ok();
    let [limited, orphan] = [(); 2].map(|()| fixture.occupy(Alice, &format!("{SMALL} --time 1h")));
    let deferred = fixture.submit(Alice, &format!("{SMALL} --begin now+2days true"));
    set_clock(&fixture, 3650);
    until("it is logged", || fixture.log().contains("the clock jumped forward by 3650d;"));
    fixture.wait(deferred).assert_ended("COMPLETED", "code 0");
    kill(parent_of(fixture.main_pid(orphan)), SIGKILL);
    fixture.wait(orphan).assert_within("/usage/elapsed_seconds", 0.0..3600.0);
    fixture.release(limited);
    let report = fixture.show(limited);
    report.assert_within("/usage/elapsed_seconds", 0.0..3600.0);
    assert!(report.text("/ended_at")[..4] > report.text("/started_at")[..4]);
    assert!(hours_used(&fixture) < 1.0);
    // A daemon prunes when it stops, and when it starts.
    fixture.stop_daemon(SIGTERM);
    fixture.start_daemon();
    fixture.show(1).assert_ended("COMPLETED", "code 0");
    assert_has(fixture.log(), "the clock may have been set");
    assert_has(fixture.spawn(Root, "events --after 0 --json").line(), "\"cursor\":1,");
}

fn a_jump_back_stretches_no_limit_and_drops_no_fresh_ending() {
    let mut fixture = fixture_with_its_own_clock("journal.keep_jobs = 2");
    (0..2).for_each(|_| drop(fixture.run(Alice, "true").0.ok()));
    let [limited, orphan] = [(); 2].map(|()| fixture.occupy(Alice, &format!("{SMALL} --time 1h")));
    set_clock(&fixture, -3650);
    until("it is logged", || fixture.log().contains("the clock jumped back by 3650d;"));
    kill(parent_of(fixture.main_pid(orphan)), SIGKILL);
    fixture.wait(orphan).assert_within("/usage/elapsed_seconds", 0.001..3600.0);
    let limit = fixture.show(limited).number("/usage/elapsed_seconds") + 2.0;
    fixture.sh(Alice, &format!("jobfence update {limited} --time {limit:.0}s")).ok();
    fixture.wait(limited).assert_ended("TIMEOUT", "time limit");
    fixture.stop_daemon(SIGTERM);
    fixture.start_daemon();
    assert_eq!(fixture.show(limited)["state"], "TIMEOUT");
    fixture.sh(Alice, "jobfence show 1").fails(1, "older than the journal keeps");
}
