//! A damaged journal loses no running job.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use rusqlite::Connection;
use serde_json::Value;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Bed, Report, assert_has, is_alive, kill, parent_of, until};

tests![
    running_jobs_outlive_any_damage,
    an_unreadable_row_costs_that_row_only,
    damage_under_a_running_daemon_is_mended_from_memory,
    a_journal_that_is_behind_starts_no_job_twice,
    a_journal_that_is_behind_only_by_ended_jobs_drains_the_node,
    a_run_that_is_lost_with_its_supervisor_says_so,
    a_rescued_job_is_cleaned_up_after_and_never_run_without_its_spec,
    a_silent_supervisor_is_not_given_up,
    a_gpu_stays_with_its_rescued_job,
];

const SMALL: &str = "--cpus 0.1 --mem 32M";
const PAGE: u64 = 4096;

fn journal(bed: &Bed) -> PathBuf {
    bed.state_dir().join("journal.db")
}

/// Also moves all that the log holds into the file.
fn sql(bed: &Bed, statements: &str) {
    let db = Connection::open(journal(bed)).unwrap();
    db.execute_batch(&format!("{statements}; PRAGMA wal_checkpoint(TRUNCATE)")).unwrap();
}

fn scribble(bed: &Bed, at: u64, length: u64) {
    let garbage = vec![0xa5; length.try_into().unwrap()];
    File::options().write(true).open(journal(bed)).unwrap().write_all_at(&garbage, at).unwrap();
}

fn size(bed: &Bed) -> u64 {
    fs::metadata(journal(bed)).unwrap().len()
}

fn remove(bed: &Bed) {
    bed.sh(Root, "rm ../state/journal.db*").ok();
}

/// The contents of what was set aside.
fn kept(bed: &Bed) -> Vec<Vec<u8>> {
    let paths = fs::read_dir(bed.state_dir()).unwrap().map(|entry| entry.unwrap().path());
    let damaged = paths.filter(|path| path.to_str().unwrap().contains("journal.db.damaged-"));
    damaged.map(|path| fs::read(path).unwrap()).collect()
}

fn holdings(bed: &Bed) -> [Value; 3] {
    let node = bed.node();
    ["free_cpus", "free_memory_bytes", "running_jobs"].map(|key| node[key].clone())
}

fn running_jobs_outlive_any_damage() {
    type Harm = fn(&Bed);
    let harms: [(Harm, &str); 5] = [
        (|bed| scribble(bed, 0, 100), "file is not a database"),
        (|bed| scribble(bed, PAGE, PAGE), "malformed"),
        (
            |bed| {
                let file = File::options().write(true).open(journal(bed)).unwrap();
                file.set_len(size(bed) / 2).unwrap();
            },
            "malformed",
        ),
        (|bed| fs::write(journal(bed), "").unwrap(), "missing or empty"),
        (remove, "missing or empty"),
    ];
    for (harm, cause) in harms {
        let mut bed = Bed::new();
        let stays = bed.occupy(Alice, "--cpus 1 --mem 48M --key nightly");
        let cancelled = bed.occupy(Bob, SMALL);
        let held = holdings(&bed);
        let script = "mkfifo -m 666 gate.3; echo ready; read x < gate.3; exit 7";
        let ends = bed.start(Alice, &format!("{SMALL} -- sh -c '{script}'"));
        let supervisor = parent_of(bed.main_pid(ends));
        let last = bed.submit(Bob, "--hold true");
        bed.stop_daemon(SIGKILL);
        bed.open_gate(ends);
        until("it has ended", || !is_alive(supervisor));
        sql(&bed, "");
        harm(&bed);
        let damaged = fs::read(journal(&bed)).ok();

        bed.start_daemon();
        bed.wait(ends).assert_ended("FAILED", "code 7");
        let drain = &bed.node()["drain"];
        assert_eq!(drain["cause"], "damaged_journal");
        for part in [journal(&bed).to_str().unwrap(), cause, "`jobfence resume`"] {
            assert_has(drain.text("/reason"), part);
            assert_has(bed.log(), part);
        }
        assert!(damaged.is_none_or(|bytes| kept(&bed).contains(&bytes)), "{cause}");
        // The new journal is enough by itself.
        bed.stop_daemon(SIGKILL);
        bed.start_daemon();
        assert_eq!(holdings(&bed), held);
        assert_eq!(bed.log().matches("and is replaced").count(), 1);
        assert_eq!(bed.submit(Alice, "--key nightly true"), stays);
        bed.sh(Bob, &format!("jobfence cancel {cancelled}")).ok();
        bed.wait(cancelled).assert_ended("CANCELLED", "cancelled by");
        bed.release(stays);
        bed.sh(Root, "jobfence resume").ok();
        let (_, next) = bed.run(Alice, "true");
        assert!(next["id"].as_u64().unwrap() > last && next["state"] == "COMPLETED", "{next}");
    }
}

fn an_unreadable_row_costs_that_row_only() {
    let mut bed = Bed::new();
    bed.run(Alice, "true").0.ok();
    let running = bed.occupy(Alice, SMALL);
    let [whole, bereft, lost] = [(); 3].map(|()| bed.submit(Bob, "--hold true"));
    bed.stop_daemon(SIGTERM);
    sql(
        &bed,
        &format!(
            "UPDATE jobs SET report = '{{' WHERE id IN ({running}, {lost});
             UPDATE submissions SET body = 'x' WHERE job = {bereft}"
        ),
    );
    bed.start_daemon();
    bed.show(1).assert_ended("COMPLETED", "code 0");
    assert_has(bed.log(), &format!("jobs {running}, jobs {lost}, submissions {bereft}"));
    bed.wait(bereft).assert_ended("NODE_FAIL", "lost with a damaged journal");
    bed.sh(Bob, &format!("jobfence release {whole}")).ok();
    bed.wait(whole).assert_ended("COMPLETED", "code 0");
    bed.release(running);
    assert_eq!(bed.submit(Bob, "true"), lost + 1);
}

fn damage_under_a_running_daemon_is_mended_from_memory() {
    type Harm = fn(&Bed);
    let harms: [(Harm, &str, bool); 3] = [
        (remove, "removed or replaced", false),
        (|bed| sql(bed, "UPDATE jobs SET report = 'x'"), "cannot be read", false),
        (
            |bed| {
                // Another's write makes the daemon drop the pages that it has cached.
                sql(bed, "INSERT INTO memos VALUES ('a', 'b'); DELETE FROM memos");
                scribble(bed, PAGE, PAGE);
            },
            "malformed",
            true,
        ),
    ];
    for (harm, cause, drains) in harms {
        let mut bed = Bed::new();
        let running = bed.occupy(Alice, SMALL);
        let waiting = bed.submit(Bob, "--hold echo kept");
        harm(&bed);
        until("the journal is replaced", || {
            let listed = bed.sh(Root, "jobfence list --all");
            assert!(listed.status.success() || listed.err.contains("is damaged"), "{listed:?}");
            bed.log().contains("and is replaced")
        });
        assert_has(bed.log(), cause);
        assert_eq!(bed.node()["state"], if drains { "draining" } else { "mixed" });
        bed.stop_daemon(SIGKILL);
        bed.start_daemon();
        bed.release(running);
        bed.sh(Root, &format!("jobfence resume && jobfence release {waiting}")).ok();
        bed.wait(waiting).assert_ended("COMPLETED", "code 0");
        assert_eq!(bed.output(waiting), "kept");
        assert!(bed.submit(Bob, "true") > waiting);
    }
}

/// Starts a job, and keeps a backup of the journal from before that.
fn start_after_backup(bed: &Bed) -> u64 {
    bed.sh(Root, "jobfence drain --reason backup").ok();
    let script = "echo once >> ran; mkfifo -m 666 gate.1; echo ready; read x < gate.1";
    let id = bed.submit(Alice, &format!("-- sh -c '{script}'"));
    sql(bed, &format!("VACUUM INTO {:?}", bed.beside("backup")).replace('"', "'"));
    bed.sh(Root, "jobfence resume").ok();
    until("it runs", || bed.output(id) == "ready");
    id
}

fn start_from_backup(bed: &mut Bed) {
    remove(bed);
    fs::rename(bed.beside("backup"), journal(bed)).unwrap();
    bed.start_daemon();
}

/// As after a backup is put back, or the end of SQLite's log is lost.
fn a_journal_that_is_behind_starts_no_job_twice() {
    let mut bed = Bed::new();
    let id = start_after_backup(&bed);
    bed.stop_daemon(SIGKILL);
    start_from_backup(&mut bed);
    bed.sh(Root, "jobfence resume").ok();
    assert_has(bed.log(), "it lacks the start of job 1");
    bed.release(id);
    assert_eq!(bed.file("ran"), "once");
}

fn a_journal_that_is_behind_only_by_ended_jobs_drains_the_node() {
    let mut bed = Bed::new();
    bed.release(start_after_backup(&bed));
    let last = bed.submit(Bob, "--hold true");
    bed.stop_daemon(SIGTERM);
    start_from_backup(&mut bed);
    assert_has(bed.sh(Root, "jobfence node").ok(), "check the disk and the queue");
    assert_has(bed.log(), "it ends at event 2 of 6");
    assert!(bed.submit(Bob, "true") > last);
}

fn a_run_that_is_lost_with_its_supervisor_says_so() {
    let mut bed = Bed::new();
    let id = start_after_backup(&bed);
    let (main, supervisor) = (bed.main_pid(id), parent_of(bed.main_pid(id)));
    bed.stop_daemon(SIGKILL);
    kill(supervisor, SIGKILL);
    until("it is dead", || !is_alive(supervisor));
    start_from_backup(&mut bed);
    bed.wait(id).assert_ended("NODE_FAIL", "the job had started, but its supervisor died");
    until("what was left is killed", || !is_alive(main));
}

fn a_rescued_job_is_cleaned_up_after_and_never_run_without_its_spec() {
    let mut bed = Bed::with_hooks(&[("epilog", "log $SLURM_JOB_ID $SLURM_JOB_USER")], "");
    let id = bed.occupy(Alice, "--requeue");
    let (main, cgroup) = (bed.main_pid(id), bed.cgroup(id));
    bed.stop_daemon(SIGKILL);
    remove(&bed);
    bed.start_daemon();
    bed.sh(Root, "jobfence resume").ok();
    kill(parent_of(main), SIGKILL);
    let report = bed.wait(id);
    report.assert_ended("NODE_FAIL", "lost with a damaged journal");
    assert_has(report["notes"].to_string(), "supervisor died");
    assert!(!is_alive(main) && !cgroup.exists());
    assert_eq!(bed.file("log"), format!("{id} {}", Alice.name()));
}

fn a_silent_supervisor_is_not_given_up() {
    let mut bed = Bed::new();
    let id = bed.occupy(Alice, "");
    let supervisor = parent_of(bed.main_pid(id));
    bed.stop_daemon(SIGKILL);
    remove(&bed);
    kill(supervisor, SIGSTOP);
    let refused = bed.sh(Root, "jobfence daemon --config ../config.toml");
    kill(supervisor, SIGCONT);
    bed.start_daemon();
    refused.fails(1, "it lacks job 1, whose supervisor lives but gave no report");
    bed.release(id);
}

fn a_gpu_stays_with_its_rescued_job() {
    let mut bed = Bed::with_metrics("", "");
    for options in ["--gpus 1", "--gpu-mem 2G"] {
        bed.occupy(Alice, &format!("--cpus 0.1 --mem 128M {options}"));
    }
    let grants = |bed: &Bed| {
        let query = "SELECT group_concat(placement -> '$.grant') FROM jobs";
        let db = Connection::open(journal(bed)).unwrap();
        db.query_row(query, [], |row| row.get::<_, String>(0)).unwrap()
    };
    let before = grants(&bed);
    bed.stop_daemon(SIGKILL);
    remove(&bed);
    bed.start_daemon();
    assert_eq!(bed.node()["running_jobs"], 2);
    assert_eq!(grants(&bed), before);
    [1, 2].into_iter().for_each(|id| bed.release(id));
}
