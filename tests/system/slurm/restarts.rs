//! Either side may die under running jobs.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::{
    Cluster, Layout, Report, RunExt, full_or_short, is_alive, until, until_shown,
};

tests![
    jobs_and_steps_outlive_the_daemon,
    a_script_loses_no_step_to_a_restart,
    a_launch_rides_out_a_restart_of_munged,
    endings_wait_for_the_controller_through_restarts_of_both,
    no_job_is_lost_or_repeated_through_many_crashes,
    a_job_is_cancelled_while_the_journal_cannot_be_written,
    a_backup_controller_takes_over,
    a_job_that_the_controller_has_forgotten_is_killed,
];

const EPILOG: [(&str, &str); 1] = [("Epilog", "log $SLURM_JOB_ID")];

fn jobs_and_steps_outlive_the_daemon() {
    let mut cluster = Cluster::with(&Layout { hooks: &EPILOG, ..Layout::default() });
    let ends_meanwhile = cluster.occupy("alice", "", "", "echo done; exit 3");
    let runs_on = cluster.occupy("bob", "", "", "srun echo later");
    let mut srun = cluster
        .enter("alice", "exec srun sh -c 'echo up; read x; echo $x; exit 4' 2> /dev/null")
        .background();
    assert_eq!(srun.line(), "up");
    cluster.crash_between_requests("n1");

    // srun needs no daemon for its streams, nor to hear of the exit.
    srun.send("still here");
    assert_eq!((srun.line(), srun.wait().code()), ("still here".to_owned(), Some(4)));
    cluster.fixture.open_gate(ends_meanwhile);
    cluster.await_output(ends_meanwhile, "done");
    cluster.start_node("n1");
    assert_eq!([cluster.ending(ends_meanwhile), cluster.ending(3)], ["FAILED 3:0", "FAILED 4:0"]);
    cluster.fixture.open_gate(runs_on);
    cluster.assert_completes(runs_on, "ready\nlater");
    assert_eq!(cluster.root("sort log | xargs"), "1 2 3");
}

fn a_launch_rides_out_a_restart_of_munged() {
    // The node has a munged of its own, with the same key, so that only it is without one.
    let munged = "munged -F -f --socket /run/munge/own --pid-file /run/munge/own.pid --seed-file /run/munge/own.seed";
    let mut cluster = Cluster::with(&Layout { absent: &["n1"], ..Layout::default() });
    cluster.start("own-munged", "munge", munged);
    cluster.root(
        "{ cat /etc/slurm/slurm.conf; echo AuthInfo=socket=/run/munge/own; } > /etc/slurm/own.conf",
    );
    let arguments = cluster.node_arguments("n1");
    cluster.start(
        "n1",
        "root",
        &format!("env SLURM_CONF=/etc/slurm/own.conf jobfence daemon {arguments}"),
    );
    cluster.await_node("n1", "idle");
    let id = cluster.occupy("alice", "", "", "");

    cluster.stop("own-munged", SIGTERM);
    let mut srun = cluster
        .enter("alice", &format!("exec srun -v --jobid {id} --overlap echo ran 2>&1"))
        .background();
    while !srun.line().contains("launching StepId") {}
    // Long enough for a node that tries once to have answered.
    std::thread::sleep(std::time::Duration::from_millis(500));
    cluster.start("own-munged", "munge", munged);
    assert!(srun.wait().success(), "{}", cluster.log("n1"));
    cluster.fixture.open_gate(id);
    cluster.assert_completes(id, "ready");
}

fn a_script_loses_no_step_to_a_restart() {
    let mut cluster = Cluster::new();
    // With several at once, some launch is under way whenever the daemon is stopped.
    let script = "for lane in 1 2 3 4; do
            until [ -e over ]; do srun -n1 --overlap echo $lane >> ran; echo $lane >> asked; done &
        done; wait";
    let id = cluster.sbatch("alice", "--mem 400", script);
    for _ in 0..4 {
        let before = cluster.fixture.file("ran").lines().count();
        until("more steps have run", || cluster.fixture.file("ran").lines().count() > before + 4);
        cluster.stop("n1", SIGTERM);
        cluster.start_node("n1");
    }
    cluster.alice("touch over").ok();
    assert_eq!(cluster.ending(id), "COMPLETED 0:0");
    assert_eq!(cluster.root("sort ran"), cluster.root("sort asked"), "{}", cluster.output(id));
}

fn endings_wait_for_the_controller_through_restarts_of_both() {
    let mut cluster = Cluster::with(&Layout { hooks: &EPILOG, ..Layout::default() });
    let ends_meanwhile = cluster.occupy("alice", "", "", "tail /dev/zero");
    let runs_on = cluster.occupy("bob", "", "", "srun true");
    // It saves its state every few seconds, and forgets what came after.
    cluster.stop("slurmctld", SIGTERM);
    cluster.start_controller();
    cluster.stop("slurmctld", SIGKILL);
    cluster.fixture.open_gate(ends_meanwhile);
    until("the ending cannot be told", || cluster.log("n1").contains("trying until it works"));
    cluster.stop("n1", SIGKILL);
    cluster.start_node("n1");
    cluster.start_controller();
    assert_eq!(cluster.ending(ends_meanwhile), "OUT_OF_MEMORY 0:125");
    cluster.fixture.open_gate(runs_on);
    assert_eq!(cluster.ending(runs_on), "COMPLETED 0:0");
    assert_eq!(cluster.fixture.file("log"), "1\n2");
}

fn no_job_is_lost_or_repeated_through_many_crashes() {
    let mut cluster = Cluster::with(&Layout { hooks: &EPILOG, ..Layout::default() });
    let count = full_or_short(40, 8);
    let script = "echo $SLURM_ARRAY_TASK_ID >> runs; sleep 0.$((SLURM_ARRAY_TASK_ID % 7)); exit $((SLURM_ARRAY_TASK_ID % 3))";
    cluster.sbatch("alice", &format!("-a 1-{count} --no-requeue"), script);
    let mut crashes = 0;
    // The crashes have to end: a script that one has caught before its start waits for up to 20 s without another.
    while crashes < 20 && !cluster.root("squeue -h").is_empty() {
        // slurmctld puts off a job for two minutes if a crash leaves its launch unanswered, so none is under way.
        cluster.root("scontrol update partition=main state=down");
        until("each job has reached the node", || {
            let running = cluster.root("squeue -h -t R -o %A");
            running.lines().all(|id| cluster.log("n1").contains(&format!("started job={id} ")))
        });
        cluster.crash_between_requests("n1");
        crashes += 1;
        cluster.start_node("n1");
        cluster.root("scontrol update partition=main state=up");
        std::thread::sleep(std::time::Duration::from_millis(200 + crashes * 131 % 700));
    }
    until_shown("the queue is empty", || cluster.root("squeue -h"), str::is_empty);
    let numbers: Vec<String> = (1..=count).map(|number| number.to_string()).collect();
    assert_eq!(
        [cluster.root("sort -n runs | xargs"), cluster.root("sort -n log | xargs")],
        [numbers.join(" "), numbers.join(" ")]
    );
    for id in 1..=count {
        let code = cluster.job(id, "ArrayTaskId").parse::<u64>().unwrap() % 3;
        assert_eq!(
            cluster.ending(id),
            format!("{} {code}:0", if code == 0 { "COMPLETED" } else { "FAILED" })
        );
    }
    assert!(crashes >= 2);
}

fn a_job_is_cancelled_while_the_journal_cannot_be_written() {
    let cluster = Cluster::new();
    let id = cluster.occupy("alice", "", "", "");
    let pid = cluster.report("n1", id)["steps"][0]["pid"].clone();
    let journal =
        rusqlite::Connection::open(cluster.fixture.beside("n1.state/journal.db")).unwrap();
    journal.execute_batch("BEGIN EXCLUSIVE").unwrap();
    cluster.alice(&format!("scancel {id}")).ok();
    until("the job is killed", || !is_alive(&pid));
    drop(journal);
    assert_eq!(cluster.ending(id), "CANCELLED 0:15");
}

fn a_backup_controller_takes_over() {
    let slurm_conf = "SlurmctldHost=spare(127.0.0.2)\nCommunicationParameters=NoCtldInAddrAny\nSlurmctldTimeout=4";
    let mut cluster = Cluster::with(&Layout { slurm_conf, ..Layout::default() });
    cluster.root("echo 127.0.0.2 spare >> /etc/hosts; sed -i 's/^127.0.0.1 localhost ctl/127.0.0.1 ctl localhost/' /etc/hosts");
    // It would kill whatever has the pid in that file.
    cluster.root("cd /etc/slurm; sed '/^SlurmctldPidFile/s/$/.spare/' slurm.conf > spare.conf");
    cluster.start(
        "backup",
        "root",
        "unshare --uts sh -c 'hostname spare; exec slurmctld -D -f /etc/slurm/spare.conf'",
    );
    until("both are up", || cluster.root("scontrol ping || true").matches("is UP").count() == 2);
    let id = cluster.occupy("alice", "", "", "exit 3");
    cluster.stop("slurmctld", SIGTERM);
    cluster.fixture.open_gate(id);
    until("the backup has taken over", || cluster.log("backup").contains("Running as primary"));
    assert_eq!(cluster.ending(id), "FAILED 3:0");
}

fn a_job_that_the_controller_has_forgotten_is_killed() {
    let mut cluster = Cluster::new();
    let id = cluster.occupy("alice", "", "", "");
    let pid = cluster.report("n1", id)["steps"][0]["pid"].clone();
    cluster.stop("slurmctld", SIGKILL);
    cluster.root("rm -r /var/lib/slurm/slurmctld/*");
    cluster.start_controller();
    until("the job is killed", || {
        !is_alive(&pid) && !cluster.report("n1", id)["ended_at"].is_null()
    });
    cluster.report("n1", id).assert_ended("CANCELLED", "no longer has the job");
}
