//! Jobs that the last release started go on under this build. `tests/upgrade/run` builds that release.

use std::process::Command;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{
    Cluster, Fixture, H100, Layout, Report, RunExt, assert_has, is_alive, parent_of, until,
};

tests![
    running_jobs_end_with_their_true_verdicts,
    steps_go_on_and_new_ones_start,
    the_queue_and_the_history_are_kept,
    gpu_jobs_keep_their_cards_and_limits,
    jobs_and_steps_under_slurm_go_on,
];

const SMALL: &str = "--cpus 1 --mem 32M";
const GATE: &str =
    "mkfifo -m 666 gate.$JOBFENCE_JOB_ID; echo ready; read x < gate.$JOBFENCE_JOB_ID";

fn install(fixture: &Fixture, program: &str) {
    Command::new("install").arg(program).arg(fixture.beside("bin/jobfence")).run().ok();
}

fn install_release(fixture: &Fixture) {
    install(fixture, &std::env::var("JOBFENCE_TEST_RELEASE").unwrap());
}

fn start_release(mut fixture: Fixture) -> Fixture {
    install_release(&fixture);
    fixture.start_daemon();
    fixture
}

fn upgrade(fixture: &mut Fixture) {
    fixture.stop_daemon(SIGTERM);
    start_new(fixture);
}

fn start_new(fixture: &mut Fixture) {
    install(fixture, env!("CARGO_BIN_EXE_jobfence"));
    fixture.start_daemon();
}

fn running_jobs_end_with_their_true_verdicts() {
    let fixture = Fixture::without_daemon();
    fixture.configure(&fixture.install_hooks(&[("epilog", "log $SLURM_JOB_ID $JOBFENCE_STATE")]));
    let mut fixture = start_release(fixture);
    let start = |then: &str| fixture.start(Alice, &format!("{SMALL} -- sh -c '{GATE}; {then}'"));
    let [ends_meanwhile, succeeds, overruns] =
        ["exit 3", "true", "exec probe hog 300 60000"].map(start);
    let [cancelled, times_out, signalled, orphaned] = ["true"; 4].map(start);
    let supervisors = [ends_meanwhile, orphaned].map(|id| parent_of(fixture.main_pid(id)));

    fixture.stop_daemon(SIGTERM);
    fixture.open_gate(ends_meanwhile);
    until("it has ended", || !is_alive(supervisors[0]));
    start_new(&mut fixture);
    fixture.wait(ends_meanwhile).assert_ended("FAILED", "exited with code 3");
    for (command, state) in [("suspend", "SUSPENDED"), ("resume", "RUNNING")] {
        fixture.sh(Root, &format!("jobfence {command} {succeeds}")).ok();
        assert_eq!(fixture.show(succeeds)["state"], state);
    }
    fixture.release(succeeds);
    fixture.open_gate(overruns);
    fixture.wait(overruns).assert_ended("OUT_OF_MEMORY", "32 MiB");
    fixture.sh(Alice, &format!("jobfence cancel {cancelled}; jobfence update {times_out} --time 1s; jobfence signal {signalled} USR1")).ok();
    fixture.wait(cancelled).assert_ended("CANCELLED", "cancelled");
    fixture.wait(times_out).assert_ended("TIMEOUT", "time limit");
    fixture.wait(signalled).assert_ended("FAILED", "SIGUSR1");
    // This build cleans up after the release's supervisor.
    let main = fixture.main_pid(orphaned);
    crate::harness::kill(supervisors[1], SIGKILL);
    fixture.wait(orphaned).assert_ended("NODE_FAIL", "supervisor died");
    assert!(!is_alive(main));
    assert_eq!(
        fixture.sh(Root, "sort log | xargs").ok(),
        "1 FAILED 2 COMPLETED 3 OUT_OF_MEMORY 4 CANCELLED 5 TIMEOUT 6 FAILED 7 NODE_FAIL"
    );
}

fn steps_go_on_and_new_ones_start() {
    let mut fixture = start_release(Fixture::without_daemon());
    fixture.link();
    let script = format!(
        "#!/bin/sh\\nsrun -n1 echo before\\n{GATE}\\nsrun -n1 -u --mem 32 -t 5 sh -c \"echo after; exit 5\""
    );
    let id: u64 = fixture
        .sh(Alice, &format!("printf '{script}' | sbatch --parsable --mem 64 -o out"))
        .ok()
        .parse()
        .unwrap();
    until("the script waits", || fixture.file("out") == "before\nready");
    let echo = "sh -c 'echo up; read x; echo $x; exit 4'";
    let clients = [format!("run {SMALL} -- {echo}"), format!("exec {id} -- {echo}")]
        .map(|command| fixture.spawn(Alice, &format!("{command} 2> /dev/null")));
    clients.iter().for_each(|client| assert_eq!(client.line(), "up"));

    upgrade(&mut fixture);
    for mut client in clients {
        client.send("still here");
        assert_eq!((client.line(), client.wait().code()), ("still here".to_owned(), Some(4)));
    }
    assert_eq!(fixture.sh(Alice, &format!("jobfence exec {id} -- echo new")).ok(), "new");
    fixture.open_gate(id);
    fixture.wait(id).assert_ended("FAILED", "exited with code 5");
    assert!(fixture.file("out").starts_with("before\nready\nafter"), "{}", fixture.file("out"));
}

fn the_queue_and_the_history_are_kept() {
    let mut fixture = start_release(Fixture::without_daemon());
    let ended = fixture.run(Alice, &format!("{SMALL} -- sh -c 'exit 7'")).1;
    let running = fixture.occupy(Alice, SMALL);
    let dependant = fixture.submit(
        Bob,
        &format!("{SMALL} --dependency afterok:{running} --env WORD=kept -- printenv WORD"),
    );
    let array =
        fixture.submit(Bob, &format!("{SMALL} --array 0-2 --hold -- printenv SLURM_ARRAY_TASK_ID"));
    fixture.sh(Root, "jobfence drain --reason 'fan swap'").ok();

    upgrade(&mut fixture);
    let kept = fixture.show(1);
    for field in [
        "/state",
        "/reason",
        "/exit_code",
        "/ended_at",
        "/requested/memory_bytes",
        "/usage/cpu_seconds",
    ] {
        assert_eq!(kept.pointer(field).unwrap(), ended.pointer(field).unwrap(), "{field}");
    }
    assert_has(fixture.node().to_string(), "fan swap");
    fixture.sh(Root, &format!("jobfence resume && jobfence release {array}")).ok();
    fixture.release(running);
    fixture.sh(Bob, &format!("jobfence wait {dependant} {array}")).ok();
    assert_eq!(fixture.output(dependant), "kept");
    assert_eq!(fixture.sh(Bob, &format!("cat jobfence-{array}_*.out | xargs")).ok(), "0 1 2");
    assert_eq!(fixture.submit(Bob, "true"), array + 3);
}

fn gpu_jobs_keep_their_cards_and_limits() {
    let facts = format!("{H100}mig GPU-d\n");
    let fixture = Fixture::with_gpus_only(&facts);
    fixture.configure("[gpu]\ntimeout = 8\nmps_memory = \"64M\"");
    let mut fixture = start_release(fixture);
    let [whole, slice] =
        ["--gpu-list GPU-a", "--gpus 1g.10gb:1"].map(|gpus| fixture.hold_gpu(Bob, gpus, 100));
    let overrun = "./workload 1436 ./workload 1436 sleep 600";
    let share = fixture
        .start(Alice, &format!("{SMALL} --gpus t4:1 --gpu-mem 2G -- sh -c '{GATE}; {overrun}'"));

    upgrade(&mut fixture);
    assert_eq!(
        fixture.run(Alice, &format!("{SMALL} --gpus a100:1 printenv JOBFENCE_GPUS")).0.ok(),
        "GPU-b"
    );
    fixture.open_gate(share);
    fixture.wait(share).assert_ended("OUT_OF_MEMORY", "over its 2 GiB limit");
    fixture.release(slice);
    until("its slice is destroyed", || fixture.live("instance").is_empty());
    fixture.simulate(&format!("{facts}xid GPU-a 119"));
    fixture.wait(whole).assert_ended("NODE_FAIL", "XID 119");
    assert_has(fixture.gpus().text("/gpus/2/reason"), "XID 119 under job 1");
}

fn jobs_and_steps_under_slurm_go_on() {
    let mut cluster = Cluster::with(&Layout {
        node: "Gres=gpu:2",
        files: &[("gres.conf", "Name=gpu File=/dev/nvidia[200,202]")],
        hooks: &[("Epilog", "log $SLURM_JOB_ID")],
        gpus: Some(""),
        absent: &["n1"],
        ..Layout::default()
    });
    install_release(&cluster.fixture);
    cluster.start_node("n1");
    cluster.await_node("n1", "idle");
    let card = "srun -Q printenv JOBFENCE_GPUS";
    let runs_on = cluster.occupy("bob", "--gres gpu:1", card, card);
    let [ends_meanwhile, cancelled] =
        ["exit 3", ""].map(|then| cluster.occupy("alice", "", "", &format!("echo done; {then}")));
    let mut srun = cluster
        .enter("alice", "exec srun sh -c 'echo up; read x; echo $x; exit 4' 2> /dev/null")
        .background();
    assert_eq!(srun.line(), "up");

    cluster.stop("n1", SIGTERM);
    cluster.fixture.open_gate(ends_meanwhile);
    cluster.await_output(ends_meanwhile, "done");
    install(&cluster.fixture, env!("CARGO_BIN_EXE_jobfence"));
    cluster.start_node("n1");
    assert_eq!(cluster.ending(ends_meanwhile), "FAILED 3:0");
    srun.send("still here");
    assert_eq!((srun.line(), srun.wait().code()), ("still here".to_owned(), Some(4)));
    assert_eq!(cluster.alice("srun -Q --gres gpu:1 printenv JOBFENCE_GPUS").ok(), "GPU-a");
    cluster.root(&format!("scancel {cancelled}"));
    assert_has(cluster.ending(cancelled), "CANCELLED");
    cluster.fixture.open_gate(runs_on);
    cluster.assert_completes(runs_on, "GPU-b\nready\nGPU-b");
    cluster.await_node("n1", "idle");
    assert_eq!(cluster.root("sort log | xargs"), "1 2 3 4 5");
}
