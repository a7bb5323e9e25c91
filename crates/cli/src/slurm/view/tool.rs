//! Option parsing and messages that `squeue`, `sacct`, `sinfo`, `scancel` and `scontrol` share.

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{bail, ensure};
use nix::sys::signal::{self, SigSet};

use super::pick::JobSelector;
use crate::slurm::getopt::{self, Opt, Order, ParsedArgs, opt};

use crate::target::own_job;
use jobfence_types::{Signal, Summary, printable};

pub const CLUSTER_NAME: &str = "jobfence";
/// The release whose output we match. Tools choose their options by it.
pub const SLURM_VERSION: &str = "24.11.5";

const COMMON: [Opt; 7] = [
    opt("V|version", "Print the release of Slurm whose output this matches"),
    opt("M|clusters=NAMES", ""),
    opt("usage", ""),
    opt("json[=PARSER]", ""),
    opt("yaml[=PARSER]", ""),
    // No-ops: there is only one cluster.
    opt("local", ""),
    opt("federation", ""),
];

pub struct Tool {
    pub name: &'static str,
    /// The usage line, after the command's name.
    pub usage: &'static str,
    pub options: &'static [Opt],
    /// Options that are ignored with a warning. Each one's `help` is the warning's text.
    pub ignored_options: &'static [Opt],
    /// Environment variables, each with the option whose default it sets.
    pub variables: &'static [(&'static str, &'static str)],
}

impl Tool {
    /// Parses the arguments. `None` if they asked for help or the version, which has then been printed.
    pub fn read(&self, args: Vec<OsString>) -> anyhow::Result<Option<ParsedArgs>> {
        let handled = [self.options, &COMMON].concat();
        let mut given =
            getopt::parse(&[&handled, self.ignored_options].concat(), Order::Mixed, args)?;
        let Self { name, usage, .. } = self;
        let about = format!("This is jobfence's {name} for its own queue, and not Slurm's.");
        if print_help_or_version(&given, &format!("Usage: {name} {usage}\n\n{about}"), &handled)? {
            return Ok(None);
        }
        // Refuse these options: ignoring them would give the calling program text that it cannot parse.
        if let Some((option, _)) = given.last_of(&["json", "yaml"]) {
            bail!("--{option} is not supported; use `jobfence list --json` or the API");
        }
        for (variable, long) in self.variables {
            if let Some(value) = variable_value(variable).filter(|_| !given.has(long)) {
                given.options.insert(0, (long, value));
            }
        }
        for option in self.ignored_options.iter().filter(|option| given.has(option.long())) {
            self.warn(format!("--{} is ignored: {}", option.long(), option.help));
        }
        let is_ours = |name: &String| ["all", "-1", CLUSTER_NAME].contains(&name.as_str());
        if !given.list("clusters")?.iter().all(is_ours) {
            self.warn(format!("--clusters is ignored: the only cluster is {CLUSTER_NAME}"));
        }
        Ok(Some(given))
    }

    pub fn takes_value(&self, long: &str) -> bool {
        self.options.iter().any(|option| option.long() == long && option.takes_value())
    }

    pub fn warn(&self, message: impl AsRef<str>) {
        self.say(format!("warning: {}", message.as_ref()));
    }

    /// Prints an error after which the command continues.
    pub fn complain(&self, message: impl AsRef<str>) {
        self.say(format!("error: {}", message.as_ref()));
    }

    /// Prints to stderr. A write error is ignored: there is nowhere to report it.
    pub fn say(&self, message: impl AsRef<str>) {
        let line = format!("{}: {}\n", self.name, printable(message.as_ref()));
        drop(io::stderr().write_all(line.as_bytes()));
    }
}

pub fn version() -> String {
    format!("slurm {SLURM_VERSION} (jobfence {})", env!("CARGO_PKG_VERSION"))
}

pub fn variable_value(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

pub fn words(given: &ParsedArgs) -> Vec<String> {
    given.words.iter().map(|word| word.to_string_lossy().into_owned()).collect()
}

pub fn refuse_words(given: &ParsedArgs) -> anyhow::Result<()> {
    ensure!(given.words.is_empty(), "unexpected argument {:?}; see --help", given.words[0]);
    Ok(())
}

pub fn print_lines(lines: impl IntoIterator<Item = String>) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    lines.into_iter().try_for_each(|line| writeln!(out, "{line}"))?;
    out.flush()
}

/// Prints once or, with `--iterate`, until it is interrupted. `--long` and `--iterate` add the time.
pub fn print_rounds(
    given: &ParsedArgs,
    mut lines: impl FnMut() -> anyhow::Result<Vec<String>>,
) -> anyhow::Result<u8> {
    let pause = given.value::<std::num::NonZeroU32>("iterate")?;
    let is_dated = (pause.is_some() || given.has("long")) && !given.has("noheader");
    loop {
        let now = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::system());
        let date = is_dated.then(|| now.strftime("%a %b %d %H:%M:%S %Y").to_string());
        print_lines(date.into_iter().chain(lines()?).chain(pause.map(|_| String::new())))?;
        match pause {
            Some(seconds) => std::thread::sleep(Duration::from_secs(seconds.get().into())),
            None => return Ok(0),
        }
    }
}

/// The task that this command runs in, if `pick` could mean either that task or its whole array, `jobs`.
pub fn ambiguous_task<'a>(pick: &JobSelector, jobs: &[&'a Summary]) -> Option<&'a Summary> {
    let own = jobs.iter().find(|job| Some(job.id) == own_job());
    own.filter(|own| jobs.len() > 1 && pick.is_ambiguous_in(own)).copied()
}

pub fn whole_array_warning(own: &Summary) -> String {
    format!(
        "{} is the id of this task and of its array, and as in Slurm all tasks are meant; for this one alone, write {}",
        own.id,
        own.reference()
    )
}

/// Blocks SIGTERM and `sent`, so that this process finishes when it cancels, requeues or signals its own job.
pub fn block_own_job_signals(sent: Option<Signal>) -> anyhow::Result<()> {
    let sent = sent.and_then(|sent| signal::Signal::try_from(sent.0).ok());
    Ok(SigSet::from_iter(sent.into_iter().chain([signal::Signal::SIGTERM])).thread_block()?)
}

/// True if the command line asks for help or the version, which is then printed.
pub fn print_help_or_version(
    given: &getopt::ParsedArgs,
    usage: &str,
    known: &[getopt::Opt],
) -> anyhow::Result<bool> {
    let text = match given.last_of(&["help", "usage", "version"]) {
        Some(("version", _)) => version(),
        Some(_) => getopt::help(usage, known),
        None => return Ok(false),
    };
    crate::render::print(&text).map(|()| true).map_err(Into::into)
}
