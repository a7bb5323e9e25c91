//! Requests that schemathesis generates from the served document, whose answers must fit that document.
//! No generated command ever runs: whoever may submit one cannot end the drain.

use crate::harness::User::{self, Alice, Bob, Root};
use crate::harness::{Fixture, RunExt, assert_has, schemathesis};

tests![a_users_requests_get_documented_answers, an_admins_requests_get_documented_answers];

/// Without NVML, so that no request can change a real card's mode.
const CONFIG: &str = "api.requests_per_second = 1000000\ngpu.nvml_library = '/nonexistent'";
const ADMIN_PATHS: &str = "^/v1/(adopt|gpus/|node/)";

fn generate(fixture: &Fixture, user: User, jobs: u64, paths: &str) {
    // The cache is in root's home, which the user cannot enter.
    let install =
        r#"{ cp -al "$0" ../python 2> /dev/null || cp -a "$0/." ../python; } && cp "$1"/* ."#;
    let own = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/openapi");
    fixture.shell(Root, install).arg(schemathesis()).arg(own).run().ok();
    let setting = |name, usual: &str| std::env::var(name).unwrap_or_else(|_| usual.to_owned());
    let line = format!(
        "exec /usr/bin/python3 -B -m schemathesis.cli run http://localhost/v1/openapi.json {paths} \
         --no-color --phases {} --seed {} --max-examples {}",
        setting("JOBFENCE_TEST_PHASES", "fuzzing"),
        setting("JOBFENCE_TEST_SEED", "1"),
        setting("JOBFENCE_TEST_EXAMPLES", "20"),
    );
    let mut command = fixture.shell(user, &line);
    command.env("PYTHONPATH", fixture.beside("python"));
    let ran = command.env("HOME", &fixture.work).env("JOBS", jobs.to_string()).run();
    assert!(ran.status.success(), "{}{}", ran.out, ran.err);
    assert_has(ran.out, " passed");
    assert!(!fixture.log().contains("panicked"));
}

fn a_users_requests_get_documented_answers() {
    let fixture = Fixture::with_config(CONFIG);
    for (user, command) in [(Alice, "true"), (Alice, "false"), (Bob, "true")] {
        fixture.wait(fixture.submit(user, &format!("-- {command}")));
    }
    fixture.sh(Root, "jobfence drain --reason generated").ok();
    fixture.submit(Alice, "--hold -- true");
    let last = fixture.submit(Alice, "--array 1-3 -- true");
    // The stream of events never ends.
    generate(&fixture, Alice, last, "--exclude-path /v1/events");
    assert_eq!(fixture.node()["state"], "drained");
}

fn an_admins_requests_get_documented_answers() {
    let fixture = Fixture::with_config(CONFIG);
    generate(&fixture, Root, 0, &format!("--include-path-regex '{ADMIN_PATHS}'"));
    assert_eq!(fixture.sh(Root, "jobfence list --all | sed 1d").ok(), "");
}
