//! `scontrol`: shows and changes jobs and the node, and shows the settings.

mod job_update;
mod keywords;
mod orders;
mod record;
mod show_job;
mod show_site;
mod syntax;
mod update;
mod write;

use std::ffi::OsString;

use anyhow::{Context, bail, ensure};
use keywords::find;
use syntax::SCONTROL;

use super::getopt::ParsedArgs;
use super::view::machine::Machine;
use super::view::tool;
use crate::client::Locate;
use jobfence_slurm_proto::hostlist;
use jobfence_types::printable;
use orders::JobAction;

#[derive(Clone, Copy)]
enum Verb {
    Show,
    Update,
    Write,
    JobAction(JobAction),
    Ping,
    Version,
}

const VERBS: [(&str, Verb); 12] = [
    ("show", Verb::Show),
    ("update", Verb::Update),
    ("write", Verb::Write),
    ("hold", Verb::JobAction(JobAction::Hold)),
    ("uhold", Verb::JobAction(JobAction::UserHold)),
    ("release", Verb::JobAction(JobAction::Release)),
    ("requeue", Verb::JobAction(JobAction::Requeue)),
    ("requeuehold", Verb::JobAction(JobAction::RequeueHeld)),
    ("suspend", Verb::JobAction(JobAction::Suspend)),
    ("resume", Verb::JobAction(JobAction::Resume)),
    ("ping", Verb::Ping),
    ("version", Verb::Version),
];

#[derive(Clone, Copy)]
enum Subject {
    Jobs,
    Nodes,
    Partitions,
    Licences,
    Config,
    Hostnames,
    Hostlist,
    Reservations,
}

const SUBJECTS: [(&str, Subject); 12] = [
    ("jobs", Subject::Jobs),
    ("jobid", Subject::Jobs),
    ("nodes", Subject::Nodes),
    ("nodename", Subject::Nodes),
    ("partitions", Subject::Partitions),
    ("partitionname", Subject::Partitions),
    ("licenses", Subject::Licences),
    ("licensename", Subject::Licences),
    ("configuration", Subject::Config),
    ("hostnames", Subject::Hostnames),
    ("hostlist", Subject::Hostlist),
    ("reservations", Subject::Reservations),
];

pub fn run(args: Vec<OsString>, locate: Locate) -> anyhow::Result<u8> {
    let Some(given) = SCONTROL.read(args)? else { return Ok(0) };
    let words = tool::words(&given);
    let (word, rest) = words.split_first().context("name a command; --help lists them")?;
    let verb = find(&VERBS, word);
    let lines = match verb.with_context(|| format!("invalid keyword: {word}; --help lists ours"))? {
        Verb::Update => return update::run(rest, &locate()?),
        Verb::JobAction(order) => return orders::run(order, rest, &locate()?),
        Verb::Write => return write::run(&given.words[1..], &locate()?).map(|()| 0),
        Verb::Show => show(&given, rest, locate)?,
        Verb::Ping => vec![show_site::ping(&locate()?.status()?)],
        Verb::Version => vec![tool::version()],
    };
    tool::print_lines(lines)?;
    Ok(0)
}

fn show(given: &ParsedArgs, words: &[String], locate: Locate) -> anyhow::Result<Vec<String>> {
    let (word, name) = match words {
        [only] => only.split_once('=').map_or((&**only, None), |(word, name)| (word, Some(name))),
        [word, name] => (&**word, Some(&**name)),
        _ => bail!("write show, what to show, and at most one name or list; see --help"),
    };
    let subject = find(&SUBJECTS, word);
    let machine = || Machine::fetch(&locate()?);
    let records =
        match subject.with_context(|| format!("invalid entity: {word}; --help lists ours"))? {
            Subject::Jobs => show_job::records(name, given.has("details"), &locate()?)?,
            Subject::Nodes => show_site::node(name, &machine()?)?,
            Subject::Partitions => show_site::partitions(name, &machine()?)?,
            Subject::Licences => show_site::licences(name, &locate()?.queue()?)?,
            Subject::Config => return Ok(show_site::config(&machine()?)),
            Subject::Hostnames => return hostnames(name),
            Subject::Hostlist => return Ok(vec![hostnames(name)?.join(",")]),
            Subject::Reservations => return Ok(vec!["No reservations in the system".to_owned()]),
        };
    Ok(records.iter().map(|record| record.write(given.has("oneliner"))).collect())
}

fn hostnames(list: Option<&str>) -> anyhow::Result<Vec<String>> {
    let own = tool::variable_value("SLURM_JOB_NODELIST").unwrap_or_default();
    let names = hostlist::expand(list.unwrap_or(&own.to_string_lossy()))?;
    ensure!(!names.is_empty(), "host list is empty");
    Ok(names.iter().map(|name| printable(name)).collect())
}
