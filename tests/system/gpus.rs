//! Whole GPUs: a simulated NVML, and the real device filter on real device nodes.
//!
//! No driver stands behind the nodes, so an open that the filter allows fails with ENXIO, and one
//! that it denies with EPERM. The minors are high, to miss any real card.

use std::fs;

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, MIB, Report, RunExt, assert_has, is_alive, parent_of, until};

tests![
    a_job_opens_its_own_gpus_only,
    the_filter_and_the_ledger_outlive_the_daemon,
    cores_are_near_the_gpu,
    a_gpu_in_outside_use_is_withheld_and_holds_up_nobody,
    a_gpu_is_handed_on_only_when_its_memory_is_free,
    a_lost_or_sliced_gpu_takes_no_other_with_it,
    a_node_without_a_driver_says_why_and_runs_cpu_jobs,
    a_hung_or_crashed_nvml_never_hangs_the_daemon,
    run_without_a_daemon_fences_gpus_too,
    the_report_has_gpu_memory_and_utilisation,
    a_failing_gpu_ends_its_job_and_no_other,
    a_fault_while_the_daemon_is_down_still_withdraws_the_gpu,
    a_hung_watcher_costs_readings_but_not_the_job,
    a_card_that_asks_for_a_reset_while_idle_is_withheld,
];

/// Prints the nodes that the filter lets us open.
pub const OPENABLE: &str = r#"sh -c 'for node in $(find dev/nvidia* dev/infiniband -type c | sort); do (: < $node) 2>&1 | grep -q "not permitted" || echo ${node##*/}; done | sed s/nvidia-*// | xargs'"#;

fn a_job_opens_its_own_gpus_only() {
    let fixture = Fixture::with_gpus("", "");
    assert_eq!(fixture.sh(Alice, OPENABLE).ok(), "infiniband uvm 200 201 202 ctl");
    let cases = [
        ("", "infiniband"),
        ("--gres gpu:t4", "infiniband uvm 201 ctl"),
        ("--gpus A100:2", "infiniband uvm 200 202 ctl"),
    ];
    for (options, nodes) in cases {
        for user in [Alice, Root] {
            let (ran, report) = fixture
                .run(user, &format!("{options} -- env CUDA_VISIBLE_DEVICES=0,1,2 {OPENABLE}"));
            assert_eq!(ran.ok(), nodes);
            let levels = (report.text("/enforcement/devices"), report.text("/enforcement/gpu"));
            assert_eq!(levels, ("kernel", if options.is_empty() { "none" } else { "hardware" }));
        }
    }
    let variables = |options| {
        format!(
            "CUDA_VISIBLE_DEVICES=7 jobfence run {options} -- sh -c 'echo ${{CUDA_VISIBLE_DEVICES-unset}} $JOBFENCE_GPUS'"
        )
    };
    assert_eq!(fixture.sh(Alice, &variables("-G a100:2")).ok(), "0,1 GPU-a,GPU-b");
    assert_eq!(fixture.sh(Alice, &variables("")).ok(), "unset");
    fixture.sh(Alice, "jobfence submit --gres gpu:h100 true").fails(
        1,
        "gres: h100:1 cannot be granted; this node has 2 NVIDIA A100-SXM4-80GB and 1 Tesla T4",
    );
}

fn the_filter_and_the_ledger_outlive_the_daemon() {
    let mut fixture = Fixture::with_gpus("", "");
    fs::write(
        fixture.work.join("job"),
        format!(
            "#!/bin/sh\nmkfifo gate.1; echo ready; read x < gate.1; {OPENABLE}; read x < gate.1"
        ),
    )
    .unwrap();
    let holder = fixture.start(Alice, "--cpus 1 --mem 32M --gpus t4:1 --script job");
    let waiter = fixture.submit(Bob, "--cpus 1 --mem 32M --gpus t4:1 -- true");
    fixture.stop_daemon(SIGKILL);
    fixture.open_gate(holder);
    until("it has tried the nodes", || fixture.output(holder) == "ready\ninfiniband uvm 201 ctl");
    fixture.start_daemon();
    until("the second job waits", || {
        fixture.show(waiter)["reason"] == "the job waits for 1 GPU, with 0 free"
    });
    assert_has(fixture.sh(Bob, "jobfence gpus").ok(), &format!("GPU-c  job 1 of {}", Alice.name()));
    fixture.release(holder);
    assert_eq!(fixture.wait(waiter).text("/allocation/gpus/0/uuid"), "GPU-c");
}

fn cores_are_near_the_gpu() {
    let fixture = Fixture::with_gpus("", "");
    let first_cpu = |model| {
        fixture.run(Alice, &format!("--gres gpu:{model} true")).1.text("/allocation/cpus")[..1]
            .to_owned()
    };
    assert_eq!([first_cpu("t4"), first_cpu("a100")], ["1", "0"]);
}

fn a_gpu_in_outside_use_is_withheld_and_holds_up_nobody() {
    let fixture = Fixture::with_gpus("", "");
    for list in ["compute", "mps"] {
        let outsider = fixture.shell(Bob, "exec sleep 600").background();
        fixture.simulate(&format!("process GPU-c {} 10 {list}", outsider.pid()));
        let named = format!("pid {}, which is in no job", outsider.pid());
        until("it is withheld", || {
            fixture.gpus()["gpus"][1]["reason"].to_string().contains(&named)
        });
        let waiter = fixture.submit(Alice, "--gpus t4:1 -- true");
        assert_eq!(fixture.run(Alice, "--gpus 1 true").1.text("/allocation/gpus/0/uuid"), "GPU-b");
        assert_has(fixture.show(waiter).text("/reason"), &named);
        drop(outsider);
        fixture.wait(waiter).assert_ended("COMPLETED", "code 0");
    }
}

fn a_gpu_is_handed_on_only_when_its_memory_is_free() {
    let fixture = Fixture::with_gpus("", "");
    let first = fixture.occupy(Alice, "--gpus t4:1");
    let second = fixture.submit(Bob, "--gpus t4:1 -- true");
    fixture.simulate("leak GPU-c 2044");
    fixture.release(first);
    until("it is withheld", || {
        fixture.show(second).text("/reason").ends_with("2 GiB of its memory is still in use")
    });
    fixture.simulate("");
    fixture.wait(second).assert_ended("COMPLETED", "code 0");
}

fn a_lost_or_sliced_gpu_takes_no_other_with_it() {
    let fixture = Fixture::with_gpus("mig GPU-a", "");
    fixture
        .sh(Alice, "jobfence submit --gpus 3 true")
        .fails(1, "1 NVIDIA A100-SXM4-80GB in MIG mode (1g.10gb, ");
    fixture.simulate("mig GPU-a\nlost GPU-b");
    until("it is missed", || fixture.gpus()["gpus"][0]["state"] == "withheld");
    assert_has(fixture.gpus().text("/gpus/0/reason"), "fell off the bus");
    assert_eq!(fixture.run(Alice, "--gpus 1 true").1.text("/allocation/gpus/0/uuid"), "GPU-c");
    fixture.simulate("");
    until("all three can be had", || {
        fixture.sh(Alice, "jobfence run --gpus 3 true").status.success()
    });
}

fn a_node_without_a_driver_says_why_and_runs_cpu_jobs() {
    let fixture = Fixture::with_config("[gpu]\nnvml_library = \"/no/such/library\"");
    assert_has(
        fixture.sh(Alice, "jobfence gpus").ok(),
        "no GPUs: /no/such/library cannot be loaded",
    );
    fixture
        .sh(Alice, "jobfence submit --gpus 1 true")
        .fails(1, "this node has no GPUs (/no/such/library");
    fixture.run(Alice, "true").0.ok();

    let fixture = Fixture::with_gpus("fail nvmlInit_v2 9", "");
    fixture.sh(Alice, "jobfence submit --gpus 1 true").fails(1, "NVML does not start");
    fixture.simulate("");
    until("the loaded driver is noticed", || {
        fixture.sh(Alice, "jobfence run --gpus 1 true").status.success()
    });
}

fn a_hung_or_crashed_nvml_never_hangs_the_daemon() {
    let fixture = Fixture::with_gpus("", "");
    // Its ending makes the next job need a new scan.
    let mut previous = fixture.occupy(Alice, "-c 1 --gpus 3");
    for (fault, reason) in
        [("hang", "NVML gave no answer in 8s"), ("crash", "the GPU helper crashed (signal: 6")]
    {
        fixture.simulate(&format!("fail nvmlDeviceGetName {fault}"));
        fixture.release(previous);
        let script =
            "mkfifo -m 666 gate.$JOBFENCE_JOB_ID; echo ready; read x < gate.$JOBFENCE_JOB_ID";
        previous = fixture.submit(Alice, &format!("-c 1 --gpus 3 -- sh -c '{script}'"));
        fixture.run(Bob, "true").0.ok();
        until("it says why it waits", || fixture.show(previous).text("/reason").contains(reason));
        fixture.simulate("");
        until("it starts", || fixture.output(previous) == "ready");
    }
}

fn run_without_a_daemon_fences_gpus_too() {
    let fixture = Fixture::with_gpus("", "");
    let run = |options| {
        fixture.sh(Root, &format!("./enter jobfence run --standalone {options} -- {OPENABLE}"))
    };
    assert_eq!(run("--gpus t4:1").ok(), "infiniband uvm 201 ctl");
    assert_eq!(run("").ok(), "infiniband");
    fixture.simulate("leak GPU-c 999");
    run("--gpus t4:1").fails(125, "are in use, and without a daemon there is no queue");
}

/// A job on the T4, once its watcher has reported.
fn watched_job(fixture: &Fixture) -> u64 {
    let id = fixture.occupy(Alice, "--cpus 1 --mem 32M --gpus t4:1");
    until("its GPU is watched", || fixture.show(id)["usage"]["gpu"]["utilization"].is_number());
    id
}

fn the_report_has_gpu_memory_and_utilisation() {
    let fixture = Fixture::with_gpus("busy GPU-c 40\nbusy GPU-a 100", "");
    let id = watched_job(&fixture);
    fixture.simulate(&format!(
        "busy GPU-c 40\nprocess GPU-c {} 1020 compute\nxid GPU-c 31",
        fixture.main_pid(id)
    ));
    until("the peak is seen", || {
        fixture.show(id).number("/usage/gpu/memory_peak_bytes") == 1024.0 * MIB
    });
    fixture.release(id);
    let report = fixture.show(id);
    assert_eq!(
        (report.number("/usage/gpu/utilization"), report.number("/usage/gpu/memory_peak_bytes")),
        (0.4, 1024.0 * MIB)
    );
    assert_has(report["notes"].to_string(), "GPU 201 raised XID 31");
    // The application's XID has withdrawn nothing.
    fixture.run(Bob, "--gpus t4:1 true").0.ok();
}

fn a_failing_gpu_ends_its_job_and_no_other() {
    let cases = [
        ("xid GPU-c 119", "GPU 201 raised the fatal XID 119"),
        ("xid GPU-c 119\nfail nvmlDeviceGetMemoryInfo_v2 hang", "the fatal XID 119"),
        ("ecc GPU-c", "an uncorrectable ECC error"),
        ("lost GPU-c", "fell off the bus"),
    ];
    for (fault, reason) in cases {
        let fixture = Fixture::with_gpus("", "");
        let neighbour = fixture.occupy(Bob, "--cpus 1 --mem 32M --gpus a100:1");
        let id = watched_job(&fixture);
        fixture.simulate(fault);
        let report = fixture.wait(id);
        report.assert_ended("NODE_FAIL", reason);
        assert_eq!(report["cause"], "gpu_fault");
        fixture.simulate("");
        until("the others are back", || fixture.gpus()["problem"].is_null());
        let list = fixture.gpus();
        assert_eq!(
            [0, 1, 2].map(|index| list["gpus"][index].text("/state")),
            ["allocated", "withheld", "free"]
        );
        fixture.release(neighbour);
    }
}

fn a_fault_while_the_daemon_is_down_still_withdraws_the_gpu() {
    let mut fixture = Fixture::with_gpus("", "");
    let id = watched_job(&fixture);
    let supervisor = parent_of(fixture.main_pid(id));
    fixture.stop_daemon(SIGKILL);
    fixture.simulate("xid GPU-c 48");
    until("the job has been ended", || !is_alive(supervisor));
    for _ in 0..2 {
        fixture.start_daemon();
        fixture.wait(id).assert_ended("NODE_FAIL", "XID 48");
        assert_has(fixture.gpus().text("/gpus/1/reason"), "XID 48 under job 1");
        fixture.stop_daemon(SIGKILL);
    }
    fixture.start_daemon();
    let waiter = fixture.submit(Alice, "--gpus t4:1 -- true");
    fixture.sh(Alice, "jobfence gpus --restore 201").fails(1, "only root");
    assert_eq!(fixture.show(waiter)["state"], "PENDING");
    fixture.sh(Root, "jobfence gpus --restore 201").ok();
    fixture.wait(waiter).assert_ended("COMPLETED", "code 0");
}

fn a_hung_watcher_costs_readings_but_not_the_job() {
    let fixture = Fixture::with_gpus("", "");
    let id = watched_job(&fixture);
    let supervisor = parent_of(fixture.main_pid(id));
    let watchers = || fixture.sh(Root, &format!("pgrep -P {supervisor} -f watch-gpus")).out;
    let first = watchers();
    fixture.simulate("fail nvmlDeviceGetUtilizationRates hang");
    until("the gap is on record", || fixture.show(id).number("/usage/gpu/unwatched_seconds") > 0.0);
    fixture.simulate("leak GPU-c 96");
    until("a new watcher reports", || {
        fixture.show(id).number("/usage/gpu/memory_peak_bytes") == 100.0 * MIB
    });
    let second = watchers();
    fixture.release(id);
    assert!(fixture.show(id).number("/usage/gpu/unwatched_seconds") >= 8.0);
    assert_ne!(first, second);
    until("no watcher is left", || !is_alive(first.trim()) && !is_alive(second.trim()));
}

fn a_card_that_asks_for_a_reset_while_idle_is_withheld() {
    let facts = "field GPU-a 230 1\nfield GPU-b 145 1\ncompute-mode GPU-c 2";
    let list = Fixture::with_gpus(&format!("driver 580.82.07\n{facts}"), "").gpus();
    for (index, reason) in
        ["could not be remapped", "Prohibited", "asks for a reset"].iter().enumerate()
    {
        assert_has(list["gpus"][index].text("/reason"), reason);
    }
    let doctor = Fixture::with_gpus_only(facts).sh(Root, "./enter jobfence doctor").out;
    assert_has(doctor, "GPU 200 is withheld: a bad row");
    // An older driver has an error in that field's place.
    assert_eq!(Fixture::with_gpus(facts, "").gpus()["gpus"][2]["state"], "free");
}
