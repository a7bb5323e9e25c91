//! The hooks under `prolog/`. `nvidia-smi` and `sendmail` are stand-ins.

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Report, assert_has, until};

tests![
    the_gpu_gate_names_what_is_wrong,
    the_stager_brings_results_back_after_a_timeout,
    the_efficiency_note_is_written_as_the_user,
    mail_goes_out_for_the_types_asked
];

pub const SMI: &str = r#"#!/bin/sh
cd "${0%/*}/../work"; echo "$*" >> asked
case $* in *--query-gpu=*) cat cards ;; *--query-remapped-rows=*) cat rows ;; esac
"#;

/// With the test's programs first on its path, and these settings changed.
pub fn install(fixture: &Fixture, name: &str, text: &str, changes: &[(&str, &str)]) {
    let mut text =
        text.replace("export PATH=", &format!("export PATH={}:", fixture.beside("bin").display()));
    for (old, new) in changes {
        assert_has(&text, old);
        text = text.replace(old, new);
    }
    fixture.install(name, &text);
}

fn the_gpu_gate_names_what_is_wrong() {
    let mut fixture = Fixture::with_gpus_only("");
    fixture.install("bin/nvidia-smi", SMI);
    install(
        &fixture,
        "gate",
        include_str!("../../prolog/gpu-health"),
        &[("expected_gpus=0", "expected_gpus=2")],
    );
    let check = |fixture: &Fixture, cards: &str, rows: &str| {
        fixture.sh(
            Root,
            &format!("printf '{cards}\\n' > cards; printf '{rows}\\n' > rows; ../gate 2>&1"),
        )
    };
    let healthy = "GPU-a, 40, 0\\nGPU-b, 41, [N/A]";
    let faults = [
        ("GPU-a, 40, 0", "GPU-a, 0, 0", "only 1 of 2 GPUs"),
        ("GPU-a, 40, 0\\nGPU-b, 95, 0", "", "GPU-b is at 95"),
        ("GPU-a, 40, 2", "", "GPU-a has had 2 uncorrectable"),
        ("No devices were found", "", "nvidia-smi says"),
        (healthy, "GPU-a, No, No\\nGPU-b, Yes, No", "GPU-b has a memory row"),
        (healthy, "GPU-a, 0, 1", "GPU-a needs a reset"),
    ];
    for (cards, rows, words) in faults {
        let ran = check(&fixture, cards, rows);
        assert_eq!((ran.status.code(), ran.out.contains(words)), (Some(1), true), "{ran:?}");
    }
    check(&fixture, healthy, "GPU-a, 0, 0\\nGPU-b, [N/A], [N/A]").ok();

    fixture.configure("hooks.prolog = 'gate'");
    fixture.start_daemon();
    fixture.sh(Root, "rm asked cards").ok();
    fixture.run(Alice, "true").0.ok();
    let (_, report) = fixture.run(Alice, "--gpus t4:1 true");
    report.assert_ended("NODE_FAIL", "nvidia-smi failed with status 1");
    assert!(
        fixture
            .file("asked")
            .starts_with(&format!("-i {} ", report.text("/allocation/gpus/0/uuid")))
    );
}

fn the_stager_brings_results_back_after_a_timeout() {
    let mut fixture = Fixture::without_daemon();
    install(&fixture, "stage", include_str!("../../prolog/stage"), &[]);
    fixture.configure("[hooks]\ntask_prolog = 'stage'\ntask_epilog = 'stage'");
    fixture.start_daemon();
    fixture.sh(Alice, "mkdir 'my data'; echo a > 'my data/a'; echo b > ./-b").ok();
    let work = "cd $STAGE_DIR; cat my*/a ./-b > out/sum; echo ready; exec sleep 600";
    let id = fixture.start(
        Alice,
        &format!("--tmp 8M --env 'STAGE_IN=my data:-b' --env STAGE_OUT=results -- sh -c '{work}'"),
    );
    assert_eq!(
        fixture
            .sh(Alice, "jobfence exec 1 -- sh -c 'cat $STAGE_DIR/-b'; jobfence update 1 -t 1s")
            .ok(),
        "b"
    );
    fixture.wait(id).assert_ended("TIMEOUT", "time limit");
    assert_eq!(fixture.file("results/sum"), "a\nb");
    fixture
        .run(Alice, "--env STAGE_IN=missing true")
        .1
        .assert_ended("FAILED", "cannot stat 'missing'");
    fixture
        .run(Alice, "--tmp 4M --env STAGE_OUT=/var/tmp/lost true")
        .1
        .assert_ended("FAILED", "would go with it");
    fixture.sh(Alice, "STAGE_IN=./-b jobfence srun --mem 32 true").fails(1, "set them for sbatch");
    assert_eq!(fixture.run(Alice, "-- sh -c 'echo ${STAGE_DIR-none}'").0.ok(), "none");
}

fn the_efficiency_note_is_written_as_the_user() {
    let mut fixture = Fixture::without_daemon();
    install(&fixture, "note", include_str!("../../prolog/efficiency-note"), &[]);
    fixture.configure("hooks.epilog = 'note'");
    fixture.start_daemon();
    fixture.wait(fixture.submit(Alice, "--mem 400M -t 100s -- probe hog 40 1500"));
    for words in [
        "--- job 1 COMPLETED: probe exited with code 0\nmemory: 4",
        " of 400 MiB (10%)",
        " of 100 s (",
        "Next time, --mem 8",
    ] {
        assert_has(fixture.output(1), words);
    }
    fixture.sh(Root, "echo kept > ../secret").ok();
    fixture
        .wait(fixture.submit(Alice, "-o out -- ln -sf ../secret out"))
        .assert_ended("COMPLETED", "code 0");
    assert_eq!(
        (fixture.file("../secret").as_str(), fixture.node().text("/state")),
        ("kept", "idle")
    );
}

fn mail_goes_out_for_the_types_asked() {
    let mut fixture = Fixture::without_daemon();
    fixture
        .install("bin/sendmail", "#!/bin/sh\n{ echo \"$*\"; cat; } >> \"${0%/*}/../work/outbox\"");
    install(&fixture, "mail", include_str!("../../prolog/mail"), &[]);
    fixture.configure("hooks.notify = 'mail'");
    fixture.start_daemon();
    for job in [
        "false",
        "--mail-type FAIL true",
        "--mail-type TIME_LIMIT_50 -t 0.1s sleep 60",
        "--mail-type FAIL --mail-user a@x.org,b -J '$(id)' false",
    ] {
        fixture.run(Alice, job);
    }
    until("a mail is sent", || fixture.file("outbox").contains("exited with code 1"));
    assert!(
        fixture
            .file("outbox")
            .starts_with("-i -odi -- a@x.org b\nTo: a@x.org,b\nSubject: Job 4 on ")
    );
    assert_has(fixture.file("outbox"), "\n\n$(id) ended after");
}
