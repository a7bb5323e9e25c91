//! `sacct`: what jobs and their steps were given, what they used, and how they ended.

mod fields;
mod table;
mod window;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::rc::Rc;

use anyhow::ensure;

use super::getopt::{ParsedArgs, opt};
use super::view::entry::Entry;
use super::view::notation::Units;
use super::view::selection::{Detail, Lookback, Selection, caller};
use super::view::steps::Step;
use super::view::tool::{self, Tool};
use super::view::{entry, states};
use crate::client::{Client, Locate};
use crate::render::print;
use crate::submitted::print_script;
use jobfence_server::api::AttemptQuery;
use jobfence_types::{JobId, Report, Uid};
use window::Window;

pub use fields::{FIELDS, Row};
pub use table::Table;

const USUAL: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF: &str = "JobID,State,ExitCode";
const LONG: &str = "JobID,JobIDRaw,JobName,Partition,MaxRSS,MaxRSSNode,MaxRSSTask,AveRSS,AveCPU,\
    NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,MaxDiskRead,AveDiskRead,MaxDiskWrite,\
    AveDiskWrite,ReqTRES,AllocTRES";

const SACCT: Tool = Tool {
    name: "sacct",
    usage: "[OPTIONS]",
    options: &[
        opt("j|jobs=IDS", "Only these jobs or steps, of any age: 12, 12_3 or 12.batch"),
        opt("u|user=USERS", "These users' jobs, in place of your own"),
        opt("uid=USERS", ""),
        opt("a|allusers", "Everyone's jobs; only root sees the steps and usage of others"),
        opt("name=NAMES", "Only jobs with these names"),
        opt("r|partition=NAMES", "Only jobs in these partitions"),
        opt("A|accounts=NAMES", "Only jobs of these accounts"),
        opt("q|qos=NAMES", "Only jobs with one of these QOS"),
        opt("N|nodelist=NODES", "Only jobs that have started on these nodes"),
        opt("s|state=STATES", "Only jobs that were in one of these states in the period"),
        opt("S|starttime=TIME", "The start of the period; by default midnight"),
        opt("E|endtime=TIME", "The end of the period; by default now"),
        opt("X|allocations", "Leave out the steps"),
        opt("D|duplicates", "Show every attempt of a requeued job, and not only the last"),
        opt("B|batch-script", "Print the script of each job that --jobs names"),
        opt("array", "Give each waiting task of an array a line"),
        opt("o|format=FIELDS", "As in JobID,JobName%30,State%-12 [SACCT_FORMAT]"),
        opt("fields=FIELDS", ""),
        opt("b|brief", "Only the id, state and exit code"),
        opt("l|long", "Add the usage"),
        opt("n|noheader", "Print no header"),
        opt("p|parsable", "End each field with |"),
        opt("P|parsable2", "Put | between the fields"),
        opt("delimiter=TEXT", "In place of |"),
        opt("units=UNIT", "Print sizes in K, M, G, T or P"),
        opt("noconvert", "Print requests in MiB, and usage in KiB"),
        opt("e|helpformat", "List the fields"),
        opt("helpstate", "List the states"),
        opt("h|help", "Print this"),
        // No-ops: there is one cluster, and paths are already expanded.
        opt("L|allclusters", ""),
        opt("expand-patterns", ""),
    ],
    ignored_options: &[
        opt("T|truncate", "times are not cut to the period"),
        opt("c|completion", "there is no separate log of completions"),
        opt("g|gid=GROUPS", "jobs cannot be chosen by group"),
        opt("group=GROUPS", "jobs cannot be chosen by group"),
        opt("i|nnodes=N", "every job has one node"),
        opt("I|ncpus=N", "jobs cannot be chosen by their CPUs"),
        opt("k|timelimit-min=TIME", "jobs cannot be chosen by their time limit"),
        opt("K|timelimit-max=TIME", "jobs cannot be chosen by their time limit"),
        opt("W|wckeys=KEYS", "there are no wckeys"),
        opt("x|associations=IDS", "there are no associations"),
        opt("whole-hetjob[=YES]", "there are no heterogeneous jobs"),
        opt("v|verbose", "there is nothing more to tell"),
    ],
    variables: &[],
};

pub fn run(args: Vec<OsString>, locate: Locate) -> anyhow::Result<u8> {
    let Some(given) = SACCT.read(args)? else { return Ok(0) };
    tool::refuse_words(&given)?;
    if given.has("batch-script") {
        return print_scripts(&Selection::of(&given)?, &locate()?).map(|()| 0);
    }
    tool::print_lines(if given.has("helpformat") {
        FIELDS.iter().map(|field| field.name.to_owned()).collect()
    } else if given.has("helpstate") {
        states::names().collect()
    } else {
        list(&given, locate)?
    })?;
    Ok(0)
}

fn list(given: &ParsedArgs, locate: Locate) -> anyhow::Result<Vec<String>> {
    let table = Table::new(given, &format(given))?;
    table.warn_of_unmeasured(&SACCT);
    let mut selection = Selection::of(given)?;
    if given.has("allusers") {
        selection.users.clear();
    } else if selection.users.is_empty() && selection.picks.is_empty() && caller() != Uid::ROOT {
        selection.users.push(caller());
    }
    let window = Window::new(given, &selection)?;
    let (client, units) = (locate()?, units(given)?);

    let detail = if given.has("allocations") { Detail::Reports } else { Detail::Steps };
    let mut entries = selection.fetch(&client, window.reach(), detail)?;
    if given.has("duplicates") {
        entries = with_attempts(entries, &client)?;
    }
    entries.retain(|entry| window.admits(&entry.job, selection.states.as_deref()));
    let mut lines = if given.has("noheader") { Vec::new() } else { table.header() };
    let mut entries = if given.has("array") { entries } else { entry::fold(entries) };
    if table.has(fields::SUBMIT_LINE) {
        add_submissions(&mut entries, &client)?;
    }
    for entry in &entries {
        let report = entry.report.as_deref().filter(|_| detail == Detail::Steps);
        let steps = report.map(Step::all_of).unwrap_or_default();
        for step in [None].into_iter().chain(steps.iter().map(Some)) {
            if selection.admits_step(&entry.job, step.map(|step| step.name)) {
                lines.push(table.line(&Row { entry, step, units }));
            }
        }
    }
    Ok(lines)
}

pub fn units(given: &ParsedArgs) -> anyhow::Result<Units> {
    let plain = if given.has("noconvert") { Units::Unconverted } else { Units::Fitting };
    Ok(given.value("units")?.unwrap_or(plain))
}

/// Puts the earlier attempts of each of the caller's jobs before it.
fn with_attempts(entries: Vec<Entry>, client: &Client) -> anyhow::Result<Vec<Entry>> {
    let mut families = Vec::from_iter(
        entries.iter().filter(|it| it.job.attempt > 1).map(|it| it.job.reference().job),
    );
    families.dedup();
    let mut earlier = BTreeMap::<JobId, BTreeMap<u32, Report>>::new();
    for family in families {
        for attempt in client.attempts(AttemptQuery {
            job: Some(family),
            since: None,
            uid: None,
            after: None,
        })? {
            earlier.entry(attempt.id).or_default().insert(attempt.attempt, attempt);
        }
    }
    let mut all = Vec::new();
    for entry in entries {
        let attempts = earlier.remove(&entry.job.id).unwrap_or_default().into_values();
        let as_entry = |report: Report| Entry {
            job: report.summary(),
            report: Some(Box::new(report)),
            ..entry.clone()
        };
        all.extend(attempts.filter(|it| it.attempt < entry.job.attempt).map(as_entry));
        all.push(entry);
    }
    Ok(all)
}

/// Fills in what the caller's own jobs run, with one request for each job or array.
fn add_submissions(entries: &mut [Entry], client: &Client) -> anyhow::Result<()> {
    for family in entries.chunk_by_mut(|a, b| a.job.reference().job == b.job.reference().job) {
        let own = family.iter().find_map(|entry| entry.report.as_ref());
        let submitted = own.map(|job| client.submitted(job.id)).transpose()?.flatten().map(Rc::new);
        family.iter_mut().for_each(|entry| entry.submitted.clone_from(&submitted));
    }
    Ok(())
}

fn print_scripts(selection: &Selection, client: &Client) -> anyhow::Result<()> {
    ensure!(!selection.picks.is_empty(), "--batch-script needs --jobs");
    let mut entries = selection.fetch(client, Lookback::Ever, Detail::Summaries)?;
    entries.dedup_by_key(|entry| entry.job.reference().job);
    for Entry { job, .. } in entries {
        let script = client.submitted(job.id)?.and_then(|it| it.script);
        print(&format!("Batch Script for {}\n{}", job.reference().job, "-".repeat(80)))?;
        print_script(&script.unwrap_or("NONE\n".into()))?;
        print("")?;
    }
    Ok(())
}

/// The field list. `--format`, `--brief` and `--long` accumulate, in command-line order.
fn format(given: &ParsedArgs) -> String {
    let parts = given.options.iter().filter_map(|(long, value)| match *long {
        "format" | "fields" => Some(value.to_string_lossy().into_owned()),
        "brief" => Some(BRIEF.to_owned()),
        "long" => Some(LONG.to_owned()),
        _ => None,
    });
    let from_variable =
        || Some(tool::variable_value("SACCT_FORMAT")?.to_string_lossy().into_owned());
    parts.reduce(|all, next| format!("{all},{next}")).or_else(from_variable).unwrap_or(USUAL.into())
}
