//! A true power cut. `tests/run` kills QEMU between these two, and boots the same disk again.

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Bed, Report, assert_has, read, until};

tests![before_the_cut, after_the_cut];

const PLACE: &str = "/srv/power-cut";

fn before_the_cut() {
    let mut bed = Bed::at(PLACE);
    let epilog = "log epilog $SLURM_JOB_ID $JOBFENCE_STATE; sync $work/log; [ $SLURM_JOB_ID != 4 ] || [ -e $work/later ] || sleep 600";
    bed.configure(&bed.install_hooks(&[("epilog", epilog)]));
    bed.sh(Root, "df --output=avail -m /var/tmp | tail -n 1 > free; sync").ok();
    bed.start_daemon();
    bed.occupy(Alice, "--cpus 1 --mem 32M --tmp 200M");
    bed.start(Alice, "--cpus 1 --mem 32M --requeue -- sh -c 'echo ready $SLURM_RESTART_COUNT; [ -e later ] || sleep 600'");
    bed.run(Bob, "--cpus 1 --mem 32M true").0.ok();
    bed.submit(Bob, "--cpus 1 --mem 32M -- sh -c 'exit 4'");
    until("the Epilog hangs", || bed.file("log").contains("epilog 4"));
    bed.sh(Root, "jobfence drain --reason storm").ok();
    bed.submit(Bob, "--cpus 1 --mem 32M true");
    // Nothing is stopped, and nothing synced.
    std::mem::forget(bed);
}

fn after_the_cut() {
    let mut bed = Bed::at(PLACE);
    bed.sh(Root, "touch later").ok();
    bed.start_daemon();
    bed.wait(1).assert_ended("NODE_FAIL", "the node went down");
    bed.wait(3).assert_ended("COMPLETED", "code 0");
    bed.wait(4).assert_ended("FAILED", "code 4");
    assert_eq!(bed.await_node("drained").text("/drain/reason"), "storm");
    bed.sh(Root, "jobfence resume").ok();
    bed.wait(5).assert_ended("COMPLETED", "code 0");
    let again = bed.wait(2);
    again.assert_ended("COMPLETED", "code 0");
    assert_has(again.text("/notes/0"), "attempt 1 ended as NODE_FAIL: the node went down");
    assert_eq!(bed.output(2), "ready 1");
    let epilogs = "1 NODE_FAIL,2 COMPLETED,2 NODE_FAIL,3 COMPLETED,4 FAILED,4 FAILED,5 COMPLETED";
    assert_eq!(bed.sh(Root, "cut -d' ' -f2- log | sort | paste -sd,").ok(), epilogs);
    assert_eq!(
        bed.sh(Root, "ls ../state/running; losetup; find /sys/fs/cgroup -name 'job_*'").ok(),
        ""
    );
    let free = |text: String| text.trim().parse::<i64>().unwrap();
    let now = free(bed.sh(Root, "df --output=avail -m /var/tmp | tail -n 1").ok());
    assert!(now > free(read(bed.work.join("free"))) - 100, "the scratch disk is still there");
}
