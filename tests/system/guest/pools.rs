//! What jobs share beside CPUs and memory: disks, and the kernel's keys.

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Cluster, Fixture, Report, assert_has, until};

tests![
    a_full_file_system_is_named_to_the_filler_and_to_its_neighbour,
    missing_inodes_and_a_spent_quota_are_named,
    under_slurm_a_full_file_system_is_named,
    a_jobs_keys_are_its_own_and_go_with_it,
];

fn a_full_file_system_is_named_to_the_filler_and_to_its_neighbour() {
    let fixture = Fixture::new();
    let _undo = fixture.undo("umount homes");
    let make =
        "truncate -s 32M disk && mkfs.ext4 -q disk && mkdir homes && mount -o loop disk homes
                mkdir -m 777 homes/alice homes/bob";
    fixture.sh(Root, make).ok();
    let full = format!("the file system {}/homes was full", fixture.work.display());
    let (_, report) = fixture.run(Bob, "--chdir homes/bob -- false");
    assert!(!report.to_string().contains("was full"), "{report:#}");

    let filler = fixture.submit(Alice, "-o homes/alice/log -- yes");
    fixture.wait(filler).assert_ended("FAILED", &format!("exited with code 1; {full}"));
    let write = "head -c 8M /dev/zero > result";
    let (ran, report) = fixture.run(Bob, &format!("--chdir homes/bob -- sh -c '{write}'"));
    report.assert_ended("FAILED", &full);
    assert_has(ran.err, &full);
    let (_, report) = fixture.run(Bob, "-- dd if=/dev/zero of=$PWD/homes/bob/named bs=1M count=8");
    report.assert_ended("FAILED", &full);
    // A script that ignores the error has lost its result all the same.
    let (_, report) = fixture.run(Bob, &format!("--chdir homes/bob -- sh -c '{write}; sleep 1.5'"));
    report.assert_ended("COMPLETED", "code 0");
    assert_has(report.text("/notes/0"), &full);
    fixture.run(Bob, "-- false").1.assert_ended("FAILED", "code 1");
    assert_eq!(fixture.show(filler + 4)["usage"]["full_file_systems"], serde_json::json!([]));
}

fn missing_inodes_and_a_spent_quota_are_named() {
    let fixture = Fixture::new();
    let _undo = fixture.undo("umount few quota");
    let make = "mkdir few quota && mount -t tmpfs -o mode=777,nr_inodes=20 few few
                truncate -s 32M disk && mkfs.ext4 -q -O quota disk && mount -o loop,usrquota disk quota
                rmdir quota/lost+found && chmod 777 quota
                probe quota $(findmnt -no SOURCE $PWD/quota) $(id -u alice) 4096";
    fixture.sh(Root, make).ok();
    let (_, report) = fixture.run(Alice, "--chdir few -- probe files");
    report.assert_ended("FAILED", "/few was full (no inodes left)");
    let (_, report) = fixture.run(Alice, "--chdir quota -- dd if=/dev/zero of=data bs=1M count=8");
    report.assert_ended("FAILED", "/quota was full (disk quota exceeded)");
    assert_eq!(fixture.sh(Root, "ls -A quota").ok(), "data");
}

fn under_slurm_a_full_file_system_is_named() {
    let cluster = Cluster::new();
    cluster.root("mkdir homes; mount -t tmpfs -o mode=777,size=4M homes homes");
    let id = cluster.sbatch("alice", "-o homes/log", "yes");
    assert_has(cluster.ending(id), "FAILED");
    assert_has(cluster.report("n1", id)["notes"].to_string(), "/homes was full");
}

fn a_jobs_keys_are_its_own_and_go_with_it() {
    let fixture = Fixture::new();
    // Of the 200 that the kernel allows a user.
    let add = "probe keys 150";
    let id = fixture.occupy_under(Alice, "", &format!("sh -c '{add} && exec \"$@\"' sh"));
    fixture.sh(Alice, &format!("jobfence exec {id} -- probe findkey key-149")).ok();
    fixture.run(Alice, "-- probe findkey key-149").0.fails(70, "Required key not available");
    fixture.release(id);
    // The kernel frees keys in the background.
    until("the quota is back", || fixture.run(Alice, &format!("-- {add}")).0.status.success());
    fixture.sh(Alice, "probe userkey ticket").ok();
    fixture.run(Alice, "-- probe findkey ticket").0.ok();
}
