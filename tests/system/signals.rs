//! Who hears a signal, how often, and how far a job's own signals reach.

use nix::sys::signal::Signal::{SIGINT, SIGTERM, SIGUSR1};

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Report, RunExt, assert_has, is_alive, until};

tests![
    a_trainer_hears_one_sigterm_and_keeps_its_worker,
    a_compressed_log_is_whole,
    the_time_limit_and_preemption_let_it_save_too,
    a_warning_reaches_each_task_once_and_no_worker,
    a_signal_to_every_process_is_not_passed_on_again,
    a_clients_signal_spares_the_worker,
    a_long_save_outlives_the_shell_above_it,
    one_failed_task_lets_the_others_save,
    a_death_by_the_jobs_own_warning_is_named,
    a_jobs_signals_stay_inside_it,
    steps_and_logins_reach_each_other,
    a_job_or_a_site_can_share_signals,
    set_uid_programs_and_containers_work_in_the_scope,
];

fn saved(signal: &str) -> String {
    format!("saved after 1 {signal}, worker alive")
}

/// Returns the job's id once that many trainers are ready. The job's output is `out`.
fn start_training(fixture: &Fixture, options: &str, script: &str, trainers: usize) -> u64 {
    std::fs::write(fixture.work.join("job.sh"), format!("#!/bin/bash\n{script}\n")).unwrap();
    let line = format!("rm -f out; sbatch --parsable -o out {options} job.sh");
    let id = fixture.sh(Alice, &line).ok().parse().unwrap();
    until("they are ready", || fixture.file("out").matches("ready").count() == trainers);
    id
}

#[track_caller]
fn assert_saved(fixture: &Fixture, signal: &str, trainers: usize, script: &str) {
    let output = fixture.file("out");
    assert_eq!(output.matches(&saved(signal)).count(), trainers, "{script}: {output}");
}

fn a_trainer_hears_one_sigterm_and_keeps_its_worker() {
    // With this grace, a worker that never got its own SIGTERM would fail the wait.
    let fixture = Fixture::with_links("jobs.kill_wait = '9m'");
    let scripts = [
        ("exec probe train", 1),
        ("sh -c 'probe train; true'; true", 1),
        ("probe train 2>&1 | cat | tee /dev/null", 1),
        ("timeout 1h probe train; true", 1),
        ("srun probe train; true", 1),
        ("exec srun probe train", 1),
        ("srun sh -c 'probe train; true' | cat", 1),
        ("srun -n2 --overcommit --label --kill-on-bad-exit probe train; true", 2),
        ("trap 'kill $!; wait' TERM; srun probe train & wait", 1),
        ("trap 'kill $!; wait' TERM; probe train & wait", 1),
        ("trap 'sleep 0.1; kill $!' TERM; probe train & wait", 1),
        ("trap : TERM; probe train; true", 1),
        ("jobfence exec $SLURM_JOB_ID probe train; true", 1),
    ];
    for (script, trainers) in scripts {
        let id = start_training(&fixture, "", script, trainers);
        fixture.sh(Alice, &format!("scancel {id}")).ok();
        fixture.wait(id).assert_ended("CANCELLED", "cancelled");
        assert_saved(&fixture, "TERM", trainers, script);
    }
}

fn a_compressed_log_is_whole() {
    let fixture = Fixture::with_links("jobs.kill_wait = '9m'");
    let id = start_training(&fixture, "", "probe train | tee /dev/stderr | gzip > log.gz", 1);
    fixture.sh(Alice, &format!("scancel {id}")).ok();
    fixture.wait(id);
    assert_has(fixture.sh(Alice, "zcat log.gz").ok(), &saved("TERM"));
}

fn the_time_limit_and_preemption_let_it_save_too() {
    let fixture = Fixture::with_links(
        "[queue]\ndefault_partition = 'low'\npartitions.low = {}\npartitions.high.preempts = ['low']",
    );
    let script = "srun probe train; true";
    let id = start_training(&fixture, "-t 10", script, 1);
    fixture.sh(Alice, &format!("jobfence update {id} --time 1ms")).ok();
    fixture.wait(id).assert_ended("TIMEOUT", "time limit");
    assert_saved(&fixture, "TERM", 1, script);

    let id = start_training(&fixture, "--exclusive --no-requeue", script, 1);
    fixture.sh(Alice, "sbatch --wait -p high --wrap true").ok();
    assert_eq!(fixture.wait(id)["state"], "PREEMPTED");
    assert_saved(&fixture, "TERM", 1, script);
}

fn a_warning_reaches_each_task_once_and_no_worker() {
    let fixture = Fixture::with_links("");
    let (one, two) = ("exec srun probe train", "srun -n2 --overcommit probe train; true");
    for (script, trainers, warn) in [
        (two, 2, "scancel -s USR1 $id"),
        (two, 2, "jobfence update $id --time 5m1ms"),
        (one, 1, "scancel -b -s USR1 $id"),
        (one, 1, "jobfence signal $id USR1"),
    ] {
        let id = start_training(&fixture, "-t 60 --signal USR1@300", script, trainers);
        fixture.sh(Alice, &format!("id={id}; {warn}")).ok();
        fixture.wait(id).assert_ended("COMPLETED", "code 0");
        assert_saved(&fixture, "USR1", trainers, warn);
    }
}

fn a_signal_to_every_process_is_not_passed_on_again() {
    let fixture = Fixture::with_links("");
    let id = start_training(&fixture, "", "trap : INT; srun probe train", 1);
    fixture.sh(Alice, &format!("scancel --full -s INT {id}")).ok();
    fixture.wait(id).assert_ended("COMPLETED", "code 0");
    assert_saved(&fixture, "INT", 1, "scancel --full");
}

fn a_clients_signal_spares_the_worker() {
    let fixture = Fixture::new();
    let (bare, in_shell) = ("probe train", "sh -c 'probe train; true'");
    for (command, signal, name) in [
        (bare, SIGTERM, "TERM"),
        (bare, SIGUSR1, "USR1"),
        (bare, SIGINT, "INT"),
        (in_shell, SIGTERM, "TERM"),
    ] {
        let mut run = fixture.spawn(Alice, &format!("run --kill-wait 9m -- {command}"));
        assert_eq!(run.line(), "ready");
        run.signal(signal);
        assert_eq!(run.line(), saved(name), "{command}");
        run.wait();
    }
}

fn a_long_save_outlives_the_shell_above_it() {
    let fixture = Fixture::with_links("");
    let train = "env SAVE_MS=2500 probe train";
    for (signal, name) in [(SIGTERM, "TERM"), (SIGINT, "INT")] {
        let mut run = fixture.spawn(Alice, &format!("run -- dash -c 'srun {train}; true'"));
        assert_eq!(run.line(), "ready");
        run.signal(signal);
        assert_eq!(run.line(), saved(name));
        run.wait();

        let script = format!("exec dash -c '{train}; true'");
        let id = start_training(&fixture, "", &script, 1);
        fixture.sh(Alice, &format!("scancel --full -s {name} {id}")).ok();
        fixture.wait(id);
        assert_has(fixture.file("out"), &format!("saved after 1 {name}"));
    }
}

fn one_failed_task_lets_the_others_save() {
    let fixture = Fixture::with_links("");
    let task = "if [ $SLURM_PROCID = 0 ]; then probe train > out; true
        else until grep -qs ready out; do sleep 0.1; done; exit 3; fi";
    let ran =
        fixture.sh(Alice, &format!("srun -n2 --overcommit --kill-on-bad-exit sh -c '{task}'"));
    ran.fails(3, "task 1: Exited with exit code 3");
    assert_saved(&fixture, "TERM", 1, task);
}

fn a_death_by_the_jobs_own_warning_is_named() {
    let fixture = Fixture::with_links("");
    let origin = "killed by SIGUSR1, which was its own --signal warning, 5m before the time limit";
    let (_, report) = fixture.run(Alice, "-t 5m1s --signal USR1@300 sleep 600");
    report.assert_ended("FAILED", origin);

    let id = start_training(
        &fixture,
        "-t 60 --signal USR1@300",
        "srun sh -c 'echo ready; sleep 600'",
        1,
    );
    fixture.sh(Alice, &format!("jobfence update {id} --time 5m1ms")).ok();
    assert_has(fixture.wait(id)["notes"].to_string(), origin);
    assert_has(fixture.file("out"), origin);
}

/// Whether a job with these options can signal, and can trace, a process of its user's.
fn reaches(fixture: &Fixture, job: &str, pid: i64) -> [bool; 2] {
    [format!("kill -0 {pid}"), format!("head -c1 /proc/{pid}/environ")]
        .map(|line| fixture.sh(Alice, &format!("{job} sh -c '{line}'")).status.success())
}

fn a_jobs_signals_stay_inside_it() {
    let fixture =
        Fixture::with_hooks(&[("epilog", "kill -0 $(< $work/outsider) && log reached")], "");
    // Under a name that nothing else on this machine has.
    let name = format!("nap{}", fixture.daemon_pid());
    fixture.sh(Alice, &format!("cp /bin/sleep {name}")).ok();
    let other = fixture.start(Alice, &format!("-- sh -c 'echo ready; exec ./{name} 600'"));
    let pid = fixture.main_pid(other);
    fixture.sh(Alice, &format!("echo {pid} > outsider")).ok();
    let kill = format!(
        "./{name} 600 & until grep -q {name} /proc/$!/comm; do :; done; pkill -x {name}; wait $!; echo $?"
    );
    let (ran, report) = fixture.run(Alice, &format!("-- sh -c '{kill}'"));
    assert_eq!((ran.ok().as_str(), is_alive(pid)), ("143", true));
    assert_eq!((report.text("/enforcement/signals"), &*fixture.file("log")), ("kernel", "reached"));
    assert_eq!(reaches(&fixture, "jobfence run --", pid), [false; 2]);
}

fn steps_and_logins_reach_each_other() {
    let fixture = Fixture::with_links("");
    let id = fixture.occupy(Alice, "");
    let step = fixture.spawn(Alice, &format!("exec {id} -- sh -c 'echo $$; exec sleep 600'"));
    for pid in [fixture.main_pid(id), step.line().parse().unwrap()] {
        for joining in [format!("jobfence exec {id} --"), format!("srun --overlap --jobid {id}")] {
            assert_eq!(reaches(&fixture, &joining, pid), [true; 2], "{joining}");
        }
    }
    let login = format!(
        "PAM_TYPE=open_session PAM_USER={0} jobfence adopt && grep -q step_extern /proc/self/cgroup &&
        exec setpriv --reuid {0} --regid {1} --clear-groups sh -c 'kill -0 {2} && echo reached; exec sleep 600'",
        Alice.name(),
        Alice.account().gid,
        fixture.main_pid(id)
    );
    let mut login = fixture.shell(Root, &login).background();
    assert_eq!(login.line(), "reached");
    fixture.sh(Alice, &format!("scancel {id}")).ok();
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&login.wait()), Some(libc::SIGTERM));
}

fn a_job_or_a_site_can_share_signals() {
    let fixture = Fixture::with_links("");
    let outsider = fixture.shell(Alice, "exec sleep 600").background();
    for job in ["jobfence run --share-signals --", "JOBFENCE_SHARE_SIGNALS=1 srun"] {
        assert_eq!(reaches(&fixture, job, outsider.pid()), [true; 2], "{job}");
    }
    for option in ["--share-signals", "--env JOBFENCE_SHARE_SIGNALS=1"] {
        assert_eq!(
            fixture.run(Alice, &format!("{option} true")).1["enforcement"]["signals"],
            "none"
        );
    }
    let fixture = Fixture::with_config("isolation.signals = false");
    assert_eq!(reaches(&fixture, "jobfence run --", outsider.pid()), [true; 2]);
    assert_eq!(fixture.node()["enforcement"]["signals"], "none");
}

fn set_uid_programs_and_containers_work_in_the_scope() {
    let fixture = Fixture::new();
    fixture.sh(Root, "install -m 4755 /usr/bin/id ../bin/root-id").ok();
    assert_eq!(fixture.run(Alice, "-- root-id -u").0.ok(), "0");
    let container = "unshare --map-root-user --mount --pid --fork --mount-proc";
    let inside = "sh -c 'mount -t tmpfs own /mnt && echo $$'";
    assert_eq!(fixture.run(Alice, &format!("-- {container} {inside}")).0.ok(), "1");
}
