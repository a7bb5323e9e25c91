//! `salloc`: gets an allocation, and runs a shell or a command in it.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::sys::signal::{SIGHUP, SIGINT, SIGTERM, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::exports::ExportTarget;
use super::getopt::{Opt, Order, opt, parse};
use super::job_options::{
    WITHOUT_EFFECT, all_options, from_variables, job_spec, listed, merged, prefixed_variables,
    warn_of,
};
use super::shape::Shape;
use super::view::tool::{print_help_or_version, variable_value};
use crate::client::{Client, Locate};
use crate::ending::{exit_status, is_commands_own};
use crate::events::{EventStream, StreamItem};
use crate::foreground::Foreground;
use crate::run::follow_job;
use crate::target::own_job;
use crate::{render, say};
use jobfence_types::{JobId, OsText, Spec, State};

const USAGE: &str = "Usage: salloc [OPTIONS] [PROGRAM [ARGUMENTS]]

Waits for an allocation, and runs your shell or a program inside its fence. There, srun starts steps.
The allocation ends with that shell or program.";

const OWN: [Opt; 2] = [
    opt("I|immediate[=X]", "start the job now, or give up"),
    opt("no-shell", "return at once; use the job with `srun --jobid`, and end it with scancel"),
];
const OWN_WITHOUT_EFFECT: &str = "bell no-bell K|kill-command[=X] x11[=X]";
/// Shared with `srun` and `sbatch`, and not Slurm's `salloc`'s.
const FILE_OPTIONS: &str = "input output error";

/// Options that have an environment variable: `SALLOC_` and the name in capitals, or the name after `=`.
const VARIABLES: &str = "account constraint cpus-per-gpu exclusive gpus gpus-per-node gpus-per-task gres immediate \
    mem=MEM_PER_NODE mem-per-cpu mem-per-gpu overcommit partition qos signal time=TIMELIMIT";

const SIGNAL_CHECK: Duration = Duration::from_millis(200);

pub fn run(args: Vec<OsString>, locate: Locate) -> anyhow::Result<u8> {
    let mut known = all_options(OWN.into_iter().chain(listed(OWN_WITHOUT_EFFECT)));
    known.retain(|option| !FILE_OPTIONS.split(' ').any(|long| long == option.long()));
    let line = parse(&known, Order::OptionsFirst, args)?;
    if print_help_or_version(&line, USAGE, &known)? {
        return Ok(0);
    }
    let given =
        merged(vec![from_variables(&known, prefixed_variables("SALLOC", VARIABLES)), line])?;
    warn_of(&given, listed(WITHOUT_EFFECT).chain(listed(OWN_WITHOUT_EFFECT)), "has no effect here");
    let client = locate()?;
    let spec = job_spec(&given, &Shape::read(&given)?, ExportTarget::Tasks, &client)?;
    let spec = Spec {
        // Lightning takes this name to mean that it must start its own workers.
        name: spec.name.or(given.words.is_empty().then(|| "interactive".to_owned())),
        now: given.has("immediate"),
        parent: own_job(),
        login: false,
        ..spec
    };
    let tell = |message: String| {
        if !given.has("quiet") {
            say(message);
        }
    };
    let granted = |id| format!("Granted job allocation {id}");
    if given.has("no-shell") {
        ensure!(given.words.is_empty(), "--no-shell takes no program");
        let command = ["/bin/sleep", "infinity"].map(OsText::from).into();
        let spec = Spec { command, output: Some("/dev/null".into()), requeue: Some(false), ..spec };
        let interrupts = SigSet::from_iter([SIGHUP, SIGINT, SIGTERM]);
        interrupts.thread_block()?;
        let interrupts = SignalFd::with_flags(&interrupts, SfdFlags::SFD_NONBLOCK)?;
        let job = client.submit_for_receipt(&spec).context("Job submit/allocate failed")?;
        job.notes.into_iter().for_each(tell);
        await_start(job.id, &client, &interrupts, tell)?;
        tell(granted(job.id));
        return Ok(0);
    }
    let shell = given.words.is_empty().then(|| variable_value("SHELL").unwrap_or("/bin/sh".into()));
    let spec = Spec {
        command: shell.iter().chain(&given.words).map(OsText::from).collect(),
        attach: true,
        ..spec
    };
    let mut foreground = Foreground::new()?;
    let receipt = client.submit_for_receipt(&spec).context("Job submit/allocate failed")?;
    foreground.greeting = (!given.has("quiet")).then(|| granted(receipt.id));
    let job = follow_job(receipt, &client, &mut foreground, tell)?;
    if is_commands_own(&job.verdict) {
        tell(format!("Relinquishing job allocation {}", job.id));
    } else {
        say(format!("error: {}", render::ending(&job)));
    }
    Ok(exit_status(&job.verdict))
}

/// An interrupt cancels the job, which would otherwise start later and hold its resources for nobody.
fn await_start(
    id: JobId,
    client: &Client,
    interrupts: &SignalFd,
    tell: impl Fn(String),
) -> anyhow::Result<()> {
    let mut has_told = false;
    loop {
        // Open the stream before reading the report, so that the start cannot be missed in between.
        let (mut events, job) = (EventStream::open(client, None, Some(id))?, client.report(id)?);
        ensure!(!job.verdict.state.has_ended(), "{}", render::ending(&job));
        if job.verdict.state != State::Pending {
            return Ok(());
        }
        if job.started_at.is_none() && !std::mem::replace(&mut has_told, true) {
            tell(format!("Pending job allocation {id}: {}", job.verdict.reason));
        }
        while matches!(events.next(SIGNAL_CHECK)?, StreamItem::Nothing) {
            if interrupts.read_signal()?.is_some() {
                client.act(id, "cancel")?;
                bail!("Job allocation {id} has been revoked");
            }
        }
    }
}
