//! The site's Lua policy, through the real daemon.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, assert_has, in_guest, is_alive, kill, read, until};

tests![
    rewrites_a_job_and_tells_its_user,
    rejects_with_a_message,
    sees_and_rewrites_changes,
    a_waiting_jobs_change_is_rewritten_and_validated,
    jobs_sent_together_see_each_other,
    reads_the_node_and_its_jobs,
    an_error_names_its_line,
    a_hang_names_its_line,
    a_memory_hog_names_its_line,
    reaches_no_file_or_process,
    the_helper_is_confined_and_delays_no_other_user,
    the_owner_cannot_be_changed,
    a_rewritten_job_is_validated_again,
    a_retry_under_a_key_is_the_same_job,
    text_stays_text_and_the_log_is_bounded,
    scripts_work_as_people_save_them,
    an_unfit_script_stops_the_daemon,
    the_shipped_example_guards_the_gpus,
    a_script_can_be_tried_without_submitting,
];

const TABLE: &str = "[policy]\nscript = \"policy.lua\"\n";
const SMALL: &str = "--cpus 0.1 --mem 32M";

/// Each body starts on the line of its function, so the first is on line 1.
fn script(submit: &str, modify: &str) -> String {
    format!(
        "function crane_job_submit(job_desc, part_list, uid) {submit}\nreturn crane.SUCCESS end\n\
         function crane_job_modify(job_desc, job, part_list, uid) {modify}\nreturn crane.SUCCESS end\n"
    )
}

fn fixture_with(script: &str, more: &str) -> Fixture {
    let mut fixture = Fixture::without_daemon();
    fixture.install("policy.lua", script);
    let timeout = if more.contains("timeout") { "" } else { "timeout = 20\n" };
    fixture.configure(&format!("{TABLE}{timeout}{more}"));
    fixture.start_daemon();
    fixture
}

/// Replaces the script, which is read for each job.
#[track_caller]
fn assert_refuses(fixture: &Fixture, submit: &str, message: &str) {
    fixture.install("policy.lua", &script(submit, ""));
    fixture.sh(Alice, "jobfence submit -- true").fails(1, message);
    assert_eq!(fixture.sh(Root, "jobfence list --all --json").json(), json!([]));
}

fn rewrites_a_job_and_tells_its_user() {
    let submit = r#"
        assert(job_desc.time_limit == 0 and job_desc.account == "")
        job_desc.time_limit = 3600 / 2
        job_desc.name = job_desc.name .. "-" .. job_desc.username
        job_desc.req_node_res_view.memory_bytes = 48 << 20
        job_desc.env.A = crane.get_job_env_field(job_desc, "GIVEN") .. uid
        crane.set_job_env_field("B", 2, job_desc)
        crane.set_job_env_field(job_desc, "C", "three")
        job_desc.env.GIVEN = nil
        crane.log_info("saw %s", job_desc.cmd_line)
        crane.log_user("you get %d minutes", job_desc.time_limit // 60)"#;
    let fixture = fixture_with(&script(submit, ""), "");
    let line = r#"GIVEN=uid ODD=$'\xe9' jobfence submit -J x -- sh -c 'echo $A $B $C $GIVEN; printf $ODD | od -An -tx1'"#;
    let ran = fixture.sh(Alice, line);
    assert_has(&ran.err, "you get 30 minutes");
    let id = ran.ok().parse().unwrap();
    let report = fixture.wait(id);
    assert_eq!(report["name"], format!("x-{}", Alice.name()));
    assert_eq!(report["requested"]["time_limit_seconds"], 1800.0);
    assert_eq!(report["requested"]["memory_bytes"], 48 << 20);
    assert_eq!(fixture.output(id), format!("uid{} 2 three\n e9", Alice.account().uid));
    assert_has(fixture.log(), "policy: saw sh -c echo $A");
    for line in ["jobfence run -- true", "jobfence sbatch --wrap true"] {
        assert_has(fixture.sh(Alice, line).err, "you get 30 minutes");
    }
}

fn rejects_with_a_message() {
    let fixture = fixture_with(&script("", ""), "");
    let demand = "crane.log_user('name an account') crane.log_user('see the wiki') do return crane.ERROR end";
    assert_refuses(
        &fixture,
        demand,
        "the site's policy rejects this: name an account\nsee the wiki",
    );
    fixture.sh(Alice, "jobfence run -- true").fails(125, "name an account");
    assert_refuses(
        &fixture,
        "do return crane.ERR_INVALID_QOS end",
        "rejects this (ERR_INVALID_QOS)",
    );
    assert_refuses(&fixture, "do return 7 end", "rejects this (code 7)");
}

fn sees_and_rewrites_changes() {
    let modify = r#"
        assert(job.name == "long" and job.status == crane.Running and job_desc.name == "")
        if job_desc.time_limit < 60 then
            crane.log_user("uid %d may not cut job %d from %d s", uid, job.job_id, job.time_limit)
            return crane.ERROR
        end
        if job_desc.time_limit == 120 then job_desc.env.LATE = "1" end
        job_desc.time_limit = job_desc.time_limit + 1
        crane.log_user("one second more")"#;
    let fixture = fixture_with(&script("", modify), "");
    let id = fixture.occupy(Alice, &format!("{SMALL} -J long --time 1h"));
    let update = |time: &str| fixture.sh(Alice, &format!("jobfence update {id} --time {time}"));
    let uid = Alice.account().uid;
    update("30s").fails(1, &format!("uid {uid} may not cut job {id} from 3600 s"));
    update("2m").fails(1, "job_desc.env: only crane_job_submit can change it");
    assert_has(update("30m").err, "one second more");
    assert_eq!(fixture.show(id)["requested"]["time_limit_seconds"], 1801.0);
    fixture.release(id);
}

fn a_waiting_jobs_change_is_rewritten_and_validated() {
    let modify = r#"
        assert(job.held and job.pending_reason ~= "" and job_desc.uid == job.uid and uid == 0)
        job_desc.req_node_res_view.memory_bytes = job_desc.req_node_res_view.memory_bytes * 2
        job_desc.partition_id = job_desc.name"#;
    let fixture = fixture_with(&script("", modify), "");
    let id = fixture.submit(Alice, "--hold -- true");
    let update = |options: &str| fixture.sh(Root, &format!("jobfence update {id} {options}"));
    update("--mem 20M").ok();
    update("--mem 30M --job-name nowhere").fails(1, "after the site's policy changed the job");
    assert_eq!(fixture.show(id)["requested"]["memory_bytes"], 40 << 20);
}

fn jobs_sent_together_see_each_other() {
    let fixture = fixture_with(&script("if next(crane.jobs) then return crane.ERROR end", ""), "");
    let together = "for n in 1 2 3 4; do jobfence submit --hold -- true & done; wait";
    assert_eq!(fixture.sh(Alice, together).ok(), "1");
}

fn reads_the_node_and_its_jobs() {
    let submit = r#"
        local part = part_list[1]
        crane.log_user("%s in %s: %d CPUs, qos %d %s", job_desc.partition_id, part.name,
            part.res_total.cpu_count, crane.get_qos_priority("high"), crane.get_qos_priority("none"))
        assert(crane.get_resv("") == nil and next(crane.reservations) == nil)
        for id, job in pairs(crane.jobs) do
            crane.log_user("job %d of %s holds %d", id, job.username, crane.jobs[id].alloc_res_view.memory_bytes)
        end"#;
    let more = "[node]\ncpus = \"0\"\n[queue.partitions.lab]\n[queue.qos.high]\npriority = 9";
    let fixture = fixture_with(&script(submit, ""), more);
    let id = fixture.occupy(Bob, SMALL);
    let ran = fixture.sh(Alice, &format!("jobfence submit {SMALL} -- true"));
    assert_has(&ran.err, "lab in lab: 1 CPUs, qos 9 nil");
    assert_has(&ran.err, &format!("job {id} of {} holds {}", Bob.name(), 32 << 20));
    fixture.release(id);
}

fn an_error_names_its_line() {
    let fixture = fixture_with(&script("", ""), "");
    let cases = [
        ("\n\nlocal x = job_desc.nothing.here", "policy.lua:3: attempt to index a nil value"),
        ("\nerror('no luck', 0)", "policy.lua:2: no luck"),
        ("\nerror({})", "policy.lua:2: table"),
        ("\nif then", "policy.lua:2: unexpected symbol"),
        ("\njob_desc.time_limit = '1h'", "policy.lua:2: time_limit must be a number"),
        ("\njob_desc.partition = 'a'", "policy.lua:2: job_desc has no field \"partition\""),
        ("job_desc.env.A = {}", "job_desc.env.A must be a string, not a table"),
        ("\ndo return end", "policy.lua:2: it returned nil; return crane.SUCCESS or crane.ERROR"),
        ("\nlocal function f() return tostring(1):gsub('.', f) end f()", "policy.lua:2: "),
    ];
    for (submit, message) in cases {
        assert_refuses(&fixture, submit, message);
    }
    assert_has(fixture.log(), "policy.lua:2: no luck");
}

fn a_hang_names_its_line() {
    let timeout = if in_guest() { "timeout = 5" } else { "timeout = 1" };
    let fixture = fixture_with(&script("", ""), timeout);
    let hangs = [
        "\n\nwhile true do end",
        "\n\nwhile true do pcall(function() while true do end end) end",
        "\ncoroutine.wrap(function()\nwhile true do end end)()",
        "local function slow() return ('a*'):rep(40) .. 'b' end\n\nstring.find(('a'):rep(99), slow())",
        "\n\nload('while true do end')()",
    ];
    for hang in hangs {
        assert_refuses(&fixture, hang, "policy.lua:3: it was still running after");
    }
}

fn a_memory_hog_names_its_line() {
    let fixture = fixture_with(&script("", ""), "memory = \"16M\"");
    for hog in [
        "\nlocal s = ('x'):rep(1 << 30)",
        "local t = {}\nwhile true do t[#t + 1] = ('x'):rep(9999) end",
    ] {
        assert_refuses(&fixture, hog, "policy.lua:2: it needed more than 16 MiB (policy.memory)");
    }
}

fn reaches_no_file_or_process() {
    let submit = r#"
        for _, name in ipairs{"io", "require", "package", "dofile", "loadfile", "debug"} do
            assert(_G[name] == nil, name)
        end
        for name in pairs(os) do assert(("time date clock difftime"):find(name), name) end
        assert(select(2, load("\27Lua", "x", "b")):find("attempt to load a binary chunk"))
        assert(load("return 1 + 1")() == 2 and os.clock() >= 0)
        print("the year is", os.date("!%Y", 0), os.time() > 0)"#;
    let fixture = fixture_with(&script(submit, ""), "");
    fixture.submit(Alice, "-- true");
    assert_has(fixture.log(), "policy: the year is 1970 true");
}

fn the_helper_is_confined_and_delays_no_other_user() {
    let mut fixture = fixture_with(&script("while job_desc.name == 'hang' do end", ""), "");
    fixture.node();
    fixture.stop_daemon(Signal::SIGTERM);
    fixture.start_daemon_after("exec 77< /dev/null");
    let mut hung = fixture.spawn(Alice, "submit -J hang -- true 2> hung");
    let children = format!("/proc/{0}/task/{0}/children", fixture.daemon_pid());
    let mut helper = 0;
    until("the helper has its limits", || {
        let is_limited = |pid: &&str| {
            let limits = read(format!("/proc/{pid}/limits"));
            let limits = limits.split_whitespace().collect::<Vec<_>>().join(" ");
            limits.contains("Max processes 0 0") && limits.contains("Max open files 0 0")
        };
        let found = read(&children).split(' ').find(is_limited).map(|pid| pid.parse().unwrap());
        found.inspect(|pid| helper = *pid).is_some()
    });
    let status = read(format!("/proc/{helper}/status"));
    for line in
        ["Uid:\t65534\t65534\t65534", "Gid:\t65534", "CapPrm:\t0000000000000000", "NoNewPrivs:\t1"]
    {
        assert_has(&status, line);
    }
    assert_eq!(fs::read_dir(format!("/proc/{helper}/fd")).unwrap().count(), 3);
    fixture.submit(Bob, "-- true");
    assert!(is_alive(helper));
    kill(helper, Signal::SIGKILL);
    assert_eq!(hung.wait().code(), Some(1));
    assert_has(fixture.file("hung"), "its helper died");
}

fn the_owner_cannot_be_changed() {
    let fixture = fixture_with(&script("", ""), "");
    assert_refuses(&fixture, "\njob_desc.uid = 0", "policy.lua:2: job_desc.uid cannot be changed");
    assert_refuses(&fixture, "job_desc.gid = nil", "policy.lua:1: job_desc.gid cannot be changed");
    let sly = "job_desc.uid = uid; pcall(function() job_desc.uid = 0 end); pcall(rawset, job_desc, 'uid', 0)";
    fixture.install("policy.lua", &script(sly, ""));
    assert_eq!(fixture.sh(Alice, "jobfence run -q -- id -un").ok(), Alice.name());
}

fn a_rewritten_job_is_validated_again() {
    let fixture = fixture_with(&script("", ""), "");
    let cases = [
        ("job_desc.cwd = 'here'", "chdir: \"here\" is relative"),
        ("job_desc.name = 'a\\nb'", "holds control characters"),
        ("job_desc.env['A=B'] = 'c'", "is not a variable's name"),
        ("job_desc.cpus_per_task = 9999", "9999 can never be granted"),
        ("job_desc.partition_id = 'nowhere'", "nowhere"),
        ("job_desc.node_num = 2", "is the only node"),
    ];
    for (submit, message) in cases {
        assert_refuses(&fixture, submit, message);
        fixture
            .sh(Alice, "jobfence submit -- true")
            .fails(1, "after the site's policy changed the job");
    }
}

fn a_retry_under_a_key_is_the_same_job() {
    let submit = "if next(crane.jobs) then return crane.ERROR end job_desc.name = 'n' .. math.random(1 << 40)";
    let fixture = fixture_with(&script(submit, ""), "");
    let id = fixture.submit(Alice, "--key once -- sleep 999");
    assert_eq!(fixture.submit(Alice, "--key once -- sleep 999"), id);
    fixture.sh(Alice, "jobfence submit --key other -- sleep 999").fails(1, "rejects this");
}

fn text_stays_text_and_the_log_is_bounded() {
    let submit = r#"
        crane.log_user("hello " .. job_desc.name)
        crane.log_error("given %s", job_desc.env.ODD)
        for count = 1, 2000 do crane.log_info("flood %s", ("x"):rep(2000)) end"#;
    let fixture = fixture_with(&script(submit, ""), "");
    let ran = fixture.sh(Alice, r"ODD=$'a\nforged\e[2J' jobfence submit -J '100%s %d' -- true");
    assert_has(&ran.err, "hello 100%s %d");
    ran.ok();
    assert_has(fixture.log(), r"policy: given a\nforged\u{1b}[2J");
    assert_has(fixture.log(), "lines after the first 500 are left out");
    assert!(fixture.log().len() < 400_000);
}

fn scripts_work_as_people_save_them() {
    let fixture = fixture_with(&script("", ""), "");
    let text =
        format!("#!/usr/bin/lua\n-- café\n{}", script("error('here')", "")).replace('\n', "\r\n");
    let latin1: Vec<u8> = text.chars().map(|c| u8::try_from(c).unwrap()).collect();
    let marked = format!("\u{feff}{text}");
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [[b"\xef\xbb\xbf", &latin1[..]].concat(), latin1, utf16, marked.into_bytes()] {
        fs::write(fixture.beside("policy.lua"), bytes).unwrap();
        fixture.sh(Alice, "jobfence submit -- true").fails(1, "policy.lua:3: here");
    }
}

fn an_unfit_script_stops_the_daemon() {
    let mut fixture = Fixture::without_daemon();
    fixture.configure(TABLE);
    let assert_stops = |message: &str| {
        fixture.sh(Root, "jobfence daemon --config ../config.toml").fails(1, message);
        let doctor = fixture.sh(Root, "jobfence doctor --config ../config.toml");
        assert_has(&doctor.out, message);
        assert_eq!(doctor.status.code(), Some(1));
    };
    assert_stops("policy.lua: cannot read it: No such file");
    fixture.install("policy.lua", "\nfunction (");
    assert_stops("policy.lua:2: <name> expected");
    fixture.install("policy.lua", "function crane_job_submit() end");
    assert_stops("it has no function crane_job_modify");
    fixture.install("policy.lua", &script("", ""));
    fixture.sh(Root, "chmod 666 ../policy.lua").ok();
    assert_stops("writable by others than root");

    fixture.sh(Root, "chmod 600 ../policy.lua").ok();
    fixture.start_daemon();
    fixture.submit(Alice, "-- true");
    fixture.sh(Root, &format!("chown {} ../policy.lua", Alice.name())).ok();
    fixture.sh(Alice, "jobfence submit -- true").fails(1, "give it to root");
}

fn the_shipped_example_guards_the_gpus() {
    let mut fixture = Fixture::with_gpus_only("");
    fixture.install("policy.lua", include_str!("../../policy/gpu-lab.lua"));
    fixture.configure(&format!("{TABLE}timeout = 20"));
    fixture.start_daemon();
    let submit = |options: &str| fixture.sh(Alice, &format!("jobfence submit {options} -- true"));
    submit("--gpus 5").fails(1, "5 GPUs are too many; a job may have 4");
    submit("--gres mps:10 --time unlimited").fails(1, "may run for 72 hours");
    fixture.sh(Alice, "jobfence run --gpus 1 --time 9h -- true").fails(125, "may run for 8 hours");
    let plain = fixture.submit(Alice, "-- true");
    assert_eq!(fixture.wait(plain)["requested"]["time_limit_seconds"], json!(null));

    let id = fixture.occupy(Alice, "--gpus 1 --mem 32M");
    let report = fixture.show(id);
    assert_eq!(report.number("/requested/time_limit_seconds"), 12.0 * 3600.0);
    assert_has(report.text("/notes/0"), "the time limit is 12 hours");
    fixture.release(id);

    let held = fixture.submit(Alice, "--hold -- true");
    let update = |options: &str| fixture.sh(Alice, &format!("jobfence update {held} {options}"));
    update("--gres gpu:1").fails(1, "may run for 72 hours");
    update("--gres gpu:1 --time 1h").ok();
}

fn a_script_can_be_tried_without_submitting() {
    let mut fixture = Fixture::without_daemon();
    let submit = r#"
        crane.log_debug("for %s", job_desc.username)
        if job_desc.name == "bad" then crane.log_user("no") return crane.ERROR end
        if job_desc.name == "broken" then error("oops") end
        job_desc.time_limit, job_desc.env.A = 90, "b""#;
    fs::write(fixture.work.join("try.lua"), script(submit, "job_desc.qos = job.name")).unwrap();
    let trial = |fixture: &Fixture, spec: &str, options: &str| {
        fixture.sh(Alice, &format!("echo '{spec}' | jobfence policy test try.lua - {options}"))
    };
    let shown = trial(&fixture, "command = [\"true\"]", "").ok();
    let lines: Vec<_> = shown.lines().map(str::trim_end).collect();
    let debug = format!("debug     for {}", Alice.name());
    let changes = ["changed   env.A: null -> \"b\"", "changed   time: null -> \"1m30s\""];
    assert_eq!(lines, [&debug, changes[0], changes[1], "accepted"]);
    let ran = trial(&fixture, r#"{"command": ["true"], "name": "broken"}"#, "");
    assert_has(&ran.out, "try.lua:4: oops");
    assert_eq!(ran.status.code(), Some(1));

    fixture.start_daemon();
    let rejected = trial(&fixture, r#"{"command": ["true"], "name": "bad"}"#, "--json").json();
    assert_eq!((&rejected["accepted"], &rejected["messages"]), (&json!(false), &json!(["no"])));
    assert_eq!(fixture.sh(Root, "jobfence list --all --json").json(), json!([]));
    let id = fixture.submit(Alice, "-J old -- true");
    let changed = trial(&fixture, "time = 5", &format!("--modify {id} --json")).json();
    assert_eq!(changed["changes"], json!({"qos": {"from": null, "to": "old"}}));
}
