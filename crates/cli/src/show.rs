//! `jobfence show`: prints a job's report, what it runs and its earlier attempts; for an array, first its tasks' states.

use std::collections::BTreeMap;

use anyhow::Context;
use serde::Serialize;

use super::client::{Client, no_such_job};
use super::figures;
use super::render::{self, Output};
use super::submitted::{print_script, printable_lines, script_of, shell_line};
use super::sweep::{self, FailureGroup};
use super::target::Target;
use jobfence_runtime::hooks::node_name;
use jobfence_server::api::AttemptQuery;
use jobfence_types::{Cause, JobId, JobResult, Report, State, Submitted};

/// These limits apply to text only.
const MAX_GROUPS_SHOWN: usize = 10;
const MAX_ATTEMPTS_SHOWN: usize = 50;
const MAX_SCRIPT_LINES: usize = 20;

/// In JSON, a report with further fields, so that programs that expect a report can read it.
#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    job: Report,
    submission: Option<Submitted>,
    /// The earlier ones, oldest first.
    attempts: Vec<Report>,
    /// If set, `job` is the task that decides the array's state.
    #[serde(skip_serializing_if = "Option::is_none")]
    array: Option<ArraySummary>,
}

#[derive(Serialize)]
struct ArraySummary {
    id: JobId,
    state: State,
    /// The number of tasks in each state.
    tasks: BTreeMap<String, usize>,
    failures: Vec<JobResult>,
    causes: Vec<FailureGroup>,
    #[serde(skip)]
    counts: String,
}

pub fn show(target: Target, only_script: bool, client: &Client, out: Output) -> anyhow::Result<()> {
    let jobs = target.jobs(client)?;
    let first = jobs.first().ok_or_else(|| no_such_job(target.name))?;
    if only_script {
        return Ok(print_script(&script_of(first.id, client)?)?);
    }
    // Fetched for an array too, so that for another user's array the error names its owner.
    let (mut job, mut array) = (client.report(first.id)?, None);
    if jobs.len() > 1 {
        let results = client.results(target.name)?;
        let decisive = JobResult::decisive(&results).context(
            "the daemon cannot sum up an array until it is restarted; name a task, as in ID_INDEX",
        )?;
        job = client.report(decisive.id)?;
        array = Some(ArraySummary::of(target.name.job, decisive.verdict.state, &results));
    }
    let query = AttemptQuery { job: Some(job.id), since: None, uid: None, after: None };
    let mut attempts = if job.attempt > 1 { client.attempts(query)? } else { Vec::new() };
    attempts.retain(|earlier| earlier.id == job.id && earlier.attempt < job.attempt);
    out.show(&Shown { submission: client.submitted(job.id)?, job, attempts, array }, Shown::render)
}

impl ArraySummary {
    fn of(id: JobId, decisive: State, results: &[JobResult]) -> Self {
        let states = || results.iter().map(|task| task.verdict.state);
        let is_under_way = !decisive.has_ended() && states().any(|state| state == State::Running);
        let mut tasks = BTreeMap::new();
        states().for_each(|state| *tasks.entry(state.to_string()).or_default() += 1);
        Self {
            id,
            state: if is_under_way { State::Running } else { decisive },
            tasks,
            failures: results.iter().filter(|task| task.has_failed()).cloned().collect(),
            causes: sweep::failure_groups(results),
            counts: sweep::counts(states()),
        }
    }

    fn render(&self, task: &Report) -> String {
        let Self { id, state, causes, counts, .. } = self;
        let mut rows = vec![
            ("array", format!("{id} ({}) of {}", task.name, task.user)),
            ("state", state.to_string()),
            ("tasks", counts.clone()),
        ];
        rows.extend(causes.iter().take(MAX_GROUPS_SHOWN).map(|group| ("failed", group.render())));
        if let more @ 1.. = causes.len().saturating_sub(MAX_GROUPS_SHOWN) {
            rows.push(("", format!("and {more} more causes, which --json lists")));
        }
        let limits = [(Cause::MemoryLimit, " --mem SIZE"), (Cause::TimeLimit, " --time TIME")];
        let hit = limits
            .into_iter()
            .filter(|(cause, _)| causes.iter().any(|group| group.cause == Some(*cause)));
        let options = String::from_iter(hit.map(|(_, option)| option));
        rows.extend(
            (!causes.is_empty())
                .then(|| ("rerun", format!("jobfence requeue {id} --failed{options}"))),
        );
        format!(
            "{}\n\nOne of its tasks follows; `jobfence show {id}_INDEX` gives any other.\n\n",
            render::table(rows.into_iter().map(|(label, value)| [label.to_owned(), value])),
        )
    }
}

impl Shown {
    fn render(&self) -> String {
        let mut job = self.job.clone();
        // The table of attempts says the same, and more.
        let repeated = Vec::from_iter(self.attempts.iter().map(Report::attempt_note));
        job.notes.retain(|note| !repeated.contains(note));
        // A report keeps the notes of its earlier attempts.
        let earlier = job
            .notes
            .iter_mut()
            .filter(|note| self.attempts.last().is_some_and(|it| it.notes.contains(note)));
        earlier.for_each(|note| note.insert_str(0, "before this attempt: "));
        let array = self.array.as_ref().map(|array| array.render(&job)).unwrap_or_default();
        let parts =
            [Some(array + &render::report(&job, self.rows())), self.attempts(), self.script()];
        Vec::from_iter(parts.into_iter().flatten()).join("\n\n")
    }

    fn rows(&self) -> Vec<(&'static str, Option<String>)> {
        let (job, submission) = (&self.job, self.submission.as_ref());
        let line = |words: &[_]| Some(shell_line(words)).filter(|line| !line.is_empty());
        let has_script = submission.is_some_and(|it| it.script.is_some());
        let ports = Some(Vec::from_iter(job.ports.iter().map(u16::to_string)))
            .filter(|all| !all.is_empty());
        let tunnel = ports.as_ref().filter(|_| job.ended_at.is_none()).map(|all| {
            let forwards =
                String::from_iter(all.iter().map(|port| format!(" -L {port}:localhost:{port}")));
            format!("ssh -N{forwards} {}@{}", job.user, node_name())
        });
        vec![
            ("script", job.script_path.as_ref().map(ToString::to_string)),
            (
                if has_script { "arguments" } else { "command" },
                submission.and_then(|it| line(&it.command)),
            ),
            ("image", submission.and_then(|it| Some(it.container.as_ref()?.image.to_string()))),
            ("directory", submission.and(job.chdir.as_ref()).map(ToString::to_string)),
            ("submit line", submission.and_then(|it| line(&it.submit_line))),
            ("ports", ports.map(|all| all.join(", "))),
            ("tunnel", tunnel),
        ]
    }

    fn attempts(&self) -> Option<String> {
        let header =
            ["ATTEMPT", "STARTED", "STATE", "TIME", "CPU TIME", "MEMORY", "GPU MEMORY", "REASON"]
                .map(str::to_owned);
        let row = |job: &Report| {
            let usage = &job.usage;
            let peak = format!("{} of {}", usage.memory_peak_bytes, job.requested.memory_bytes);
            [
                job.attempt.to_string(),
                job.started_at.map_or("-".to_owned(), render::time),
                if job.was_requeued() {
                    "REQUEUED".to_owned()
                } else {
                    job.verdict.state.to_string()
                },
                render::seconds(usage.elapsed_seconds),
                figures::if_measured(
                    usage.has_cpu_time(),
                    render::seconds(usage.clocked_cpu_seconds()),
                ),
                figures::if_measured(usage.memory_peak_bytes.0 > 0, peak),
                usage.gpu.as_ref().map_or("-".to_owned(), |gpu| gpu.memory_peak_bytes.to_string()),
                job.verdict.reason.clone(),
            ]
        };
        let hidden = self.attempts.len().saturating_sub(MAX_ATTEMPTS_SHOWN);
        let table = render::table(
            [header]
                .into_iter()
                .chain(self.attempts.iter().skip(hidden).chain([&self.job]).map(row)),
        );
        let more = (hidden > 0).then(|| format!("\nand {hidden} before these, which --json lists"));
        (!self.attempts.is_empty()).then(|| table + &more.unwrap_or_default())
    }

    fn script(&self) -> Option<String> {
        let mut lines = printable_lines(self.submission.as_ref()?.script.as_ref()?);
        let (count, name) = (lines.len(), self.job.reference());
        lines.truncate(MAX_SCRIPT_LINES);
        let title = match count > MAX_SCRIPT_LINES {
            true => format!(
                "Its script begins; `jobfence show {name} --script` prints all {count} lines"
            ),
            false => "Its script".to_owned(),
        };
        Some(format!("{title}\n  {}", lines.join("\n  ")))
    }
}
