//! A temporary daemon that `verify` may kill or break. It has no GPUs, and its jobs use CPUs and memory that
//! a placeholder job reserves on the real node.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::check_job::{CheckJob, CheckTarget, Result, Stop};
use super::probe::ProbeAction;
use jobfence_node::Status;
use jobfence_types::{Bytes, CpuSet};

const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Rig {
    pub stage: CheckTarget,
    daemon: Option<Child>,
    directory: TempDir,
    /// The placeholder job, which also serves as the well-behaved neighbour.
    reservation: Option<CheckJob>,
    cpus: CpuSet,
}

/// Polls `ask` until it returns `Some`. On timeout, fails with the message `never`.
pub fn eventually<T>(never: &str, mut ask: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        match ask()? {
            Some(answer) => return Ok(answer),
            None => std::thread::sleep(Duration::from_millis(50)),
        }
    }
    Err(Stop::Failed(never.to_owned()))
}

impl Rig {
    pub fn reserve(node: &CheckTarget) -> Result<Self> {
        let mut reservation = node.start(&["--mem=192M"], &[])?;
        // Mode 0700, or any user could submit to this daemon and bypass the node's allocator.
        let closed = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let directory =
            tempfile::Builder::new().prefix("jobfence-verify-").permissions(closed).tempdir()?;
        let stage =
            CheckTarget { socket: Some(directory.path().join("api.sock")), memory: Bytes::mib(64) };
        Ok(Self {
            cpus: reservation.ask(&ProbeAction::ListCpus)?,
            stage,
            daemon: None,
            directory,
            reservation: Some(reservation),
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// `hooks` is the body of the `[hooks]` table, and may be followed by further tables.
    pub fn start_daemon(&mut self, hooks: &str) -> Result<()> {
        let (config, log) = (self.path("config.toml"), self.path("log"));
        let [socket, state] = ["api.sock", "state"]
            .map(|name| toml::Value::from(self.path(name).to_string_lossy().into_owned()));
        let text = format!(
            "socket = {socket}\nstate_dir = {state}\nminimum_level = 'watched'\nnode.cpus = '{}'\ngpu.nvml_library = '/dev/null'\nmetrics.listen = 'off'\n[hooks]\n{hooks}",
            self.cpus
        );
        self.write("config.toml", &text, 0o600)?;
        let mut command = self.stage.command(&["daemon", "--config"])?;
        // Use a separate process group, so that Ctrl-C does not stop the daemon before its job.
        command.process_group(0);
        let daemon = self
            .daemon
            .insert(command.arg(config).stdin(Stdio::null()).stderr(File::create(&log)?).spawn()?);
        eventually("a daemon did not start", || match daemon.try_wait()? {
            Some(_) => Err(Stop::NotTried(format!(
                "no daemon of our own can run here: {}",
                fs::read_to_string(&log)?.trim()
            ))),
            None => Ok(self.stage.query::<Status>(&["node"])?.ok().map(drop)),
        })
    }

    pub fn write(&self, name: &str, text: &str, mode: u32) -> Result<()> {
        fs::write(self.path(name), text)?;
        Ok(fs::set_permissions(
            self.path(name),
            std::os::unix::fs::PermissionsExt::from_mode(mode),
        )?)
    }

    pub fn stop_daemon(&mut self, signal: Signal) -> Result<()> {
        let Some(mut daemon) = self.daemon.take() else { return Ok(()) };
        if daemon.try_wait()?.is_none() {
            kill(Pid::from_raw(daemon.id().cast_signed()), signal)?;
        }
        Ok(daemon.wait().map(drop)?)
    }

    pub fn node(&self) -> Result<Status> {
        self.stage.query(&["node"])?.map_err(Stop::Failed)
    }

    pub fn finish(mut self, evidence: String) -> Result<String> {
        self.reservation.take().map(CheckJob::expect_completion).transpose().map(|_| evidence)
    }
}

impl Drop for Rig {
    /// Stops the daemon with SIGTERM, the only way it removes its cgroups. Errors no longer affect the result.
    fn drop(&mut self) {
        if self.daemon.is_none() && self.path("state").exists() {
            drop(self.start_daemon(""));
        }
        drop(eventually("", || Ok((self.node()?.running_jobs == 0).then_some(()))));
        drop(self.stop_daemon(Signal::SIGTERM));
    }
}
