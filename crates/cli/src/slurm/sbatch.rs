//! `sbatch`: queues a script.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, bail, ensure};

use super::exports::ExportTarget;
use super::getopt::{Opt, Order, ParsedArgs, opt, parse};
use super::job_options::{
    WITHOUT_EFFECT, all_options, from_variables, job_spec, listed, merged, prefixed_variables,
    warn_of,
};
use super::shape::Shape;
use super::view::tool::print_help_or_version;
use super::{foreign, header};
use crate::client::Locate;
use crate::options::absolute;
use crate::render::print;
use crate::say;
use crate::target::own_job;
use crate::wait::wait_for_all;
use jobfence_types::config::read_bytes;
use jobfence_types::{OsText, Spec, State, Verdict, program_name};

const USAGE: &str = "Usage: sbatch [OPTIONS] [SCRIPT [ARGUMENTS]]

Queues a script, or the one on stdin. Options come from its #SBATCH lines, then from SBATCH_*
variables, then from here. Those that mean nothing on one machine give a warning.";

const OWN: [Opt; 12] = [
    opt("a|array=INDICES", "one job for each index, as in 0-15 or 1,3,7; %N runs N at once"),
    opt("H|hold", "wait for `scontrol release`"),
    opt("kill-on-invalid-dep=yes|no", "cancel it once its dependency can never be met"),
    opt("requeue", "queue it again after preemption or the node's failure (the default)"),
    opt("no-requeue", "never run it again"),
    opt("wrap=COMMAND", "run this line with /bin/sh, in place of a script"),
    opt("export-file=FILE", "take the variables from this file, with NUL between them"),
    opt("get-user-env[=X]", "put the variables on top of a login's"),
    opt("ignore-pbs", "leave #PBS and #BSUB lines alone"),
    opt("parsable", "print the id alone"),
    opt("W|wait", "wait for the job's end, and exit as it did"),
    opt("test-only", "check the job, and do not queue it"),
];

/// Options that have an environment variable: `SBATCH_` and the name in capitals, or the name after `=`.
const VARIABLES: &str = "account array=ARRAY_INX clusters constraint cpus-per-gpu error exclusive export \
    get-user-env gpus gpus-per-node gpus-per-task gres ignore-pbs input job-name mem=MEM_PER_NODE mem-per-cpu \
    mem-per-gpu no-requeue open-mode output overcommit partition qos requeue reservation signal \
    time=TIMELIMIT wait wckey";

pub fn run(args: Vec<OsString>, locate: Locate) -> anyhow::Result<u8> {
    let known = all_options(OWN);
    let line = parse(&known, Order::OptionsFirst, args)?;
    if print_help_or_version(&line, USAGE, &known)? {
        return Ok(0);
    }
    let (name, script) = read_script(&line)?;
    let variables = from_variables(&known, prefixed_variables("SBATCH", VARIABLES));
    let own_header = header::options(&known, &script).with_context(|| name.clone())?;
    let reads_foreign =
        ![&line, &variables, &own_header].iter().any(|layer| layer.has("ignore-pbs"));
    let translated = reads_foreign
        .then(|| foreign::translated(&script))
        .transpose()
        .with_context(|| name.clone())?;
    let foreign_header = parse(&known, Order::Mixed, translated.unwrap_or_default())?;
    let given = merged(vec![own_header, foreign_header, variables, line])?;

    let client = locate()?;
    let spec = job_spec(&given, &Shape::read(&given)?, ExportTarget::Script, &client)?;
    let file = |long| {
        given
            .raw(long)
            .map(|path| if path == "none" { "/dev/null".into() } else { OsText::from(path) })
    };
    let spec = Spec {
        name: spec.name.or(Some(name)),
        command: given.words.iter().skip(1).map(OsText::from).collect(),
        script_path: given.words.first().map(|path| absolute(Path::new(path))).transpose()?,
        input: file("input"),
        output: file("output"),
        error: file("error"),
        array: given.value("array")?,
        hold: given.has("hold"),
        parent: own_job().filter(|_| given.has("wait")),
        kill_on_invalid_dep: kills_on_invalid_dependency(&given)?,
        requeue: Some(
            given.last_of(&["requeue", "no-requeue"]).is_none_or(|(last, _)| last == "requeue"),
        ),
        script: Some(OsText(OsString::from_vec(script.clone()))),
        ..spec
    };
    warn_of(&given, listed(WITHOUT_EFFECT), "has no effect here");
    if let Some(number) = header::late_directive(&script) {
        say(format!(
            "warning: the directive in line {number} has no effect, since a command comes before it"
        ));
    }
    let job =
        if given.has("test-only") { client.submit_dry_run(&spec) } else { client.submit(&spec) };
    let job = job.context("Batch job submission failed")?;
    job.notes.iter().for_each(say);
    if given.has("test-only") {
        say(format!("Job {} would be queued in partition {}", job.id, job.queue.partition));
        return Ok(0);
    } else if given.has("parsable") {
        print(&job.id.to_string())?;
    } else if !given.has("quiet") {
        print(&format!("Submitted batch job {}", job.id))?;
    }
    let ended = given
        .has("wait")
        .then(|| wait_for_all(job.id.into(), false, &client, |_| Ok(())))
        .transpose()?;
    Ok(ended
        .iter()
        .flatten()
        .map(|job| exit_status(&job.result().verdict))
        .max()
        .unwrap_or_default())
}

/// Returns the job's default name and the script.
fn read_script(line: &ParsedArgs) -> anyhow::Result<(String, Vec<u8>)> {
    if let Some(command) = line.raw("wrap") {
        ensure!(line.words.is_empty(), "--wrap takes no script; put the whole command in quotes");
        // The `:` ends the header, so that no line of the wrapped command is parsed as a directive.
        return Ok(("wrap".to_owned(), [b"#!/bin/sh\n:\n", command.as_bytes(), b"\n"].concat()));
    }
    let (name, path) = match line.words.first() {
        Some(path) => (program_name(&[path.into()]), &**path),
        None => ("sbatch".to_owned(), OsStr::new("-")),
    };
    let script = read_bytes(Path::new(path)).and_then(|(bytes, _)| header::clean(bytes));
    Ok((
        name,
        script.with_context(|| {
            if path == "-" { "stdin".into() } else { path.to_string_lossy().into_owned() }
        })?,
    ))
}

fn kills_on_invalid_dependency(given: &ParsedArgs) -> anyhow::Result<bool> {
    match given.value::<String>("kill-on-invalid-dep")?.map(|word| word.to_lowercase()).as_deref() {
        Some("yes") => Ok(true),
        Some("no") | None => Ok(false),
        Some(other) => bail!("invalid --kill-on-invalid-dep {other:?}: write yes or no"),
    }
}

/// As in Slurm: the script's own code, or 1.
fn exit_status(verdict: &Verdict) -> u8 {
    match verdict.state {
        State::Completed => 0,
        State::Failed => verdict.exit_code.filter(|code| *code > 0).unwrap_or(1),
        _ => 1,
    }
}
