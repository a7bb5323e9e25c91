//! `jobfence show`: prints a job's report, and for an array first a summary of its tasks' states.

use std::collections::BTreeMap;

use anyhow::Context;
use serde::Serialize;

use super::client::{Client, no_such_job};
use super::render::{self, Output};
use super::target::Target;
use jobfence_types::{JobId, JobResult, Report, State};

/// Applies to text output only. JSON lists all failures.
const MAX_FAILURES_SHOWN: usize = 10;

/// In JSON, one task's report plus an `array` field, so that programs that expect a report can read it.
#[derive(Serialize)]
struct ArrayReport {
    #[serde(flatten)]
    decisive_task: Report,
    array: ArraySummary,
}

#[derive(Serialize)]
struct ArraySummary {
    id: JobId,
    state: State,
    /// The number of tasks in each state.
    tasks: BTreeMap<String, usize>,
    failures: Vec<JobResult>,
}

pub fn show(target: Target, client: &Client, out: Output) -> anyhow::Result<()> {
    let jobs = target.jobs(client)?;
    let first = jobs.first().ok_or_else(|| no_such_job(target.name))?;
    // Fetched for an array too, so that for another user's array the error names its owner.
    let report = client.report(first.id)?;
    if jobs.len() == 1 {
        return out.show(&report, render::report);
    }
    let results = client.results(target.name)?;
    let decisive = JobResult::decisive(&results).context(
        "the daemon cannot sum up an array until it is restarted; name a task, as in ID_INDEX",
    )?;
    let is_under_way = !decisive.verdict.state.has_ended()
        && results.iter().any(|task| task.verdict.state == State::Running);
    let mut tasks = BTreeMap::new();
    results.iter().for_each(|task| *tasks.entry(task.verdict.state.to_string()).or_default() += 1);
    let array = ArraySummary {
        id: target.name.job,
        state: if is_under_way { State::Running } else { decisive.verdict.state },
        tasks,
        failures: results.iter().filter(|task| task.has_failed()).cloned().collect(),
    };
    out.show(
        &ArrayReport { decisive_task: client.report(decisive.id)?, array },
        ArrayReport::render,
    )
}

impl ArrayReport {
    fn render(&self) -> String {
        let (ArraySummary { id, state, tasks, failures }, task) =
            (&self.array, &self.decisive_task);
        let counts = Vec::from_iter(tasks.iter().map(|(state, count)| format!("{count} {state}")));
        let mut rows = vec![
            ("array", format!("{id} ({}) of {}", task.name, task.user)),
            ("state", state.to_string()),
            ("tasks", counts.join(", ")),
        ];
        let shown = failures.iter().take(MAX_FAILURES_SHOWN);
        rows.extend(shown.map(|failure| ("failure", render::result(failure))));
        if let more @ 1.. = failures.len().saturating_sub(MAX_FAILURES_SHOWN) {
            rows.push(("", format!("and {more} more, which --json lists")));
        }
        format!(
            "{}\n\nOne of its tasks follows; `jobfence show {id}_INDEX` gives any other.\n\n{}",
            render::table(rows.into_iter().map(|(label, value)| [label.to_owned(), value])),
            render::report(task)
        )
    }
}
