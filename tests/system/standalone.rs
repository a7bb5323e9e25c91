//! `run` with no daemon, and hosts that give us no cgroup.

use std::path::Path;

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::User::{Alice, Root};
use crate::harness::{
    Fixture, Report, assert_has, hierarchy, is_alive, kill, level, parent_of, read, until,
};

tests![
    root_gets_the_hosts_best_level_and_one_line,
    a_user_without_a_cgroup_is_watched,
    it_refuses_where_a_daemon_is_configured_but_down,
    killing_either_half_leaves_nothing,
    a_daemon_without_a_cgroup_is_watched,
    doctor_agrees_with_the_daemon,
];

fn root_gets_the_hosts_best_level_and_one_line() {
    let fixture = Fixture::without_daemon();
    let ran = fixture.sh(Root, "env -u JOBFENCE_SOCKET jobfence run -c 1 -- true");
    assert_has(&ran.err, &format!("memory {0}, cpu {0}, pids {0}", level()));
    assert_eq!((ran.err.lines().count(), ran.status.code()), (1, Some(0)));
    let (_, report) = fixture.run(Root, "--standalone --mem 64M -- probe hog 300 60000");
    report.assert_ended("OUT_OF_MEMORY", "probe (pid");
    assert!(!Path::new(report.text("/allocation/cgroup")).parent().unwrap().exists());
}

fn a_user_without_a_cgroup_is_watched() {
    let fixture = Fixture::without_daemon();
    let (ran, report) = fixture
        .run(Alice, "--standalone --mem 64M -- sh -c '(setsid probe hog 300 60000 &); sleep 600'");
    report.assert_ended("OUT_OF_MEMORY", "probe (pid");
    assert_has(ran.err, "no daemon and no cgroup");
    assert_eq!(report["enforcement"]["memory"], "watched");
    fixture
        .run(Alice, "--standalone --pids 10 -- probe forks 30 60000")
        .1
        .assert_ended("FAILED", "limit of 10");
    let (ran, report) = fixture.run(Alice, "--standalone -t 1s --kill-wait 1 -- probe stubborn");
    report.assert_ended("TIMEOUT", "was killed 1s after");
    assert_has(ran.out, "child TERM");
    let (ran, _) = fixture.run(Alice, "--standalone -- sh -c 'setsid sleep 600 & echo $!'");
    assert!(!is_alive(ran.ok()));
    fixture
        .run(Alice, "--standalone --cpus 0.2 -- probe spin 1 3000")
        .1
        .assert_within("/efficiency/cpu", 0.3..1.5);
}

fn it_refuses_where_a_daemon_is_configured_but_down() {
    let fixture = Fixture::without_daemon();
    fixture
        .sh(Alice, "JOBFENCE_DAEMON_TIMEOUT=1 jobfence run -- touch ran")
        .fails(125, "cannot reach the daemon at");
    assert!(!fixture.work.join("ran").exists());
}

fn killing_either_half_leaves_nothing() {
    let fixture = Fixture::without_daemon();
    for (user, kill_client) in [(Root, true), (Root, false), (Alice, true), (Alice, false)] {
        let mut client = fixture
            .spawn(user, "run -q --standalone -- sh -c 'setsid sleep 600 & echo $!; wait' 2>&1");
        let daemonized: i64 = client.line().parse().unwrap();
        let supervisor = parent_of(parent_of(daemonized));
        let cgroup = read(format!("/proc/{daemonized}/cgroup"));
        kill(if kill_client { client.pid() } else { supervisor }, SIGKILL);
        if !kill_client {
            assert_has(client.line(), "NODE_FAIL");
        }
        client.wait();
        until("the supervisor is gone", || !is_alive(supervisor));
        assert!(!is_alive(daemonized));
        if user == Root {
            let own_root = cgroup.split("0::/").nth(1).unwrap().split('/').next().unwrap();
            assert!(!hierarchy().join(own_root).exists());
        }
    }
}

/// As in a container that mounts cgroups read-only.
fn a_daemon_without_a_cgroup_is_watched() {
    let mut fixture = Fixture::without_daemon();
    fixture.configure("minimum_level = \"watched\"");
    let seal = format!("mount -o remount,bind,ro {:?} && exec \"$@\"", hierarchy());
    std::fs::write(fixture.work.join("seal"), seal).unwrap();
    fixture.start_daemon_after("wrapper='unshare --mount --propagation private sh seal'");
    let (_, report) = fixture.run(Alice, "--mem 64M -- probe hog 300 60000");
    report.assert_ended("OUT_OF_MEMORY", "passed its 64 MiB");
    assert!(report["allocation"]["cgroup"].is_null());

    let id = fixture.occupy(Alice, "");
    let main = fixture.main_pid(id);
    assert_eq!(fixture.sh(Alice, &format!("jobfence exec {id} echo inside")).ok(), "inside");
    fixture.sh(Alice, &format!("jobfence suspend {id}")).ok();
    until("it stops", || read(format!("/proc/{main}/status")).contains("State:\tT"));
    kill(parent_of(main), SIGKILL);
    fixture.wait(id).assert_ended("NODE_FAIL", "supervisor died");
    assert!(!is_alive(main));
}

fn doctor_agrees_with_the_daemon() {
    let fixture = Fixture::without_daemon();
    let config = &fixture.config;
    let healthy = fixture.sh(Root, &format!("jobfence doctor --json --config {config:?}")).json();
    assert_eq!((&healthy["ready"], healthy.text("/enforcement/memory")), (&true.into(), level()));

    // A subtree that is given no controller.
    let bare = hierarchy().join(format!("jobfence-test-{}", std::process::id()));
    std::fs::create_dir(&bare).unwrap();
    fixture
        .configure(&format!("minimum_level = \"kernel\"\ncgroup_root = {:?}", bare.join("ours")));
    let doctor = fixture.sh(Root, &format!("jobfence doctor --config {config:?}"));
    let daemon = fixture.sh(Root, &format!("jobfence daemon --config {config:?}"));
    fixture.sh(Root, &format!("find {bare:?} -type d -delete")).ok();
    assert_has(&doctor.out, "FAIL  memory");
    assert_has(&doctor.out, "fix: ");
    assert_eq!(doctor.status.code(), Some(1));
    assert_has(&daemon.err, "To fix it, ");
    daemon.fails(1, "memory: level watched; no v2 controller");
}
