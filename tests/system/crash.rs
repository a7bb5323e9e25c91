//! The daemon is killed at random moments, while jobs of every kind come and go.

use std::time::Duration;

use nix::sys::signal::Signal::SIGKILL;
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, H100, Report, RunExt, TIMEOUT, full_or_short, in_guest, until};

tests![no_job_is_lost_repeated_or_misjudged];

/// Options, what the job does once it has logged its start, and how it must end.
const KINDS: [(&str, &str, &str, &str); 12] = [
    ("", "true", "COMPLETED", "exit"),
    ("", "sleep 0.2; exit 3", "FAILED", "exit"),
    ("", "kill -KILL $$", "FAILED", "signal"),
    ("", "exec probe hog 100 600000", "OUT_OF_MEMORY", "memory_limit"),
    ("-t 1s", "exec sleep 600", "TIMEOUT", "time_limit"),
    ("", "setsid sleep 600 & echo > /dev/shm/left; ipcmk -M 1K", "COMPLETED", "exit"),
    ("--isolate-pids", "sleep 600 & sleep 0.1", "COMPLETED", "exit"),
    ("--tmp 2M", "head -c 3M /dev/zero > /tmp/file", "FAILED", "scratch_limit"),
    ("--gpus a100:1", "./workload 500 sleep 0.1", "COMPLETED", "exit"),
    ("--gpus t4:1 --gpu-mem 2G", "./workload 500 sleep 0.1", "COMPLETED", "exit"),
    (
        "--gpus t4:1 --gpu-mem 2G",
        "./workload 1500 ./workload 1500 sleep 600",
        "OUT_OF_MEMORY",
        "gpu_memory_limit",
    ),
    ("--gpus 1g.10gb:1", "./workload 500 sleep 0.1", "COMPLETED", "exit"),
];

fn no_job_is_lost_repeated_or_misjudged() {
    let seed = std::env::var("JOBFENCE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    let jobs: Vec<_> =
        (0..full_or_short(500, 24)).map(|_| KINDS[random.random_range(0..KINDS.len())]).collect();

    let mut fixture = Fixture::with_gpus_only(&format!("{H100}mig GPU-d"));
    let hooks = fixture.install_hooks(&[
        ("prolog", "log prolog $SLURM_JOB_ID"),
        ("epilog", "log epilog $SLURM_JOB_ID"),
    ]);
    // Few at a time, so that no job's time goes by in waiting for a CPU.
    let kept =
        fixture.sh(Root, "awk '/^MemTotal/ { print $2 - 400 * 1024 \"K\" }' /proc/meminfo").ok();
    fixture.configure(&format!("node.reserved_memory = {kept:?}\ngpu.mps_memory = '32M'\n{hooks}"));
    fixture.start_daemon();

    // A retry under the same key, as a scheduler would make it.
    let line = |(key, (options, deed, ..)): (usize, &(&str, &str, &str, &str))| {
        let job = format!(
            "--key {key} --cpus 1 --mem 48M -o /dev/null {options} -- sh -c 'echo ran $SLURM_JOB_ID >> log; {deed}'"
        );
        format!("until jobfence submit {job} >> ids; do sleep 0.05; done\n")
    };
    std::fs::write(
        fixture.work.join("submit"),
        jobs.iter().enumerate().map(line).collect::<String>(),
    )
    .unwrap();
    let mut submitter = fixture.shell(Alice, "exec sh submit 2> refusals").background();

    let longest_life = if in_guest() { 3000 } else { 500 };
    let (mut crashes, mut progress) = (0, (0, std::time::Instant::now()));
    while progress.0 < jobs.len() {
        // On a busy machine no life may be long enough to start a job, so lives grow while none ends.
        let life = Duration::from_millis(random.random_range(0..longest_life));
        std::thread::sleep(life + progress.1.elapsed() / 4);
        fixture.stop_daemon(SIGKILL);
        crashes += 1;
        std::thread::sleep(Duration::from_millis(random.random_range(0..longest_life / 10)));
        fixture.start_daemon();
        let ended = fixture.file("log").matches("epilog").count();
        if ended > progress.0 {
            progress = (ended, std::time::Instant::now());
        }
        let state =
            || fixture.sh(Root, "sleep 2; tail -n 1 refusals; jobfence list; jobfence gpus").out;
        assert!(progress.1.elapsed() < TIMEOUT, "stuck after {ended} jobs:\n{}", state());
    }
    println!("{} jobs, {crashes} crashes", jobs.len());
    assert!(submitter.wait().success() && crashes >= full_or_short(5, 2));

    let ids: Vec<u64> = fixture.file("ids").lines().map(|id| id.parse().unwrap()).collect();
    assert_eq!(ids, (1..=jobs.len() as u64).collect::<Vec<_>>());
    let mut tree = None;
    for (id, (.., state, cause)) in ids.iter().zip(&jobs) {
        let report = fixture.wait(*id);
        report.assert_ended(state, "");
        assert_eq!((report.text("/cause"), report.number("/attempt")), (*cause, 1.0), "{report:#}");
        tree = Some(report.text("/allocation/cgroup").split("/jobs/").next().unwrap().to_owned());
    }
    let log = fixture.file("log");
    for id in ids {
        let own: Vec<&str> =
            log.lines().filter_map(|line| line.strip_suffix(&format!(" {id}"))).collect();
        assert_eq!(own, ["prolog", "ran", "epilog"], "job {id}");
    }
    let leftovers = "find \"$0\"/jobs/shared \"$0\"/hooks -mindepth 1 -type d; cat \"$0\"/supervisors/cgroup.procs; ls ../state/running";
    until("nothing is left", || {
        fixture.shell(Root, leftovers).arg(tree.as_ref().unwrap()).run().out.is_empty()
            && fixture.live("instance").is_empty()
    });
    assert_eq!(
        fixture.gpu_log().matches("create ").count(),
        fixture.gpu_log().matches("destroy ").count()
    );
    assert_eq!(fixture.node()["state"], "idle");
}
