//! What becomes of the processes that outlive a command.

use crate::harness::User::Alice;
use crate::harness::{Fixture, Report, assert_has};

tests![a_logs_writer_drains_its_pipe, the_user_is_told_what_was_killed];

fn a_logs_writer_drains_its_pipe() {
    let fixture = Fixture::with_links("");
    // The writer starts late, and gzip writes nothing while `sleep 600` holds its pipe open.
    let writers = ["exec > >(sleep 0.3; gzip > log.gz)", "exec > >(gzip > log.gz); sleep 600 &"];
    for writer in writers {
        let script = format!("#!/bin/bash\n{writer}\nseq 9999\necho final\n");
        fixture.install("bin/job", &script);
        for line in ["jobfence run job", "sbatch -W ../bin/job", "sbatch -W --wrap 'srun job'"] {
            fixture.sh(Alice, &format!("rm -f log.gz; {line}")).ok();
            let last = fixture.sh(Alice, "zcat log.gz | tail -n 2").ok();
            assert_eq!(last, "9999\nfinal", "{writer}: {line}");
        }
    }
}

fn the_user_is_told_what_was_killed() {
    let fixture = Fixture::with_links("");
    fixture.install("bin/job", "#!/bin/sh\nnohup sleep 600 &\n");
    let told = |text: &str| {
        assert_has(text, "jobfence: sleep (pid ");
        assert_has(text, "outlived the command, and had to be killed");
    };
    let (ran, report) = fixture.run(Alice, "job");
    report.assert_ended("COMPLETED", "code 0");
    told(&ran.err);
    assert_has(report["notes"].to_string(), "outlived the command");
    for line in ["sbatch -W -o out ../bin/job", "sbatch -W -o out --wrap 'srun job'"] {
        fixture.sh(Alice, line).ok();
        told(&fixture.file("out"));
    }
    assert_eq!(fixture.run(Alice, "-- sh -c 'sleep 0.2 &'").0.err, "");
}
