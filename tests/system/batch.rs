//! Our own `sbatch` and `srun`.

use serde_json::Value;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, RunExt, Screen, assert_has, recorded_cases};

tests![
    every_recorded_script_gives_slurms_result,
    options_come_from_the_header_the_variables_and_the_line,
    scripts_as_people_save_them_run_as_the_clean_one,
    no_option_is_dropped_silently,
    a_job_inherits_what_export_says,
    an_ending_is_told_in_slurms_words,
    steps_take_turns_on_the_jobs_cpus,
    steps_get_their_own_gpus,
    tasks_get_their_files_signals_and_exit_codes,
    srun_by_itself_is_a_job,
    steps_and_tasks_learn_what_slurm_tells_them,
    links_never_shadow_another_slurm,
];

/// The id of a job of Alice's.
#[track_caller]
fn sbatch(fixture: &Fixture, options: &str, script: &str) -> u64 {
    let line = format!("sbatch --parsable {options}");
    fixture
        .shell(Alice, &line)
        .feed(format!("#!/bin/bash\n{script}\n").as_bytes())
        .ok()
        .parse()
        .unwrap()
}

/// Its report, and all that it printed.
#[track_caller]
pub fn batch(fixture: &Fixture, options: &str, script: &str) -> (Value, String) {
    let id = sbatch(fixture, options, script);
    (fixture.wait(id), fixture.file(&format!("slurm-{id}.out")))
}

fn every_recorded_script_gives_slurms_result() {
    // One script asks for 1.5 of the guest's 2 GiB.
    let fixture = Fixture::with_links("node.reserved_memory = '128M'");
    let mut misses = Vec::new();
    for (name, script, expected) in recorded_cases() {
        let submit = format!(
            "mkdir {name}; cd {name}; cat > {name}.sbatch; ORACLE_VAR=from-caller sbatch -o out.txt -e err.txt {name}.sbatch"
        );
        let submitted = fixture.shell(Alice, &submit).feed(&script);
        let mut expected = match &*name {
            "reject-crlf" | "reject-fractional-memory" => {
                serde_json::json!({"state": "COMPLETED", "exit_code": "0:0", "stdout": "ran\n"})
            }
            _ if expected["rejected"].is_string() => {
                submitted.fails(1, "sbatch: error: ");
                continue;
            }
            _ => expected,
        };
        let id: u64 = submitted.ok().strip_prefix("Submitted batch job ").unwrap().parse().unwrap();
        let report = fixture.wait(id);
        let shown = fixture.sh(Alice, &format!("scontrol show job {id}")).ok();
        let field = |key| shown.split_whitespace().find_map(|pair| pair.strip_prefix(key)).unwrap();
        if name == "workdir-unwritable-output" {
            assert_has(report.text("/reason"), "cannot open the output file /proc/out.txt");
            expected["exit_code"] = "1:0".into();
        }
        let stdout =
            std::fs::read_to_string(fixture.work.join(&name).join("out.txt")).unwrap_or_default();
        let stdout = stdout.replace(&format!("={}", Alice.name()), "=alice");
        let found = serde_json::json!({"state": field("JobState="), "exit_code": field("ExitCode="), "stdout": stdout});
        let stderr = fixture.file(&format!("{name}/err.txt"));
        misses.extend(
            (found != expected).then(|| format!("{name}: {found}\nand not {expected}\n{stderr}")),
        );
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
    assert_eq!(fixture.sh(Alice, "jobfence list --all | sed 1d | wc -l").ok(), "22");
}

fn options_come_from_the_header_the_variables_and_the_line() {
    let fixture = Fixture::with_links("");
    let script = "#!/bin/sh\n#SBATCH -J header --mem-per-cpu=20 --comment header --time 1\n#PBS -A pbs\necho \"$# $1 $SLURM_JOB_NAME $SLURM_MEM_PER_NODE\"";
    let line = "cat > job.sh; SBATCH_JOB_NAME=variable SBATCH_TIMELIMIT=2 SBATCH_MEM_PER_NODE=24 sbatch -W --tim 3 job.sh '$x' -t";
    fixture.shell(Alice, line).feed(script.as_bytes()).fails(1, "'--tim' is ambiguous");
    let submitted = fixture.shell(Alice, &line.replace("--tim", "--time")).feed(script.as_bytes());
    assert_eq!(
        (submitted.ok(), fixture.file("slurm-1.out")),
        ("Submitted batch job 1".into(), "2 $x variable 24".into())
    );
    assert_has(
        fixture.sh(Alice, "scontrol show job 1").ok(),
        &format!("Command={}/job.sh\n", fixture.work.display()),
    );
    let job = fixture.show(1);
    assert_eq!(job["requested"]["time_limit_seconds"], 180.0);
    assert_eq!([job.text("/queue/comment"), job.text("/queue/account")], ["header", "pbs"]);

    assert_eq!(
        fixture.sh(Alice, "sbatch -WQ -a 0-2 --wrap 'exit $SLURM_ARRAY_TASK_ID'").status.code(),
        Some(2)
    );
    assert_eq!(
        fixture.sh(Alice, "ls slurm-2_*").ok(),
        "slurm-2_0.out\nslurm-2_1.out\nslurm-2_2.out"
    );
    assert_has(
        fixture.sh(Alice, "sbatch --test-only --wrap true").err,
        "would be queued in partition main",
    );
    for (options, message) in [
        ("-N2", "there is one node"),
        ("--mem 1 --mem-per-cpu 1", "mutually exclusive"),
        ("-n 9999", "can never be granted"),
        ("-w elsewhere", "the only node is"),
        ("--container x", "not supported"),
    ] {
        fixture.sh(Alice, &format!("sbatch {options} --wrap true")).fails(1, message);
    }
    assert_eq!(sbatch(&fixture, "", "true"), 5);
}

fn scripts_as_people_save_them_run_as_the_clean_one() {
    let fixture = Fixture::with_links("");
    let clean = "#!/bin/bash\n#SBATCH --job-name=café\n#SBATCH --mem 32\necho \"$SLURM_JOB_NAME $SLURM_MEM_PER_NODE\"\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let forms = [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
        clean.replace('\n', " \t\n").replace("H -", "H\t-").into_bytes(),
        [clean.trim_end().as_bytes(), b" # caf\xe9"].concat(),
    ];
    for form in forms {
        fixture.shell(Alice, "sbatch --wait -o out").feed(&form).ok();
        assert_eq!(fixture.file("out"), "café 32");
    }
    let pasted = clean.replace("--mem", "\u{2013}mem");
    fixture
        .shell(Alice, "sbatch")
        .feed(pasted.as_bytes())
        .fails(1, "line 3: \"\u{2013}mem\" is no option; a word processor");
}

fn no_option_is_dropped_silently() {
    let fixture = Fixture::with_links("");
    let script = "#!/bin/sh\n#SBATCH --prefer avx2 -t 5\n#PBS -k oe\nset -e\n#SBATCH --mem 1G\nsrun --tmp 1M --mpi cray_shasta true";
    let submitted = fixture.shell(Alice, "sbatch --wait --wckey x").feed(script.as_bytes());
    for warning in [
        "--prefer has no effect",
        "--wckey has no effect",
        "#PBS -k oe has no effect",
        "line 5 has no effect",
    ] {
        assert_has(&submitted.err, warning);
    }
    submitted.ok();
    assert_has(fixture.file("slurm-1.out"), "--tmp has no effect on a step");
    assert_has(fixture.file("slurm-1.out"), "--mpi=cray_shasta has no effect");
    fixture
        .sh(Alice, "srun -n2 --overcommit --mpi cray_shasta true")
        .fails(1, "there are only pmi2 and pmix");
}

fn a_job_inherits_what_export_says() {
    let fixture = Fixture::with_links("");
    let seen = |export: &str| {
        let wrap = "echo ${A-no} ${B-no} ${USER-no} ${SLURM_NTASKS-no}";
        fixture.sh(
            Alice,
            &format!(
                "A=a B=b SLURM_JOB_ID=9 SLURM_NTASKS=9 sbatch -W -o out {export} --wrap '{wrap}'"
            ),
        )
        .ok();
        fixture.file("out").replace(&Alice.name(), "alice")
    };
    assert_eq!(seen(""), "a b no no");
    assert_eq!(seen("--export=NIL"), "no no no no");
    assert_eq!(seen("--export=NONE"), "no no alice no");
    assert_eq!(seen("--export=A,B=\\'1,2\\'"), "a '1,2' alice no");
    assert_eq!(seen("--export=ALL,A=x"), "x b alice no");
    assert_eq!(seen("--export=A=x,ALL"), "a b alice no");
    assert_eq!(seen("--export-file <(printf 'B=x\\0')"), "no x no no");
}

fn an_ending_is_told_in_slurms_words() {
    let fixture = Fixture::with_links("");
    let id = sbatch(&fixture, "-e errors", "jobfence update $SLURM_JOB_ID --time 1s; sleep 600");
    fixture.wait(id).assert_ended("TIMEOUT", "1s time limit");
    assert_has(
        fixture.file("errors"),
        " DUE TO TIME LIMIT ***\njobfence: the job reached its 1s time limit",
    );
    assert_has(
        batch(&fixture, "--mem 32", "tail /dev/zero").1,
        "Detected 1 oom_kill event in StepId=2.batch",
    );
    // A script that saves its work at the limit, and asks for another turn.
    let script =
        "[ -z $SLURM_RESTART_COUNT ] || exit 0; trap 'scontrol requeue $SLURM_JOB_ID; exit 1' TERM
        jobfence update $SLURM_JOB_ID --time 3s; sleep 600 & wait";
    let (job, _) = batch(&fixture, "", script);
    assert_eq!((&job["state"], &job["attempt"]), (&"COMPLETED".into(), &2.into()));
    assert_eq!(
        batch(&fixture, "-D /no/such -o $PWD/slurm-%j.out", "pwd").1.lines().last(),
        Some("/tmp")
    );
}

fn steps_take_turns_on_the_jobs_cpus() {
    let fixture = Fixture::with_links("");
    let task = "cpu=$(grep Cpus_allowed_list /proc/self/status | cut -f2); mkdir on.$cpu; echo $cpu; sleep 0.3; rmdir on.$cpu";
    let script = format!(
        "for i in 1 2 3 4 5; do srun -n1 --exact sh -ec '{task}' || echo clash & done; wait"
    );
    let (job, output) = batch(&fixture, "-n2 --mem 128", &script);
    let mut cpus: Vec<u32> = output.lines().map(|line| line.parse().expect(&output)).collect();
    assert_eq!((cpus.len(), job["steps"].as_array().unwrap().len()), (5, 6));
    cpus.sort_unstable();
    cpus.dedup();
    assert_eq!(cpus.len(), 2);
    assert_eq!(batch(&fixture, "-n2 -c1 --mem 128", "srun srun -n1 nproc").1, "1\n1");
}

fn steps_get_their_own_gpus() {
    let fixture = Fixture::with_gpus("", "");
    fixture.link();
    let task = "echo $JOBFENCE_GPUS $CUDA_VISIBLE_DEVICES; touch up.$SLURM_STEP_ID; until [ -e up.0 -a -e up.1 ]; do sleep 0.1; done";
    let script =
        format!("for i in 1 2; do srun -n1 -G1 sh -c '{task}' & done | sort; srun -n1 -G3 true");
    let (job, output) = batch(&fixture, "--gpus 2 --mem 128", &script);
    let mut held = [0, 1]
        .map(|place| format!("{} 0\n", job["allocation"]["gpus"][place]["uuid"].as_str().unwrap()));
    held.sort();
    assert!(output.starts_with(&held.concat()), "{output}");
    assert_has(output, "the step asks for 3 GPUs, and the job has 2");
    let shown = fixture
        .sh(Alice, "srun -n2 --mem 64 --gpus-per-task 1 -l printenv CUDA_VISIBLE_DEVICES | sort");
    assert_eq!(shown.ok(), "0: 0\n1: 1");
}

fn tasks_get_their_files_signals_and_exit_codes() {
    let fixture = Fixture::with_links("");
    let script = r#"srun -o 'out/%j.%s.%t' -e none sh -c 'echo $SLURM_PROCID; echo lost >&2'
        srun sh -c 'exit $((SLURM_PROCID + 3))' 2>&1 | sort | cut -d: -f4-; echo "${PIPESTATUS[0]}"
        srun -n1 missing 2> /dev/null; echo $?
        srun -K sh -c '[ $SLURM_PROCID = 0 ] && sleep 600; exit 7' 2> /dev/null; echo $?
        srun sh -c 'trap "echo usr1; exit 0" USR1; touch up.$SLURM_PROCID; while :; do sleep 0.1 & wait; done' &
        until [ -e up.0 -a -e up.1 ]; do sleep 0.1; done; scancel -s USR1 $SLURM_JOB_ID; wait"#;
    let (job, output) = batch(&fixture, "-n2 --mem 128", script);
    assert_eq!(
        output,
        " task 0: Exited with exit code 3\n task 1: Exited with exit code 4\n4\n2\n7\nusr1\nusr1"
    );
    assert_eq!(
        (job.text("/state"), fixture.sh(Alice, "cat out/1.0.{0,1}").ok()),
        ("COMPLETED", "0\n1".into())
    );
}

fn steps_and_tasks_learn_what_slurm_tells_them() {
    let fixture = Fixture::with_links("");
    let script = r#"echo $SLURM_TRES_PER_TASK $SLURM_OPEN_MODE; export A=2
        srun -J own sh -c 'echo $A $SLURM_JOB_NAME'
        srun -c1 sh -c 'echo $((SLURM_TASK_PID - $$)) $SLURM_NTASKS'
        srun -n1 -c1 printenv SLURM_CPUS_ON_NODE
        srun -c1 sh -c '[ $SLURM_PROCID = 0 ] && kill -9 $$; exit 200' 2> /dev/null; echo $?
        srun -c1 -K sh -c 'if [ $SLURM_PROCID = 0 ]; then until [ -e up ]; do sleep 0.1; done; exit 1; fi
            trap "sleep 0.5; echo trapped; exit" TERM; touch up; sleep 600 & wait' 2> /dev/null
        srun --bogus 2> /dev/null; echo $?
        trap 'echo spared' TERM; scancel -b $SLURM_JOB_ID; sleep 600"#;
    let options = "--tres-per-task cpu=2 --mem 128 --export ALL,A=1 --open-mode append --mail-user '<your mail>'";
    let (job, output) = batch(&fixture, options, script);
    assert_eq!(output, "cpu=2 a\n2 own\n0 2\n0 2\n1\n137\ntrapped\n255");
    job.assert_ended("FAILED", "SIGKILL");
    assert_eq!(
        batch(&fixture, "-n4 -O", "#SLURM -J old \\\necho $SLURM_JOB_NAME $SLURM_TASKS_PER_NODE").1,
        "old 4"
    );
    assert_has(fixture.sh(Alice, "sbatch -N2 -n1 --test-only --wrap true").err, "so --nodes is 1");
    fixture.sh(Alice, "sbatch --hint slip --wrap true").fails(1, "invalid --hint");
}

fn srun_by_itself_is_a_job() {
    let fixture = Fixture::with_links("");
    let line = "echo in | srun -n2 -l --mem 64 sh -c 'echo $(cat) $SLURM_JOB_ID.$SLURM_STEP_ID $SLURM_NTASKS' | sort";
    assert_eq!(fixture.sh(Alice, line).ok(), "0: in 1.0 2\n1: in 1.0 2");
    fixture.sh(Alice, "srun sh -c 'exit 3'").fails(3, "task 0: Exited with exit code 3");
    fixture.sh(Alice, "srun --mem 32 tail /dev/zero").fails(1, "task 0: Out Of Memory");
    fixture.sh(Alice, "srun sh -c 'kill $$'").fails(143, "SIGTERM");
    let whole = fixture.occupy(Bob, "--exclusive --mem 32M");
    fixture.sh(Alice, "srun -I true").fails(1, "was to start now, and cannot");
    fixture.sh(Alice, &format!("srun --jobid {whole} true")).fails(1, "belongs to");
    let inside = fixture.sh(Bob, &format!("srun --jobid {whole} --overlap printenv SLURM_JOB_ID"));
    assert_eq!(inside.ok(), whole.to_string());
    fixture.release(whole);
    Screen::open(&fixture).press("srun --pty sh -c 'test -t 0 && echo on-$SLURM_PROCID'\n", "on-0");
}

fn links_never_shadow_another_slurm() {
    let fixture = Fixture::new();
    fixture.install("slurm/sbatch", "#!/bin/sh\n");
    let link = |rest: &str| {
        fixture.sh(
            Root,
            &format!(
                "PATH=$(dirname $(type -p jobfence)):$PWD/../slurm; jobfence slurm-links {rest}"
            ),
        )
    };
    link("links").fails(1, "could shadow it");
    link("../slurm --force").fails(1, "is another program");
    assert_has(link("links --force").err, "is not on the PATH");
    assert_eq!(
        fixture.sh(Root, "ls links | xargs").ok(),
        "sacct salloc sbatch scancel scontrol sinfo squeue srun sstat"
    );
    assert_eq!(fixture.sh(Alice, "links/srun echo linked").ok(), "linked");
    link("links --remove").ok();
    link("../slurm --remove").ok();
    assert_eq!(fixture.sh(Root, "ls links ../slurm | xargs").ok(), "../slurm: sbatch links:");
}
