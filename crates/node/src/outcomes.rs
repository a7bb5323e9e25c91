//! What a request about many jobs did to each.

use std::collections::BTreeMap;

use crate::{Error, Result};
use jobfence_types::{JobId, Report};

/// Each job's new report, or why it was left as it was.
#[derive(Default)]
pub struct Outcomes(pub BTreeMap<JobId, Result<Report>>);

impl Outcomes {
    /// Records a refusal, or else passes the value on.
    pub fn unless_refused<T>(&mut self, id: JobId, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.0.insert(id, Err(error))).ok()
    }

    /// Adds the outcomes of some jobs. An error is that of each.
    pub fn add(&mut self, ids: &[JobId], result: Result<Self>) {
        match result {
            Ok(more) => self.0.extend(more.0),
            Err(error) => self.0.extend(ids.iter().map(|id| (*id, Err(error.clone())))),
        }
    }

    pub fn of(mut self, id: JobId) -> Result<Report> {
        self.0.remove(&id).unwrap_or(Err(Error::NoSuchJob(id)))
    }
}
