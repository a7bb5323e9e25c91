//! Reloading the configuration, and what the daemon tells systemd.

use std::os::unix::net::UnixDatagram;

use nix::sys::signal::Signal;

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Report, TIMEOUT, assert_has, kill, until};

tests![
    a_reload_changes_hooks_defaults_policy_and_log_and_spares_running_jobs,
    a_reload_applies_the_queues_limits_to_jobs_that_wait,
    a_reload_adds_and_removes_the_health_check_and_the_notify_hook,
    a_bad_or_untrusted_file_changes_nothing,
    systemd_hears_of_readiness_life_and_the_stop,
];

const SMALL: &str = "--cpus 0.5 --mem 32M";

#[track_caller]
fn reload(fixture: &Fixture, config: &str) -> String {
    fixture.configure(config);
    fixture.sh(Root, "jobfence reload").ok()
}

fn a_reload_changes_hooks_defaults_policy_and_log_and_spares_running_jobs() {
    let fixture = Fixture::new();
    let old = fixture.occupy(Alice, SMALL);
    assert_eq!(reload(&fixture, "jobs.kill_wait = '30s'"), "no key has changed");
    fixture.install(
        "policy.lua",
        "function crane_job_submit(job) crane.log_user('seen') return crane.SUCCESS end
        function crane_job_modify() return crane.SUCCESS end",
    );
    let config = format!(
        "jobs.default_mem_per_cpu = '80M'\npolicy.script = 'policy.lua'\nlog.level = 'warn'
        idle = {{ after = '1s', grace = '1s' }}\njournal.keep_jobs = 1\ngpu.mps = false\n{}",
        fixture.install_hooks(&[("epilog", "log $SLURM_JOB_ID")])
    );
    assert_eq!(
        reload(&fixture, &config),
        "applied: hooks.epilog, idle.after, idle.grace, jobs.default_mem_per_cpu, \
         journal.keep_jobs, log.level, policy.script\nnot applied until a restart: gpu.mps"
    );
    let new = fixture.submit(Alice, "--cpus 1 -- sleep 99");
    let job = fixture.wait(new);
    job.assert_ended("CANCELLED", "idle");
    assert_eq!(job["requested"]["memory_bytes"], 80 << 20);
    assert_has(job["notes"].to_string(), "seen");
    fixture.release(old);
    assert_eq!(fixture.file("log"), new.to_string());
    until("the journal has room for one job", || {
        fixture.sh(Root, "jobfence list --all").ok().lines().count() == 2
    });
    assert_has(fixture.log(), r#"WARN changes need a restart keys="gpu.mps""#);
    assert!(!fixture.log().contains("ended"), "{}", fixture.log());
    assert_eq!(reload(&fixture, &config), "not applied until a restart: gpu.mps");
}

fn a_reload_applies_the_queues_limits_to_jobs_that_wait() {
    let fixture = Fixture::with_config("queue.licenses.solver = 1");
    let needy = format!("{SMALL} --licenses solver");
    let done = fixture.submit(Alice, &format!("{SMALL} -- true"));
    fixture.wait(done);
    let first = fixture.occupy(Alice, &needy);
    let second = fixture.submit(Alice, &format!("{needy} --dependency afterok:{done} -- true"));
    reload(&fixture, "queue.licenses.solver = 1\nqueue.max_array_size = 2");
    fixture.sh(Alice, "jobfence submit --array 0-5 -- true").fails(1, "array");
    assert_has(fixture.show(second).text("/reason"), "solver");

    fixture.configure("queue.licenses.solver = 2");
    kill(fixture.daemon_pid(), Signal::SIGHUP);
    fixture.wait(second).assert_ended("COMPLETED", "code 0");
    fixture.release(first);
}

fn a_reload_adds_and_removes_the_health_check_and_the_notify_hook() {
    let fixture = Fixture::new();
    reload(&fixture, &fixture.install_hooks(&[("health_check", "exit 1")]));
    fixture.await_node("drained");
    reload(&fixture, &fixture.install_hooks(&[("notify", "log $JOBFENCE_STATE")]));
    fixture.await_node("idle");
    fixture.submit(Alice, &format!("{SMALL} -- true"));
    until("the hook has run", || fixture.file("log") == "COMPLETED");
}

fn a_bad_or_untrusted_file_changes_nothing() {
    let fixture = Fixture::with_config("jobs.default_mem_per_cpu = '80M'");
    fixture.install("broken.lua", "function (");
    fixture.install("open", "#!/bin/sh");
    fixture.sh(Root, "chmod o+w ../open").ok();
    for (more, deed, complaint) in [
        ("[jobs", "", "(line 7)"),
        ("log.levle = 'warn'", "", "did you mean `level`?"),
        ("hooks.prolog = 'open'", "", "is writable by others"),
        ("policy.script = 'broken.lua'", "", "policy.script: "),
        ("", "chmod o+w ../config.toml", "is refused"),
        ("", "rm ../config.toml", "No such file"),
    ] {
        fixture.configure(&format!("jobs.default_mem_per_cpu = '90M'\n{more}"));
        fixture.sh(Root, &format!("{deed}\njobfence reload")).fails(1, complaint);
        assert_has(fixture.log().lines().rfind(|line| line.contains("ERROR")).unwrap(), complaint);
    }
    kill(fixture.daemon_pid(), Signal::SIGHUP);
    until("it has tried", || fixture.log().matches("keeping the old configuration").count() == 7);
    fixture.sh(Alice, "jobfence reload").fails(1, "only root");
    assert_eq!(fixture.run(Alice, "--cpus 1 -- true").1["requested"]["memory_bytes"], 80 << 20);
}

fn systemd_hears_of_readiness_life_and_the_stop() {
    let mut fixture = Fixture::without_daemon();
    let systemd = UnixDatagram::bind(fixture.work.join("notify")).unwrap();
    systemd.set_read_timeout(Some(TIMEOUT)).unwrap();
    let hear = || {
        let mut buffer = [0; 1024];
        let length = systemd.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..length]).into_owned()
    };
    fixture.start_daemon_after(
        "export NOTIFY_SOCKET=$PWD/notify WATCHDOG_USEC=4000000 WATCHDOG_PID=$$",
    );
    assert_has(hear(), "READY=1\nSTATUS=jobs share");
    assert_eq!([hear(), hear()], ["WATCHDOG=1\n"; 2]);
    fixture.stop_daemon(Signal::SIGTERM);
    while hear() != "STOPPING=1\n" {}
}
