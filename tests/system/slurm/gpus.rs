//! Slurm's GRES on the simulated GPUs.

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::{Cluster, H100, Layout, Report, Slurm, assert_has, until};

tests![
    of_two_halves_of_a_gpu_only_the_one_that_overruns_dies,
    a_step_opens_its_own_gpus_and_each_task_sees_its_share,
    slices_of_the_layout_are_typed_gpus,
    a_gpu_that_fails_or_is_taken_drains_the_node,
    slurm_hooks_and_nvml_number_the_cards_alike,
    the_gres_order_of_an_earlier_release_stays_while_its_jobs_run,
    the_controller_learns_which_cards_are_bridged,
    jobs_stay_in_slurms_queue_until_the_fabric_is_up,
    each_job_opens_the_imex_channel_that_slurm_gave_it,
];

/// The low byte of Slurm's code for "not supported".
const REFUSED: i32 = 244;
const CONFIG: &str = "[gpu]\ntimeout = 8\nmps_memory = \"64M\"\n";
/// Names the cards that open, of which the simulator has no driver.
const OPENABLE: &str =
    "for n in 200 201 202; do cat /dev/nvidia$n 2>&1 | grep -q permitted || printf \"$n \"; done";

fn with_gpus(gres: &str, gres_conf: &str, accounting: bool) -> Cluster {
    let (node, files) = (&format!("Gres={gres}"), &[("gres.conf", gres_conf)]);
    Cluster::with(&Layout {
        node,
        files,
        accounting,
        gpus: Some(""),
        config: CONFIG,
        ..Layout::default()
    })
}

fn of_two_halves_of_a_gpu_only_the_one_that_overruns_dies() {
    let gres_conf =
        "Name=gpu Type=t4 File=/dev/nvidia201\nName=mps Count=100 File=/dev/nvidia201\n";
    let cluster = with_gpus("gpu:t4:1,mps:100", gres_conf, !crate::harness::in_guest());
    let hold = "./workload 4000 sh -c 'echo held $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE $JOBFENCE_GPUS; exec sleep 600' &";
    // MPS limits each process, and only the fence their sum.
    let [neighbour, offender] =
        [("bob", ""), ("alice", "./workload 4000 sleep 600")].map(|(user, then)| {
            let id = cluster.occupy(user, "--gres mps:50", hold, then);
            cluster.await_output(id, "held 50 GPU-c");
            id
        });
    cluster.fixture.open_gate(offender);
    assert_eq!(cluster.ending(offender), "OUT_OF_MEMORY 0:125");
    assert_has(cluster.output(offender), "of GPU memory, over its 7.1 GiB limit");
    if !crate::harness::in_guest() {
        cluster.await_sacct(&format!("-o State -j {offender}"), &["OUT_OF_MEMORY"; 2]);
    }
    assert_eq!(cluster.job(neighbour, "JobState"), "RUNNING");
    cluster
        .alice("srun --gres mps:50 ./workload 4000 ./workload 4000 sleep 600")
        .fails(1, "of GPU memory, over its");
    cluster.alice("srun --gres mps:1 true").fails(REFUSED, "too little to hold a CUDA context");
    cluster.fixture.open_gate(neighbour);
    assert_eq!(cluster.ending(neighbour), "COMPLETED 0:0");
    cluster.await_node("n1", "idle");
}

fn a_step_opens_its_own_gpus_and_each_task_sees_its_share() {
    let cluster = with_gpus("gpu:a100:2,gpu:t4:1,shard:12", "AutoDetect=nvml", false);
    assert_has(cluster.root("sinfo -h -o %G"), "gpu:a100:2");
    let seen = |options: &str| {
        let task =
            format!("{OPENABLE}; echo ${{CUDA_VISIBLE_DEVICES-none}} ${{SLURM_STEP_GPUS-none}}");
        cluster.alice(&format!("srun -Q -N1 -l {options} sh -c '{task}' 2>&1 | sort")).ok()
    };
    assert_eq!(seen(""), "0: none none");
    assert_eq!(seen("--gres gpu:t4:1"), "0: 201 0 2");
    assert_eq!(seen("-n2 --gres gpu:a100:2"), "0: 200 202 0,1 0,1\n1: 200 202 0,1 0,1");
    // Peer traffic needs the other task's card too.
    assert_eq!(seen("-n2 --gpus-per-task a100:1"), "0: 200 202 0 0\n1: 200 202 1 1");
    assert_eq!(seen("-n3 --gpus-per-task 1").lines().nth(2), Some("2: 200 201 202 GPU-c 2"));

    let script = format!(
        "{OPENABLE}; echo $SLURM_JOB_GPUS $SLURM_GPUS_ON_NODE; srun --gres none sh -c '{OPENABLE}; echo ${{CUDA_VISIBLE_DEVICES-none}}'"
    );
    let id = cluster.sbatch("alice", "--gres gpu:a100:2", &script);
    cluster.assert_completes(id, "200 202 0,1 2\nnone");

    let id = cluster.sbatch(
        "alice",
        "--gres shard:t4:1",
        "echo $SLURM_SHARDS_ON_NODE $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
    );
    cluster.assert_completes(id, "1 0=3488M");
}

fn slices_of_the_layout_are_typed_gpus() {
    let cluster = Cluster::with(&Layout {
        node: "Gres=gpu:3g.40gb:1,gpu:1g.10gb:2,gpu:t4:1",
        files: &[("gres.conf", "AutoDetect=nvml")],
        gpus: Some(&format!("{H100}mig GPU-d")),
        config: &format!("{CONFIG}[gpu.mig_layout]\n203 = [\"3g.40gb\", \"1g.10gb\", \"1g.10gb\"]"),
        ..Layout::default()
    });
    let jobs = ["1g.10gb", "3g.40gb", "1g.10gb"].map(|profile| {
        let id = cluster.occupy(
            "alice",
            &format!("--gres gpu:{profile}:1"),
            "echo $CUDA_VISIBLE_DEVICES; ./workload 9000",
            "",
        );
        let report = cluster.report("n1", id);
        assert_eq!(
            [report.text("/allocation/slices/0/profile"), report.text("/enforcement/gpu")],
            [profile, "hardware"]
        );
        assert_eq!(
            cluster.output(id),
            format!("{}\nready", report.text("/allocation/slices/0/uuid"))
        );
        id
    });
    assert_ne!(cluster.output(jobs[0]), cluster.output(jobs[2]));
    jobs.iter().for_each(|id| cluster.fixture.open_gate(*id));
    cluster
        .alice("srun --gres gpu:1g.10gb:1,gpu:t4:1 true")
        .fails(REFUSED, "both whole GPUs and MIG slices");
}

fn a_gpu_that_fails_or_is_taken_drains_the_node() {
    let cluster = with_gpus("gpu:t4:1", "AutoDetect=nvml", false);
    // It fails in the moment of the fault, before a reading can tell of that.
    let crash = "{ cat node; echo xid GPU-c 119; } > node.new; mv node.new node; exit 1";
    let id =
        cluster.occupy("alice", "--gres gpu:1 --no-requeue", "./workload 100 sleep 600 &", crash);
    until("it is watched", || {
        cluster.report("n1", id).number("/usage/gpu/memory_peak_bytes") > 0.0
    });
    cluster.fixture.open_gate(id);
    assert_has(cluster.ending(id), "NODE_FAIL");
    cluster.report("n1", id).assert_ended("NODE_FAIL", "fatal XID 119");
    assert_has(cluster.await_node("n1", "drain"), "fatal XID 119 under job 1");
    cluster.fixture.simulate("leak GPU-c 9000");
    cluster.root("jobfence gpus --restore 201");
    cluster.await_node("n1", "idle");

    assert!(!cluster.alice("srun --gres gpu:1 true").status.success());
    assert_has(cluster.await_node("n1", "drain"), "GPU 201 is withheld");
}

fn slurm_hooks_and_nvml_number_the_cards_alike() {
    let cluster = Cluster::with(&Layout {
        node: "Gres=gpu:a100:2,gpu:t4:1",
        files: &[("gres.conf", "AutoDetect=nvml")],
        hooks: &[(
            "Prolog",
            "echo $SLURM_JOB_GPUS $CUDA_VISIBLE_DEVICES $JOBFENCE_GPUS > $SLURM_JOB_WORK_DIR/prolog",
        )],
        gpus: Some(""),
        config: CONFIG,
        ..Layout::default()
    });
    // NVML's order is a, b, c, and that of the minors b, c, a.
    for (model, index, uuid) in [("a100", 0, "GPU-a"), ("t4", 2, "GPU-c")] {
        let show = "scontrol -d show job $SLURM_JOB_ID | grep -o IDX:.; echo $SLURM_JOB_GPUS";
        let id = cluster.sbatch("alice", &format!("--gres gpu:{model}:1"), show);
        cluster.assert_completes(id, &format!("IDX:{index}\n{index}"));
        assert_eq!(cluster.fixture.file("prolog"), format!("{index} {index} {uuid}"));
    }
}

fn the_gres_order_of_an_earlier_release_stays_while_its_jobs_run() {
    let mut cluster = with_gpus("gpu:2", "Name=gpu File=/dev/nvidia[200,202]", false);
    let first = |cluster: &Cluster| {
        cluster.alice("srun -Q --gres gpu:1 sh -c 'echo $SLURM_STEP_GPUS $JOBFENCE_GPUS'").ok()
    };
    assert_eq!(first(&cluster), "0 GPU-a");
    let id = cluster.occupy("alice", "", "", "");
    cluster.stop("n1", SIGKILL);
    let journal =
        rusqlite::Connection::open(cluster.fixture.beside("n1.state/journal.db")).unwrap();
    assert_eq!(journal.execute("DELETE FROM memos WHERE key = 'slurm/gres-order'", []), Ok(1));
    drop(journal);
    cluster.start_node("n1");
    assert_eq!(first(&cluster), "0 GPU-b");
    cluster.fixture.open_gate(id);
    until("the order changes when the idle node restarts", || {
        cluster.await_node("n1", "idle");
        cluster.stop("n1", SIGKILL);
        cluster.start_node("n1");
        first(&cluster) == "0 GPU-a"
    });
}

fn the_controller_learns_which_cards_are_bridged() {
    let cluster = Cluster::with(&Layout {
        node: "Gres=gpu:3",
        slurm_conf: "DebugFlags=Gres",
        files: &[("gres.conf", "Name=gpu File=/dev/nvidia[200-202] Cores=0-3")],
        gpus: Some("nvlink GPU-a af\nnvlink GPU-c 3b"),
        config: CONFIG,
        ..Layout::default()
    });
    cluster.alice("srun --gres gpu:2 true").ok();
    for row in ["links[0]:-1, 0, 1", "links[1]:0, -1, 0", "links[2]:1, 0, -1"] {
        assert_has(cluster.log("slurmctld"), row);
    }
}

fn jobs_stay_in_slurms_queue_until_the_fabric_is_up() {
    let mut cluster = with_gpus("gpu:t4:1", "AutoDetect=nvml", false);
    cluster.stop("n1", SIGKILL);
    cluster.fixture.simulate("fabric GPU-c 2 0");
    cluster.start_node("n1");
    assert_has(cluster.await_node("n1", "drain"), "has not yet joined the NVLink fabric");
    let id = cluster.sbatch("alice", "--gres gpu:1", "./workload 100 echo ran");
    assert_eq!(cluster.job(id, "JobState"), "PENDING");
    cluster.fixture.simulate("fabric GPU-c 3 10");
    until("the reason changes", || cluster.await_node("n1", "drain").contains("could not join"));
    assert_eq!(cluster.job(id, "JobState"), "PENDING");
    cluster.fixture.simulate("fabric GPU-c 3 0");
    cluster.assert_completes(id, "ran");
}

fn each_job_opens_the_imex_channel_that_slurm_gave_it() {
    let cluster = Cluster::with(&Layout {
        node: "Gres=gpu:3",
        slurm_conf: "SwitchType=switch/nvidia_imex",
        files: &[("gres.conf", "AutoDetect=nvml")],
        gpus: Some(""),
        config: CONFIG,
        ..Layout::default()
    });
    // The same devices by another path, as a descriptor from another job would be.
    cluster.root("for n in 0 1 2 3; do mknod -m 666 dev/copy$n c 4092 $n; done");
    let look = "ls /dev/nvidia-caps-imex-channels; for n in 0 1 2 3; do cat dev/copy$n 2>&1 | grep -q permitted || echo opens $n; done";
    let step = format!("srun -Q sh -c '{look}'");
    let jobs = ["alice", "bob"]
        .map(|user| cluster.occupy(user, "--gres gpu:1", &format!("{look}; {step}"), &step));
    let channels = jobs.map(|id| {
        let output = cluster.output(id);
        let channel = output.lines().next().unwrap().strip_prefix("channel").unwrap().to_owned();
        let seen = format!("channel{channel}\nopens {channel}");
        cluster.fixture.open_gate(id);
        // Before 25.11 the script itself has none.
        let script =
            if Slurm::chosen() == Slurm::V24_11 { String::new() } else { format!("{seen}\n") };
        cluster.assert_completes(id, &format!("{script}{seen}\nready\n{seen}"));
        channel
    });
    assert_ne!(channels[0], channels[1]);
}
