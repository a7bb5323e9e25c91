//! The node's ordered stream of changes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ids::id;
use super::{Summary, Uid, Verdict};

id! {
    /// A place in the event stream. Later events have higher cursors, also across restarts.
    Cursor(u64)
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub cursor: Cursor,
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    #[serde(flatten)]
    pub what: Happening,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Happening {
    /// A job entered a state.
    Job { job: Box<Summary>, verdict: Verdict },
    /// The node stopped starting jobs.
    Drained { by: Uid, reason: String },
    /// The node starts jobs again.
    Resumed { by: Uid },
    /// A GPU was withdrawn for this reason or, with none, put back in service.
    Gpu { uuid: String, withdrawn: Option<String> },
}

impl Event {
    pub fn job(&self) -> Option<&Summary> {
        match &self.what {
            Happening::Job { job, .. } => Some(job),
            _ => None,
        }
    }
}
