//! `run` and `exec`: a step in the foreground.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, bail, ensure};

use super::args::{ExecArgs, RunArgs};
use super::client::{Client, Receipt};
use super::ending::{ReportFile, exit_status, is_commands_own, reraise_fatal_signal, was_hindered};
use super::events::await_end;
use super::foreground::{AttachOutcome, Foreground};
use super::target::own_job;
use super::{options, say, standalone};
use jobfence_types::{Cause, JobId, OsText, Report, Spec, State, StepReport, StepSpec};

const RECHECK: Duration = Duration::from_millis(100);

pub fn run(
    args: RunArgs,
    locate: impl FnOnce() -> anyhow::Result<Client>,
    json: bool,
) -> anyhow::Result<u8> {
    let spec = Spec { attach: true, parent: own_job(), ..args.job.into_spec()? };
    spec.validate()?;
    let client = (!args.standalone).then(locate).transpose()?.filter(|client| client.is_configured);
    let report_file = ReportFile::open(args.report.as_deref())?;
    let mut foreground = Foreground::new()?;
    let tell = |message: String| {
        if !args.quiet && !json {
            say(message);
        }
    };
    let report = match client {
        Some(client) => through_daemon(&spec, &client, &mut foreground, tell)?,
        None => {
            spec.warnings().into_iter().for_each(tell);
            standalone::run(spec, &mut foreground, tell)?
        }
    };
    let verdict = &report.verdict;
    if json {
        writeln!(std::io::stderr(), "{}", serde_json::to_string_pretty(&report)?)?;
    } else if !is_commands_own(verdict)
        || was_hindered(&report)
        || report.usage.pids_limit_hit
        || report.usage.scratch_limit_hit
    {
        say(super::render::ending(&report));
    }
    if !json && verdict.cause != Some(Cause::Prolog) {
        report
            .hook_failures
            .iter()
            .for_each(|failure| say(format!("the node is drained: {failure}")));
    }
    report_file.map(|file| file.write(&report)).transpose()?;
    reraise_fatal_signal(verdict, foreground.typed)?;
    Ok(exit_status(verdict))
}

pub fn through_daemon(
    spec: &Spec,
    client: &Client,
    foreground: &mut Foreground,
    tell: impl Fn(String),
) -> anyhow::Result<Report> {
    follow_job(client.submit_for_receipt(spec)?, client, foreground, tell)
}

/// Attaches to a job that has just been submitted, and returns its last report.
pub fn follow_job(
    Receipt { id, uid, notes }: Receipt,
    client: &Client,
    foreground: &mut Foreground,
    tell: impl Fn(String),
) -> anyhow::Result<Report> {
    notes.into_iter().for_each(&tell);
    let explain_delay = || match client.report(id) {
        Ok(job) if job.verdict.state == State::Pending => {
            tell(format!("job {id} PENDING: {}", job.verdict.reason))
        }
        // The job has started after all, or the attached connection is about to report the error.
        _ => {}
    };
    loop {
        let step =
            client.attach(&format!("/v1/jobs/{id}/attach"), foreground.terminal(), None::<&()>)?;
        match foreground.follow_step(step, uid, explain_delay)? {
            AttachOutcome::Ended(_, report) => return Ok(*report),
            // The daemon restarted, or the supervisor died before the launch.
            AttachOutcome::LostWhileWaiting if is_queued_again(id, client)? => {}
            _ => return await_end(client, id, Duration::from_secs(3600), || Ok(())),
        }
    }
}

/// Waits until the job is pending again (true) or has ended (false). The previous daemon may have journalled
/// a start and died before the launch; the job then looks running until the new daemon undoes that.
fn is_queued_again(id: JobId, client: &Client) -> anyhow::Result<bool> {
    loop {
        let job = client.report(id)?;
        if job.verdict.state.has_ended() || job.started_at.is_none() {
            return Ok(!job.verdict.state.has_ended());
        }
        std::thread::sleep(RECHECK);
    }
}

/// Runs another step in the job, in the foreground, and returns the step's report.
pub fn further_step(
    job: &Report,
    spec: &StepSpec,
    client: &Client,
    foreground: &mut Foreground,
) -> anyhow::Result<StepReport> {
    let id = job.id;
    loop {
        let channel =
            client.attach(&format!("/v1/jobs/{id}/steps"), foreground.terminal(), Some(spec))?;
        match foreground.follow_step(channel, job.uid, || ())? {
            AttachOutcome::Ended(step, report) => {
                return report.step(step).cloned().context("the report lacks the step");
            }
            // The daemon may have stopped before it passed the connection on. A step cannot run
            // without our descriptors, which we have not sent, so it is safe to ask again.
            AttachOutcome::LostWhileWaiting => {
                std::thread::sleep(RECHECK);
                let now = client.report(id)?;
                ensure!(
                    now.attempt == job.attempt && !now.verdict.state.has_ended(),
                    "job {id} ended before the step could start"
                );
            }
            AttachOutcome::LostWhileRunning => bail!(
                "the step lost its supervisor; `jobfence show {id}` tells what became of the job"
            ),
        }
    }
}

pub fn exec(args: ExecArgs, client: &Client) -> anyhow::Result<u8> {
    let job = client.report(client.id_of(args.id)?)?;
    let id = job.reference();
    if id.job == job.id && id != args.id && own_job() != Some(job.id) {
        say(format!("job {} is an array; the command runs in its last task, {id}", args.id));
    }
    let spec = StepSpec {
        command: args.command.into_iter().map(OsText).collect(),
        env: std::env::var_os("TERM")
            .map(|term| ("TERM".to_owned(), OsText(term)))
            .into_iter()
            .collect(),
        chdir: args.chdir.as_deref().map(options::absolute).transpose()?,
        ..StepSpec::default()
    };
    let mut foreground = Foreground::new()?;
    let StepReport { id: step, verdict, .. } = &further_step(&job, &spec, client, &mut foreground)?;
    if !is_commands_own(verdict) {
        say(format!("step {id}.{step} {}: {}", verdict.state, verdict.reason));
    }
    reraise_fatal_signal(verdict, foreground.typed)?;
    Ok(exit_status(verdict))
}
