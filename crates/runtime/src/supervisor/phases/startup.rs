//! Job startup: builds the fence, runs the Prolog, and starts the main step.

use std::time::Instant;

use anyhow::anyhow;

use super::setup::Setup;
use crate::fence::OomWatch;
use crate::hooks::{Chain, Kind};
use crate::launch::LaunchError;
use crate::supervisor::isolation::{Files, renew_keyring};
use crate::supervisor::job::Job;
use crate::supervisor::outcome::OutcomeFile;
use crate::supervisor::requests;
use crate::supervisor::root_hook::RootHook;
use crate::supervisor::steps::ranks;
use crate::supervisor::tmpdir::Tmpdir;
use crate::supervisor::verdict::Failure;
use jobfence_types::State;

/// Marks the job as begun, makes its `$TMPDIR`, and builds its cgroups. `Setup` finishes the fence after the Prolog.
pub fn begin(job: &mut Job) -> anyhow::Result<Prolog> {
    job.link.outcome.iter().try_for_each(OutcomeFile::mark_begun)?;
    // The daemon's `Watch` request is queued first. Accept it now, so that the daemon sees every change.
    requests::take_request(job)?;
    renew_keyring(&job.cx)?;
    job.tmpdir = Tmpdir::create(&mut job.cx)?;
    // A TaskProlog that is missing or unsafe would fail every job, so it counts as a failed Prolog.
    // Root makes that check, since a user must not be able to drain the node.
    let chains =
        [Kind::Prolog, Kind::TaskProlog].map(|kind| Chain::of(kind, &job.cx.run.rules.hooks));
    let has_prolog = chains[0].is_some();
    let chains = Vec::from_iter(chains.into_iter().flatten());
    // Set up namespaces in parallel with the cgroups, unless a hook may still create the job's directories.
    if chains.is_empty() && job.steps.main().is_some() && !job.steps.is_ending() {
        let (command, files) = (job.cx.run.command.clone(), main_files(job));
        let directory = job.tmpdir.as_ref().map(|tmpdir| &tmpdir.directory);
        job.isolation.start(&mut job.cx, &command, &files, directory)?;
    }
    if let Err(error) = job.cx.fence.build() {
        job.cx.report.fence_failed = true;
        return Err(anyhow!("the fence could not be built: {error}"));
    }
    job.limits.oom = OomWatch::open(&job.cx.fence)?;
    job.preparing = "its Prolog is running";
    Ok(Prolog { chains: chains.into_iter(), running: None, began: has_prolog.then(Instant::now) })
}

fn main_files(job: &Job) -> Files {
    let redirects = job.cx.run.command.redirects.clone();
    let of_ranks = job.cx.run.ranks.iter().flat_map(|it| [&it.input, &it.output, &it.error]);
    Files {
        outputs: redirects.output.into_iter().chain(redirects.error).collect(),
        inputs: redirects.input.into_iter().chain(of_ranks.flatten().cloned()).collect(),
    }
}

/// The Prolog, and then root's check of the TaskProlog.
pub struct Prolog {
    chains: std::vec::IntoIter<Chain>,
    running: Option<RootHook>,
    /// `None` if the site has no Prolog.
    began: Option<Instant>,
}

impl Prolog {
    pub fn advance(&mut self, job: &mut Job) -> bool {
        let ran = loop {
            match self.running.as_mut().map(|hook| hook.poll(&mut job.cx)) {
                Some(None) => return false,
                Some(Some(Err(reason))) => break Err(reason),
                Some(Some(Ok(()))) | None => {}
            }
            match self.chains.next() {
                Some(chain) => {
                    let env = job.cx.run.prolog_env.clone();
                    self.running = Some(RootHook::start(&mut job.cx, chain, env));
                }
                None if self.running.is_none() => return true,
                None => break Ok(()),
            }
        };
        job.cx.report.timings.prolog_seconds =
            self.began.map(|began| began.elapsed().as_secs_f64());
        match ran {
            Err(reason) => {
                job.steps.abort(Failure::Prolog(reason.clone()));
                job.enter(State::Completing, reason);
            }
            Ok(()) if job.steps.is_ending() => {}
            Ok(()) => job.enter(State::Running, "the job is running"),
        }
        true
    }
}

pub fn begin_setup(job: &mut Job) -> anyhow::Result<Setup> {
    let command = job.cx.run.command.clone();
    Setup::begin(job, &command, &main_files(job))
}

pub fn start_main_step(job: &mut Job, setup: Result<(), LaunchError>) {
    if let Err(failure) = setup {
        job.steps.abort(Failure::Launch(failure));
    }
    if job.steps.is_ending() {
        return;
    }
    let (mut command, groups) =
        (job.cx.run.command.clone(), std::mem::take(&mut job.isolation.fresh_groups));
    if !groups.is_empty() {
        command.account = command.account.with_groups(groups);
    }
    let (ranks, terminal) = (job.cx.run.ranks.take(), job.cx.run.terminal);
    let container = job.cx.run.container.take();
    job.steps.is_open = true;
    if let Some(main) = job.steps.main_mut() {
        ranks::launch(&mut job.cx, main, command, container, ranks.as_ref(), terminal);
    }
}
