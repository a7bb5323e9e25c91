//! `scontrol update`, for jobs and for the node.

use anyhow::{Context, bail, ensure};

use super::job_update::JobUpdate;
use super::keywords::{Pair, find, pairs};
use super::orders::{OwnId, for_each_job};
use crate::client::Client;
use jobfence_server::api::Action;
use jobfence_slurm_proto::hostlist;
use jobfence_types::Summary;

pub fn run(words: &[String], client: &Client) -> anyhow::Result<u8> {
    let pairs = pairs(words)?;
    let keys = [("JobId", true), ("NodeName", false)];
    match pairs.iter().find_map(|(key, _)| find(&keys, key)) {
        Some(true) => jobs(&pairs, client),
        Some(false) => node(&pairs, client).map(|()| 0),
        None => bail!("name what to update, with JobId= or NodeName="),
    }
}

fn jobs(pairs: &[Pair], client: &Client) -> anyhow::Result<u8> {
    let update = JobUpdate::read(pairs)?;
    let change = |job: &Summary| Ok(Some(Action::Change(update.change_for(job)?.into())));
    for_each_job(
        update.picks.clone(),
        OwnId::MeansArray,
        client,
        |tasks| tasks.iter().copied().filter(|job| update.suits(job)).collect(),
        change,
    )
}

fn node(pairs: &[Pair], client: &Client) -> anyhow::Result<()> {
    let [mut names, mut state, mut reason] = [None; 3];
    for (key, value) in pairs {
        *match find(&[("NodeName", 0), ("State", 1), ("Reason", 2)], key) {
            Some(0) => &mut names,
            Some(1) => &mut state,
            Some(_) => &mut reason,
            None => {
                bail!("Update of this parameter is not supported: {key}; write State or Reason")
            }
        } = Some(*value);
    }
    let (own, names) = (client.status()?.name, hostlist::expand(names.unwrap_or_default())?);
    let is_own = |name: &String| *name == own || name.eq_ignore_ascii_case("all");
    ensure!(
        !names.is_empty() && names.iter().all(is_own),
        "Invalid node name specified; this node is {own}"
    );
    let is_down = match state.unwrap_or_default().to_ascii_uppercase().as_str() {
        "DRAIN" => false,
        "DOWN" => true,
        "RESUME" | "UNDRAIN" | "IDLE" => return client.undrain().map(drop),
        _ => bail!("Invalid node state specified; write State=DRAIN, DOWN or RESUME"),
    };
    let reason = reason.map(|reason| reason.trim_matches('"')).filter(|reason| !reason.is_empty());
    let reason = reason.context("You must specify a reason: write Reason=TEXT")?;
    client.drain(reason.to_owned(), is_down).map(drop)
}
