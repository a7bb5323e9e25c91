//! Reclaiming what a forgotten job holds.

use nix::sys::signal::Signal;

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Report, assert_has, until};

tests![
    an_idle_job_is_warned_and_then_ended_even_with_no_daemon,
    work_after_the_warning_saves_a_job,
    a_job_that_works_on_its_gpu_is_not_idle,
];

const SMALL: &str = "--cpus 0.5 --mem 32M";
const RULES: &str = "[idle]\nafter = '2s'\ngrace = '2s'";

fn an_idle_job_is_warned_and_then_ended_even_with_no_daemon() {
    let mut fixture = Fixture::with_config(&format!(
        "{RULES}\n[queue.partitions]\nmain = {{}}\ncalm.idle_after = 'unlimited'"
    ));
    let exempt = fixture.occupy(Alice, &format!("{SMALL} -p calm"));
    let idle = fixture.occupy(Alice, SMALL);
    let cgroup = fixture.cgroup(idle);
    fixture.stop_daemon(Signal::SIGKILL);
    until("it has been ended", || !cgroup.exists());
    fixture.start_daemon();
    let job = fixture.wait(idle);
    job.assert_ended("CANCELLED", "the job was ended as idle: it had used next to no CPU for");
    assert_eq!(job["cause"], "idle");
    assert!(job.number("/usage/elapsed_seconds") >= 4.0);
    assert_has(fixture.output(idle), "and is ended in 2s unless it works");
    fixture.release(exempt);

    let (ran, _) = fixture.run(Alice, &format!("{SMALL} -- sleep 600"));
    ran.fails(143, "jobfence: warning: the job has used next to no CPU");
}

fn work_after_the_warning_saves_a_job() {
    let fixture =
        Fixture::with_config("[idle]\nafter = '1s'\ngrace = '20s'\nsignal = 'USR1'\ncpus = 0.01");
    let script =
        "trap \"until [ -e stop ]; do :; done; exit 0\" USR1; echo ready; sleep 600 & wait";
    let id = fixture.start(Alice, &format!("{SMALL} -- sh -c '{script}'"));
    until("it is warned", || fixture.output(id).contains("warning"));
    until("the warning is lifted", || fixture.show(id)["reason"] == "the job is running");
    fixture.sh(Root, "touch stop").ok();
    fixture.wait(id).assert_ended("COMPLETED", "code 0");
}

fn a_job_that_works_on_its_gpu_is_not_idle() {
    let fixture = Fixture::with_gpus("busy GPU-a 90", RULES);
    let [busy, idle] =
        ["GPU-a", "GPU-b"].map(|gpu| fixture.hold_gpu(Alice, &format!("--gpu-list {gpu}"), 1));
    fixture.wait(idle).assert_ended("CANCELLED", "next to no CPU and GPU");
    assert_eq!(fixture.output(busy).lines().last(), Some("ready"));
    fixture.simulate("");
    fixture.wait(busy).assert_ended("CANCELLED", "as idle");
}
