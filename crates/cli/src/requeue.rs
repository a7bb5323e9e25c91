//! `jobfence requeue`: runs a job again, or some tasks of an array.

use anyhow::ensure;

use super::args::RequeueArgs;
use super::client::Client;
use super::render::Output;
use super::{bulk, say};
use jobfence_server::api::{Action, RequeueRequest};
use jobfence_types::{Array, RequeueMode, State, Summary};

/// What an array's id means with no `--failed`: the tasks that run or, once no task is left, all of them. So a
/// requeue of a sweep that is under way repeats no finished work.
pub fn default_tasks<'a>(tasks: &[&'a Summary]) -> Vec<&'a Summary> {
    let is_over = tasks.iter().all(|task| task.state.has_ended());
    let runs = |task: &&Summary| matches!(task.state, State::Running | State::Suspended);
    tasks.iter().copied().filter(|task| is_over || runs(task)).collect()
}

pub fn requeue(
    RequeueArgs { id, failed, hold, mem, time }: RequeueArgs,
    client: &Client,
    out: Output,
) -> anyhow::Result<u8> {
    let all = id.jobs(client)?;
    let mut jobs = Vec::from_iter(&all);
    if failed {
        jobs.retain(|job| job.state.has_ended() && job.state != State::Completed);
        ensure!(!jobs.is_empty(), "nothing of job {} has failed", id.name);
    } else {
        jobs = default_tasks(&jobs);
        // Try one anyway, to get the daemon's error message.
        jobs.extend(all.first().filter(|_| jobs.is_empty()));
    }
    let requeue_mode = if hold { RequeueMode::Held } else { RequeueMode::Waiting };
    let action = Action::Requeue(RequeueRequest { requeue_mode, mem, time });
    let done = bulk::act(jobs.iter().map(|job| (*job, action.clone())).collect(), client);
    let queued = jobs.iter().filter(|job| !done.refused.contains_key(&job.id));
    let queued = Vec::from_iter(queued.filter_map(|job| job.reference().index));
    let status = done.print(&jobs, client, out)?;
    if let Some(indices) = Array::new(queued, None).filter(|_| all.len() > 1 && !out.json) {
        say(format!(
            "{} of {} tasks are queued again: {}_[{indices}]",
            indices.indices().len(),
            all.len(),
            id.name.job
        ));
    }
    Ok(status)
}
