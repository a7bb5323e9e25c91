//! Memory, process and CPU limits, which must hold at either level.

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, MIB, Report, assert_has, is_alive, level, until};

tests![
    a_job_too_short_to_sample_is_given_no_figure,
    an_overrun_is_out_of_memory,
    a_childs_overrun_counts_though_the_script_exits_0,
    shared_memory_and_headless_processes_count,
    a_plain_sigkill_is_no_overrun,
    file_cache_is_no_overrun_and_is_shown_apart,
    pages_shared_by_forks_count_once,
    a_short_spike_shows_in_the_peak,
    the_process_limit_holds_and_is_reported,
    a_file_in_memory_counts_but_not_for_its_readers,
    zombies_count_as_processes,
    a_small_job_is_not_charged_for_its_launch,
    spinning_threads_stay_on_their_core,
    a_launch_is_not_taken_for_a_move_off_the_core,
    a_share_gets_no_more_than_its_quota,
    daemons_go_with_the_job,
    a_further_steps_limit_is_the_jobs,
    roots_job_cannot_leave_its_cgroup,
];

fn an_overrun_is_out_of_memory() {
    let fixture = Fixture::new();
    let neighbour = fixture.occupy(Bob, "--mem 32M");
    let (ran, report) = fixture.run(Alice, "--mem 64M -- probe hog 300 60000");
    report.assert_ended("OUT_OF_MEMORY", &format!("probe (pid {})", report["steps"][0]["pid"]));
    assert_has(report.text("/reason"), "64 MiB memory limit (peak ");
    assert_eq!(report["enforcement"]["memory"], level());
    report.assert_within("/usage/anonymous_peak_bytes", 55.0 * MIB..310.0 * MIB);
    ran.fails(137, "OUT_OF_MEMORY");
    fixture.release(neighbour);
}

fn a_childs_overrun_counts_though_the_script_exits_0() {
    let (ran, report) =
        Fixture::new().run(Alice, "--mem 64M -- sh -c 'probe hog 256 60000; exit 0'");
    report.assert_ended("OUT_OF_MEMORY", "probe (pid ");
    assert_eq!(ran.status.code(), Some(137));
}

fn shared_memory_and_headless_processes_count() {
    let fixture = Fixture::new();
    fixture
        .run(Alice, "--mem 32M -- probe shared 128 60000")
        .1
        .assert_ended("OUT_OF_MEMORY", "32 MiB");
    fixture
        .run(Alice, "--mem 32M -- probe headless 128 60000")
        .1
        .assert_ended("OUT_OF_MEMORY", "32 MiB");
    let (_, report) = fixture.run(Alice, "--mem 128M -- probe shared 48 1500");
    report.assert_within("/usage/shared_peak_bytes", 47.0 * MIB..50.0 * MIB);
    report.assert_within("/usage/anonymous_peak_bytes", 0.0..8.0 * MIB);
}

fn a_plain_sigkill_is_no_overrun() {
    let fixture = Fixture::new();
    let (_, killed) = fixture.run(Alice, "--mem 64M -- sh -c 'kill -KILL $$'");
    killed.assert_ended("FAILED", "sh was killed by SIGKILL");
    assert_eq!((killed["signal"].as_u64(), killed["exit_code"].as_u64()), (Some(9), None));
    let (_, exited) = fixture.run(Alice, "--mem 64M -- sh -c 'exit 137'");
    exited.assert_ended("FAILED", "sh exited with code 137");
    assert_eq!((exited["signal"].as_u64(), exited["exit_code"].as_u64()), (None, Some(137)));
}

fn file_cache_is_no_overrun_and_is_shown_apart() {
    let (_, report) = Fixture::new().run(Alice, "--mem 96M -- probe cache 24 200");
    report.assert_ended("COMPLETED", "code 0");
    report.assert_within("/usage/anonymous_peak_bytes", 23.0 * MIB..36.0 * MIB);
    report.assert_within("/usage/cache_peak_bytes", 48.0 * MIB..210.0 * MIB);
    report.assert_within("/usage/io_write_bytes", 199.0 * MIB..230.0 * MIB);
    report.assert_within("/efficiency/memory", 0.23..0.4);
}

fn pages_shared_by_forks_count_once() {
    let (_, report) = Fixture::new().run(Alice, "--mem 64M -- probe borrow 40");
    report.assert_ended("COMPLETED", "code 0");
    report.assert_within("/usage/memory_peak_bytes", 39.0 * MIB..64.0 * MIB);
}

fn a_short_spike_shows_in_the_peak() {
    let (_, report) = Fixture::new().run(Alice, "--mem 400M -- probe spike 200 0");
    report.assert_ended("COMPLETED", "code 0");
    report.assert_within("/usage/memory_peak_bytes", 198.0 * MIB..220.0 * MIB);
    report.assert_within("/usage/anonymous_peak_bytes", 190.0 * MIB..220.0 * MIB);
}

fn the_process_limit_holds_and_is_reported() {
    let fixture = Fixture::new();
    let wait = if level() == "kernel" { 0 } else { 60_000 };
    let (_, report) = fixture.run(Alice, &format!("--pids 20 -- probe forks 60 {wait}"));
    report.assert_ended("FAILED", "limit of 20");
    assert_eq!(
        (report.text("/cause"), &report["usage"]["pids_limit_hit"]),
        ("process_limit", &true.into())
    );
    let (_, report) = fixture.run(Alice, "--pids 20 -- probe forks 19 300");
    report.assert_ended("COMPLETED", "code 0");
    assert_eq!(
        (report.number("/usage/pids_peak"), &report["usage"]["pids_limit_hit"]),
        (20.0, &false.into())
    );
}

fn a_file_in_memory_counts_but_not_for_its_readers() {
    let fixture = Fixture::with_config("isolation.scratch = false");
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let file = directory.path().join("data");
    let (_, writer) = fixture.run(Root, &format!("--mem 32M -- sh -c 'exec > {file:?}; head -c 100M /dev/zero && exec probe spin 1 60000'"));
    writer.assert_ended("OUT_OF_MEMORY", "32 MiB");
    fixture.sh(Root, &format!("rm {file:?}; head -c 100M /dev/zero > {file:?}; sleep 0.1")).ok();
    let (_, reader) =
        fixture.run(Root, &format!("--mem 32M -- sh -c 'exec probe spin 1 500 3<> {file:?}'"));
    reader.assert_ended("COMPLETED", "code 0");
}

fn zombies_count_as_processes() {
    Fixture::new()
        .run(Alice, "--pids 10 -- probe zombies 100")
        .1
        .assert_ended("FAILED", "limit of 10");
}

fn a_small_job_is_not_charged_for_its_launch() {
    let (_, report) = Fixture::new().run(Alice, "--mem 3M -- probe hog 1 500");
    report.assert_ended("COMPLETED", "code 0");
    report.assert_within("/usage/memory_peak_bytes", 1.0 * MIB..3.0 * MIB);
}

fn spinning_threads_stay_on_their_core() {
    let (_, report) = Fixture::new().run(Alice, "-c 1 -- probe spin 4 2000");
    report.assert_ended("COMPLETED", "code 0");
    let granted = report.text("/allocation/cpus").split([',', '-']).count() as f64;
    report.assert_within("/efficiency/cpu", 0.01..granted + 0.15);
    if level() == "watched" {
        assert_has(report["notes"].to_string(), "they were put back");
    }
}

fn a_launch_is_not_taken_for_a_move_off_the_core() {
    // The loops keep new tasks waiting for the core, so that samples find some.
    let script = "for lane in 1 2 3 4; do timeout 4 sh -c 'while :; do :; done' & done
        while [ -n \"$(jobs -r)\" ]; do jobfence srun -O -n 32 true || exit; done";
    let fixture = Fixture::new();
    std::fs::write(fixture.work.join("script"), script).unwrap();
    let (_, report) = fixture.run(Alice, "-c 1 --mem 1G -- bash script");
    report.assert_ended("COMPLETED", "code 0");
    assert!(!report["notes"].to_string().contains("put back"), "{}", report["notes"]);
}

fn a_share_gets_no_more_than_its_quota() {
    let (_, report) = Fixture::new().run(Alice, "--cpus 0.2 -- probe spin 2 3000");
    report.assert_ended("COMPLETED", "code 0");
    report.assert_within("/efficiency/cpu", 0.3..1.4);
    assert_eq!(report["enforcement"]["cpu"], level());
}

fn daemons_go_with_the_job() {
    let script = "setsid sleep 600 & echo $!; nohup sleep 600 & echo $!; (sleep 600 & echo $!)";
    let (ran, report) = Fixture::new().run(Alice, &format!("-- sh -c '{script}'"));
    report.assert_ended("COMPLETED", "code 0");
    assert_has(report["notes"].to_string(), "and 2 more outlived the command");
    assert_eq!(ran.ok().lines().map(is_alive).collect::<Vec<_>>(), [false; 3]);
}

fn a_further_steps_limit_is_the_jobs() {
    let fixture = Fixture::new();
    let id = fixture.occupy(Alice, "--mem 64M");
    let cgroups = fixture.sh(Alice, &format!("jobfence exec {id} -- cat /proc/self/cgroup")).ok();
    assert_has(cgroups, &format!("/job_{id}/work/step_1"));
    let left = fixture
        .sh(Alice, &format!("jobfence exec {id} -- sh -c 'setsid sleep 600 & echo $!'"))
        .ok();
    assert!(!is_alive(left));
    fixture
        .sh(Alice, &format!("jobfence exec {id} -- probe hog 200 60000"))
        .fails(137, "64 MiB memory limit");
    if level() == "kernel" {
        // The kernel killed one process, so the job follows its main step.
        fixture.release(id);
    }
    let report = fixture.wait(id);
    let states: Vec<_> = (1..4).map(|step| report["steps"][step].text("/state")).collect();
    assert_eq!(states, ["COMPLETED", "COMPLETED", "OUT_OF_MEMORY"]);
}

fn roots_job_cannot_leave_its_cgroup() {
    let top = crate::harness::hierarchy().display();
    let (ran, report) =
        Fixture::new().run(Root, &format!("-- sh -c 'echo $$ > {top}/cgroup.procs'"));
    report.assert_ended("FAILED", "exited with code");
    assert_has(ran.err, "Read-only file system");
}

fn a_job_too_short_to_sample_is_given_no_figure() {
    let fixture = Fixture::new();
    // On a busy machine even this can last until the first sample.
    until("a job ends unsampled", || {
        let (_, report) = fixture.run(Alice, "--mem 1G -- true");
        let shown = fixture.sh(Alice, &format!("jobfence show {}", report["id"])).ok();
        for false_figure in [" 0 B peak", " 0 B anonymous", " 0 B at most", " 0 peak"] {
            assert!(!shown.contains(false_figure), "{shown}");
        }
        let is_unsampled = report["efficiency"]["memory"].is_null();
        assert!(!(is_unsampled && shown.contains("Next time")), "{shown}");
        is_unsampled
    });
}
