//! `sstat`: what a job's running steps have used so far.

use std::ffi::OsString;

use anyhow::ensure;

use super::getopt::opt;
use super::sacct::{FIELDS, Row, Table, units};
use super::view::entry::Entry;
use super::view::selection::{Detail, Lookback, Selection};
use super::view::steps::{Step, StepName};
use super::view::tool::{self, Tool};
use crate::client::{Client, Locate};
use jobfence_types::StepId;

const USUAL: &str =
    "JobID,NTasks,MaxRSS,MaxRSSTask,AveRSS,AveCPU,MaxDiskRead,MaxDiskWrite,TRESUsageInTot%50";
const PIDS: &str = "JobID,NodeList,Pids";

const SSTAT: Tool = Tool {
    name: "sstat",
    usage: "[OPTIONS] [-j] JOB[.STEP],...",
    options: &[
        opt("j|jobs=IDS", "These jobs or steps: 12, 12_3, 12.0 or 12.batch"),
        opt("a|allsteps", "Every running step, and not only the first"),
        opt("o|format=FIELDS", "As in JobID,MaxRSS%12"),
        opt("fields=FIELDS", ""),
        opt("i|pidformat", "List each step's processes"),
        opt("n|noheader", "Print no header"),
        opt("p|parsable", "End each field with |"),
        opt("P|parsable2", "Put | between the fields"),
        opt("noconvert", "Print sizes in KiB"),
        opt("e|helpformat", "List the fields"),
        opt("h|help", "Print this"),
    ],
    ignored_options: &[opt("v|verbose", "there is nothing more to tell")],
    variables: &[],
};

pub fn run(args: Vec<OsString>, locate: Locate) -> anyhow::Result<u8> {
    let Some(mut given) = SSTAT.read(args)? else { return Ok(0) };
    if given.has("helpformat") {
        return Ok(tool::print_lines(FIELDS.iter().map(|field| field.name.to_owned())).map(|()| 0)?);
    }
    given.options.extend(given.words.iter().map(|word| ("jobs", word.clone())));
    let selection = Selection::of(&given)?;
    ensure!(!selection.picks.is_empty(), "name a job, as in `sstat -j 12`");
    let fields = [given.list::<String>("format")?, given.list("fields")?].concat().join(",");
    let usual = if given.has("pidformat") { PIDS } else { USUAL };
    let table = Table::new(&given, if fields.is_empty() { usual } else { &fields })?;
    table.warn_of_unmeasured(&SSTAT);

    let (client, units) = (locate()?, units(&given)?);
    let entries = selection.fetch(&client, Lookback::Unfinished, Detail::Steps)?;
    let mut lines = if given.has("noheader") { Vec::new() } else { table.header() };
    let mut status = 0;
    for pick in &selection.picks {
        let before = lines.len();
        for entry in entries.iter().filter(|entry| pick.covers(&entry.job)) {
            let steps = running_steps(entry, pick.step, given.has("allsteps"), &client)?;
            lines.extend(
                steps.iter().map(|step| table.line(&Row { entry, step: Some(step), units })),
            );
        }
        if lines.len() == before {
            SSTAT.complain(format!("no steps running for job {pick}"));
            status = 1;
        }
    }
    tool::print_lines(lines)?;
    Ok(status)
}

/// The named step, or all of them, or else the first of `srun`'s; a job without one gives its script.
fn running_steps(
    entry: &Entry,
    name: Option<StepName>,
    wants_all: bool,
    client: &Client,
) -> anyhow::Result<Vec<Step>> {
    // For another user's job, the daemon's refusal names its owner.
    let job = &entry
        .report
        .as_deref()
        .map_or_else(|| client.report(entry.job.id), |job| Ok(job.clone()))?;
    let mut steps = Step::all_of(job);
    steps.retain(|step| {
        !step.report.verdict.state.has_ended() && name.is_none_or(|name| name == step.name)
    });
    if !wants_all {
        steps.sort_by_key(|step| !matches!(step.name, StepName::Number(_)));
        steps.truncate(1);
    }
    let mut running = Vec::new();
    for mut step in steps {
        if step.report.id != StepId::MAIN {
            match client.step_usage(job.id, step.report.id) {
                Ok(now) => (step.report, step.is_measured) = (now, true),
                Err(_)
                    if client
                        .report(job.id)?
                        .step(step.report.id)
                        .is_none_or(|it| it.verdict.state.has_ended()) =>
                {
                    continue;
                }
                Err(error) => return Err(error),
            }
        }
        running.push(step);
    }
    Ok(running)
}
