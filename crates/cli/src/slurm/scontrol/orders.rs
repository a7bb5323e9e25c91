//! `scontrol hold`, `release`, `requeue`, `suspend` and `resume`, and applying an action to each job of a list.

use std::collections::BTreeMap;

use anyhow::ensure;

use super::keywords::find;
use super::syntax::SCONTROL;
use crate::client::Client;
use crate::slurm::view::pick::JobSelector;
use crate::slurm::view::selection::{Detail, Lookback, Selection, caller};
use crate::slurm::view::tool;
use crate::target::own_job;
use crate::{bulk, requeue};
use jobfence_server::api::{Action, RequeueRequest};
use jobfence_types::{RequeueMode, State, Summary, Uid};

#[derive(Clone, Copy, PartialEq)]
pub enum JobAction {
    Hold,
    UserHold,
    Release,
    Requeue,
    RequeueHeld,
    Suspend,
    Resume,
}

impl JobAction {
    /// The tasks of an array to which the action applies in their state. The others are skipped.
    fn choose<'a>(self, tasks: &[&'a Summary]) -> Vec<&'a Summary> {
        let state = match self {
            Self::Requeue | Self::RequeueHeld => return requeue::default_tasks(tasks),
            Self::Hold | Self::UserHold | Self::Release => State::Pending,
            Self::Suspend => State::Running,
            Self::Resume => State::Suspended,
        };
        tasks.iter().copied().filter(|task| task.state == state).collect()
    }
}

/// What an array's id means when the command runs inside the array's last task, which has the same id.
#[derive(Clone, Copy, PartialEq)]
pub enum OwnId {
    MeansTask,
    MeansArray,
}

pub fn run(order: JobAction, words: &[String], client: &Client) -> anyhow::Result<u8> {
    if order == JobAction::UserHold && caller() == Uid::ROOT {
        SCONTROL.warn("uhold is taken as hold: what root holds, only root can release");
    }
    let mut picks = Vec::new();
    for word in words {
        let keys = [("jobid", false), ("jobname", true), ("name", true)];
        match word.split_once('=').and_then(|(key, value)| Some((find(&keys, key)?, value))) {
            Some((true, name)) => picks.extend(named(name, client)?),
            Some((false, ids)) => picks.extend(JobSelector::list(ids)?),
            None => picks.extend(JobSelector::list(word)?),
        }
    }
    tool::block_own_job_signals(None)?;
    let own_id = match order {
        // Slurm would requeue the whole array, which a task that checkpoints and requeues itself never wants.
        JobAction::Requeue | JobAction::RequeueHeld => OwnId::MeansTask,
        _ => OwnId::MeansArray,
    };
    let requeue =
        |requeue_mode| Action::Requeue(RequeueRequest { requeue_mode, mem: None, time: None });
    let act = |job: &Summary| match order {
        JobAction::Hold | JobAction::UserHold => Ok(Some(Action::Hold)),
        // As in Slurm, it is no error that there is nothing to release.
        JobAction::Release => Ok((job.held || job.state.has_ended()).then_some(Action::Release)),
        JobAction::Requeue => Ok(Some(requeue(RequeueMode::Waiting))),
        JobAction::RequeueHeld => Ok(Some(requeue(RequeueMode::Held))),
        JobAction::Suspend => client.act(job.id, "suspend").map(|_| None),
        JobAction::Resume => client.act(job.id, "resume").map(|_| None),
    };
    for_each_job(picks, own_id, client, |tasks| order.choose(tasks), act)
}

/// The caller's unfinished jobs with this name; for root, everyone's.
fn named(name: &str, client: &Client) -> anyhow::Result<Vec<JobSelector>> {
    let users = Some(caller()).filter(|uid| *uid != Uid::ROOT).into_iter().collect();
    let selection = Selection { names: vec![name.to_owned()], users, ..Selection::default() };
    let entries = selection.fetch(client, Lookback::Unfinished, Detail::Summaries)?;
    ensure!(!entries.is_empty(), "there is no job with the name {name:?}");
    entries.iter().map(|entry| entry.label().parse()).collect()
}

/// Continues after a failure, and returns the exit status. If `choose` rejects all tasks of an
/// array, the first is tried anyway, to get the daemon's error message. `act` returns what is
/// left to do, which is then done for all jobs together.
pub fn for_each_job(
    picks: Vec<JobSelector>,
    own_id: OwnId,
    client: &Client,
    choose: impl for<'a> Fn(&[&'a Summary]) -> Vec<&'a Summary>,
    act: impl Fn(&Summary) -> anyhow::Result<Option<Action>>,
) -> anyhow::Result<u8> {
    ensure!(!picks.is_empty(), "name a job by its id");
    ensure!(picks.iter().all(|pick| pick.step.is_none()), "name a job, and not a step");
    let selection = Selection::of_picks(picks);
    let entries = selection.fetch(client, Lookback::Ever, Detail::Summaries)?;
    let (mut jobs, mut status) = (Vec::new(), 0);
    for pick in &selection.picks {
        let covered = entries.iter().map(|entry| &entry.job).filter(|job| pick.covers(job));
        let mut covered = Vec::from_iter(covered);
        match tool::ambiguous_task(pick, &covered) {
            Some(own) if own_id == OwnId::MeansTask => {
                SCONTROL.warn(format!(
                    "{pick} is taken to mean this task, {}; for its whole array, write '{pick}_*'",
                    own.reference()
                ));
                covered = vec![own];
            }
            Some(own) => SCONTROL.warn(tool::whole_array_warning(own)),
            None => {}
        }
        let first = covered.first().copied();
        match (first, choose(&covered)) {
            (None, _) => {
                SCONTROL.complain(format!("Invalid job id specified for job {pick}"));
                status = 1;
            }
            (Some(first), suited) if suited.is_empty() => jobs.push(first),
            (_, suited) => jobs.extend(suited),
        }
    }
    // The job that we run in comes last, since the request may kill or freeze this process too.
    jobs.sort_by_key(|job| (Some(job.id) == own_job(), job.reference()));
    jobs.dedup_by_key(|job| job.id);
    let (mut work, mut refused) = (Vec::new(), BTreeMap::new());
    for job in &jobs {
        match act(job) {
            Ok(left) => work.extend(left.map(|action| (*job, action))),
            Err(error) => drop(refused.insert(job.id, error)),
        }
    }
    refused.extend(bulk::act(work, client).refused);
    for job in jobs {
        if let Some(error) = refused.get(&job.id) {
            // The daemon's error names a task by its raw job id, which the user may not know. Show ID_INDEX.
            let why = format!("{error:#}");
            let rest = why.strip_prefix(&format!("job {}", job.id));
            let rest = rest.map_or(format!(": {why}"), str::to_owned);
            SCONTROL.complain(format!("job {}{rest}", job.reference()));
            status = 1;
        }
    }
    Ok(status)
}
