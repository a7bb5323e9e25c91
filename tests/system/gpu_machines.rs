//! The machines that people have: desktops, NVSwitch boards, NVLink racks, and cards that fail.

use nix::sys::signal::Signal::SIGKILL;

use crate::gpus::OPENABLE;
use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, MIB, Report, RunExt, assert_has, until};

tests![
    a_desktops_card_is_used_and_its_memory_comes_off_the_shares,
    a_program_that_the_site_names_withholds_no_card,
    of_eight_cards_only_the_lost_one_ends_its_job,
    jobs_wait_for_the_fabric,
    gpu_jobs_open_imex_channels_and_the_devices_that_the_site_adds,
    an_applications_xid_ends_no_job_and_withdraws_no_card,
    the_recovery_action_decides_where_the_xid_does_not,
    a_card_that_was_restored_under_its_job_is_withdrawn_again,
    a_card_without_memory_of_its_own_is_given_whole,
    a_driver_that_lists_processes_wrongly_is_refused,
    a_numa_node_that_has_cpus_is_not_taken_for_a_cards,
    a_job_gets_a_bridged_pair,
    a_job_with_all_cards_and_no_cpus_named_gets_the_node,
];

const SMALL: &str = "--cpus 1 --mem 32M";
const RECENT: &str = "driver 580.82.07\n";

/// Returns once its watcher has reported.
fn watched_job(fixture: &Fixture, gpus: &str) -> u64 {
    let id = fixture.occupy(Alice, &format!("{SMALL} {gpus}"));
    until("its GPU is watched", || fixture.show(id).number("/usage/gpu/memory_peak_bytes") > 0.0);
    id
}

fn a_desktops_card_is_used_and_its_memory_comes_off_the_shares() {
    let fixture = Fixture::with_gpus("", "");
    let usable = || fixture.gpus().number("/gpus/1/usable_memory_bytes") / MIB;
    let headless = usable();
    let [server, window] = [(); 2].map(|()| fixture.shell(Bob, "exec sleep 600").background());
    // A Vulkan program is on two lists, and the frame buffers are nobody's.
    let desktop = |mib: u32| {
        format!(
            "process GPU-c {} {mib} graphics\nprocess GPU-c {1} 100 graphics\nprocess GPU-c {1} 100 compute\nleak GPU-c 324",
            server.pid(),
            window.pid()
        )
    };
    fixture.simulate(&desktop(700));
    until("the display's memory is taken off", || usable() == headless - 1000.0);
    fixture.run(Alice, "--gpus t4:1 ./workload 9000").0.ok();

    let half = fixture.hold_gpu(Alice, "--gres mps:t4:50", 100);
    let limit = fixture.show(half).number("/allocation/gpu_memory_bytes") / MIB;
    assert_eq!(limit, (headless - 1000.0) / 2.0 - 128.0);
    // The other half still fits once the display has grown.
    fixture.simulate(&desktop(900));
    until("that is seen", || usable() == headless - 1200.0);
    let other_half = fixture.hold_gpu(Bob, "--gres mps:t4:50", 100);
    let third = fixture.submit(Bob, &format!("{SMALL} --gres mps:t4:2 true"));
    until("no more fits", || fixture.show(third).text("/reason").contains("a GPU with room"));
    fixture.release(other_half);
    fixture.release(half);
}

fn a_program_that_the_site_names_withholds_no_card() {
    let fixture = Fixture::with_gpus("", "tolerated_programs = [\"sleep\"]");
    let [named, other] = ["exec sleep 600", "exec tail -f /dev/null"]
        .map(|line| fixture.shell(Bob, line).background());
    // One that draws and computes is no window if it is this large.
    fixture.simulate(&format!(
        "process GPU-c {} 4000 compute\nprocess GPU-b {1} 4000 compute\nprocess GPU-b {1} 4000 graphics",
        named.pid(),
        other.pid()
    ));
    until("only the other's card is withheld", || {
        let list = fixture.gpus();
        [0, 1].map(|card| list["gpus"][card].text("/state").to_owned()) == ["withheld", "free"]
    });
    fixture
        .sh(Alice, "jobfence submit --gpus t4:1 --gpu-mem 12G true")
        .fails(1, "has 10.3 GiB to give");
}

fn of_eight_cards_only_the_lost_one_ends_its_job() {
    let five: String =
        (3..8).map(|n| format!("gpu GPU-{n} 20{n} d{n} 81920 1 NVIDIA H100 80GB HBM3\n")).collect();
    let facts = format!("{five}mig GPU-7\n");
    let fixture = Fixture::with_gpus(&facts, "");
    let [victim, whole, share] =
        ["--gpu-list GPU-3", "--gpu-list GPU-4", "--gpu-list GPU-5 --gpu-mem 4G"]
            .map(|gpus| fixture.hold_gpu(Alice, gpus, 100));
    fixture.simulate(&format!("{facts}lost GPU-3"));
    fixture.wait(victim).assert_ended("NODE_FAIL", "GPU 203 fell off the bus");
    for gpus in ["--gpu-list GPU-6", "--gpu-list GPU-5 --gpu-mem 4G", "--gpus 1g.10gb:1"] {
        fixture
            .run(Bob, &format!("{SMALL} {gpus} ./workload 100"))
            .1
            .assert_ended("COMPLETED", "code 0");
    }
    let withheld = fixture.sh(Bob, "jobfence gpus | grep withheld | cut -d' ' -f1").ok();
    assert_eq!(withheld, "203");
    assert_has(
        fixture.show(whole)["notes"].to_string(),
        "a GPU of this node has fallen off the bus",
    );

    // A recent driver then asks on every card for a reboot. NVML gives no events now, so a second
    // card's own fault shows only in its state.
    fixture.simulate(&format!("{RECENT}{facts}lost GPU-3\nfield GPU-4 230 1"));
    fixture.wait(whole).assert_ended("NODE_FAIL", "GPU 204 needs a reset");
    until("the others take no new job", || {
        fixture.gpus()["gpus"][5]["reason"].to_string().contains("asks for a reboot")
    });
    fixture.release(share);
    assert_eq!(
        fixture.sh(Bob, "jobfence gpus | grep -e --restore | cut -d' ' -f1 | xargs").ok(),
        "203 204"
    );
}

fn jobs_wait_for_the_fabric() {
    // The older driver has only the call's first version.
    for driver in [RECENT, "driver 535.183.01\n"] {
        let fixture = Fixture::with_gpus(&format!("{driver}fabric GPU-c 1 0"), "");
        let id = fixture.submit(Alice, "--gpus t4:1 ./workload 100");
        let says = |part: &str| until(part, || fixture.show(id).text("/reason").contains(part));
        says("GPU 201 is withheld: it has not yet joined the NVLink fabric");
        assert_has(fixture.sh(Root, "./enter jobfence doctor").out, "start nvidia-fabricmanager");
        fixture.run(Bob, "true").0.ok();
        fixture.simulate(&format!("{driver}fabric GPU-c 3 10"));
        says("it could not join the NVLink fabric");
        fixture.simulate(&format!("{driver}fabric GPU-c 3 0"));
        fixture.wait(id).assert_ended("COMPLETED", "code 0");
    }
    let fixture = Fixture::with_gpus("fabric GPU-c 2 0", "require_fabric = false");
    fixture.run(Alice, "--gpus t4:1 true").0.ok();
    let doctor = "mkdir -p driver/nvidia-nvswitch/devices/0000:c4:00.0; ./enter jobfence doctor";
    assert_has(fixture.sh(Root, doctor).out, "no Fabric Manager runs");
}

fn gpu_jobs_open_imex_channels_and_the_devices_that_the_site_adds() {
    let nodes = "mkdir dev/nvidia-caps-imex-channels; mknod -m 666 dev/nvidia-caps-imex-channels/channel0 c 4092 0; mknod -m 666 dev/nvidia-modeset c 195 254";
    let cases = [
        ("", "infiniband channel0 uvm 201 ctl"),
        // Another name for a card's node opens nothing.
        (
            "allowed_devices = [\"/dev/nvidia-modeset\", \"/dev/./nvidia200\"]",
            "infiniband channel0 modeset uvm 201 ctl",
        ),
    ];
    for (config, opened) in cases {
        let fixture = Fixture::with_gpus("", config);
        fixture.sh(Root, nodes).ok();
        assert_eq!(fixture.run(Alice, &format!("--gpus t4:1 -- {OPENABLE}")).0.ok(), opened);
        assert_eq!(fixture.run(Alice, &format!("-- {OPENABLE}")).0.ok(), "infiniband");
    }
    Fixture::without_daemon()
        .sh(Root, "echo 'gpu.allowed_devices = [\"/dev/nvidia3\"]' | jobfence daemon --config -")
        .fails(1, "name one node below /dev that is not a card's");
}

fn an_applications_xid_ends_no_job_and_withdraws_no_card() {
    let fixture = Fixture::with_gpus("", "");
    let id = watched_job(&fixture, "--gpus t4:1");
    // A copy engine's, a second decoder's, and one that the catalogue says to ignore.
    fixture.simulate("xid GPU-c 39\nxid GPU-c 83\nxid GPU-c 161");
    until("all are noted", || {
        fixture.show(id)["notes"].to_string().matches("raised XID").count() == 3
    });
    fixture.release(id);
    assert_eq!(fixture.gpus()["gpus"][1]["state"], "free");
}

fn the_recovery_action_decides_where_the_xid_does_not() {
    let cases = [
        (RECENT, "xid GPU-c 145", "COMPLETED", "free"),
        (RECENT, "xid GPU-c 999", "COMPLETED", "free"),
        (RECENT, "field GPU-c 230 4\nxid GPU-c 154", "COMPLETED", "withheld"),
        (RECENT, "field GPU-c 230 1\nxid GPU-c 145", "NODE_FAIL", "withheld"),
        ("", "xid GPU-c 999", "COMPLETED", "withheld"),
    ];
    for (driver, event, state, card) in cases {
        let mut fixture = Fixture::with_gpus(driver, "");
        let id = watched_job(&fixture, "--gpus t4:1");
        fixture.simulate(&format!("{driver}{event}"));
        if state == "COMPLETED" {
            until("it is noted", || fixture.show(id)["notes"].to_string().contains("raised XID"));
            if card == "withheld" {
                let reason = |fixture: &Fixture| fixture.gpus()["gpus"][1]["reason"].to_string();
                until("it is withdrawn under the job", || reason(&fixture).contains("--restore"));
                fixture.stop_daemon(SIGKILL);
                fixture.start_daemon();
                assert_has(reason(&fixture), "--restore");
            }
            fixture.release(id);
        }
        assert_eq!(fixture.wait(id)["state"], state, "{event}");
        assert_eq!(fixture.gpus()["gpus"][1]["state"], card, "{event}");
    }
}

fn a_card_that_was_restored_under_its_job_is_withdrawn_again() {
    let fixture = Fixture::with_gpus("", "");
    let id = watched_job(&fixture, "--gpus t4:1");
    fixture.simulate("xid GPU-c 999");
    until("it is withdrawn", || fixture.sh(Root, "jobfence gpus --restore 201").status.success());
    fixture.sh(Alice, &format!("jobfence update {id} --comment news")).ok();
    assert!(fixture.gpus()["gpus"][1]["reason"].is_null());
    fixture.simulate("xid GPU-c 999\nxid GPU-c 119");
    fixture.wait(id).assert_ended("NODE_FAIL", "XID 119");
    assert_has(fixture.gpus().text("/gpus/1/reason"), "XID 119 under job 1");
}

fn a_card_without_memory_of_its_own_is_given_whole() {
    let fixture = Fixture::with_gpus("integrated GPU-c", "");
    let id = fixture.hold_gpu(Alice, "--gpus t4:1", 900);
    until("its use is known", || {
        fixture.show(id).number("/usage/gpu/memory_peak_bytes") == 1000.0 * MIB
    });
    fixture.release(id);
    assert_eq!(fixture.show(id)["notes"], serde_json::json!([]));
    fixture.sh(Alice, "jobfence submit --gres mps:t4:50 true").fails(1, "ask for a whole one");
}

fn a_driver_that_lists_processes_wrongly_is_refused() {
    let fixture = Fixture::with_gpus("driver 535.86.10", "");
    fixture.sh(Alice, "jobfence submit --gpus 1 true").fails(1, "install 535.104 or later");
    assert_has(fixture.sh(Root, "./enter jobfence doctor").out, "install 535.104 or later");
}

fn a_numa_node_that_has_cpus_is_not_taken_for_a_cards() {
    let card = &Fixture::with_gpus("numa GPU-c 0\nleak GPU-c 900", "").gpus()["gpus"][1];
    assert_eq!((card["numa_node"].as_u64(), card.text("/state")), (None, "withheld"));
}

fn a_job_gets_a_bridged_pair() {
    let third = "gpu GPU-d 203 d8 81920 1 NVIDIA A100-SXM4-80GB";
    // The link to a switch joins nothing.
    let fixture = Fixture::with_gpus(
        &format!("{third}\nnvlink GPU-b d8\nnvlink GPU-d 5e\nnvlink GPU-a 07"),
        "",
    );
    let got =
        |gpus| fixture.run(Alice, &format!("{SMALL} --gpus {gpus} printenv JOBFENCE_GPUS")).0.ok();
    assert_eq!([got("a100:2"), got("a100:1")], ["GPU-b,GPU-d", "GPU-a"]);
}

fn a_job_with_all_cards_and_no_cpus_named_gets_the_node() {
    let fixture = Fixture::with_gpus("", "");
    let [all, whole_node] = ["--gpus 3", "--exclusive"].map(|options| {
        let (ran, report) = fixture.run(Alice, &format!("{options} nproc"));
        (ran.ok(), report.number("/requested/memory_bytes"))
    });
    assert_eq!(all, whole_node);
    fixture.link();
    assert_eq!(fixture.sh(Alice, "srun --gres gpu:3 nproc").ok(), whole_node.0);
    let named = "srun --gres gpu:3 --cpus-per-gpu 1 -n3 --overcommit printenv JOBFENCE_CPUS | uniq";
    assert_eq!(fixture.sh(Alice, named).ok(), "1");
    assert_eq!(fixture.run(Alice, "--gpus 3 --mem 32M --cpu-list 0 nproc").0.ok(), "1");

    // A default is never why a job is refused.
    let each = whole_node.1 / MIB * 0.9;
    for config in [
        "users.'*'.cpus = 1".to_owned(),
        format!("partitions.main.default_mem_per_cpu = {each:.0}"),
    ] {
        let (_, report) =
            Fixture::with_gpus("", &format!("[queue]\n{config}")).run(Alice, "--gpus 3 true");
        assert_eq!(report["requested"]["cpu"]["count"], 1, "{config}");
    }
}
