//! What operators see: metrics, health, `top`, `usage`, and `show`'s advice.

use std::net::TcpStream;

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{
    ANY_PORT, Fixture, H100, MIB, Report, Screen, assert_has, http_get, level, read, until,
};

tests![
    a_jobs_series_follow_it_and_end_with_it,
    the_node_tells_its_state_queue_and_endings,
    each_job_on_a_shared_card_has_its_own_figures,
    a_scrape_waits_for_neither_nvml_nor_idle_connections,
    other_exporters_names_and_files_are_there_on_request,
    top_shows_jobs_against_their_limits,
    usage_sums_and_show_advises,
];

fn a_jobs_series_follow_it_and_end_with_it() {
    let mut fixture = Fixture::with_config(ANY_PORT);
    let busy = "sh -c 'while :; do :; done & dd if=/dev/zero of=file bs=1M count=4 conv=fsync; exec probe hog 24 600000'";
    fixture.submit(
        Alice,
        &format!(r#"--cpus 0.2 --mem 64M --pids 50 --time 1h -J 'é"}} 1\' -- {busy}"#),
    );
    fixture.await_metric("jobfence_job_memory_bytes jobid=1 kind=anonymous", |bytes| {
        (24.0 * MIB..40.0 * MIB).contains(&bytes)
    });
    // A new daemon has them too.
    fixture.stop_daemon(SIGKILL);
    fixture.start_daemon();
    until("it listens anew", || fixture.log().matches("metrics are at").count() == 2);
    fixture.await_metric("jobfence_job_cpu_seconds_total", |seconds| seconds > 0.1);
    fixture.await_metric("jobfence_job_io_write_bytes_total", |bytes| bytes >= 4.0 * MIB);
    if level() == "kernel" {
        fixture.await_metric("jobfence_job_cpu_throttled_seconds_total", |seconds| seconds > 0.0);
    }
    let strength = if level() == "kernel" { 2.0 } else { 1.0 };
    for (name, value) in [
        ("job_cpus", 0.2),
        ("job_memory_limit_bytes", 64.0 * MIB),
        ("job_processes", 2.0),
        ("job_processes_limit", 50.0),
        ("job_time_limit_seconds", 3600.0),
        ("job_enforcement_level resource=memory", strength),
        ("node_memory_allocated_bytes", 64.0 * MIB),
    ] {
        assert_eq!(fixture.metric(&format!("jobfence_{name}")), Some(value), "{name}");
    }
    assert_has(fixture.scrape(), r#"name="é\"} 1\\","#);
    fixture.sh(Alice, "jobfence cancel 1; jobfence wait 1");
    until("its series are gone", || !fixture.scrape().contains("jobid="));
}

fn the_node_tells_its_state_queue_and_endings() {
    let fixture =
        Fixture::with_hooks(&[("prolog", "sleep 0.3")], "[metrics]\nlisten = '127.0.0.1:0'");
    let get = |path| http_get(&fixture.metrics_address(), path);
    assert_eq!([get("/healthz").0, get("/readyz").0, get("/v1/jobs").0], [200, 200, 404]);
    fixture.run(Alice, "true").0.ok();
    fixture.run(Alice, "--mem 16M tail /dev/zero");
    fixture.sh(Root, r#"jobfence drain --reason 'new "fans"'"#).ok();
    fixture.submit(Alice, "true");
    fixture.submit(Alice, "--hold --array 1-2 true");
    fixture.await_metric("jobfence_queue_jobs state=held", |jobs| jobs == 2.0);
    for (name, value) in [
        ("queue_jobs state=waiting partition=main", 1.0),
        ("node_state state=drained", 1.0),
        ("node_state", 1.0),
        ("jobs_ended_total state=OUT_OF_MEMORY", 1.0),
        ("jobs_ended_total", 2.0),
        ("watchdog_kills_total resource=memory", f64::from(level() == "watched")),
        ("queue_wait_seconds_count", 2.0),
        ("launch_seconds_count", 2.0),
        ("hook_seconds_count hook=prolog", 2.0),
        ("hook_seconds_bucket hook=prolog le=0.25", 0.0),
    ] {
        assert_eq!(fixture.metric(&format!("jobfence_{name}")), Some(value), "{name}");
    }
    assert_has(fixture.scrape(), r#"reason="new \"fans\""#);
    assert_eq!([get("/healthz").0, get("/readyz").0], [200, 503]);
    assert_has(get("/readyz").1, "fans");
}

fn each_job_on_a_shared_card_has_its_own_figures() {
    let facts = format!("{H100}mig GPU-d\nbusy GPU-c 30\n");
    let fixture = Fixture::with_metrics(&facts, "");
    for (user, mib) in [(Alice, 500), (Bob, 1500)] {
        let id = fixture.hold_gpu(user, "--gpus t4:1 --gpu-mem 2G", mib);
        fixture.await_metric(&format!("jobfence_job_gpu_memory_bytes jobid={id}"), |bytes| {
            // A context takes some too.
            (0.0..500.0).contains(&(bytes / MIB - mib as f64))
        });
    }
    fixture.hold_gpu(Bob, "--gres gpu:1g.10gb:1", 3000);
    fixture
        .await_metric("jobfence_slice_memory_used_bytes profile=1g.10gb", |it| it >= 3000.0 * MIB);
    for (name, value) in [
        ("job_gpu_memory_limit_bytes jobid=2", 2048.0 * MIB),
        ("job_gpu_info uuid=GPU-c", 2.0),
        ("job_enforcement_level jobid=3 resource=gpu", 3.0),
        ("gpu_memory_allocated_bytes uuid=GPU-c", 4096.0 * MIB),
        ("gpu_utilization_ratio gpu=201", 0.3),
        ("gpu_temperature_celsius gpu=201", 45.0),
        ("gpu_power_watts gpu=201", 125.0),
        ("gpu_healthy", 4.0),
    ] {
        assert_eq!(fixture.metric(&format!("jobfence_{name}")), Some(value), "{name}");
    }
    fixture.simulate(&format!("{facts}xid GPU-c 119"));
    fixture.await_metric("jobfence_gpu_healthy uuid=GPU-c", |healthy| healthy == 0.0);
    fixture.await_metric("jobfence_gpu_last_xid uuid=GPU-c", |xid| xid == 119.0);
    // Both jobs saw it.
    assert_eq!(fixture.metric("jobfence_gpu_xid_errors_total"), Some(1.0));
}

fn a_scrape_waits_for_neither_nvml_nor_idle_connections() {
    let mut fixture = Fixture::with_gpus_only("");
    fixture.configure(&format!("{ANY_PORT}gpu.timeout = '10m'"));
    fixture.start_daemon();
    fixture.await_metric("jobfence_gpu_healthy", |cards| cards == 3.0);
    fixture.simulate("fail nvmlDeviceGetName hang");
    let idle: Vec<_> = (0..200).map(|_| TcpStream::connect(fixture.metrics_address())).collect();
    fixture.await_metric("jobfence_gpu_survey_age_seconds", |age| age > 5.0);
    assert_eq!(fixture.metric("jobfence_node_gpus"), Some(3.0));
    assert!(idle.iter().all(Result::is_ok));
}

fn other_exporters_names_and_files_are_there_on_request() {
    let mut fixture = Fixture::with_gpus_only("");
    let files = fixture.beside("mapping");
    fixture.configure(&format!(
        "{ANY_PORT}metrics.cgroup_exporter_names = true\nmetrics.dcgm_mapping_dir = {files:?}"
    ));
    fixture.start_daemon();
    let ids = [Alice, Bob].map(|user| fixture.occupy(user, "--cpus 1 --mem 32M --gres shard:t4:1"));
    // By NVML's index, which is not the minor number.
    until("both are listed", || read(files.join("2")) == "1\n2");
    fixture.await_metric("cgroup_memory_total_bytes jobid=2", |bytes| bytes == 32.0 * MIB);
    assert_eq!(fixture.metric(&format!("cgroup_info username={}", Bob.name())), Some(1.0));
    ids.into_iter().for_each(|id| fixture.release(id));
    until("none is listed", || read(files.join("2")).is_empty());
}

fn top_shows_jobs_against_their_limits() {
    let fixture = Fixture::with_gpus("", "");
    fixture.hold_gpu(Bob, "-J train --gpus t4:1 --gpu-mem 2G", 1000);
    until("its GPU memory is shown", || {
        fixture.sh(Alice, "jobfence top").ok().contains("GiB / 2 GiB")
    });
    let view = fixture.sh(Alice, "jobfence top --json").json();
    assert_eq!(view.text("/jobs/0/job/name"), "train");
    assert!(!fixture.sh(Alice, "jobfence top -u root").ok().contains("train"));

    let mut screen = Screen::open(&fixture);
    assert_has(screen.press("jobfence top -d 0.2s\n", "q quits"), "/ 32 MiB");
    fixture.occupy(Alice, "--cpus 1 --mem 32M -J later");
    screen.press("", "later");
    screen.press("q", "\x1b[?1049l");
    assert_has(screen.press("echo $? $(stty -a | grep -c ' echo ')-modes\n", "1-modes"), "0 ");
}

fn usage_sums_and_show_advises() {
    let fixture = Fixture::new();
    // A job of under a second gets no advice on memory, and its clock starts a moment after its command.
    fixture.run(Alice, "-c 1 --mem 1G sleep 2").0.ok();
    fixture.run(Bob, "-c 1 --mem 16M tail /dev/zero");
    assert_has(fixture.sh(Alice, "jobfence show 1 | tail -n 2").ok(), "--mem 64M: it needed");
    assert_has(fixture.sh(Bob, "jobfence show 2 | tail -n 2").ok(), "--mem 64M: it needs more");

    let all = fixture.sh(Root, "jobfence usage --since 1h --json").json();
    assert_eq!([all.number("/total/jobs"), all.number("/total/failed_jobs")], [2.0, 1.0]);
    let hours = |kind| all.number(&format!("/users/{}/cpu_hours/{kind}", Alice.name()));
    assert!(hours("held") >= 1.0 / 3600.0 && hours("wasted") > hours("held") / 2.0, "{all:#}");
    let own = fixture.sh(Alice, "jobfence usage").ok();
    assert!(own.contains(&Alice.name()) && !own.contains(&Bob.name()), "{own}");
    assert_eq!(fixture.sh(Root, "jobfence usage --until 1h --json").json()["total"]["jobs"], 0);
    fixture.sh(Root, "jobfence usage --since 1h --until 2h").fails(1, "must be before");
}
