//! Daily work on one machine: allocations, ports, features, nested jobs and fair turns.

use std::net::TcpListener;

use nix::sys::signal::Signal;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, Screen, assert_has, until};

tests![
    salloc_runs_steps_in_its_allocation,
    sstat_shows_running_steps,
    a_constraint_is_met_or_refused,
    no_port_is_given_twice,
    a_job_does_not_wait_for_its_own_parent,
    the_user_who_has_used_less_goes_first,
    list_says_why_a_job_waits_and_when_it_should_start,
];

const SMALL: &str = "--cpus 0.5 --mem 32M";

fn salloc_runs_steps_in_its_allocation() {
    let fixture = Fixture::with_links("");
    let ran = fixture.sh(Alice, "salloc -n2 --mem 64M sh -c 'srun printenv SLURM_STEP_ID; exit 3'");
    assert_eq!(ran.out, "0\n0\n");
    ran.fails(3, "salloc: Granted job allocation 1\nsalloc: Relinquishing job allocation 1\n");
    assert_eq!(fixture.sh(Alice, "sacct -nP -j 1 -o JobID").ok(), "1\n1.interactive\n1.0");

    fixture
        .sh(Alice, "SALLOC_MEM_PER_NODE=64 salloc --no-shell --exclusive")
        .fails(0, "Granted job allocation 2");
    assert_eq!(fixture.sh(Alice, "srun --jobid 2 printenv SLURM_MEM_PER_NODE").ok(), "64");
    fixture.sh(Bob, "salloc -I true").fails(143, "was to start now, and cannot");
    let mut waiting = fixture.spawn(Bob, "salloc --no-shell 2>&1");
    assert_has(waiting.line(), "Pending job allocation 4");
    waiting.signal(Signal::SIGINT);
    assert!(!waiting.wait().success() && fixture.show(4)["state"] == "CANCELLED");
    fixture.sh(Alice, "scancel 2; jobfence wait 2").fails(143, "");

    let mut screen = Screen::open(&fixture);
    screen.press("PS1='inner$?> ' SHELL=/bin/sh salloc\n", "inner0> ");
    screen.press("echo $SLURM_JOB_NAME-$SLURM_JOB_ID\n", "interactive-5\r\ninner0> ");
    screen.press("exit\n", "Relinquishing job allocation 5");
}

fn sstat_shows_running_steps() {
    let fixture = Fixture::with_links("");
    fixture.sh(Alice, "sbatch --mem 256M --wrap 'srun true; srun probe hog 48 600000'").ok();
    let peak_kib =
        |fields: String| fields.strip_prefix("1.1|")?.strip_suffix("K\n")?.parse::<u64>().ok();
    until("it is measured", || {
        peak_kib(fixture.sh(Alice, "sstat -nP --noconvert -o JobID,MaxRSS 1").out) >= Some(48 << 10)
    });
    assert_eq!(fixture.sh(Alice, "sstat -anP -o JobID,NTasks -j 1").ok(), "1.batch|1\n1.1|1");
    let pid = fixture.show(1)["steps"][2]["pid"].to_string();
    assert_has(fixture.sh(Alice, "sstat -iP -j 1.1").ok(), &pid);
    fixture.sh(Alice, "sstat -j 1.0").fails(1, "no steps running for job 1.0");
    fixture.sh(Bob, "sstat -j 1").fails(1, "belongs to");
}

fn a_constraint_is_met_or_refused() {
    let fixture = Fixture::with_links("node.features = ['a100', 'nvlink']");
    fixture
        .sh(Alice, "sbatch -H -C '(h100|a100)&nvlink' --wrap true && jobfence run -C a100 true")
        .ok();
    assert_eq!(
        fixture.sh(Alice, "squeue -ho %f; sinfo -ho %f").ok(),
        "(h100|a100)&nvlink\na100,nvlink"
    );
    for command in
        ["sbatch -C h100 --wrap true", "srun -C h100 true", "jobfence submit -C h100 true"]
    {
        fixture.sh(Alice, command).fails(1, "h100 is not met; this node has a100, nvlink");
    }
    fixture.sh(Alice, "sbatch -C 'a100&' --wrap true").fails(1, "is not a constraint");
}

fn no_port_is_given_twice() {
    let mut fixture = Fixture::with_links("jobs.ports = '24100-24103'");
    let taken = TcpListener::bind("127.0.0.1:24102").unwrap();
    let first = fixture.occupy(Alice, &format!("{SMALL} --ports 2"));
    assert_eq!(fixture.show(first)["ports"].to_string(), "[24103,24100]");
    assert_has(
        fixture.sh(Alice, "jobfence show 1").ok(),
        "ssh -N -L 24103:localhost:24103 -L 24100:localhost:24100 ",
    );
    fixture.stop_daemon(Signal::SIGKILL);
    fixture.start_daemon();
    let print = "sh -c 'echo $JOBFENCE_PORT $MASTER_PORT $JOBFENCE_PORTS'";
    for (start, expected) in [
        ("jobfence exec 1 --", "24103 24103 24103,24100"),
        ("srun --mem 32M --port", "24101 24101 24101"),
        ("MASTER_PORT=7 jobfence run --mem 32M --port --", "24101 7 24101"),
        // A job's ports are not its children's.
        ("jobfence exec 1 -- jobfence run --mem 32M --port --", "24101 24101 24101"),
        ("jobfence exec 1 -- jobfence run --mem 32M --", ""),
    ] {
        assert_eq!(fixture.sh(Alice, &format!("{start} {print}")).ok(), expected, "{start}");
    }
    let waiting = fixture.submit(Bob, &format!("{SMALL} --ports 2 -- true"));
    until("it says why", || {
        fixture.show(waiting).text("/reason").contains("jobs.ports has 2 free")
    });
    drop(taken);
    fixture.wait(waiting).assert_ended("COMPLETED", "code 0");
    fixture.release(first);
    fixture.sh(Alice, "jobfence submit --ports 5 true").fails(1, "has only 4");
    fixture.sh(Alice, "jobfence submit --port 8888 -- true").fails(1, "takes no number");
}

fn a_job_does_not_wait_for_its_own_parent() {
    let fixture = Fixture::with_links("queue.licenses.one = 1");
    let nested = |outer: &str, inner: &str| {
        fixture.sh(Alice, &format!("jobfence run {outer} -- {inner} true"))
    };
    nested("--exclusive", "jobfence run")
        .fails(125, "inside job 1, which holds what a new job would need");
    nested("--exclusive", "sbatch --wait --wrap").fails(1, "use `srun`");
    nested("--exclusive", "srun").ok();
    nested(SMALL, &format!("jobfence run {SMALL}")).ok();
    let grandchild = format!("jobfence run {SMALL} -- jobfence run {SMALL} -L one");
    nested(&format!("{SMALL} -L one"), &grandchild).fails(125, "could never start");
}

fn the_user_who_has_used_less_goes_first() {
    for (rules, is_fair) in [("[queue.fair_share]", true), ("", false)] {
        let mut fixture = Fixture::with_config(rules);
        fixture.run(Alice, "--exclusive -- sleep 1").0.ok();
        let busy = fixture.occupy(Root, "--exclusive");
        fixture.submit(Alice, "--exclusive --array 1-3 -- sh -c 'echo sweep >> order'");
        let single = fixture.submit(Bob, "--exclusive -- sh -c 'echo single >> order'");
        fixture.sh(Root, "touch order; chmod 666 order").ok();
        // The use is read back from the journal.
        fixture.stop_daemon(Signal::SIGKILL);
        fixture.start_daemon();
        let reason = if is_fair { "whose user has lately used less" } else { "behind job" };
        until("it says why", || fixture.sh(Bob, "jobfence list --tasks").ok().contains(reason));
        fixture.release(busy);
        fixture.sh(Root, &format!("jobfence wait 3 {single}")).ok();
        assert_eq!(
            fixture.file("order").lines().position(|line| line == "single"),
            Some(if is_fair { 0 } else { 3 })
        );
    }
}

fn list_says_why_a_job_waits_and_when_it_should_start() {
    let fixture = Fixture::new();
    fixture.occupy(Alice, "--exclusive -t 2h");
    for options in ["-t 1h", "-t 30m --array 0-1", "", "-t 1m"] {
        fixture.submit(Bob, &format!("--exclusive {options} -- true"));
    }
    let details = || {
        fixture
            .sh(Bob, "jobfence list | sed -n 's/.* true  *//p' | sed 's/for .*;/for room;/'")
            .ok()
    };
    until("the queue has had its pass", || details().contains("for room"));
    let expected = [
        "waits for room; should start in 2h",
        "2 PENDING; the next: waits its turn behind job 2; should start in 3h",
        "waits its turn behind job 2; should start in 4h",
        // The job before it has no time limit.
        "waits its turn behind job 2",
    ];
    // A slow machine may be a minute further.
    assert_eq!(
        details().replace("1h59m", "2h").replace("2h59m", "3h").replace("3h59m", "4h"),
        expected.join("\n")
    );
}
