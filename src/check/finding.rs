//! One result line of `doctor`'s output.

use serde::Serialize;

use jobfence_node::{Probe, Severity};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Ok,
    /// Jobs run, but with weaker enforcement or a missing feature.
    Gap,
    /// The daemon will not start, or no job will.
    Fail,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub grade: Grade,
    pub detail: String,
    #[serde(rename = "mend")]
    pub fix: Option<String>,
}

impl Finding {
    pub(super) fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, grade: Grade::Ok, detail: detail.into(), fix: None }
    }

    pub(super) fn lacking(
        check: &'static str,
        grade: Grade,
        detail: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self { check, grade, detail: detail.into(), fix: Some(fix.into()) }
    }
}

impl From<Probe> for Finding {
    fn from(Probe { check, detail, problem }: Probe) -> Self {
        match problem {
            None => Self::ok(check, detail),
            Some((Severity::Warning, fix)) => Self::lacking(check, Grade::Gap, detail, fix),
            Some((_, fix)) => Self::lacking(check, Grade::Fail, detail, fix),
        }
    }
}
