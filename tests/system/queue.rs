//! The ledger and the local controller.

use nix::sys::signal::Signal;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Bed, Report, assert_has, read, until};

tests![
    cores_are_never_handed_out_twice,
    memory_is_never_handed_out_twice_and_nobody_overtakes,
    shares_give_way_to_whole_cores_but_keep_one,
    a_drain_holds_new_jobs_and_outlasts_a_restart,
    a_burst_of_jobs_each_runs_once,
];

fn cores_are_never_handed_out_twice() {
    let bed = Bed::new();
    let first = bed.occupy(Alice, "-c 1 --mem 16M");
    let (free, own) = (
        bed.node().text("/free_cpus").to_owned(),
        bed.show(first).text("/allocation/cpus").to_owned(),
    );
    let rest = bed.occupy(Bob, &format!("--cpu-list {free} --mem 16M"));
    assert_eq!((bed.node().text("/free_cpus"), bed.node().text("/state")), ("", "mixed"));
    let waiting = bed.submit(Bob, "-c 1 --mem 16M -- grep Cpus_allowed_list /proc/self/status");
    until("it says why it waits", || {
        bed.show(waiting)["reason"] == "the job waits for 1 CPU, with 0 free"
    });
    bed.release(first);
    bed.wait(waiting).assert_ended("COMPLETED", "code 0");
    assert_eq!(bed.output(waiting), format!("Cpus_allowed_list:\t{own}"));
    bed.release(rest);
}

fn memory_is_never_handed_out_twice_and_nobody_overtakes() {
    let bed = Bed::new();
    let node = bed.node();
    assert!(node.number("/reserved_memory_bytes") > 0.0);
    let most = bed.occupy(
        Alice,
        &format!("--cpus 0.5 --mem {}B", node.number("/memory_bytes") - 33_554_432.0),
    );
    let large = bed.submit(Bob, "--cpus 0.5 --mem 64M -- true");
    let small = bed.submit(Bob, "--cpus 0.5 --mem 16M -- true");
    assert_eq!(bed.show(large)["reason"], "the job waits for 64 MiB of memory, with 32 MiB free");
    assert_eq!(bed.show(small)["reason"], "the job waits its turn behind job 2");
    bed.sh(Bob, &format!("jobfence cancel {large}")).ok();
    bed.wait(small).assert_ended("COMPLETED", "code 0");
    bed.release(most);
    assert_eq!(bed.node()["free_memory_bytes"], node["memory_bytes"]);
}

fn shares_give_way_to_whole_cores_but_keep_one() {
    let bed = Bed::new();
    let sharer = bed.occupy(Alice, "--cpus 0.5 --mem 16M");
    let status = format!("/proc/{}/status", bed.main_pid(sharer));
    let runs_on_free_cpus = || {
        read(&status).contains(&format!("Cpus_allowed_list:\t{}\n", bed.node().text("/free_cpus")))
    };
    let owner = bed.occupy(Bob, "-c 1 --mem 16M");
    until("the share has left the core", runs_on_free_cpus);
    bed.release(owner);
    until("the share has the core again", runs_on_free_cpus);
    let greedy = bed.submit(Bob, "--exclusive --mem 16M -- true");
    until("it says why it waits", || {
        bed.show(greedy).text("/reason").contains("jobs with a CPU share")
    });
    bed.release(sharer);
    bed.wait(greedy).assert_ended("COMPLETED", "code 0");
}

fn a_drain_holds_new_jobs_and_outlasts_a_restart() {
    let mut bed = Bed::new();
    let running = bed.occupy(Alice, "");
    bed.sh(Alice, "jobfence drain --reason mine").fails(1, "only root");
    bed.sh(Root, "jobfence drain --reason \"fan's swap\"").ok();
    assert_eq!(bed.node()["state"], "draining");
    let held = bed.submit(Alice, "-- true");
    bed.release(running);
    bed.stop_daemon(Signal::SIGKILL);
    bed.start_daemon();
    assert_has(bed.sh(Alice, "jobfence node").ok(), "drained\ndrain    fan's swap (by uid 0");
    assert_eq!(bed.show(held)["reason"], "the node is drained: fan's swap");
    bed.sh(Root, "jobfence resume").ok();
    bed.wait(held).assert_ended("COMPLETED", "code 0");
}

fn a_burst_of_jobs_each_runs_once() {
    let bed = Bed::new();
    let submit = "jobfence submit --mem 16M -o /dev/null -- sh -c 'echo $JOBFENCE_JOB_ID >> ran'";
    bed.sh(Alice, &format!("jobfence wait $(seq 30 | xargs -P 10 -I@ {submit})")).ok();
    assert_eq!(bed.sh(Alice, "sort -n ran").ok(), bed.sh(Alice, "seq 30").ok());
    let jobs =
        std::path::Path::new(bed.show(1).text("/allocation/cgroup")).parent().unwrap().to_owned();
    assert_eq!(
        bed.sh(Root, &format!("find {jobs:?} -name 'job_*'; ls {:?}/running", bed.state_dir()))
            .ok(),
        ""
    );
}
