//! What a job has to itself: temporary directories, IPC, and process ids.

use std::path::Path;

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, MIB, Report, assert_has, is_alive, kill, parent_of, read, until};

tests![
    the_hosts_tmp_is_the_jobs,
    a_site_can_give_each_job_its_own_tmp_which_its_steps_share,
    shared_memory_is_its_own_but_shows_what_was_there,
    what_the_prolog_makes_is_reachable,
    files_in_memory_count_against_the_limit,
    disk_scratch_has_exactly_its_size,
    disk_scratch_is_never_handed_out_twice,
    paths_below_the_hosts_tmp_still_work,
    a_job_that_works_in_tmp_itself_keeps_the_hosts,
    what_the_user_cannot_reach_is_not_brought_in,
    a_link_that_is_brought_in_keeps_its_owner,
    a_job_waits_while_others_fill_the_scratch_disk,
    later_mounts_of_the_host_arrive,
    a_pid_namespace_hides_others_and_changes_no_verdict,
    a_site_can_isolate_every_job,
    an_ordinary_user_is_told_what_needs_root,
    a_job_has_a_limit_of_terminals,
    the_terminal_of_run_keeps_a_name,
];

const PRIVATE_TMP: &str = "isolation.scratch = true";

fn in_tmp() -> tempfile::TempDir {
    let directory = tempfile::tempdir_in("/tmp").unwrap();
    std::fs::set_permissions(&directory, std::os::unix::fs::PermissionsExt::from_mode(0o777))
        .unwrap();
    directory
}

fn the_hosts_tmp_is_the_jobs() {
    let fixture = Fixture::new();
    for place in ["/tmp", "/var/tmp"] {
        let file = format!("{place}/jobfence-test-{}", fixture.daemon_pid());
        let remove = format!("rm -f {file}.in {file}.out");
        let _undo = fixture.undo(&remove);
        fixture
            .sh(Alice, &format!("echo x > {file}.in; jobfence run cp {file}.in {file}.out"))
            .ok();
        assert_eq!(read(format!("{file}.out")), "x");
    }
}

fn a_site_can_give_each_job_its_own_tmp_which_its_steps_share() {
    let (fixture, hosts) = (Fixture::with_config(PRIVATE_TMP), in_tmp());
    let id = fixture.occupy(Alice, "");
    let name = hosts.path().file_name().unwrap().to_str().unwrap();
    let look = format!(
        "sh -c 'cat /tmp/{name} /var/tmp/{name} /dev/shm/{name}; grep -c \" 12345 \" /proc/sysvipc/shm'"
    );
    fixture.sh(Alice, &format!("jobfence exec {id} -- sh -c 'ipcmk -M 12345 && echo x | tee /tmp/{name} /var/tmp/{name} /dev/shm/{name}'")).ok();
    assert_eq!(fixture.sh(Alice, &format!("jobfence exec {id} -- {look}")).ok(), "x\nx\nx\n1");
    assert_eq!(
        [fixture.sh(Alice, &look).out, fixture.run(Alice, &format!("-- {look}")).0.out],
        ["0\n", "0\n"]
    );
    fixture.release(id);
    assert_has(fixture.show(id)["notes"].to_string(), "private directories on disk were discarded");
    assert!(!read("/proc/self/mountinfo").contains("/-tmp "));
    let fill = "--mem 32M -- sh -c 'head -c 80M /dev/zero > /tmp/big; echo $TMPDIR'";
    assert_eq!(fixture.run(Alice, fill).0.ok(), "/tmp");
}

fn shared_memory_is_its_own_but_shows_what_was_there() {
    let fixture = Fixture::new();
    let base = format!("/dev/shm/jobfence-test-{}", fixture.daemon_pid());
    let remove = format!("rm -rf {base}.*");
    let _undo = fixture.undo(&remove);
    fixture
        .sh(
            Alice,
            &format!("echo data > {base}.file; mkdir {base}.dir; ln -s {base}.file {base}.link"),
        )
        .ok();
    let job = format!(
        "cat {base}.link; echo more >> {base}.file; echo new > {base}.dir/result; head -c 1M /dev/zero > {base}.own"
    );
    let (ran, report) = fixture.run(Alice, &format!("-- sh -c '{job}'"));
    assert_eq!(ran.ok(), "data");
    assert_eq!(
        [".file", ".dir/result"].map(|end| read(format!("{base}{end}"))),
        ["data\nmore", "new"]
    );
    assert!(!Path::new(&format!("{base}.own")).exists());
    assert_eq!(report.number("/usage/scratch_discarded_bytes"), MIB);
    assert_has(report["notes"].to_string(), "1 MiB of files in its /dev/shm");
    fixture.sh(Alice, &format!("jobfence submit -W -o {base}.log echo kept")).ok();
    assert_eq!(read(format!("{base}.log")), "kept");
}

/// The daemon has a `/run/user` of its own, so that no login of this machine's is touched.
fn what_the_prolog_makes_is_reachable() {
    let mut fixture = Fixture::without_daemon();
    let name = fixture.work.parent().unwrap().file_name().unwrap().to_str().unwrap().to_owned();
    let places = format!("/tmp/{name} /dev/shm/{name} /run/user/$SLURM_JOB_UID/made");
    let prolog = format!(
        "if [ $SLURM_JOB_ID = 2 ]; then install -d -o $SLURM_JOB_UID /run/user/$SLURM_JOB_UID
          mkdir /run/user/$SLURM_JOB_UID/systemd; touch /run/user/$SLURM_JOB_UID/bus; fi
        install -d -o $SLURM_JOB_UID {places}"
    );
    let epilog = format!("for place in {places}; do log $(< $place/result); rm -r $place; done");
    fixture.configure(&fixture.install_hooks(&[("prolog", &prolog), ("epilog", &epilog)]));
    fixture.install("bin/own-run-user", "#!/bin/sh\nmkdir -p /run/user && mount -t tmpfs -o mode=755 own /run/user && exec \"$@\"\n");
    fixture.wrapper = "unshare --mount own-run-user";
    fixture.start_daemon();
    let job = format!(
        "-- sh -c 'for place in {places}; do echo $SLURM_JOB_ID > $place/result; done; ls /run/user/$SLURM_JOB_UID'"
    );
    for _ in ["without a service manager", "with one"] {
        assert_eq!(fixture.run(Alice, &job).0.ok(), "made");
    }
    assert_eq!(fixture.file("log"), "1\n1\n1\n2\n2\n2");
}

fn files_in_memory_count_against_the_limit() {
    let fixture = Fixture::new();
    let (_, report) = fixture.run(
        Alice,
        "--mem 64M -- sh -c 'head -c 40M /dev/zero > /dev/shm/closed; exec probe hog 40 60000'",
    );
    report.assert_ended("OUT_OF_MEMORY", "40 MiB of it scratch files");
    let (_, report) = fixture.run(Alice, "--mem 64M -- sh -c 'head -c 40M /dev/zero > /dev/shm/open; exec probe hog 1 500 3<> /dev/shm/open'");
    report.assert_ended("COMPLETED", "code 0");
    report.assert_within("/usage/scratch_memory_peak_bytes", 40.0 * MIB..41.0 * MIB);
}

fn disk_scratch_has_exactly_its_size() {
    let fixture = Fixture::new();
    for size in [1, 100] {
        let write = |more| {
            format!(
                "--mem 32M --tmp {size}M -- sh -c 'head -c {size}M /dev/zero > $TMPDIR/a && head -c {more} /dev/zero > /var/tmp/b'"
            )
        };
        let (_, report) = fixture.run(Alice, &write("0"));
        report.assert_ended("COMPLETED", "code 0");
        assert!(!report.text("/reason").contains("filled"));
        report.assert_within(
            "/usage/scratch_disk_peak_bytes",
            f64::from(size) * MIB..f64::from(size + 1) * MIB,
        );
        let (ran, report) = fixture.run(Alice, &write("200K"));
        report.assert_ended(
            "FAILED",
            &format!("exited with code 1 after the job filled its {size} MiB of scratch"),
        );
        assert_eq!(report["cause"], "scratch_limit");
        ran.fails(1, "No space left");
    }
}

fn disk_scratch_is_never_handed_out_twice() {
    let mut fixture = Fixture::without_daemon();
    fixture.sh(Root, "mkdir ../disk").ok();
    fixture.configure(&format!(
        "[isolation]\ndisk_total = '50M'\ndisk_directory = {:?}",
        fixture.beside("disk")
    ));
    fixture.start_daemon();
    fixture
        .sh(Alice, "jobfence submit --tmp 51M true")
        .fails(1, "this node has 50 MiB for scratch");
    let first = fixture.occupy(Alice, "--tmp 30M");
    let devices =
        format!("cat /sys/block/loop*/loop/backing_file | grep -cF {:?}", fixture.beside("disk"));
    fixture.stop_daemon(SIGKILL);
    fixture.start_daemon();
    let second = fixture.submit(Bob, "--tmp 30M true");
    until("it waits", || {
        fixture.show(second)["reason"]
            == "the job waits for 30 MiB of scratch on disk, with 20 MiB free"
    });
    assert_eq!(fixture.sh(Root, &format!("ls -A ../disk; {devices}")).out, "1\n");
    fixture.release(first);
    fixture.wait(second).assert_ended("COMPLETED", "code 0");
    until("no device is left", || fixture.sh(Root, &devices).out == "0\n");
}

fn paths_below_the_hosts_tmp_still_work() {
    let (fixture, [home, tools, secret]) =
        (Fixture::with_config(PRIVATE_TMP), [(); 3].map(|()| in_tmp()));
    let [home, tools, secret] =
        [&home, &tools, &secret].map(|directory| directory.path().display().to_string());
    let undo = format!("rm -rf {home}.*");
    let _undo = fixture.undo(&undo);
    fixture.sh(Alice, &format!("mkdir {home}/deep; echo in > {home}.in; cp /bin/sh {tools}/own; ln -s {home} {home}.link; ln -s {home}.real {home}.dangling")).ok();
    let job = format!(
        "-D {home}/deep -i {home}.in -o {home}.out -e {home}.new/dir/err -- {tools}/own -c 'cat; echo err >&2; echo made > ../made; test ! -e {secret}'"
    );
    fixture.sh(Alice, &format!("jobfence submit -W {job}")).ok();
    assert_eq!(
        [".out", ".new/dir/err", "/made"].map(|end| read(format!("{home}{end}"))),
        ["in", "err", "made"]
    );
    fixture.sh(Alice, &format!("PATH=$PATH:{tools} jobfence submit -W -D {home}.link/deep -o {home}.dangling -- own -c 'cat ../made'")).ok();
    assert_eq!(read(format!("{home}.real")), "made");
    assert_eq!(
        fixture.sh(Alice, &format!("ln -s {home} away; jobfence run -D away cat made")).ok(),
        "made"
    );
}

fn a_job_that_works_in_tmp_itself_keeps_the_hosts() {
    let (fixture, hosts) = (Fixture::with_config(PRIVATE_TMP), in_tmp());
    let (ran, report) = fixture.run(
        Alice,
        &format!("-D /tmp -- sh -c 'touch {}/seen; echo $TMPDIR'", hosts.path().display()),
    );
    assert_eq!((ran.ok().as_str(), report.text("/enforcement/scratch")), ("/var/tmp", "none"));
    assert_has(report.text("/notes/0"), "works in /tmp itself");
    assert!(hosts.path().join("seen").exists());
}

fn what_the_user_cannot_reach_is_not_brought_in() {
    let (fixture, closed) = (Fixture::with_config(PRIVATE_TMP), in_tmp());
    let closed = closed.path().display();
    fixture.sh(Root, &format!("chmod 700 {closed}; mkdir -m 777 {closed}/open")).ok();
    fixture
        .run(Alice, &format!("-D {closed}/open true"))
        .1
        .assert_ended("FAILED", "Permission denied");
    fixture
        .run(Alice, &format!("-o {closed}/open/out true"))
        .1
        .assert_ended("FAILED", "Permission denied");
    assert!(!Path::new(&format!("{closed}/open/out")).exists());
}

/// Or `fs.protected_symlinks` would take another user's trap for root's.
fn a_link_that_is_brought_in_keeps_its_owner() {
    let (fixture, directory) = (Fixture::with_config(PRIVATE_TMP), in_tmp());
    let link = format!("{}.link", directory.path().display());
    let remove = format!("rm {link}");
    let _undo = fixture.undo(&remove);
    fixture.sh(Bob, &format!("ln -s /usr/bin {link}")).ok();
    assert_eq!(
        fixture.run(Alice, &format!("--env PATH=/usr/bin:{link} -- stat -c %U {link}")).0.ok(),
        Bob.name()
    );
}

fn a_job_waits_while_others_fill_the_scratch_disk() {
    let mut fixture = Fixture::without_daemon();
    fixture.sh(Root, "mkdir ../disk && mount -t tmpfs -o size=64M disk ../disk").ok();
    fixture.configure(&format!("isolation.disk_directory = {:?}", fixture.beside("disk")));
    fixture.start_daemon();
    let _undo = fixture.undo("umount --lazy ../disk");
    fixture.sh(Root, "jobfence drain --reason test").ok();
    let id = fixture.submit(Alice, "--tmp 20M true");
    fixture.sh(Root, "fallocate -l 50M ../disk/filler; jobfence resume").ok();
    until("it waits", || fixture.show(id).text("/reason").ends_with("disk has 20 MiB to spare"));
    fixture.run(Bob, "true").0.ok();
    fixture.sh(Root, "rm ../disk/filler").ok();
    fixture.wait(id).assert_ended("COMPLETED", "code 0");
}

fn later_mounts_of_the_host_arrive() {
    let fixture = Fixture::new();
    let _undo = fixture.undo("umount auto/data auto");
    fixture
        .sh(Root, "mkdir -p auto/data && mount --bind auto auto && mount --make-shared auto")
        .ok();
    let id = fixture.occupy(Alice, "");
    fixture.sh(Root, "mount -t tmpfs data auto/data && echo late > auto/data/file").ok();
    assert_eq!(fixture.sh(Alice, &format!("jobfence exec {id} cat auto/data/file")).ok(), "late");
    fixture.release(id);
}

fn a_pid_namespace_hides_others_and_changes_no_verdict() {
    let fixture = Fixture::new();
    let id = fixture.occupy(Alice, "--isolate-pids");
    let outsider = fixture.main_pid(fixture.occupy(Alice, "--cpus 1 --mem 16M"));
    let look =
        format!("(sleep 0 &); sleep 1; ps -e -o comm= | sort | xargs; kill -KILL 1 {outsider}");
    let ran = fixture.sh(Alice, &format!("jobfence exec {id} -- sh -c '{look}'"));
    assert_eq!(
        (ran.out.replace(" sort", "").replace(" xargs", ""), is_alive(outsider)),
        ("jobfence ps sh sh\n".into(), true)
    );
    let init =
        fixture.sh(Root, &format!("pgrep -P {} -x jobfence", parent_of(fixture.main_pid(id)))).ok();
    fixture.release(id);
    assert!(!is_alive(init));
    let isolated = |job: &str| fixture.run(Alice, &format!("--isolate-pids --mem 32M {job}")).1;
    isolated("-- sh -c 'kill $$'").assert_ended("FAILED", "killed by SIGTERM");
    isolated("-t 0.5s sleep 600").assert_ended("TIMEOUT", "time limit");
    isolated("probe hog 200 60000").assert_ended("OUT_OF_MEMORY", "probe (pid");
    fixture.sh(Alice, "printf '#!/bin/sh\\n[ $$ = $SLURM_TASK_PID ]' > script").ok();
    isolated("--script script").assert_ended("COMPLETED", "code 0");
}

fn a_site_can_isolate_every_job() {
    let mut fixture = Fixture::with_config("isolation.pids = true");
    let id = fixture.start(Alice, "-- sh -c 'echo ready $$; exec sleep 600'");
    assert_eq!(fixture.output(id), "ready 2");
    // The init goes with the supervisor, and takes the job along even with no daemon.
    let main = fixture.main_pid(id);
    fixture.stop_daemon(SIGKILL);
    kill(parent_of(main), SIGKILL);
    until("the job is dead", || !is_alive(main));
    fixture.start_daemon();
    fixture.wait(id).assert_ended("NODE_FAIL", "supervisor died");
}

fn an_ordinary_user_is_told_what_needs_root() {
    let fixture = Fixture::without_daemon();
    fixture.sh(Alice, "jobfence run --standalone --tmp 1M true").fails(125, "mounting needs root");
    fixture.sh(Alice, "jobfence run --standalone --isolate-pids true").fails(125, "needs root");
    assert_has(fixture.sh(Alice, "jobfence run --standalone true").err, "scratch none");
}

fn a_job_has_a_limit_of_terminals() {
    let fixture = Fixture::with_config("isolation.terminals = 20");
    let hog = "n=0; while [ $n -lt 100 ] && exec {fd}<> /dev/ptmx; do n=$((n + 1)); done; echo $n";
    assert_eq!(fixture.run(Alice, &format!("-- bash -c '{hog}'")).0.ok(), "20");
}

fn the_terminal_of_run_keeps_a_name() {
    let fixture = Fixture::new();
    fixture.install(
        "bin/by-name",
        "#!/bin/sh\ncase $(tty) in /dev/pts/*) echo reached > $(tty); esac\n",
    );
    for line in [
        "jobfence run by-name",
        "jobfence run script -qc by-name /dev/null",
        "jobfence submit -W -o \\$(tty) echo reached",
    ] {
        assert_has(fixture.sh(Alice, &format!("SHELL=/bin/sh script -qec \"{line}\" /dev/null < <(sleep 600 2>&- & echo $! > pid); kill $(< pid)")).ok(), "reached");
    }
}
