//! Runs one job of a `verify` check. It is started with `jobfence run`, like a user's job, so it goes through the
//! daemon's allocator if a daemon is running.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use super::probe::{Answer, PROBE_ROLE, ProbeAction};
use jobfence_sys::Channel;
use jobfence_types::{Bytes, Report, State};

/// How long to wait for a job to start, to reply, or to end.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Why a check has not passed.
pub enum Stop {
    NotTried(String),
    Failed(String),
}

impl<E: std::error::Error> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

pub type Result<T> = std::result::Result<T, Stop>;

/// A description of the fault, and the function that provokes it and returns the evidence.
pub type Check = (&'static str, fn(&CheckTarget) -> Result<String>);

/// The daemon to which a check's jobs are submitted, and their default memory.
pub struct CheckTarget {
    pub socket: Option<PathBuf>,
    /// The memory limit of a job whose options have no `--mem`.
    pub memory: Bytes,
}

/// Returns `evidence` as a pass if `is_right`, and otherwise as a failure.
pub fn judge(is_right: bool, evidence: String) -> Result<String> {
    if is_right { Ok(evidence) } else { Err(Stop::Failed(evidence)) }
}

pub fn ending(job: &Report) -> String {
    format!("{}: {}", job.verdict.state, job.verdict.reason)
}

/// A job that runs the probe program. Dropping it cancels the job.
pub struct CheckJob {
    client: Child,
    lines: Receiver<String>,
    report: NamedTempFile,
    stderr_file: NamedTempFile,
}

impl CheckTarget {
    /// A `jobfence` command that connects to `socket`.
    pub fn command(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments).envs(self.socket.iter().map(|socket| ("JOBFENCE_SOCKET", socket)));
        Ok(command)
    }

    /// Runs a command with `--json` and parses its output. The inner error is the command's stderr.
    pub fn query<T: DeserializeOwned>(
        &self,
        arguments: &[&str],
    ) -> Result<std::result::Result<T, String>> {
        let output = self.command(&["--json"])?.args(arguments).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        Ok(serde_json::from_slice(&output.stdout)
            .map_err(|_| complaint.trim().trim_start_matches("jobfence: ").to_owned()))
    }

    /// `variables` are arguments for `env`. Returns once the job runs.
    pub fn start(&self, options: &[&str], variables: &[&str]) -> Result<CheckJob> {
        let mut job = self.submit(options, variables)?;
        job.send_action(&ProbeAction::Read("JOBFENCE_JOB_ID".to_owned()))?;
        match job.lines.recv_timeout(TIMEOUT) {
            Ok(_) => Ok(job),
            Err(RecvTimeoutError::Timeout) => {
                Err(Stop::NotTried("the node had no room for the job".to_owned()))
            }
            Err(RecvTimeoutError::Disconnected) => Err(job.why_it_never_ran()),
        }
    }

    pub fn submit(&self, options: &[&str], variables: &[&str]) -> Result<CheckJob> {
        let (program, report, stderr_file) =
            (std::env::current_exe()?, NamedTempFile::new()?, NamedTempFile::new()?);
        let mut command = self.command(&["run", "--quiet", "--name=verify", "--chdir=/"])?;
        let memory = format!("--mem={}B", self.memory.0);
        let defaults = [
            ("--cpu", "--cpus=1"),
            ("--time", "--time=5"),
            ("--kill-wait", "--kill-wait=2"),
            ("--mem", &memory),
        ];
        let is_unset =
            |(kind, _): &(&str, &str)| !options.iter().any(|option| option.starts_with(kind));
        command.args(defaults.into_iter().filter(is_unset).map(|(_, option)| option));
        command.arg("--report").arg(report.path()).args(options);
        // Add the binary's directory to PATH: the job keeps access to its PATH directories, even below /tmp.
        let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        command.env(
            "PATH",
            std::env::join_paths(
                std::env::split_paths(&path).chain(program.parent().map(Into::into)),
            )?,
        );
        command.args(["--", "env"]).args(variables).arg(&program).arg(PROBE_ROLE);
        let mut client = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr_file.reopen()?)
            .spawn()?;
        let (sender, lines) = mpsc::channel();
        let output =
            client.stdout.take().into_iter().flat_map(|output| BufReader::new(output).lines());
        std::thread::Builder::new().spawn(move || {
            output.map_while(std::io::Result::ok).try_for_each(|line| sender.send(line))
        })?;

        Ok(CheckJob { client, lines, report, stderr_file })
    }
}

impl CheckJob {
    fn send_action(&mut self, action: &ProbeAction) -> Result<()> {
        let line = Channel::encode(action)?;
        match self.client.stdin.as_mut().map(|input| input.write_all(&line)) {
            // EPIPE means that the job has ended, which the caller sees as EOF on the job's stdout.
            Some(Err(error)) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Sends the probe an action and returns its reply, or `None` if the job ended first.
    pub fn try_action<T: DeserializeOwned>(&mut self, action: &ProbeAction) -> Result<Option<T>> {
        self.send_action(action)?;
        match self.lines.recv_timeout(TIMEOUT) {
            Ok(line) => match serde_json::from_str(&line)? {
                Answer::Done(value) => Ok(Some(serde_json::from_value(value)?)),
                Answer::Unable(why) => Err(Stop::NotTried(why)),
                Answer::Failed(why) => Err(Stop::Failed(why)),
            },
            Err(RecvTimeoutError::Timeout) => {
                Err(Stop::Failed("a job stopped answering".to_owned()))
            }
            Err(RecvTimeoutError::Disconnected) => Ok(None),
        }
    }

    /// Like `try_action`, but the check fails if the job ends before it replies.
    pub fn ask<T: DeserializeOwned>(&mut self, action: &ProbeAction) -> Result<T> {
        match self.try_action(action)? {
            Some(answer) => Ok(answer),
            None => Err(Stop::Failed(format!(
                "a well-behaved job ended: {}",
                self.finish()?.verdict.reason
            ))),
        }
    }

    pub fn variable(&mut self, name: &str) -> Result<String> {
        self.ask(&ProbeAction::Read(name.to_owned()))
    }

    /// Whether a process of a job that has ended still has its output open.
    pub fn has_survivors(&self) -> bool {
        self.lines.recv_timeout(Duration::from_secs(1)) != Err(RecvTimeoutError::Disconnected)
    }

    /// Ends a well-behaved job, and fails unless it still replies and then finishes as COMPLETED.
    pub fn expect_completion(mut self) -> Result<Report> {
        self.variable("JOBFENCE_JOB_ID")?;
        let report = self.finish()?;
        judge(
            report.verdict.state == State::Completed,
            format!("a well-behaved job was {}", ending(&report)),
        )
        .map(|_| report)
    }

    /// Whether the job ends by itself in this time.
    pub fn ends_within(&mut self, timeout: Duration) -> Result<bool> {
        let deadline = Instant::now() + timeout;
        while self.client.try_wait()?.is_none() {
            if Instant::now() >= deadline {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(true)
    }

    /// Closes the probe's stdin so that it exits, waits for the job to end, and returns its report.
    pub fn finish(&mut self) -> Result<Report> {
        self.client.stdin = None;
        if !self.ends_within(TIMEOUT)? {
            return Err(Stop::Failed("a job did not end".to_owned()));
        }
        serde_json::from_slice(&std::fs::read(&self.report)?)
            .map_err(|_| Stop::NotTried(self.complaint()))
    }

    fn complaint(&self) -> String {
        let text = std::fs::read_to_string(&self.stderr_file).unwrap_or_default();
        text.lines()
            .next_back()
            .unwrap_or("the job left no report")
            .trim_start_matches("jobfence: ")
            .to_owned()
    }

    /// Only NODE_FAIL fails the check. A refused request or an inaccessible program says nothing about the fence.
    fn why_it_never_ran(&mut self) -> Stop {
        match self.finish() {
            Ok(report) if report.verdict.state == State::NodeFail => {
                Stop::Failed(report.verdict.reason)
            }
            Ok(_) => Stop::NotTried(self.complaint()),
            Err(stop) => stop,
        }
    }
}

impl Drop for CheckJob {
    /// Waits for the job to end, so that the next check finds the job's resources free.
    fn drop(&mut self) {
        self.client.stdin = None;
        if !matches!(self.ends_within(Duration::from_secs(2)), Ok(true)) {
            // Killing the client cancels the job. Both calls fail only if the client has already exited.
            drop(self.client.kill().and_then(|()| self.client.wait()));
        }
    }
}
