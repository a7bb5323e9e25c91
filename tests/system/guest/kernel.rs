//! What only a full cgroup v2 kernel, and systemd, can show.

use nix::sys::signal::Signal;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, MIB, Report, RunExt, assert_has, hierarchy, read, until};

tests![
    every_limit_is_in_the_kernel,
    a_limit_that_cannot_be_applied_stops_the_launch,
    cores_follow_the_numa_topology,
    the_nodes_shortage_is_not_the_jobs_fault,
    an_earlier_kill_outranks_a_later_timeout,
    a_kill_by_tmpfs_files_says_so,
    swap_is_used_only_on_request,
    io_limits_slow_the_job_but_not_its_death,
    the_daemon_is_sheltered_and_the_job_is_not,
    an_ordinary_user_gets_kernel_limits_from_systemd,
    a_delegated_subtree_is_enough,
    the_daemon_needs_no_configuration,
    a_full_state_disk_loses_no_outcome,
    an_unkillable_process_is_named_and_drains_the_node_while_it_lasts,
    a_limit_that_is_changed_is_put_back,
    a_device_filter_is_put_back_with_or_without_the_daemon,
    a_step_is_held_to_its_cpus_and_its_limits_are_put_back,
    a_controller_that_is_taken_away_comes_back,
    a_limit_that_a_parent_resets_is_put_back,
    the_first_reading_of_a_job_shows_what_it_does_now,
    a_subtree_without_the_memory_controller_is_refused,
];

fn every_limit_is_in_the_kernel() {
    let fixture = Fixture::new();
    let id = fixture.occupy(
        Alice,
        "--mem 1.25G --cpu-list 2-3 --pids 50 --io-read-iops 500 --io-write-bps 10M",
    );
    let job = fixture.cgroup(id);
    let disk = read("/sys/block/vda/dev");
    let expected = [
        ("work/memory.max", "1342177280".to_owned()),
        ("work/memory.swap.max", "0".to_owned()),
        ("work/pids.max", "50".to_owned()),
        ("work/io.max", format!("{disk} rbps=max wbps=10485760 riops=500 wiops=max")),
        ("cpuset.cpus.effective", "2-3".to_owned()),
        ("work/step_0/cgroup.procs", fixture.main_pid(id).to_string()),
    ];
    for (file, value) in expected {
        let found = read(job.join(file));
        assert!(found.lines().any(|line| line == value), "{file} holds {found}");
    }
    assert!(job.ends_with(format!("job_{id}")));
    let ceiling: f64 = read(job.join("../memory.max")).parse().unwrap();
    let [for_jobs, kept] =
        ["/memory_bytes", "/reserved_memory_bytes"].map(|key| fixture.node().number(key));
    assert!(ceiling > for_jobs && ceiling <= for_jobs + kept / 2.0, "{ceiling}");
    fixture.release(id);
    for (share, max) in [("1.5", "150000 100000"), ("0.005", "5000 1000000")] {
        let id = fixture.submit(Alice, &format!("--cpus {share} --mem 16M -- sleep 600"));
        until("the quota is set", || {
            fixture.show(id)["allocation"].is_object()
                && read(fixture.cgroup(id).join("cpu.max")) == max
        });
        fixture.sh(Alice, &format!("jobfence signal {id} KILL || jobfence cancel {id}")).ok();
    }
}

fn a_limit_that_cannot_be_applied_stops_the_launch() {
    let fixture = Fixture::new();
    let (_, first) = fixture.run(Alice, "true");
    let jobs = std::path::Path::new(first.text("/allocation/cgroup")).parent().unwrap();
    // The kernel takes this cpuset without complaint, and gives the parent's.
    std::fs::write(jobs.join("cpuset.cpus"), "0").unwrap();
    let (ran, report) = fixture.run(Alice, "--cpu-list 3 -- touch ran");
    report.assert_ended("NODE_FAIL", "job_2/cpuset.cpus: cpuset.cpus.effective reads \"0\"");
    ran.fails(125, "the fence could not be built: cannot set \"3\"");
    std::fs::write(jobs.join("cgroup.max.depth"), "1").unwrap();
    fixture
        .run(Alice, "-- touch ran")
        .1
        .assert_ended("NODE_FAIL", "job_3/work: Resource temporarily unavailable (os error 11)");
    assert!(!fixture.work.join("ran").exists());
}

fn cores_follow_the_numa_topology() {
    let fixture = Fixture::new();
    let cpus = ["-c 1", "-c 2", "-c 1"].map(|option| {
        fixture.show(fixture.occupy(Alice, option)).text("/allocation/cpus").to_owned()
    });
    assert_eq!(cpus, ["0", "2-3", "1"]);
}

fn the_nodes_shortage_is_not_the_jobs_fault() {
    let fixture = Fixture::new();
    let id = fixture
        .start(Alice, "--mem 1200M -- sh -c 'probe hog 1100 600000 & echo ready; wait; exit 0'");
    let current = fixture.cgroup(id).join("memory.current");
    until("the job holds its memory", || read(&current).parse::<f64>().unwrap() > 1100.0 * MIB);
    // Outside any job, and smaller than the job, so that the kernel picks the job.
    fixture.sh(Bob, "probe hog 850 0").ok();
    let report = fixture.wait(id);
    report.assert_ended(
        "NODE_FAIL",
        "because the node ran out of memory; the job was within its 1.2 GiB limit",
    );
    assert_eq!(
        (report.text("/cause"), &report.text("/reason")[..10]),
        ("node_memory", "probe (pid")
    );
}

fn an_earlier_kill_outranks_a_later_timeout() {
    let fixture = Fixture::new();
    let id = fixture.start(Alice, "--mem 32M -- sh -c 'probe hog 100 0; echo ready; sleep 600'");
    fixture.sh(Alice, &format!("jobfence update {id} --time 1ms")).ok();
    let report = fixture.wait(id);
    report.assert_ended("OUT_OF_MEMORY", "probe (pid");
    assert_has(report["notes"].to_string(), "later in step 0: the job reached its 1ms time limit");
}

fn a_kill_by_tmpfs_files_says_so() {
    let fill = "--mem 32M -- dd if=/dev/zero of=/dev/shm/filler bs=1M count=100";
    Fixture::new()
        .run(Alice, fill)
        .1
        .assert_ended("OUT_OF_MEMORY", "of it scratch files in /dev/shm");
    let fixture = Fixture::with_config("isolation.scratch = false");
    let _undo = fixture.undo("rm /dev/shm/filler");
    fixture.run(Alice, fill).1.assert_ended("OUT_OF_MEMORY", "of it shared memory or tmpfs files");
}

fn swap_is_used_only_on_request() {
    let fixture = Fixture::new();
    fixture
        .sh(Root, "fallocate -l 256M swap && chmod 600 swap && mkswap -q swap && swapon swap")
        .ok();
    let _undo = fixture.undo("swapoff swap");
    fixture.run(Alice, "--mem 32M -- probe hog 64 0").1.assert_ended("OUT_OF_MEMORY", "32 MiB");
    let (_, report) = fixture.run(Alice, "--mem 32M --swap 100M -- probe hog 64 0");
    report.assert_ended("COMPLETED", "code 0");
    report.assert_within("/usage/swap_peak_bytes", 30.0 * MIB..100.0 * MIB);
    fixture.sh(Root, "swapoff swap").ok();
    fixture.sh(Alice, "jobfence submit --swap 100M -- true").fails(1, "this node has 0 B of swap");
}

fn io_limits_slow_the_job_but_not_its_death() {
    let fixture = Fixture::new();
    let write = "dd if=/dev/zero of=data oflag=direct bs=1M count=4";
    let (_, report) = fixture.run(Alice, &format!("--io-write-bps 1M -- {write}"));
    assert!(report.number("/usage/elapsed_seconds") > 3.0, "{report:#}");
    assert_eq!(report["enforcement"]["io"], "kernel");
    let (_, report) = fixture.run(Alice, "--io-write-bps 1M --tmp 8M -- sh -c 'dd if=/dev/zero of=/tmp/data oflag=direct bs=1M count=4; sleep 3'");
    assert!(report.number("/usage/elapsed_seconds") > 6.0, "{report:#}");
    assert_eq!(report["limits_repaired"], 0);
    // At this rate the write in flight would take a quarter of an hour.
    let (_, report) =
        fixture.run(Alice, &format!("--io-write-bps 1K -t 2s --kill-wait 1 -- {write}"));
    report.assert_ended("TIMEOUT", "time limit");
}

fn the_daemon_is_sheltered_and_the_job_is_not() {
    let fixture = Fixture::new();
    let script = "cat /proc/$PPID/oom_score_adj /proc/$$/oom_score_adj; id -Gn; echo -1 > /proc/$$/oom_score_adj || echo denied";
    assert_eq!(
        fixture.run(Alice, &format!("-- sh -c '{script}'")).0.ok(),
        "-999\n0\nalice research\ndenied"
    );
}

fn an_ordinary_user_gets_kernel_limits_from_systemd() {
    let fixture = Fixture::without_daemon();
    let _undo = fixture.undo("systemctl stop user@1001.service user-runtime-dir@1001.service");
    fixture.sh(Root, "systemctl start user@1001.service").ok();
    let (ran, report) = fixture.run(Alice, "--standalone --mem 64M --cpus 1 -- probe hog 300 0");
    report.assert_ended("OUT_OF_MEMORY", "was killed at the job's 64 MiB memory limit");
    assert_has(report.text("/reason"), "probe (pid");
    assert_has(ran.err, "memory kernel, cpu kernel, pids kernel");
    until("the scope is gone", || {
        fixture.sh(Root, "find /sys/fs/cgroup/user.slice -name 'jobfence*'").out.is_empty()
    });
}

fn a_delegated_subtree_is_enough() {
    let mut fixture = Fixture::without_daemon();
    fixture.configure(&format!(
        "cgroup_root = {:?}",
        hierarchy().join("system.slice/delegated.scope")
    ));
    fixture.start_daemon_after(
        "wrapper='systemd-run --quiet --scope --unit delegated -p Delegate=yes -p MemoryMax=400M'",
    );
    assert_eq!(fixture.node().number("/memory_bytes"), 300.0 * MIB);
    let (_, report) = fixture.run(Alice, "--mem 64M -- probe hog 300 0");
    report.assert_ended("OUT_OF_MEMORY", "probe (pid");
    assert_has(report.text("/allocation/cgroup"), "/delegated.scope/jobs/job_1");
}

fn the_daemon_needs_no_configuration() {
    let fixture = Fixture::without_daemon();
    let mut daemon = fixture.spawn(Root, "daemon 2>&1");
    let _undo = fixture.undo("rm -r /var/lib/jobfence /run/jobfence");
    assert_has(daemon.line(), "metrics are at http://127.0.0.1:9759/metrics");
    assert_has(daemon.line(), "ready: ");
    let ran = fixture.sh(Alice, "env -u JOBFENCE_SOCKET jobfence run -- cat /proc/self/cgroup");
    assert_eq!(ran.ok(), "0::/jobfence/jobs/job_1/work/step_0");
    daemon.signal(Signal::SIGTERM);
    assert!(daemon.wait().success());
}

fn a_full_state_disk_loses_no_outcome() {
    let mut fixture = Fixture::without_daemon();
    let state = fixture.state_dir();
    fixture
        .sh(Root, &format!("mkdir {state:?} && mount -t tmpfs -o size=2M,mode=755 state {state:?}"))
        .ok();
    fixture.start_daemon();
    let id = fixture.occupy(Alice, "");
    let supervisor = crate::harness::parent_of(fixture.main_pid(id));
    fixture.sh(Root, &format!("cat /dev/zero > {state:?}/filler"));
    fixture.sh(Alice, "jobfence submit true").fails(1, "disk is full");
    fixture.open_gate(id);
    until("the supervisor is done", || !crate::harness::is_alive(supervisor));
    fixture.stop_daemon(Signal::SIGKILL);
    std::fs::remove_file(state.join("filler")).unwrap();
    fixture.start_daemon();
    fixture.wait(id).assert_ended("COMPLETED", "code 0");
    fixture.stop_daemon(Signal::SIGTERM);
    fixture.sh(Root, &format!("umount {state:?}")).ok();
}

fn an_unkillable_process_is_named_and_drains_the_node_while_it_lasts() {
    let mut fixture = Fixture::with_config("jobs.unkillable_after = 20");
    // A write to a frozen file system sleeps beyond the reach of SIGKILL.
    let freeze =
        "truncate -s 16M disk && mkfs.ext4 -q disk && mkdir frozen && mount -o loop disk frozen
                  chmod 777 frozen && fsfreeze --freeze frozen";
    fixture.sh(Root, freeze).ok();
    let id = fixture.start(Alice, "-c 1 --kill-wait 0 -- sh -c 'echo ready; echo > frozen/file'");
    let pid = fixture.main_pid(id);
    until("it is stuck", || read(format!("/proc/{pid}/status")).contains("State:\tD"));
    fixture.sh(Alice, &format!("jobfence cancel {id}")).ok();
    until("it is named", || fixture.show(id).text("/reason").contains(&format!("sh (pid {pid}) ")));
    assert_eq!(
        (fixture.show(id).text("/state"), fixture.node().text("/free_cpus")),
        ("COMPLETING", "1-3")
    );
    let drain = fixture.await_node("draining")["drain"].clone();
    assert_has(
        drain.text("/reason"),
        &format!("in job {id}, sh (pid {pid}) does not die of SIGKILL"),
    );
    fixture.stop_daemon(Signal::SIGKILL);
    fixture.start_daemon();
    assert_eq!(fixture.node()["drain"], drain);
    let waiting = fixture.submit(Bob, "true");
    fixture.sh(Root, "fsfreeze --unfreeze frozen").ok();
    fixture.wait(id).assert_ended("CANCELLED", "cancelled by alice");
    fixture.wait(waiting).assert_ended("COMPLETED", "code 0");
    assert_eq!((fixture.node().text("/state"), fixture.node().text("/free_cpus")), ("idle", "0-3"));
    fixture.sh(Root, "umount frozen").ok();
}

fn a_limit_that_is_changed_is_put_back() {
    let fixture = Fixture::new();
    let id = fixture.occupy(Alice, "--mem 32M --pids 50 -c 1");
    let job = fixture.cgroup(id);
    let files = ["work/memory.max", "work/pids.max", "cpuset.cpus", "../memory.max"]
        .map(|name| job.join(name));
    let before = files.clone().map(read);
    fixture.await_watch_on(id, &job);
    for (file, value) in files.iter().zip(["max", "max", "0-3", "max"]) {
        std::fs::write(file, value).unwrap();
    }
    until("all are back", || files.clone().map(read) == before);
    until("all are logged", || fixture.log().matches("repaired a limit").count() == 4);
    assert_has(
        fixture.log(),
        r#"work/memory.max had been changed to \"max\", and was put back to \"33554432\""#,
    );
    assert_eq!(fixture.show(id)["limits_repaired"], 3);
    fixture.release(id);
}

fn a_device_filter_is_put_back_with_or_without_the_daemon() {
    let mut fixture = Fixture::new();
    let id = fixture.occupy(Alice, "-c 1");
    let job = fixture.cgroup(id);
    let detach = format!("probe detach {}", job.display());
    fixture.await_watch_on(id, &job);
    fixture.sh(Root, &detach).ok();
    until("it is put back", || fixture.log().contains("the device filter had been detached"));
    fixture.stop_daemon(nix::sys::signal::SIGKILL);
    fixture.sh(Root, &detach).ok();
    until("it is there to be detached again", || fixture.sh(Root, &detach).status.success());
    fixture.start_daemon();
    until("all are counted", || fixture.show(id)["limits_repaired"] == 3);
    fixture.release(id);
}

fn a_step_is_held_to_its_cpus_and_its_limits_are_put_back() {
    let fixture = Fixture::with_links("");
    let task = "taskset -p ff $$ > /dev/null; nproc; read x < gate";
    fixture.sh(Alice, "mkfifo gate").ok();
    let script = format!("#!/bin/sh\nsrun -n1 -c1 --mem 32 sh -c '{task}'");
    fixture.shell(Alice, "sbatch -o out -n2 --mem 128").feed(script.as_bytes()).ok();
    until("the step runs", || fixture.sh(Alice, "cat out").out.trim() == "1");
    let step = fixture.cgroup(1).join("work/step_1");
    let files = ["memory.max", "cpuset.cpus"].map(|name| step.join(name));
    let before = files.clone().map(read);
    fixture.await_watch_on(1, &step);
    for (file, value) in files.iter().zip(["max", "0-3"]) {
        std::fs::write(file, value).unwrap();
    }
    until("both are back", || files.clone().map(read) == before);
    fixture.sh(Alice, "echo > gate").ok();
    fixture.wait(1).assert_ended("COMPLETED", "exited with code 0");
}

fn a_controller_that_is_taken_away_comes_back() {
    let fixture = Fixture::new();
    let id = fixture.occupy(Alice, "");
    let job = fixture.cgroup(id);
    let strip = "for level in work . ../shared .. ../..; do echo -memory > \"$0/$level/cgroup.subtree_control\"; done";
    fixture.shell(Root, strip).arg(job).run();
    fixture.wait(id).assert_ended("NODE_FAIL", "memory.");
    fixture
        .run(Alice, "--mem 32M -- probe hog 100 0")
        .1
        .assert_ended("OUT_OF_MEMORY", "probe (pid");
}

fn a_limit_that_a_parent_resets_is_put_back() {
    let fixture = Fixture::new();
    let id = fixture.occupy(Alice, "--cpus 0.5");
    let job = fixture.cgroup(id);
    let (quota, controllers) = (job.join("cpu.max"), job.with_file_name("cgroup.subtree_control"));
    let before = read(&quota);
    assert!(!before.starts_with("max"), "{before}");
    fixture.await_watch_on(id, &job);
    for change in ["-cpu", "+cpu"] {
        std::fs::write(&controllers, change).unwrap();
    }
    until("the quota is back", || read(&quota) == before);
    fixture.release(id);
}

fn the_first_reading_of_a_job_shows_what_it_does_now() {
    let fixture = Fixture::new();
    let spin = "sh -c 'timeout 2 sha1sum /dev/zero; sleep 9; exec \"$@\"' sh";
    let id = fixture.occupy_under(Alice, "-c 1", spin);
    let view = fixture.sh(Alice, "jobfence top --json").json();
    view.assert_within("/jobs/0/reading/cpu_seconds", 0.5..9.0);
    let busy = view["jobs"][0]["reading"]["cpus_busy"].as_f64().unwrap();
    let mean = view["jobs"][0]["reading"]["cpu_seconds"].as_f64().unwrap() / 11.0;
    assert!(busy < mean * 0.6, "{view}");
    fixture.release(id);
}

fn a_subtree_without_the_memory_controller_is_refused() {
    let fixture = Fixture::without_daemon();
    let _undo = fixture.undo("find /sys/fs/cgroup/bare -type d -delete");
    fixture.sh(Root, "mkdir /sys/fs/cgroup/bare && echo +pids +cpu +cpuset > /sys/fs/cgroup/bare/cgroup.subtree_control").ok();
    fixture.configure("cgroup_root = '/sys/fs/cgroup/bare/ours'");
    fixture
        .sh(Root, "jobfence daemon --config ../config.toml")
        .fails(1, "memory: level watched; no v2 controller (not delegated");
}
