//! `scancel`: ending jobs, and signalling them or their steps.

use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::{Context, ensure};

use super::getopt::{ParsedArgs, opt};
use super::view::entry::Entry;
use super::view::pick::JobSelector;
use super::view::selection::{Detail, Lookback, Selection, caller};
use super::view::steps::StepName;
use super::view::tool::{self, Tool};
use crate::client::{Client, ListParams, Locate};
use jobfence_server::api::SignalRequest;
use jobfence_types::{JobId, Signal, State, Steps, Uid, printable};

/// Slurm's exit status when the job belongs to another user.
const DENIED: u8 = 210;

const SCANCEL: Tool = Tool {
    name: "scancel",
    usage: "[OPTIONS] [12 | 12_3 | 12_[1-4] | 12.0]...",
    options: &[
        opt("u|user=USERS", "Only these users' jobs"),
        opt("me", "Only your own jobs"),
        opt("n|name=NAMES", "Only jobs with these names"),
        opt("jobname=NAMES", ""),
        opt("p|partition=NAMES", "Only jobs in these partitions"),
        opt("A|account=NAMES", "Only jobs of these accounts"),
        opt("q|qos=NAMES", "Only jobs with one of these QOS"),
        opt("w|nodelist=NODES", "Only jobs that have started on these nodes"),
        opt("t|state=STATES", "Only jobs that are PENDING, RUNNING or SUSPENDED"),
        opt("s|signal=SIGNAL", "Send this to the steps, and do not cancel"),
        opt("b|batch", "Send the signal to the script's shell alone"),
        opt("f|full", "Send the signal to every process of the job"),
        opt("i|interactive", "Ask before each job"),
        opt("v|verbose", "Say what is done, and which jobs have already ended"),
        opt("Q|quiet", "Do not complain of jobs that have already ended"),
        opt("help", "Print this"),
        // No-ops: everything goes through the daemon, and there are no burst buffers to wait for.
        opt("ctld", ""),
        opt("H|hurry", ""),
        // Refused below, since to ignore a filter would cancel more than was meant.
        opt("R|reservation=NAME", ""),
        opt("wckey=KEY", ""),
        opt("sibling=CLUSTER", ""),
    ],
    ignored_options: &[opt("c|cron", "there are no scrontab jobs")],
    variables: &[
        ("SCANCEL_ACCOUNT", "account"),
        ("SCANCEL_NAME", "name"),
        ("SCANCEL_PARTITION", "partition"),
        ("SCANCEL_QOS", "qos"),
        ("SCANCEL_STATE", "state"),
        ("SCANCEL_USER", "user"),
    ],
};

/// A job, or one step of it.
type Target<'a> = (&'a Entry, Option<StepName>);

struct Run<'a> {
    given: &'a ParsedArgs,
    client: Client,
    /// `None` means cancel rather than signal.
    signal: Option<Signal>,
    status: u8,
}

pub fn run(args: Vec<OsString>, locate: Locate) -> anyhow::Result<u8> {
    let Some(given) = SCANCEL.read(args)? else { return Ok(0) };
    for long in ["reservation", "wckey", "sibling"] {
        ensure!(!given.has(long), "jobs cannot be chosen by --{long}; nothing was cancelled");
    }
    let picks = JobSelector::list(&tool::words(&given).join(" "))?;
    let selection = Selection { picks, ..Selection::of(&given)? };
    // An unset variable, as in `-u $ME -n "$NAME"`, must not select more jobs.
    let mut filters = given.options.iter().filter(|(long, _)| SCANCEL.takes_value(long));
    if let Some((long, _)) =
        filters.find(|(_, value)| value.as_encoded_bytes().iter().all(|byte| *byte == b','))
    {
        anyhow::bail!("--{long} is empty; nothing was cancelled");
    }
    ensure!(
        selection.has_filters() || !selection.picks.is_empty(),
        "No job identification provided"
    );
    // As in Slurm, KILL is an ordinary cancel with its grace, except with `--batch`.
    let signal = given.value("signal")?.filter(|signal| *signal != Signal::KILL);
    let mut run = Run { given: &given, client: locate()?, signal, status: 0 };

    let mut entries = selection.fetch(&run.client, Lookback::Unfinished, Detail::Summaries)?;
    entries.retain(|entry| selection.admits_state(entry.job.state));
    let targets = run.resolve_targets(&selection, &entries)?;
    tool::block_own_job_signals(signal)?;
    let kills_script = |entry: &Entry| given.has("batch") && entry.job.state == State::Running;
    let (cancels, signals): (Vec<_>, Vec<_>) = targets
        .into_iter()
        .partition(|(entry, step)| signal.is_none() && step.is_none() && !kills_script(entry));
    signals.into_iter().for_each(|target| run.send(target));
    run.cancel(&cancels)?;
    Ok(run.status)
}

fn label((entry, step): Target) -> String {
    step.map_or(entry.label(), |step| format!("{}.{step}", entry.label()))
}

impl Run<'_> {
    fn fail(&mut self, id: impl std::fmt::Display, why: impl std::fmt::Display, status: u8) {
        SCANCEL.complain(format!("Kill job error on job id {id}: {why}"));
        self.status = self.status.max(status);
    }

    fn tell(&self, news: String) {
        if self.given.has("verbose") {
            SCANCEL.say(news);
        }
    }

    /// Reports an unknown or ended job. That is an error when signalling, but not when cancelling.
    fn report_missing_job(&mut self, id: impl std::fmt::Display) {
        let is_failure = self.signal.is_some() && !self.given.has("quiet");
        if is_failure || self.given.has("verbose") {
            self.fail(id, "Invalid job id specified, or it has already ended", is_failure.into());
        }
    }

    fn resolve_targets<'a>(
        &mut self,
        selection: &Selection,
        entries: &'a [Entry],
    ) -> anyhow::Result<Vec<Target<'a>>> {
        let mut targets: Vec<Target> = Vec::new();
        if selection.picks.is_empty() {
            targets.extend(entries.iter().map(|entry| (entry, None)));
        }
        for pick in &selection.picks {
            let (known, covered) =
                (targets.len(), entries.iter().filter(|it| pick.covers(&it.job)));
            targets.extend(covered.map(|entry| (entry, pick.step)));
            let jobs = Vec::from_iter(targets[known..].iter().map(|(entry, _)| &entry.job));
            if let Some(own) = tool::ambiguous_task(pick, &jobs) {
                SCANCEL.warn(tool::whole_array_warning(own));
            }
            if targets.len() == known && !selection.has_filters() {
                self.report_missing_job(pick);
            }
        }
        if targets.is_empty() && selection.has_filters() {
            self.tell("No active jobs match all of the filters".to_owned());
        }
        targets.sort_by_key(|(entry, step)| (entry.job.reference(), *step));
        targets.dedup_by_key(|(entry, step)| (entry.job.id, *step));
        let mut allowed = Vec::new();
        for target @ (entry, _) in targets {
            if ![Uid::ROOT, entry.job.uid].contains(&caller()) {
                self.fail(label(target), "Access/permission denied", DENIED);
            } else if !self.given.has("interactive") || self.confirm(target)? {
                allowed.push(target);
            }
        }
        Ok(allowed)
    }

    fn confirm(&self, target @ (entry, _): Target) -> io::Result<bool> {
        let verb = if self.signal.is_some() { "Signal" } else { "Cancel" };
        let (name, partition) = (printable(&entry.job.name), &entry.job.queue.partition);
        write!(
            io::stdout(),
            "{verb} job_id={} name={name} partition={partition} [y/n]? ",
            label(target)
        )?;
        io::stdout().flush()?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        Ok(answer.trim_start().starts_with(['y', 'Y']))
    }

    /// Cancels in one request, so that no pending target starts on the resources that another one frees.
    fn cancel(&mut self, targets: &[Target]) -> anyhow::Result<()> {
        targets.iter().for_each(|target| self.tell(format!("Terminating job {}", label(*target))));
        let ids: Vec<JobId> = targets.iter().map(|(entry, _)| entry.job.id).collect();
        if ids.is_empty() {
            return Ok(());
        }
        let Err(error) = self.client.cancel_all(&ids) else { return Ok(()) };
        // Report only the jobs that are still active: one that ended by itself meanwhile is no failure.
        let ids = ids.into_iter().map(Into::into).collect();
        for job in self.client.jobs(&ListParams { ids, ..ListParams::default() })? {
            if job.state != State::Completing {
                self.fail(job.reference(), format!("{error:#}"), 1);
            }
        }
        Ok(())
    }

    fn send(&mut self, target @ (entry, _): Target) {
        let signal = self.signal.unwrap_or(Signal::KILL);
        // A pending task of an array has no process to signal.
        if entry.job.queue.array.is_some() && !entry.has_started() {
            return self.tell(format!("Job {} has not started", label(target)));
        }
        self.tell(format!("Signal {} to job {}", signal.0, label(target)));
        if let Err(error) = self.try_send(target, signal) {
            self.fail(label(target), format!("{error:#}"), 1);
        }
    }

    fn try_send(&self, (entry, step): Target, signal: Signal) -> anyhow::Result<()> {
        let steps = match step {
            Some(name) => {
                let report = self.client.report(entry.job.id)?;
                let step = name.find(&report).context("Invalid job step specified")?;
                if self.signal.is_none() && step.verdict.state.has_ended() {
                    return Ok(());
                }
                Some(Steps::One(step.id))
            }
            None if self.given.has("full") => None,
            None if self.given.has("batch") => Some(Steps::Main),
            None => Some(Steps::Further),
        };
        let all = self.given.has("full") || signal == Signal::KILL;
        self.client.signal(entry.job.id, &SignalRequest { signal, all, steps }).map(drop)
    }
}
