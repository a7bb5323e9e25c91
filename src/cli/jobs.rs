//! The commands for queued jobs that take more than one call.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::args::SubmitArgs;
use super::client::{Client, Heard};
use super::ending::{ReportFile, exit_status};
use super::render::{self, Output};
use super::say;
use crate::api::JobList;
use crate::job::{Cursor, JobId, Report, Spec};
use crate::launch::{Account, Who};

const HOUR: Duration = Duration::from_secs(3600);

pub fn submit(args: SubmitArgs, client: &Client, out: Output) -> anyhow::Result<u8> {
    let spec = args.job.into_spec()?;
    let spec = Spec { key: args.key.or(spec.key), attach: false, ..spec };
    let report_file = ReportFile::open(args.report.as_deref())?;
    let job = client.submit(&spec)?;
    job.notes.iter().for_each(say);
    if !(args.wait && out.json) {
        out.show(&job, |job| job.id.to_string())?;
    }
    if !args.wait {
        return Ok(0);
    }
    let job = client.patiently(|| client.wait(job.id, HOUR, || Ok(())))?;
    report_file.map(|file| file.write(&job)).transpose()?;
    out.confirm(&job)?;
    let status = exit_status(&job.verdict);
    if status != 0 && !out.json {
        say(render::ending(&job));
    }
    Ok(status)
}

pub fn wait(
    ids: &[JobId],
    report: Option<&Path>,
    client: &Client,
    out: Output,
) -> anyhow::Result<u8> {
    ensure!(
        report.is_none() || ids.len() == 1,
        "--report holds one job, and {} were named; use --json for several",
        ids.len()
    );
    let mut report_file = ReportFile::open(report)?;
    let mut status = 0;
    for id in ids {
        let job = client.wait(*id, HOUR, || Ok(()))?;
        report_file.take().map(|file| file.write(&job)).transpose()?;
        out.show(&job, render::ending)?;
        if status == 0 {
            status = exit_status(&job.verdict);
        }
    }
    Ok(status)
}

/// One job's refusal does not spare the others.
pub fn cancel(ids: &[JobId], client: &Client, out: Output) -> anyhow::Result<u8> {
    let mut status = 0;
    for id in ids {
        match client.act(*id, "cancel") {
            Ok(job) => confirm_cancel(&job, out)?,
            Err(error) => {
                say(format!("{error:#}"));
                status = 1;
            }
        }
    }
    Ok(status)
}

fn confirm_cancel(job: &Report, out: Output) -> anyhow::Result<()> {
    let state = job.verdict.state;
    if state.has_ended() && state != crate::job::State::Cancelled {
        say(format!("job {} had already ended as {state}", job.id));
    }
    out.confirm(job)
}

pub fn list(all: bool, user: Option<String>, client: &Client, out: Output) -> anyhow::Result<()> {
    let mut query = format!("all={all}");
    if let Some(name) = user {
        let listed = Account::look_up(&Who::Name(name.clone()))?.map(|account| account.uid);
        let uid = listed
            .or(name.parse().ok())
            .with_context(|| format!("--user: there is no user {name:?}"))?;
        query += &format!("&uid={uid}");
    }
    let mut jobs = Vec::new();
    let mut after = Some(JobId(0));
    while let Some(id) = after {
        let page: JobList = client.get(&format!("/v1/jobs?{query}&after={id}"))?;
        jobs.extend(page.jobs);
        after = page.next;
    }
    out.show(&jobs[..], render::jobs)
}

pub fn events(
    after: Option<Cursor>,
    job: Option<JobId>,
    client: &Client,
    out: Output,
) -> anyhow::Result<()> {
    let mut stream = client.events(after, job)?;
    loop {
        match stream.next(HOUR)? {
            Heard::Event(event) if out.json => render::print(&serde_json::to_string(&event)?)?,
            Heard::Event(event) => render::print(&render::event(&event))?,
            Heard::Nothing => {}
            Heard::HangUp => stream.resume()?,
        }
    }
}
