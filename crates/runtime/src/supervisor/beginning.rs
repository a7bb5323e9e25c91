//! Job startup: builds the fence, runs the Prolog, and starts the main step.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::isolation::Files;
use super::life::Job;
use super::step::{Step, StepContext};
use super::verdict::Failure;
use crate::fence::OomWatch;
use crate::launch::{Command, LaunchError, Redirects, Terminal};

const SETTING_UP_SHARE: &str = "its GPU share is being set up";
/// Prefix of the reason when the node, and nothing that the user did, is at fault.
pub const UNBUILT_FENCE: &str = "the fence could not be built";

impl Job {
    /// Starts the job. None of the job's code runs before its whole fence is in place.
    pub fn begin(&mut self) -> anyhow::Result<()> {
        self.link.outcome.iter().try_for_each(super::OutcomeFile::mark_begun)?;
        // The daemon's `Watch` request is queued first. Accept it now, so that the daemon sees every change.
        self.take_request()?;
        self.renew_keyring()?;
        self.make_directory_on_disk()?;
        let mut command = self.run.command.clone();
        let Redirects { input, output, error, .. } = command.redirects.clone();
        let outputs = Vec::from_iter(output.into_iter().chain(error));
        let files = Files { outputs: &outputs, inputs: input.as_slice() };
        // Set up namespaces in parallel with the cgroups, unless a hook may still create the job's directories.
        let has_hooks = self.prolog_chains().iter().any(Option::is_some);
        if !has_hooks && !self.report.requested.assigned && !self.is_ending() {
            self.start_namespace_helper(&command, &files)?;
        }
        self.fence.build().map_err(|error| anyhow::anyhow!("{UNBUILT_FENCE}: {error}"))?;
        self.oom = OomWatch::open(&self.fence)?;
        self.preparing = "its Prolog is running";
        self.run_prolog()?;
        if self.is_ending() {
            return Ok(());
        }
        if self.report.requested.assigned {
            // Enforce the GPU share now, since a login process can be adopted before any step starts.
            self.preparing = SETTING_UP_SHARE;
            self.enforce_gpu_share()?;
            (self.main.is_launched, self.main.is_held_open) = (true, !self.is_ending());
            return Ok(());
        }
        if let Some(failure) = self.set_up_namespaces(&command, &files)? {
            self.abort(Failure::Launch(failure));
        }
        if !self.is_ending() {
            if !self.fresh_groups.is_empty() {
                command.account =
                    command.account.with_groups(std::mem::take(&mut self.fresh_groups));
            }
            self.start_step(None, command.into(), self.run.terminal);
        }
        Ok(())
    }

    /// Joins a new session keyring. The job's steps inherit it, so they share keys, which are freed when this
    /// process exits. Root owns it, so it uses none of the user's key quota. A job that keeps its caller's
    /// identity keeps the caller's keyring too.
    pub fn renew_keyring(&self) -> anyhow::Result<()> {
        if self.run.command.assume_account {
            jobfence_sys::join_new_session_keyring().context("cannot make a session keyring")?;
        }
        Ok(())
    }

    /// Finishes the fence for the job's first command and its `files`. Returns the error if that command cannot run.
    pub fn set_up_namespaces(
        &mut self,
        command: &Command,
        files: &Files,
    ) -> anyhow::Result<Option<LaunchError>> {
        self.preparing = "its private files are being made";
        let failure = self.isolate(command, files)?;
        if failure.is_some() || self.is_ending() {
            return Ok(failure);
        }
        self.scope_signals(command)?;
        self.preparing = SETTING_UP_SHARE;
        if !self.report.requested.assigned {
            self.enforce_gpu_share()?;
        }
        if !self.is_ending() {
            self.start_mps().context(
                "the job's MPS daemon could not be set up (gpu.mps = false does without one)",
            )?;
        }
        self.is_set_up = true;
        Ok(None)
    }

    /// Starts the step `further`, or the main step if that is `None`.
    pub fn start_step(
        &mut self,
        mut further: Option<Step>,
        command: Rc<Command>,
        terminal: Option<Terminal>,
    ) {
        let setting = StepContext {
            job: self.report.id,
            hooks: &self.run.rules.hooks,
            namespaces: self.namespaces.as_ref(),
            signal_scope: self.signal_scope,
            tmpdir: &self.tmpdir,
        };
        further.as_mut().unwrap_or(&mut self.main).start(
            command,
            terminal,
            &mut self.fence,
            &setting,
        );
        self.others.extend(further);
    }

    /// Fails the job with no grace period, as when none of it has run.
    pub fn abort(&mut self, failure: Failure) {
        self.record_failure(&failure);
        self.main.begin_grace(Instant::now(), Duration::ZERO);
    }
}
