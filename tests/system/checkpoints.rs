//! The warning that a job gets before the site ends it, and what a terminal is told.

use crate::harness::User::{Alice, Bob};
use crate::harness::{Fixture, Report, RunExt, Screen, assert_has, until};

tests![
    a_job_is_warned_before_preemption_and_keeps_its_place,
    the_site_bounds_the_warnings_lead,
    the_warning_spares_shells_and_is_not_waited_for_if_nobody_gets_it,
    a_job_is_warned_before_idle_reclaim,
    a_shell_is_told_of_its_time_limit,
];

const PARTITIONS: &str = "[queue.partitions]\nmain.preempts = ['spare']\nspare = {}";

fn a_job_is_warned_before_preemption_and_keeps_its_place() {
    let fixture = Fixture::with_links(PARTITIONS);
    // Neither a clean exit nor a requeue after the warning may look like anything but a preemption.
    for (answer, id) in [("exit 0", 1), ("scontrol requeue $SLURM_JOB_ID", 4)] {
        let script = format!(
            "[ $SLURM_RESTART_COUNT ] && exit; trap \"sleep 1; echo saved; {answer}\" USR1; echo ready; sleep 600 & wait; wait"
        );
        fixture.start(Bob, &format!("--exclusive -p spare --signal USR1@100 -- sh -c '{script}'"));
        let later = fixture.submit(Bob, "--exclusive -p spare -- true");
        fixture.run(Alice, "--exclusive -- true").0.ok();
        let (job, later) = (fixture.wait(id), fixture.wait(later));
        assert_eq!(
            [job.text("/state"), fixture.show(id).text("/attempts/0/state")],
            ["COMPLETED", "PREEMPTED"]
        );
        assert!(job.text("/started_at") < later.text("/started_at"));
        assert_has(fixture.output(id), "saved");
    }
}

fn the_site_bounds_the_warnings_lead() {
    let fixture = Fixture::with_config(&format!("jobs.max_signal_lead = '2s'\n{PARTITIONS}"));
    let script = "trap \"echo warned\" USR1; trap \"echo ended; exit\" TERM; echo ready; while :; do sleep 600 & wait; done";
    let id = fixture.start(
        Bob,
        &format!("--exclusive -p spare --no-requeue --signal USR1@3600 -- sh -c '{script}'"),
    );
    fixture.run(Alice, "--exclusive -- true").0.ok();
    let job = fixture.wait(id);
    job.assert_ended("PREEMPTED", "preempted by job 2");
    assert!(job.number("/usage/elapsed_seconds") >= 2.0);
    let output = fixture.output(id);
    assert_has(&output, "gets SIGTERM after 2s");
    assert_eq!(
        Vec::from_iter(output.lines().filter(|line| !line.contains(' '))),
        ["ready", "warned", "ended"]
    );
}

fn the_warning_spares_shells_and_is_not_waited_for_if_nobody_gets_it() {
    let fixture = Fixture::with_links(PARTITIONS);
    let options = "--exclusive -p spare --signal USR1@100";
    let step = "trap 'sleep 1; touch saved; exit' USR1; touch ready; sleep 600 & wait";
    fixture.shell(Bob, "cat > step.sh").feed(step.as_bytes()).ok();
    let _allocation = fixture.spawn(Bob, &format!("salloc {options} sh -c 'srun sh step.sh; :'"));
    until("the step runs", || fixture.work.join("ready").exists());
    fixture.run(Alice, "--exclusive -- true").0.ok();
    assert!(fixture.work.join("saved").exists());

    fixture.sh(Bob, &format!("sbatch --no-requeue {options} --wrap 'echo ready; sleep 600'")).ok();
    until("the script runs", || fixture.file("slurm-3.out") == "ready");
    fixture.run(Alice, "--exclusive -- true").0.ok();
    assert!(!fixture.file("slurm-3.out").contains("--signal"));
}

fn a_job_is_warned_before_idle_reclaim() {
    let fixture = Fixture::with_config("[idle]\nafter = '1s'\ngrace = '1s'");
    let script = "trap \"timeout 2 yes > /dev/null; echo saved; exit 0\" USR1; sleep 600 & wait";
    let id = fixture.submit(Alice, &format!("--signal USR1@100 -- sh -c '{script}'"));
    fixture.wait(id).assert_ended("CANCELLED", "ended as idle");
    until("it has saved", || fixture.output(id).contains("saved"));
}

fn a_shell_is_told_of_its_time_limit() {
    let fixture = Fixture::new();
    let mut screen = Screen::open(&fixture);
    screen.press(
        "jobfence run -t 5s --kill-wait 2s -- bash --norc\n",
        "jobfence: job 1 reaches its 5s time limit in 1s",
    );
    screen.press("", "jobfence: the job reached its time limit; what still runs in 2s is killed");
    screen.press("", "job 1 TIMEOUT");
}
