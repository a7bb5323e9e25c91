//! The steps of our own `srun`: their limits, their usage, and their relay.

use serde_json::Value;

use crate::batch::batch;
use crate::harness::User::Alice;
use crate::harness::{Fixture, Report, RunExt, Screen, assert_has, until};

tests![
    a_step_is_held_to_its_own_memory_and_the_job_goes_on,
    a_step_is_held_to_its_own_time_and_the_job_goes_on,
    each_step_has_its_own_usage,
    task_hooks_surround_each_task,
    a_gpu_step_is_told_its_gpus,
    a_slow_or_missing_reader_is_as_for_a_bare_command,
    files_may_be_a_tasks_own_or_the_callers_descriptors,
    a_step_ends_though_another_process_holds_its_pipe,
    a_cancel_waits_for_no_grace_and_loses_no_output,
    output_that_cannot_be_written_fails_the_step,
    keys_reach_tasks_that_have_no_terminal,
    a_daemon_that_is_down_is_told_in_slurms_words,
];

fn a_step_is_held_to_its_own_memory_and_the_job_goes_on() {
    let fixture = Fixture::with_links("");
    // The size is within the job's limit, and `sleep` keeps it for a sample to see.
    let hold = "bash -c 'x=$(head -c 60M /dev/zero | tr \"\\0\" x); sleep 3; true'";
    let script = format!(
        "srun -n1 --mem 32 {hold}; echo $?; srun --mem-per-cpu 16 {hold}; echo $?; srun -n1 --mem 0 {hold}; echo $?"
    );
    let (job, output) = batch(&fixture, "-n2 --mem 512", &script);
    job.assert_ended("COMPLETED", "exited with code 0");
    job["steps"][1].assert_ended("OUT_OF_MEMORY", "the step's 32 MiB memory limit");
    job["steps"][2].assert_ended("OUT_OF_MEMORY", "the step's 32 MiB memory limit");
    job["steps"][3].assert_ended("COMPLETED", "exited with code 0");
    assert_has(&output, "task 0: Out Of Memory");
    assert_eq!(Vec::from_iter(output.lines().filter(|line| line.len() == 1)), ["1", "1", "0"]);
}

fn a_step_is_held_to_its_own_time_and_the_job_goes_on() {
    let fixture = Fixture::with_links("");
    let script = "#!/bin/bash\nsrun -t 1 sleep 600; echo $?";
    fixture.shell(Alice, "sbatch -o out -n2 --mem 128").feed(script.as_bytes()).ok();
    // A minute is the least that `srun` can ask for.
    std::thread::sleep(std::time::Duration::from_secs(55));
    assert_eq!(fixture.show(1)["steps"][1]["state"], "RUNNING");
    let job = fixture.wait(1);
    job.assert_ended("COMPLETED", "exited with code 0");
    job["steps"][1].assert_ended("TIMEOUT", "the step reached its own 1m time limit");
    assert!(fixture.file("out").ends_with("\n143"), "{}", fixture.file("out"));
}

fn each_step_has_its_own_usage() {
    let fixture = Fixture::with_links("");
    let busy = "[ $SLURM_PROCID = 0 ] && exit; x=$(head -c 20M /dev/zero | tr \"\\0\" x); \
        until [ $(cut -d\" \" -f14 /proc/$$/stat) -ge 100 ]; do for ((i = 0; i < 9999; i++)); do :; done; done";
    let script = format!("srun -n1 true; srun bash -c '{busy}'");
    let (job, _) = batch(&fixture, "-n2 --mem 256", &script);
    let [idle, busy] = [1, 2].map(|step| &job["steps"][step]["tasks"]);
    let figure = |tasks: &Value, path: &str| tasks.pointer(path).unwrap().as_u64().unwrap();
    assert!(figure(busy, "/cpu_microseconds/most") >= 1_000_000, "{busy}");
    assert!(figure(idle, "/cpu_microseconds/total") < figure(busy, "/cpu_microseconds/most"));
    assert!(figure(busy, "/memory_peak_bytes/most") >= 20 << 20, "{busy}");
    assert_eq!(fixture.sh(Alice, "sacct -nP -j 1.1 -o NTasks,MaxRSSTask | tail -1").ok(), "2|1");
    assert_has(fixture.sh(Alice, "jobfence show 1").ok(), "of CPU; its largest task peaked at");
    let alone = "srun --mem 32 -o file true; sacct -nP -j 2 -o JobID | xargs";
    assert_eq!(fixture.sh(Alice, alone).ok(), "2 2.0");
}

fn task_hooks_surround_each_task() {
    let hooks = [
        ("task_prolog", "echo print before $SLURM_PROCID"),
        ("task_epilog", "echo after $SLURM_PROCID >&2"),
    ];
    let fixture = Fixture::with_hooks(&hooks, "");
    fixture.link();
    let printed = fixture.sh(Alice, "srun -n2 --mem 64 true 2>&1 | sort | xargs").ok();
    assert_eq!(printed, "after 0 after 1 before 0 before 1");
}

fn a_gpu_step_is_told_its_gpus() {
    let fixture = Fixture::with_gpus("", "");
    fixture.link();
    let show = "sh -c 'echo $SLURM_STEP_GPUS/$SLURM_GPUS_ON_NODE/$CUDA_VISIBLE_DEVICES'";
    let script =
        format!("srun -n1 {show}; srun -n1 -G1 {show}; srun -l --gpus-per-task 1 {show} | sort");
    let (_, output) = batch(&fixture, "-n2 --gpus 2 --mem 128", &script);
    assert_eq!(output, "0,1/2/0,1\n0/1/0\n0: 0/2/0\n1: 1/2/1");
}

fn a_slow_or_missing_reader_is_as_for_a_bare_command() {
    let fixture = Fixture::with_links("");
    let srun = "srun -n2 --mem 64";
    // The tasks end while their output is still in the pipes, and the reader outwaits the relay's timeout.
    assert_eq!(fixture.sh(Alice, &format!("{srun} seq 9000 | (sleep 7; wc -l)")).ok(), "18000");
    fixture.show(1).assert_ended("COMPLETED", "exited with code 0");
    assert_eq!(fixture.sh(Alice, &format!("{srun} yes 2> /dev/null | head -1")).out.trim(), "y");
    fixture.wait(2).assert_ended("FAILED", "SIGPIPE");
    let ordered = format!("{srun} -l sh -c 'echo a; echo b >&2; echo c' 2>&1 | grep ^1 | xargs");
    assert_eq!(fixture.sh(Alice, &ordered).ok(), "1: a 1: b 1: c");
    let inherited = format!("echo passed > file; {srun} cat /dev/fd/7 7< file");
    assert_eq!(fixture.sh(Alice, &inherited).ok(), "passed\npassed");

    // A reader that never reads does not keep the job from being cancelled.
    fixture
        .sh(Alice, &format!("mkfifo stuck; exec 7<> stuck; {srun} seq 9000 >&7 2> /dev/null &"))
        .ok();
    until("the job runs", || fixture.sh(Alice, "squeue -ho %T").out.contains("RUNNING"));
    fixture.sh(Alice, "scancel 5").ok();
    fixture.wait(5).assert_ended("CANCELLED", "cancelled");
    // Nor `srun` from being terminated.
    let terminated = format!(
        "exec 7<> stuck; {srun} sh -c 'touch up; exec yes' >&7 2> /dev/null & until [ -e up ]; do sleep 0.1; done; sleep 1; kill $!; wait $!"
    );
    assert_eq!(fixture.sh(Alice, &terminated).status.code(), Some(143));
    let endless = "srun -u --mem 64 sh -c 'while :; do echo x; done' 2> /dev/null | head -1";
    assert_eq!(fixture.sh(Alice, endless).out.trim(), "x");
}

fn files_may_be_a_tasks_own_or_the_callers_descriptors() {
    let fixture = Fixture::with_links("");
    let script = "echo 0 > in.0; echo 1 > in.1; srun -l -i in.%t cat | sort
        for tasks in 1 2; do
            srun -n$tasks -o /dev/fd/3 echo kept 3> file; cat file
            srun -n$tasks -o >(wc -l) echo counted; wait $!
            srun -n$tasks -i <(echo given) cat
            srun -n$tasks -o /dev/fd/4 echo lost 2>&1 | grep -om1 'No such file'
        done";
    let once = "kept\n1\ngiven\nNo such file";
    let twice = "kept\nkept\n2\ngiven\nNo such file";
    assert_eq!(batch(&fixture, "-n2 --mem 128", script).1, format!("0: 0\n1: 1\n{once}\n{twice}"));
}

fn a_step_ends_though_another_process_holds_its_pipe() {
    let fixture = Fixture::with_links("");
    let script = "srun sh -c 'echo $$ > pid.$SLURM_PROCID; until [ -e held ]; do sleep 0.1; done; printf last' &
        until [ -s pid.0 ]; do sleep 0.1; done; exec 7> /proc/$(cat pid.0)/fd/1; touch held; wait $!; echo \" $?\"";
    assert_eq!(batch(&fixture, "-n2 --mem 128", script).1, "lastlast 0");
}

fn a_cancel_waits_for_no_grace_and_loses_no_output() {
    let tasks = |trap| {
        format!(
            "sh -c '{trap} printf unfinished; touch up.$SLURM_JOB_ID.$SLURM_PROCID; exec sleep 600'"
        )
    };
    let cancel = |fixture: &Fixture, id: u64, line: String| {
        fixture.sh(Alice, &format!("{line} > /dev/null 2>&1 &")).ok();
        fixture
            .sh(
                Alice,
                &format!(
                    "until [ -e up.{id}.0 -a -e up.{id}.1 ]; do sleep 0.1; done; scancel {id}"
                ),
            )
            .ok();
        let job = fixture.wait(id);
        assert_eq!(fixture.file(&format!("out.{id}")).matches("unfinished").count(), 2);
        job.text("/reason").to_owned()
    };
    let fixture = Fixture::with_hooks(&[("task_epilog", "true")], "[jobs]\nkill_wait = '10m'");
    fixture.link();
    let alone = format!("srun -n2 --mem 64 -o out.1 {}", tasks(""));
    assert!(!cancel(&fixture, 1, alone).contains("after SIGTERM"));
    fixture
        .shell(Alice, "cat > script")
        .feed(format!("#!/bin/sh\nsrun {}", tasks("")).as_bytes())
        .ok();
    assert!(
        !cancel(&fixture, 2, "sbatch -n2 --mem 64 -o out.2 script".into())
            .contains("after SIGTERM")
    );

    let fixture = Fixture::with_links("jobs.kill_wait = '1s'");
    let deaf = format!("srun -n2 --mem 64 -o out.1 {}", tasks("trap \"\" TERM;"));
    assert_has(cancel(&fixture, 1, deaf), "was killed 1s after SIGTERM");
}

fn output_that_cannot_be_written_fails_the_step() {
    let fixture = Fixture::with_links("");
    let script = "srun -o /dev/full echo lost; echo $?; srun -o /proc/none/f touch ran; echo $?";
    let (job, output) = batch(&fixture, "-n2 --mem 128", script);
    job["steps"][1].assert_ended("FAILED", "cannot write to /dev/full: No space left on device");
    job["steps"][2].assert_ended("FAILED", "cannot open the output file /proc/none/f");
    assert_eq!(Vec::from_iter(output.lines().filter(|line| line.len() == 1)), ["1", "1"]);
    fixture.sh(Alice, "test ! -e ran").ok();
    fixture
        .sh(Alice, "srun -n2 --mem 64 echo lost > /dev/full")
        .fails(1, "No space left on device");
    fixture.sh(Alice, "srun --multi-prog missing").fails(1, "cannot read the --multi-prog file");
}

fn keys_reach_tasks_that_have_no_terminal() {
    let fixture = Fixture::with_links("");
    let mut screen = Screen::open(&fixture);
    let task =
        "trap \"echo int-\\$SLURM_PROCID; exit\" INT; while read x; do echo $x-$SLURM_PROCID; done";
    screen.press(&format!("srun -n2 --mem 64 bash -c '{task}'\n"), "done'");
    screen.await_raw();
    screen.press("a\n", "a-1");
    screen.press("\x1a", "Stopped");
    let main = fixture.main_pid(1);
    until("the tasks stop", || crate::harness::read(format!("/proc/{main}/stat")).contains(") T "));
    screen.press("fg\n", "done'");
    screen.await_raw();
    screen.press("b\n", "b-1");
    screen.press("\x03", "int-1");
    screen.press("", "prompt> ");
    let first_only = "srun -n2 --mem 64 --pty sh -c 'test -t 0 && : < /dev/tty && echo tty-$SLURM_PROCID; true'\n";
    screen.press(first_only, "tty-0");
    assert!(!screen.press("", "prompt> ").contains("tty-1"));
}

fn a_daemon_that_is_down_is_told_in_slurms_words() {
    let fixture = Fixture::without_daemon();
    fixture.link();
    for line in ["squeue", "sbatch --wrap true", "srun true", "scancel 1", "sinfo"] {
        let ran = fixture
            .sh(Alice, &format!("JOBFENCE_SOCKET=$PWD/none JOBFENCE_DAEMON_TIMEOUT=0s {line}"));
        assert!(!ran.status.success(), "{line}");
        assert_has(ran.err, "Unable to contact slurm controller (connect failure)");
    }
}
