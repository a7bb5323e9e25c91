//! `squeue`: the jobs that wait or run, and their steps.

mod fields;

use std::ffi::OsString;

use anyhow::ensure;

use super::getopt::{ParsedArgs, opt};
use super::view::columns::{Format, Sorting, field_help};
use super::view::entry::{self, Entry};
use super::view::notation::Units;
use super::view::pick::JobSelector;
use super::view::selection::{Detail, Lookback, Selection};
use super::view::states;
use super::view::steps::Step;
use super::view::tool::{self, Tool};
use crate::client::{Client, Locate};
use fields::{JOB_FIELDS, JobRow, STEP_FIELDS};
use jobfence_types::State;

const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LAYOUTS: [(&str, &str); 3] = [
    ("only-job-state", "%.18i %.2t"),
    ("start", "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"),
    ("long", "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"),
];
const USUAL_FOR_STEPS: &str = "%.15i %.8j %.9P %.8u %.9M %N";

const SQUEUE: Tool = Tool {
    name: "squeue",
    usage: "[OPTIONS]",
    options: &[
        opt("j|jobs[=IDS]", "Only these jobs: 12, 12_3 or 12_[1-4]"),
        opt("u|user=USERS", "Only these users' jobs"),
        opt("users=USERS", ""),
        opt("me", "Only your own jobs"),
        opt("n|name=NAMES", "Only jobs with these names"),
        opt("names=NAMES", ""),
        opt("p|partition=NAMES", "Only jobs in these partitions"),
        opt("partitions=NAMES", ""),
        opt("A|account=NAMES", "Only jobs of these accounts"),
        opt("accounts=NAMES", ""),
        opt("q|qos=NAMES", "Only jobs with one of these QOS"),
        opt("L|licenses=NAMES", "Only jobs that ask for one of these licences"),
        opt("w|nodelist=NODES", "Only jobs that have started on these nodes"),
        opt("t|states=STATES", "Only these states; `all` adds what ended in the last 5 minutes"),
        opt("s|steps[=IDS]", "List running steps"),
        opt("r|array", "Give each waiting task of an array a line"),
        opt("start", "List waiting jobs with their expected start"),
        opt("only-job-state", "Print only ids and states"),
        opt("l|long", "Add the time limit"),
        opt("o|format=FORMAT", "Fields by letter, as in '%.10i %j' [SQUEUE_FORMAT]"),
        opt("O|Format=FIELDS", "Fields by name, as in jobid:10,name [SQUEUE_FORMAT2]"),
        opt("S|sort=FIELDS", "Sort by these fields; - reverses one [SQUEUE_SORT]"),
        opt("h|noheader", "Print no header"),
        opt("noconvert", "Print memory in MiB"),
        opt("i|iterate=SECONDS", "Repeat until interrupted"),
        opt("helpformat", "List the letters for --format"),
        opt("helpFormat", "List the names for --Format"),
        opt("helpstate", "List the states"),
        opt("help", "Print this"),
        // No-ops: no partition is hidden, no job has a sibling, and paths are already expanded.
        opt("a|all", ""),
        opt("hide", ""),
        opt("sibling", ""),
        opt("expand-patterns", ""),
    ],
    ignored_options: &[
        opt("R|reservation=NAME", "there are no reservations"),
        opt("P|priority", "a job waits in one partition only"),
        opt("v|verbose", "there is nothing more to tell"),
    ],
    variables: &[
        ("SQUEUE_ACCOUNT", "account"),
        ("SQUEUE_ARRAY", "array"),
        ("SQUEUE_LICENSES", "licenses"),
        ("SQUEUE_NAMES", "name"),
        ("SQUEUE_PARTITION", "partition"),
        ("SQUEUE_QOS", "qos"),
        ("SQUEUE_SORT", "sort"),
        ("SQUEUE_STATES", "states"),
        ("SQUEUE_USERS", "user"),
    ],
};

pub fn run(args: Vec<OsString>, locate: Locate) -> anyhow::Result<u8> {
    let Some(given) = SQUEUE.read(args)? else { return Ok(0) };
    let help = match given.has("steps") {
        true => field_help(&given, STEP_FIELDS),
        false => field_help(&given, JOB_FIELDS),
    };
    if let Some(help) = help.or_else(|| given.has("helpstate").then(|| states::names().collect())) {
        tool::print_lines(help)?;
        return Ok(0);
    }
    let mut selection = Selection::of(&given)?;
    // These two take an optional value, so getopt leaves a space-separated one among the positional arguments.
    if given.has("jobs") || given.has("steps") {
        let ids = tool::words(&given).into_iter().chain(given.value("steps")?);
        selection.picks.extend(JobSelector::list(&ids.collect::<Vec<_>>().join(","))?);
    } else {
        tool::refuse_words(&given)?;
    }
    if given.has("start") {
        selection.states.get_or_insert(vec![State::Pending]);
    }
    let client = locate()?;
    let list = if given.has("steps") { steps } else { jobs };
    tool::print_rounds(&given, || list(&given, &selection, &client))
}

fn jobs(given: &ParsedArgs, selection: &Selection, client: &Client) -> anyhow::Result<Vec<String>> {
    let layout = LAYOUTS.iter().find(|(long, _)| given.has(long)).map(|(_, layout)| *layout);
    let format = Format::choose(given, JOB_FIELDS, layout, "SQUEUE_FORMAT", USUAL)?;
    let sorting =
        Sorting::choose(given, JOB_FIELDS, if given.has("start") { "S" } else { "P,t,-p" })?;
    let detail = if format.has_private_fields() { Detail::Reports } else { Detail::Summaries };
    let mut entries = fetch(selection, client, detail)?;
    entries.retain(|entry| match selection.states {
        Some(_) => selection.admits_state(entry.job.state),
        None => !entry.job.state.has_ended(),
    });
    let entries = if given.has("array") { entries } else { entry::fold(entries) };
    let units = if given.has("noconvert") { Units::Unconverted } else { Units::Fitting };
    let mut rows: Vec<_> = entries.into_iter().map(|entry| JobRow { entry, units }).collect();
    sorting.sort(&mut rows);
    Ok(format.header(given).into_iter().chain(rows.iter().map(|row| format.line(row))).collect())
}

fn fetch(selection: &Selection, client: &Client, detail: Detail) -> anyhow::Result<Vec<Entry>> {
    let is_one_job = selection.picks.len() == 1;
    let wants_ended = selection.states.iter().flatten().any(|state| state.has_ended());
    let reach = if wants_ended || is_one_job { Lookback::recent()? } else { Lookback::Unfinished };
    let entries = selection.fetch(client, reach, detail)?;
    if is_one_job && entries.is_empty() {
        // Scripts take this error to mean that the job is gone, so a filter must not cause it.
        let unfiltered = Selection::of_picks(selection.picks.clone());
        let is_known = !unfiltered.fetch(client, reach, Detail::Summaries)?.is_empty();
        ensure!(is_known, "Invalid job id specified");
    }
    Ok(entries)
}

fn steps(
    given: &ParsedArgs,
    selection: &Selection,
    client: &Client,
) -> anyhow::Result<Vec<String>> {
    let format = Format::choose(given, STEP_FIELDS, Some(USUAL_FOR_STEPS), "", "")?;
    let mut rows = Vec::new();
    for entry in fetch(selection, client, Detail::Steps)? {
        let is_wanted = |step: &Step| {
            !step.report.verdict.state.has_ended()
                && selection.admits_state(entry.job.state)
                && selection.admits_step(&entry.job, Some(step.name))
        };
        let steps = entry.report.iter().flat_map(|report| Step::all_of(report));
        rows.extend(steps.filter(is_wanted).map(|step| (entry.clone(), step)));
    }
    Sorting::choose(given, STEP_FIELDS, "P,i")?.sort(&mut rows);
    Ok(format.header(given).into_iter().chain(rows.iter().map(|row| format.line(row))).collect())
}
