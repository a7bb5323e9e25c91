//! Reloading the configuration, and what the daemon tells systemd.

use std::os::unix::net::UnixDatagram;

use nix::sys::signal::Signal;

use crate::harness::User::{Alice, Root};
use crate::harness::{Bed, PATIENCE, Report, assert_has, kill, until};

tests![
    a_reload_changes_hooks_defaults_policy_and_log_and_spares_running_jobs,
    a_reload_applies_the_queues_limits_to_jobs_that_wait,
    a_reload_adds_and_removes_the_health_check_and_the_notify_hook,
    a_bad_or_untrusted_file_changes_nothing,
    systemd_hears_of_readiness_life_and_the_stop,
];

const SMALL: &str = "--cpus 0.5 --mem 32M";

#[track_caller]
fn reload(bed: &Bed, config: &str) -> String {
    bed.configure(config);
    bed.sh(Root, "jobfence reload").ok()
}

fn a_reload_changes_hooks_defaults_policy_and_log_and_spares_running_jobs() {
    let bed = Bed::new();
    let old = bed.occupy(Alice, SMALL);
    assert_eq!(reload(&bed, "jobs.kill_wait = '30s'"), "no key has changed");
    bed.install(
        "policy.lua",
        "function crane_job_submit(job) crane.log_user('seen') return crane.SUCCESS end
        function crane_job_modify() return crane.SUCCESS end",
    );
    let config = format!(
        "jobs.default_mem_per_cpu = '80M'\npolicy.script = 'policy.lua'\nlog.level = 'warn'
        idle = {{ after = '1s', grace = '1s' }}\njournal.keep_jobs = 1\ngpu.mps = false\n{}",
        bed.install_hooks(&[("epilog", "log $SLURM_JOB_ID")])
    );
    assert_eq!(
        reload(&bed, &config),
        "applied: hooks.epilog, idle.after, idle.grace, jobs.default_mem_per_cpu, \
         journal.keep_jobs, log.level, policy.script\nnot applied until a restart: gpu.mps"
    );
    let new = bed.submit(Alice, "--cpus 1 -- sleep 99");
    let job = bed.wait(new);
    job.assert_ended("CANCELLED", "idle");
    assert_eq!(job["requested"]["memory_bytes"], 80 << 20);
    assert_has(job["notes"].to_string(), "seen");
    bed.release(old);
    assert_eq!(bed.file("log"), new.to_string());
    until("the journal has room for one job", || {
        bed.sh(Root, "jobfence list --all").ok().lines().count() == 2
    });
    assert_has(bed.log(), r#"WARN changes need a restart keys="gpu.mps""#);
    assert!(!bed.log().contains("ended"), "{}", bed.log());
    assert_eq!(reload(&bed, &config), "not applied until a restart: gpu.mps");
}

fn a_reload_applies_the_queues_limits_to_jobs_that_wait() {
    let bed = Bed::with_config("queue.licenses.solver = 1");
    let needy = format!("{SMALL} --licenses solver");
    let done = bed.submit(Alice, &format!("{SMALL} -- true"));
    bed.wait(done);
    let first = bed.occupy(Alice, &needy);
    let second = bed.submit(Alice, &format!("{needy} --dependency afterok:{done} -- true"));
    reload(&bed, "queue.licenses.solver = 1\nqueue.max_array_size = 2");
    bed.sh(Alice, "jobfence submit --array 0-5 -- true").fails(1, "array");
    assert_has(bed.show(second).text("/reason"), "solver");

    bed.configure("queue.licenses.solver = 2");
    kill(bed.daemon_pid(), Signal::SIGHUP);
    bed.wait(second).assert_ended("COMPLETED", "code 0");
    bed.release(first);
}

fn a_reload_adds_and_removes_the_health_check_and_the_notify_hook() {
    let bed = Bed::new();
    reload(&bed, &bed.install_hooks(&[("health_check", "exit 1")]));
    bed.await_node("drained");
    reload(&bed, &bed.install_hooks(&[("notify", "log $JOBFENCE_STATE")]));
    bed.await_node("idle");
    bed.submit(Alice, &format!("{SMALL} -- true"));
    until("the hook has run", || bed.file("log") == "COMPLETED");
}

fn a_bad_or_untrusted_file_changes_nothing() {
    let bed = Bed::with_config("jobs.default_mem_per_cpu = '80M'");
    bed.install("broken.lua", "function (");
    bed.install("open", "#!/bin/sh");
    bed.sh(Root, "chmod o+w ../open").ok();
    for (more, deed, complaint) in [
        ("[jobs", "", "(line 6)"),
        ("log.levle = 'warn'", "", "did you mean `level`?"),
        ("hooks.prolog = 'open'", "", "is writable by others"),
        ("policy.script = 'broken.lua'", "", "policy.script: "),
        ("", "chmod o+w ../config.toml", "is refused"),
        ("", "rm ../config.toml", "No such file"),
    ] {
        bed.configure(&format!("jobs.default_mem_per_cpu = '90M'\n{more}"));
        bed.sh(Root, &format!("{deed}\njobfence reload")).fails(1, complaint);
        assert_has(bed.log().lines().rfind(|line| line.contains("ERROR")).unwrap(), complaint);
    }
    kill(bed.daemon_pid(), Signal::SIGHUP);
    until("it has tried", || bed.log().matches("keeping the old configuration").count() == 7);
    bed.sh(Alice, "jobfence reload").fails(1, "only root");
    assert_eq!(bed.run(Alice, "--cpus 1 -- true").1["requested"]["memory_bytes"], 80 << 20);
}

fn systemd_hears_of_readiness_life_and_the_stop() {
    let mut bed = Bed::without_daemon();
    let systemd = UnixDatagram::bind(bed.work.join("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = || {
        let mut buffer = [0; 1024];
        let length = systemd.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..length]).into_owned()
    };
    bed.start_daemon_after(
        "export NOTIFY_SOCKET=$PWD/notify WATCHDOG_USEC=4000000 WATCHDOG_PID=$$",
    );
    assert_has(hear(), "READY=1\nSTATUS=jobs share");
    assert_eq!([hear(), hear()], ["WATCHDOG=1\n"; 2]);
    bed.stop_daemon(Signal::SIGTERM);
    while hear() != "STOPPING=1\n" {}
}
