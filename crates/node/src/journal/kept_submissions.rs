//! The submissions of ended jobs: kept so that a job can be shown and run again, but its environment only for a while.

use rusqlite::{OptionalExtension, Result, Transaction, params};

use super::sql::run;
use jobfence_types::{Bytes, JobId, Report};

/// Beyond this, a user's oldest are dropped.
const MAX_BYTES_PER_USER: Bytes = Bytes::mib(256);

/// A row of `submissions` or of `arrays`.
#[derive(Clone, Copy)]
struct Stored {
    job: u64,
    is_array: bool,
}

impl Stored {
    fn of_job(job: &Report) -> (Self, Option<Self>) {
        let shared = job.queue.array.map(|task| Self { job: task.job.0, is_array: true });
        (Self { job: job.id.0, is_array: false }, shared)
    }

    fn select(
        change: &Transaction,
        query: &str,
        values: impl rusqlite::Params,
    ) -> Result<Vec<Self>> {
        let read = |row: &rusqlite::Row| Ok(Self { job: row.get(0)?, is_array: row.get(1)? });
        change.prepare_cached(query)?.query_map(values, read)?.collect()
    }

    fn table(self) -> &'static str {
        if self.is_array { "arrays" } else { "submissions" }
    }

    fn keep(self, change: &Transaction, job: &Report, ended_at: i64) -> Result<()> {
        let table = self.table();
        // A task that shares its array's submission has an empty body. So, for this purpose, has a damaged one.
        let query = format!(
            "SELECT octet_length(body), coalesce(body ->> '$.spec.attach' OR NOT (body ->> '$.spec.requeue'), FALSE)
             FROM {table} WHERE job = ? AND json_valid(body)"
        );
        let found = change
            .prepare_cached(&query)?
            .query_row([self.job], |row| Ok((row.get::<_, u64>(0)?, row.get(1)?)));
        let Some((bytes, never_runs_again)) = found.optional()? else { return Ok(()) };
        let values = params![self.job, self.is_array, job.uid.0, ended_at, bytes];
        run(change, "REPLACE INTO kept_submissions VALUES (?, ?, ?, ?, ?, TRUE)", values)?;
        if never_runs_again { self.erase_environment(change) } else { Ok(()) }
    }

    fn erase_environment(self, change: &Transaction) -> Result<()> {
        let table = self.table();
        let statement = format!(
            "UPDATE {table} SET body = json_set(body, '$.spec.env', json('{{}}'), '$.is_environment_erased', json('true'))
             WHERE job = ? AND json_valid(body)"
        );
        run(change, &statement, [self.job])?;
        let statement = format!(
            "UPDATE kept_submissions SET has_environment = FALSE,
             bytes = coalesce((SELECT octet_length(body) FROM {table} WHERE job = ?1), 0) WHERE job = ?1 AND is_array = ?2"
        );
        run(change, &statement, params![self.job, self.is_array])
    }

    fn unmark(self, change: &Transaction) -> Result<()> {
        run(
            change,
            "DELETE FROM kept_submissions WHERE job = ? AND is_array = ?",
            params![self.job, self.is_array],
        )
    }

    fn delete(self, change: &Transaction) -> Result<()> {
        run(change, &format!("DELETE FROM {} WHERE job = ?", self.table()), [self.job])?;
        self.unmark(change)
    }
}

pub(super) fn keep(change: &Transaction, job: &Report, ended_at: i64) -> Result<()> {
    let (own, shared) = Stored::of_job(job);
    // Its controller knows what it ran.
    if job.requested.assigned {
        return own.delete(change);
    }
    own.keep(change, job, ended_at)?;
    let Some(shared) = shared else { return Ok(()) };
    let query = "SELECT 1 FROM jobs WHERE array_job = ? AND ended_at IS NULL";
    if change.prepare_cached(query)?.exists([shared.job])? {
        Ok(())
    } else {
        shared.keep(change, job, ended_at)
    }
}

/// For a job that is queued again.
pub(super) fn take_back(change: &Transaction, job: &Report) -> Result<()> {
    let (own, shared) = Stored::of_job(job);
    shared.into_iter().chain([own]).try_for_each(|stored| stored.unmark(change))
}

/// For a job that is pruned, and with it any array that has its id.
pub(super) fn forget(change: &Transaction, id: JobId) -> Result<()> {
    [false, true].into_iter().try_for_each(|is_array| Stored { job: id.0, is_array }.delete(change))
}

/// Erases the environments of the jobs that ended by `oldest`, and holds each user to the limit.
pub(super) fn expire(change: &Transaction, oldest: i64) -> Result<()> {
    let query =
        "SELECT job, is_array FROM kept_submissions WHERE has_environment AND ended_at <= ?";
    Stored::select(change, query, [oldest])?
        .into_iter()
        .try_for_each(|it| it.erase_environment(change))?;
    let query = "SELECT job, is_array FROM (
                     SELECT job, is_array, sum(bytes) OVER (PARTITION BY uid ORDER BY ended_at DESC, job DESC) AS total
                     FROM kept_submissions
                     WHERE uid IN (SELECT uid FROM kept_submissions GROUP BY uid HAVING sum(bytes) > ?1)
                 ) WHERE total > ?1";
    Stored::select(change, query, [MAX_BYTES_PER_USER.0])?
        .into_iter()
        .try_for_each(|it| it.delete(change))
}
