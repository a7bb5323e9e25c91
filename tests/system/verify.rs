//! `jobfence verify`.

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, H100, Report, assert_has};

tests![
    every_safe_accident_is_contained_beside_a_running_job,
    a_fence_that_is_off_fails_its_checks,
    the_gpu_checks_pass_and_leave_other_jobs_alone,
    the_gpu_checks_fail_where_the_fence_does,
    without_gpus_nothing_is_tried_and_that_is_no_pass,
];

/// Each check's result, by its first letter.
fn results(board: &serde_json::Value) -> String {
    board["drills"].as_array().unwrap().iter().map(|check| &check.text("/result")[..1]).collect()
}

fn the_gpu_checks_pass_and_leave_other_jobs_alone() {
    // Not the usual code for "no device".
    let fixture = Fixture::with_gpus(&format!("{H100}mig GPU-d\nfail no-control-node 304"), "");
    let other = fixture.hold_gpu(Bob, "--gres mps:t4:20", 2000);
    let board = fixture.sh(Root, "LD_LIBRARY_PATH=$PWD jobfence verify --gpu --json").json();
    assert_eq!(
        (results(&board), &board["passed"]),
        ("ppppppppp".to_owned(), &true.into()),
        "{board:#}"
    );
    assert_has(board.text("/drills/3/evidence"), "refused after");
    assert_has(board.text("/drills/4/evidence"), "OUT_OF_MEMORY");
    assert!(!fixture.gpu_log().contains("set-mode"));
    fixture.release(other);
}

fn the_gpu_checks_fail_where_the_fence_does() {
    // An ordinary user has no device filter, and this driver hides MPS's clients.
    let fixture = Fixture::with_gpus_only("fail nvmlDeviceGetMPSComputeRunningProcesses_v3 3");
    let as_alice = format!("setpriv --reuid {} --regid 1 --clear-groups", Alice.name());
    let ran = fixture.sh(
        Root,
        &format!("env -u JOBFENCE_SOCKET ./enter {as_alice} jobfence verify --gpu --json"),
    );
    assert_eq!(ran.status.code(), Some(1));
    let board = ran.json();
    assert_eq!(&results(&board)[..8], "nffpfpfp", "{board:#}");
    assert_has(board.text("/drills/4/evidence"), "and ran on");
}

fn without_gpus_nothing_is_tried_and_that_is_no_pass() {
    let ran =
        Fixture::with_config("[gpu]\nnvml_library = \"/none\"").sh(Root, "jobfence verify --gpu");
    assert_has(&ran.out, "this node has no GPUs");
    assert_has(&ran.out, "0 passed, 0 failed, 9 not tried.");
    ran.fails(1, "check 9 of 9");
}

fn every_safe_accident_is_contained_beside_a_running_job() {
    let fixture = Fixture::new();
    let other = fixture.occupy(Bob, "-c 1 --mem 32M");
    let ran = fixture.sh(Root, "jobfence verify --json");
    assert_has(&ran.err, "check 19 of 19");
    assert!(ran.status.success(), "{}", ran.out);
    assert_eq!(results(&ran.json()), "ppppppppppppppppnpp");
    assert_eq!(fixture.node()["drains"], serde_json::json!([]));
    fixture.release(other);
}

fn a_fence_that_is_off_fails_its_checks() {
    let fixture = Fixture::with_config(
        "[isolation]\nscratch = false\nipc = false\nuser_services = false\nsignals = false",
    );
    let ran = fixture.sh(Root, "jobfence verify --json");
    assert_eq!(ran.status.code(), Some(1));
    let board = ran.json();
    assert_eq!(results(&board), "pppppfffppffppppnpp", "{board:#}");
    let left = board.text("/drills/5/evidence").rsplit(' ').next().unwrap();
    assert!(left.starts_with("/dev/shm/") && !std::path::Path::new(left).exists());
}
