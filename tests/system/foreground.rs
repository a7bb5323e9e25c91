//! `run` in a pipeline, with and without a daemon.

use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, RunExt, assert_has, is_alive, read, until};

tests![
    further_descriptors_reach_the_command,
    streams_and_status_pass_through,
    a_closed_pipe_ends_the_job_quietly,
    a_job_that_closes_its_output_closes_the_pipe,
    signals_pass_through,
    a_stop_stops_the_job_too,
    losing_the_client_cancels_the_job,
    losing_a_waiting_client_frees_its_place,
    losing_a_steps_client_ends_that_step_only,
];

const RUNS: [&str; 2] = ["run", "run -q --standalone"];

fn streams_and_status_pass_through() {
    let fixture = Fixture::new();
    for run in RUNS {
        let input = "line\n".repeat(200_000);
        let ran = fixture
            .shell(Alice, &format!("jobfence {run} -- sh -c 'cat; echo aside >&2; exit 7'"))
            .feed(input.as_bytes());
        assert!(ran.out == input);
        assert_eq!((ran.err.as_str(), ran.status.code()), ("aside\n", Some(7)));
        // What the job does not read is still there for the next command.
        assert_eq!(
            fixture.shell(Alice, &format!("jobfence {run} true; cat")).feed(b"kept").ok(),
            "kept"
        );
        let killed = fixture.sh(Alice, &format!("exec jobfence {run} -- sh -c 'kill -SEGV $$'"));
        assert_eq!((killed.status.signal(), killed.err.as_str()), (Some(libc::SIGSEGV), ""));
    }
}

fn a_closed_pipe_ends_the_job_quietly() {
    let fixture = Fixture::new();
    for run in RUNS {
        let ran =
            fixture.sh(Alice, &format!("jobfence {run} yes | head -1; echo ${{PIPESTATUS[0]}}"));
        assert_eq!((ran.out.as_str(), ran.err.as_str()), ("y\n141\n", ""));
    }
}

fn a_job_that_closes_its_output_closes_the_pipe() {
    let fixture = Fixture::new();
    for run in RUNS {
        let mut client = fixture.spawn(Alice, &format!("{run} -- sh -c 'exec >&-; read x'"));
        assert_eq!(client.next_line(), None);
        client.send("");
        assert!(client.wait().success());
    }
}

fn signals_pass_through() {
    let fixture = Fixture::new();
    for run in RUNS {
        let script = r#"trap "echo caught" USR1; echo ready; while :; do read x; done"#;
        let mut client =
            fixture.spawn(Alice, &format!("{run} --report r.json -- sh -c '{script}'"));
        assert_eq!(client.line(), "ready");
        client.signal(Signal::SIGUSR1);
        assert_eq!(client.line(), "caught");
        client.signal(Signal::SIGTERM);
        assert_eq!(client.wait().signal(), Some(libc::SIGTERM));
        let report: serde_json::Value = fixture.file("r.json").parse().unwrap();
        report.assert_ended("CANCELLED", "interrupted by its user with SIGTERM");
    }
}

fn a_stop_stops_the_job_too() {
    let fixture = Fixture::new();
    // A group of its own, since the kernel ignores SIGTSTP in an orphaned one.
    let mut shell = fixture.shell(Alice, "exec jobfence run -- sh -c 'echo $$; read x'");
    let mut client = std::os::unix::process::CommandExt::process_group(&mut shell, 0).background();
    let pids = [client.line(), client.pid().to_string()];
    client.signal(Signal::SIGTSTP);
    until("both stop", || {
        pids.iter().all(|pid| read(format!("/proc/{pid}/status")).contains("State:\tT"))
    });
    client.signal(Signal::SIGCONT);
    client.send("");
    assert!(client.wait().success());
}

fn losing_the_client_cancels_the_job() {
    let fixture = Fixture::new();
    let client = fixture.spawn(Alice, "run -- sh -c 'echo ready; sleep 600'");
    client.line();
    client.signal(Signal::SIGKILL);
    fixture.wait(1).assert_ended("CANCELLED", "its client went away");
}

fn losing_a_waiting_client_frees_its_place() {
    let fixture = Fixture::new();
    let blocker = fixture.occupy(Bob, "--exclusive --mem 16M");
    let client = fixture.spawn(Alice, "run -- touch ran 2>&1");
    assert!(client.line().starts_with("jobfence: job 2 PENDING: the job waits for 1 CPU"));
    client.signal(Signal::SIGINT);
    fixture.wait(2).assert_ended("CANCELLED", "before it started");

    let mut client = fixture.spawn(Alice, "run -- touch ran 2>&1");
    client.line();
    fixture.sh(Root, "jobfence cancel 3").ok();
    assert_eq!(
        client.line(),
        "jobfence: job 3 CANCELLED: the job was cancelled by root before it started"
    );
    assert_eq!(client.wait().code(), Some(143));
    fixture.release(blocker);
    assert!(!fixture.work.join("ran").exists());
}

fn losing_a_steps_client_ends_that_step_only() {
    let fixture = Fixture::new();
    let id = fixture.occupy(Alice, "");
    let client = fixture.spawn(Alice, &format!("exec {id} -- sh -c 'echo $$; exec sleep 600'"));
    let pid = client.line();
    client.signal(Signal::SIGKILL);
    until("the step ends", || fixture.show(id)["steps"][1]["state"] == "CANCELLED");
    assert!(!is_alive(pid));

    let mut client =
        fixture.spawn(Alice, &format!("exec {id} -- sh -c 'echo ready; exec sleep 600' 2>&1"));
    client.line();
    fixture.release(id);
    assert_eq!(
        client.line(),
        "jobfence: step 1.2 CANCELLED: the step was killed when its job ended"
    );
    assert_eq!(client.wait().code(), Some(137));
}

fn further_descriptors_reach_the_command() {
    let fixture = Fixture::with_links("");
    let id = fixture.occupy(Alice, "--cpus 1");
    let exec = format!("jobfence exec {id} --");
    for client in ["jobfence run --", "jobfence run --standalone --", "srun", &exec] {
        assert_eq!(fixture.sh(Alice, &format!("{client} cat <(echo hi)")).ok(), "hi", "{client}");
        // These numbers are those of the launch's own descriptors, too.
        let opened: String = (3..30).map(|number| format!(" {number}>> out")).collect();
        let write = "bash -c 'for n in {3..29}; do echo $n >&$n; done'";
        fixture.sh(Alice, &format!("rm -f out; {client} {write} {opened}")).ok();
        assert_eq!(fixture.file("out").lines().count(), 27, "{client}");
        assert_has(
            fixture.sh(Alice, &format!("{client} ./missing {opened}")).err,
            "cannot run ./missing",
        );
    }
    let in_terminal = "SHELL=/bin/bash script -qec 'jobfence run cat <(echo hi)' /dev/null";
    assert_has(fixture.sh(Alice, in_terminal).ok(), "hi");
    let as_alice =
        format!("jobfence run --user {} -- sh -c 'cat <&7' 7< /etc/shadow", Alice.name());
    fixture.sh(crate::harness::User::Root, &as_alice).fails(2, "Bad file descriptor");
    fixture.release(id);
}
