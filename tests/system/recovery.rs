//! Jobs outlive the daemon, and nothing acknowledged is lost.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Bed, Report, RunExt, assert_has, is_alive, kill, parent_of, until};

tests![
    jobs_start_and_go_on_when_the_nursery_is_lost,
    a_stuck_nursery_is_replaced,
    a_failed_fork_is_the_jobs_reason,
    a_job_in_the_nursery_outlives_the_units_stop,
    jobs_and_their_resources_outlive_the_daemon,
    limits_hold_and_outcomes_keep_while_the_daemon_is_down,
    clients_ride_out_a_restart,
    a_killed_supervisor_means_node_fail_and_no_leftovers,
    a_supervisor_killed_while_the_daemon_is_down,
    a_start_that_was_journalled_but_not_made_is_made,
    a_job_that_no_longer_fits_does_not_block_the_queue,
    a_second_daemon_is_refused,
    an_idle_tree_is_rebuilt_and_removed,
    the_journal_is_private_and_keeps_to_its_retention,
];

fn jobs_and_their_resources_outlive_the_daemon() {
    let mut bed = Bed::new();
    let running = bed.occupy(Alice, "--exclusive");
    let waiting = bed.submit(Bob, "-- true");
    for signal in [SIGKILL, SIGTERM] {
        bed.stop_daemon(signal);
        bed.start_daemon();
        assert_eq!(bed.show(waiting)["state"], "PENDING");
    }
    bed.release(running);
    bed.wait(waiting).assert_ended("COMPLETED", "code 0");
}

fn limits_hold_and_outcomes_keep_while_the_daemon_is_down() {
    let mut bed = Bed::new();
    let script = "mkfifo -m 666 gate.1; echo ready; read x < gate.1; exec probe hog 200 60000";
    let hog = bed.start(Alice, &format!("--mem 32M -- sh -c '{script}'"));
    let late = bed.occupy(Alice, "");
    let supervisors = [hog, late].map(|id| parent_of(bed.main_pid(id)));
    let limit = bed.show(late).number("/usage/elapsed_seconds") + 3.0;
    bed.sh(Alice, &format!("jobfence update {late} --time {limit:.0}s")).ok();
    bed.stop_daemon(SIGKILL);
    bed.open_gate(hog);
    until("both have ended", || !supervisors.into_iter().any(is_alive));
    bed.start_daemon();
    bed.show(hog).assert_ended("OUT_OF_MEMORY", "32 MiB");
    bed.show(late).assert_ended("TIMEOUT", "time limit");
}

fn clients_ride_out_a_restart() {
    let mut bed = Bed::new();
    let mut running =
        bed.spawn(Alice, "run --exclusive -- sh -c 'echo ready; read x; echo $x; read x; exit 5'");
    running.line();
    let mut queued = bed.spawn(Bob, "run -- echo finally 2>&1");
    assert_has(queued.line(), "PENDING");
    let mut waiter = bed.spawn(Alice, "submit --wait -- sh -c 'exit 6' 2>&1");
    assert_eq!(waiter.line(), "3");
    bed.stop_daemon(SIGKILL);
    running.send("with no daemon");
    assert_eq!(running.line(), "with no daemon");
    bed.start_daemon();
    running.send("");
    assert_eq!(
        [running.wait(), queued.wait(), waiter.wait()].map(|status| status.code()),
        [Some(5), Some(0), Some(6)]
    );
    assert_eq!(std::iter::from_fn(|| queued.next_line()).last().unwrap(), "finally");
}

fn a_killed_supervisor_means_node_fail_and_no_leftovers() {
    let bed = Bed::new();
    let neighbour = bed.occupy(Bob, "");
    let mut client = bed.spawn(Alice, "run -- sh -c 'setsid sleep 600 & echo $!; wait' 2>&1");
    let daemonized = client.line();
    kill(parent_of(bed.main_pid(2)), SIGKILL);
    assert_has(client.line(), "job 2 NODE_FAIL");
    assert_eq!(client.wait().code(), Some(125));
    bed.show(2).assert_ended("NODE_FAIL", "supervisor died");
    assert!(!is_alive(daemonized));
    bed.release(neighbour);
}

fn a_supervisor_killed_while_the_daemon_is_down() {
    let mut bed = Bed::new();
    let id = bed.occupy(Alice, "");
    let main = bed.main_pid(id);
    bed.stop_daemon(SIGKILL);
    kill(parent_of(main), SIGKILL);
    bed.start_daemon();
    bed.wait(id).assert_ended("NODE_FAIL", "supervisor died");
    assert!(!is_alive(main));
}

/// Makes the files look as they would had the daemon died just before it started the supervisor.
fn a_start_that_was_journalled_but_not_made_is_made() {
    for (rebooted, state, reason) in
        [(false, "COMPLETED", "code 0"), (true, "NODE_FAIL", "node went down")]
    {
        let mut bed = Bed::new();
        let id = bed.start(Alice, "-- sh -c '[ -e again ] || { echo ready; exec sleep 600; }'");
        let (main, cgroup) = (bed.main_pid(id), bed.cgroup(id));
        bed.stop_daemon(SIGKILL);
        kill(parent_of(main), SIGKILL);
        kill(main, SIGKILL);
        let erase = format!(
            "touch again; rm -f {:?}/running/*; find {cgroup:?} -type d -delete",
            bed.state_dir()
        );
        until("its traces are gone", || bed.sh(Root, &erase).status.success());
        if rebooted {
            let journal = rusqlite::Connection::open(bed.state_dir().join("journal.db")).unwrap();
            journal
                .execute(
                    "UPDATE jobs SET placement = json_set(placement, '$.boot_id', 'earlier')",
                    [],
                )
                .unwrap();
        }
        bed.start_daemon();
        bed.wait(id).assert_ended(state, reason);
    }
}

fn a_job_that_no_longer_fits_does_not_block_the_queue() {
    let mut bed = Bed::new();
    bed.sh(Root, "jobfence drain --reason shrinking").ok();
    let (large, small) = (
        bed.submit(Alice, "--exclusive --mem 16M -- true"),
        bed.submit(Alice, "--mem 16M -- true"),
    );
    let one_core = bed.node().text("/numa_nodes/0/cores/0").to_owned();
    bed.stop_daemon(SIGTERM);
    bed.configure(&format!("[node]\ncpus = {one_core:?}"));
    bed.start_daemon();
    bed.sh(Root, "jobfence resume").ok();
    bed.wait(large).assert_ended("NODE_FAIL", "the node has shrunk");
    bed.wait(small).assert_ended("COMPLETED", "code 0");
}

fn a_second_daemon_is_refused() {
    let bed = Bed::new();
    let running = bed.occupy(Alice, "");
    let with = |edit: &str| {
        bed.sh(
            Root,
            &format!(
                "sed '{edit}' {:?} > ../other.toml; jobfence daemon --config ../other.toml",
                bed.config
            ),
        )
    };
    with("s/api.sock/other.sock/").fails(1, "another daemon");
    with("s|/state\"|/other\"|").fails(1, "another daemon is listening");
    bed.release(running);
}

fn an_idle_tree_is_rebuilt_and_removed() {
    let mut bed = Bed::new();
    let (_, report) = bed.run(Alice, "true");
    let tree = std::path::Path::new(report.text("/allocation/cgroup")).ancestors().nth(2).unwrap();
    until("the tree is removed", || {
        bed.sh(Root, &format!("find {tree:?} -type d -delete")).status.success()
    });
    bed.run(Alice, "--cpus 1 -- true").0.ok();
    bed.stop_daemon(SIGTERM);
    assert!(!tree.exists() && !bed.socket.exists());
}

fn the_journal_is_private_and_keeps_to_its_retention() {
    let mut bed = Bed::with_config("[journal]\nkeep_jobs = 2");
    for _ in 0..5 {
        bed.shell(Alice, "jobfence run true").env("TOKEN", "hunter2").run().ok();
    }
    until("old jobs go", || {
        bed.sh(Alice, "jobfence list --all --json").json().as_array().unwrap().len() == 2
    });
    bed.sh(Alice, "jobfence show 1").fails(1, "older than the journal keeps");
    bed.sh(Alice, "jobfence events --after 0").fails(1, "can resume from cursors 5 to 15");
    assert_eq!(bed.sh(Alice, &format!("find {:?} -mindepth 1 -readable", bed.state_dir())).out, "");
    bed.stop_daemon(SIGTERM);
    assert_eq!(bed.sh(Root, &format!("grep -rl hunter2 {:?}", bed.state_dir())).out, "");
}

fn jobs_start_and_go_on_when_the_nursery_is_lost() {
    let bed = Bed::new();
    let running = bed.occupy(Alice, "--cpus 0.1");
    let nursery = parent_of(parent_of(bed.main_pid(running)));
    assert_eq!(parent_of(nursery), bed.daemon_pid());
    kill(nursery, SIGSTOP);
    let caught = bed.submit(Alice, "--cpus 0.1 true");
    until("it is handed over", || bed.log().contains(&format!("started job={caught}")));
    kill(nursery, SIGKILL);
    bed.wait(caught).assert_ended("NODE_FAIL", "supervisor could not start");
    bed.run(Alice, "--cpus 0.1 true").0.ok();
    bed.release(running);
    until("it is reaped", || !std::path::Path::new(&format!("/proc/{nursery}")).exists());
}

/// Stops the nursery, and submits a job that is caught in it.
fn catch_in_nursery(bed: &Bed) -> (i64, u64) {
    let first = bed.occupy(Alice, "--cpus 0.1");
    let nursery = parent_of(parent_of(bed.main_pid(first)));
    bed.release(first);
    kill(nursery, SIGSTOP);
    let caught = bed.submit(Alice, "--cpus 0.1 echo ran");
    until("it is handed over", || bed.log().contains(&format!("started job={caught}")));
    (nursery, caught)
}

fn a_stuck_nursery_is_replaced() {
    let bed = Bed::new();
    let (nursery, caught) = catch_in_nursery(&bed);
    bed.wait(caught).assert_ended("NODE_FAIL", "forks supervisors was stuck for 30s");
    until("it is gone", || !is_alive(nursery));
    bed.run(Alice, "--cpus 0.1 true").0.ok();
}

fn a_failed_fork_is_the_jobs_reason() {
    let bed = Bed::with_hooks(&[("epilog", "log $SLURM_JOB_ID")], "");
    let (nursery, caught) = catch_in_nursery(&bed);
    let supervisors = bed.cgroup(1).ancestors().nth(3).unwrap().join("supervisors");
    until("their cgroup is removed", || std::fs::remove_dir(&supervisors).is_ok());
    kill(nursery, SIGCONT);
    bed.wait(caught).assert_ended("NODE_FAIL", "could not start: cannot fork into");
    assert_eq!(bed.file("log"), "1", "no Prolog ran, so no Epilog is due");
    bed.run(Alice, "--cpus 0.1 true").0.ok();
}

fn a_job_in_the_nursery_outlives_the_units_stop() {
    let mut bed = Bed::new();
    let (nursery, caught) = catch_in_nursery(&bed);
    kill(nursery, SIGTERM);
    bed.stop_daemon(SIGTERM);
    kill(nursery, SIGCONT);
    until("the job has run", || bed.output(caught) == "ran");
    until("the nursery is gone", || !is_alive(nursery));
    bed.start_daemon();
    bed.wait(caught).assert_ended("COMPLETED", "code 0");
}
