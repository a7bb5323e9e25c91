//! Builds a new journal from the readable rows of a damaged one. The old file is not modified until the new one
//! is complete, so a crash during recovery loses no more data.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rusqlite::types::{Value, ValueRef};
use rusqlite::{
    Connection, ErrorCode, OpenFlags, OptionalExtension, Result, Row, params, params_from_iter,
};
use serde::de::DeserializeOwned;

use super::{Journal, Json, Placement, Serials, run};
use crate::status::Drain;
use jobfence_runtime::launch::Account;
use jobfence_runtime::supervisor::Admitted;
use jobfence_types::{Event, JobId, JobResult, Report, Span, Spec};

type Check = fn(&Row) -> bool;

const TABLES: [(&str, Check); 11] = [
    ("jobs", |row| holds::<Report>(row, "report") && holds::<Placement>(row, "placement")),
    ("submissions", |row| {
        row.get::<_, String>("body").is_ok_and(|body| body.is_empty())
            || holds::<Admitted>(row, "body")
    }),
    ("arrays", |row| holds::<Admitted>(row, "body")),
    ("events", |row| holds::<Event>(row, "body")),
    ("drain", |row| holds::<Drain>(row, "body")),
    ("withdrawn_gpus", |_| true),
    ("own_slices", |_| true),
    ("notices", |_| true),
    ("memos", |_| true),
    ("results", |row| holds::<JobResult>(row, "body")),
    ("attempts", |row| holds::<Report>(row, "report")),
];
const SIDE_FILES: [&str; 2] = ["-wal", "-shm"];
/// The suffix of a new journal that is complete.
const READY: &str = ".ready";
/// The gid for a placeholder submission, since a report does not record the user's group.
const NO_GROUP: u32 = 65_534;

fn holds<T: DeserializeOwned>(row: &Row, column: &str) -> bool {
    row.get::<_, Option<Json<T>>>(column).is_ok()
}

/// Whether `admitted` is the placeholder for a lost submission. It is enough to clean up a job, but not to run it.
pub fn is_stand_in(admitted: &Admitted, job: &Report) -> bool {
    admitted.spec.command.is_empty() && admitted.spec.script.is_none() && !job.requested.assigned
}

/// The path of an unfinished replacement. Dropping this deletes the files, which may be large.
struct Draft(PathBuf);

impl Draft {
    fn remove(&self) -> io::Result<()> {
        let mut files = SIDE_FILES.into_iter().chain([""]);
        files.try_for_each(|side| was_there(fs::remove_file(beside(&self.0, side))).map(drop))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            tracing::warn!("cannot remove {}: {error}", self.0.display());
        }
    }
}

pub struct Replacement {
    pub journal: Journal,
    /// Whether the extent of the loss is known: nothing is missing except the rows in `unreadable`.
    pub is_loss_known: bool,
    /// The table and rowid of each unreadable row. A job's rowid is its id.
    pub unreadable: Vec<(&'static str, i64)>,
    /// The highest job id and cursor that the old journal is known to have issued.
    serials: Serials,
    path: PathBuf,
    draft: Draft,
}

impl Journal {
    /// Opens a damaged journal read-only, for `Replacement`. `None` if there is nothing to read.
    pub fn open_damaged(path: &Path) -> Option<Self> {
        // Do not open an empty file: SQLite would delete its WAL.
        fs::metadata(path).ok().filter(|file| file.len() > 0)?;
        let db = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY).ok()?;
        // This pragma lets SQLite read a file that is shorter than its header says.
        db.execute_batch("PRAGMA writable_schema = ON").ok()?;
        Some(Self(db))
    }

    fn is_sound(&self) -> bool {
        let verdict = self.0.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0));
        verdict.is_ok_and(|verdict: String| verdict == "ok")
    }
}

impl Replacement {
    pub fn begin(path: &Path, old: Option<&Journal>) -> anyhow::Result<Self> {
        let draft = Draft(beside(path, ".new"));
        draft.remove()?;
        let serials = old.and_then(|old| Serials::of(old).ok());
        let mut new = Self {
            journal: Journal::open(&draft.0)?,
            is_loss_known: serials.is_some() && old.is_some_and(Journal::is_sound),
            unreadable: Vec::new(),
            serials: serials.unwrap_or_default(),
            path: path.to_owned(),
            draft,
        };
        // `seal` commits this transaction.
        new.journal.0.execute_batch("BEGIN")?;
        if let Some(old) = old {
            TABLES.into_iter().try_for_each(|(table, check)| new.copy(&old.0, table, check))?;
        }
        let lacks = |wanted| new.unreadable.iter().any(|(table, _)| *table == wanted);
        // The stored events must be contiguous, so delete all of them if any may be missing.
        if !new.is_loss_known || lacks("events") {
            new.journal.0.execute("DELETE FROM events", [])?;
        }
        new.is_loss_known &= !lacks("drain");
        Ok(new)
    }

    fn copy(&mut self, old: &Connection, table: &'static str, check: Check) -> Result<()> {
        // These tables do not exist before version 7, so their absence is not data loss.
        let version = old.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0));
        if ["results", "attempts"].contains(&table) && version.is_ok_and(|version| version < 7) {
            return Ok(());
        }
        let reads_on = |after: i64| {
            let next =
                old.query_row(&rows_after(table), [after], |row| row.get::<_, i64>(0)).optional();
            next.is_ok_and(|next| next.is_none_or(|number| number > after))
        };
        let mut after = 0;
        while !self.copy_from(old, table, check, &mut after)? {
            self.is_loss_known = false;
            let Some(next) = end_of_damage(after, reads_on) else { break };
            after = next;
        }
        Ok(())
    }

    /// Copies rows past `after`, and returns whether it reached the end. Only the new journal's errors are `Err`.
    fn copy_from(
        &mut self,
        old: &Connection,
        table: &'static str,
        check: Check,
        after: &mut i64,
    ) -> Result<bool> {
        let Ok(mut query) = old.prepare(&rows_after(table)) else { return Ok(false) };
        let Ok(mut rows) = query.query([*after]) else { return Ok(false) };
        let new = &self.journal.0;
        let width = new.prepare(&format!("SELECT * FROM {table}"))?.column_count();
        let marks = vec!["?"; width].join(",");
        let mut insert = new.prepare(&format!("INSERT INTO {table} VALUES ({marks})"))?;
        loop {
            let row = match rows.next() {
                Ok(Some(row)) => row,
                end => return Ok(end.is_ok()),
            };
            match row.get(0) {
                Ok(number) if number > *after => *after = number,
                _ => return Ok(false),
            }
            let values: Option<Vec<Value>> = (1..=width).map(|at| value_of(row, at)).collect();
            match values.filter(|_| check(row)).map(|all| insert.execute(params_from_iter(all))) {
                Some(Ok(_)) => {}
                Some(Err(error))
                    if error.sqlite_error_code() != Some(ErrorCode::ConstraintViolation) =>
                {
                    return Err(error);
                }
                _ => self.unreadable.push((table, *after)),
            }
        }
    }

    /// Writes the current state of an unfinished job, overwriting any row copied from the old journal.
    pub fn restore(&mut self, job: &Report, placement: Option<&Placement>) -> Result<()> {
        let (array, index) = job.queue.array.map(|task| (task.job.0, task.index)).unzip();
        let key = job.queue.key.as_ref().filter(|_| array.is_none_or(|first| first == job.id.0));
        // If the job's row was lost, so is its spec digest. Store an empty digest, which matches any spec.
        let statement = "INSERT OR REPLACE INTO jobs
                         (id, uid, key, spec_digest, report, placement, array_job, array_index)
                         VALUES (?1, ?2, ?3, coalesce((SELECT spec_digest FROM jobs WHERE id = ?1), x''),
                                 ?4, ?5, ?6, ?7)";
        let values =
            params![job.id.0, job.uid.0, key, Json(job), placement.map(Json), array, index];
        self.journal.0.prepare_cached(statement)?.execute(values).map(drop)
    }

    /// Deletes the submission of a job that must not start again.
    pub fn forget_submission(&mut self, id: JobId) -> Result<()> {
        self.serials.job = self.serials.job.max(id.0);
        self.journal.0.execute("DELETE FROM submissions WHERE job = ?", [id.0]).map(drop)
    }

    /// Deletes the jobs that the old journal lists as unfinished but that are not in `ids`: they have ended.
    pub fn keep_unfinished_only(&mut self, ids: &BTreeSet<JobId>) -> Result<()> {
        let statement = "DELETE FROM jobs WHERE ended_at IS NULL
                         AND id NOT IN (SELECT value FROM json_each(?))";
        self.journal.0.execute(statement, [Json(ids)]).map(drop)
    }

    /// Makes the tables consistent, commits, and returns the unfinished jobs whose submissions are lost.
    /// After this call, `journal` can be written normally.
    pub fn finalize(&mut self) -> Result<Vec<JobId>> {
        // Ended jobs lose their submissions, since nothing would say any more when to erase them.
        self.journal.0.execute_batch(
            "DELETE FROM submissions WHERE job NOT IN (SELECT id FROM jobs WHERE ended_at IS NULL);
             DELETE FROM arrays WHERE NOT EXISTS
                 (SELECT 1 FROM jobs WHERE array_job = job AND ended_at IS NULL);
             COMMIT",
        )?;
        let mut serials = self.serials.max(Serials::of(&self.journal)?);
        if !self.is_loss_known {
            serials = serials.max(Serials::saved_serials(&self.path).unwrap_or_default()).leap();
        }
        let change = self.journal.0.transaction()?;
        run(&change, "DELETE FROM sqlite_sequence", [])?;
        let statement = "INSERT INTO sqlite_sequence VALUES ('jobs', ?), ('events', ?)";
        run(&change, statement, [serials.job, serials.cursor])?;
        let query = "SELECT report FROM jobs LEFT JOIN submissions AS own ON own.job = id
                     LEFT JOIN arrays ON arrays.job = array_job WHERE ended_at IS NULL
                     AND (own.body IS NULL OR (arrays.body IS NULL
                          AND coalesce(nullif(own.body, '') ->> '$.has_array_inputs', own.body = '')))";
        let read = |row: &Row| Ok(row.get::<_, Json<Report>>(0)?.0);
        let lost_submissions: Vec<_> =
            change.prepare(query)?.query_map([], read)?.collect::<Result<_>>()?;
        for job in &lost_submissions {
            let values = params![job.id.0, Json(stand_in(job))];
            run(&change, "REPLACE INTO submissions VALUES (?, ?)", values)?;
        }
        change.commit()?;
        Ok(lost_submissions.iter().map(|job| job.id).collect())
    }

    /// Replaces the old journal. Returns the new one, and the backup path of the old files if there were any.
    pub fn install(self) -> anyhow::Result<(Journal, Option<PathBuf>)> {
        let Self { journal, path, draft, .. } = self;
        // Closing would also checkpoint, but would not report a failure.
        journal.0.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
        journal.0.close().map_err(|(_, error)| error)?;
        // Delete the `.ready` file on an error, since the daemon then keeps the old journal. Only a crash may leave it.
        let ready = Draft(beside(&path, READY));
        fs::rename(&draft.0, &ready.0)?;
        sync_directory_of(&path)?;
        let kept = swap(&path)?;
        Ok((Journal::open(&path)?, kept))
    }

    /// Completes an `install` that was interrupted by a crash.
    pub fn resume(path: &Path) -> io::Result<()> {
        if beside(path, READY).try_exists()? {
            let kept = swap(path)?;
            let kept_as = kept.as_deref().and_then(Path::to_str);
            tracing::error!(kept_as, "the journal {} was damaged, and is replaced", path.display());
        }
        Ok(())
    }
}

/// Backs up the journal with its WAL and shm files, and renames the `.ready` file over it.
fn swap(path: &Path) -> io::Result<Option<PathBuf>> {
    let kept = beside(path, &Timestamp::now().strftime(".damaged-%Y%m%dT%H%M%S%.3f").to_string());
    // Hard link and not rename, so that the journal's path always exists.
    let mut is_kept = was_there(fs::hard_link(path, &kept))?;
    for side in SIDE_FILES {
        is_kept |= was_there(fs::rename(beside(path, side), beside(&kept, side)))?;
    }
    fs::rename(beside(path, READY), path)?;
    sync_directory_of(path)?;
    Ok(is_kept.then_some(kept))
}

fn sync_directory_of(path: &Path) -> io::Result<()> {
    path.parent().into_iter().try_for_each(|directory| File::open(directory)?.sync_all())
}

/// Avoids `rowid > ?`, for which SQLite would first read the given row, whose page may be the corrupt one.
fn rows_after(table: &str) -> String {
    format!("SELECT rowid, * FROM {table} WHERE rowid >= ? + 1 ORDER BY rowid")
}

/// The first row number above `bad` after which a table can be read again.
fn end_of_damage(mut bad: i64, reads_on: impl Fn(i64) -> bool) -> Option<i64> {
    let mut stride = 1_i64;
    while !reads_on(bad.checked_add(stride)?) {
        (bad, stride) = (bad + stride, stride.saturating_mul(2));
    }
    // The last stride may have skipped many readable rows, or all of them, so bisect it.
    let mut good = bad + stride;
    while good - bad > 1 {
        let middle = bad.midpoint(good);
        *(if reads_on(middle) { &mut good } else { &mut bad }) = middle;
    }
    Some(good)
}

fn stand_in(job: &Report) -> Admitted {
    let mut account = Account::of_process(None, job.uid, NO_GROUP);
    account.name.clone_from(&job.user);
    let spec = Spec { name: Some(job.name.clone()), chdir: job.chdir.clone(), ..Spec::default() };
    Admitted::new(spec, account, Span::seconds(0))
}

fn value_of(row: &Row, column: usize) -> Option<Value> {
    // A journal of an earlier version lacks the last columns.
    Some(match row.get_ref(column).unwrap_or(ValueRef::Null) {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => Value::Integer(number),
        ValueRef::Real(number) => Value::Real(number),
        ValueRef::Text(text) => Value::Text(str::from_utf8(text).ok()?.to_owned()),
        ValueRef::Blob(bytes) => Value::Blob(bytes.to_vec()),
    })
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn was_there(result: io::Result<()>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true),
    }
}
