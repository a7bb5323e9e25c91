//! NVIDIA's own MPS control daemon, which runs without a GPU. Its server does not.

use std::fs;

use nix::sys::signal::Signal::SIGKILL;

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Report, RunExt, assert_has, fetched, is_alive, kill, until};
use crate::mps::mps_pids;
use crate::shipped_hooks::{SMI, install};

tests![
    the_real_daemon_takes_our_settings_and_its_servers_failure_is_the_nodes,
    a_job_runs_beside_the_real_daemon,
    the_hooks_for_slurmd_set_the_real_daemons_limit,
    the_stand_in_answers_as_the_real_daemon_does,
];

/// Answers for the server, and leaves all else to the real program.
const WITHOUT_SERVER: &str = r#"#!/bin/sh
real=${0%/*}/usr/bin/nvidia-cuda-mps-control
[ "$1" != -f ] || exec "$real" -f
commands=$(cat)
case $commands in
  start_server*) ;;
  get_server_list) echo 123 ;;
  get_server_status*) echo ACTIVE ;;
  *) echo "$commands" | "$real" ;;
esac
"#;

fn real_fixture(control: &str) -> Fixture {
    let mut fixture = Fixture::with_gpus_only("");
    fs::write(fixture.work.join("control.txt"), WITHOUT_SERVER).unwrap();
    fixture
        .shell(Root, "cp -r \"$0\"/mps/usr . && install control.txt control")
        .arg(fetched())
        .run()
        .ok();
    fixture.configure(&format!("[gpu]\nmps_control = {:?}", fixture.work.join(control)));
    fixture.start_daemon();
    fixture
}

fn the_real_daemon_takes_our_settings_and_its_servers_failure_is_the_nodes() {
    let fixture = real_fixture("usr/bin/nvidia-cuda-mps-control");
    for size in ["512M", "1.5G", "10G"] {
        let (_, report) = fixture.run(Alice, &format!("--mem 32M --gpu-mem {size} true"));
        report.assert_ended("NODE_FAIL", "its server did not start: Server ");
    }
}

fn a_job_runs_beside_the_real_daemon() {
    let fixture = real_fixture("control");
    let ask = "(echo get_default_device_pinned_mem_limit 0; echo get_default_active_thread_percentage) | usr/bin/nvidia-cuda-mps-control";
    let (ran, report) = fixture.run(Alice, &format!("--mem 32M --gres mps:t4:25 -- sh -c '{ask}'"));
    assert_eq!((ran.ok(), &report["notes"]), ("3G\n25.0".to_owned(), &serde_json::json!([])));

    let (_, report) = fixture.run(Alice, "--mem 32M --gpu-mem 1G -- sh -c 'echo quit | usr/bin/nvidia-cuda-mps-control; until jobfence show $JOBFENCE_JOB_ID | grep -q \"[M]PS daemon\"; do :; done'");
    report.assert_ended("COMPLETED", "code 0");
    assert_has(report["notes"].to_string(), "MPS daemon exited with code 0");

    let id = fixture.occupy(Alice, "--mem 32M --gpu-mem 1G");
    let daemon = mps_pids(&fixture, id)[0];
    kill(daemon, SIGKILL);
    until("its death is noted", || {
        fixture.show(id)["notes"].to_string().contains("was killed by SIGKILL")
    });
    fixture.release(id);
    assert!(!is_alive(daemon));
}

fn the_stand_in_answers_as_the_real_daemon_does() {
    let fixture = real_fixture("control");
    let limits = ["0 10G", "0 1536M", "0 512MB", "0 1000", "0 1.5G", "0 0M", "99 1G", "GPU-c 7G"];
    let limits = limits.map(|limit| {
        format!(
            "set_default_device_pinned_mem_limit {limit}\nget_default_device_pinned_mem_limit 0\n"
        )
    });
    let threads = ["25", "0", "101"]
        .map(|percent| format!("set_default_active_thread_percentage {percent}\n"));
    let rest = "get_server_list\nget_server_status 123\nget_client_list 123\nterminate_client 123 456\nbogus\n";
    fs::write(fixture.work.join("commands"), limits.concat() + &threads.concat() + rest).unwrap();
    let replies = |control: &str| {
        let script = format!(
            "export CUDA_MPS_PIPE_DIRECTORY=$(mktemp -d -p $PWD); export CUDA_MPS_LOG_DIRECTORY=$CUDA_MPS_PIPE_DIRECTORY
             {control} -f > /dev/null &
             until echo get_server_list | {control} 2> /dev/null; do sleep 0.05; done
             {control} < commands; echo quit | {control}; wait"
        );
        fixture.sh(Alice, &script).ok()
    };
    let real = replies("usr/bin/nvidia-cuda-mps-control");
    assert_has(&real, "10G\n1G\n512M\n1000M\n1M\n25.0");
    assert_eq!(replies("./nvidia-cuda-mps-control"), real);
}

/// Called with the variables that slurmd 24.11 gives for `--gres=mps:25`.
fn the_hooks_for_slurmd_set_the_real_daemons_limit() {
    let fixture = Fixture::without_daemon();
    fixture.install("bin/nvidia-smi", SMI);
    fixture
        .shell(Root, "cp \"$0\"/mps/usr/bin/* ../bin; echo 'GPU-a, 16384' > cards")
        .arg(fetched())
        .run()
        .ok();
    let root = format!("root={}", fixture.beside("m").display());
    install(
        &fixture,
        "hook",
        include_str!("../../prolog/slurmd-mps"),
        &[("root=/run/slurm-mps", &root)],
    );
    let account = Alice.account();
    let call = |user, context: &str, more: &str| {
        let job =
            format!("SLURM_JOB_ID=7 SLURM_JOB_UID={} SLURM_JOB_GID={}", account.uid, account.gid);
        fixture
            .sh(user, &format!("env -i {job} SLURM_SCRIPT_CONTEXT={context} {more} ../hook"))
            .ok()
    };
    let stages = [(Root, "prolog_slurmd"), (Alice, "prolog_task"), (Root, "epilog_slurmd")];
    assert_eq!(stages.map(|(user, context)| call(user, context, "")), [""; 3]);

    call(Root, "prolog_slurmd", "CUDA_VISIBLE_DEVICES=2 CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25");
    let (exports, daemon) = (call(Alice, "prolog_task", ""), fixture.file("../m/7/pid"));
    assert_has(&exports, "export CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=3968M");
    let ask = "echo get_default_device_pinned_mem_limit 0 | nvidia-cuda-mps-control";
    assert_eq!(fixture.sh(Alice, &format!("{exports}\n{ask}")).ok(), "3G");
    kill(daemon.parse().unwrap(), nix::sys::signal::Signal::SIGSTOP);
    call(Root, "epilog_slurmd", "");
    until("the daemon is gone", || !is_alive(&daemon));
    assert!(!fixture.beside("m/7").exists());
}
