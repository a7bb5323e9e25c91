//! A GPU whose memory is a NUMA node, as on GH200. The guest's second node plays that part, with its CPUs offline.

use crate::harness::User::{Alice, Root};
use crate::harness::{Bed, MIB, Report};

tests![hbm_is_not_promised_and_holds_only_its_own_jobs_pages];

fn switch_cpus(on: u8) -> String {
    format!("for cpu in 2 3; do echo {on} > /sys/devices/system/cpu/cpu$cpu/online; done")
}

fn hbm_is_not_promised_and_holds_only_its_own_jobs_pages() {
    let keeper = Bed::without_daemon();
    let restore = switch_cpus(1);
    let _undo = keeper.undo(&restore);
    keeper.sh(Root, &switch_cpus(0)).ok();
    let total = |bed: &Bed| {
        let node = bed.node();
        (node.number("/memory_bytes") + node.number("/reserved_memory_bytes")) / MIB
    };
    let nodes = |bed: &Bed, gpus: &str| {
        let line = format!(
            "--cpus 1 --mem 32M {gpus} -- awk '/Mems_allowed_list/ {{ print $2 }}' /proc/self/status"
        );
        bed.run(Alice, &line).0.ok()
    };

    // Memory without CPUs that is no GPU's, such as CXL's, is RAM.
    let bed = Bed::with_gpus("", "");
    assert_eq!(nodes(&bed, ""), "0-1");
    assert!(total(&bed) > 1800.0);
    drop(bed);

    // The kernel's page cache shows as the card's use.
    let bed = Bed::with_gpus("numa GPU-c 1\nleak GPU-c 900", "");
    assert_eq!(
        ["", "--gpus a100:1", "--gpus t4:1"].map(|gpus| nodes(&bed, gpus)),
        ["0", "0", "0-1"]
    );
    assert!(total(&bed) < 1024.0);
    bed.sh(Alice, "jobfence submit --mem 1100M true").fails(1, "can never be granted");
}
