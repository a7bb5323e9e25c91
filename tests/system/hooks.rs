//! The site's hooks.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, RunExt, assert_has, is_alive, kill, parent_of, until};

tests![
    each_runs_in_order_as_its_user_and_in_its_cgroup,
    globs_run_backwards_and_stop_at_a_failure,
    root_hooks_get_slurms_variables_and_none_of_the_users,
    jobs_get_slurms_variables,
    the_epilog_is_told_how_the_job_ended,
    a_failed_prolog_drains_the_node_and_holds_the_job,
    a_job_is_pending_during_its_prolog_and_a_cancel_waits_for_it,
    a_failed_epilog_drains_the_node_and_spares_the_verdict,
    nothing_of_a_hook_lingers,
    the_epilog_runs_when_the_supervisor_is_lost,
    a_task_prolog_sets_variables_and_prints,
    a_task_prologs_cpu_time_does_not_make_the_job_look_busy,
    a_task_prolog_that_fails_hangs_or_hogs_ends_its_job_only,
    a_task_epilog_runs_however_the_step_ends,
    a_task_epilog_that_fails_or_hangs_is_only_noted,
    a_task_epilog_buys_leftovers_no_more_than_a_grace,
    a_missing_task_prolog_drains_the_node_and_a_users_limit_does_not,
    a_failing_health_check_drains_the_node_while_it_fails,
    the_notify_hook_hears_each_ending_even_across_a_crash,
    what_another_user_could_have_written_is_refused,
    a_hook_that_becomes_unsafe_is_not_run,
];

fn each_runs_in_order_as_its_user_and_in_its_cgroup() {
    let tell = "log $SLURM_SCRIPT_CONTEXT $(id -un) $(< /proc/self/oom_score_adj) $(grep ^0:: /proc/self/cgroup | cut -d/ -f3- | cut -d. -f1)";
    let fixture = Fixture::with_hooks(
        &["prolog", "task_prolog", "task_epilog", "epilog"].map(|key| (key, tell)),
        "",
    );
    let id = fixture.occupy(Alice, "");
    fixture
        .sh(Alice, &format!("jobfence exec {id} -- sh -c 'echo step $SLURM_STEP_ID >> log'"))
        .ok();
    fixture.release(id);
    let expected = "prolog_slurmd root 0 hooks/for-1
prolog_task ALICE 0 jobs/job_1/work/step_0
prolog_task ALICE 0 jobs/job_1/work/step_1
step 0
epilog_task ALICE 0 jobs/job_1/work/task_epilog_1
epilog_task ALICE 0 jobs/job_1/work/task_epilog_0
epilog_slurmd root 0 hooks/for-1";
    assert_eq!(fixture.file("log"), expected.replace("ALICE", &Alice.name()));
}

fn globs_run_backwards_and_stop_at_a_failure() {
    let mut fixture = Fixture::without_daemon();
    for name in ["first", "prolog.d/10-a", "prolog.d/20-b", "prolog.d/30 c", "prolog.d/.hidden"] {
        fixture.install(
            name,
            &format!(
                "#!/bin/sh\necho {name} >> {0}/log\n[ ! -e \"{0}/${{0##*/}}\" ]\n",
                fixture.work.display()
            ),
        );
    }
    fixture.configure("hooks.prolog = ['first', 'prolog.d/*']");
    fixture.start_daemon();
    fixture.run(Alice, "true").0.ok();
    assert_eq!(fixture.file("log"), "first\nprolog.d/30 c\nprolog.d/20-b\nprolog.d/10-a");
    fixture.sh(Root, "rm log; touch 20-b").ok();
    fixture.run(Alice, "true").1.assert_ended("NODE_FAIL", "prolog.d/20-b exited with code 1");
    assert_eq!(fixture.file("log"), "first\nprolog.d/30 c\nprolog.d/20-b");
    fixture.sh(Root, "rm ../prolog.d/*; jobfence resume").ok();
    fixture.run(Alice, "true").1.assert_ended("NODE_FAIL", "there is no file");
}

fn root_hooks_get_slurms_variables_and_none_of_the_users() {
    let mut fixture = Fixture::with_gpus_only("");
    fixture.configure(&fixture.install_hooks(&[(
        "prolog",
        "tr '\\0' '\\n' < /proc/$$/environ > $work/env; log $PWD $(readlink /proc/$$/fd/0) $#",
    )]));
    fixture.start_daemon();
    fixture.sh(Alice, "mkdir 'a $(b)'; BASH_ENV=/x SLURM_JOB_USER=root jobfence submit -W -t 10 --gpus t4:1 -D 'a $(b)' true").ok();
    let (env, work, job) = (fixture.file("env"), fixture.work.display(), fixture.show(1));
    let value = |name: &str| {
        env.lines()
            .find_map(|line| line.strip_prefix(&format!("{name}=")))
            .unwrap_or_else(|| panic!("no {name}: {env}"))
    };
    assert!(
        env.lines().all(|line| ["SLURM", "JOBFENCE_", "CUDA_"]
            .iter()
            .any(|start| line.starts_with(start))),
        "{env}"
    );
    assert_eq!(
        [value("SLURM_JOB_ID"), value("SLURM_JOBID"), value("SLURM_JOB_RESTART_COUNT")],
        ["1", "1", "0"]
    );
    assert_eq!(
        [value("SLURM_JOB_USER"), value("SLURM_JOB_UID")],
        [Alice.name(), Alice.account().uid.to_string()]
    );
    assert_eq!(
        [value("SLURM_JOB_WORK_DIR"), value("SLURM_JOB_STDOUT")],
        [format!("{work}/a $(b)"), format!("{work}/a $(b)/jobfence-1.out")]
    );
    assert_eq!(
        [value("SLURM_JOB_GPUS"), value("CUDA_VISIBLE_DEVICES")],
        [&job["allocation"]["gpus"][0]["index"].to_string(); 2]
    );
    let [start, end] = ["START", "END"]
        .map(|which| value(&format!("SLURM_JOB_{which}_TIME")).parse::<u64>().unwrap());
    assert_eq!((end - start, fixture.file("log")), (600, "/ /dev/null 0".to_owned()));
}

fn jobs_get_slurms_variables() {
    let fixture = Fixture::new();
    let show = r#"echo $SLURM_JOB_ID $SLURM_JOB_NAME $SLURM_JOB_USER ${SLURM_CPUS_PER_TASK--} ${SLURM_MEM_PER_NODE--} ${SLURM_NTASKS--} ${SLURM_STEP_ID--} ${ENVIRONMENT--} ${TMPDIR%%.*}
        [ $SLURM_TASK_PID = $$ ] && [ $SLURM_JOB_NODELIST = $SLURMD_NODENAME ] && [ $SLURM_CPUS_ON_NODE = $(nproc) ] && echo $SLURM_SUBMIT_DIR"#;
    let inherited =
        "SLURM_JOB_ID=77 SLURM_NTASKS=4 SLURM_STEP_ID=2 SLURM_MEM_PER_NODE=1 TMPDIR=/tmp";
    fixture.sh(
        Alice,
        &format!(
            "jobfence submit -W -J train -c 1 --mem 100M -D / -o $PWD/%x-%s-%4j -- sh -c '{show}'"
        ),
    )
    .ok();
    let (user, work) = (Alice.name(), fixture.work.display());
    assert_eq!(
        fixture.file("train-batch-0001"),
        format!("1 train {user} 1 100 - - BATCH /var/tmp/jobfence\n{work}")
    );
    let ran = fixture.sh(Alice, &format!("{inherited} jobfence run -- sh -c '{show}'"));
    assert_eq!(ran.ok(), format!("2 sh {user} - - - - - /var/tmp/jobfence\n{work}"));
}

fn the_epilog_is_told_how_the_job_ended() {
    let fixture = Fixture::with_hooks(
        &[(
            "epilog",
            "log $JOBFENCE_STATE $SLURM_JOB_EXIT_CODE $SLURM_JOB_EXIT_CODE2 $(pgrep -cfx 'sleep 6017')",
        )],
        "",
    );
    for job in [
        "-- sh -c 'setsid sleep 6017 & exit 3'",
        "-- sh -c 'kill -USR1 $$'",
        "--mem 16M -- probe hog 100 60000",
        "-t 0.2s sleep 60",
        "no-such-program",
    ] {
        fixture.run(Alice, job);
    }
    assert_eq!(
        fixture.file("log"),
        "FAILED 768 3:0 0\nFAILED 10 0:10 0\nOUT_OF_MEMORY 253 0:125 0\nTIMEOUT 0 0:0 0\nFAILED 32512 127:0 0"
    );
}

fn a_failed_prolog_drains_the_node_and_holds_the_job() {
    let prolog = "[ -e $work/mended ] || { echo checking; echo 'GPU 0: ECC errors' >&2; exit 3; }";
    let mut fixture = Fixture::with_hooks(
        &[
            ("prolog", prolog),
            ("epilog", "log $SLURM_JOB_ID.$SLURM_JOB_RESTART_COUNT $JOBFENCE_STATE"),
        ],
        "",
    );
    let held = fixture.submit(Alice, "-- sh -c 'echo $SLURM_RESTART_COUNT'");
    let drain = fixture.await_node("drained")["drain"].clone();
    assert_has(
        drain.text("/reason"),
        r#"prolog exited with code 3, after saying "checking | GPU 0: ECC errors""#,
    );
    assert_eq!((drain.text("/cause"), drain.number("/job")), ("hook", 1.0));
    assert!(!fixture.work.join("jobfence-1.out").exists());
    fixture.stop_daemon(SIGKILL);
    fixture.start_daemon();
    assert_eq!(fixture.node()["drain"], drain);

    fixture.sh(Root, "jobfence resume").ok();
    let unwilling = fixture.wait(fixture.submit(Alice, "--no-requeue true"));
    unwilling.assert_ended("NODE_FAIL", "ECC errors");
    assert_eq!(unwilling["cause"], "prolog");
    fixture.sh(Root, "touch mended; jobfence resume").ok();
    fixture.run(Bob, "true").0.ok();
    assert_has(
        fixture.show(held).text("/reason"),
        "held until `jobfence release 1`, because the Prolog",
    );
    fixture.sh(Bob, "jobfence release 1").fails(1, "belongs to");
    fixture.sh(Alice, "jobfence release 1").ok();
    fixture.wait(held).assert_ended("COMPLETED", "code 0");
    fixture.sh(Alice, "jobfence release 1").fails(1, "not held");
    assert_eq!(
        (fixture.output(held), fixture.file("log")),
        ("1".into(), "1.0 NODE_FAIL\n2.0 NODE_FAIL\n3.0 COMPLETED\n1.1 COMPLETED".into())
    );
}

fn a_job_is_pending_during_its_prolog_and_a_cancel_waits_for_it() {
    let prolog = "[ $SLURM_JOB_ID != 1 ] || { log waiting; until [ -e $work/go ]; do sleep 0.1; done; log done; }";
    let fixture = Fixture::with_hooks(
        &[("prolog", prolog), ("epilog", "log $SLURM_JOB_ID $JOBFENCE_STATE")],
        "",
    );
    let id = fixture.submit(Alice, "-t 0.1s touch ran");
    until("the Prolog runs", || fixture.file("log") == "waiting");
    fixture.run(Bob, "true").0.ok();
    assert_eq!(
        (fixture.show(id).text("/state"), fixture.show(id).text("/reason")),
        ("PENDING", "the job is starting: its Prolog is running")
    );
    fixture.sh(Alice, "jobfence cancel 1 && touch go").ok();
    fixture.wait(id).assert_ended("CANCELLED", "cancelled by");
    assert_eq!(fixture.file("log"), "waiting\n2 COMPLETED\ndone\n1 CANCELLED");
    assert!(!fixture.work.join("ran").exists() && fixture.node()["state"] == "idle");
}

fn a_failed_epilog_drains_the_node_and_spares_the_verdict() {
    let fixture = Fixture::with_hooks(
        &[("epilog", "printf 'cannot \\033[2Jclean\\n'; sleep 600")],
        "timeout = 3",
    );
    let (ran, report) = fixture.run(Alice, "true");
    report.assert_ended("COMPLETED", "code 0");
    report.assert_within("/usage/elapsed_seconds", 0.0..2.5);
    assert_has(&ran.err, "the node is drained: the Epilog");
    assert_has(
        fixture.node().text("/drain/reason"),
        r#"killed at its 3s timeout, after saying "cannot \u{1b}[2Jclean""#,
    );
    assert_eq!(fixture.node()["state"], "drained");
}

fn nothing_of_a_hook_lingers() {
    let linger = "setsid sleep 600 & log $!";
    let fixture = Fixture::with_hooks(
        &["prolog", "task_prolog", "task_epilog", "epilog", "health_check"]
            .map(|key| (key, linger)),
        "",
    );
    let id = fixture.occupy(Alice, "");
    let alive = || fixture.file("log").lines().map(is_alive).collect::<Vec<_>>();
    assert_eq!(alive(), [false, false, true]);
    let hooks = fixture.cgroup(id).join("../../hooks");
    let hooks = hooks.canonicalize().unwrap();
    fixture.release(id);
    assert_eq!(alive(), [false; 5]);
    assert_eq!(fixture.sh(Root, &format!("find {hooks:?} -mindepth 1 -type d")).ok(), "");
}

fn the_epilog_runs_when_the_supervisor_is_lost() {
    let stall = "log $SLURM_SCRIPT_CONTEXT $JOBFENCE_STATE; rm $work/$SLURM_SCRIPT_CONTEXT || exit 0
        echo $$ $(cut -d' ' -f4 /proc/$PPID/stat) > $work/pids.new; mv $work/pids.new $work/pids; exec sleep 600";
    let fixture = Fixture::with_hooks(&[("prolog", stall), ("epilog", stall)], "");
    let cases = [
        ("prolog_slurmd", "NODE_FAIL", "supervisor died", "prolog_slurmd\nepilog_slurmd NODE_FAIL"),
        (
            "epilog_slurmd",
            "FAILED",
            "code 5",
            "prolog_slurmd\nepilog_slurmd FAILED\nepilog_slurmd FAILED",
        ),
    ];
    for (stage, state, reason, log) in cases {
        fixture.sh(Root, &format!("rm -f pids; : > log; touch {stage}")).ok();
        let id = fixture.submit(Alice, "-- sh -c 'exit 5'");
        until("the hook stalls", || !fixture.file("pids").is_empty());
        let pids: Vec<i64> =
            fixture.file("pids").split(' ').map(|pid| pid.parse().unwrap()).collect();
        kill(pids[1], SIGKILL);
        fixture.wait(id).assert_ended(state, reason);
        assert_eq!((fixture.file("log").as_str(), is_alive(pids[0])), (log, false));
    }
    fixture.sh(Root, ": > log").ok();
    let id = fixture.occupy(Alice, "");
    kill(parent_of(fixture.main_pid(id)), SIGKILL);
    fixture.wait(id).assert_ended("NODE_FAIL", "supervisor died");
    assert_eq!(
        (fixture.file("log"), fixture.node().text("/state")),
        ("prolog_slurmd\nepilog_slurmd NODE_FAIL".into(), "idle")
    );
}

fn a_task_prolog_sets_variables_and_prints() {
    let prolog = "echo \"print hello $FROM_USER $SLURM_TASK_PID\"; echo noise; echo 'export A=\"x y\"' > /dev/stderr
        echo unset FROM_USER; echo export TMPDIR=$TMPDIR/new; printf 'export PATH=%s' $work/own:/usr/bin";
    let fixture = Fixture::with_hooks(&[("task_prolog", prolog)], "");
    fixture.install("work/own/task", "#!/bin/sh\necho $$ \"$A\" ${FROM_USER-unset} $(stat -c %a $TMPDIR) ${SLURM_SCRIPT_CONTEXT-none}");
    let (ran, report) = fixture.run(Alice, "--env FROM_USER=you task");
    let pid = &report["steps"][0]["pid"];
    assert_eq!(
        (ran.err.clone(), ran.ok()),
        (String::new(), format!("hello you {pid}\n{pid} \"x y\" unset 700 none"))
    );
}

fn a_task_prologs_cpu_time_does_not_make_the_job_look_busy() {
    let fixture = Fixture::with_hooks(&[("task_prolog", "probe spin 1 2000")], "");
    let (_, report) = fixture.run(Alice, "-c 1 -- sleep 1");
    let launch = report.number("/usage/launch_cpu_seconds");
    let since = report.number("/usage/cpu_seconds") - launch;
    assert!(launch > 0.1 && (0.0..launch).contains(&since), "{report}");
    let busy = since / report.number("/usage/elapsed_seconds");
    report.assert_within("/efficiency/cpu", busy - 0.001..busy + 0.001);
}

fn a_task_prolog_that_fails_hangs_or_hogs_ends_its_job_only() {
    let fixture = Fixture::with_hooks(
        &[("task_prolog", "echo print kept; echo no licence; eval $DEED")],
        "timeout = 5",
    );
    let (ran, report) = fixture.run(Alice, "--env 'DEED=exit 7' touch ran");
    report.assert_ended(
        "FAILED",
        r#"task_prolog exited with code 7, after saying "print kept | no licence""#,
    );
    assert_eq!((ran.status.code(), ran.out), (Some(7), "kept\n".to_owned()));
    fixture.run(Alice, "--env 'DEED=kill -9 $$' touch ran").0.fails(1, "was killed by SIGKILL");
    fixture
        .run(Alice, "--env 'DEED=sleep 600' touch ran")
        .1
        .assert_ended("FAILED", "at its 5s timeout");
    fixture
        .run(Alice, "--mem 32M --env 'DEED=exec probe hog 200 60000' touch ran")
        .1
        .assert_ended("OUT_OF_MEMORY", "probe (pid");
    assert!(!fixture.work.join("ran").exists() && fixture.node()["state"] == "idle");
}

fn a_task_epilog_runs_however_the_step_ends() {
    let epilog = "echo dropped; echo $(< $TMPDIR/result) $(pgrep -cfx 'sleep 6018') >&2";
    let fixture = Fixture::with_hooks(&[("task_epilog", epilog)], "");
    let (ran, report) =
        fixture.run(Alice, "-- sh -c 'echo done > $TMPDIR/result; sleep 6018 & sleep 0.5'");
    assert!(ran.err.starts_with("done 1\njobfence: sleep (pid"), "{}", ran.err);
    assert_eq!((ran.out.as_str(), report.text("/state")), ("", "COMPLETED"));
    let id = fixture.submit(Alice, "-t 2s --kill-wait 1 -- sh -c 'trap \"\" TERM; echo out; echo half > $TMPDIR/result; sleep 6018'");
    fixture.wait(id).assert_ended("TIMEOUT", "killed 1s after");
    assert_eq!(fixture.output(id), "out\nhalf 0");
    let (ran, report) = fixture.run(
        Alice,
        "--mem 32M --oom-kill-job -- sh -c 'echo some > $TMPDIR/result; exec probe hog 200 60000'",
    );
    report.assert_ended("OUT_OF_MEMORY", "32 MiB");
    assert_has(ran.err, "some 0\n");
}

fn a_task_epilog_buys_leftovers_no_more_than_a_grace() {
    let fixture = Fixture::with_hooks(
        &[("task_epilog", "while kill -0 $(< $TMPDIR/pid); do sleep 0.1; done; log gone")],
        "",
    );
    let leave = "-- sh -c 'sleep 600 & echo $! > $TMPDIR/pid'";
    fixture.run(Alice, &format!("--kill-wait 1 {leave}")).1.assert_ended("COMPLETED", "code 0");
    let id = fixture.submit(Alice, &format!("--kill-wait 600 {leave}"));
    until("its TaskEpilog runs", || fixture.show(id)["state"] == "COMPLETING");
    fixture.sh(Alice, &format!("jobfence cancel {id}")).ok();
    fixture.wait(id).assert_ended("COMPLETED", "code 0");
    assert_eq!(fixture.file("log"), "gone\ngone");
}

fn a_missing_task_prolog_drains_the_node_and_a_users_limit_does_not() {
    let fixture = Fixture::with_hooks(&[("task_prolog", "log $EUID")], "");
    assert_eq!(fixture.run(Alice, "--pids 1 -- sh -c 'sleep 1; true'").1["state"], "FAILED");
    fixture.sh(Root, ": > log; mv ../task_prolog ../away").ok();
    let id = fixture.submit(Alice, "true");
    assert_has(fixture.await_node("drained").text("/drain/reason"), "cannot run the TaskProlog");
    fixture
        .sh(Root, &format!("mv ../away ../task_prolog; jobfence resume; jobfence release {id}"))
        .ok();
    fixture.wait(id).assert_ended("COMPLETED", "code 0");
    assert_eq!(fixture.file("log"), Alice.account().uid.to_string());
}

fn a_task_epilog_that_fails_or_hangs_is_only_noted() {
    let fixture = Fixture::with_hooks(&[("task_epilog", "eval $DEED")], "timeout = 3");
    for (deed, words) in [("exit 9", "exited with code 9"), ("sleep 600", "at its 3s timeout")] {
        let (ran, report) = fixture.run(Alice, &format!("-t 2s --env 'DEED={deed}' true"));
        report.assert_ended("COMPLETED", "code 0");
        assert_has(ran.err, words);
        assert_has(report.text("/notes/0"), "the TaskEpilog of step 0 exited");
    }
    assert_eq!(fixture.node()["state"], "idle");
}

fn a_failing_health_check_drains_the_node_while_it_fails() {
    let check = "log $SLURMD_NODENAME; [ ! -e $work/report ] || { rm $work/report; jobfence drain --reason fans; }; ! cat $work/ailment";
    let mut fixture =
        Fixture::with_hooks(&[("health_check", check)], "health_check_interval = 0.3");
    fixture.run(Alice, "true").0.ok();
    fixture.sh(Root, "echo /data is gone > ailment").ok();
    assert_has(fixture.await_node("drained").text("/drain/reason"), "/data is gone");
    let waiting = fixture.submit(Alice, "true");
    fixture.sh(Root, "rm ailment").ok();
    fixture.wait(waiting).assert_ended("COMPLETED", "code 0");

    // Its own drain is an admin's, and outlasts the cause.
    fixture.sh(Root, "touch report ailment").ok();
    until("both drains stand", || fixture.node()["drains"].as_array().unwrap().len() == 2);
    fixture.sh(Root, "rm ailment").ok();
    until("one stands", || fixture.node()["drains"].as_array().unwrap().len() == 1);
    assert_eq!(fixture.node()["drain"]["reason"], "fans");

    fixture.stop_daemon(SIGTERM);
    fixture.configure("[hooks]\nhealth_check = 'health_check'\nhealth_check_drains = false");
    fixture.sh(Root, "touch ailment").ok();
    fixture.start_daemon();
    fixture.sh(Root, "jobfence resume").ok();
    fixture.run(Alice, "true").0.ok();
}

fn the_notify_hook_hears_each_ending_even_across_a_crash() {
    let notify = "[ ! -e $work/stall ] || { mv $work/stall $work/stalled; exec sleep 600; }
        log $SLURM_JOB_ID $JOBFENCE_STATE $JOBFENCE_MAIL_TYPE $JOBFENCE_MAIL_USER $(grep -o '^{\"id\":[0-9]*'); exit 1";
    let mut fixture = Fixture::with_hooks(&[("notify", notify)], "");
    fixture.sh(Root, "touch stall").ok();
    fixture.run(Alice, "--mail-type fail,end --mail-user a@example.org false");
    until("the hook stalls", || fixture.work.join("stalled").exists());
    fixture
        .sh(
            Root,
            "jobfence drain --reason x; jobfence cancel $(jobfence submit true); jobfence resume",
        )
        .ok();
    fixture.stop_daemon(SIGKILL);
    fixture.start_daemon();
    until("both are told", || fixture.file("log").lines().count() == 2);
    assert_eq!(
        fixture.file("log"),
        "1 FAILED END,FAIL a@example.org {\"id\":1\n2 CANCELLED {\"id\":2"
    );
    assert_eq!(fixture.node()["state"], "idle");
    fixture.sh(Alice, "jobfence submit --mail-user=-oQ/tmp true").fails(1, "not a plain address");
    assert_has(
        Fixture::new().sh(Alice, "jobfence submit --mail-type END true").err,
        "no mail will be sent",
    );
}

fn what_another_user_could_have_written_is_refused() {
    let user = Alice.name();
    let cases = [
        ("chmod g+w hooks/prolog", "hooks/prolog is writable by others"),
        (&format!("chown {user} hooks/prolog"), "hooks/prolog belongs to uid"),
        ("chmod o+w hooks", "hooks is writable by others"),
        ("mv hooks/prolog work; ln -s ../work/prolog hooks", "work is writable by others"),
        (
            &format!(
                "chmod 1777 work; mv hooks real; ln -s ../real work/link; ln -s work/link hooks; chown -h {user} work/link"
            ),
            "link belongs to uid",
        ),
        ("chmod -x hooks/prolog", "not executable"),
        ("rm hooks/prolog", "there is no file"),
        ("chmod 666 config.toml", "config.toml is writable by others"),
        (&format!("chown {user} config.toml"), "config.toml belongs to uid"),
    ];
    for (change, complaint) in cases {
        let fixture = Fixture::without_daemon();
        fixture.install("hooks/prolog", "#!/bin/sh");
        fixture.configure("hooks.prolog = 'hooks/prolog'");
        fixture
            .sh(
                Root,
                &format!("cd ..; {change}; exec timeout 60 jobfence daemon --config config.toml"),
            )
            .fails(1, complaint);
        assert_has(
            fixture.shell(Root, "jobfence doctor --config ../config.toml | grep ^FAIL").run().out,
            complaint,
        );
    }
}

fn a_hook_that_becomes_unsafe_is_not_run() {
    let fixture = Fixture::with_hooks(&[("prolog", "log ran")], "");
    fixture.sh(Root, "chmod o+w ../prolog").ok();
    fixture.run(Alice, "true").1.assert_ended("NODE_FAIL", "writable by others");
    fixture.sh(Root, "chmod o-w ../prolog; sed -i 's/$/\\r/' ../prolog; jobfence resume").ok();
    fixture
        .run(Alice, "true")
        .1
        .assert_ended("NODE_FAIL", "check the #! line, and its line ending");
    assert_eq!(fixture.file("log"), "");
}
