//! A true power cut. `tests/run` kills QEMU between these two, and boots the same disk again.

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, assert_has, read, until};

tests![before_the_cut, after_the_cut];

const PLACE: &str = "/srv/power-cut";

fn before_the_cut() {
    let mut fixture = Fixture::at(PLACE);
    let epilog = "log epilog $SLURM_JOB_ID $JOBFENCE_STATE; sync $work/log; [ $SLURM_JOB_ID != 4 ] || [ -e $work/later ] || sleep 600";
    fixture.configure(&fixture.install_hooks(&[("epilog", epilog)]));
    fixture.sh(Root, "df --output=avail -m /var/tmp | tail -n 1 > free; sync").ok();
    fixture.start_daemon();
    fixture.occupy(Alice, "--cpus 1 --mem 32M --tmp 200M");
    fixture.start(Alice, "--cpus 1 --mem 32M --requeue -- sh -c 'echo ready $SLURM_RESTART_COUNT; [ -e later ] || sleep 600'");
    fixture.run(Bob, "--cpus 1 --mem 32M true").0.ok();
    fixture.submit(Bob, "--cpus 1 --mem 32M -- sh -c 'exit 4'");
    until("the Epilog hangs", || fixture.file("log").contains("epilog 4"));
    fixture.sh(Root, "jobfence drain --reason storm").ok();
    fixture.submit(Bob, "--cpus 1 --mem 32M true");
    // Nothing is stopped, and nothing synced.
    std::mem::forget(fixture);
}

fn after_the_cut() {
    let mut fixture = Fixture::at(PLACE);
    fixture.sh(Root, "touch later").ok();
    fixture.start_daemon();
    fixture.wait(1).assert_ended("NODE_FAIL", "the node went down");
    fixture.wait(3).assert_ended("COMPLETED", "code 0");
    fixture.wait(4).assert_ended("FAILED", "code 4");
    assert_eq!(fixture.await_node("drained").text("/drain/reason"), "storm");
    fixture.sh(Root, "jobfence resume").ok();
    fixture.wait(5).assert_ended("COMPLETED", "code 0");
    let again = fixture.wait(2);
    again.assert_ended("COMPLETED", "code 0");
    assert_has(again.text("/notes/0"), "attempt 1 ended as NODE_FAIL: the node went down");
    assert_eq!(fixture.output(2), "ready 1");
    let epilogs = "1 NODE_FAIL,2 COMPLETED,2 NODE_FAIL,3 COMPLETED,4 FAILED,4 FAILED,5 COMPLETED";
    assert_eq!(fixture.sh(Root, "cut -d' ' -f2- log | sort | paste -sd,").ok(), epilogs);
    assert_eq!(
        fixture.sh(Root, "ls ../state/running; losetup; find /sys/fs/cgroup -name 'job_*'").ok(),
        ""
    );
    let free = |text: String| text.trim().parse::<i64>().unwrap();
    let now = free(fixture.sh(Root, "df --output=avail -m /var/tmp | tail -n 1").ok());
    assert!(now > free(read(fixture.work.join("free"))) - 100, "the scratch disk is still there");
}
