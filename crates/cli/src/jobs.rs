//! `submit`, `cancel`, `events`, and applying an action to a job or an array's tasks.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;

use super::args::SubmitArgs;
use super::client::Client;
use super::ending::{ReportFile, exit_status};
use super::events::{EventStream, StreamItem};
use super::render::{self, Output};
use super::target::{Target, own_job};
use super::wait::{Ending, wait_for_all};
use super::{bulk, progress, say};
use jobfence_runtime::launch::{Account, Who};
use jobfence_server::api::Action;
use jobfence_types::{Cursor, JobId, OsText, Report, Spec, State, Summary, Uid, first_directive};

const HOUR: Duration = Duration::from_secs(3600);

pub fn submit(args: SubmitArgs, client: &Client, out: Output) -> anyhow::Result<u8> {
    let spec = args.job.into_spec()?;
    let spec = Spec {
        key: args.key.or(spec.key),
        attach: false,
        parent: own_job().filter(|_| args.wait),
        array: args.array.or(spec.array),
        hold: args.hold || spec.hold,
        ..spec
    };
    warn_of_directives(&spec);
    let report_file = ReportFile::open(args.report.as_deref())?;
    let job = client.submit(&spec)?;
    job.notes.iter().for_each(say);
    if !(args.wait && out.json) {
        out.show(&job, |job| job.id.to_string())?;
    }
    if !args.wait {
        return Ok(0);
    }
    let shows_progress = std::io::stderr().is_terminal() && !out.json;
    shows_progress.then(|| progress::follow(job.id.into(), client)).transpose()?;
    let jobs = wait_for_all(job.id.into(), out.json || report_file.is_some(), client, |_| Ok(()))?;
    let job = Ending::worst(&jobs)?;
    report_file.map(|file| file.write(job)).transpose()?;
    out.confirm(job)?;
    let status = exit_status(&job.result().verdict);
    if status != 0 && !out.json {
        say(job.render());
    }
    Ok(status)
}

/// Warns that `submit ./job.sh` ignores `#SBATCH` lines. It runs the script as a shell would, unlike `sbatch`.
fn warn_of_directives(spec: &Spec) {
    const HEADER_BYTES: u64 = 64 * 1024;
    let Some(program) = spec.command.first().filter(|_| spec.script.is_none()) else { return };
    let path = spec.chdir.as_ref().map_or(Path::new("."), OsText::as_path).join(program.as_path());
    let mut header = Vec::new();
    // A program that we cannot read may still be one that the job can run.
    let is_read = path.is_file()
        && File::open(path)
            .and_then(|file| file.take(HEADER_BYTES).read_to_end(&mut header))
            .is_ok();
    if let Some((_, prefix)) = first_directive(&header).filter(|_| is_read) {
        say(format!(
            "the {prefix} lines of {program} have no effect; `jobfence sbatch` obeys them"
        ));
    }
}

/// Applies `act` to every item, even after an error, and returns the highest exit status.
fn for_each<T>(
    items: impl IntoIterator<Item = T>,
    mut act: impl FnMut(T) -> anyhow::Result<u8>,
) -> u8 {
    let status = |item| {
        act(item).unwrap_or_else(|error| {
            say(format!("{error:#}"));
            1
        })
    };
    items.into_iter().map(status).max().unwrap_or_default()
}

pub fn cancel(names: &[Target], client: &Client, out: Output) -> u8 {
    // Cancel the job that we run in last, since that kills this process too.
    let mut names = names.to_vec();
    names.sort_by_key(|target| Some(target.name.job) == own_job());
    for_each(names, |target| {
        let ids: Vec<JobId> = target.jobs(client)?.iter().map(|job| job.id).collect();
        let [id] = ids[..] else {
            client.cancel_all(&ids)?;
            return out.confirm(&client.find(target.name)?).map(|()| 0);
        };
        let job = client.act(id, "cancel")?;
        let state = job.verdict.state;
        if state.has_ended() && state != State::Cancelled {
            say(format!("job {} had already ended as {state}", job.reference()));
        }
        out.confirm(&job).map(|()| 0)
    })
}

/// A job, or those tasks of an array that satisfy `is_fit`.
fn fit_jobs(
    target: Target,
    is_fit: fn(&Summary) -> bool,
    client: &Client,
) -> anyhow::Result<Vec<Summary>> {
    let mut jobs = target.jobs(client)?;
    if jobs.iter().any(is_fit) {
        jobs.retain(is_fit);
    } else {
        // Try one anyway, to get the daemon's error message.
        jobs.truncate(1);
    }
    Ok(jobs)
}

/// For requests that each job's supervisor takes.
pub fn act_on_each(
    target: Target,
    is_fit: fn(&Summary) -> bool,
    client: &Client,
    out: Output,
    act: impl Fn(&Client, JobId) -> anyhow::Result<Report>,
) -> anyhow::Result<u8> {
    let mut jobs = fit_jobs(target, is_fit, client)?;
    // The job that we run in comes last, since the request may kill or freeze this process too.
    jobs.sort_by_key(|job| Some(job.id) == own_job());
    Ok(for_each(jobs, |job| out.confirm(&act(client, job.id)?).map(|()| 0)))
}

pub fn act_on_all(
    target: Target,
    is_fit: fn(&Summary) -> bool,
    action: &Action,
    client: &Client,
    out: Output,
) -> anyhow::Result<u8> {
    let jobs = fit_jobs(target, is_fit, client)?;
    let jobs = Vec::from_iter(&jobs);
    bulk::act(jobs.iter().map(|job| (*job, action.clone())).collect(), client)
        .print(&jobs, client, out)
}

pub fn uid_of(name: String) -> anyhow::Result<Uid> {
    let listed = Account::look_up(&Who::Name(name.clone()))?.map(|account| account.uid);
    listed.or(name.parse().ok()).with_context(|| format!("--user: there is no user {name:?}"))
}

pub fn events(
    after: Option<Cursor>,
    job: Option<JobId>,
    client: &Client,
    out: Output,
) -> anyhow::Result<()> {
    let mut stream = EventStream::open(client, after, job)?;
    loop {
        match stream.next(HOUR)? {
            StreamItem::Event(event) if out.json => render::print(&serde_json::to_string(&event)?)?,
            StreamItem::Event(event) => render::print(&render::event(&event))?,
            StreamItem::Nothing => {}
            StreamItem::HangUp => stream.resume()?,
        }
    }
}
