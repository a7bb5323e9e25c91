//! Runs a GPU share's private MPS daemon, as the job's user, in a cgroup beside the job's `work` cgroup.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};

use super::life::Job;
use crate::fence::{FencePlan, MARKER_VARIABLE, MPS_MOUNT_POINT, MpsPlan, Scope, innermost_pid};
use crate::launch::{Command, HelperProcess, Launch, Redirects};
use jobfence_gpu::mps::{self, Settings};
use jobfence_sys::Exit;
use jobfence_types::{OsText, Rlimit, Umask};

/// Timeout for ending the clients, and again for ending the daemon. SIGKILL follows either way.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

fn directory(plan: &MpsPlan) -> &Path {
    plan.temporary_directory.as_deref().unwrap_or(Path::new(MPS_MOUNT_POINT))
}

fn settings(plan: &FencePlan) -> Option<Settings> {
    Some(Settings::for_share(plan.gpu_memory()?, plan.mps.as_ref()?.thread_percent))
}

/// The variables that make a job's programs connect to its MPS daemon.
pub fn client_variables(plan: &FencePlan) -> Vec<(&'static str, String)> {
    let pipes =
        plan.mps.iter().map(|mps| (mps::PIPE_VARIABLE, directory(mps).display().to_string()));
    pipes.chain(settings(plan).into_iter().flat_map(Settings::variables)).collect()
}

impl Job {
    pub fn start_mps(&mut self) -> anyhow::Result<()> {
        let Some((plan, settings)) = self.fence.plan.mps.clone().zip(settings(&self.fence.plan))
        else {
            return Ok(());
        };
        let deadline = self.gpu_deadline();
        self.make_directory(&plan)
            .with_context(|| format!("cannot make {}", directory(&plan).display()))?;
        let daemon = self.launch_control(&["-f"], "")?;
        self.fence.helpers.insert(daemon.pid);
        self.fence.mps_daemon = Some(daemon.pid);
        self.mps = Some(daemon);

        // Set the defaults first, since they apply only to servers that start later.
        let mut first_error = None;
        let replies = loop {
            match self.run_mps_commands(&settings.commands(), deadline) {
                Ok(replies) => break replies,
                // Prefer the first error, since the last attempt was probably cut short by the deadline.
                Err(error) if Instant::now() >= deadline => {
                    return Err(first_error.unwrap_or(error));
                }
                Err(error) if self.pause_for_mps()? => first_error = first_error.or(Some(error)),
                Err(_) => return Ok(()),
            }
        };
        ensure!(
            settings.are_confirmed_by(&replies),
            "after setting {} and {} % of the threads, it reads {replies:?}",
            settings.limit,
            settings.thread_percent
        );
        self.start_server(deadline).map(|()| self.relies_on_mps = true)
    }

    /// Starts the MPS server now. If the first client started it, a failure would look like the job's own.
    fn start_server(&mut self, deadline: Instant) -> anyhow::Result<()> {
        self.run_mps_commands(
            &format!("start_server -uid {}\n", self.run.command.account.uid),
            deadline,
        )?;
        loop {
            let servers = mps::pids(&self.run_mps_commands("get_server_list\n", deadline)?);
            // A server is listed even while it is about to die.
            let status = servers.first().map(|server| {
                self.run_mps_commands(&format!("get_server_status {server}\n"), deadline)
            });
            let status = status.transpose()?.unwrap_or_default();
            if mps::is_serving(&status) || !self.pause_for_mps()? {
                return Ok(());
            }
            if let Some(failure) = self.mps_server_failure() {
                bail!("its server did not start: {failure}");
            }
            ensure!(
                Instant::now() + POLL_INTERVAL < deadline,
                "its server did not become active; its status is {:?}",
                status.trim()
            );
        }
    }

    fn make_directory(&self, plan: &MpsPlan) -> std::io::Result<()> {
        let Some(directory) = &plan.temporary_directory else { return Ok(()) };
        // Create it ourselves, since the MPS daemon would make it accessible to all users.
        DirBuilder::new().mode(0o700).create(directory)?;
        lchown(directory, Some(self.run.command.account.uid.0), None)
    }

    /// Waits one poll interval. Returns false if the job has been ended meanwhile.
    fn pause_for_mps(&mut self) -> anyhow::Result<bool> {
        self.wait(POLL_INTERVAL)?;
        if let Some(daemon) = self.mps.as_ref().filter(|daemon| daemon.exit.is_some()) {
            bail!("it {}", daemon.exit_summary());
        }
        Ok(!self.is_ending())
    }

    /// Starts the MPS control program, with none of the submitter's environment.
    fn launch_control(&self, arguments: &[&str], input: &str) -> anyhow::Result<HelperProcess> {
        let fence = &self.fence.plan;
        let (plan, gpu) =
            fence.mps.as_ref().zip(fence.gpus.first()).context("the job has no MPS")?;
        let place = directory(plan).display().to_string();
        let env = [
            ("PATH", mps::search_path(&plan.control)),
            ("CUDA_VISIBLE_DEVICES", gpu.uuid.clone()),
            (mps::PIPE_VARIABLE, place.clone()),
            ("CUDA_MPS_LOG_DIRECTORY", place),
        ];
        // The server needs libcuda, which may be outside the loader's cache, beside NVML.
        let libraries = self.run.rules.gpu.nvml_library.parent().filter(|path| path.is_absolute());
        let libraries = libraries.map(|path| ("LD_LIBRARY_PATH", path.display().to_string()));
        let marker = fence.marker().map(|marker| (MARKER_VARIABLE, marker.to_owned()));
        let command = Command {
            argv: [OsText::from(plan.control.clone())]
                .into_iter()
                .chain(arguments.iter().map(Into::into))
                .collect(),
            script: None,
            script_path: None,
            follows_slurm: false,
            logs_in: false,
            ranks: None,
            env: env
                .into_iter()
                .chain(libraries)
                .chain(marker)
                .map(|(name, value)| (name.to_owned(), value.into()))
                .collect(),
            chdir: "/".into(),
            account: self.run.command.account.clone(),
            assume_account: self.run.command.assume_account,
            umask: Umask(0o077),
            // The server holds dozens of descriptors for each client.
            rlimits: BTreeMap::from([(Rlimit::Nofile, None)]),
            redirects: Redirects::default(),
        };
        let cgroup = self.fence.open_mps()?;
        Ok(HelperProcess::launch(
            Launch {
                signal_scope: self.signal_scope,
                ..Launch::inside(&command, fence, cgroup.as_ref(), self.namespaces.as_ref())
            },
            input,
        )?)
    }

    fn run_mps_commands(&mut self, commands: &str, deadline: Instant) -> anyhow::Result<String> {
        let client = self.launch_control(&[], commands)?;
        let client = self.wait_for_helper(client, deadline)?;
        ensure!(
            client.exit == Some(Exit::Code(0)),
            "its control program {}",
            client.exit_summary()
        );
        Ok(client.output())
    }

    fn has_mps(&self) -> bool {
        self.mps.as_ref().is_some_and(|daemon| daemon.exit.is_none())
    }

    fn mps_server_failure(&self) -> Option<String> {
        mps::server_failure(&self.mps.as_ref()?.output()).map(str::to_owned)
    }

    /// Notes an MPS daemon exit or server failure. The job does not fail, since it may tell its daemon to quit.
    pub fn notice_mps(&mut self) {
        if !self.relies_on_mps {
            return;
        }
        if let Some(exit) = self.mps.as_ref().and_then(|daemon| daemon.exit) {
            self.report.note(format!("the job's MPS daemon {exit}, so no later process had MPS's limit; the job's own limit still held"));
        }
        if let Some(failure) = self.mps_server_failure() {
            self.report.note(format!("the job's MPS server failed: {failure}"));
        }
    }

    /// Call before SIGKILL, which can hang or corrupt the MPS server if it hits a busy client.
    pub fn end_mps_clients(&mut self, scope: Scope) {
        if let Err(error) = self.try_to_end_clients(scope) {
            // Do not try again: the job can stop its MPS daemon, and could stall us each time.
            self.mps_is_unresponsive = true;
            self.report
                .note(format!("the job's MPS clients were killed without warning: {error:#}"));
        }
    }

    fn try_to_end_clients(&mut self, scope: Scope) -> anyhow::Result<()> {
        if self.mps_is_unresponsive || !self.has_mps() || self.fence.is_empty(scope)? {
            return Ok(());
        }
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        for server in mps::pids(&self.run_mps_commands("get_server_list\n", deadline)?) {
            let clients = mps::pids(
                &self.run_mps_commands(&format!("get_client_list {server}\n"), deadline)?,
            );
            // The MPS daemon reports pids in the job's PID namespace.
            let doomed: Vec<_> =
                self.fence.members(scope)?.into_iter().filter_map(innermost_pid).collect();
            let doomed = clients.iter().filter(|client| doomed.contains(client));
            let commands: String =
                doomed.map(|client| format!("terminate_client {server} {client}\n")).collect();
            // The replies are ignored: any but 0 means that the client has already exited.
            if !commands.is_empty() {
                self.run_mps_commands(&commands, deadline)?;
            }
        }
        Ok(())
    }

    /// Asks the MPS daemon to quit, so that the server removes its shared memory.
    pub fn stop_mps(&mut self) -> anyhow::Result<()> {
        self.notice_mps();
        self.relies_on_mps = false;
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        // A daemon that does not respond is killed with its cgroup.
        if self.has_mps() && self.run_mps_commands("quit\n", deadline).is_ok() {
            self.wait_until(deadline, |job| !job.has_mps())?;
        }
        self.mps = None;
        Ok(())
    }
}
