//! Reclaiming what a forgotten job holds.

use nix::sys::signal::Signal;

use crate::harness::User::{Alice, Root};
use crate::harness::{Bed, Report, assert_has, until};

tests![
    an_idle_job_is_warned_and_then_ended_even_with_no_daemon,
    work_after_the_warning_saves_a_job,
    a_job_that_works_on_its_gpu_is_not_idle,
];

const SMALL: &str = "--cpus 0.5 --mem 32M";
const RULES: &str = "[idle]\nafter = '2s'\ngrace = '2s'";

fn an_idle_job_is_warned_and_then_ended_even_with_no_daemon() {
    let mut bed = Bed::with_config(&format!(
        "{RULES}\n[queue.partitions]\nmain = {{}}\ncalm.idle_after = 'unlimited'"
    ));
    let exempt = bed.occupy(Alice, &format!("{SMALL} -p calm"));
    let idle = bed.occupy(Alice, SMALL);
    let cgroup = bed.cgroup(idle);
    bed.stop_daemon(Signal::SIGKILL);
    until("it has been ended", || !cgroup.exists());
    bed.start_daemon();
    let job = bed.wait(idle);
    job.assert_ended("CANCELLED", "the job was ended as idle: it had used next to no CPU for");
    assert_eq!(job["cause"], "idle");
    assert!(job.number("/usage/elapsed_seconds") >= 4.0);
    assert_has(bed.output(idle), "and is ended in 2s unless it works");
    bed.release(exempt);

    let (ran, _) = bed.run(Alice, &format!("{SMALL} -- sleep 600"));
    ran.fails(143, "jobfence: warning: the job has used next to no CPU");
}

fn work_after_the_warning_saves_a_job() {
    let bed = Bed::with_config("[idle]\nafter = '1s'\ngrace = '20s'\nsignal = 'USR1'\ncpus = 0.01");
    let script =
        "trap \"until [ -e stop ]; do :; done; exit 0\" USR1; echo ready; sleep 600 & wait";
    let id = bed.start(Alice, &format!("{SMALL} -- sh -c '{script}'"));
    until("it is warned", || bed.output(id).contains("warning"));
    until("the warning is lifted", || bed.show(id)["reason"] == "the job is running");
    bed.sh(Root, "touch stop").ok();
    bed.wait(id).assert_ended("COMPLETED", "code 0");
}

fn a_job_that_works_on_its_gpu_is_not_idle() {
    let bed = Bed::with_gpus("busy GPU-a 90", RULES);
    let [busy, idle] =
        ["GPU-a", "GPU-b"].map(|gpu| bed.hold_gpu(Alice, &format!("--gpu-list {gpu}"), 1));
    bed.wait(idle).assert_ended("CANCELLED", "next to no CPU and GPU");
    assert_eq!(bed.output(busy).lines().last(), Some("ready"));
    bed.simulate("");
    bed.wait(busy).assert_ended("CANCELLED", "as idle");
}
