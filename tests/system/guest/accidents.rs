//! Accidents, each committed by an ordinary user beside another user's job.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};
use serde_json::Value;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{
    Fixture, MIB, Ran, Report, assert_has, is_alive, kill, parent_of, read, until,
};

tests![
    takes_300_mb_under_a_64_mb_limit,
    a_child_is_killed_and_the_script_exits_0,
    with_group_kill_the_next_line_never_runs,
    forks_3000_times,
    a_true_fork_bomb_can_be_cancelled,
    spins_in_more_threads_than_it_has_cores,
    leaves_setsid_and_nohup_daemons,
    ignores_sigterm_at_its_time_limit,
    others_start_during_a_grace,
    a_200_mib_spike_lasts_100_ms,
    leaves_files_and_shared_memory,
    fills_its_scratch,
    fills_a_disk_that_has_project_quotas,
    opens_terminals_without_end,
    opens_a_gpu_that_it_was_not_given,
    runs_pkill_sleep,
    starts_work_through_systemd_run,
    its_prolog_hangs,
    ends_and_times_out_while_the_daemon_is_down,
    its_supervisor_is_killed,
    the_state_disk_fills,
    the_state_disk_runs_out_of_inodes,
];

/// Runs the accident, and checks that the neighbour is unharmed and that nothing is left.
fn beside_a_neighbour<T>(accident: impl FnOnce(&mut Fixture) -> T) -> T {
    on(Fixture::new(), accident)
}

fn on<T>(mut fixture: Fixture, accident: impl FnOnce(&mut Fixture) -> T) -> T {
    let neighbour = fixture.occupy(Bob, "-c 1 --mem 64M");
    let jobs = fixture.cgroup(neighbour).parent().unwrap().to_owned();
    let result = accident(&mut fixture);
    assert_eq!(fixture.sh(Root, "pgrep -a -u alice").out, "");
    assert_eq!(
        fixture.sh(Root, &format!("find {jobs:?} -name 'job_*' -printf '%f '")).ok(),
        format!("job_{neighbour}")
    );
    fixture.release(neighbour);
    result
}

fn commit(args: &str) -> (Ran, Value) {
    let (ran, report) = beside_a_neighbour(|fixture| fixture.run(Alice, args));
    for resource in ["memory", "cpu", "pids"] {
        assert_eq!(report["enforcement"][resource], "kernel");
    }
    (ran, report)
}

fn takes_300_mb_under_a_64_mb_limit() {
    let (_, report) = commit("--mem 64M -- probe hog 300 0");
    let pid = &report["steps"][0]["pid"];
    report.assert_ended(
        "OUT_OF_MEMORY",
        &format!("probe (pid {pid}) was killed at the job's 64 MiB memory limit (peak 64 MiB)"),
    );
    assert_eq!(report["usage"]["memory_peak_sampled"], false);
}

fn a_child_is_killed_and_the_script_exits_0() {
    let (ran, report) = commit("--mem 64M -- sh -c 'probe hog 256 0 & echo $!; wait; exit 0'");
    report.assert_ended("OUT_OF_MEMORY", &format!("probe (pid {})", ran.out.trim()));
    assert_eq!((report.number("/exit_code"), ran.status.code()), (0.0, Some(137)));
}

fn with_group_kill_the_next_line_never_runs() {
    let (ran, report) = commit("--mem 64M --oom-kill-job -- sh -c 'probe hog 256 0; echo next'");
    report.assert_ended("OUT_OF_MEMORY", "probe (pid");
    assert_eq!(ran.out, "");
}

fn forks_3000_times() {
    let (ran, report) = commit("-- probe forks 3000 0");
    report.assert_ended("FAILED", "hit its limit of 1024 processes");
    assert_eq!((ran.out.trim(), report.number("/usage/pids_peak")), ("1023", 1024.0));
}

fn a_true_fork_bomb_can_be_cancelled() {
    beside_a_neighbour(|fixture| {
        let bomb = "trap \"\" TERM; f() { f | f & }; f; exec probe hog 1 600000";
        let id = fixture
            .submit(Alice, &format!("--pids 100 --kill-wait 1 -o /dev/null -- bash -c '{bomb}'"));
        until("it hits its limit", || fixture.show(id)["usage"]["pids_limit_hit"] == true);
        fixture.run(Bob, "--mem 16M true").0.ok();
        fixture.sh(Alice, &format!("jobfence cancel {id}")).ok();
        fixture.wait(id).assert_ended("CANCELLED", "killed 1s after SIGTERM");
    });
}

fn spins_in_more_threads_than_it_has_cores() {
    let (ran, report) = commit("-c 1 -- probe spin 8 2000");
    assert_eq!(ran.ok(), report.text("/allocation/cpus"));
    report.assert_within("/efficiency/cpu", 0.1..1.1);
}

fn leaves_setsid_and_nohup_daemons() {
    let (_, report) = commit("-- sh -c 'setsid sleep 600 & nohup sleep 600 & sleep 0.5'");
    report.assert_ended("COMPLETED", "code 0");
    assert_has(report["notes"].to_string(), "and 1 more outlived the command");
}

fn ignores_sigterm_at_its_time_limit() {
    let (ran, report) = commit("-t 3s --kill-wait 2 -- probe stubborn");
    report.assert_ended("TIMEOUT", "reached its 3s time limit, and was killed 2s after SIGTERM");
    // The child is a worker, and waits for three quarters of the grace.
    for (who, due_ms, slack_ms) in [("parent", 3000, 100), ("child", 4500, 400)] {
        let arrival = ran.out.lines().find_map(|line| line.strip_prefix(&format!("{who} TERM ")));
        let late_ms = arrival.unwrap().parse::<i64>().unwrap() - due_ms;
        println!("SIGTERM reached the {who} {late_ms} ms after it was due");
        assert!(late_ms.abs() <= slack_ms);
    }
}

fn others_start_during_a_grace() {
    beside_a_neighbour(|fixture| {
        let id = fixture.start(Alice, "-t 1s --kill-wait 9m -- probe stubborn");
        until("its grace begins", || fixture.show(id)["state"] == "COMPLETING");
        fixture.run(Bob, "true").0.ok();
        fixture.sh(Alice, &format!("jobfence signal --all {id} KILL")).ok();
        fixture.wait(id).assert_ended("TIMEOUT", "1s time limit");
    });
}

fn a_200_mib_spike_lasts_100_ms() {
    let (_, report) = commit("--mem 300M -- probe spike 200 100");
    report.assert_ended("COMPLETED", "code 0");
    report.assert_within("/usage/memory_peak_bytes", 200.0 * MIB..210.0 * MIB);
}

fn shared_memory_mib() -> f64 {
    let all = read("/proc/meminfo");
    let line = all.lines().find(|line| line.starts_with("Shmem:")).unwrap();
    line.split_ascii_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

fn leaves_files_and_shared_memory() {
    beside_a_neighbour(|fixture| {
        let before = shared_memory_mib();
        let leave = "head -c 50M /dev/zero | tee $TMPDIR/left > /dev/shm/left; ipcmk -M 1M; echo ready; exec sleep 600";
        let id = fixture.start(Alice, &format!("--mem 200M -- sh -c '{leave}'"));
        assert!(shared_memory_mib() > before + 45.0);
        fixture.sh(Alice, &format!("jobfence update {id} --time 1s")).ok();
        let report = fixture.wait(id);
        report.assert_ended("TIMEOUT", "1s time limit");
        assert_eq!(report.number("/usage/scratch_discarded_bytes"), 100.0 * MIB);
        assert!(shared_memory_mib() < before + 5.0);
        let look = "sh -c 'ls /var/tmp/jobfence.*/left /dev/shm/left; ipcs -m | grep alice'";
        assert_eq!(
            (fixture.sh(Root, look).out, fixture.run(Alice, look).0.out),
            (String::new(), String::new())
        );
    });
}

fn fills_its_scratch() {
    beside_a_neighbour(|fixture| {
        let free = || {
            fixture
                .sh(Root, "df --output=avail -m /var/tmp | tail -n 1")
                .ok()
                .trim()
                .parse::<i64>()
                .unwrap()
        };
        let before = free();
        let fill = |place| format!("--mem 32M -- sh -c 'dd if=/dev/zero of={place}/filler bs=1M'");
        fixture
            .run(Alice, &fill("/dev/shm"))
            .1
            .assert_ended("OUT_OF_MEMORY", "of it scratch files");
        // Emulation would take minutes to write it all.
        let reserve = format!("fallocate -l {}M $TMPDIR/reserved", before - 700);
        let (ran, report) =
            fixture.run(Alice, &fill("$TMPDIR").replace("dd if", &format!("{reserve}; dd if")));
        report.assert_ended("FAILED", "the disk of /var/tmp was nearly full");
        assert!(!ran.err.contains("No space left"), "{ran:?}");
        for place in ["/tmp", "/var/tmp"] {
            let (ran, report) = fixture.run(Alice, &format!("--tmp 64M {}", fill(place)));
            report.assert_ended("FAILED", "filled its 64 MiB of scratch space");
            ran.fails(1, "No space left on device");
        }
        until("the disk has its space back", || free() > before - 8);
    });
}

fn fills_a_disk_that_has_project_quotas() {
    let mut fixture = Fixture::without_daemon();
    let mount = "truncate -s 200M ../image && mkfs.ext4 -q -m 0 -O quota,project ../image &&
        mkdir ../disk && mount -o loop,prjquota ../image ../disk";
    fixture.sh(Root, mount).ok();
    fixture.configure(&format!("isolation.disk_directory = {:?}", fixture.beside("disk")));
    fixture.start_daemon();
    on(fixture, |fixture| {
        let _undo = fixture.undo("umount --lazy ../disk");
        // No sampling could stop this in time.
        let (ran, report) = fixture.run(Alice, "-- sh -c 'fallocate -l 1G $TMPDIR/filler'");
        report.assert_ended("FAILED", "over its fair part");
        assert_eq!(report["enforcement"]["scratch"], "kernel");
        assert!(!ran.err.contains("No space left"), "{ran:?}");
        fixture.run(Alice, "-- sh -c 'fallocate -l 120M $TMPDIR/room'").0.ok();
    });
}

fn opens_terminals_without_end() {
    beside_a_neighbour(|fixture| {
        let hog = "ulimit -n 8192; while exec {fd}<> /dev/ptmx; do n=$((n + 1)); done 2>&-; echo ready $n";
        let id = fixture.start(Alice, &format!("-- bash -c '{hog}; exec sleep 600'"));
        assert_eq!(fixture.output(id), "ready 256");
        fixture.sh(Root, "true <> /dev/ptmx").ok();
        fixture.run(Bob, "-- sh -c 'true <> /dev/ptmx'").0.ok();
        fixture.sh(Alice, &format!("jobfence cancel {id}")).ok();
        fixture.wait(id).assert_ended("CANCELLED", "cancelled");
    });
}

fn opens_a_gpu_that_it_was_not_given() {
    beside_a_neighbour(|fixture| {
        fixture.sh(Root, "mknod -m 666 nvidia0 c 195 0").ok();
        fixture.sh(Alice, "cat nvidia0").fails(1, "No such device");
        fixture
            .run(Alice, "--env CUDA_VISIBLE_DEVICES=0 cat nvidia0")
            .0
            .fails(1, "Operation not permitted");
    });
}

fn runs_pkill_sleep() {
    beside_a_neighbour(|fixture| {
        let sleeper = fixture.start(Alice, "-- sh -c 'echo ready; exec sleep 600'");
        let pkill = "-- sh -c 'sleep 600 & sleep 1; pkill -c -u alice sleep'";
        assert_eq!(fixture.run(Alice, &format!("--isolate-pids {pkill}")).0.ok(), "1");
        assert_eq!(fixture.show(sleeper)["state"], "RUNNING");
        assert_has(fixture.run(Alice, pkill).0.err, "Operation not permitted");
        assert_eq!(fixture.show(sleeper)["state"], "RUNNING");
        assert_eq!(fixture.run(Alice, &format!("--share-signals {pkill}")).0.ok(), "2");
        fixture.wait(sleeper).assert_ended("FAILED", "SIGTERM");
    });
}

fn starts_work_through_systemd_run() {
    beside_a_neighbour(|fixture| {
        let _undo = fixture.undo("systemctl stop user@1001.service user-runtime-dir@1001.service");
        // The manager comes after the job has started, as with a later login.
        let escape = "env XDG_RUNTIME_DIR=/run/user/1001 systemd-run --user --wait --quiet true";
        let id = fixture.occupy(Alice, "");
        fixture.sh(Root, "systemctl start user@1001.service").ok();
        fixture.sh(Alice, escape).ok();
        fixture.sh(Alice, &format!("jobfence exec {id} -- {escape}")).fails(1, "Failed to connect");
        fixture.run(Alice, &format!("-- {escape}")).0.fails(1, "Failed to connect");
        fixture.release(id);
    });
}

fn its_prolog_hangs() {
    let prolog =
        "[ $SLURM_JOB_USER = bob ] || { echo mounting /data; setsid sleep 600 & log $!; wait; }";
    on(Fixture::with_hooks(&[("prolog", prolog)], "timeout = 5"), |fixture| {
        fixture.run(Alice, "-t 1s true").1.assert_ended("NODE_FAIL", "killed at its 5s timeout");
        assert_has(
            fixture.await_node("draining").text("/drain/reason"),
            "after saying \"mounting /data\"",
        );
        assert!(!is_alive(fixture.file("log").parse::<u32>().unwrap()));
    });
}

fn ends_and_times_out_while_the_daemon_is_down() {
    beside_a_neighbour(|fixture| {
        let (ends, overstays) = (fixture.occupy(Alice, ""), fixture.occupy(Alice, "-t 15s"));
        let supervisors = [ends, overstays].map(|id| parent_of(fixture.main_pid(id)));
        fixture.stop_daemon(SIGKILL);
        fixture.open_gate(ends);
        until("both have ended", || !supervisors.into_iter().any(is_alive));
        fixture.start_daemon();
        fixture.show(ends).assert_ended("COMPLETED", "code 0");
        fixture.show(overstays).assert_ended("TIMEOUT", "15s time limit");
        fixture.show(overstays).assert_within("/usage/elapsed_seconds", 15.0..16.0);
    });
}

fn its_supervisor_is_killed() {
    beside_a_neighbour(|fixture| {
        let id = fixture.start(Alice, "--tmp 16M -- sh -c 'setsid sleep 600 & echo ready; wait'");
        kill(parent_of(fixture.main_pid(id)), SIGKILL);
        fixture.wait(id).assert_ended("NODE_FAIL", "supervisor died");
        until("its disk is gone", || fixture.sh(Root, "losetup").ok().is_empty());
    });
}

fn the_state_disk_fills() {
    // To the last block that root may have, when ext4 still counts 16 MiB as free.
    exhaust_the_state_disk("fallocate -l 900M all; cat /dev/zero >> all");
}

fn the_state_disk_runs_out_of_inodes() {
    exhaust_the_state_disk("seq 2000 | xargs touch");
}

fn exhaust_the_state_disk(fill: &str) {
    let mut fixture = Fixture::without_daemon();
    fixture.sh(
        Root,
        "mkdir ../state && mkfs.ext4 -qb4096 -N512 ../image 1G && mount -o loop ../image ../state",
    )
    .ok();
    fixture.start_daemon();
    on(fixture, |fixture| {
        let id = fixture.occupy(Alice, "");
        let supervisor = parent_of(fixture.main_pid(id));
        fixture.sh(Root, &format!("mkdir ../state/filler && cd ../state/filler && {{ {fill}; }}"));
        assert_eq!(fixture.await_node("draining")["drain"]["cause"], "full_disk");
        fixture.sh(Alice, "jobfence submit true").fails(1, "the state disk is full");
        fixture.open_gate(id);
        until("the supervisor is done", || !is_alive(supervisor));
        fixture.sh(Root, "rm -r ../state/filler").ok();
        fixture.await_node("mixed");
        fixture.wait(id).assert_ended("COMPLETED", "code 0");
        fixture.stop_daemon(SIGTERM);
        fixture.start_daemon();
        fixture.run(Alice, "true").0.ok();
        fixture.sh(Root, "umount --lazy ../state").ok();
    });
}
