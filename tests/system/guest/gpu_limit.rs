//! The driver's limit on a cgroup, which needs the misc or dmem controller.

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, kill, parent_of};

tests![
    the_driver_refuses_every_way_round_mps,
    a_limit_that_cannot_be_set_stops_the_launch,
    a_lost_supervisors_limit_is_cleared,
    verify_passes_at_level_kernel,
];

const NEW_DRIVER: &str = "driver 615.71.09\n";
const SHARE: &str = "--cpus 1 --mem 32M --gpus t4:1 --gpu-mem 2G --gpu-isolation kernel";

fn the_driver_refuses_every_way_round_mps() {
    let fixture = Fixture::with_gpus(NEW_DRIVER, "");
    let neighbour = fixture.hold_gpu(Bob, "--gpus t4:1 --gpu-mem 8G", 8000);
    for way in ["./workload 1436 ./workload 1436", "env -u CUDA_MPS_PIPE_DIRECTORY ./workload 2972"]
    {
        let (ran, report) = fixture.run(Alice, &format!("{SHARE} -- {way} sleep 600"));
        ran.fails(1, "CUDA error 2");
        report.assert_ended("FAILED", "of the job's 2 GiB limit");
        assert_eq!(report["enforcement"]["gpu"], "kernel");
    }
    // What the driver grants of the server's allowance is no reason for a kill.
    fixture
        .run(Alice, &format!("{SHARE} -- env -u CUDA_MPS_PIPE_DIRECTORY ./workload 2000 sleep 2"))
        .0
        .ok();
    assert_eq!(fixture.live("limit").len(), 1);
    fixture.release(neighbour);
    assert_eq!(fixture.live("limit"), [""; 0]);
}

fn a_limit_that_cannot_be_set_stops_the_launch() {
    let fixture = Fixture::with_gpus(NEW_DRIVER, "");
    // The scan's probe works, and then the job's own call does not.
    for (how, reason) in
        [("4", "the current user does not have permission"), ("hang", "NVML gave no answer in 8s")]
    {
        fixture.simulate(&format!("{NEW_DRIVER}fail job-limit {how}"));
        let (_, report) = fixture.run(Alice, &format!("{SHARE} touch ran"));
        report
            .assert_ended("NODE_FAIL", &format!("limit on GPU memory could not be set: {reason}"));
    }
    assert!(!fixture.work.join("ran").exists());

    fixture.simulate(&format!("{NEW_DRIVER}fail nvmlDeviceSetMemoryLimits_v1 3"));
    assert_eq!(fixture.run(Alice, &format!("{SHARE} true")).1["enforcement"]["gpu"], "hardware");
}

fn a_lost_supervisors_limit_is_cleared() {
    let fixture = Fixture::with_gpus(NEW_DRIVER, "");
    let id = fixture.hold_gpu(Alice, "--gpu-mem 1G", 100);
    assert_eq!(fixture.live("limit").len(), 1);
    kill(parent_of(fixture.main_pid(id)), SIGKILL);
    fixture.wait(id).assert_ended("NODE_FAIL", "supervisor died");
    assert_eq!(fixture.live("limit"), [""; 0]);
}

fn verify_passes_at_level_kernel() {
    let board = Fixture::with_gpus_only(NEW_DRIVER)
        .sh(Root, "env -u JOBFENCE_SOCKET ./enter jobfence verify --gpu")
        .ok();
    assert_eq!(board.matches("refused after").count(), 5, "{board}");
    assert_eq!(board.matches("(gpu: kernel)").count(), 5, "{board}");
}
