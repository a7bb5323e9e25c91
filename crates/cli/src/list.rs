//! `jobfence list`: a line for each job, and one for each array.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::args::ListArgs;
use super::client::{Client, ListParams};
use super::jobs::uid_of;
use super::render::{self, Output};
use super::sweep;
use jobfence_types::{JobRef, Span, State, Summary, TimeLimit};

const HEADER: [&str; 10] =
    ["ID", "USER", "STATE", "CPUS", "GPUS", "MEMORY", "TIME", "LIMIT", "NAME", "DETAIL"];

pub fn list(
    ListArgs { all, user, tasks }: ListArgs,
    client: &Client,
    out: Output,
) -> anyhow::Result<()> {
    let wanted = ListParams { all, uid: user.map(uid_of).transpose()?, ..ListParams::default() };
    let mut jobs = client.jobs(&wanted)?;
    let arrays =
        BTreeSet::from_iter(jobs.iter().filter_map(|job| Some(JobRef::from(job.queue.array?.job))));
    if !(all || tasks || out.json || arrays.is_empty()) {
        // An array's line counts its ended tasks too.
        jobs.retain(|job| job.queue.array.is_none());
        jobs.extend(client.jobs(&ListParams {
            all: true,
            ids: Vec::from_iter(arrays),
            ..wanted
        })?);
    }
    out.show(&jobs[..], |jobs| {
        let mut jobs = Vec::from_iter(jobs);
        jobs.sort_by_key(|job| job.reference());
        let groups = jobs.chunk_by(|a, b| !tasks && a.reference().job == b.reference().job);
        render::table([HEADER.map(str::to_owned)].into_iter().chain(groups.filter_map(row)))
    })
}

/// The line of one job, or of all tasks of an array.
fn row(jobs: &[&Summary]) -> Option<[String; 10]> {
    // The task that has run longest, else one that is yet to end, else one that failed.
    let shown = jobs.iter().max_by_key(|job| {
        (
            job.state == State::Running,
            !job.state.has_ended(),
            job.state != State::Completed,
            Span::coarse(job.elapsed_seconds),
        )
    })?;
    let waiting = jobs.iter().filter(|job| job.state == State::Pending);
    let next = waiting
        .min_by_key(|job| (job.held, start_of(job).unwrap_or(Timestamp::MAX)))
        .map(|job| why_it_waits(job));
    let (id, detail) = match jobs {
        [only] => (only.reference().to_string(), next.unwrap_or_default()),
        _ => {
            let next = next.map(|why| format!("; the next: {why}")).unwrap_or_default();
            (
                format!("{}_*", shown.reference().job),
                sweep::counts(jobs.iter().map(|job| job.state)) + &next,
            )
        }
    };
    let asked = &shown.requested;
    Some([
        id,
        shown.user.clone(),
        shown.state.to_string(),
        render::if_ours(asked, render::cpus(&asked.cpu)),
        render::gpu_request(asked).unwrap_or_else(|| "0".to_owned()),
        render::if_ours(asked, asked.memory_bytes.to_string()),
        Span::coarse(shown.elapsed_seconds).to_string(),
        TimeLimit::from_seconds(asked.time_limit_seconds).to_string(),
        shown.name.clone(),
        detail,
    ])
}

fn start_of(job: &Summary) -> Option<Timestamp> {
    job.pending_reason.as_ref()?.expected_start
}

fn why_it_waits(job: &Summary) -> String {
    let reason = job.pending_reason.as_ref().map_or("", |it| &it.reason);
    let start = start_of(job).map(|at| format!("; should start {}", render::time_from_now(at)));
    format!("{}{}", reason.strip_prefix("the job ").unwrap_or(reason), start.unwrap_or_default())
}
