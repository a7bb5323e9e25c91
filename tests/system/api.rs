//! The HTTP API, spoken by hand as each user.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::User::{self, Alice, Bob, Root};
use crate::harness::{Background, Fixture, Report, RunExt, assert_has, until};

tests![
    a_bare_spec_runs_as_the_caller,
    users_reach_their_own_jobs_only,
    one_key_gives_one_job,
    the_stream_resumes_without_a_gap_across_a_restart,
    bad_requests_get_an_error_of_one_shape,
    one_users_flood_is_refused_and_delays_no_other,
    the_published_document_is_the_served_one,
];

fn request(line: &str, headers: &str, body: &str) -> String {
    format!("{line} HTTP/1.0\r\n{headers}content-length: {}\r\n\r\n{body}", body.len())
}

fn exchange(fixture: &Fixture, user: User, request: &str) -> (u16, Value) {
    let answer = fixture.shell(user, "probe talk $JOBFENCE_SOCKET").feed(request.as_bytes()).ok();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap_or_else(|| panic!("{answer}"));
    (head[9..12].parse().unwrap(), body.parse().unwrap_or_else(|_| panic!("{answer}")))
}

fn call(fixture: &Fixture, user: User, line: &str, body: &str) -> (u16, Value) {
    exchange(fixture, user, &request(line, "", body))
}

fn follow(fixture: &Fixture, user: User, query: &str, headers: &str) -> Background {
    let text = request(&format!("GET /v1/events{query}"), headers, "");
    let stream = fixture
        .shell(user, "exec probe talk $JOBFENCE_SOCKET < <(printf %s \"$R\")")
        .env("R", text)
        .background();
    while !stream.line().starts_with("id:") {}
    stream
}

/// The cursor, job and state of the next event.
fn next_event(stream: &Background) -> (u64, u64, String) {
    loop {
        if let Some(data) = stream.line().strip_prefix("data:") {
            let event: Value = data.parse().unwrap();
            return (
                event["cursor"].as_u64().unwrap(),
                event["job"]["id"].as_u64().unwrap(),
                event.text("/verdict/state").to_owned(),
            );
        }
    }
}

fn a_bare_spec_runs_as_the_caller() {
    let fixture = Fixture::new();
    let spec = json!({"command": ["sh", "-c", "id -u; umask; ulimit -Sn"], "chdir": fixture.work, "mem": "32M"});
    let (status, job) = call(&fixture, Alice, "POST /v1/jobs", &spec.to_string());
    assert_eq!((status, job.number("/id")), (201, 1.0));
    fixture.wait(1).assert_ended("COMPLETED", "code 0");
    assert_eq!(fixture.output(1), format!("{}\n0022\n1024", Alice.account().uid));
}

fn users_reach_their_own_jobs_only() {
    let fixture = Fixture::new();
    let spy = follow(&fixture, Bob, "", "");
    std::fs::write(fixture.work.join("job"), "#!/bin/sh\necho ready; sleep 600 # hush-script")
        .unwrap();
    let id = fixture.start(Alice, "--env TOKEN=hush-env --script job -- hush-argument");
    for action in ["cancel", "signal", "suspend", "resume", "attach", "steps"] {
        assert_eq!(
            call(&fixture, Bob, &format!("POST /v1/jobs/{id}/{action}"), r#"{"signal": 9}"#).0,
            403,
            "{action}"
        );
    }
    for line in
        ["GET /v1/jobs/1", "PATCH /v1/jobs/1", "POST /v1/node/drain", "POST /v1/node/resume"]
    {
        assert_eq!(call(&fixture, Bob, line, r#"{"time": "1s"}"#).0, 403, "{line}");
    }
    assert_eq!(
        call(
            &fixture,
            Bob,
            "POST /v1/jobs",
            &json!({"command": ["true"], "user": Alice.name()}).to_string()
        )
        .0,
        403
    );
    let (_, list) = call(&fixture, Bob, "GET /v1/jobs?all=true", "");
    assert_eq!(list.text("/jobs/0/state"), "RUNNING");
    assert!(!list.to_string().contains("hush") && !fixture.log().contains("hush"));

    assert_eq!(call(&fixture, Root, "POST /v1/jobs/1/cancel", "").0, 200);
    fixture.wait(id);
    fixture.submit(Bob, "true");
    assert_eq!(next_event(&spy).1, 2);
}

fn one_key_gives_one_job() {
    let mut fixture = Fixture::new();
    let submit = "jobfence submit --key nightly -- sh -c 'echo once >> ran'";
    assert_eq!(
        fixture.sh(Alice, &format!("for i in 1 2 3 4; do TRY=$i {submit} & done; wait")).ok(),
        "1\n1\n1\n1"
    );
    fixture.wait(1);
    fixture.stop_daemon(Signal::SIGKILL);
    fixture.start_daemon();
    assert_eq!((fixture.sh(Alice, submit).ok(), fixture.file("ran")), ("1".into(), "once".into()));
    fixture
        .sh(Alice, "jobfence submit --key nightly true")
        .fails(1, "belongs to job 1, which has another spec");
    let spec = r#"{"command": ["true"], "key": "nightly", "chdir": "/", "output": "/dev/null"}"#;
    let answers = [(); 2]
        .map(|()| call(&fixture, Bob, "POST /v1/jobs", spec))
        .map(|(status, job)| (status, job.number("/id")));
    assert_eq!(answers, [(201, 2.0), (200, 2.0)]);
}

fn the_stream_resumes_without_a_gap_across_a_restart() {
    let mut fixture = Fixture::new();
    let stream = follow(&fixture, Alice, "", "");
    let cli = fixture.spawn(Alice, "events --after 0 --json");
    let id = fixture.occupy(Alice, "");
    assert_eq!(next_event(&stream), (1, id, "PENDING".into()));
    let cursor = || cli.line().parse::<Value>().unwrap().number("/cursor");
    assert_eq!(cursor(), 1.0);
    fixture.stop_daemon(Signal::SIGKILL);
    fixture.start_daemon();
    fixture.release(id);
    let stream = follow(&fixture, Alice, "?after=0", "last-event-id: 1\r\n");
    fixture.submit(Alice, "true");
    let events = [(); 3].map(|()| next_event(&stream));
    assert_eq!(
        events,
        [(2, 1, "RUNNING".into()), (3, 1, "COMPLETED".into()), (4, 2, "PENDING".into())]
    );
    assert_eq!([cursor(), cursor(), cursor()], [2.0, 3.0, 4.0]);
    assert_eq!(call(&fixture, Alice, "GET /v1/events?after=999", "").0, 410);
}

fn bad_requests_get_an_error_of_one_shape() {
    let fixture = Fixture::new();
    let nested = format!("{{\"command\": {}", "[".repeat(100_000));
    let cases = [
        ("POST /v1/jobs", r#"{"comand": []}"#, 400, "did you mean `command`?"),
        ("POST /v1/jobs", r#"{"command": "ls -l"}"#, 400, "command: invalid type"),
        ("POST /v1/jobs", r#"{"command": ["true"], "pids": -1}"#, 400, "is not a count"),
        ("POST /v1/jobs", "", 400, "expected a JSON object"),
        ("POST /v1/jobs", &nested, 400, "command"),
        ("GET /v1/jobs/x", "", 400, "Cannot parse"),
        ("GET /v1/jobs?al=true", "", 400, "unknown field `al`"),
        ("GET /v1/jobs/18446744073709551615", "", 404, "there is no job"),
        ("GET /v2/jobs", "", 404, "no such route"),
        ("DELETE /v1/jobs", "", 405, "another method"),
    ];
    for (line, body, expected, message) in cases {
        let (status, answer) = call(&fixture, Alice, line, body);
        assert_eq!(status, expected, "{line}: {answer}");
        assert_has(answer.text("/error/message"), message);
    }
    let (_, answer) =
        call(&fixture, Alice, "POST /v1/jobs", r#"{"command": ["true"], "mem": "900T"}"#);
    assert_eq!((answer.text("/error/code"), answer.text("/error/field")), ("invalid", "mem"));
    // No body follows: the refusal must not wait for one.
    assert_eq!(
        exchange(&fixture, Alice, "POST /v1/jobs HTTP/1.0\r\ncontent-length: 4194305\r\n\r\n").0,
        413
    );
}

fn one_users_flood_is_refused_and_delays_no_other() {
    let fixture = Fixture::with_config(
        "[api]\nrequests_per_second = 1\nconnections_per_user = 4\n[jobs]\nmax_unfinished_per_user = 1",
    );
    let holder = fixture.shell(Bob, "exec probe hold $JOBFENCE_SOCKET 4").background();
    holder.line();
    let (status, answer) = call(&fixture, Bob, "GET /v1/node", "");
    assert_eq!(status, 429);
    assert_has(answer.text("/error/message"), "4 connections");
    fixture.occupy(Alice, "");
    fixture.sh(Alice, "jobfence submit true").fails(1, "the limit of 1 unfinished jobs");
    drop(holder);

    until("a connection is free", || call(&fixture, Bob, "GET /v1/node", "").0 == 200);
    let flood =
        "GET /v1/node HTTP/1.1\r\nhost: x\r\n\r\n".repeat(50) + &request("GET /v1/node", "", "");
    let refusals = |user| {
        fixture
            .shell(user, "probe talk $JOBFENCE_SOCKET")
            .feed(flood.as_bytes())
            .ok()
            .matches("retry-after")
            .count()
    };
    assert!(refusals(Bob) >= 30);
    assert_eq!(refusals(Root), 0);
}

fn the_published_document_is_the_served_one() {
    let (_, served) = call(&Fixture::new(), Alice, "GET /v1/openapi.json", "");
    let published: Value = include_str!("../../docs/openapi.json").parse().unwrap();
    assert!(
        served == published,
        "docs/openapi.json is stale; docs/testing.md says how to renew it"
    );
    for reference in served.to_string().split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(served.pointer(pointer).is_some(), "{pointer} is not defined");
    }
}
