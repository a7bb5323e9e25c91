//! The allocator and the local controller.

use nix::sys::signal::Signal;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, assert_has, read, until};

tests![
    cores_are_never_handed_out_twice,
    memory_is_never_handed_out_twice_and_nobody_overtakes,
    shares_give_way_to_whole_cores_but_keep_one,
    a_drain_holds_new_jobs_and_outlasts_a_restart,
    a_burst_of_jobs_each_runs_once,
];

fn cores_are_never_handed_out_twice() {
    let fixture = Fixture::new();
    let first = fixture.occupy(Alice, "-c 1 --mem 16M");
    let (free, own) = (
        fixture.node().text("/free_cpus").to_owned(),
        fixture.show(first).text("/allocation/cpus").to_owned(),
    );
    let rest = fixture.occupy(Bob, &format!("--cpu-list {free} --mem 16M"));
    assert_eq!((fixture.node().text("/free_cpus"), fixture.node().text("/state")), ("", "mixed"));
    let waiting = fixture.submit(Bob, "-c 1 --mem 16M -- grep Cpus_allowed_list /proc/self/status");
    until("it says why it waits", || {
        fixture.show(waiting)["reason"] == "the job waits for 1 CPU, with 0 free"
    });
    fixture.release(first);
    fixture.wait(waiting).assert_ended("COMPLETED", "code 0");
    assert_eq!(fixture.output(waiting), format!("Cpus_allowed_list:\t{own}"));
    fixture.release(rest);
}

fn memory_is_never_handed_out_twice_and_nobody_overtakes() {
    let fixture = Fixture::new();
    let node = fixture.node();
    assert!(node.number("/reserved_memory_bytes") > 0.0);
    let most = fixture.occupy(
        Alice,
        &format!("--cpus 0.5 --mem {}B", node.number("/memory_bytes") - 33_554_432.0),
    );
    let large = fixture.submit(Bob, "--cpus 0.5 --mem 64M -- true");
    let small = fixture.submit(Bob, "--cpus 0.5 --mem 16M -- true");
    assert_eq!(
        fixture.show(large)["reason"],
        "the job waits for 64 MiB of memory, with 32 MiB free"
    );
    assert_eq!(fixture.show(small)["reason"], "the job waits its turn behind job 2");
    fixture.sh(Bob, &format!("jobfence cancel {large}")).ok();
    fixture.wait(small).assert_ended("COMPLETED", "code 0");
    fixture.release(most);
    assert_eq!(fixture.node()["free_memory_bytes"], node["memory_bytes"]);
}

fn shares_give_way_to_whole_cores_but_keep_one() {
    let fixture = Fixture::new();
    let sharer = fixture.occupy(Alice, "--cpus 0.5 --mem 16M");
    let status = format!("/proc/{}/status", fixture.main_pid(sharer));
    let runs_on_free_cpus = || {
        read(&status)
            .contains(&format!("Cpus_allowed_list:\t{}\n", fixture.node().text("/free_cpus")))
    };
    let owner = fixture.occupy(Bob, "-c 1 --mem 16M");
    until("the share has left the core", runs_on_free_cpus);
    fixture.release(owner);
    until("the share has the core again", runs_on_free_cpus);
    let greedy = fixture.submit(Bob, "--exclusive --mem 16M -- true");
    until("it says why it waits", || {
        fixture.show(greedy).text("/reason").contains("jobs with a CPU share")
    });
    fixture.release(sharer);
    fixture.wait(greedy).assert_ended("COMPLETED", "code 0");
}

fn a_drain_holds_new_jobs_and_outlasts_a_restart() {
    let mut fixture = Fixture::new();
    let running = fixture.occupy(Alice, "");
    fixture.sh(Alice, "jobfence drain --reason mine").fails(1, "only root");
    fixture.sh(Root, "jobfence drain --reason \"fan's swap\"").ok();
    assert_eq!(fixture.node()["state"], "draining");
    let held = fixture.submit(Alice, "-- true");
    fixture.release(running);
    fixture.stop_daemon(Signal::SIGKILL);
    fixture.start_daemon();
    assert_has(
        fixture.sh(Alice, "jobfence node | tr -s ' '").ok(),
        "drained\ndrain fan's swap (by uid 0",
    );
    assert_eq!(fixture.show(held)["reason"], "the node is drained: fan's swap");
    fixture.sh(Root, "jobfence resume").ok();
    fixture.wait(held).assert_ended("COMPLETED", "code 0");
}

fn a_burst_of_jobs_each_runs_once() {
    let fixture = Fixture::new();
    let submit = "jobfence submit --mem 16M -o /dev/null -- sh -c 'echo $JOBFENCE_JOB_ID >> ran'";
    fixture.sh(Alice, &format!("jobfence wait $(seq 30 | xargs -P 10 -I@ {submit})")).ok();
    assert_eq!(fixture.sh(Alice, "sort -n ran").ok(), fixture.sh(Alice, "seq 30").ok());
    let jobs = std::path::Path::new(fixture.show(1).text("/allocation/cgroup"))
        .parent()
        .unwrap()
        .to_owned();
    assert_eq!(
        fixture
            .sh(Root, &format!("find {jobs:?} -name 'job_*'; ls {:?}/running", fixture.state_dir()))
            .ok(),
        ""
    );
}
