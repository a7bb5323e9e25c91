//! Shares with the stand-in MPS daemon, and a workload that allocates through the stand-in CUDA.

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, MIB, Report, assert_has, is_alive, kill, parent_of, read, until};

tests![
    each_share_has_a_private_daemon_as_its_own_user,
    one_process_is_refused_and_the_reason_gives_peak_and_limit,
    every_way_round_mps_meets_the_watchdog,
    clients_are_terminated_before_sigkill,
    the_daemon_shares_the_jobs_pid_namespace,
    a_dead_daemon_is_noted_and_the_limit_still_holds,
    a_daemon_that_cannot_be_set_up_stops_the_launch,
    a_job_can_be_cancelled_while_its_daemon_hangs,
    a_lost_supervisor_leaves_no_daemon,
    shares_work_without_mps,
    a_job_can_do_without_mps,
    a_process_that_fills_its_mps_limit_is_not_killed,
    run_without_a_daemon_has_mps_too,
];

const SHARE: &str = "--cpus 1 --mem 32M --gpus t4:1 --gpu-mem 2G";

/// The daemon first, then its server.
pub fn mps_pids(fixture: &Fixture, id: u64) -> Vec<i64> {
    let mut pids: Vec<i64> = read(fixture.cgroup(id).join("mps/cgroup.procs"))
        .lines()
        .map(|pid| pid.parse().unwrap())
        .collect();
    let supervisor = parent_of(fixture.main_pid(id));
    pids.sort_by_key(|pid| parent_of(*pid) != supervisor);
    pids
}

fn each_share_has_a_private_daemon_as_its_own_user() {
    let fixture = Fixture::with_gpus("", "");
    let free = fixture.node().number("/free_memory_bytes");
    let first = fixture.hold_gpu(Alice, "--gres mps:t4:25", 1000);
    let second = fixture.hold_gpu(Bob, "--gpus t4:1 --gpu-mem 512M", 100);
    assert_eq!(free - fixture.node().number("/free_memory_bytes"), 2.0 * (32.0 + 64.0) * MIB);
    let questions = r"stat -c %U:%a $CUDA_MPS_PIPE_DIRECTORY; echo $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE
        (echo get_default_device_pinned_mem_limit 0; echo get_default_active_thread_percentage) | ./nvidia-cuda-mps-control";
    for (id, user, answers) in
        [(first, Alice, "0=3488M 25\n3G\n25.0"), (second, Bob, "0=448M 100\n448M\n100.0")]
    {
        let seen = fixture.sh(user, &format!("jobfence exec {id} -- sh -c '{questions}'")).ok();
        assert_eq!(seen, format!("{}:700\n{answers}", user.name()));
        let owners: Vec<_> = mps_pids(&fixture, id)
            .iter()
            .map(|pid| fixture.sh(Root, &format!("stat -c %U /proc/{pid}")).ok())
            .collect();
        assert_eq!(owners, [user.name(), user.name()]);
    }
    assert_eq!(fixture.sh(Root, "ls -A /run/jobfence-mps").ok(), "");
    let nested = "jobfence run --cpus 1 --mem 32M -- sh -c 'env | grep -c -e CUDA -e APPTAINER'";
    assert_eq!(fixture.sh(Alice, &format!("jobfence exec {first} -- {nested}")).out, "0\n");

    let pids = mps_pids(&fixture, first);
    let libraries = format!("LD_LIBRARY_PATH={}\0", fixture.work.display());
    assert_has(read(format!("/proc/{}/environ", pids[0])), &libraries);
    until("the peak is seen", || {
        fixture.show(first).number("/usage/gpu/memory_peak_bytes") == 1100.0 * MIB
    });
    fixture.release(first);
    assert!(!pids.into_iter().any(is_alive));
    assert_eq!(
        (fixture.gpu_log(), &fixture.show(first)["notes"]),
        ("mps-quit".to_owned(), &serde_json::json!([]))
    );
    fixture.release(second);
}

fn one_process_is_refused_and_the_reason_gives_peak_and_limit() {
    let fixture = Fixture::with_gpus("", "");
    let neighbour = fixture.hold_gpu(Bob, "--gpus t4:1 --gpu-mem 8G", 8000);
    for unset in ["", "-u CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] {
        let seen = "until jobfence show $JOBFENCE_JOB_ID | grep -q \"[6]00 MiB of GPU\"; do sleep 0.1; done";
        let (ran, report) = fixture.run(
            Alice,
            &format!("{SHARE} -- env {unset} ./workload 500 sh -c '{seen}; ./workload 4096'"),
        );
        ran.fails(1, "CUDA error 2");
        report.assert_ended("FAILED", "exited with code 1 (GPU memory peaked at ");
        assert_has(report.text("/reason"), "00 MiB of the job's 2 GiB limit)");
    }
    fixture.release(neighbour);
}

fn every_way_round_mps_meets_the_watchdog() {
    let mut fixture = Fixture::with_gpus("", "");
    let neighbour = fixture.hold_gpu(Bob, "--gpus t4:1 --gpu-mem 8G", 8000);
    let ways = [
        "./workload 1436 ./workload 1436",
        "env CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=1=2048M ./workload 2972",
        "env -u CUDA_MPS_PIPE_DIRECTORY ./workload 2972",
    ];
    for way in ways {
        let gate =
            "mkfifo -m 666 gate.$JOBFENCE_JOB_ID; echo ready; read x < gate.$JOBFENCE_JOB_ID";
        let id = fixture.start(Alice, &format!("{SHARE} -- sh -c '{gate}; {way} sleep 600'"));
        let supervisor = parent_of(fixture.main_pid(id));
        fixture.stop_daemon(SIGKILL);
        fixture.open_gate(id);
        until("the offender is gone", || !is_alive(supervisor));
        fixture.start_daemon();
        fixture
            .wait(id)
            .assert_ended("OUT_OF_MEMORY", "held 3 GiB of GPU memory, over its 2 GiB limit");
    }
    fixture.release(neighbour);
}

fn clients_are_terminated_before_sigkill() {
    let fixture = Fixture::with_gpus("", "");
    let id = fixture.start(
        Alice,
        &format!(
            "{SHARE} --kill-wait 1 -- sh -c 'trap \"\" TERM; exec ./workload 100 probe stubborn'"
        ),
    );
    // A step's leftover client goes, and the job's other client stays.
    let step = "mkfifo up; ./workload 100 sh -c \"echo > up; exec sleep 600\" > /dev/null 2>&1 & read x < up; echo $!";
    let leftover = fixture.sh(Alice, &format!("jobfence exec {id} -- sh -c '{step}'")).ok();
    assert_eq!(fixture.gpu_log(), format!("terminate_client {leftover}"));
    let main = fixture.main_pid(id);
    fixture.sh(Alice, &format!("jobfence cancel {id}")).ok();
    fixture.wait(id).assert_ended("CANCELLED", "killed 1s after SIGTERM");
    assert_eq!(
        fixture.gpu_log(),
        format!("terminate_client {leftover}\nterminate_client {main}\nmps-quit")
    );
}

fn a_dead_daemon_is_noted_and_the_limit_still_holds() {
    let fixture = Fixture::with_gpus("", "");
    let id = fixture.hold_gpu(Alice, "--gpus t4:1 --gpu-mem 2G", 100);
    let pids = mps_pids(&fixture, id);
    kill(pids[0], SIGKILL);
    until("it is noted", || {
        fixture.show(id)["notes"].to_string().contains("MPS daemon was killed by SIGKILL")
    });
    fixture.sh(Alice, &format!("jobfence exec {id} -- ./workload 4000 sleep 600"));
    fixture.wait(id).assert_ended("OUT_OF_MEMORY", "of GPU memory");
    assert!(!is_alive(pids[1]));
}

fn a_daemon_that_cannot_be_set_up_stops_the_launch() {
    let cases = [
        ("mps-daemon 1", "it exited with code 1"),
        ("mps-limit 1", "after setting 1.9 GiB and 100 % of the threads, it reads \"100.0"),
        ("mps-server 1", "its server did not start: Server "),
        ("mps-daemon hang", "Cannot find MPS control daemon process"),
    ];
    let fixture = Fixture::with_gpus("", "");
    for (fault, reason) in cases {
        fixture.simulate(&format!("fail {fault}"));
        fixture.run(Alice, &format!("{SHARE} touch ran")).1.assert_ended("NODE_FAIL", reason);
    }
    assert!(!fixture.work.join("ran").exists());
}

fn a_job_can_be_cancelled_while_its_daemon_hangs() {
    let mut fixture = Fixture::with_gpus_only("fail mps-daemon hang");
    fixture.configure("[gpu]\ntimeout = \"1h\"");
    fixture.start_daemon();
    let id = fixture.submit(Alice, &format!("{SHARE} touch ran"));
    until("it is being set up", || {
        fixture.show(id).text("/reason").ends_with("its GPU share is being set up")
    });
    fixture.sh(Alice, &format!("jobfence cancel {id}")).ok();
    fixture.wait(id).assert_ended("CANCELLED", "cancelled");
    assert!(!fixture.work.join("ran").exists());
}

fn a_lost_supervisor_leaves_no_daemon() {
    let fixture = Fixture::with_gpus("", "");
    let id = fixture.hold_gpu(Alice, "--gres mps:t4:100", 100);
    let pids = mps_pids(&fixture, id);
    kill(parent_of(fixture.main_pid(id)), SIGKILL);
    fixture.wait(id).assert_ended("NODE_FAIL", "supervisor died");
    assert!(!pids.into_iter().any(is_alive));
    fixture.run(Bob, "--gpus t4:1 true").0.ok();
}

fn shares_work_without_mps() {
    for (config, notes) in [("mps = false", 0), ("mps_control = \"/no/such/program\"", 1)] {
        let (_, report) = Fixture::with_gpus("", config)
            .run(Alice, &format!("{SHARE} ./workload 4000 sleep 600"));
        report.assert_ended("OUT_OF_MEMORY", "of GPU memory");
        assert_eq!(report["allocation"]["mps"], false);
        assert_eq!(
            report["notes"].to_string().matches("the node lacks /no/such/program").count(),
            notes
        );
    }
}

fn a_job_can_do_without_mps() {
    let fixture = Fixture::with_gpus("", "");
    let (_, report) = fixture.run(Alice, &format!("{SHARE} --no-mps ./workload 4000 sleep 600"));
    report.assert_ended("OUT_OF_MEMORY", "of GPU memory");
    assert_eq!(
        (&report["allocation"]["mps"], &report["notes"]),
        (&false.into(), &serde_json::json!([]))
    );
    fixture
        .sh(Alice, "jobfence sbatch --gres mps:50 --no-mps --wrap true")
        .fails(1, "only MPS can hold");
}

fn a_process_that_fills_its_mps_limit_is_not_killed() {
    let fixture = Fixture::with_gpus("surcharge GPU-c 20", "");
    // Its context takes 100 MiB.
    let fill = "limit=${CUDA_MPS_PINNED_DEVICE_MEM_LIMIT#0=}; exec ./workload $((${limit%M} - 100)) \"$@\"";
    let id = fixture.occupy_under(Alice, SHARE, &format!("sh -c '{fill}' -"));
    until("it is seen full", || {
        fixture.show(id).number("/usage/gpu/memory_peak_bytes") >= 2000.0 * MIB
    });
    fixture.release(id);
}

fn run_without_a_daemon_has_mps_too() {
    let fixture = Fixture::with_gpus_only("");
    let as_alice = format!("setpriv --reuid {} --regid 1 --clear-groups", Alice.name());
    for (become_user, place) in [("", "/run/"), (&as_alice, "/tmp/")] {
        let job = "sh -c 'echo $CUDA_MPS_PIPE_DIRECTORY; ./workload 4000'";
        let ran = fixture.sh(
            Root,
            &format!("./enter {become_user} jobfence run --standalone --gpu-mem 2G -- {job}"),
        );
        assert!(
            ran.out.starts_with(place)
                && std::fs::read_dir(ran.out.trim()).into_iter().flatten().count() == 0,
            "{ran:#?}"
        );
        ran.fails(1, "CUDA error 2");
    }
    assert_eq!(fixture.gpu_log(), "mps-quit\nmps-quit");
}

fn the_daemon_shares_the_jobs_pid_namespace() {
    let fixture = Fixture::with_gpus("", "");
    let job = "trap \"\" TERM; echo $$ > pid; exec ./workload 100 probe stubborn";
    let id =
        fixture.start(Alice, &format!("{SHARE} --isolate-pids --kill-wait 0 -- sh -c '{job}'"));
    fixture.sh(Alice, &format!("jobfence cancel {id}")).ok();
    fixture.wait(id).assert_ended("CANCELLED", "cancelled");
    assert_eq!(fixture.gpu_log(), format!("terminate_client {}\nmps-quit", fixture.file("pid")));
}
