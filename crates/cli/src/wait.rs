//! Waiting for jobs and arrays, whose reports the journal may prune meanwhile.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Serialize;

use super::client::{Client, is_not_found, no_such_job};
use super::ending::{ReportFile, exit_status};
use super::render::{self, Output};
use super::{progress, sweep};
use jobfence_types::{JobId, JobRef, JobResult, Report, printable};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Serialize)]
#[serde(untagged)]
pub enum Ending {
    Report(Box<Report>),
    Pruned(JobResult),
}

impl Ending {
    pub fn result(&self) -> JobResult {
        match self {
            Self::Report(report) => report.result(),
            Self::Pruned(result) => result.clone(),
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
    client: &Client,
    on_end: impl Fn(&Ending) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<Ending>> {
    let known = client.results(name)?;
    let mut jobs = Vec::from_iter(known.into_iter().map(|job| (job.id, job.pruned.then_some(job))));
    if jobs.is_empty() {
        // Either the job is another user's, which the wait will report, or the daemon is from an earlier release.
        jobs.extend(client.find(name)?.iter().map(|job| (job.id, None)));
    }
    ensure!(!jobs.is_empty(), no_such_job(name));
    let wait = |(id, pruned): (JobId, Option<JobResult>)| {
        let ending = pruned.map_or_else(|| wait_for(id, client), |it| Ok(Ending::Pruned(it)))?;
        on_end(&ending).map(|()| ending)
    };
    jobs.into_iter().map(wait).collect()
}

fn wait_for(id: JobId, client: &Client) -> anyhow::Result<Ending> {
    match client.wait(id, HOUR, || Ok(())) {
        Err(error) if is_not_found(&error) => {
            let result = client.results(id.into())?.into_iter().find(|result| result.id == id);
            result.map(Ending::Pruned).ok_or(error)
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
    let mut ended = Vec::new();
    for name in names {
        let is_watched = io::stdout().is_terminal() && io::stderr().is_terminal() && !out.json;
        if is_watched && progress::follow(*name, client)? {
            let tasks = wait_for_all(*name, client, |_| Ok(()))?;
            print_summary(*name, &Vec::from_iter(tasks.iter().map(Ending::result)))?;
            ended.extend(tasks);
        } else {
            ended.extend(wait_for_all(*name, client, |job| out.show(job, Ending::render))?);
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
