//! Drains, going down, queueing again, orphans, and adopting a login.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, RunExt, assert_has, is_alive, kill, parent_of, until};

tests![
    down_ends_the_jobs_and_outlasts_a_restart,
    a_job_that_asked_is_queued_again_but_not_for_ever,
    a_cancel_stands_even_if_the_node_then_fails,
    orphaned_cgroups_are_collected_and_strangers_spared,
    an_adopted_process_shares_the_jobs_limits_and_end,
    adopt_denies_whom_it_cannot_place,
];

fn down_ends_the_jobs_and_outlasts_a_restart() {
    let mut fixture = Fixture::new();
    let lost = fixture.occupy(Alice, "");
    let kept = fixture
        .start(Bob, "--requeue -- sh -c 'echo ready; [ $SLURM_RESTART_COUNT ] || sleep 600'");
    fixture.sh(Root, "jobfence drain --down --reason smoke").ok();
    fixture.wait(lost).assert_ended("NODE_FAIL", "the node was set down: smoke");
    until("the other waits", || fixture.show(kept)["reason"] == "the node is drained: smoke");
    let drain = fixture.node()["drain"].clone();
    fixture.stop_daemon(SIGKILL);
    fixture.start_daemon();
    assert_eq!(
        (fixture.node().text("/state"), &fixture.node()["drain"], drain.number("/by")),
        ("down", &drain, 0.0)
    );
    fixture.sh(Root, "jobfence drain --reason 'no fire'").ok();
    assert_eq!(fixture.node()["state"], "drained");
    fixture.sh(Root, "jobfence resume").ok();
    assert_eq!(
        (fixture.wait(kept).text("/state"), fixture.show(kept).number("/attempt")),
        ("COMPLETED", 2.0)
    );
}

fn a_job_that_asked_is_queued_again_but_not_for_ever() {
    let fixture = Fixture::new();
    let id = fixture.submit(
        Root,
        "--requeue --share-signals -- sh -c 'echo ${SLURM_RESTART_COUNT-0}; kill $PPID; sleep 600'",
    );
    fixture.wait(id).assert_ended("NODE_FAIL", "supervisor got SIGTERM");
    assert_eq!(fixture.output(id), "0\n1\n2\n3\n4\n5");
    fixture.sh(Alice, "jobfence run --requeue true").fails(125, "cannot be queued again");
}

fn a_cancel_stands_even_if_the_node_then_fails() {
    let fixture = Fixture::new();
    let id = fixture.start(Alice, "--requeue --kill-wait 9m -- probe stubborn");
    let supervisor = parent_of(fixture.main_pid(id));
    fixture.sh(Alice, &format!("jobfence cancel {id}")).ok();
    kill(supervisor, SIGKILL);
    assert_eq!(
        (fixture.wait(id).text("/state"), fixture.show(id).number("/attempt")),
        ("NODE_FAIL", 1.0)
    );
}

fn orphaned_cgroups_are_collected_and_strangers_spared() {
    let mut fixture = Fixture::new();
    fixture.run(Alice, "true").0.ok();
    let running = fixture.occupy(Alice, "");
    let jobs = fixture.cgroup(running).parent().unwrap().to_owned();
    fixture.stop_daemon(SIGTERM);
    let squat = |name: &str| {
        let line = "mkdir -p \"$0\" && echo $$ > \"$0/cgroup.procs\" && echo in && exec sleep 600";
        let squatter = fixture.shell(Root, line).arg(jobs.join(name)).background();
        squatter.line();
        squatter
    };
    let [mut ours, mut hook, mut stranger] =
        ["job_1/work", "../hooks/for-1.7", "job_900"].map(squat);
    std::fs::create_dir(jobs.join("job_3")).unwrap();
    fixture.start_daemon();
    assert!(!ours.wait().success() && !hook.wait().success());
    until("their cgroups are gone", || {
        !jobs.join("job_1").exists() && !jobs.join("../hooks/for-1.7").exists()
    });
    fixture.run(Bob, "true").0.ok();
    assert!(!stranger.has_exited());
    drop(stranger);
    fixture.release(running);
}

fn an_adopted_process_shares_the_jobs_limits_and_end() {
    let fixture = Fixture::new();
    let [older, newer] = [(); 2].map(|()| fixture.occupy(Alice, "--cpus 1 --mem 32M"));
    let login = |options: &str| {
        let adopt = format!("PAM_USER={} jobfence adopt {options}", Alice.name());
        let line = format!(
            "PAM_TYPE=account {adopt} && PAM_TYPE=open_session {adopt} && grep ^0:: /proc/self/cgroup && read x"
        );
        fixture.shell(Root, &line).background()
    };
    let (mut first, second) = (login(""), login(&format!("--job {older}")));
    assert_has(first.line(), &format!("/job_{newer}/work/step_extern"));
    assert_has(second.line(), &format!("/job_{older}/work/step_extern"));
    // As when a newer job starts between a login's two calls: it refuses, and the next is asked.
    let again = format!("jobfence adopt --user {} --pid {}", Alice.name(), second.pid());
    fixture.sh(Root, &format!("{again} --job {newer}")).fails(1, "another job");
    assert_eq!(fixture.sh(Root, &format!("{again} --json")).json()["id"], older);
    fixture.release(newer);
    assert!(!first.wait().success() && is_alive(second.pid()));
    fixture.release(older);
}

fn adopt_denies_whom_it_cannot_place() {
    let mut fixture = Fixture::new();
    let id = fixture.occupy(Alice, "");
    let (alice, bob) = (Alice.name(), Bob.name());
    let supervisor = parent_of(fixture.main_pid(id));
    let refusals = [
        (Root, format!("--user {bob}"), "the user has no running job"),
        (Root, format!("--user {bob} --job {id}"), "another user's"),
        (Root, "--user 'no one'".to_owned(), "no such user"),
        (Root, format!("--user {alice} --pid 1"), "belongs to the system"),
        (Root, format!("--user {alice} --pid 0"), "access denied"),
        (Root, format!("--user {alice} --pid {supervisor}"), "belongs to the system"),
        (Alice, format!("--user {alice}"), "only root"),
    ];
    for (user, options, complaint) in refusals {
        fixture.sh(user, &format!("jobfence adopt {options}; exit $?")).fails(1, complaint);
    }
    fixture.stop_daemon(SIGTERM);
    fixture
        .sh(Root, &format!("JOBFENCE_DAEMON_TIMEOUT=1 jobfence adopt --user {alice}; exit $?"))
        .fails(1, "cannot reach the daemon");
    fixture.sh(
        Root,
        &format!(
            "PAM_USER=root jobfence adopt && PAM_USER={bob} PAM_TYPE=close_session jobfence adopt"
        ),
    )
    .ok();
    fixture.start_daemon();
    fixture.release(id);
}
