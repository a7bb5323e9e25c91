//! Whole GPUs: a simulated NVML, and the real device filter on real device nodes.
//!
//! No driver stands behind the nodes, so an open that the filter allows fails with ENXIO, and one
//! that it denies with EPERM. The minors are high, to miss any real card.

use std::fs;

use nix::sys::signal::Signal::SIGKILL;
use serde_json::Value;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{
    Bed, MIB, Report, RunExt, assert_has, gpu_simulator, is_alive, parent_of, until,
};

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
];

/// Prints the nodes that the filter lets us open.
const OPENABLE: &str = r#"sh -c 'for node in dev/*; do (: < $node) 2>&1 | grep -q "not permitted" || echo ${node#dev/}; done | xargs'"#;

/// Replaces the simulated node in one step, since a survey may be reading it.
pub fn simulate(bed: &Bed, more: &str) {
    fs::write(
        bed.work.join("node.new"),
        format!("{}{more}\n", include_str!("../gpu-simulator/node")),
    )
    .unwrap();
    fs::rename(bed.work.join("node.new"), bed.work.join("node")).unwrap();
}

pub fn gpu_bed(more: &str) -> Bed {
    let mut bed = Bed::without_daemon();
    let nodes = "mkdir dev; for minor in 200 201 202; do mknod -m 666 dev/$minor c 195 $minor; done
                 mknod -m 666 dev/ctl c 195 255; mknod -m 666 dev/infiniband c 231 250";
    bed.shell(Root, &format!("{nodes}; cp \"$0\" libnvidia-ml.so.1"))
        .arg(gpu_simulator())
        .run()
        .ok();
    simulate(&bed, more);
    bed.configure(&format!(
        "[gpu]\nnvml_library = {:?}\ntimeout = 8",
        bed.work.join("libnvidia-ml.so.1")
    ));
    bed.start_daemon();
    bed
}

pub fn gpus(bed: &Bed) -> Value {
    bed.sh(Bob, "jobfence gpus --json").json()
}

fn a_job_opens_its_own_gpus_only() {
    let bed = gpu_bed("");
    assert_eq!(bed.sh(Alice, OPENABLE).ok(), "200 201 202 ctl infiniband");
    let cases = [
        ("", "infiniband"),
        ("--gres gpu:t4", "201 ctl infiniband"),
        ("--gpus A100:2", "200 202 ctl infiniband"),
    ];
    for (options, nodes) in cases {
        for user in [Alice, Root] {
            let (ran, report) =
                bed.run(user, &format!("{options} -- env CUDA_VISIBLE_DEVICES=0,1,2 {OPENABLE}"));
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
    assert_eq!(bed.sh(Alice, &variables("-G a100:2")).ok(), "0,1 GPU-b,GPU-a");
    assert_eq!(bed.sh(Alice, &variables("")).ok(), "unset");
    bed.sh(Alice, "jobfence submit --gres gpu:h100 true").fails(
        1,
        "gres: h100:1 cannot be granted; this node has 2 NVIDIA A100-SXM4-80GB and 1 Tesla T4",
    );
}

fn the_filter_and_the_ledger_outlive_the_daemon() {
    let mut bed = gpu_bed("");
    fs::write(
        bed.work.join("job"),
        format!(
            "#!/bin/sh\nmkfifo gate.1; echo ready; read x < gate.1; {OPENABLE}; read x < gate.1"
        ),
    )
    .unwrap();
    let holder = bed.start(Alice, "--cpus 1 --mem 32M --gpus t4:1 --script job");
    let waiter = bed.submit(Bob, "--cpus 1 --mem 32M --gpus t4:1 -- true");
    bed.stop_daemon(SIGKILL);
    bed.open_gate(holder);
    until("it has tried the nodes", || bed.output(holder) == "ready\n201 ctl infiniband");
    bed.start_daemon();
    until("the second job waits", || {
        bed.show(waiter)["reason"] == "the job waits for 1 GPU, with 0 free"
    });
    assert_has(bed.sh(Bob, "jobfence gpus").ok(), &format!("GPU-c  job 1 of {}", Alice.name()));
    bed.release(holder);
    assert_eq!(bed.wait(waiter).text("/allocation/gpus/0/uuid"), "GPU-c");
}

fn cores_are_near_the_gpu() {
    let bed = gpu_bed("");
    let first_cpu = |model| {
        bed.run(Alice, &format!("--gres gpu:{model} true")).1.text("/allocation/cpus")[..1]
            .to_owned()
    };
    assert_eq!([first_cpu("t4"), first_cpu("a100")], ["1", "0"]);
}

fn a_gpu_in_outside_use_is_withheld_and_holds_up_nobody() {
    let bed = gpu_bed("");
    for list in ["compute", "mps", "graphics"] {
        let outsider = bed.shell(Bob, "exec sleep 600").background();
        simulate(&bed, &format!("process GPU-c {} 10 {list}", outsider.pid()));
        let named = format!("pid {}, which is in no job", outsider.pid());
        until("it is withheld", || gpus(&bed)["gpus"][1]["reason"].to_string().contains(&named));
        let waiter = bed.submit(Alice, "--gpus t4:1 -- true");
        assert_eq!(bed.run(Alice, "--gpus 1 true").1.text("/allocation/gpus/0/uuid"), "GPU-b");
        assert_has(bed.show(waiter).text("/reason"), &named);
        drop(outsider);
        bed.wait(waiter).assert_ended("COMPLETED", "code 0");
    }
}

fn a_gpu_is_handed_on_only_when_its_memory_is_free() {
    let bed = gpu_bed("");
    let first = bed.occupy(Alice, "--gpus t4:1");
    let second = bed.submit(Bob, "--gpus t4:1 -- true");
    simulate(&bed, "leak GPU-c 2044");
    bed.release(first);
    until("it is withheld", || {
        bed.show(second).text("/reason").ends_with("2 GiB of its memory is still in use")
    });
    simulate(&bed, "");
    bed.wait(second).assert_ended("COMPLETED", "code 0");
}

fn a_lost_or_sliced_gpu_takes_no_other_with_it() {
    let bed = gpu_bed("mig GPU-a");
    bed.sh(Alice, "jobfence submit --gpus 3 true").fails(1, "(1 in MIG mode cannot be granted)");
    simulate(&bed, "mig GPU-a\nlost GPU-b");
    until("it is missed", || gpus(&bed)["gpus"][0]["state"] == "withheld");
    assert_has(gpus(&bed).text("/gpus/0/reason"), "fell off the bus");
    assert_eq!(bed.run(Alice, "--gpus 1 true").1.text("/allocation/gpus/0/uuid"), "GPU-c");
    simulate(&bed, "");
    until("all three can be had", || bed.sh(Alice, "jobfence run --gpus 3 true").status.success());
}

fn a_node_without_a_driver_says_why_and_runs_cpu_jobs() {
    let bed = Bed::with_config("[gpu]\nnvml_library = \"/no/such/library\"");
    assert_has(bed.sh(Alice, "jobfence gpus").ok(), "no GPUs: /no/such/library cannot be loaded");
    bed.sh(Alice, "jobfence submit --gpus 1 true")
        .fails(1, "this node has no GPUs (/no/such/library");
    bed.run(Alice, "true").0.ok();

    let bed = gpu_bed("fail nvmlInit_v2 9");
    bed.sh(Alice, "jobfence submit --gpus 1 true").fails(1, "NVML does not start");
    simulate(&bed, "");
    until("the loaded driver is noticed", || {
        bed.sh(Alice, "jobfence run --gpus 1 true").status.success()
    });
}

fn a_hung_or_crashed_nvml_never_hangs_the_daemon() {
    let bed = gpu_bed("");
    // Its ending makes the next job need a new survey.
    let mut previous = bed.occupy(Alice, "--gpus 3");
    for (fault, reason) in
        [("hang", "NVML gave no answer in 8s"), ("crash", "the GPU helper crashed (signal: 6")]
    {
        simulate(&bed, &format!("fail nvmlDeviceGetName {fault}"));
        bed.release(previous);
        let script =
            "mkfifo -m 666 gate.$JOBFENCE_JOB_ID; echo ready; read x < gate.$JOBFENCE_JOB_ID";
        previous = bed.submit(Alice, &format!("--gpus 3 -- sh -c '{script}'"));
        bed.run(Bob, "true").0.ok();
        until("it says why it waits", || bed.show(previous).text("/reason").contains(reason));
        simulate(&bed, "");
        until("it starts", || bed.output(previous) == "ready");
    }
}

fn run_without_a_daemon_fences_gpus_too() {
    let bed = gpu_bed("");
    let run = |options| {
        bed.sh(
            Root,
            &format!("LD_LIBRARY_PATH=. jobfence run --standalone {options} -- {OPENABLE}"),
        )
    };
    assert_eq!(run("--gpus t4:1").ok(), "201 ctl infiniband");
    assert_eq!(run("").ok(), "infiniband");
    simulate(&bed, "leak GPU-c 999");
    run("--gpus t4:1").fails(125, "cannot be granted now, with 0 idle");
}

/// A job on the T4, once its watcher has reported.
fn watched_job(bed: &Bed) -> u64 {
    let id = bed.occupy(Alice, "--cpus 1 --mem 32M --gpus t4:1");
    until("its GPU is watched", || bed.show(id)["usage"]["gpu"]["utilization"].is_number());
    id
}

fn the_report_has_gpu_memory_and_utilisation() {
    let bed = gpu_bed("busy GPU-c 40\nbusy GPU-a 100");
    let id = watched_job(&bed);
    simulate(
        &bed,
        &format!("busy GPU-c 40\nprocess GPU-c {} 1020 compute\nxid GPU-c 31", bed.main_pid(id)),
    );
    until("the peak is seen", || {
        bed.show(id).number("/usage/gpu/memory_peak_bytes") == 1024.0 * MIB
    });
    bed.release(id);
    let report = bed.show(id);
    assert_eq!(
        (report.number("/usage/gpu/utilization"), report.number("/usage/gpu/memory_peak_bytes")),
        (0.4, 1024.0 * MIB)
    );
    assert_has(report["notes"].to_string(), "GPU 201 raised XID 31");
    // The application's XID has withdrawn nothing.
    bed.run(Bob, "--gpus t4:1 true").0.ok();
}

fn a_failing_gpu_ends_its_job_and_no_other() {
    let cases = [
        ("xid GPU-c 119", "GPU 201 raised the fatal XID 119"),
        ("xid GPU-c 119\nfail nvmlDeviceGetMemoryInfo_v2 hang", "the fatal XID 119"),
        ("ecc GPU-c", "an uncorrectable ECC error"),
        ("lost GPU-c", "fell off the bus"),
    ];
    for (fault, reason) in cases {
        let bed = gpu_bed("");
        let neighbour = bed.occupy(Bob, "--cpus 1 --mem 32M --gpus a100:1");
        let id = watched_job(&bed);
        simulate(&bed, fault);
        let report = bed.wait(id);
        report.assert_ended("NODE_FAIL", reason);
        assert_eq!(report["cause"], "gpu_fault");
        simulate(&bed, "");
        until("the others are back", || gpus(&bed)["problem"].is_null());
        let list = gpus(&bed);
        assert_eq!(
            [0, 1, 2].map(|index| list["gpus"][index].text("/state")),
            ["allocated", "withheld", "free"]
        );
        bed.release(neighbour);
    }
}

fn a_fault_while_the_daemon_is_down_still_withdraws_the_gpu() {
    let mut bed = gpu_bed("");
    let id = watched_job(&bed);
    let supervisor = parent_of(bed.main_pid(id));
    bed.stop_daemon(SIGKILL);
    simulate(&bed, "xid GPU-c 48");
    until("the job has been ended", || !is_alive(supervisor));
    for _ in 0..2 {
        bed.start_daemon();
        bed.wait(id).assert_ended("NODE_FAIL", "XID 48");
        assert_has(gpus(&bed).text("/gpus/1/reason"), "XID 48 under job 1");
        bed.stop_daemon(SIGKILL);
    }
    bed.start_daemon();
    let waiter = bed.submit(Alice, "--gpus t4:1 -- true");
    bed.sh(Alice, "jobfence gpus --restore 201").fails(1, "only root");
    assert_eq!(bed.show(waiter)["state"], "PENDING");
    bed.sh(Root, "jobfence gpus --restore 201").ok();
    bed.wait(waiter).assert_ended("COMPLETED", "code 0");
}

fn a_hung_watcher_costs_readings_but_not_the_job() {
    let bed = gpu_bed("");
    let id = watched_job(&bed);
    let supervisor = parent_of(bed.main_pid(id));
    let watchers = || bed.sh(Root, &format!("pgrep -P {supervisor} -f watch-gpus")).out;
    let first = watchers();
    simulate(&bed, "fail nvmlDeviceGetUtilizationRates hang");
    until("the gap is on record", || bed.show(id).number("/usage/gpu/unwatched_seconds") > 0.0);
    simulate(&bed, "leak GPU-c 96");
    until("a new watcher reports", || {
        bed.show(id).number("/usage/gpu/memory_peak_bytes") == 100.0 * MIB
    });
    let second = watchers();
    bed.release(id);
    assert!(bed.show(id).number("/usage/gpu/unwatched_seconds") >= 8.0);
    assert_ne!(first, second);
    until("no watcher is left", || !is_alive(first.trim()) && !is_alive(second.trim()));
}
