//! Reads and replaces jobs' submissions, and queues ended jobs again.

use std::collections::BTreeMap;

use rusqlite::types::{FromSql, ValueRef};
use rusqlite::{OptionalExtension, Result, Transaction, params};

use super::sql::{Json, clamp, run};
use super::{Journal, commit_with_events, history, kept_submissions};
use crate::quota::SubmissionSize;
use jobfence_runtime::supervisor::Admitted;
use jobfence_types::{Event, JobId, Report};

impl Journal {
    /// Always there for a job that has not ended.
    pub fn kept_submission(&self, id: JobId) -> Result<Option<Admitted>> {
        let Some(body) = self.own_body(id)? else { return Ok(None) };
        if body.is_empty() {
            return self.array_submission(id);
        }
        let Json::<Admitted>(mut own) = Json::column_result(ValueRef::Text(body.as_bytes()))?;
        if std::mem::take(&mut own.has_array_inputs) {
            let Some(shared) = self.array_submission(id)? else { return Ok(None) };
            own.is_environment_erased |= shared.is_environment_erased;
            own.spec.script = shared.spec.script;
            if !own.is_environment_erased {
                own.spec.env = shared.spec.env;
            }
        }
        Ok(Some(own))
    }

    /// The text of a job's own submission. It is empty for a task that has only its array's.
    pub fn own_body(&self, id: JobId) -> Result<Option<String>> {
        let mut query = self.0.prepare_cached("SELECT body FROM submissions WHERE job = ?")?;
        query.query_row([clamp(id.0)], |row| row.get(0)).optional()
    }

    fn array_submission(&self, task: JobId) -> Result<Option<Admitted>> {
        self.one("SELECT body FROM arrays JOIN jobs ON job = array_job WHERE id = ?", [task.0])
            .optional()
    }

    /// What to store as the new submission of this job, and of any other task of its array.
    pub fn body_for(&self, id: JobId, admitted: &Admitted) -> Result<String> {
        let mut own = admitted.clone();
        // With --no-requeue the array's environment is erased at its end, though the task may have lost that option.
        if let Some(Admitted { spec, .. }) = self.array_submission(id)?
            && (&spec.env, &spec.script) == (&own.spec.env, &own.spec.script)
            && spec.requeue != Some(false)
        {
            (own.spec.env, own.spec.script, own.has_array_inputs) = (BTreeMap::new(), None, true);
        }
        Json(own).to_text()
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

    /// Replaces the reports and the submissions of jobs that have not started.
    pub fn amend(&mut self, reports: &[Report], body: &str) -> Result<Vec<Event>> {
        let change = self.0.transaction()?;
        reports.iter().try_for_each(|report| replace(&change, report, Some(body)))?;
        commit_with_events(change, reports)
    }

    /// Replaces ended jobs' reports with their next attempts', and their submissions if `body` is given.
    pub fn rerun(
        &mut self,
        ended: &[Report],
        next: &[Report],
        body: Option<&str>,
    ) -> Result<Vec<Event>> {
        let change = self.0.transaction()?;
        for (ended, next) in ended.iter().zip(next) {
            if next.attempt > ended.attempt {
                history::keep_attempt(&change, ended)?;
            } else {
                run(&change, "DELETE FROM notices WHERE job = ?", [next.id.0])?;
            }
            kept_submissions::take_back(&change, ended)?;
            run(&change, "UPDATE jobs SET ended_at = NULL WHERE id = ?", [next.id.0])?;
            replace(&change, next, body)?;
        }
        commit_with_events(change, next)
    }
}

fn replace(change: &Transaction, report: &Report, body: Option<&str>) -> Result<()> {
    let id = report.id.0;
    run(change, "UPDATE jobs SET report = ? WHERE id = ?", params![Json(report), id])?;
    body.map_or(Ok(()), |body| {
        run(change, "UPDATE submissions SET body = ? WHERE job = ?", params![body, id])
    })
}
