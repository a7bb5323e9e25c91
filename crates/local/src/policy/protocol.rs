//! Messages between the daemon and the policy helper, each one line of JSON.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::records::{Job, JobDesc, Partition};
use super::transcript::Transcript;
use jobfence_types::{Bytes, Span, Uid};

pub const ROLE: &str = "run-policy";

#[derive(Clone, Serialize, Deserialize)]
pub struct Script {
    pub path: PathBuf,
    /// The user other than root who may own the file. `None` skips the check, when a script is only tested.
    pub admin: Option<Uid>,
    pub timeout: Span,
    pub memory: Bytes,
    pub keeps_debug_lines: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Task {
    pub script: Script,
    /// If `None`, the script is only loaded.
    pub call: Option<Call>,
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub job_desc: JobDesc,
    /// The job that is to be changed; none for a submission.
    pub job: Option<Job>,
    pub partitions: Vec<Partition>,
    pub qos_priorities: BTreeMap<String, i32>,
    pub caller: Uid,
}

#[derive(Serialize, Deserialize)]
pub enum FromHelper {
    /// Answered with a list of [`Job`].
    WantJobs,
    Done(Ending, Transcript),
}

#[derive(Serialize, Deserialize)]
pub enum Ending {
    Loaded,
    Accepted(Box<JobDesc>),
    Rejected { code: String },
    Failed(Fault),
}

#[derive(Serialize, Deserialize)]
pub struct Fault {
    pub line: Option<usize>,
    pub problem: String,
}

impl Fault {
    pub fn nowhere(problem: impl Into<String>) -> Self {
        Self { line: None, problem: problem.into() }
    }
}
