//! MIG slices on simulated cards, behind the real device filter.

use std::fs;

use nix::sys::signal::Signal::SIGKILL;

use crate::gpus::OPENABLE;
use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{
    A30, Fixture, H100, MIB, Report, RunExt, assert_has, full_or_short, is_alive, parent_of, until,
};

tests![
    a_slice_is_made_fenced_and_destroyed_beside_a_neighbour,
    a_size_gets_the_least_slice_that_holds_it,
    a_job_waits_for_room_and_one_that_never_fits_is_refused,
    a_fixed_layout_is_made_once_and_kept,
    foreign_instances_are_used_and_never_destroyed,
    a_half_made_slice_is_rolled_back,
    a_slice_that_will_not_go_is_set_aside_until_it_does,
    orphans_are_collected_after_a_crash,
    the_mode_changes_only_on_roots_command,
    an_xid_is_noted_for_its_own_slice_only,
    a_fault_in_one_slice_ends_no_other_slices_job,
    an_ordinary_user_runs_on_a_slice_without_a_daemon,
    a_thousand_random_steps_with_failures_leak_nothing,
];

const SMALL: &str = "--cpus 1 --mem 32M";

fn facts(more: &str) -> String {
    format!("driver 580.82.07\n{H100}mig GPU-d\n{more}")
}

/// As someone else's tool would: id, profile id, start and compute instances.
fn make_foreign(fixture: &Fixture, instance: &str) {
    let id = instance.split(' ').next().unwrap();
    fs::write(fixture.work.join("live/.new"), format!("instance GPU-d {instance}\n")).unwrap();
    fs::rename(
        fixture.work.join("live/.new"),
        fixture.work.join(format!("live/instance.GPU-d.{id}")),
    )
    .unwrap();
}

fn until_no_slices(fixture: &Fixture) {
    until("no slice is left", || fixture.live("instance").is_empty());
}

fn a_slice_is_made_fenced_and_destroyed_beside_a_neighbour() {
    let fixture = Fixture::with_gpus(&facts(""), "");
    let neighbour = fixture.hold_gpu(Bob, "--gres gpu:3g.40gb:1", 39000);
    let (ran, report) =
        fixture.run(Alice, &format!("{SMALL} --gres gpu:h100_1g.10gb -- {OPENABLE}"));
    // The second instance's two nodes, and not the first's.
    assert_eq!(ran.ok(), "infiniband cap27426 cap27427 uvm 203 ctl");
    assert_eq!(
        (report.text("/enforcement/gpu"), report.text("/allocation/slices/0/uuid")),
        ("hardware", "MIG-d-2")
    );
    let steal =
        format!("{SMALL} --gpus 1g.10gb:1 -- env CUDA_VISIBLE_DEVICES=MIG-d-1 ./workload 1");
    fixture.run(Alice, &steal).0.fails(1, "CUDA error 100");
    let seen =
        "until jobfence show $JOBFENCE_JOB_ID | grep -q \"[6]00 MiB of GPU\"; do sleep 0.1; done";
    let (_, report) = fixture.run(
        Alice,
        &format!("{SMALL} --gpus 1g.10gb:1 ./workload 500 sh -c '{seen}; ./workload 10240'"),
    );
    report.assert_ended("FAILED", "of the job's 9.8 GiB limit");

    until("only the neighbour's is left", || fixture.live("instance").len() == 1);
    until("the list agrees", || fixture.gpus()["gpus"][3]["slices"].as_array().unwrap().len() == 1);
    let list = fixture.sh(Alice, "jobfence gpus").ok();
    assert_has(
        list.lines().last().unwrap().split_whitespace().collect::<Vec<_>>().join(" "),
        &format!("3g.40gb at 4 39.5 GiB 38.3 GiB MIG-d-1 job 1 of {}", Bob.name()),
    );
    assert_eq!(fixture.show(neighbour).number("/usage/gpu/memory_peak_bytes"), 39100.0 * MIB);
    fixture.release(neighbour);
    until_no_slices(&fixture);
    assert_eq!(fixture.gpu_log().matches("create").count(), 4);
}

fn a_size_gets_the_least_slice_that_holds_it() {
    let fixture = Fixture::with_gpus(&facts(&format!("{A30}mig GPU-e")), "");
    for (size, profile) in [
        ("5G", "1g.6gb"),
        ("9G", "1g.10gb"),
        ("10G", "2g.12gb"),
        ("12G", "1g.20gb"),
        ("30G", "3g.40gb"),
    ] {
        let (_, report) =
            fixture.run(Alice, &format!("--gpu-mem {size} --gpu-isolation hardware true"));
        assert_eq!(report.text("/allocation/slices/0/profile"), profile);
    }
    let (ran, _) = fixture.run(Alice, "--gpus 1g.6gb:2 -- sh -c 'echo $CUDA_VISIBLE_DEVICES'");
    assert_eq!(ran.ok(), "MIG-e-1,MIG-e-2");
    // With no slice to be had, a size is met by a share.
    fixture.hold_gpu(Bob, "--gpus 7g.80gb:1", 1);
    assert_eq!(
        fixture.run(Alice, &format!("{SMALL} --gpu-mem 30G true")).1["enforcement"]["gpu"],
        "watched"
    );
}

fn a_job_waits_for_room_and_one_that_never_fits_is_refused() {
    let fixture = Fixture::with_gpus(&facts(""), "");
    let [small, _] = ["1g.10gb", "2g.20gb"]
        .map(|profile| fixture.hold_gpu(Bob, &format!("--gpus {profile}:1"), 1));
    // The small ones were placed so that this still fits.
    fixture.hold_gpu(Alice, "--gpus 4g.40gb:1", 1);
    let waiter = fixture.submit(Alice, &format!("{SMALL} --gpus 1g.20gb:1 true"));
    until("it waits", || {
        fixture.show(waiter)["reason"] == "the job waits for room for the MIG slices 1g.20gb:1"
    });
    fixture.release(small);
    assert_eq!(fixture.wait(waiter).number("/allocation/slices/0/start"), 6.0);
    for request in ["1g.5gb:1", "3g.40gb:3", "a100_1g.10gb:1"] {
        fixture
            .sh(Alice, &format!("jobfence submit --gpus {request} true"))
            .fails(1, "in MIG mode (1g.10gb, 1g.10gb+me, 1g.20gb");
    }
}

fn a_fixed_layout_is_made_once_and_kept() {
    let layout = |profiles: &str| format!("[gpu.mig_layout]\n203 = [{profiles}]");
    let mut fixture =
        Fixture::with_gpus(&facts(""), &layout(r#""1g.10gb", "3g.40gb", "2g.20gb", "1g.10gb""#));
    until("it is made", || fixture.gpus()["gpus"][3]["slices"][3]["origin"] == "layout");
    let made = fixture.gpu_log();
    assert_eq!(
        fixture.run(Alice, "--gpu-mem 15G true").1.text("/allocation/slices/0/profile"),
        "2g.20gb"
    );
    fixture
        .sh(Alice, "jobfence submit --gpus 1g.20gb:1 true")
        .fails(1, "MIG mode (1g.10gb, 2g.20gb, 3g.40gb)");
    fixture.stop_daemon(SIGKILL);
    fixture.start_daemon();
    fixture.run(Alice, "--gpus 1g.10gb:2 true").0.ok();
    assert_eq!(fixture.gpu_log(), made);

    for (profiles, slices, reason) in
        [(r#""7g.80gb""#, 1, "null"), (r#""4g.40gb", "4g.40gb""#, 0, "does not fit")]
    {
        fixture.stop_daemon(SIGKILL);
        fixture.configure(&layout(profiles));
        fixture.start_daemon();
        until("the layout has changed", || {
            let card = &fixture.gpus()["gpus"][3];
            card["slices"].as_array().unwrap().len() == slices
                && card["reason"].to_string().contains(reason)
        });
    }
}

fn foreign_instances_are_used_and_never_destroyed() {
    let mut fixture = Fixture::with_gpus_only(&facts(""));
    // One to use, one with two compute instances, and one with none.
    ["1 9 4 1", "2 14 0 2", "3 19 2 0"]
        .iter()
        .for_each(|instance| make_foreign(&fixture, instance));
    fixture.start_daemon();
    let outsider = fixture.shell(Bob, "exec sleep 600").background();
    fixture.simulate(&facts(&format!("process GPU-d {} 10 compute 1", outsider.pid())));
    until("it is withheld", || fixture.gpus()["gpus"][3]["slices"][2]["reason"].is_string());
    let waiter = fixture.submit(Alice, &format!("{SMALL} --gpus 3g.40gb:1 true"));
    let hopeless = fixture.submit(Alice, &format!("{SMALL} --gpus 2g.20gb:1 true"));
    assert_eq!(
        fixture.run(Alice, "--gpus 1g.10gb:1 true").1.number("/allocation/slices/0/start"),
        3.0
    );
    until("it says why", || fixture.show(waiter).text("/reason").contains("GPU 203 is withheld"));
    drop(outsider);
    assert_eq!(fixture.wait(waiter).text("/allocation/slices/0/uuid"), "MIG-d-1");
    assert_eq!(fixture.show(hopeless)["state"], "PENDING");
    fixture.sh(Root, "jobfence gpus --mig-off 203").fails(1, "slices that others made");
    assert_eq!(fixture.gpu_log(), "create GPU-d 1g.10gb 3\ndestroy GPU-d 1g.10gb 3");
}

fn a_half_made_slice_is_rolled_back() {
    for (how, reason) in [
        ("999", "cannot create the compute instance"),
        ("crash", "the GPU helper crashed"),
        ("hang", "NVML gave no answer"),
    ] {
        let fixture = Fixture::with_gpus(
            &facts(&format!("fail nvmlGpuInstanceCreateComputeInstance {how}")),
            "",
        );
        let id = fixture.submit(Alice, &format!("{SMALL} --gpus 7g.80gb:1 true"));
        fixture.run(Bob, &format!("{SMALL} true")).0.ok();
        until("it is rolled back", || {
            fixture.gpu_log().starts_with("create GPU-d 7g.80gb 0\ndestroy GPU-d 7g.80gb 0")
        });
        assert_has(fixture.log(), reason);
        assert_eq!(fixture.show(id)["state"], "PENDING");
        fixture.simulate(&facts(""));
        fixture.wait(id).assert_ended("COMPLETED", "code 0");
        until_no_slices(&fixture);
    }
}

fn a_slice_that_will_not_go_is_set_aside_until_it_does() {
    let fixture = Fixture::with_gpus(&facts("fail nvmlComputeInstanceDestroy 19"), "");
    fixture.run(Alice, "--gpus 3g.40gb:1 true").0.ok();
    until("it is set aside", || {
        fixture.gpus()["gpus"][3]["slices"][0]["reason"]
            .to_string()
            .contains("could not be destroyed")
    });
    let large = fixture.submit(Alice, "--gpus 7g.80gb:1 true");
    assert_eq!(
        fixture.run(Bob, "--gpus 3g.40gb:1 true").1.number("/allocation/slices/0/start"),
        0.0
    );
    until("it says why", || fixture.show(large).text("/reason").contains("could not be destroyed"));
    fixture.simulate(&facts(""));
    fixture.wait(large).assert_ended("COMPLETED", "code 0");
    until_no_slices(&fixture);
}

fn orphans_are_collected_after_a_crash() {
    let mut fixture = Fixture::with_gpus(&facts(""), "");
    let [stays, ends] = [Bob, Alice].map(|user| fixture.hold_gpu(user, "--gpus 1g.10gb:1", 100));
    let supervisor = parent_of(fixture.main_pid(ends));
    fixture.simulate(&facts("fail nvmlGpuInstanceCreateComputeInstance hang"));
    let unmade = fixture.submit(Alice, &format!("{SMALL} --gpus 1g.10gb:1 true"));
    until("a third is half made", || fixture.live("instance").len() == 3);
    fixture.stop_daemon(SIGKILL);
    fixture.simulate(&facts(""));
    fixture.open_gate(ends);
    until("the second job has ended", || !is_alive(supervisor));
    make_foreign(&fixture, "9 9 0 1");

    fixture.start_daemon();
    fixture.wait(unmade).assert_ended("COMPLETED", "code 0");
    until("the orphans are gone", || {
        fixture.live("instance") == ["instance.GPU-d.1", "instance.GPU-d.9"]
    });
    fixture.release(stays);
    until("only the foreign one is left", || fixture.live("instance") == ["instance.GPU-d.9"]);
}

fn the_mode_changes_only_on_roots_command() {
    let fixture = Fixture::with_gpus(H100, "[gpu.mig_layout]\nall = [\"3g.40gb\"]");
    fixture.sh(Alice, "jobfence submit --gpus 3g.40gb:1 true").fails(1, "cannot be granted");
    fixture.sh(Alice, "jobfence gpus --mig-on 203").fails(1, "only root");
    let id = fixture.hold_gpu(Bob, "--gpus h100:1", 1);
    fixture.sh(Root, "jobfence gpus --mig-on 203").fails(1, "job 1 is on GPU 203");
    fixture.release(id);
    assert_eq!(fixture.gpu_log(), "");

    assert_has(fixture.sh(Root, "jobfence gpus --mig-on GPU-d").ok(), "MIG mode");
    fixture.run(Alice, "--gpus 3g.40gb:1 true").0.ok();
    fixture.sh(Root, "jobfence gpus --mig-off 203").ok();
    fixture.run(Alice, "--gpus h100:1 ./workload 70000").0.ok();
    for (card, reason) in [
        ("200", "pending until the card is reset"),
        ("201", "has no MIG mode"),
        ("9", "there is no GPU"),
    ] {
        fixture.sh(Root, &format!("jobfence gpus --mig-on {card}")).fails(1, reason);
    }
}

fn an_xid_is_noted_for_its_own_slice_only() {
    let fixture = Fixture::with_gpus(&facts(""), "");
    let jobs = [Alice, Bob].map(|user| fixture.hold_gpu(user, "--gpus 1g.10gb:1", 100));
    for id in jobs {
        until("it is watched", || fixture.show(id).number("/usage/gpu/memory_peak_bytes") > 0.0);
    }
    fixture.simulate(&facts("xid GPU-d 31 2\nxid GPU-d 119"));
    let notes = jobs.map(|id| {
        let report = fixture.wait(id);
        report.assert_ended("NODE_FAIL", "XID 119");
        report["notes"].to_string().contains("XID 31")
    });
    assert_eq!(notes, [false, true]);
}

fn a_fault_in_one_slice_ends_no_other_slices_job() {
    fail_one_slice("ecc GPU-d\nxid GPU-d 95 2", "fatal XID 95", "XID 95 in another slice");
    for events in ["ecc GPU-d\nxid GPU-d 94 2", "xid GPU-d 94 2\necc GPU-d"] {
        fail_one_slice(events, "uncorrectable ECC error", "uncorrectable ECC error");
    }
}

fn fail_one_slice(events: &str, reason: &str, neighbours_note: &str) {
    let fixture = Fixture::with_gpus(&facts(""), "");
    let [neighbour, victim] =
        [Bob, Alice].map(|user| fixture.hold_gpu(user, "--gpus 1g.10gb:1", 100));
    for id in [neighbour, victim] {
        until("it is watched", || fixture.show(id).number("/usage/gpu/memory_peak_bytes") > 0.0);
    }
    fixture.simulate(&facts(events));
    fixture.wait(victim).assert_ended("NODE_FAIL", reason);
    until("the neighbour has heard", || {
        fixture.show(neighbour)["notes"].to_string().contains(neighbours_note)
    });
    assert_has(fixture.gpus().text("/gpus/3/reason"), "--restore");
    fixture.release(neighbour);
}

fn an_ordinary_user_runs_on_a_slice_without_a_daemon() {
    let fixture = Fixture::with_gpus_only(&facts(""));
    make_foreign(&fixture, "3 9 4 1");
    let as_alice = format!("setpriv --reuid {} --regid 1 --clear-groups", Alice.name());
    let line = "jobfence run --standalone --report report.json --gpus 3g.40gb:1 printenv CUDA_VISIBLE_DEVICES";
    assert_eq!(fixture.sh(Root, &format!("./enter {as_alice} {line}")).ok(), "MIG-d-3");
    // That of the idle slice.
    let report: serde_json::Value = serde_json::from_str(&fixture.file("report.json")).unwrap();
    assert_eq!(report.number("/usage/gpu/memory_peak_bytes"), 108.0 * MIB, "{report:#}");
}

/// 500 jobs, so 500 carves and 500 releases, and more where a failure makes one be done again.
fn a_thousand_random_steps_with_failures_leak_nothing() {
    let failures = "fail nvmlDeviceCreateGpuInstanceWithPlacement 999 47
        fail nvmlGpuInstanceCreateComputeInstance crash 53\nfail nvmlComputeInstanceDestroy 19 59
        fail nvmlGpuInstanceDestroy crash 61\nfail nvmlDeviceGetMaxMigDeviceCount 999 301";
    let mut fixture =
        Fixture::with_gpus_only(&facts(&format!("{A30}mig GPU-e\nmig GPU-a\n{failures}")));
    make_foreign(&fixture, "9 19 6 0");
    fixture.start_daemon();
    let submit = r#"RANDOM=1; profiles=(1g.10gb 1g.10gb+me 1g.20gb 2g.20gb 3g.40gb 4g.40gb 1g.6gb 2g.12gb 4g.24gb)
        for job in $(seq $JOBS); do
          echo jobfence submit --cpus 1 --mem 16M -o /dev/null --gpus ${profiles[RANDOM % 9]}:1 -- ./workload 5000 sleep 0.$((RANDOM % 3))
        done"#;
    fixture.sh(Root, "jobfence drain --reason filling").ok();
    let jobs = full_or_short(500, 50);
    let submissions = fixture.shell(Root, submit).env("JOBS", jobs.to_string()).run().ok();
    // Under emulation, all in one command would outlast the harness's patience.
    for batch in submissions.lines().collect::<Vec<_>>().chunks(50) {
        fixture.sh(Root, &batch.join(" && ")).ok();
    }
    fixture.sh(Root, "jobfence resume").ok();
    for last in (1..=5).map(|fifth| jobs * fifth / 5) {
        (last - jobs / 5 + 1..=last)
            .for_each(|id| fixture.wait(id).assert_ended("COMPLETED", "code 0"));
        fixture.stop_daemon(SIGKILL);
        fixture.start_daemon();
    }
    until("only the foreign instance is left", || fixture.live("instance") == ["instance.GPU-d.9"]);
    let log = fixture.gpu_log();
    let [made, destroyed, injected] =
        ["create ", "destroy ", "injected "].map(|word| log.matches(word).count() as u64);
    assert!(
        made >= jobs && made == destroyed && injected >= jobs / 20,
        "{made} {destroyed} {injected}"
    );
}
