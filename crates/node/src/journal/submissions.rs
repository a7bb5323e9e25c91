//! Reads a job's submission, and queues an ended job again.

use rusqlite::{OptionalExtension, Result, params};

use super::sql::{Json, clamp, run};
use super::{Journal, commit_with_event, history, job_event, kept_submissions};
use crate::quota::SubmissionSize;
use jobfence_runtime::supervisor::Admitted;
use jobfence_types::{Event, JobId, Report};

impl Journal {
    /// Always there for a job that has not ended.
    pub fn kept_submission(&self, id: JobId) -> Result<Option<Admitted>> {
        let query = "SELECT coalesce(nullif(own.body, ''), arrays.body)
                     FROM submissions AS own JOIN jobs ON own.job = id
                     LEFT JOIN arrays ON arrays.job = array_job WHERE id = ?";
        let found = self
            .0
            .prepare_cached(query)?
            .query_row([clamp(id.0)], |row| row.get::<_, Option<Json<_>>>(0));
        Ok(found.optional()?.flatten().map(|json| json.0))
    }

    pub fn submission(&self, id: JobId) -> Result<Admitted> {
        self.kept_submission(id)?.ok_or(rusqlite::Error::QueryReturnedNoRows)
    }

    pub fn submission_size(&self, id: JobId) -> Result<SubmissionSize> {
        let query = "SELECT octet_length(own.body), coalesce(octet_length(arrays.body), 0)
                     FROM submissions AS own JOIN jobs ON own.job = id
                     LEFT JOIN arrays ON arrays.job = array_job WHERE id = ?";
        self.0
            .prepare_cached(query)?
            .query_row([id.0], |row| Ok(SubmissionSize { own: row.get(0)?, shared: row.get(1)? }))
    }

    /// Replaces an ended job's report with its next attempt's, and its submission if `changed` is given.
    pub fn rerun(
        &mut self,
        ended: &Report,
        next: &Report,
        changed: Option<&Admitted>,
    ) -> Result<Event> {
        let (change, id) = (self.0.transaction()?, next.id.0);
        if next.attempt > ended.attempt {
            history::keep_attempt(&change, ended)?;
        } else {
            run(&change, "DELETE FROM notices WHERE job = ?", [id])?;
        }
        kept_submissions::take_back(&change, ended)?;
        run(
            &change,
            "UPDATE jobs SET report = ?, ended_at = NULL WHERE id = ?",
            params![Json(next), id],
        )?;
        if let Some(admitted) = changed {
            run(
                &change,
                "UPDATE submissions SET body = ? WHERE job = ?",
                params![Json(admitted), id],
            )?;
        }
        commit_with_event(change, job_event(next))
    }
}
