//! Waiting for jobs and arrays, whose reports the journal may prune meanwhile.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Serialize;

use super::client::{Client, ListParams, is_not_found, no_such_job};
use super::ending::{ReportFile, exit_status};
use super::events::await_end;
use super::render::{self, Output};
use super::{progress, sweep};
use jobfence_types::{JobId, JobRef, JobResult, Report, printable};

const HOUR: Duration = Duration::from_secs(3600);
/// One less than the daemon's page, so that one request gets them.
const MAX_READ_AHEAD: usize = 199;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Ending {
    Report(Box<Report>),
    /// For a job that is pruned, or whose report is not needed.
    Result(JobResult),
}

impl Ending {
    pub fn result(&self) -> JobResult {
        match self {
            Self::Report(report) => report.result(),
            Self::Result(result) => result.clone(),
        }
    }

    pub fn render(&self) -> String {
        render::result(&self.result())
    }

    /// The first job that did not end as COMPLETED, or else the last job.
    pub fn worst(all: &[Self]) -> anyhow::Result<&Self> {
        all.iter().find(|job| job.result().has_failed()).or(all.last()).context("no job was named")
    }
}

/// Waits for a job, or for each task of an array in turn, and calls `on_end` as each has ended.
pub fn wait_for_all(
    name: JobRef,
    wants_reports: bool,
    client: &Client,
    on_end: impl Fn(&Ending) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<Ending>> {
    let is_enough =
        |job: &JobResult| job.pruned || (!wants_reports && job.verdict.state.has_ended());
    let mut jobs = Vec::from_iter(
        client.results(name)?.into_iter().map(|job| (job.id, is_enough(&job).then_some(job))),
    );
    if jobs.is_empty() {
        // Either the job is another user's, which the wait will report, or the daemon is from an earlier release.
        jobs.extend(client.find(name)?.iter().map(|job| (job.id, None)));
    }
    ensure!(!jobs.is_empty(), no_such_job(name));
    let (mut endings, mut known, mut read_ahead) = (Vec::new(), BTreeMap::new(), 1);
    for (place, (id, result)) in jobs.iter().enumerate() {
        let ending = match result.clone().map(Ending::Result).or_else(|| known.remove(id)) {
            Some(ending) => ending,
            None => {
                let ending = wait_for(*id, client)?;
                // The array's own id would give all tasks.
                let next = jobs
                    .iter()
                    .skip(place + 1)
                    .take(read_ahead)
                    .map(|(id, _)| *id)
                    .filter(|id| *id != name.job);
                known = ended_among(next.map(JobRef::from).collect(), client)?;
                // Read further ahead while that finds tasks that have ended.
                read_ahead = (known.len() * 4).clamp(1, MAX_READ_AHEAD);
                ending
            }
        };
        on_end(&ending)?;
        endings.push(ending);
    }
    Ok(endings)
}

fn ended_among(ids: Vec<JobRef>, client: &Client) -> anyhow::Result<BTreeMap<JobId, Ending>> {
    if ids.is_empty() {
        return Ok(BTreeMap::new());
    }
    let jobs = client.reports(&ListParams { all: true, ids, ..ListParams::default() })?;
    let ended = jobs.into_iter().filter(|job| job.verdict.state.has_ended());
    Ok(ended.map(|job| (job.id, Ending::Report(job.into()))).collect())
}

fn wait_for(id: JobId, client: &Client) -> anyhow::Result<Ending> {
    match await_end(client, id, HOUR, || Ok(())) {
        Err(error) if is_not_found(&error) => {
            let result = client.results(id.into())?.into_iter().find(|result| result.id == id);
            result.map(Ending::Result).ok_or(error)
        }
        report => Ok(Ending::Report(Box::new(report?))),
    }
}

pub fn wait(
    names: &[JobRef],
    report: Option<&Path>,
    client: &Client,
    out: Output,
) -> anyhow::Result<u8> {
    ensure!(
        report.is_none() || names.len() == 1,
        "--report holds one job, and {} were named; use --json for several",
        names.len()
    );
    let report_file = ReportFile::open(report)?;
    let (mut ended, wants_reports) = (Vec::new(), out.json || report.is_some());
    for name in names {
        let is_watched = io::stdout().is_terminal() && io::stderr().is_terminal() && !out.json;
        if is_watched && progress::follow(*name, client)? {
            let tasks = wait_for_all(*name, wants_reports, client, |_| Ok(()))?;
            print_summary(*name, &Vec::from_iter(tasks.iter().map(Ending::result)))?;
            ended.extend(tasks);
        } else {
            ended.extend(wait_for_all(*name, wants_reports, client, |job| {
                out.show(job, Ending::render)
            })?);
        }
    }
    let job = Ending::worst(&ended)?;
    report_file.map(|file| file.write(job)).transpose()?;
    Ok(exit_status(&job.result().verdict))
}

fn print_summary(array: JobRef, tasks: &[JobResult]) -> io::Result<()> {
    render::print(&format!(
        "array {array}: {}",
        sweep::counts(tasks.iter().map(|task| task.verdict.state))
    ))?;
    sweep::failure_groups(tasks)
        .iter()
        .try_for_each(|group| render::print(&printable(&group.render())))
}
