//! What a job starts with, and what happens when it cannot start.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, assert_has, read, until};

tests![
    a_job_inherits_nothing_of_the_daemon,
    a_job_has_its_submitters_umask_limits_and_variables,
    root_runs_a_job_as_another_user,
    output_files_are_opened_as_the_user,
    output_follows_patterns_and_modes,
    each_failed_launch_says_why,
    a_launch_that_hangs_delays_nobody_and_can_be_cancelled,
    a_hung_name_service_holds_up_nothing_else,
    odd_bytes_stay_as_they_are,
    a_script_is_copied_at_submission,
    logs_follow_a_job_from_the_queue_to_its_end,
];

fn a_job_inherits_nothing_of_the_daemon() {
    let mut fixture = Fixture::without_daemon();
    fixture.start_daemon_after(
        "trap '' HUP USR1 RTMIN; exec 7</dev/null; export DAEMON_SECRET=1; echo 300 >/proc/self/oom_score_adj
         wrapper='setpriv --inh-caps +kill --ambient-caps +kill'",
    );
    for user in [Alice, Root] {
        let status = fixture.sh(user, "jobfence run -- cat /proc/self/status").ok();
        for field in ["SigBlk", "SigIgn", "CapInh", "CapPrm", "CapEff", "CapAmb"] {
            assert_has(&status, &format!("{field}:\t0000000000000000"));
        }
        assert_has(&status, &format!("Uid:\t{0}\t{0}\t{0}\t{0}", user.account().uid));
        assert_has(&status, "NoNewPrivs:\t0");
        let rest = fixture.sh(user, "jobfence run -- sh -c 'ls /proc/$$/fd; cat /proc/$$/oom_score_adj; echo x$DAEMON_SECRET'");
        // What the tests' own caller left open reaches the job through `run`.
        let clients = fixture.sh(user, "sh -c 'ls /proc/$$/fd; true'").ok();
        assert_eq!(rest.ok(), format!("{clients}\n0\nx"));
    }
    fixture
        .run(Root, "--share-signals -- sh -c 'kill -USR1 $PPID && sleep 0.2'")
        .1
        .assert_ended("COMPLETED", "code 0");
}

fn a_job_has_its_submitters_umask_limits_and_variables() {
    let fixture = Fixture::new();
    let inside = "bash -c 'umask; ulimit -Sl; ulimit -Sn; echo $A $B $JOBFENCE_JOB_ID $PWD'";
    let ran = fixture.sh(Alice, &format!("umask 027; ulimit -Sl 48; ulimit -Sn 333; A=1 jobfence run --env B=2 -D /usr -- {inside}"));
    assert_eq!(ran.ok(), "0027\n48\n333\n1 2 1 /usr");
    let ran =
        fixture.sh(Alice, "A=1 B=2 jobfence run --export B,C=3 -- sh -c 'echo $A,$B,$C,$USER'");
    assert_eq!(ran.ok(), format!(",2,3,{}", Alice.name()));
    let beyond = r#"echo '{"rlimits": {"nofile": null}}' | jobfence submit --spec - -- true"#;
    fixture.sh(Alice, beyond).fails(0, "the nofile limit is cut to");
}

fn root_runs_a_job_as_another_user() {
    let fixture = Fixture::new();
    let alice = Alice.account();
    let ran = fixture.sh(
        Root,
        &format!("HOME=/root jobfence run --user {} -- sh -c 'id; echo $HOME'", alice.name),
    );
    assert_eq!(
        ran.ok(),
        format!(
            "{}\n{}",
            fixture.sh(Root, &format!("id {}", alice.name)).ok(),
            alice.dir.display()
        )
    );
    fixture.sh(Bob, "jobfence run --user root -- true").fails(125, "only root may run a job as");
    fixture.sh(Root, "jobfence run --user no-such-user -- true").fails(125, "there is no user");
}

fn output_files_are_opened_as_the_user() {
    let fixture = Fixture::new();
    fixture.sh(Root, "umask 077; echo precious > roots").ok();
    fixture.sh(Alice, "ln -s roots link").ok();
    let id = fixture.submit(Alice, "-o link -- echo overwritten");
    fixture.wait(id).assert_ended("FAILED", "link: Permission denied");
    assert_eq!(fixture.file("roots"), "precious");
    fixture.sh(Root, &format!("jobfence logs {id}")).fails(1, "Permission denied");

    let id = fixture.submit(Alice, "-- true");
    assert_eq!(
        fs::metadata(fixture.wait(id).text("/output")).unwrap().uid(),
        Alice.account().uid.as_raw()
    );
}

fn output_follows_patterns_and_modes() {
    let fixture = Fixture::new();
    let both = "sh -c 'cat; echo err >&2'";
    fixture
        .sh(
            Alice,
            &format!(
                "echo in > input; jobfence submit -W -J n -i input -o new/%x-%3j -e err -- {both}"
            ),
        )
        .ok();
    assert_eq!((fixture.file("new/n-001"), fixture.file("err")), ("in".into(), "err".into()));
    fixture
        .sh(Alice, &format!("jobfence submit -W -i input -o err --open-mode append -- {both}"))
        .ok();
    assert_eq!(fixture.file("err"), "err\nin\nerr");
    fixture.sh(Alice, "jobfence submit -W -o err -- echo fresh").ok();
    assert_eq!(fixture.file("err"), "fresh");
}

fn each_failed_launch_says_why() {
    let fixture = Fixture::new();
    fixture.sh(Root, "touch plain; printf '#!/bin/sh\\r\\n' > dos; echo 'echo bare' > bare; chmod +x dos bare; mkdir -m 700 closed").ok();
    let cases = [
        ("-- no-such-program", 127, "cannot run no-such-program: command not found"),
        ("-- ./plain", 126, "cannot run ./plain: Permission denied"),
        ("-- ./dos", 126, "its interpreter does not exist"),
        ("-D closed -- true", 1, "cannot enter the working directory"),
        ("-i missing -- true", 1, "cannot open the input file missing: No such file"),
    ];
    for (args, code, reason) in cases {
        let (ran, report) = fixture.run(Alice, args);
        report.assert_ended("FAILED", reason);
        ran.fails(code, reason);
    }
    assert_eq!(fixture.run(Alice, "./bare").0.ok(), "bare");
}

fn a_launch_that_hangs_delays_nobody_and_can_be_cancelled() {
    let fixture = Fixture::new();
    fixture.sh(Alice, "mkfifo unread").ok();
    let stuck = fixture.submit(Alice, "--cpus 0.5 -o unread -- true");
    fixture.run(Bob, "true").0.ok();
    assert_eq!(fixture.show(stuck)["steps"][0]["reason"], "the step is starting");
    fixture.sh(Alice, &format!("jobfence cancel {stuck}")).ok();
    fixture.wait(stuck).assert_ended("CANCELLED", "cancelled by");
}

fn a_hung_name_service_holds_up_nothing_else() {
    let mut fixture = Fixture::without_daemon();
    // For the daemon alone, the user database is a FIFO that nobody writes to.
    fs::write(
        fixture.work.join("hang"),
        "mkfifo fifo && mount --bind fifo /etc/passwd && exec \"$@\"",
    )
    .unwrap();
    fixture.start_daemon_after("wrapper='unshare --mount --propagation private sh hang'");
    let mut stuck = fixture.spawn(Alice, "submit true 2>&1");
    assert_eq!(fixture.node()["state"], "idle");
    assert!(!stuck.has_exited());
    assert_has(stuck.line(), "cannot look up the user: the name service gave no answer in 10s");
    assert_eq!(fixture.sh(Alice, "jobfence list --all --json").ok(), "[]");
}

fn odd_bytes_stay_as_they_are() {
    let fixture = Fixture::new();
    let line = r#"odd=$'caf\xe9 $(id) \' "\n%j'; mkdir "$odd"; cd "$odd"
                  V=$odd jobfence run -- bash -c '[[ $1 = "$V" && $PWD = */"$V" ]] && printf %q "$1"' - "$odd""#;
    assert_eq!(fixture.sh(Alice, line).ok(), r#"$'caf\351 $(id) \' "\n%j'"#);
    let hostile = r#"cp "$(type -P true)" $'a\e[2J\nb'; jobfence run -- ./a*b; jobfence list -a; jobfence show 2"#;
    let shown = fixture.sh(Alice, hostile).ok();
    assert_has(&shown, r"a\u{1b}[2J\nb");
    assert!(!shown.contains('\x1b') && !fixture.log().contains('\x1b'));
}

fn a_script_is_copied_at_submission() {
    let fixture = Fixture::new();
    fs::write(fixture.work.join("job.sh"), "\u{feff}#!/bin/sh\r\necho first \"$1\"\r\n").unwrap();
    fixture.sh(Root, "jobfence drain --reason wait").ok();
    let id = fixture.submit(Alice, "--script job.sh -- 'an argument'");
    fixture.sh(Root, "rm job.sh; jobfence resume").ok();
    fixture.wait(id).assert_ended("COMPLETED", "job.sh exited with code 0");
    assert_eq!(fixture.output(id), "first an argument");
}

fn logs_follow_a_job_from_the_queue_to_its_end() {
    let fixture = Fixture::new();
    let blocker = fixture.occupy(Bob, "--exclusive");
    fixture.sh(Alice, "echo stale > out; mkfifo gate").ok();
    let id = fixture.submit(Alice, "-o out -- sh -c 'echo one; read x < gate; echo two'");
    fixture.sh(Alice, &format!("jobfence logs {id}")).fails(1, "has not started");
    let mut logs = fixture.spawn(Root, &format!("logs -f {id}"));
    until("logs is following", || read(format!("/proc/{}/comm", logs.pid())) == "jobfence");
    fixture.release(blocker);
    assert_eq!(logs.line(), "one");
    fixture.sh(Alice, "echo > gate").ok();
    assert_eq!((logs.line(), logs.next_line()), ("two".to_owned(), None));
    assert!(logs.wait().success());
}
