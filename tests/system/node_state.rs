//! Drains, going down, queueing again, orphans, and adopting a login.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Bed, Report, RunExt, assert_has, is_alive, kill, parent_of, until};

tests![
    down_ends_the_jobs_and_outlasts_a_restart,
    a_job_that_asked_is_queued_again_but_not_for_ever,
    a_cancel_stands_even_if_the_node_then_fails,
    orphaned_cgroups_are_collected_and_strangers_spared,
    an_adopted_process_shares_the_jobs_limits_and_end,
    adopt_denies_whom_it_cannot_place,
];

fn down_ends_the_jobs_and_outlasts_a_restart() {
    let mut bed = Bed::new();
    let lost = bed.occupy(Alice, "");
    let kept =
        bed.start(Bob, "--requeue -- sh -c 'echo ready; [ $SLURM_RESTART_COUNT ] || sleep 600'");
    bed.sh(Root, "jobfence drain --down --reason smoke").ok();
    bed.wait(lost).assert_ended("NODE_FAIL", "the node was set down: smoke");
    until("the other waits", || bed.show(kept)["reason"] == "the node is drained: smoke");
    let drain = bed.node()["drain"].clone();
    bed.stop_daemon(SIGKILL);
    bed.start_daemon();
    assert_eq!(
        (bed.node().text("/state"), &bed.node()["drain"], drain.number("/by")),
        ("down", &drain, 0.0)
    );
    bed.sh(Root, "jobfence drain --reason 'no fire'").ok();
    assert_eq!(bed.node()["state"], "drained");
    bed.sh(Root, "jobfence resume").ok();
    assert_eq!(
        (bed.wait(kept).text("/state"), bed.show(kept).number("/attempt")),
        ("COMPLETED", 2.0)
    );
}

fn a_job_that_asked_is_queued_again_but_not_for_ever() {
    let bed = Bed::new();
    let id = bed.submit(
        Root,
        "--requeue --share-signals -- sh -c 'echo ${SLURM_RESTART_COUNT-0}; kill $PPID; sleep 600'",
    );
    bed.wait(id).assert_ended("NODE_FAIL", "supervisor got SIGTERM");
    assert_eq!(bed.output(id), "0\n1\n2\n3\n4\n5");
    bed.sh(Alice, "jobfence run --requeue true").fails(125, "cannot be queued again");
}

fn a_cancel_stands_even_if_the_node_then_fails() {
    let bed = Bed::new();
    let id = bed.start(Alice, "--requeue --kill-wait 9m -- probe stubborn");
    let supervisor = parent_of(bed.main_pid(id));
    bed.sh(Alice, &format!("jobfence cancel {id}")).ok();
    kill(supervisor, SIGKILL);
    assert_eq!((bed.wait(id).text("/state"), bed.show(id).number("/attempt")), ("NODE_FAIL", 1.0));
}

fn orphaned_cgroups_are_collected_and_strangers_spared() {
    let mut bed = Bed::new();
    bed.run(Alice, "true").0.ok();
    let running = bed.occupy(Alice, "");
    let jobs = bed.cgroup(running).parent().unwrap().to_owned();
    bed.stop_daemon(SIGTERM);
    let squat = |name: &str| {
        let line = "mkdir -p \"$0\" && echo $$ > \"$0/cgroup.procs\" && echo in && exec sleep 600";
        let squatter = bed.shell(Root, line).arg(jobs.join(name)).background();
        squatter.line();
        squatter
    };
    let [mut ours, mut hook, mut stranger] =
        ["job_1/work", "../hooks/for-1.7", "job_900"].map(squat);
    std::fs::create_dir(jobs.join("job_3")).unwrap();
    bed.start_daemon();
    assert!(!ours.wait().success() && !hook.wait().success());
    until("their cgroups are gone", || {
        !jobs.join("job_1").exists() && !jobs.join("../hooks/for-1.7").exists()
    });
    bed.run(Bob, "true").0.ok();
    assert!(!stranger.has_exited());
    drop(stranger);
    bed.release(running);
}

fn an_adopted_process_shares_the_jobs_limits_and_end() {
    let bed = Bed::new();
    let [older, newer] = [(); 2].map(|()| bed.occupy(Alice, "--cpus 1 --mem 32M"));
    let login = |options: &str| {
        let adopt = format!("PAM_USER={} jobfence adopt {options}", Alice.name());
        let line = format!(
            "PAM_TYPE=account {adopt} && PAM_TYPE=open_session {adopt} && grep ^0:: /proc/self/cgroup && read x"
        );
        bed.shell(Root, &line).background()
    };
    let (mut first, second) = (login(""), login(&format!("--job {older}")));
    assert_has(first.line(), &format!("/job_{newer}/work/step_extern"));
    assert_has(second.line(), &format!("/job_{older}/work/step_extern"));
    // As when a newer job starts between a login's two calls: it refuses, and the next is asked.
    let again = format!("jobfence adopt --user {} --pid {}", Alice.name(), second.pid());
    bed.sh(Root, &format!("{again} --job {newer}")).fails(1, "another job");
    assert_eq!(bed.sh(Root, &format!("{again} --json")).json()["id"], older);
    bed.release(newer);
    assert!(!first.wait().success() && is_alive(second.pid()));
    bed.release(older);
}

fn adopt_denies_whom_it_cannot_place() {
    let mut bed = Bed::new();
    let id = bed.occupy(Alice, "");
    let (alice, bob) = (Alice.name(), Bob.name());
    let supervisor = parent_of(bed.main_pid(id));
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
        bed.sh(user, &format!("jobfence adopt {options}; exit $?")).fails(1, complaint);
    }
    bed.stop_daemon(SIGTERM);
    bed.sh(Root, &format!("JOBFENCE_DAEMON_TIMEOUT=1 jobfence adopt --user {alice}; exit $?"))
        .fails(1, "cannot reach the daemon");
    bed.sh(
        Root,
        &format!(
            "PAM_USER=root jobfence adopt && PAM_USER={bob} PAM_TYPE=close_session jobfence adopt"
        ),
    )
    .ok();
    bed.start_daemon();
    bed.release(id);
}
