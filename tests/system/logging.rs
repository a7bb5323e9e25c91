//! The daemon's log: its formats, and that it says who did what.

use std::collections::BTreeMap;
use std::os::unix::net::UnixDatagram;

use serde_json::{Value, json};

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, TIMEOUT, assert_has, until};

tests![
    json_lines_carry_the_job_the_user_and_the_cause_of_each_kill,
    every_route_that_changes_something_logs_who_asked,
    journald_gets_fields_that_no_user_can_forge,
    a_log_that_cannot_be_had_or_a_failed_start_is_said_in_the_right_form,
];

const SMALL: &str = "--cpus 0.5 --mem 32M";
const JSON: &str = "log.format = 'json'";
/// Gives the daemon a `/run` of its own, in which journald's socket is in the test's directory.
const OWN_JOURNAL: &str = "unshare --mount sh -c 'mount -t tmpfs none /run && mkdir /run/systemd &&
    ln -s $PWD /run/systemd/journal && exec \"$@\"' -";

/// Waits for a line that has all these fields.
#[track_caller]
fn logged(fixture: &Fixture, wanted: Value) -> Value {
    let find = || {
        let log = fixture.log();
        let mut lines = log.lines().map(|line| line.parse::<Value>().unwrap());
        lines
            .find(|line| wanted.as_object().unwrap().iter().all(|(key, value)| line[key] == *value))
    };
    until(&format!("the log has {wanted}"), || find().is_some());
    find().unwrap()
}

fn json_lines_carry_the_job_the_user_and_the_cause_of_each_kill() {
    let (fixture, user) = (Fixture::with_config(JSON), Alice.name());
    for (args, cause) in
        [("-- tail /dev/zero", "memory_limit"), ("--time 1s -- sleep 99", "time_limit")]
    {
        let id = fixture.submit(Alice, &format!("{SMALL} {args}"));
        let reason = fixture.wait(id)["reason"].clone();
        let line = logged(
            &fixture,
            json!({"message": "ended", "job_id": id, "user": user, "cause": cause}),
        );
        assert_eq!((&line["reason"], &line["level"]), (&reason, &json!("info")));
        line["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    }
    let id = fixture.occupy(Alice, SMALL);
    fixture.sh(Alice, &format!("jobfence exec {id} -- sh -c 'kill -9 $$'"));
    logged(
        &fixture,
        json!({"message": "a step ended", "job_id": id, "step": 1, "cause": "signal"}),
    );
    fixture.sh(Root, "jobfence drain --down --reason 'on fire'").ok();
    let line = logged(&fixture, json!({"message": "ended", "job_id": id, "cause": "node_fault"}));
    assert_has(line["reason"].as_str().unwrap(), "on fire");
}

fn every_route_that_changes_something_logs_who_asked() {
    let (fixture, user) = (Fixture::with_config(JSON), Alice.name());
    let id = fixture.occupy(Alice, SMALL);
    let held =
        fixture.submit(Root, &format!("{SMALL} --user {user} --hold --begin now+1hour -- true"));
    let array = fixture.submit(Alice, &format!("{SMALL} --begin now+1hour --array 0-1 -- true"));
    let on = |id: u64, message: &str| json!({"message": message, "job_id": id, "user": user});
    let plain = |message: &str| json!({"message": message});
    let uid = Alice.account().uid;
    let cases = [
        ("/v1/jobs", "node".to_owned(), on(held, "submitted for its user")),
        ("/v1/jobs/{id}", format!("update {id} --time 1h"), on(id, "asked to change")),
        ("/v1/jobs/{id}/signal", format!("signal {id} CONT"), on(id, "asked to signal")),
        ("/v1/jobs/{id}/suspend", format!("suspend {id}"), on(id, "asked to suspend")),
        ("/v1/jobs/{id}/resume", format!("resume {id}"), on(id, "asked to resume")),
        ("/v1/jobs/{id}/steps", format!("exec {id} -- true"), on(id, "asked to run a step")),
        ("/v1/jobs/{id}/attach", format!("run {SMALL} -- true"), plain("asked to attach")),
        ("/v1/jobs/{id}/release", format!("release {held}"), on(held, "asked to release")),
        ("/v1/jobs/{id}/hold", format!("hold {held}"), on(held, "asked to hold")),
        ("/v1/bulk", format!("hold {array}"), on(array + 1, "asked to hold")),
        ("/v1/adopt", format!("adopt --user {uid} --job {held}"), plain("asked to adopt a login")),
        ("/v1/jobs/{id}/requeue", format!("requeue {id} --hold"), on(id, "asked to requeue")),
        ("/v1/jobs/{id}/cancel", format!("cancel {held}"), on(held, "asked to cancel")),
        ("/v1/cancel", format!("scancel {id}"), on(id, "asked to cancel")),
        ("/v1/gpus/restore", "gpus --restore 0".to_owned(), plain("asked to restore a GPU")),
        ("/v1/gpus/mig", "gpus --mig-on 0".to_owned(), plain("asked to set MIG mode")),
        ("/v1/node/drain", "drain --reason x".to_owned(), plain("asked to drain")),
        ("/v1/node/resume", "resume".to_owned(), plain("asked to end the drain")),
        ("/v1/node/reload", "reload".to_owned(), plain("asked to reload")),
    ];
    let document: Value = include_str!("../../docs/openapi.json").parse().unwrap();
    for (route, methods) in document["paths"].as_object().unwrap() {
        let only_reads = methods.as_object().unwrap().keys().all(|method| method == "get");
        assert!(only_reads || cases.iter().any(|case| case.0 == route), "{route} is not tried");
    }
    for (_, command, mut line) in cases {
        // Some are refused, such as those for a GPU, and are logged all the same.
        fixture.sh(Root, &format!("jobfence {command}"));
        line["by"] = 0.into();
        logged(&fixture, line);
    }
    logged(&fixture, json!({"message": "asked to change", "change": r#"{"time":"1h"}"#}));
    fixture.sh(Bob, "jobfence drain --reason mine").fails(1, "only root");
    let by = Bob.account().uid.as_raw();
    logged(
        &fixture,
        json!({"message": "refused", "by": by, "request": "POST /v1/node/drain", "status": 403}),
    );
}

fn journald_gets_fields_that_no_user_can_forge() {
    let mut fixture = Fixture::without_daemon();
    let journal = UnixDatagram::bind(fixture.work.join("socket")).unwrap();
    journal.set_read_timeout(Some(TIMEOUT)).unwrap();
    fixture.wrapper = OWN_JOURNAL;
    fixture.start_daemon_after("export JOURNAL_STREAM=$(stat -L -c %d:%i /proc/$$/fd/2)");
    let id = fixture.submit(Alice, &format!("{SMALL} -- $'/no\\nUSER=root\\nJOB_ID=99\\e[2J'"));
    let mut buffer = [0; 1 << 16];
    let entry = loop {
        let length = journal.recv(&mut buffer).unwrap();
        let entry = str::from_utf8(&buffer[..length]).unwrap();
        if entry.starts_with("MESSAGE=ended") {
            break entry;
        }
    };
    let fields = BTreeMap::from_iter(entry.lines().map(|line| line.split_once('=').unwrap()));
    assert!(fields.len() == entry.lines().count() && !entry.contains('\x1b'), "{entry}");
    assert_eq!(
        ["JOB_ID", "USER", "CAUSE", "PRIORITY"].map(|name| fields[name]),
        [&id.to_string(), &Alice.name(), "launch", "6"]
    );
    assert_has(fields["REASON"], "USER=root");
    assert_has(fields["MESSAGE"], &format!("ended job={id} user={:?} state=FAILED", Alice.name()));
    assert_eq!(fixture.log(), "");

    drop(journal);
    fixture.sh(Root, "jobfence drain --reason unheard").ok();
    assert_has(fixture.log(), r#"INFO asked to drain by=0 reason="unheard""#);
}

fn a_log_that_cannot_be_had_or_a_failed_start_is_said_in_the_right_form() {
    let fixture = Fixture::without_daemon();
    let start = || {
        fixture.sh(Root, &format!("{OWN_JOURNAL} jobfence daemon --config {:?}", fixture.config))
    };
    fixture.configure("log.format = 'journald'");
    start().fails(1, "log.format: journald does not listen");
    fixture.configure(&format!("{JSON}\nhooks.prolog = 'missing'"));
    start().fails(1, r#""level":"error","message":"hooks.prolog: there is no file"#);
}
