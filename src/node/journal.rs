//! The durable record, in SQLite. Each change and its event are one transaction, on disk
//! before the call returns.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{bail, ensure};
use jiff::Timestamp;
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, OptionalExtension, Result, ToSql, Transaction, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ledger::Grant;
use super::status::Drain;
use crate::config;
use crate::fence::FencePlan;
use crate::job::{Cursor, Event, Happening, JobId, Report, Spot, Uid};
use crate::supervisor::Admitted;

/// "jfnc"
const APPLICATION_ID: u32 = 0x6a66_6e63;
/// Entry `n` takes a journal from version `n` to `n + 1`.
const MIGRATIONS: [&str; 5] = [
    include_str!("journal-1.sql"),
    include_str!("journal-2.sql"),
    include_str!("journal-3.sql"),
    include_str!("journal-4.sql"),
    include_str!("journal-5.sql"),
];
/// A job usually has three events, but can be suspended and resumed without end.
const EVENTS_KEPT_PER_JOB: u64 = 5;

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
    pub submission_bytes: u64,
    pub needs_client: bool,
}

pub struct Filter {
    pub ended_too: bool,
    pub uid: Option<Uid>,
    pub after: Option<JobId>,
    pub limit: usize,
}

/// A controller's key, and its new text or none.
pub type Memo = (String, Option<String>);

struct Json<T>(T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, slot: Assign) -> Result<()> {
        let text = serde_json::to_string(&self.0);
        text.map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?.into_sql(slot)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Json).map_err(FromSqlError::other)
    }
}

pub struct Journal(Connection);

impl Journal {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        // SQLite would make the file readable by all, and gives its side files the same mode.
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

    pub fn insert(
        &mut self,
        report: &Report,
        admitted: &Admitted,
        digest: Option<&[u8]>,
        memos: &[Memo],
    ) -> Result<Event> {
        let key = admitted.spec.key.as_ref();

        let change = self.0.transaction()?;
        write_memos(&change, memos)?;
        // A controller that chooses ids uses one again for a job's next attempt.
        change
            .prepare_cached("DELETE FROM jobs WHERE id = ? AND ended_at IS NOT NULL")?
            .execute([report.id.0])?;
        change.prepare_cached("DELETE FROM notices WHERE job = ?")?.execute([report.id.0])?;
        change
            .prepare_cached(
                "INSERT INTO jobs (id, uid, key, spec_digest, report) VALUES (?, ?, ?, ?, ?)",
            )?
            .execute(params![report.id.0, report.uid.0, key, digest, Json(report)])?;
        change
            .prepare_cached("INSERT INTO submissions VALUES (?, ?)")?
            .execute(params![report.id.0, Json(admitted)])?;
        commit_with_event(change, job_event(report))
    }

    /// With `notifies`, an ending is kept for the notify hook.
    pub fn update(
        &mut self,
        report: &Report,
        placement: Option<&Placement>,
        notifies: bool,
    ) -> Result<Event> {
        let ended_at = report.ended_at.map(Timestamp::as_second);
        let change = self.0.transaction()?;
        change
            .prepare_cached("UPDATE jobs SET report = ?, placement = ?, ended_at = ? WHERE id = ?")?
            .execute(params![Json(report), placement.map(Json), ended_at, report.id.0])?;
        if ended_at.is_some() {
            change
                .prepare_cached("DELETE FROM submissions WHERE job = ?")?
                .execute([report.id.0])?;
        }
        if ended_at.is_some() && notifies {
            change
                .prepare_cached("INSERT OR IGNORE INTO notices VALUES (?)")?
                .execute([report.id.0])?;
        }
        commit_with_event(change, job_event(report))
    }

    pub fn set_memos(&mut self, memos: &[Memo]) -> Result<()> {
        let change = self.0.transaction()?;
        write_memos(&change, memos)?;
        change.commit()
    }

    pub fn memos(&self) -> Result<BTreeMap<String, String>> {
        let mut query = self.0.prepare("SELECT key, body FROM memos")?;
        query.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
    }

    pub fn next_notice(&self) -> Result<Option<Report>> {
        self.one("SELECT report FROM notices JOIN jobs ON job = id ORDER BY job LIMIT 1", [])
            .optional()
    }

    pub fn forget_notice(&mut self, id: JobId) -> Result<()> {
        self.0.execute("DELETE FROM notices WHERE job = ?", [id.0]).map(drop)
    }

    pub fn set_drains(&mut self, drains: &[Drain], what: Happening) -> Result<Event> {
        let change = self.0.transaction()?;
        change.execute("DELETE FROM drain", [])?;
        for drain in drains {
            change.execute("INSERT INTO drain VALUES (?)", [Json(drain)])?;
        }
        commit_with_event(change, what)
    }

    /// Without a reason, puts the GPU back in service.
    pub fn set_withdrawn(
        &mut self,
        uuid: &str,
        reason: Option<&str>,
        boot_id: &str,
    ) -> Result<Event> {
        let change = self.0.transaction()?;
        change.execute(
            "DELETE FROM withdrawn_gpus WHERE uuid = ? OR boot_id != ?",
            [uuid, boot_id],
        )?;
        if let Some(reason) = reason {
            change
                .execute("INSERT INTO withdrawn_gpus VALUES (?, ?, ?)", [uuid, boot_id, reason])?;
        }
        commit_with_event(
            change,
            Happening::Gpu { uuid: uuid.to_owned(), withdrawn: reason.map(str::to_owned) },
        )
    }

    /// Reasons by UUID.
    pub fn withdrawn(&self, boot_id: &str) -> Result<BTreeMap<String, String>> {
        let mut query =
            self.0.prepare("SELECT uuid, reason FROM withdrawn_gpus WHERE boot_id = ?")?;
        query.query_map([boot_id], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
    }

    pub fn set_own_slices(&mut self, spots: &BTreeSet<Spot>, boot_id: &str) -> Result<()> {
        let change = self.0.transaction()?;
        change.execute("DELETE FROM own_slices", [])?;
        for spot in spots {
            change
                .prepare_cached("INSERT INTO own_slices VALUES (?, ?, ?, ?)")?
                .execute(params![spot.gpu, spot.profile_id, spot.start, boot_id])?;
        }
        change.commit()
    }

    pub fn own_slices(&self, boot_id: &str) -> Result<BTreeSet<Spot>> {
        let mut query =
            self.0.prepare("SELECT gpu, profile_id, start FROM own_slices WHERE boot_id = ?")?;
        let spot = |row: &rusqlite::Row| {
            Ok(Spot { gpu: row.get(0)?, profile_id: row.get(1)?, start: row.get(2)? })
        };
        query.query_map([boot_id], spot)?.collect()
    }

    pub fn drains(&self) -> Result<Vec<Drain>> {
        let mut query = self.0.prepare("SELECT body FROM drain ORDER BY rowid")?;
        query.query_map([], |row| Ok(row.get::<_, Json<_>>(0)?.0))?.collect()
    }

    pub fn report(&self, id: JobId) -> Result<Option<Report>> {
        self.one("SELECT report FROM jobs WHERE id = ?", [clamp(id.0)]).optional()
    }

    pub fn submission(&self, id: JobId) -> Result<Admitted> {
        self.one("SELECT body FROM submissions WHERE job = ?", [id.0])
    }

    pub fn find_key(&self, uid: Uid, key: &str) -> Result<Option<(JobId, Vec<u8>)>> {
        self.0
            .prepare_cached("SELECT id, spec_digest FROM jobs WHERE uid = ? AND key = ?")?
            .query_row(params![uid.0, key], |row| Ok((JobId(row.get(0)?), row.get(1)?)))
            .optional()
    }

    pub fn reports(&self, filter: &Filter) -> Result<Vec<Report>> {
        let after = clamp(filter.after.map_or(0, |id| id.0));
        self.0
            .prepare_cached("SELECT report FROM jobs WHERE id > ?1 AND (?2 IS NULL OR uid = ?2) ORDER BY id LIMIT ?3")?
            .query_map(params![after, filter.uid.map(|uid| uid.0), filter.limit], |row| Ok(row.get::<_, Json<_>>(0)?.0))?
            .collect()
    }

    pub fn unfinished(&self) -> Result<Vec<Unfinished>> {
        let query = "SELECT report, placement, octet_length(body), body ->> '$.spec.attach'
                     FROM jobs JOIN submissions ON job = id ORDER BY id";
        let read = |row: &rusqlite::Row| {
            Ok(Unfinished {
                report: row.get::<_, Json<_>>(0)?.0,
                placement: row.get::<_, Option<Json<_>>>(1)?.map(|json| json.0),
                submission_bytes: row.get(2)?,
                needs_client: row.get(3)?,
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

    /// Drops ended jobs and events that are past the retention limits.
    pub fn prune(&mut self, keep: &config::Journal, now: Timestamp) -> Result<()> {
        let oldest = now.as_second().saturating_sub_unsigned(keep.keep_for.0.as_secs());
        let jobs = keep.keep_jobs.get();
        let change = self.0.transaction()?;
        change.execute("DELETE FROM jobs WHERE ended_at < ?", [oldest])?;
        change.execute(
            "DELETE FROM jobs WHERE id IN (SELECT id FROM jobs WHERE ended_at IS NOT NULL
                                           ORDER BY ended_at DESC, id DESC LIMIT -1 OFFSET ?)",
            [jobs],
        )?;
        change.execute("DELETE FROM notices WHERE job NOT IN (SELECT id FROM jobs)", [])?;
        // Always from the front, even if the clock has jumped, so that what is kept has no gap.
        let surplus =
            last_serial(&change, "events")?.saturating_sub(u64::from(jobs) * EVENTS_KEPT_PER_JOB);
        change.execute(
            "DELETE FROM events WHERE cursor <= max(?, (SELECT coalesce(max(cursor), 0)
                                                        FROM events INDEXED BY events_by_time WHERE time < ?))",
            params![surplus, oldest],
        )?;
        change.commit()?;
        // The log still holds the environments of ended jobs. A reader may put this off.
        self.0.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")
    }

    fn one<T: DeserializeOwned>(&self, query: &str, params: impl rusqlite::Params) -> Result<T> {
        self.0.prepare_cached(query)?.query_row(params, |row| Ok(row.get::<_, Json<T>>(0)?.0))
    }
}

/// SQLite's integers are signed, and a caller may ask for any number.
fn clamp(number: u64) -> i64 {
    i64::try_from(number).unwrap_or(i64::MAX)
}

fn last_serial(db: &Connection, table: &str) -> Result<u64> {
    let last = db
        .prepare_cached("SELECT seq FROM sqlite_sequence WHERE name = ?")?
        .query_row([table], |row| row.get(0));
    Ok(last.optional()?.unwrap_or(0))
}

fn write_memos(change: &Transaction, memos: &[Memo]) -> Result<()> {
    for (key, body) in memos {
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

fn commit_with_event(change: Transaction, what: Happening) -> Result<Event> {
    let event =
        Event { cursor: Cursor(last_serial(&change, "events")? + 1), time: Timestamp::now(), what };
    change.prepare_cached("INSERT INTO events VALUES (?, ?, ?)")?.execute(params![
        event.cursor.0,
        event.time.as_second(),
        Json(&event)
    ])?;
    change.commit()?;
    Ok(event)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::{Span, Spec};
    use crate::launch::Account;

    fn add_job(journal: &mut Journal, ended_at: Option<Timestamp>) {
        let report = Report { id: journal.next_id().unwrap(), ended_at, ..Report::sample() };
        let account = Account::of_process(None, report.uid, 1);
        let admitted = Admitted::new(Spec::default(), account, Span::seconds(1));
        journal.insert(&report, &admitted, None, &[]).unwrap();
        journal.update(&report, None, false).unwrap();
    }

    fn ids(journal: &Journal) -> Vec<u64> {
        let everything = Filter { ended_too: true, uid: None, after: None, limit: 100 };
        journal.reports(&everything).unwrap().iter().map(|report| report.id.0).collect()
    }

    #[test]
    fn retention_spares_unfinished_jobs_and_reuses_no_id() {
        let directory = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(&directory.path().join("journal")).unwrap();
        let now = Timestamp::now();
        add_job(&mut journal, None);
        (0..9).for_each(|_| add_job(&mut journal, Some(now)));
        let keep =
            config::Journal { keep_jobs: 2.try_into().unwrap(), keep_for: Span::seconds(60) };
        journal.prune(&keep, now).unwrap();
        assert_eq!(
            (ids(&journal), journal.cursors().unwrap()),
            (vec![1, 9, 10], Cursor(10)..=Cursor(20))
        );
        journal.prune(&keep, now + std::time::Duration::from_secs(600)).unwrap();
        assert_eq!((ids(&journal), journal.cursors().unwrap()), (vec![1], Cursor(20)..=Cursor(20)));
        assert_eq!(journal.next_id().unwrap(), JobId(11));
    }

    #[test]
    fn refuses_a_later_version_and_a_strangers_database() {
        let directory = tempfile::tempdir().unwrap();
        let error =
            |name: &str| Journal::open(&directory.path().join(name)).err().unwrap().to_string();
        Journal::open(&directory.path().join("later"))
            .unwrap()
            .0
            .pragma_update(None, "user_version", 99)
            .unwrap();
        assert!(error("later").contains("version 99, from a later release"));
        Connection::open(directory.path().join("other"))
            .unwrap()
            .execute("CREATE TABLE t (a)", [])
            .unwrap();
        assert!(error("other").contains("not a jobfence journal"));
    }

    #[test]
    fn reads_all_of_version_1() {
        let (journal, _directory) = restore(include_str!("../../tests/formats/journal-1.sql"));
        assert_eq!(ids(&journal), [1, 2, 3]);
        assert!(journal.withdrawn("any").unwrap().is_empty());
        assert!(journal.own_slices("any").unwrap().is_empty());
        assert!(journal.next_notice().unwrap().is_none());
        let unfinished = journal.unfinished().unwrap();
        assert_eq!(
            unfinished.iter().map(|job| job.placement.is_some()).collect::<Vec<_>>(),
            [true, false]
        );
        assert_eq!(journal.submission(JobId(3)).unwrap().spec.env["GREETING"], "hello".into());
        assert_eq!(journal.find_key(Uid(1001), "nightly").unwrap().unwrap().0, JobId(1));
        assert_eq!(journal.drains().unwrap()[0].reason, "fan swap");
        assert_eq!(journal.events_after(Cursor(0), 100).unwrap().len(), 7);
    }

    #[test]
    fn opens_a_version_4_journal_whole() {
        let (journal, _directory) = restore(include_str!("../../tests/formats/journal-4.sql"));
        assert_eq!(ids(&journal), [1, 2, 3]);
        let [running, held] = &journal.unfinished().unwrap()[..] else { panic!() };
        let request = &running.placement.as_ref().unwrap().fence.request;
        assert_eq!((request.tmp_bytes.0, request.isolate_pids), (16 << 20, true));
        assert_eq!(running.report.requeue, Some(true));
        assert_eq!((held.report.held, held.report.attempt), (true, 2));
        assert_eq!(journal.submission(JobId(3)).unwrap().spec.env["GREETING"], "hello".into());
        assert_eq!(journal.drains().unwrap()[0].job, Some(JobId(3)));
        assert_eq!(journal.events_after(Cursor(9), 100).unwrap().len(), 6);
    }

    #[test]
    fn opens_a_version_5_journal_whole() {
        let (journal, _directory) = restore(include_str!("../../tests/formats/journal-5.sql"));
        let [running] = &journal.unfinished().unwrap()[..] else { panic!() };
        assert!(running.placement.as_ref().unwrap().fence.request.assigned);
        assert_eq!(
            journal.submission(JobId(9)).unwrap().hook_variables["SLURM_CLUSTER_NAME"],
            "test".into()
        );
        assert_eq!(journal.memos().unwrap().len(), 3);
    }

    fn restore(dump: &str) -> (Journal, tempfile::TempDir) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("journal");
        Connection::open(&path).unwrap().execute_batch(dump).unwrap();
        (Journal::open(&path).unwrap(), directory)
    }
}
