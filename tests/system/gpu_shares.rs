//! Shares of a simulated GPU. The test tells the simulator what each real process has allocated.

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::User::{Alice, Bob};
use crate::harness::{Fixture, MIB, Report, assert_has, is_alive, until};

tests![
    the_sum_over_a_jobs_processes_is_held_with_the_daemon_dead,
    shares_are_packed_and_never_oversubscribed,
    a_higher_level_gets_a_card_to_itself,
    no_share_joins_a_card_in_trouble_or_holds_up_the_queue,
    what_nvml_cannot_tell_is_said_and_the_rest_still_watched,
    a_card_in_an_exclusive_compute_mode_is_not_shared,
    a_share_has_its_own_utilisation,
    only_a_jobs_own_unmeasured_process_blinds_it,
    programs_that_size_themselves_are_told_the_shares_part,
];

fn share(fixture: &Fixture, user: crate::harness::User, options: &str) -> u64 {
    fixture.occupy(user, &format!("--cpus 1 --mem 32M {options}"))
}

fn the_sum_over_a_jobs_processes_is_held_with_the_daemon_dead() {
    let mut fixture = Fixture::with_gpus("", "");
    let neighbour = share(&fixture, Bob, "--gpus t4:1 --gpu-mem 8G");
    // On two of NVML's lists at once, which is still 7 GiB.
    let busy = format!(
        "process GPU-c {0} 7168 compute\nprocess GPU-c {0} 7168 mps\n",
        fixture.main_pid(neighbour)
    );
    fixture.simulate(&busy);
    until("the neighbour's use is known", || {
        fixture.gpus().number("/gpus/1/used_memory_bytes") > 7168.0 * MIB
    });
    let script = "env -i setsid sleep 600 & echo $! $JOBFENCE_GPU_MEMORY_BYTES ready; wait";
    let offender = fixture
        .start(Alice, &format!("--cpus 1 --mem 32M --gpus t4:1 --gpu-mem 2G -- sh -c '{script}'"));
    let (main, output) = (fixture.main_pid(offender), fixture.output(offender));
    let child = output.strip_suffix(" 2147483648 ready").unwrap();
    let one = format!("{busy}process GPU-c {main} 1500 compute\n");
    fixture.simulate(&one);
    until("the first is seen", || {
        fixture.show(offender).number("/usage/gpu/memory_peak_bytes") == 1500.0 * MIB
    });

    fixture.stop_daemon(SIGKILL);
    fixture.simulate(&format!("{one}process GPU-c {child} 1572 graphics"));
    until("the offender is killed", || !is_alive(main) && !is_alive(child));
    fixture.start_daemon();
    let report = fixture.wait(offender);
    report.assert_ended("OUT_OF_MEMORY", &format!("sleep (pid {child}) was killed when the job held 3 GiB of GPU memory, over its 2 GiB limit"));
    assert_eq!(
        (report.text("/cause"), report.text("/enforcement/gpu")),
        ("gpu_memory_limit", "watched")
    );
    fixture.release(neighbour);
    assert_eq!(fixture.show(neighbour).number("/usage/gpu/memory_peak_bytes"), 7168.0 * MIB);
}

fn shares_are_packed_and_never_oversubscribed() {
    let fixture = Fixture::with_gpus("", "");
    let half = share(&fixture, Alice, "--gres mps:a100:50");
    let rest = share(&fixture, Bob, "--gres shard:a100:4");
    let whole = share(&fixture, Bob, "--gpus a100:1");
    let cards =
        [half, rest, whole].map(|id| fixture.show(id).text("/allocation/gpus/0/uuid").to_owned());
    assert_eq!(cards, ["GPU-b", "GPU-b", "GPU-a"]);
    assert_has(
        fixture.sh(Bob, "jobfence gpus").ok(),
        &format!("job 1 of {} (39.6 GiB), job 2 of", Alice.name()),
    );
    let waiter = fixture.submit(Alice, "--cpus 1 --mem 32M --gpu-mem 20G -- true");
    until("it waits", || {
        fixture.show(waiter)["reason"] == "the job waits for a GPU with room for a share of 20 GiB"
    });
    fixture.release(half);
    assert_eq!(fixture.wait(waiter).text("/allocation/gpus/0/uuid"), "GPU-b");
    fixture
        .sh(Alice, "jobfence submit --gpu-mem 80G true")
        .fails(1, "gpu_mem: 80 GiB is more than one GPU; the largest");
}

fn a_higher_level_gets_a_card_to_itself() {
    let fixture = Fixture::with_gpus("", "");
    share(&fixture, Bob, "--gpu-mem 1G");
    let (_, report) =
        fixture.run(Alice, "--cpus 1 --mem 32M --gpu-mem 1G --gpu-isolation kernel true");
    assert_eq!(
        (report.text("/enforcement/gpu"), report.text("/allocation/gpus/0/uuid")),
        ("hardware", "GPU-b")
    );
}

fn no_share_joins_a_card_in_trouble_or_holds_up_the_queue() {
    for (trouble, reason) in
        [("leak GPU-c 200", "is still in use"), ("xid GPU-c 119", "XID 119 under job 1")]
    {
        let fixture = Fixture::with_gpus("", "");
        let first = fixture
            .start(Alice, "--cpus 1 --mem 32M --gres shard:t4:1 --kill-wait 9m -- probe stubborn");
        fixture.simulate(&format!("process GPU-c {} 100 compute", fixture.main_pid(first)));
        until("it is watched", || fixture.show(first).number("/usage/gpu/memory_peak_bytes") > 0.0);
        fixture.simulate(trouble);
        until("the node knows", || {
            fixture.gpus()["gpus"][1]["reason"].to_string().contains(reason)
        });
        let second = fixture.submit(Bob, "--cpus 1 --mem 32M --gres shard:t4:1 -- true");
        fixture.run(Bob, "--cpus 1 --mem 32M true").0.ok();
        assert_has(fixture.show(second).text("/reason"), reason);
    }
}

fn what_nvml_cannot_tell_is_said_and_the_rest_still_watched() {
    let fixture = Fixture::with_gpus("fail nvmlDeviceRegisterEvents 999", "");
    let id = share(&fixture, Alice, "--gpus t4:1 --gpu-mem 1G");
    fixture.simulate(&format!(
        "fail nvmlDeviceRegisterEvents 999\nprocess GPU-c {} 9000 compute",
        fixture.main_pid(id)
    ));
    let report = fixture.wait(id);
    report.assert_ended("OUT_OF_MEMORY", "of GPU memory");
    assert_has(report["notes"].to_string(), "the faults of GPU-c could not be watched");

    fixture.simulate("");
    let id = share(&fixture, Alice, "--gpu-mem 1G");
    fixture.simulate("fail nvmlDeviceGetComputeRunningProcesses_v3 3");
    until("the gap is on record", || fixture.show(id).number("/usage/gpu/unwatched_seconds") > 0.0);
    until("so is its cause", || {
        fixture.show(id)["notes"].to_string().contains("the memory of GPU-c could not be watched")
    });
    let (_, report) = fixture.run(Bob, "--cpus 1 --mem 32M --gpus a100:1 --gpu-mem 1G touch ran");
    report.assert_ended(
        "NODE_FAIL",
        "nothing would hold the share to its limit: the memory of GPU-b",
    );
    assert!(!fixture.work.join("ran").exists());
}

fn a_card_in_an_exclusive_compute_mode_is_not_shared() {
    let fixture = Fixture::with_gpus("compute-mode GPU-c 3", "");
    let (_, report) = fixture.run(Alice, "--gres mps:t4:10 ./workload 9000");
    report.assert_ended("COMPLETED", "code 0");
    assert_eq!(report["enforcement"]["gpu"], "hardware");
}

fn a_share_has_its_own_utilisation() {
    let fixture = Fixture::with_gpus("busy GPU-c 30", "");
    // Each has one process that the driver samples: its MPS server.
    for id in [Alice, Bob].map(|user| fixture.hold_gpu(user, "--gres shard:t4:2", 100)) {
        until("it is sampled", || fixture.show(id)["usage"]["gpu"]["utilization"] == 0.3);
    }
}

fn only_a_jobs_own_unmeasured_process_blinds_it() {
    let fixture = Fixture::with_gpus("", "");
    let [neighbour, offender] =
        [Bob, Alice].map(|user| share(&fixture, user, "--gpus t4:1 --gpu-mem 1G"));
    fixture.simulate(&format!(
        "process GPU-c {0} 100 compute\nunmeasured {0}\nprocess GPU-c {1} 2000 compute",
        fixture.main_pid(neighbour),
        fixture.main_pid(offender)
    ));
    fixture.wait(offender).assert_ended("OUT_OF_MEMORY", "of GPU memory");
    until("the neighbour's gap is on record", || {
        fixture.show(neighbour).number("/usage/gpu/unwatched_seconds") > 0.0
    });
    assert_has(fixture.show(neighbour)["notes"].to_string(), "the driver gave no figure");
    fixture.release(neighbour);
}

fn programs_that_size_themselves_are_told_the_shares_part() {
    let fixture = Fixture::with_gpus("", "");
    let print = "sh -c 'echo ${XLA_PYTHON_CLIENT_MEM_FRACTION--} ${TF_FORCE_GPU_ALLOW_GROWTH--} ${JOBFENCE_GPU_MEMORY_FRACTION--}'";
    let run = "jobfence run --cpus 1 --mem 32M";
    let (tenth, fifth) =
        (format!("{run} -G a100:1 --gpu-mem 8G"), format!("{run} -G a100:1 --gpu-mem 16G"));
    let cases = [
        (tenth.clone(), "0.0750 true 0.0899"),
        (format!("{run} -G a100:1"), "- - -"),
        (
            format!("XLA_PYTHON_CLIENT_MEM_FRACTION=.01 TF_FORCE_GPU_ALLOW_GROWTH=false {tenth}"),
            ".01 false 0.0899",
        ),
        (format!("XLA_CLIENT_MEM_FRACTION=.01 {tenth}"), "- true 0.0899"),
        // A job that a share submits has its own values, unless the user has changed them.
        (format!("{tenth} -- {fifth}"), "0.1500 true 0.1799"),
        (format!("{tenth} -- {run}"), "- - -"),
        (format!("{tenth} -- env XLA_PYTHON_CLIENT_MEM_FRACTION=.5 {run}"), ".5 - -"),
    ];
    for (command, seen) in cases {
        assert_eq!(fixture.sh(Alice, &format!("{command} -- {print}")).ok(), seen, "{command}");
    }
}
