//! A damaged journal loses no running job.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use rusqlite::Connection;
use serde_json::Value;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, Report, assert_has, is_alive, kill, parent_of, until};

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

fn journal(fixture: &Fixture) -> PathBuf {
    fixture.state_dir().join("journal.db")
}

/// Also moves all that the log holds into the file.
fn sql(fixture: &Fixture, statements: &str) {
    let db = Connection::open(journal(fixture)).unwrap();
    db.execute_batch(&format!("{statements}; PRAGMA wal_checkpoint(TRUNCATE)")).unwrap();
}

fn scribble(fixture: &Fixture, at: u64, length: u64) {
    let garbage = vec![0xa5; length.try_into().unwrap()];
    File::options().write(true).open(journal(fixture)).unwrap().write_all_at(&garbage, at).unwrap();
}

fn size(fixture: &Fixture) -> u64 {
    fs::metadata(journal(fixture)).unwrap().len()
}

fn remove(fixture: &Fixture) {
    fixture.sh(Root, "rm ../state/journal.db*").ok();
}

/// The contents of what was set aside.
fn kept(fixture: &Fixture) -> Vec<Vec<u8>> {
    let paths = fs::read_dir(fixture.state_dir()).unwrap().map(|entry| entry.unwrap().path());
    let damaged = paths.filter(|path| path.to_str().unwrap().contains("journal.db.damaged-"));
    damaged.map(|path| fs::read(path).unwrap()).collect()
}

fn holdings(fixture: &Fixture) -> [Value; 3] {
    let node = fixture.node();
    // What is withheld depends on the host's other programs.
    let unheld = node.number("/free_memory_bytes") + node.number("/withheld_memory_bytes");
    [node["free_cpus"].clone(), unheld.into(), node["running_jobs"].clone()]
}

fn running_jobs_outlive_any_damage() {
    type Harm = fn(&Fixture);
    let harms: [(Harm, &str); 5] = [
        (|fixture| scribble(fixture, 0, 100), "file is not a database"),
        (|fixture| scribble(fixture, PAGE, PAGE), "malformed"),
        (
            |fixture| {
                let file = File::options().write(true).open(journal(fixture)).unwrap();
                file.set_len(size(fixture) / 2).unwrap();
            },
            "malformed",
        ),
        (|fixture| fs::write(journal(fixture), "").unwrap(), "missing or empty"),
        (remove, "missing or empty"),
    ];
    for (harm, cause) in harms {
        let mut fixture = Fixture::new();
        let stays = fixture.occupy(Alice, "--cpus 1 --mem 48M --key nightly");
        let cancelled = fixture.occupy(Bob, SMALL);
        let held = holdings(&fixture);
        let script = "mkfifo -m 666 gate.3; echo ready; read x < gate.3; exit 7";
        let ends = fixture.start(Alice, &format!("{SMALL} -- sh -c '{script}'"));
        let supervisor = parent_of(fixture.main_pid(ends));
        let last = fixture.submit(Bob, "--hold true");
        fixture.stop_daemon(SIGKILL);
        fixture.open_gate(ends);
        until("it has ended", || !is_alive(supervisor));
        sql(&fixture, "");
        harm(&fixture);
        let damaged = fs::read(journal(&fixture)).ok();

        fixture.start_daemon();
        fixture.wait(ends).assert_ended("FAILED", "code 7");
        let drain = &fixture.node()["drain"];
        assert_eq!(drain["cause"], "damaged_journal");
        for part in [journal(&fixture).to_str().unwrap(), cause, "`jobfence resume`"] {
            assert_has(drain.text("/reason"), part);
            assert_has(fixture.log(), part);
        }
        assert!(damaged.is_none_or(|bytes| kept(&fixture).contains(&bytes)), "{cause}");
        // The new journal is enough by itself.
        fixture.stop_daemon(SIGKILL);
        fixture.start_daemon();
        assert_eq!(holdings(&fixture), held);
        assert_eq!(fixture.log().matches("and is replaced").count(), 1);
        assert_eq!(fixture.submit(Alice, "--key nightly true"), stays);
        fixture.sh(Bob, &format!("jobfence cancel {cancelled}")).ok();
        fixture.wait(cancelled).assert_ended("CANCELLED", "cancelled by");
        fixture.release(stays);
        fixture.sh(Root, "jobfence resume").ok();
        let (_, next) = fixture.run(Alice, "true");
        assert!(next["id"].as_u64().unwrap() > last && next["state"] == "COMPLETED", "{next}");
    }
}

fn an_unreadable_row_costs_that_row_only() {
    let mut fixture = Fixture::new();
    fixture.run(Alice, "true").0.ok();
    let running = fixture.occupy(Alice, SMALL);
    let [whole, bereft, lost] = [(); 3].map(|()| fixture.submit(Bob, "--hold true"));
    fixture.stop_daemon(SIGTERM);
    sql(
        &fixture,
        &format!(
            "UPDATE jobs SET report = '{{' WHERE id IN ({running}, {lost});
             UPDATE submissions SET body = 'x' WHERE job = {bereft}"
        ),
    );
    fixture.start_daemon();
    fixture.show(1).assert_ended("COMPLETED", "code 0");
    assert_has(fixture.log(), &format!("jobs {running}, jobs {lost}, submissions {bereft}"));
    fixture.wait(bereft).assert_ended("NODE_FAIL", "lost with a damaged journal");
    fixture.sh(Bob, &format!("jobfence release {whole}")).ok();
    fixture.wait(whole).assert_ended("COMPLETED", "code 0");
    fixture.release(running);
    assert_eq!(fixture.submit(Bob, "true"), lost + 1);
}

fn damage_under_a_running_daemon_is_mended_from_memory() {
    type Harm = fn(&Fixture);
    let harms: [(Harm, &str, bool); 3] = [
        (remove, "removed or replaced", false),
        (|fixture| sql(fixture, "UPDATE jobs SET report = 'x'"), "cannot be read", false),
        (
            |fixture| {
                // Another's write makes the daemon drop the pages that it has cached.
                sql(fixture, "INSERT INTO memos VALUES ('a', 'b'); DELETE FROM memos");
                scribble(fixture, PAGE, PAGE);
            },
            "malformed",
            true,
        ),
    ];
    for (harm, cause, drains) in harms {
        let mut fixture = Fixture::new();
        let running = fixture.occupy(Alice, SMALL);
        let waiting = fixture.submit(Bob, "--hold echo kept");
        harm(&fixture);
        until("the journal is replaced", || {
            let listed = fixture.sh(Root, "jobfence list --all");
            assert!(listed.status.success() || listed.err.contains("is damaged"), "{listed:?}");
            fixture.log().contains("and is replaced")
        });
        assert_has(fixture.log(), cause);
        assert_eq!(fixture.node()["state"], if drains { "draining" } else { "mixed" });
        fixture.stop_daemon(SIGKILL);
        fixture.start_daemon();
        fixture.release(running);
        fixture.sh(Root, &format!("jobfence resume && jobfence release {waiting}")).ok();
        fixture.wait(waiting).assert_ended("COMPLETED", "code 0");
        assert_eq!(fixture.output(waiting), "kept");
        assert!(fixture.submit(Bob, "true") > waiting);
    }
}

/// Starts a job, and keeps a backup of the journal from before that.
fn start_after_backup(fixture: &Fixture) -> u64 {
    fixture.sh(Root, "jobfence drain --reason backup").ok();
    let script = "echo once >> ran; mkfifo -m 666 gate.1; echo ready; read x < gate.1";
    let id = fixture.submit(Alice, &format!("-- sh -c '{script}'"));
    sql(fixture, &format!("VACUUM INTO {:?}", fixture.beside("backup")).replace('"', "'"));
    fixture.sh(Root, "jobfence resume").ok();
    until("it runs", || fixture.output(id) == "ready");
    id
}

fn start_from_backup(fixture: &mut Fixture) {
    remove(fixture);
    fs::rename(fixture.beside("backup"), journal(fixture)).unwrap();
    fixture.start_daemon();
}

/// As after a backup is put back, or the end of SQLite's log is lost.
fn a_journal_that_is_behind_starts_no_job_twice() {
    let mut fixture = Fixture::new();
    let id = start_after_backup(&fixture);
    fixture.stop_daemon(SIGKILL);
    start_from_backup(&mut fixture);
    fixture.sh(Root, "jobfence resume").ok();
    assert_has(fixture.log(), "it lacks the start of job 1");
    fixture.release(id);
    assert_eq!(fixture.file("ran"), "once");
}

fn a_journal_that_is_behind_only_by_ended_jobs_drains_the_node() {
    let mut fixture = Fixture::new();
    fixture.release(start_after_backup(&fixture));
    let last = fixture.submit(Bob, "--hold true");
    fixture.stop_daemon(SIGTERM);
    start_from_backup(&mut fixture);
    assert_has(fixture.sh(Root, "jobfence node").ok(), "check the disk and the queue");
    assert_has(fixture.log(), "it ends at event 2 of 6");
    assert!(fixture.submit(Bob, "true") > last);
}

fn a_run_that_is_lost_with_its_supervisor_says_so() {
    let mut fixture = Fixture::new();
    let id = start_after_backup(&fixture);
    let (main, supervisor) = (fixture.main_pid(id), parent_of(fixture.main_pid(id)));
    fixture.stop_daemon(SIGKILL);
    kill(supervisor, SIGKILL);
    until("it is dead", || !is_alive(supervisor));
    start_from_backup(&mut fixture);
    fixture.wait(id).assert_ended("NODE_FAIL", "the job had started, but its supervisor died");
    until("what was left is killed", || !is_alive(main));
}

fn a_rescued_job_is_cleaned_up_after_and_never_run_without_its_spec() {
    let mut fixture = Fixture::with_hooks(&[("epilog", "log $SLURM_JOB_ID $SLURM_JOB_USER")], "");
    let id = fixture.occupy(Alice, "--requeue");
    let (main, cgroup) = (fixture.main_pid(id), fixture.cgroup(id));
    fixture.stop_daemon(SIGKILL);
    remove(&fixture);
    fixture.start_daemon();
    fixture.sh(Root, "jobfence resume").ok();
    kill(parent_of(main), SIGKILL);
    let report = fixture.wait(id);
    report.assert_ended("NODE_FAIL", "lost with a damaged journal");
    assert_has(report["notes"].to_string(), "supervisor died");
    assert!(!is_alive(main) && !cgroup.exists());
    assert_eq!(fixture.file("log"), format!("{id} {}", Alice.name()));
}

fn a_silent_supervisor_is_not_given_up() {
    let mut fixture = Fixture::new();
    let id = fixture.occupy(Alice, "");
    let supervisor = parent_of(fixture.main_pid(id));
    fixture.stop_daemon(SIGKILL);
    remove(&fixture);
    kill(supervisor, SIGSTOP);
    let refused = fixture.sh(Root, "jobfence daemon --config ../config.toml");
    kill(supervisor, SIGCONT);
    fixture.start_daemon();
    refused.fails(1, "it lacks job 1, whose supervisor lives but gave no report");
    fixture.release(id);
}

fn a_gpu_stays_with_its_rescued_job() {
    let mut fixture = Fixture::with_metrics("", "");
    for options in ["--gpus 1", "--gpu-mem 2G"] {
        fixture.occupy(Alice, &format!("--cpus 0.1 --mem 128M {options}"));
    }
    let grants = |fixture: &Fixture| {
        let query = "SELECT group_concat(placement -> '$.grant') FROM jobs";
        let db = Connection::open(journal(fixture)).unwrap();
        db.query_row(query, [], |row| row.get::<_, String>(0)).unwrap()
    };
    let before = grants(&fixture);
    fixture.stop_daemon(SIGKILL);
    remove(&fixture);
    fixture.start_daemon();
    assert_eq!(fixture.node()["running_jobs"], 2);
    assert_eq!(grants(&fixture), before);
    [1, 2].into_iter().for_each(|id| fixture.release(id));
}
