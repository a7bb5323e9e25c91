//! A job's result: the short record that dependencies and `wait` need, which is kept after the report is pruned.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{JobId, JobRef, Report, State, Uid, Verdict};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobResult {
    pub id: JobId,
    /// `ID_INDEX` for a task of an array, and otherwise the id.
    pub reference: JobRef,
    pub uid: Uid,
    #[serde(flatten)]
    pub verdict: Verdict,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub started_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub ended_at: Option<Timestamp>,
    /// Whether the journal has dropped the job's report, and keeps only this.
    pub pruned: bool,
}

impl Report {
    pub fn result(&self) -> JobResult {
        JobResult {
            id: self.id,
            reference: self.reference(),
            uid: self.uid,
            verdict: self.verdict.clone(),
            started_at: self.started_at,
            ended_at: self.ended_at,
            pruned: false,
        }
    }
}

impl JobResult {
    pub fn has_failed(&self) -> bool {
        self.verdict.state.has_ended() && self.verdict.state != State::Completed
    }

    /// The task that represents an array: the last that has not ended, else the first that did not
    /// complete, else the last. So it is COMPLETED only if all are.
    pub fn decisive(all: &[Self]) -> Option<&Self> {
        let unfinished = all.iter().rfind(|job| !job.verdict.state.has_ended());
        unfinished.or_else(|| all.iter().find(|job| job.has_failed())).or(all.last())
    }
}
