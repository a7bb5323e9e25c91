//! The journal: the node's persistent state, in SQLite. Each change and its event are one transaction, synced
//! to disk before the call returns.

pub mod damage;
mod history;
mod kept_submissions;
mod node_state;
mod replacement;
mod retention;
mod serials;
mod sql;
mod submissions;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{bail, ensure};
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Result, Transaction, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use history::AttemptFilter;
pub use replacement::{Replacement, is_stand_in};
pub use serials::Serials;

use sql::{Json, clamp, run};

use super::allocator::Grant;
use super::quota::SubmissionSize;
use jobfence_runtime::fence::FencePlan;
use jobfence_runtime::supervisor::Admitted;
use jobfence_types::{Cause, Cursor, Event, Happening, JobId, JobRef, Report, Uid};

/// "jfnc"
const APPLICATION_ID: u32 = 0x6a66_6e63;
/// Entry `n` migrates a journal from version `n` to `n + 1`.
const MIGRATIONS: [&str; 8] = [
    include_str!("version-1.sql"),
    include_str!("version-2.sql"),
    include_str!("version-3.sql"),
    include_str!("version-4.sql"),
    include_str!("version-5.sql"),
    include_str!("version-6.sql"),
    include_str!("version-7.sql"),
    include_str!("version-8.sql"),
];

/// What recovery needs to know of a started job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Placement {
    pub boot_id: String,
    pub grant: Grant,
    pub fence: FencePlan,
}

pub struct Unfinished {
    pub report: Report,
    pub placement: Option<Placement>,
    pub weight: SubmissionSize,
    pub needs_client: bool,
}

#[derive(Default)]
pub struct Filter {
    pub ended_too: bool,
    /// Leaves out jobs that ended before this time.
    pub since: Option<Timestamp>,
    /// If not empty, only these jobs match.
    pub jobs: Vec<JobRef>,
    pub name: Option<String>,
    pub uid: Option<Uid>,
    pub after: Option<JobId>,
    pub limit: usize,
}

impl Filter {
    pub(super) fn admits(&self, job: &Report) -> bool {
        self.uid.is_none_or(|uid| uid == job.uid)
            && self.name.as_ref().is_none_or(|name| *name == job.name)
            && job.ended_at.is_none_or(|ended_at| Some(ended_at) >= self.since)
    }
}

/// A key of the controller state and its new value. `None` deletes the key.
pub type StateEntry = (String, Option<String>);

pub struct Journal(Connection);

impl Journal {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        // Create the file first: SQLite would make it world-readable, and gives its WAL and shm files the same mode.
        File::options().append(true).create(true).mode(0o600).open(path)?;
        let mut db = Connection::open(path)?;
        let pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, u32>(0));
        let (application, version) = (pragma("application_id")?, pragma("user_version")?);
        let is_new = version == 0 && pragma("schema_version")? == 0;
        ensure!(
            is_new || application == APPLICATION_ID,
            "it is not a jobfence journal; move it away"
        );
        let Some(migrations) = MIGRATIONS.get(version as usize..) else {
            bail!(
                "it has version {version}, from a later release; this one reads up to {}",
                MIGRATIONS.len()
            );
        };
        db.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
             PRAGMA journal_size_limit = 8388608; PRAGMA cache_size = -512;",
        )?;
        // A job's life takes more statements than the default of 16.
        db.set_prepared_statement_cache_capacity(48);
        // An admin's open `sqlite3` must not stall the daemon.
        db.busy_timeout(std::time::Duration::from_millis(100))?;
        for (version, migration) in (version + 1..).zip(migrations) {
            let change = db.transaction()?;
            change.execute_batch(migration)?;
            change.pragma_update(None, "application_id", APPLICATION_ID)?;
            change.pragma_update(None, "user_version", version)?;
            change.commit()?;
        }
        Ok(Self(db))
    }

    pub fn next_id(&self) -> Result<JobId> {
        Ok(JobId(last_serial(&self.0, "jobs")? + 1))
    }

    /// Inserts one job, or all tasks of one array. The idempotency key is stored with the first.
    pub fn insert(
        &mut self,
        reports: &[Report],
        admitted: &Admitted,
        digest: Option<&[u8]>,
        controller_state: &[StateEntry],
    ) -> Result<Vec<Event>> {
        let change = self.0.transaction()?;
        write_controller_state(&change, controller_state)?;
        let mut key = admitted.spec.key.as_ref().zip(digest);
        for report in reports {
            let (id, (key, digest)) = (report.id.0, key.take().unzip());
            let (array, index) = report.queue.array.map(|task| (task.job.0, task.index)).unzip();
            retire_id(&change, report.id)?;
            run(
                &change,
                "INSERT INTO jobs (id, uid, key, spec_digest, report, array_job, array_index)
                 VALUES (?, ?, ?, ?, ?, ?, ?)",
                params![id, report.uid.0, key, digest, Json(report), array, index],
            )?;
            if array == Some(id) {
                run(&change, "INSERT INTO arrays VALUES (?, ?)", params![id, Json(admitted)])?;
            }
            let own = array.is_none().then_some(Json(admitted));
            run(&change, "INSERT INTO submissions VALUES (?, coalesce(?, ''))", params![id, own])?;
        }
        commit_with_events(change, reports)
    }

    /// Stores new reports. If `notifies` is set, ended jobs are queued for the notify hook.
    pub fn update(
        &mut self,
        reports: &[Report],
        placement: Option<&Placement>,
        notifies: bool,
    ) -> Result<Vec<Event>> {
        let change = self.0.transaction()?;
        for report in reports {
            let (id, ended_at) = (report.id.0, report.ended_at.map(Timestamp::as_second));
            // Naming `ended_at` rewrites three indexes, even if its value stays.
            let Some(ended_at) = ended_at else {
                let values = params![Json(report), placement.map(Json), id];
                run(&change, "UPDATE jobs SET report = ?, placement = ? WHERE id = ?", values)?;
                continue;
            };
            let values = params![Json(report), placement.map(Json), ended_at, id];
            run(
                &change,
                "UPDATE jobs SET report = ?, placement = ?, ended_at = ? WHERE id = ?",
                values,
            )?;
            write_ending(&change, report, ended_at, notifies)?;
        }
        commit_with_events(change, reports)
    }

    pub fn set_controller_state(&mut self, controller_state: &[StateEntry]) -> Result<()> {
        let change = self.0.transaction()?;
        write_controller_state(&change, controller_state)?;
        change.commit()
    }

    pub fn controller_state(&self) -> Result<BTreeMap<String, String>> {
        let mut query = self.0.prepare("SELECT key, body FROM memos")?;
        query.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
    }

    pub fn next_notice(&self) -> Result<Option<Report>> {
        // The job may have been queued again before its notice was sent.
        let query = "SELECT coalesce((SELECT report FROM attempts WHERE attempts.job = id AND jobs.ended_at IS NULL
                                      ORDER BY attempt DESC LIMIT 1), report)
                     FROM notices JOIN jobs ON notices.job = id ORDER BY id LIMIT 1";
        self.one(query, []).optional()
    }

    /// The notice stays if a later attempt has ended meanwhile.
    pub fn forget_notice(&mut self, id: JobId, attempt: u32) -> Result<()> {
        let statement = "DELETE FROM notices WHERE job = ?1 AND NOT EXISTS
                         (SELECT 1 FROM jobs WHERE id = ?1 AND ended_at IS NOT NULL AND report ->> '$.attempt' > ?2)";
        self.0.execute(statement, params![id.0, attempt]).map(drop)
    }

    pub fn report(&self, id: JobId) -> Result<Option<Report>> {
        self.one("SELECT report FROM jobs WHERE id = ?", [clamp(id.0)]).optional()
    }

    /// The first `limit` ids above `after` that these references match.
    pub fn ids_of(
        &self,
        jobs: &[JobRef],
        after: Option<JobId>,
        limit: usize,
    ) -> Result<Vec<JobId>> {
        let mut query = self.0.prepare_cached(
            "SELECT id FROM jobs WHERE id = ?1 AND ?2 IS NULL AND id > ?3 UNION
             SELECT id FROM jobs INDEXED BY jobs_by_task
             WHERE array_job = ?1 AND (?2 IS NULL OR array_index = ?2) AND id > ?3 ORDER BY id LIMIT ?4",
        )?;
        let (mut ids, after) = (BTreeSet::new(), clamp(after.map_or(0, |id| id.0)));
        for JobRef { job, index } in jobs {
            let values = params![clamp(job.0), index, after, clamp(limit as u64)];
            let found = query.query_map(values, |row| row.get(0).map(JobId))?;
            ids.extend(found.collect::<Result<Vec<_>>>()?);
        }
        Ok(ids.into_iter().take(limit).collect())
    }

    pub fn find_key(&self, uid: Uid, key: &str) -> Result<Option<(JobId, Vec<u8>)>> {
        self.0
            .prepare_cached("SELECT id, spec_digest FROM jobs WHERE uid = ? AND key = ?")?
            .query_row(params![uid.0, key], |row| Ok((JobId(row.get(0)?), row.get(1)?)))
            .optional()
    }

    pub fn reports(&self, filter: &Filter) -> Result<Vec<Report>> {
        let after = clamp(filter.after.map_or(0, |id| id.0));
        let (uid, since) = (filter.uid.map(|uid| uid.0), filter.since.map(Timestamp::as_second));
        let mut query = self.0.prepare_cached(
            "SELECT report FROM jobs WHERE id > ?1 AND (?2 IS NULL OR uid = ?2)
             AND coalesce(ended_at >= ?3, TRUE) AND (?4 IS NULL OR report ->> '$.name' = ?4)
             ORDER BY id LIMIT ?5",
        )?;
        let values = params![after, uid, since, filter.name, filter.limit];
        query.query_map(values, |row| Ok(row.get::<_, Json<_>>(0)?.0))?.collect()
    }

    pub fn unfinished(&self) -> Result<Vec<Unfinished>> {
        let query = "SELECT report, placement, octet_length(own.body), coalesce(octet_length(arrays.body), 0),
                            coalesce(nullif(own.body, '') ->> '$.spec.attach', FALSE)
                     FROM jobs JOIN submissions AS own ON own.job = id
                     LEFT JOIN arrays ON arrays.job = array_job WHERE ended_at IS NULL ORDER BY id";
        let read = |row: &rusqlite::Row| {
            Ok(Unfinished {
                report: row.get::<_, Json<_>>(0)?.0,
                placement: row.get::<_, Option<Json<_>>>(1)?.map(|json| json.0),
                weight: SubmissionSize { own: row.get(2)?, shared: row.get(3)? },
                needs_client: row.get(4)?,
            })
        };
        self.0.prepare(query)?.query_map([], read)?.collect()
    }

    /// The cursors from which the stream can be resumed without a gap.
    pub fn cursors(&self) -> Result<std::ops::RangeInclusive<Cursor>> {
        let latest = last_serial(&self.0, "events")?;
        let first: Option<u64> = self
            .0
            .prepare_cached("SELECT min(cursor) FROM events")?
            .query_row([], |row| row.get(0))?;
        Ok(Cursor(first.map_or(latest, |first| first - 1))..=Cursor(latest))
    }

    pub fn events_after(&self, cursor: Cursor, limit: usize) -> Result<Vec<Event>> {
        self.0
            .prepare_cached("SELECT body FROM events WHERE cursor > ? ORDER BY cursor LIMIT ?")?
            .query_map(params![clamp(cursor.0), limit], |row| Ok(row.get::<_, Json<_>>(0)?.0))?
            .collect()
    }

    /// The time of the oldest event, in Unix seconds.
    pub fn oldest_event(&self) -> Result<Option<i64>> {
        self.0.query_row("SELECT min(time) FROM events", [], |row| row.get(0))
    }

    fn one<T: DeserializeOwned>(&self, query: &str, params: impl rusqlite::Params) -> Result<T> {
        self.0.prepare_cached(query)?.query_row(params, |row| Ok(row.get::<_, Json<T>>(0)?.0))
    }
}

fn last_serial(db: &Connection, table: &str) -> Result<u64> {
    let last = db
        .prepare_cached("SELECT seq FROM sqlite_sequence WHERE name = ?")?
        .query_row([table], |row| row.get(0));
    Ok(last.optional()?.unwrap_or(0))
}

fn write_controller_state(change: &Transaction, controller_state: &[StateEntry]) -> Result<()> {
    for (key, body) in controller_state {
        match body {
            Some(body) => {
                change.prepare_cached("REPLACE INTO memos VALUES (?, ?)")?.execute([key, body])?
            }
            None => change.prepare_cached("DELETE FROM memos WHERE key = ?")?.execute([key])?,
        };
    }
    Ok(())
}

fn job_event(report: &Report) -> Happening {
    Happening::Job { job: Box::new(report.summary()), verdict: report.verdict.clone() }
}

fn write_ending(
    change: &Transaction,
    report: &Report,
    ended_at: i64,
    notifies: bool,
) -> Result<()> {
    let id = report.id.0;
    kept_submissions::keep(change, report, ended_at)?;
    // Free the idempotency key, since the scheduler will resubmit a refused job under the same key.
    if report.verdict.cause == Some(Cause::Refused) {
        return run(change, "UPDATE jobs SET key = NULL WHERE id = ?", [id]);
    }
    if notifies { run(change, "INSERT OR IGNORE INTO notices VALUES (?)", [id]) } else { Ok(()) }
}

fn add_event(change: &Transaction, what: Happening) -> Result<Event> {
    insert_event(change, Cursor(last_serial(change, "events")? + 1), what)
}

fn insert_event(change: &Transaction, cursor: Cursor, what: Happening) -> Result<Event> {
    let event = Event { cursor, time: Timestamp::now(), what };
    let values = params![event.cursor.0, event.time.as_second(), Json(&event)];
    run(change, "INSERT INTO events VALUES (?, ?, ?)", values).map(|()| event)
}

fn commit_with_event(change: Transaction, what: Happening) -> Result<Event> {
    add_event(&change, what).and_then(|event| change.commit().map(|()| event))
}

fn commit_with_events(change: Transaction, reports: &[Report]) -> Result<Vec<Event>> {
    let cursors = (last_serial(&change, "events")? + 1..).map(Cursor);
    let events: Result<_> = reports
        .iter()
        .zip(cursors)
        .map(|(job, cursor)| insert_event(&change, cursor, job_event(job)))
        .collect();
    events.and_then(|events| change.commit().map(|()| events))
}

/// Moves an ended job to `attempts` to free its id: a controller that chooses ids reuses one for the next attempt.
pub(super) fn retire_id(change: &Transaction, id: JobId) -> Result<()> {
    let statement =
        "REPLACE INTO attempts SELECT NULL, id, report ->> '$.attempt', uid, ended_at, report
                     FROM jobs WHERE id = ? AND ended_at IS NOT NULL";
    run(change, statement, [id.0])?;
    run(change, "DELETE FROM jobs WHERE id = ? AND ended_at IS NOT NULL", [id.0])?;
    run(change, "DELETE FROM results WHERE id = ?", [id.0])?;
    kept_submissions::forget(change, id)?;
    run(change, "DELETE FROM notices WHERE job = ?", [id.0])
}
