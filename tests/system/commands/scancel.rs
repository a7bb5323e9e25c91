//! `scancel`.

use serde_json::Value;

use super::queue_fixture::{QueueFixture, SMALL};
use crate::harness::{Report, RunExt, User, until};

tests![
    cancels_only_what_is_meant,
    signals_steps_the_shell_or_all,
    finishes_when_it_ends_its_own_job,
    scripts_signal_themselves_as_under_slurm
];

fn cancels_only_what_is_meant() {
    let queue_fixture = QueueFixture::new();
    queue_fixture.running("-J keep");
    queue_fixture.held("-J keep");
    queue_fixture.held("-p shortpartition");
    queue_fixture.submit(User::Bob, "--hold -J keep -- true");
    queue_fixture.held("--array 1-6");
    let left = |line: &str, ids| {
        queue_fixture.prints(&format!("{line} && squeue -ho %i -S i | xargs"), &[ids])
    };

    queue_fixture.refuses("scancel", "No job identification provided");
    queue_fixture.refuses("scancel --me -n ''", "--name is empty; nothing was cancelled");
    queue_fixture.refuses("scancel --me -R x", "nothing was cancelled");
    queue_fixture.refuses("scancel 1 x", "Invalid job id: x");
    let denied = "scancel: error: Kill job error on job id 4: Access/permission denied";
    queue_fixture.sh(User::Alice, "scancel 4 5_6").fails(210, denied);
    left("scancel 99 5_6", "1 2 3 4 5_[1-5]");
    left("scancel '5_[1,3-4]'", "1 2 3 4 5_[2,5]");
    left("scancel -n other 1", "1 2 3 4 5_[2,5]");
    left("scancel --me -n keep -t PD", "1 3 4 5_[2,5]");
    left("echo n | scancel -i 3 > /dev/null", "1 3 4 5_[2,5]");
    left("scancel -p shortpartition", "1 4 5_[2,5]");
    queue_fixture.prints(
        "scancel -v 5 2>&1",
        &["scancel: Terminating job 5_2", "scancel: Terminating job 5_5"],
    );
    queue_fixture.prints_for(User::Root, &format!("scancel -u {}", User::Alice.name()), &[]);
    queue_fixture.wait(1);
    queue_fixture.prints("sacct -nXP -o state -j 1,4", &["CANCELLED by 0", "PENDING"]);
    queue_fixture.refuses("scancel -s USR1 1", "Invalid job id specified");
    queue_fixture.prints("scancel -Q -s USR1 1", &[]);
}

fn signals_steps_the_shell_or_all() {
    let queue_fixture = QueueFixture::new();
    let listener = "#!/bin/bash
        for signal in USR1 USR2 HUP; do trap \"echo $1 $signal >> heard\" $signal; done
        echo $1 >> listening; while :; do sleep 600 & wait; done";
    queue_fixture.install("bin/listen", listener);
    queue_fixture.install("job.sh", "#!/bin/bash\nexec listen shell\n");
    queue_fixture.submit(
        User::Alice,
        &format!("{SMALL} --script {}", queue_fixture.beside("job.sh").display()),
    );
    until("the shell listens", || queue_fixture.file("listening") == "shell");
    let mut step = queue_fixture.shell(User::Alice, "jobfence exec 1 -- listen step").background();
    until("the step listens", || queue_fixture.file("listening") == "shell\nstep");

    let cases = [
        ("-s USR1", "step USR1"),
        ("-b -s USR2", "shell USR2"),
        ("-f --signal HUP", "shell HUP step HUP"),
    ];
    for (options, heard) in cases {
        queue_fixture.prints(&format!(": > heard; scancel 1 {options}"), &[]);
        until(heard, || queue_fixture.sh(User::Alice, "sort heard | xargs").ok() == heard);
    }
    queue_fixture.prints("squeue -hs -o '%i %j'", &["1.0 listen", "1.batch batch"]);
    queue_fixture.refuses("scancel 1.5", "Invalid job step specified");
    queue_fixture.prints("scancel 1.0", &[]);
    step.wait();
    queue_fixture
        .prints("sacct -nbP -j 1", &["1|RUNNING|0:0", "1.batch|RUNNING|0:0", "1.0|CANCELLED|0:9"]);
}

fn finishes_when_it_ends_its_own_job() {
    let queue_fixture = QueueFixture::new();
    let script = "trap : TERM USR1; for how in \"-f -s USR1\" \"\"; do
        scancel $how $JOBFENCE_JOB_ID; echo $?; done";
    let id = queue_fixture.ended("", script);
    assert_eq!(
        (&*queue_fixture.output(id), &queue_fixture.show(id)["state"]),
        ("0\n0", &"CANCELLED".into())
    );
}

fn scripts_signal_themselves_as_under_slurm() {
    let queue_fixture = QueueFixture::new();
    let expected: Value = include_str!("../../cases/sbatch/expected.json").parse().unwrap();
    let cases = [
        ("signal-batch-trap", include_str!("../../cases/sbatch/signal-batch-trap.sbatch")),
        ("signal-cancel", include_str!("../../cases/sbatch/signal-cancel.sbatch")),
    ];
    for (name, script) in cases {
        let mut sbatch =
            queue_fixture.shell(User::Alice, "sbatch --parsable --mem 100 -o out -e err");
        let id = sbatch.feed(script.as_bytes()).ok().parse().unwrap();
        queue_fixture.wait(id);
        let expected = &expected[name];
        assert_eq!(
            queue_fixture.ending(id),
            format!("{} {}", expected.text("/state"), expected.text("/exit_code"))
        );
        assert_eq!(queue_fixture.file("out"), expected.text("/stdout").trim_end());
    }
}
