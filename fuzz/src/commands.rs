//! What users give Slurm's commands: scripts, options, times and formats.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use crate::client::Client;
use crate::documents::admit;
use crate::slurm::exports::ExportTarget;
use crate::slurm::getopt::{Opt, Order, ParsedArgs, parse};
use crate::slurm::job_options::{all_options, job_spec, merged};
use crate::slurm::moment::{DateBias, Moment};
use crate::slurm::scontrol::{job_update::JobUpdate, keywords};
use crate::slurm::shape::Shape;
use crate::slurm::view::columns::{Format, Sorting};
use crate::slurm::view::entry::Entry;
use crate::slurm::view::node_states;
use crate::slurm::view::notation::Units;
use crate::slurm::{foreign, header, sacct, squeue};
use jobfence_types::{JobChange, Report, Spec};

/// Without `--export-file`, which would read the host's files.
static KNOWN: LazyLock<Vec<Opt>> = LazyLock::new(|| all_options([]));

static REPORT: LazyLock<Report> = LazyLock::new(|| {
    let sample = serde_json::from_str(include_str!("../../tests/formats/report-1.json"));
    Report { name: "é|\n".to_owned(), ..sample.unwrap() }
});

fn submit(layers: Vec<ParsedArgs>) -> anyhow::Result<()> {
    let given = merged(layers)?;
    let spec = job_spec(&given, &Shape::read(&given)?, ExportTarget::Script, &Client)?;
    admit(&Spec { command: vec!["true".into()], ..spec });
    Ok(())
}

pub fn script(bytes: &[u8]) {
    let Ok(script) = header::clean(bytes.to_vec()) else { return };
    assert!(script.starts_with(b"#!"));
    assert!(header::late_directive(&script).is_none_or(|number| number > 2));
    let foreign = foreign::translated(&script).and_then(|args| parse(&KNOWN, Order::Mixed, args));
    let layers = [header::options(&KNOWN, &script), foreign];
    drop(submit(layers.into_iter().flatten().collect()));
}

/// One argument in each line.
pub fn line(bytes: &[u8]) {
    let args = bytes.split(|byte| *byte == b'\n').map(|arg| OsStr::from_bytes(arg).to_owned());
    drop(parse(&KNOWN, Order::OptionsFirst, args.collect()).and_then(|line| submit(vec![line])));
}

/// The words after `scontrol update`, one in each line.
pub fn scontrol(bytes: &[u8]) {
    let words = Vec::from_iter(String::from_utf8_lossy(bytes).split('\n').map(str::to_owned));
    let Ok(update) = keywords::pairs(&words).and_then(|pairs| JobUpdate::read(&pairs)) else {
        return;
    };
    let mut job = REPORT.summary();
    job.requested.time_limit_seconds = Some(60.0);
    let Ok(change) = update.change_for(&job) else { return };
    // The daemon gets it as JSON, and may refuse it.
    let sent = serde_json::from_value::<JobChange>(serde_json::to_value(change).unwrap());
    let spec = Spec { command: vec!["true".into()], ..Spec::default() };
    sent.into_iter().for_each(|change| admit(&change.apply_to(spec.clone())));
}

pub fn sinfo_states(bytes: &[u8]) {
    let given = ParsedArgs {
        options: vec![("states", OsStr::from_bytes(bytes).to_owned())],
        words: Vec::new(),
    };
    let is_word = |state: &String| {
        !state.is_empty() && state.bytes().all(|it| it.is_ascii_lowercase() || it == b'_')
    };
    assert!(node_states::asked(&given).unwrap_or_default().iter().all(is_word));
}

pub fn moment(bytes: &[u8]) {
    for lean in [DateBias::Ahead, DateBias::Back] {
        let Ok(moment) = Moment::read(&String::from_utf8_lossy(bytes), lean) else { continue };
        crate::values::survives_json(&moment.0);
        let shown = moment.to_string();
        // Only years of four digits can be written in this form.
        if !shown.starts_with(['-', '0']) {
            assert_eq!(shown.parse::<Moment>().unwrap().to_string(), shown);
        }
    }
}

/// Of `squeue` and `sacct`. `sinfo` reads its own as `squeue` does.
pub fn format(bytes: &[u8]) {
    let report = Some(Box::new(REPORT.clone()));
    let entry =
        Entry { job: REPORT.summary(), report, folded: None, node: "n1".into(), submitted: None };
    let given = |long| ParsedArgs {
        options: vec![(long, OsStr::from_bytes(bytes).to_owned())],
        words: Vec::new(),
    };
    let keeps_to_its_line = |line: String| assert!(!line.contains('\n') || bytes.contains(&b'\n'));
    let (text, units) = (String::from_utf8_lossy(bytes), Units::Fitting);

    if let Ok(table) = sacct::table::Table::new(&ParsedArgs::default(), &text) {
        table.header().into_iter().for_each(keeps_to_its_line);
        keeps_to_its_line(table.line(&sacct::fields::Row { entry: &entry, step: None, units }));
    }
    let (fields, mut rows) =
        (squeue::fields::JOB_FIELDS, [squeue::fields::JobRow { entry, units }]);
    for long in ["format", "Format"] {
        if let Ok(format) = Format::choose(&given(long), fields, None, "", "") {
            keeps_to_its_line(format.line(&rows[0]));
        }
    }
    if let Ok(sorting) = Sorting::choose(&given("sort"), fields, "") {
        sorting.sort(&mut rows);
    }
}
