//! A job's life: its phases, and the supervisor's one loop.

use anyhow::Error;

use super::context::RECHECK;
use super::job::Job;
use super::link::Link;
use super::phases::{Prolog, Running, Setup, ShareSetup, Teardown, cleanup, startup};
use super::plan::Plan;
use super::steps::Relay;
use super::verdict::Failure;
use super::{events, requests};
use jobfence_sys::Channel;
use jobfence_types::{State, Verdict};

/// In order. An error in any of them leads to `Teardown`.
enum Phase {
    Prolog(Box<Prolog>),
    /// For a job with no main step. Its other setup waits for its first step, in `Running`.
    GpuShare(ShareSetup),
    /// For a job with a main step: namespaces, GPU share and MPS daemon.
    Setup(Setup),
    Running(Running),
    Teardown(Teardown),
    Ended,
}

pub fn run_job(
    mut plan: Plan,
    client: Option<Channel>,
    link: Link,
    relay: Relay,
) -> anyhow::Result<()> {
    let signals = events::take_over_signals()?;
    let (cleanup, earlier) = (plan.cleanup.clone(), plan.report.verdict.clone());
    if cleanup.is_some() {
        plan.report.verdict = Verdict::ongoing(State::Completing, "the job is being cleaned up");
    }
    let mut job = Job::new(plan, client, link);
    let first = match cleanup {
        Some(reason) => cleanup::take_over(&mut job, reason, earlier).map(|()| Phase::teardown()),
        None => startup::begin(&mut job).map(|prolog| Phase::Prolog(prolog.into())),
    };
    let mut phase = first.unwrap_or_else(|error| fail(&mut job, &error));
    while !matches!(phase, Phase::Ended) {
        job.mps.advance(&mut job.cx);
        job.notices.advance(&mut job.cx);
        requests::finish_suspending(&mut job);
        job.advance_plugins();
        let next = match phase.advance(&mut job, relay) {
            Ok(None) => events::wait(&mut job, &signals)
                .err()
                .and_then(|error| phase.after_event_error(&mut job, error)),
            Ok(next) => next,
            Err(error) => Some(fail(&mut job, &error)),
        };
        phase = next.unwrap_or(phase);
    }
    job.link.conclude(&mut job.cx.report);
    job.steps.live.iter().rev().for_each(|step| step.tell_client_of_end(&job.cx.report));
    Ok(())
}

impl Phase {
    fn teardown() -> Self {
        Self::Teardown(Teardown::default())
    }

    /// Does what can be done without waiting. Returns the next phase if this one is over.
    fn advance(&mut self, job: &mut Job, relay: Relay) -> anyhow::Result<Option<Self>> {
        let running = || Self::Running(Running::new(relay));
        Ok(Some(match self {
            Self::Prolog(prolog) => match prolog.advance(job) {
                false => return Ok(None),
                true if job.steps.is_ending() => running(),
                // A login can be adopted before any step starts, so the share must hold from now on.
                true if job.steps.main().is_none() => Self::GpuShare(ShareSetup::begin(job)?),
                true => Self::Setup(startup::begin_setup(job)?),
            },
            Self::GpuShare(share) => {
                if !share.advance(job)? {
                    return Ok(None);
                }
                job.steps.is_open = true;
                running()
            }
            Self::Setup(setup) => {
                let Some(result) = setup.advance(job, false)? else { return Ok(None) };
                startup::start_main_step(job, result);
                running()
            }
            Self::Running(running) => return Ok(running.advance(job)?.then(Self::teardown)),
            Self::Teardown(teardown) => return Ok(teardown.advance(job).then_some(Self::Ended)),
            Self::Ended => Self::Ended,
        }))
    }

    fn after_event_error(&self, job: &mut Job, error: Error) -> Option<Self> {
        match self {
            Self::Running(_) => return Some(fail(job, &error)),
            // As after a cancel, a Prolog or a helper that is running is left to finish.
            Self::Prolog(_) | Self::GpuShare(_) | Self::Setup(_) => {
                job.steps.abort(Failure::Fault(format!("{error:#}")))
            }
            Self::Teardown(_) | Self::Ended => job.cx.note_failure(Err(error)),
        }
        // The error may recur at once, and must not make the loop spin.
        std::thread::sleep(RECHECK);
        None
    }
}

fn fail(job: &mut Job, error: &Error) -> Phase {
    job.steps.record_failure(&Failure::Fault(format!("{error:#}")));
    Phase::teardown()
}
