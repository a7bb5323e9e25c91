//! Job history in the journal: earlier attempts, pruning, and the short results kept for pruned jobs.

use std::collections::BTreeSet;

use jiff::Timestamp;
use rusqlite::{Result, Transaction, params};

use super::retention::{Family, expired};
use super::{Journal, Json, clamp, kept_submissions, last_serial, run};
use jobfence_types::{JobId, JobRef, JobResult, Report, Uid, config};

/// A job usually has three events, but can be suspended and resumed any number of times.
const EVENTS_KEPT_PER_JOB: u64 = 5;
/// About 30 MB.
const RESULTS_KEPT_PER_USER: u32 = 100_000;
/// A job can requeue itself any number of times.
const ATTEMPTS_KEPT_PER_JOB: u32 = 10_000;

#[derive(Clone, Copy)]
pub struct AttemptFilter {
    /// Only attempts that ended at or after this time.
    pub since: Option<Timestamp>,
    pub uid: Option<Uid>,
    /// Only the attempts of the job with this id, or of the tasks of this array.
    pub job: Option<JobId>,
    /// The serial number of the last attempt on the previous page.
    pub after: u64,
    pub limit: usize,
}

impl Journal {
    /// Stores the final reports of attempts whose jobs are being requeued. Idempotent.
    pub fn keep_attempts(&mut self, endings: &[&Report]) -> Result<()> {
        let change = self.0.transaction()?;
        endings.iter().try_for_each(|ending| keep_attempt(&change, ending))?;
        change.commit()
    }

    /// The matching attempts, each with its serial number.
    pub fn attempts(&self, filter: &AttemptFilter) -> Result<Vec<(u64, Report)>> {
        let mut query = self.0.prepare_cached(
            "SELECT serial, report FROM attempts WHERE serial > ?1 AND (?2 IS NULL OR uid = ?2)
             AND coalesce(ended_at >= ?3, TRUE)
             AND (?5 IS NULL OR job = ?5 OR job IN (SELECT id FROM jobs WHERE array_job = ?5))
             ORDER BY serial LIMIT ?4",
        )?;
        let (uid, since) = (filter.uid.map(|uid| uid.0), filter.since.map(Timestamp::as_second));
        let values = params![
            clamp(filter.after),
            uid,
            since,
            filter.limit,
            filter.job.map(|id| clamp(id.0))
        ];
        query.query_map(values, |row| Ok((row.get(0)?, row.get::<_, Json<_>>(1)?.0)))?.collect()
    }

    /// The results of the pruned jobs that match a job or array reference, sorted by id.
    pub fn pruned_results(
        &self,
        JobRef { job, index }: JobRef,
        after: JobId,
        limit: usize,
    ) -> Result<Vec<JobResult>> {
        let mut query = self.0.prepare_cached(
            "SELECT id, body FROM results WHERE id = ?1 AND ?2 IS NULL AND id > ?3 UNION
             SELECT id, body FROM results
             WHERE family = ?1 AND (?2 IS NULL OR array_index = ?2) AND id > ?3
             ORDER BY id LIMIT ?4",
        )?;
        let values = params![clamp(job.0), index, clamp(after.0), clamp(limit as u64)];
        query.query_map(values, |row| Ok(row.get::<_, Json<_>>(1)?.0))?.collect()
    }

    /// Deletes the reports and events that are past the retention limits, except the jobs and arrays in `spared`.
    pub fn prune(
        &mut self,
        keep: &config::Journal,
        spared: &BTreeSet<JobId>,
        now: Timestamp,
    ) -> Result<()> {
        let oldest = now.as_second().saturating_sub_unsigned(keep.keep_for.0.as_secs());
        let max_jobs = u64::from(keep.keep_jobs.get());
        let change = self.0.transaction()?;
        let mut families = ended_families(&change)?;
        let unannounced = awaiting_notice(&change)?;
        // A pending notification keeps a job only until `keep_for`, since the notify hook may have been removed.
        families.retain(|family| {
            !spared.contains(&family.id)
                && (family.ended_at < oldest || !unannounced.contains(&family.id))
        });
        let mut users = BTreeSet::new();
        for id in expired(families, max_jobs, oldest, now.as_second()) {
            users.extend(reduce_to_results(&change, id)?);
        }
        for uid in users {
            let statement = "DELETE FROM results WHERE uid = ?1 AND family <
                (SELECT family FROM results WHERE uid = ?1 ORDER BY family DESC LIMIT 1 OFFSET ?2)";
            run(&change, statement, [uid.0, RESULTS_KEPT_PER_USER - 1])?;
        }
        let age = keep.keep_environment_for.0.as_secs();
        kept_submissions::expire(&change, now.as_second().saturating_sub_unsigned(age))?;
        change.execute("DELETE FROM notices WHERE job NOT IN (SELECT id FROM jobs)", [])?;
        // Always delete a prefix, even if the clock has jumped, so that the remaining cursors are contiguous.
        let surplus =
            last_serial(&change, "events")?.saturating_sub(max_jobs * EVENTS_KEPT_PER_JOB);
        change.execute(
            "DELETE FROM events WHERE cursor <= max(?, (SELECT coalesce(max(cursor), 0)
                                                        FROM events INDEXED BY events_by_time WHERE time < ?))",
            params![surplus, oldest],
        )?;
        change.commit()?;
        // Truncate the WAL, which still holds the erased environments. An open reader can delay this.
        self.0.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")
    }
}

pub(super) fn keep_attempt(change: &Transaction, ending: &Report) -> Result<()> {
    let ended_at = ending.ended_at.unwrap_or_else(Timestamp::now).as_second();
    let values = params![ending.id.0, ending.attempt, ending.uid.0, ended_at, Json(ending)];
    run(change, "INSERT OR IGNORE INTO attempts VALUES (NULL, ?, ?, ?, ?, ?)", values)?;
    let surplus = [ending.id.0, ending.attempt.saturating_sub(ATTEMPTS_KEPT_PER_JOB).into()];
    run(change, "DELETE FROM attempts WHERE job = ? AND attempt <= ?", surplus)
}

fn ended_families(change: &Transaction) -> Result<Vec<Family>> {
    let mut query = change.prepare_cached(
        "SELECT id, uid, 1, ended_at FROM jobs INDEXED BY jobs_for_pruning
         WHERE array_job IS NULL AND ended_at IS NOT NULL UNION ALL
         SELECT array_job, uid, count(*), max(ended_at) FROM jobs INDEXED BY jobs_for_pruning
         WHERE array_job IS NOT NULL GROUP BY uid, array_job HAVING count(ended_at) = count(*)",
    )?;
    let read = |row: &rusqlite::Row| {
        let (id, uid) = (JobId(row.get(0)?), Uid(row.get(1)?));
        Ok(Family { id, uid, jobs: row.get(2)?, ended_at: row.get(3)? })
    };
    query.query_map([], read)?.collect()
}

/// The jobs and arrays for which the notify hook has not run yet.
fn awaiting_notice(change: &Transaction) -> Result<BTreeSet<JobId>> {
    let query = "SELECT coalesce(array_job, id) FROM notices JOIN jobs ON job = id";
    change.prepare_cached(query)?.query_map([], |row| row.get(0).map(JobId))?.collect()
}

/// Replaces the reports of a job or array with short results, and returns its owner.
fn reduce_to_results(change: &Transaction, family: JobId) -> Result<Option<Uid>> {
    let mut removal = change
        .prepare_cached("DELETE FROM jobs WHERE id = ?1 OR array_job = ?1 RETURNING report")?;
    let read = |row: &rusqlite::Row| Ok(row.get::<_, Json<Report>>(0)?.0.result());
    let results: Vec<_> = removal.query_map([family.0], read)?.collect::<Result<_>>()?;
    for result in &results {
        let body = Json(JobResult { pruned: true, ..result.clone() });
        let values = params![result.id.0, result.uid.0, family.0, result.reference.index, body];
        run(change, "REPLACE INTO results VALUES (?, ?, ?, ?, ?)", values)?;
        run(change, "DELETE FROM attempts WHERE job = ?", [result.id.0])?;
        kept_submissions::forget(change, result.id)?;
    }
    Ok(results.first().map(|result| result.uid))
}
