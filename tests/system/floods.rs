//! One user's excess is refused, and another's job runs meanwhile.

use serde_json::json;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Background, Fixture, Report, RunExt, assert_has, until};

tests![
    costly_requests_within_the_rate_are_refused,
    a_reconnect_loop_locks_nobody_out,
    unread_event_streams_hold_up_no_job,
    a_client_that_never_reads_holds_up_its_own_job_only,
];

fn request(line: &str, body: &str) -> String {
    format!("{line} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

/// Bob's, until it is dropped.
fn flood(fixture: &Fixture, connections: u32, request: &str) -> Background {
    std::fs::write(fixture.work.join("request"), request).unwrap();
    fixture
        .shell(Bob, &format!("exec probe flood $JOBFENCE_SOCKET {connections} < request"))
        .background()
}

/// The daemon must be able to get over a quarter of a processor, or nobody can pass the share.
fn costly_requests_within_the_rate_are_refused() {
    let large = json!({"command": vec![""; 1_300_000]});
    let requests = [
        request("GET /v1/reports?all=true", ""),
        request("POST /v1/jobs?dry_run=true", &large.to_string()),
    ];
    for costly in requests {
        let mut fixture = Fixture::without_daemon();
        fixture.configure("api.requests_per_second = 1000000");
        fixture.wrapper = "nice -n -15";
        fixture.start_daemon();
        fixture.submit(Root, "--hold --array 0-199 true");
        let _cancel = fixture.undo("jobfence cancel 1");
        let _flood = flood(&fixture, 8, &costly);
        let mut answer = String::new();
        until("he is refused", || {
            let cheap = request("GET /v1/queue", "");
            answer = fixture.shell(Bob, "probe talk $JOBFENCE_SOCKET").feed(cheap.as_bytes()).ok();
            answer.contains(" 429 ")
        });
        assert_has(answer, "more than your share of the daemon's time");
        fixture.run(Alice, "true").0.ok();
    }
}

fn a_reconnect_loop_locks_nobody_out() {
    let fixture = Fixture::with_config("api.connections_per_user = 4");
    let storm = fixture.shell(Bob, "exec probe redial $JOBFENCE_SOCKET").background();
    storm.line();
    fixture.sh(Alice, "for try in 1 2 3 4 5; do jobfence node || exit; done").ok();
    fixture.run(Alice, "true").0.ok();
}

fn unread_event_streams_hold_up_no_job() {
    let fixture = Fixture::new();
    let follow = request("GET /v1/events", "");
    let mut talk = fixture.shell(Bob, "for i in 1 2 3 4; do
            printf %s \"$R\" | probe talk $JOBFENCE_SOCKET | { grep -qm1 ^id: && echo ready; read x <&3; } &
        done 3<&0; wait");
    let deaf = talk.env("R", follow).background();
    (0..4).for_each(|_| assert_eq!(deaf.line(), "ready"));
    // Far more than a socket, a pipe and the live feed hold together.
    let array = fixture.submit(Root, &format!("--user {} --hold --array 0-1499 true", Bob.name()));
    let reader = fixture.spawn(Alice, "events --after 0 --json");
    let id = fixture.submit(Alice, "true");
    fixture.wait(id).assert_ended("COMPLETED", "code 0");
    assert_has(reader.line(), &format!("\"id\":{id},"));
    fixture.sh(Root, &format!("jobfence cancel {array}")).ok();
}

fn a_client_that_never_reads_holds_up_its_own_job_only() {
    let fixture = Fixture::new();
    let line = "mkfifo unread; exec jobfence run --cpus 0.5 -- sh -c 'touch began; yes' 1<> unread";
    let client = fixture.shell(Bob, line).background();
    until("it writes", || fixture.work.join("began").exists());
    // Now it reads nothing from its supervisor either.
    client.signal(nix::sys::signal::Signal::SIGSTOP);
    fixture.run(Alice, "true").0.ok();
    fixture.sh(Root, "jobfence update 1 --time 1s").ok();
    fixture.wait(1).assert_ended("TIMEOUT", "time limit");
}
