//! A GPU whose memory is a NUMA node, as on GH200. The guest's second node plays that part, with its CPUs offline.

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, MIB, Report};

tests![hbm_is_not_promised_and_holds_only_its_own_jobs_pages];

fn switch_cpus(on: u8) -> String {
    format!("for cpu in 2 3; do echo {on} > /sys/devices/system/cpu/cpu$cpu/online; done")
}

fn hbm_is_not_promised_and_holds_only_its_own_jobs_pages() {
    let keeper = Fixture::without_daemon();
    let restore = switch_cpus(1);
    let _undo = keeper.undo(&restore);
    keeper.sh(Root, &switch_cpus(0)).ok();
    let total = |fixture: &Fixture| {
        let node = fixture.node();
        (node.number("/memory_bytes") + node.number("/reserved_memory_bytes")) / MIB
    };
    let nodes = |fixture: &Fixture, gpus: &str| {
        let line = format!(
            "--cpus 1 --mem 32M {gpus} -- awk '/Mems_allowed_list/ {{ print $2 }}' /proc/self/status"
        );
        fixture.run(Alice, &line).0.ok()
    };

    // Memory without CPUs that is no GPU's, such as CXL's, is RAM.
    let fixture = Fixture::with_gpus("", "");
    assert_eq!(nodes(&fixture, ""), "0-1");
    assert!(total(&fixture) > 1800.0);
    drop(fixture);

    // The kernel's page cache shows as the card's use.
    let fixture = Fixture::with_gpus("numa GPU-c 1\nleak GPU-c 900", "");
    assert_eq!(
        ["", "--gpus a100:1", "--gpus t4:1"].map(|gpus| nodes(&fixture, gpus)),
        ["0", "0", "0-1"]
    );
    assert!(total(&fixture) < 1024.0);
    fixture.sh(Alice, "jobfence submit --mem 1100M true").fails(1, "can never be granted");
}
