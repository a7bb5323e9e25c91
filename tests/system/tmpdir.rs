//! Each job's own `$TMPDIR`, and the disk that holds them all.

use std::path::Path;

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, MIB, Report, assert_has, kill, parent_of, until};

tests![
    it_is_on_disk_and_lasts_through_the_epilog,
    a_chosen_one_stands_and_another_jobs_does_not,
    a_name_that_is_taken_is_left_alone,
    removal_follows_no_link_and_no_mount,
    it_is_removed_after_any_crash,
    a_site_can_do_without,
    only_the_job_furthest_over_its_part_is_ended,
    others_wait_for_the_files_of_a_job_that_has_ended,
    deleted_files_and_inodes_count,
    a_job_within_its_part_outlives_a_disk_that_others_fill,
];

/// Starts a job that does this, and returns its id and its `$TMPDIR`. It runs until `release`.
fn start(fixture: &Fixture, work: &str) -> (u64, String) {
    fixture.install("bin/first", &format!("#!/bin/sh\necho $TMPDIR\n{work}\nexec \"$@\"\n"));
    let id = fixture.occupy_under(Alice, "--cpus 0.5 --mem 200M", "first");
    (id, fixture.output(id).lines().next().unwrap().to_owned())
}

fn it_is_on_disk_and_lasts_through_the_epilog() {
    let fixture = Fixture::with_hooks(&[("epilog", "log $(< $JOBFENCE_TMPDIR/result)")], "");
    let job = "stat -c \"%n %a %U\" $TMPDIR; head -c 80M /dev/zero > $TMPDIR/big; echo 42 > $TMPDIR/result";
    let (ran, report) = fixture.run(Alice, &format!("--mem 32M -- sh -c '{job}'"));
    let out = ran.ok();
    let (tmpdir, rest) = out.split_once(' ').unwrap();
    assert!(tmpdir.starts_with("/var/tmp/jobfence.1") && !Path::new(tmpdir).exists(), "{tmpdir}");
    assert_eq!((rest, &*fixture.file("log")), (&*format!("700 {}", Alice.name()), "42"));
    report.assert_within("/usage/scratch_discarded_bytes", 80.0 * MIB..81.0 * MIB);
    assert_has(report["notes"].to_string(), "of files in its $TMPDIR were discarded");

    let sort = "-- sh -c 'seq 3000000 | sort -S 4M | wc -l'";
    let (ran, report) = fixture.run(Alice, &format!("--mem 20M {sort}"));
    assert_eq!(
        (ran.ok().as_str(), report["notes"].to_string().contains("discarded")),
        ("3000000", false)
    );

    let alone = "jobfence run --standalone -q -- sh -c 'mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a; echo $TMPDIR'";
    let tmpdir = fixture.sh(Alice, alone).ok();
    assert!(tmpdir.starts_with("/var/tmp/jobfence.") && !Path::new(&tmpdir).exists(), "{tmpdir}");
}

fn a_chosen_one_stands_and_another_jobs_does_not() {
    let fixture = Fixture::with_links("");
    let seen = |line: &str| fixture.sh(Alice, &format!("{line} printenv TMPDIR"));
    let chosen = format!("{}/chosen", fixture.work.display());
    for options in ["", "--tmp 4M"] {
        assert_eq!(seen(&format!("TMPDIR={chosen} jobfence run {options}")).ok(), chosen);
    }
    assert!(Path::new(&chosen).is_dir());
    assert_has(seen("TMPDIR=/tmp/ jobfence run").ok(), "/var/tmp/jobfence.3");
    let unusable = seen("TMPDIR=/no/such jobfence run");
    assert_has(&unusable.err, "cannot use TMPDIR=/no/such");
    assert_has(unusable.ok(), "/var/tmp/jobfence.4");

    let script = "echo $TMPDIR; rm -r $TMPDIR; srun sh -c \"touch \\$TMPDIR/a; echo \\$TMPDIR\"
        sbatch -Q -o next --dependency afterok:$SLURM_JOB_ID --wrap \"mktemp\"";
    fixture.sh(Alice, &format!("sbatch -W -o out --wrap '{script}'")).ok();
    let out = fixture.file("out");
    let lines: Vec<&str> = out.lines().collect();
    assert!(lines[0] == lines[1] && !Path::new(lines[0]).exists(), "{out}");
    fixture.wait(6).assert_ended("COMPLETED", "code 0");
    assert_has(fixture.file("next"), "/var/tmp/jobfence.6");
}

/// With its own directory for them, of this size if it is given.
fn on_own_disk(mount_options: Option<&str>, more: &str) -> Fixture {
    let mut fixture = Fixture::without_daemon();
    fixture.sh(Root, "mkdir -m 1777 ../disk").ok();
    if let Some(options) = mount_options {
        fixture.sh(Root, &format!("mount -t tmpfs -o {options} disk ../disk")).ok();
    }
    let cpus = "node.cpus = '0-1'";
    fixture.configure(&format!(
        "{cpus}\nisolation.disk_directory = {:?}\n{more}",
        fixture.beside("disk")
    ));
    fixture.start_daemon();
    fixture
}

fn a_name_that_is_taken_is_left_alone() {
    let fixture = on_own_disk(None, "");
    fixture.sh(Bob, "mkdir -m 777 trap; touch trap/file; ln -s $PWD/trap ../disk/jobfence.1").ok();
    let tmpdir = fixture.run(Alice, "-- sh -c 'touch $TMPDIR/own; echo $TMPDIR'").0.ok();
    assert_has(tmpdir, "/disk/jobfence.1.");
    assert_eq!(fixture.sh(Root, "ls ../disk; ls trap").ok(), "jobfence.1\nfile");

    // Nor does a later step get a name that was taken while the job ran.
    let (id, tmpdir) = start(&fixture, "rmdir $TMPDIR");
    fixture.sh(Bob, &format!("mkdir -m 777 {tmpdir}")).ok();
    assert_eq!(fixture.sh(Alice, &format!("jobfence exec {id} printenv TMPDIR")).ok(), "/tmp");
    fixture.release(id);
    assert!(Path::new(&tmpdir).exists());
}

fn removal_follows_no_link_and_no_mount() {
    let fixture = on_own_disk(None, "");
    fixture.sh(Root, "mkdir precious; touch precious/file").ok();
    let deep = "(cd $TMPDIR; for i in $(seq 30); do mkdir -p $(seq -s / 100); cd -P $(seq -s / 100); done)";
    let litter =
        "ln -s $PWD/precious $TMPDIR/link; mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a/b $TMPDIR/a";
    let swap = "rmdir $TMPDIR; ln -s $PWD/precious $TMPDIR";
    for (options, job) in [("", litter), ("--tmp 8M", litter), ("", swap), ("", deep)] {
        fixture.run(Alice, &format!("{options} -- bash -c '{job}'")).0.ok();
        assert_eq!(fixture.sh(Root, "ls -A ../disk; ls precious").ok(), "file", "{job}");
    }
    let (id, tmpdir) = start(&fixture, "mkdir $TMPDIR/data");
    let unmount = format!("umount {tmpdir}/data");
    let _undo = fixture.undo(&unmount);
    fixture.sh(Root, &format!("mount --bind precious {tmpdir}/data")).ok();
    fixture.release(id);
    assert_has(fixture.show(id)["notes"].to_string(), "/data is still mounted");
    assert!(fixture.work.join("precious/file").exists());
}

fn it_is_removed_after_any_crash() {
    let mut fixture = Fixture::with_hooks(&[("epilog", "log $(< $JOBFENCE_TMPDIR/result)")], "");
    let (id, tmpdir) = start(&fixture, "echo kept > $TMPDIR/result");
    fixture.sh(Alice, &format!("jobfence exec {id} true")).ok();
    kill(parent_of(fixture.main_pid(id)), SIGKILL);
    fixture.wait(id).assert_ended("NODE_FAIL", "supervisor died");
    assert_eq!((Path::new(&tmpdir).exists(), &*fixture.file("log")), (false, "kept"));

    // With the state goes every record of the job.
    let (id, tmpdir) = start(&fixture, "echo lost > $TMPDIR/result");
    let (main, cgroup) = (fixture.main_pid(id), fixture.cgroup(id));
    fixture.stop_daemon(SIGKILL);
    kill(parent_of(main), SIGKILL);
    fixture
        .sh(Root, &format!("echo 1 > {cgroup:?}/cgroup.kill; rm -r {:?}", fixture.state_dir()))
        .ok();
    let remove = format!("find {cgroup:?} -depth -type d -delete");
    until("its cgroup is gone", || fixture.sh(Root, &remove).status.success());
    fixture.start_daemon();
    until("it is removed", || !Path::new(&tmpdir).exists());
}

fn a_site_can_do_without() {
    let fixture = Fixture::with_config("isolation.scratch = false");
    let (ran, report) = fixture.run(Alice, "printenv TMPDIR");
    assert_eq!((ran.ok().as_str(), report.text("/enforcement/scratch")), ("/tmp", "none"));
}

fn only_the_job_furthest_over_its_part_is_ended() {
    let fixture = on_own_disk(Some("size=100M"), "");
    let _undo = fixture.undo("umount --lazy ../disk");
    // The node keeps 5 MiB. Each has a quarter of the rest, as it was at its start.
    let (within, _) = start(&fixture, "head -c 20M /dev/zero > $TMPDIR/file");
    let (furthest, _) = start(&fixture, "head -c 55M /dev/zero > $TMPDIR/file");
    let write = "head -c 22M /dev/zero > $TMPDIR/file; until [ -e go ]; do sleep 0.1; done";
    let writer = fixture.submit(Bob, &format!("--cpus 0.5 --mem 200M -- sh -c '{write}'"));
    let report = fixture.wait(furthest);
    report.assert_ended("FAILED", "had 55 MiB of scratch there, over its fair part of 18.");
    assert_eq!(report["cause"], "scratch_limit");
    fixture.sh(Bob, "touch go").ok();
    fixture.wait(writer).assert_ended("COMPLETED", "code 0");
    fixture.release(within);
}

fn others_wait_for_the_files_of_a_job_that_has_ended() {
    let fixture = on_own_disk(Some("size=100M"), "");
    let _undo = fixture.undo("umount --lazy ../disk");
    let (slightly_over, _) = start(&fixture, "head -c 26M /dev/zero > $TMPDIR/file");
    for _ in 0..5 {
        // It is gone before the next look at the disk.
        let fill = "--cpus 0.5 --mem 200M -- sh -c 'fallocate -l 73M $TMPDIR/file; exit 1'";
        assert_eq!(fixture.run(Bob, fill).1["cause"], "scratch_limit");
    }
    fixture.release(slightly_over);
}

fn deleted_files_and_inodes_count() {
    let fixture = on_own_disk(Some("size=20M,nr_inodes=500"), "");
    let _undo = fixture.undo("umount --lazy ../disk");
    let jobs = [
        ("exec 3> file; rm file; cat /dev/zero >&3; sleep 600", "MiB of scratch"),
        ("probe unnamed .", "MiB of scratch"),
        ("seq 1000 | xargs touch; sleep 600", "files of scratch"),
        ("exec cat /dev/zero > file", "MiB of scratch"),
    ];
    for (job, reason) in jobs {
        let (_, report) = fixture.run(Alice, &format!("--mem 200M -- sh -c 'cd $TMPDIR; {job}'"));
        report.assert_ended("FAILED", reason);
        assert_eq!(fixture.sh(Root, "ls -A ../disk").ok(), "");
    }
}

fn a_job_within_its_part_outlives_a_disk_that_others_fill() {
    let fixture = on_own_disk(Some("size=100M"), "");
    let _undo = fixture.undo("umount --lazy ../disk");
    let (id, _) = start(&fixture, "head -c 20M /dev/zero > $TMPDIR/file");
    fixture.sh(Root, "fallocate -l 77M ../disk/filler").ok();
    until("it is measured", || {
        fixture.show(id).number("/usage/scratch_disk_peak_bytes") == 20.0 * MIB
    });
    fixture.run(Bob, "-- sh -c 'head -c 1M /dev/zero > $TMPDIR/file; sleep 0.5'").0.ok();
    fixture.release(id);
}
