//! The node's memory is promised only where it is free, and a report says what filled a job's.

use nix::sys::signal::Signal;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Cluster, Fixture, Layout, MIB, Report, assert_has, until};

tests![
    an_overrun_of_the_whole_node_is_the_jobs_own,
    files_left_in_a_tmpfs_are_not_promised,
    a_job_that_names_no_amount_takes_what_is_left,
    empty_files_show_as_kernel_memory_and_are_not_promised,
    unread_sockets_show_as_socket_memory,
    huge_pages_are_left_out_of_the_total,
    huge_pages_count_against_the_job_that_maps_them,
    a_stall_on_memory_is_named,
    the_advised_memory_holds_a_mapped_file,
    under_slurm_the_node_is_drained_while_it_lacks_what_was_promised,
];

fn withheld_mib(fixture: &Fixture) -> f64 {
    fixture.node()["withheld_memory_bytes"].as_f64().unwrap_or_default() / MIB
}

fn an_overrun_of_the_whole_node_is_the_jobs_own() {
    let fixture = Fixture::with_config("node.reserved_memory = '1800M'");
    let (_, report) = fixture.run(Alice, "--mem 0 -- probe hog 300 0");
    assert_eq!(report["requested"]["memory_bytes"], fixture.node()["memory_bytes"]);
    report.assert_ended("OUT_OF_MEMORY", "memory limit");
}

fn files_left_in_a_tmpfs_are_not_promised() {
    let mut fixture = Fixture::new();
    let owner = fixture.occupy_under(
        Alice,
        "--mem 600M",
        "sh -c 'fallocate -l 500M /tmp/left; exec \"$@\"' sh",
    );
    fixture.run(Bob, "--mem 16M -- true").0.ok();
    assert_eq!(withheld_mib(&fixture), 0.0);
    fixture.release(owner);
    // An idle daemon removes its cgroups, and the files are then charged to none of ours.
    fixture.stop_daemon(Signal::SIGTERM);
    fixture.start_daemon();
    let _undo = fixture.undo("rm -f /tmp/left");

    let large = fixture.submit(Bob, "--mem 1400M -- true");
    let first = fixture.occupy(Alice, "--mem 700M");
    let second = fixture.submit(Bob, "--mem 700M -- true");
    until("it waits", || fixture.show(second).text("/reason").contains("700 MiB of memory"));
    assert_has(fixture.show(large).text("/reason"), "(/tmp holds 500 MiB");
    assert_has(fixture.sh(Bob, "jobfence node").ok(), "that no running job owns");
    fixture.node().assert_within("/free_memory_bytes", 300.0 * MIB..450.0 * MIB);

    fixture.sh(Alice, "rm /tmp/left").ok();
    fixture.sh(Bob, &format!("jobfence cancel {large}")).ok();
    fixture.wait(second).assert_ended("COMPLETED", "code 0");
    fixture.release(first);
    assert_eq!(fixture.node()["free_memory_bytes"], fixture.node()["memory_bytes"]);
}

fn a_job_that_names_no_amount_takes_what_is_left() {
    let fixture = Fixture::new();
    let _undo = fixture.undo("rm -f /tmp/left");
    let whole = fixture.node().number("/memory_bytes");
    fixture.run(Alice, "--mem 64M -- fallocate -l 50M /tmp/left").0.ok();
    assert_eq!(fixture.run(Bob, "--mem 0 -- true").1.number("/requested/memory_bytes"), whole);
    fixture.run(Alice, "--mem 600M -- fallocate -l 500M /tmp/left").0.ok();
    for options in ["--mem 0", "--exclusive"] {
        let (_, report) = fixture.run(Bob, &format!("{options} -- true"));
        report.assert_within("/requested/memory_bytes", whole - 500.0 * MIB..whole - 300.0 * MIB);
        assert_has(report["notes"].to_string(), "/tmp holds 500 MiB");
    }
    // Default jobs on all CPUs still run at once.
    fixture.sh(Alice, "truncate -s 250M /tmp/left").ok();
    until("less is withheld", || (50.0..250.0).contains(&withheld_mib(&fixture)));
    [Alice, Bob]
        .map(|user| fixture.occupy(user, "-c 2"))
        .into_iter()
        .for_each(|id| fixture.release(id));
}

fn empty_files_show_as_kernel_memory_and_are_not_promised() {
    let fixture = Fixture::with_config("node.reserved_memory = '32M'");
    let _undo = fixture.undo("umount held");
    fixture.sh(Root, "mkdir held && mount -t tmpfs -o mode=777 held held").ok();
    let before = withheld_mib(&fixture);
    let (_, report) = fixture.run(Alice, "--mem 32M --chdir held -- probe files");
    report.assert_ended("OUT_OF_MEMORY", "of it kernel memory");
    report.assert_within("/usage/kernel_peak_bytes", 16.0 * MIB..33.0 * MIB);
    report.assert_within("/efficiency/memory", 0.5..1.01);
    assert_has(fixture.sh(Alice, "jobfence show 1").ok(), "MiB kernel");
    assert!(withheld_mib(&fixture) > before + 8.0, "{:#}", fixture.node());
}

fn unread_sockets_show_as_socket_memory() {
    let fixture = Fixture::new();
    let (_, report) = fixture.run(Alice, "--mem 32M -- probe sockets 26 20");
    report.assert_ended("OUT_OF_MEMORY", "of it socket buffers");
    report.assert_within("/usage/socket_peak_bytes", 20.0 * MIB..40.0 * MIB);
    assert_has(fixture.sh(Alice, "jobfence show 1").ok(), "MiB sockets");
}

fn huge_pages_are_left_out_of_the_total() {
    let fixture = Fixture::new();
    let _undo = fixture.undo("echo 0 > /proc/sys/vm/nr_hugepages");
    let held = fixture.submit(Alice, "--hold --mem 1400M -- true");
    fixture.sh(Root, "echo 200 > /proc/sys/vm/nr_hugepages").ok();
    fixture.sh(Bob, "jobfence submit --mem 1400M -- true").fails(1, "can never be granted");
    let node = fixture.node();
    assert_eq!(node.number("/huge_pages_bytes"), 400.0 * MIB);
    node.assert_within("/memory_bytes", 1000.0 * MIB..1200.0 * MIB);
    fixture.sh(Alice, &format!("jobfence release {held}")).ok();
    until("it waits", || {
        fixture.show(held).text("/reason").contains("400 MiB are reserved as huge pages")
    });
    fixture.sh(Root, "echo 0 > /proc/sys/vm/nr_hugepages").ok();
    fixture.wait(held).assert_ended("COMPLETED", "code 0");
    assert!(!fixture.log().contains("repaired a limit"));
}

fn huge_pages_count_against_the_job_that_maps_them() {
    let fixture = Fixture::new();
    let _undo = fixture.undo("echo 0 > /proc/sys/vm/nr_hugepages");
    fixture.sh(Root, "echo 50 > /proc/sys/vm/nr_hugepages").ok();
    let (_, report) = fixture.run(Alice, "--mem 32M -t 60s -- probe huge 90 1");
    report.assert_ended("OUT_OF_MEMORY", "of it huge pages");
    // Pages that three processes share count once.
    let id = fixture.start(Alice, "--mem 64M -- probe huge 40 3");
    until("they are seen", || fixture.show(id)["usage"]["huge_pages_peak_bytes"] == 40 << 20);
    let seen_at = fixture.show(id).number("/usage/cpu_seconds");
    until("it has run on", || fixture.show(id).number("/usage/cpu_seconds") > seen_at + 1.5);
    let report = fixture.show(id);
    assert_eq!(report["state"], "RUNNING");
    assert_eq!(report["usage"]["huge_pages_peak_bytes"], 40 << 20);
}

fn a_stall_on_memory_is_named() {
    let fixture = Fixture::new();
    let id = fixture.start(Alice, "--mem 32M -- probe thrash 24 20 600000");
    until("it has stalled for long", || {
        let usage = &fixture.show(id)["usage"];
        usage["memory_stall_seconds"].as_f64() > Some(usage.number("/elapsed_seconds") * 0.1 + 1.0)
            && usage.number("/memory_refault_bytes") > 16.0 * MIB
    });
    fixture.sh(Alice, &format!("jobfence update {id} --time 1ms")).ok();
    fixture.wait(id).assert_ended("TIMEOUT", "the job was stalled on memory for ");
    let shown = fixture.sh(Alice, &format!("jobfence show {id}")).ok();
    assert!(shown.ends_with("ask for\n  --mem 64M: it was stalled on memory"), "{shown}");

    // Data that passes through once fills the limit too, but more memory would gain nothing.
    let (_, report) = fixture.run(Alice, "--mem 16M -- dd if=/dev/zero of=once bs=1M count=64");
    assert!(report.number("/usage/memory_refault_bytes") < 4.0 * MIB, "{report:#}");
    assert!(!report["notes"].to_string().contains("stalled"), "{report:#}");
}

fn the_advised_memory_holds_a_mapped_file() {
    let fixture = Fixture::new();
    let command = "probe thrash 8 100 1500";
    fixture.run(Alice, &format!("--mem 1G -- {command}")).0.ok();
    let shown = fixture.sh(Alice, "jobfence show 1").ok();
    let advised = shown.split_once("--mem ").unwrap().1.split_once(':').unwrap().0;
    let (_, report) = fixture.run(Alice, &format!("--mem {advised} -- {command}"));
    report.assert_ended("COMPLETED", "code 0");
    let limit = report.number("/requested/memory_bytes");
    report.assert_within("/usage/memory_peak_bytes", 100.0 * MIB..limit - MIB);
}

fn under_slurm_the_node_is_drained_while_it_lacks_what_was_promised() {
    let config = "node.reserved_memory = '1400M'";
    let cluster = Cluster::with(&Layout { config, ..Layout::default() });
    let overrun = cluster.sbatch("alice", "--mem 1200", "probe hog 700 0");
    assert_has(cluster.ending(overrun), "OUT_OF_MEMORY");

    cluster.root("mkdir held; mount -t tmpfs -o mode=777 held held");
    let leaver = cluster.sbatch("alice", "--mem 1200", "fallocate -l 500M held/left");
    let next = cluster.sbatch("alice", "--mem 1200", "true");
    cluster.assert_completes(leaver, "");
    assert_has(cluster.await_node("n1", "drain"), "that no running job owns take 5");
    assert_eq!(cluster.job(next, "JobState"), "PENDING");
    // The reason names both ways out.
    cluster.root(
        "sed -i s/RealMemory=1200/RealMemory=300/ /etc/slurm/slurm.conf; scontrol reconfigure",
    );
    cluster.await_node("n1", "idle");
    cluster.root("sed -i s/RealMemory=300/RealMemory=1200/ /etc/slurm/slurm.conf; scancel -u alice; scontrol reconfigure");
    cluster.await_node("n1", "drain");
    cluster.root("rm held/left");
    cluster.await_node("n1", "idle");
}
