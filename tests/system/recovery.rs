//! Jobs outlive the daemon, and nothing acknowledged is lost.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, RunExt, assert_has, is_alive, kill, parent_of, until};

tests![
    jobs_start_and_go_on_when_the_fork_server_is_lost,
    a_stuck_fork_server_is_replaced,
    a_failed_fork_is_the_jobs_reason,
    a_job_in_the_fork_server_outlives_the_units_stop,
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
    let mut fixture = Fixture::new();
    let running = fixture.occupy(Alice, "--exclusive");
    let waiting = fixture.submit(Bob, "-- true");
    for signal in [SIGKILL, SIGTERM] {
        fixture.stop_daemon(signal);
        fixture.start_daemon();
        assert_eq!(fixture.show(waiting)["state"], "PENDING");
    }
    fixture.release(running);
    fixture.wait(waiting).assert_ended("COMPLETED", "code 0");
}

fn limits_hold_and_outcomes_keep_while_the_daemon_is_down() {
    let mut fixture = Fixture::new();
    let script = "mkfifo -m 666 gate.1; echo ready; read x < gate.1; exec probe hog 200 60000";
    let hog = fixture.start(Alice, &format!("--mem 32M -- sh -c '{script}'"));
    let late = fixture.occupy(Alice, "");
    let supervisors = [hog, late].map(|id| parent_of(fixture.main_pid(id)));
    let limit = fixture.show(late).number("/usage/elapsed_seconds") + 3.0;
    fixture.sh(Alice, &format!("jobfence update {late} --time {limit:.0}s")).ok();
    fixture.stop_daemon(SIGKILL);
    fixture.open_gate(hog);
    until("both have ended", || !supervisors.into_iter().any(is_alive));
    fixture.start_daemon();
    fixture.show(hog).assert_ended("OUT_OF_MEMORY", "32 MiB");
    fixture.show(late).assert_ended("TIMEOUT", "time limit");
}

fn clients_ride_out_a_restart() {
    let mut fixture = Fixture::new();
    let mut running = fixture
        .spawn(Alice, "run --exclusive -- sh -c 'echo ready; read x; echo $x; read x; exit 5'");
    running.line();
    let mut queued = fixture.spawn(Bob, "run -- echo finally 2>&1");
    assert_has(queued.line(), "PENDING");
    let mut waiter = fixture.spawn(Alice, "submit --wait -- sh -c 'exit 6' 2>&1");
    assert_eq!(waiter.line(), "3");
    fixture.stop_daemon(SIGKILL);
    running.send("with no daemon");
    assert_eq!(running.line(), "with no daemon");
    fixture.start_daemon();
    running.send("");
    assert_eq!(
        [running.wait(), queued.wait(), waiter.wait()].map(|status| status.code()),
        [Some(5), Some(0), Some(6)]
    );
    assert_eq!(std::iter::from_fn(|| queued.next_line()).last().unwrap(), "finally");
}

fn a_killed_supervisor_means_node_fail_and_no_leftovers() {
    let fixture = Fixture::new();
    let neighbour = fixture.occupy(Bob, "");
    let mut client = fixture.spawn(Alice, "run -- sh -c 'setsid sleep 600 & echo $!; wait' 2>&1");
    let daemonized = client.line();
    kill(parent_of(fixture.main_pid(2)), SIGKILL);
    assert_has(client.line(), "job 2 NODE_FAIL");
    assert_eq!(client.wait().code(), Some(125));
    fixture.show(2).assert_ended("NODE_FAIL", "supervisor died");
    assert!(!is_alive(daemonized));
    fixture.release(neighbour);
}

fn a_supervisor_killed_while_the_daemon_is_down() {
    let mut fixture = Fixture::new();
    let id = fixture.occupy(Alice, "");
    let main = fixture.main_pid(id);
    fixture.stop_daemon(SIGKILL);
    kill(parent_of(main), SIGKILL);
    fixture.start_daemon();
    fixture.wait(id).assert_ended("NODE_FAIL", "supervisor died");
    assert!(!is_alive(main));
}

/// Makes the files look as they would had the daemon died just before it started the supervisor.
fn a_start_that_was_journalled_but_not_made_is_made() {
    for (rebooted, state, reason) in
        [(false, "COMPLETED", "code 0"), (true, "NODE_FAIL", "node went down")]
    {
        let mut fixture = Fixture::new();
        let id = fixture.start(Alice, "-- sh -c '[ -e again ] || { echo ready; exec sleep 600; }'");
        let (main, cgroup) = (fixture.main_pid(id), fixture.cgroup(id));
        fixture.stop_daemon(SIGKILL);
        kill(parent_of(main), SIGKILL);
        kill(main, SIGKILL);
        let erase = format!(
            "touch again; rm -f {:?}/running/*; find {cgroup:?} -type d -delete",
            fixture.state_dir()
        );
        until("its traces are gone", || fixture.sh(Root, &erase).status.success());
        if rebooted {
            let journal =
                rusqlite::Connection::open(fixture.state_dir().join("journal.db")).unwrap();
            journal
                .execute(
                    "UPDATE jobs SET placement = json_set(placement, '$.boot_id', 'earlier')",
                    [],
                )
                .unwrap();
        }
        fixture.start_daemon();
        fixture.wait(id).assert_ended(state, reason);
    }
}

fn a_job_that_no_longer_fits_does_not_block_the_queue() {
    let mut fixture = Fixture::new();
    fixture.sh(Root, "jobfence drain --reason shrinking").ok();
    let (large, small) = (
        fixture.submit(Alice, "--exclusive --mem 16M -- true"),
        fixture.submit(Alice, "--mem 16M -- true"),
    );
    let one_core = fixture.node().text("/numa_nodes/0/cores/0").to_owned();
    fixture.stop_daemon(SIGTERM);
    fixture.configure(&format!("[node]\ncpus = {one_core:?}"));
    fixture.start_daemon();
    fixture.sh(Root, "jobfence resume").ok();
    fixture.wait(large).assert_ended("NODE_FAIL", "the node has shrunk");
    fixture.wait(small).assert_ended("COMPLETED", "code 0");
}

fn a_second_daemon_is_refused() {
    let fixture = Fixture::new();
    let running = fixture.occupy(Alice, "");
    let with = |edit: &str| {
        fixture.sh(
            Root,
            &format!(
                "sed '{edit}' {:?} > ../other.toml; jobfence daemon --config ../other.toml",
                fixture.config
            ),
        )
    };
    with("s/api.sock/other.sock/").fails(1, "another daemon");
    with("s|/state\"|/other\"|").fails(1, "another daemon is listening");
    fixture.release(running);
}

fn an_idle_tree_is_rebuilt_and_removed() {
    let mut fixture = Fixture::new();
    let (_, report) = fixture.run(Alice, "true");
    let tree = std::path::Path::new(report.text("/allocation/cgroup")).ancestors().nth(2).unwrap();
    until("the tree is removed", || {
        fixture.sh(Root, &format!("find {tree:?} -type d -delete")).status.success()
    });
    fixture.run(Alice, "--cpus 1 -- true").0.ok();
    fixture.stop_daemon(SIGTERM);
    assert!(!tree.exists() && !fixture.socket.exists());
}

fn the_journal_is_private_and_keeps_to_its_retention() {
    let mut fixture = Fixture::with_config("[journal]\nkeep_jobs = 2");
    for _ in 0..5 {
        fixture.shell(Alice, "jobfence run true").env("TOKEN", "hunter2").run().ok();
    }
    until("old jobs go", || {
        fixture.sh(Alice, "jobfence list --all --json").json().as_array().unwrap().len() == 2
    });
    fixture.sh(Alice, "jobfence show 1").fails(1, "older than the journal keeps");
    fixture.sh(Alice, "jobfence events --after 0").fails(1, "can resume from cursors 5 to 15");
    assert_eq!(
        fixture.sh(Alice, &format!("find {:?} -mindepth 1 -readable", fixture.state_dir())).out,
        ""
    );
    fixture.stop_daemon(SIGTERM);
    assert_eq!(fixture.sh(Root, &format!("grep -rl hunter2 {:?}", fixture.state_dir())).out, "");
}

fn jobs_start_and_go_on_when_the_fork_server_is_lost() {
    let fixture = Fixture::new();
    let running = fixture.occupy(Alice, "--cpus 0.1");
    let fork_server = parent_of(parent_of(fixture.main_pid(running)));
    assert_eq!(parent_of(fork_server), fixture.daemon_pid());
    kill(fork_server, SIGSTOP);
    let caught = fixture.submit(Alice, "--cpus 0.1 true");
    until("it is handed over", || fixture.log().contains(&format!("started job={caught}")));
    kill(fork_server, SIGKILL);
    fixture.wait(caught).assert_ended("NODE_FAIL", "supervisor could not start");
    fixture.run(Alice, "--cpus 0.1 true").0.ok();
    fixture.release(running);
    until("it is reaped", || !std::path::Path::new(&format!("/proc/{fork_server}")).exists());
}

/// Stops the fork server, and submits a job that is caught in it.
fn catch_in_fork_server(fixture: &Fixture) -> (i64, u64) {
    let first = fixture.occupy(Alice, "--cpus 0.1");
    let fork_server = parent_of(parent_of(fixture.main_pid(first)));
    fixture.release(first);
    kill(fork_server, SIGSTOP);
    let caught = fixture.submit(Alice, "--cpus 0.1 echo ran");
    until("it is handed over", || fixture.log().contains(&format!("started job={caught}")));
    (fork_server, caught)
}

fn a_stuck_fork_server_is_replaced() {
    let fixture = Fixture::new();
    let (fork_server, caught) = catch_in_fork_server(&fixture);
    fixture.wait(caught).assert_ended("NODE_FAIL", "forks supervisors was stuck for 30s");
    until("it is gone", || !is_alive(fork_server));
    fixture.run(Alice, "--cpus 0.1 true").0.ok();
}

fn a_failed_fork_is_the_jobs_reason() {
    let fixture = Fixture::with_hooks(&[("epilog", "log $SLURM_JOB_ID")], "");
    let (fork_server, caught) = catch_in_fork_server(&fixture);
    let supervisors = fixture.cgroup(1).ancestors().nth(3).unwrap().join("supervisors");
    until("their cgroup is removed", || std::fs::remove_dir(&supervisors).is_ok());
    kill(fork_server, SIGCONT);
    fixture.wait(caught).assert_ended("NODE_FAIL", "could not start: cannot fork into");
    assert_eq!(fixture.file("log"), "1", "no Prolog ran, so no Epilog is due");
    fixture.run(Alice, "--cpus 0.1 true").0.ok();
}

fn a_job_in_the_fork_server_outlives_the_units_stop() {
    let mut fixture = Fixture::new();
    let (fork_server, caught) = catch_in_fork_server(&fixture);
    kill(fork_server, SIGTERM);
    fixture.stop_daemon(SIGTERM);
    kill(fork_server, SIGCONT);
    until("the job has run", || fixture.output(caught) == "ran");
    until("the fork server is gone", || !is_alive(fork_server));
    fixture.start_daemon();
    fixture.wait(caught).assert_ended("COMPLETED", "code 0");
}
