//! Commands wait through a restart of the daemon, and what they ask for happens once.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Ran, Report, RunExt, Screen, assert_has, read, until};

tests![
    every_step_of_a_loop_runs_once_through_restarts,
    a_jobs_commands_wait_for_the_daemon,
    a_submission_whose_answer_is_lost_makes_one_job,
    a_signal_whose_answer_is_lost_is_sent_once,
    a_requeue_whose_answer_is_lost_spares_the_next_attempt,
    a_change_whose_answer_is_lost_is_made_once_and_succeeds,
    a_step_that_the_daemon_dropped_is_asked_for_again,
    a_terminal_is_told_of_the_wait_and_its_limit,
];

/// Where in a request the daemon seems to die.
#[derive(Clone, Copy)]
enum Cut {
    BeforeTheAnswer,
    AfterTheUpgrade,
}

/// Runs a line against a proxy that cuts the first request for a change. The proxy calls `meanwhile`
/// before it hangs up, and then leads to the daemon itself.
fn with_cut(fixture: &Fixture, cut: Cut, line: &str, meanwhile: impl FnOnce()) -> Ran {
    let path = fixture.beside("proxy.sock");
    let listener = UnixListener::bind(&path).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let mut command = fixture.shell(Alice, line);
    command.env("JOBFENCE_SOCKET", &path);
    let running = std::thread::spawn(move || command.run());
    let client = loop {
        let mut accepted = None;
        until("the command connects", || {
            accepted = listener.accept().ok();
            accepted.is_some() || running.is_finished()
        });
        let Some((mut client, _)) = accepted else { panic!("{:#?}", running.join()) };
        let request = read_request(&client);
        match cut {
            _ if request.starts_with(b"GET") => {
                client.write_all(&forward(fixture, &request)).unwrap()
            }
            Cut::BeforeTheAnswer => {
                assert_has(String::from_utf8_lossy(&forward(fixture, &request)), "HTTP/1.0 20");
                break client;
            }
            Cut::AfterTheUpgrade => {
                client.write_all(b"HTTP/1.1 101 Switching Protocols\r\n\r\n").unwrap();
                break client;
            }
        }
    };
    meanwhile();
    fs::remove_file(&path).unwrap();
    symlink(&fixture.socket, &path).unwrap();
    drop(client);
    let ran = running.join().unwrap();
    fs::remove_file(&path).unwrap();
    ran
}

fn read_request(client: &UnixStream) -> Vec<u8> {
    let (mut reader, mut head) = (BufReader::new(client), String::new());
    while !head.ends_with("\r\n\r\n") {
        assert!(reader.read_line(&mut head).unwrap() > 0, "{head}");
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = vec![0; length.parse().unwrap()];
    reader.read_exact(&mut body).unwrap();
    [head.into_bytes(), body].concat()
}

/// Through a process of Alice's, since the daemon knows a caller by its credentials.
fn forward(fixture: &Fixture, request: &[u8]) -> Vec<u8> {
    let relay = r#"perl -MIO::Socket::UNIX -e '$s = IO::Socket::UNIX->new($ENV{JOBFENCE_SOCKET});
        undef $/; print $s <STDIN>; $s->flush; print <$s>'"#;
    fixture.shell(Alice, relay).feed(request).out.into_bytes()
}

fn every_step_of_a_loop_runs_once_through_restarts() {
    let mut fixture = Fixture::with_links("");
    let script = r#"for i in $(seq 30); do srun sh -c "echo $i >> folds; sleep .02"; done"#;
    fixture.sh(Alice, &format!("sbatch --wrap '{script}'")).ok();
    for (steps, signal) in [(3, SIGTERM), (10, SIGKILL), (17, SIGTERM), (24, SIGKILL)] {
        until("further steps have run", || {
            fixture.file("folds").lines().count() >= steps || !fixture.show(1)["ended_at"].is_null()
        });
        fixture.stop_daemon(signal);
        fixture.start_daemon();
    }
    fixture.wait(1).assert_ended("COMPLETED", "code 0");
    assert_eq!(fixture.file("folds"), fixture.sh(Alice, "seq 30").ok());
    assert_eq!(fixture.file("slurm-1.out"), "");
}

fn a_jobs_commands_wait_for_the_daemon() {
    let commands = [
        "srun echo step",
        "jobfence exec 1 -- echo exec",
        "sbatch --parsable --hold --wrap true",
        "squeue -h -j 1 -o %T",
        "sacct -n -P -X -j 1 -o state",
        "sinfo -h -o %R",
        "scontrol update JobId=1 Comment=seen",
        "scancel --name nobodys",
    ];
    for signal in [SIGTERM, SIGKILL] {
        let mut fixture = Fixture::with_links("");
        let started = commands
            .iter()
            .enumerate()
            .map(|(number, command)| format!("{command} > out.{number} 2>&1 & echo $! >> pids\n"));
        let script = format!(
            "mkfifo -m 666 gate.1; echo ready; read x < gate.1\n{}\
             for pid in $(cat pids); do wait $pid || exit 1; done",
            started.collect::<String>()
        );
        fs::write(fixture.work.join("job.sh"), script).unwrap();
        // The job must learn of its daemon from the daemon, and not from whoever submits it.
        fixture.start(Alice, "--export PATH -- sh job.sh");
        fixture.stop_daemon(signal);
        fixture.open_gate(1);
        until("each has found no daemon", || {
            let has_tried = |pid: &&str| {
                let status = read(format!("/proc/{pid}/status"));
                let sleeps =
                    status.lines().find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"));
                sleeps.is_none_or(|count| count.trim().parse::<u32>().unwrap() > 8)
            };
            fixture.file("pids").lines().filter(has_tried).count() == commands.len()
        });
        fixture.start_daemon();
        let job = fixture.wait(1);
        assert_eq!(fixture.sh(Alice, "cat out.* | xargs").ok(), "step exec 2 RUNNING RUNNING main");
        job.assert_ended("COMPLETED", "code 0");
        assert_eq!(job["queue"]["comment"], "seen");
    }
}

fn a_submission_whose_answer_is_lost_makes_one_job() {
    let fixture = Fixture::with_links("");
    let lines = [
        ("sbatch --wait --parsable --wrap 'echo a >> runs'", "1"),
        ("jobfence submit --wait -- sh -c 'echo b >> runs'", "2"),
        ("srun sh -c 'echo c >> runs; echo $SLURM_JOB_ID'", "3"),
        ("sbatch --wait --parsable --array 1-2 --wrap 'echo d >> runs'", "4"),
    ];
    for (line, id) in lines {
        assert_eq!(with_cut(&fixture, Cut::BeforeTheAnswer, line, || ()).ok(), id);
    }
    assert_eq!(fixture.file("runs"), "a\nb\nc\nd\nd");
    assert_eq!(fixture.sh(Alice, "jobfence list --all --tasks | sed 1d | wc -l").ok(), "5");
}

fn a_signal_whose_answer_is_lost_is_sent_once() {
    let fixture = Fixture::with_links("");
    let script = "trap \"echo USR1\" USR1; trap \"exit 0\" USR2; echo ready; while :; do sleep .05; done 2>&-";
    let id = fixture.start(Alice, &format!("-- sh -c '{script}'"));
    for (line, count) in [("jobfence signal 1 USR1", 1), ("scancel -b -s USR1 1", 2)] {
        let is_heard = || fixture.output(id).matches("USR1").count() >= count;
        with_cut(&fixture, Cut::BeforeTheAnswer, line, || until("it is heard", is_heard)).ok();
    }
    // The repeat finds the job ended by the first, which is no failure.
    with_cut(&fixture, Cut::BeforeTheAnswer, "jobfence signal 1 USR2", || drop(fixture.wait(id)))
        .ok();
    assert_eq!(fixture.output(id), "ready\nUSR1\nUSR1");
}

fn a_requeue_whose_answer_is_lost_spares_the_next_attempt() {
    let fixture = Fixture::with_links("");
    let id = fixture.start(Alice, "-- sh -c 'echo run >> runs; echo ready; exec sleep 600'");
    let runs_again = || until("it runs again", || fixture.file("runs") == "run\nrun");
    with_cut(&fixture, Cut::BeforeTheAnswer, "scontrol requeue 1", runs_again).ok();
    let job = fixture.show(id);
    assert_eq!((job.text("/state"), job.number("/attempt")), ("RUNNING", 2.0));
}

fn a_change_whose_answer_is_lost_is_made_once_and_succeeds() {
    let fixture = Fixture::with_links("");
    let id = fixture.submit(Alice, "--hold --time 10 -- true");
    let cut =
        |line, meanwhile: &dyn Fn()| with_cut(&fixture, Cut::BeforeTheAnswer, line, meanwhile);
    cut("scontrol update JobId=1 TimeLimit-=2", &|| ()).ok();
    assert_eq!(fixture.show(id).number("/requested/time_limit_seconds"), 480.0);
    // Each lets its job run, so that the repeat finds it ended.
    cut("jobfence release 1", &|| drop(fixture.wait(id))).ok();
    let late = fixture.submit(Alice, "--begin now+1hour -- true");
    cut("scontrol update JobId=2 StartTime=now", &|| drop(fixture.wait(late))).ok();
    // A new request is not taken for a repeat.
    fixture.sh(Alice, "jobfence release 1").fails(1, "not held");
}

fn a_step_that_the_daemon_dropped_is_asked_for_again() {
    let fixture = Fixture::with_links("");
    let id = fixture.occupy(Alice, "");
    for line in ["srun --jobid 1 sh -c 'echo a >> runs'", "jobfence exec 1 sh -c 'echo b >> runs'"]
    {
        with_cut(&fixture, Cut::AfterTheUpgrade, line, || ()).ok();
    }
    assert_eq!(fixture.file("runs"), "a\nb");
    with_cut(&fixture, Cut::AfterTheUpgrade, "jobfence exec 1 true", || fixture.release(id))
        .fails(125, "job 1 ended before the step could start");
}

fn a_terminal_is_told_of_the_wait_and_its_limit() {
    let mut fixture = Fixture::with_links("");
    let mut screen = Screen::open(&fixture);
    screen.press("PS1='job$((1))> ' jobfence run -- sh -i\n", "job1> ");
    fixture.stop_daemon(SIGTERM);
    screen.press("JOBFENCE_DAEMON_TIMEOUT=2 squeue\n", "squeue: waiting for the daemon at");
    assert_has(screen.press("", "gave up after 2s"), "for up to 2s");
    screen.press("", "job1> ");
    screen.press("srun expr 6 \\* 7\n", "for up to 5m");
    fixture.start_daemon();
    // Keys that are typed before the prompt would go to the step.
    assert_has(screen.press("", "job1> "), "42");
    screen.press("exit\n", "prompt> ");

    // Outside a job the daemon may never have run, so the wait is short.
    fixture.stop_daemon(SIGTERM);
    screen.press("jobfence list\n", "for up to 10s");
    fixture.start_daemon();
    screen.press("", "STATE");
    fixture
        .sh(Root, "JOBFENCE_DAEMON_TIMEOUT=soon jobfence list")
        .fails(1, "JOBFENCE_DAEMON_TIMEOUT");
}
