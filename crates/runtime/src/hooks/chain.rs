//! Runs one hook's programs in order. This blocks, so call it from a process that can be killed.

use std::fmt;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::PollFlags;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::plugin::PLUGIN_ROLE;
use crate::launch::{Environment, LaunchError};
use jobfence_sys::{self as sys, Exit, PidFd};
use jobfence_types::config::{self, Programs};
use jobfence_types::{OsText, Plugin, Signal, Span, Uid, printable};

/// Beyond this, the start of a program's output is dropped.
const BYTES_KEPT: usize = 1 << 20;
/// Added to the timeout. A chain enforces its own timeout, unless it hangs on a file system or in a kill.
const SLACK: Duration = Duration::from_secs(3);
/// As under slurmd.
const OWN_TASK_EPILOG_TIMEOUT: Span = Span::seconds(5);
/// How many hooks may have the lock before one that waits for it, each for its whole timeout.
const MAX_QUEUED: u32 = 256;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Prolog,
    Epilog,
    TaskProlog,
    TaskEpilog,
    HealthCheck,
    Notify,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::HealthCheck => f.write_str("health check"),
            Self::Notify => f.write_str("notify hook"),
            _ => self.serialize(f),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Chain {
    pub kind: Kind,
    programs: Programs,
    /// Total for all of the programs.
    pub timeout: Span,
    /// The user whose files are trusted like root's.
    admin: Uid,
    /// For a root hook.
    pub(super) directory: Option<PathBuf>,
    /// Held while the programs run.
    pub(super) lock: Option<PathBuf>,
    /// A task hook that the user chose. It runs after the site's TaskPrologs, or before the site's TaskEpilogs.
    own: Option<OsText>,
    /// They run before the programs.
    plugins: Vec<Plugin>,
    /// Set once the programs have been listed and checked.
    found: Option<Vec<PathBuf>>,
}

impl Chain {
    /// `None` if the site has no such hook.
    pub fn of(kind: Kind, hooks: &config::Hooks) -> Option<Self> {
        Self::with_own(kind, hooks, None)
    }

    pub fn with_own(kind: Kind, hooks: &config::Hooks, own: Option<OsText>) -> Option<Self> {
        let programs = match kind {
            Kind::Prolog => &hooks.prolog,
            Kind::Epilog => &hooks.epilog,
            Kind::TaskProlog => &hooks.task_prolog,
            Kind::TaskEpilog => &hooks.task_epilog,
            Kind::HealthCheck => &hooks.health_check,
            Kind::Notify => &hooks.notify,
        };
        // A TaskEpilog gets the short timeout: a user can stall it, and it runs on past the job's time limit.
        let is_long = matches!(kind, Kind::Prolog | Kind::TaskProlog | Kind::Epilog);
        let of_site = match kind {
            Kind::Prolog => hooks.site.prolog_timeout,
            Kind::Epilog => hooks.site.epilog_timeout,
            Kind::HealthCheck => hooks.site.health_check_timeout,
            _ => None,
        };
        let plugins = match kind {
            Kind::Prolog => &hooks.site.plugins.prolog[..],
            Kind::Epilog => &hooks.site.plugins.epilog,
            _ => &[],
        };
        (!programs.is_empty() || own.is_some() || !plugins.is_empty()).then(|| Self {
            plugins: plugins.to_vec(),
            found: None,
            own,
            kind,
            programs: programs.clone(),
            timeout: of_site
                .or(hooks.prolog_epilog_timeout.filter(|_| is_long))
                .unwrap_or(hooks.timeout),
            admin: hooks.site.admin(),
            directory: hooks.site.directory.clone(),
            lock: hooks.site.lock.clone().filter(|_| matches!(kind, Kind::Prolog | Kind::Epilog)),
        })
    }

    /// How long to wait for the process that runs the chain.
    pub fn timeout(&self) -> Duration {
        (self.timeout.0 + SLACK).saturating_mul(if self.lock.is_some() { MAX_QUEUED } else { 1 })
    }

    pub(super) fn is_task_hook(&self) -> bool {
        matches!(self.kind, Kind::TaskProlog | Kind::TaskEpilog)
    }

    /// Checks the programs now. Inside a user namespace, root's files would seem to be nobody's.
    pub fn checked(self) -> Result<Self, LaunchError> {
        Ok(Self { found: Some(self.find()?), ..self })
    }

    pub(super) fn find(&self) -> Result<Vec<PathBuf>, LaunchError> {
        if let Some(found) = &self.found {
            return Ok(found.clone());
        }
        self.programs.find(self.admin).map_err(|error| {
            LaunchError::of_node(format_args!("run the {}", self.kind))(format!("{error:#}"))
        })
    }

    /// Classifies an error. Hitting a limit is the user's fault in a task hook, which has the job's limits and env.
    fn classify_error(&self, name: &str, error: io::Error) -> LaunchError {
        let is_a_limit = matches!(
            error.raw_os_error(),
            Some(libc::EAGAIN | libc::ENOMEM | libc::E2BIG | libc::EMFILE)
        );
        if self.is_task_hook() && is_a_limit {
            LaunchError::of_user(format_args!("run {name} within the job's limits"))(error)
        } else {
            LaunchError::of_node(format_args!("run {name}"))(error)
        }
    }

    /// Stops at the first failure. The callback gets the output of each program that exited, with any exit code.
    pub(super) fn run(
        &self,
        env: &mut Environment,
        input: Option<&[u8]>,
        mut on_output: impl FnMut(&[u8], &mut Environment) -> io::Result<()>,
    ) -> Result<(), LaunchError> {
        let (kind, deadline) = (self.kind, Instant::now() + self.timeout.0);
        let (mut programs, own) = (self.find()?, self.own.as_ref().map(OsText::as_path));
        let place = if kind == Kind::TaskProlog { programs.len() } else { 0 };
        programs.splice(place..place, own.map(Path::to_owned));
        for plugin in &self.plugins {
            let (name, mut helper) =
                (format!("the {kind}'s {plugin}"), Command::new("/proc/self/exe"));
            helper.arg0("jobfence").arg(PLUGIN_ROLE);
            let ran = serde_json::to_vec(plugin)
                .map_err(io::Error::from)
                .and_then(|input| self.run_one(helper, env, Some(&input), deadline));
            let ran = ran.map_err(|error| self.classify_error(&name, error))?;
            if plugin.is_required {
                self.judge(&name, ran)?;
            }
        }
        for program in programs {
            let name = format!("the {kind} {}", program.display());
            if kind == Kind::TaskEpilog && own == Some(&program) {
                self.run_own_task_epilog(&program, env, deadline);
                continue;
            }
            let ran = self.run_one(Command::new(&program), env, input, deadline).and_then(
                |(exit, output)| {
                    exit.filter(|exit| matches!(exit, Exit::Code(_)))
                        .map_or(Ok(()), |_| on_output(&output, env))?;
                    Ok((exit, output))
                },
            );
            let classify_error = |error| match own {
                Some(own) if own == program => {
                    LaunchError::of_user(format_args!("run {name}"))(error)
                }
                _ => self.classify_error(&name, error),
            };
            self.judge(&name, ran.map_err(classify_error)?)?;
        }
        Ok(())
    }

    /// Its failure is only told, in slurmd's words, so that it cannot keep the site's TaskEpilog from running.
    fn run_own_task_epilog(&self, program: &Path, env: &Environment, deadline: Instant) {
        let deadline = deadline.min(Instant::now() + OWN_TASK_EPILOG_TIMEOUT.0);
        let failure = match self.run_one(Command::new(program), env, None, deadline) {
            Ok((Some(Exit::Code(0)), _)) => return,
            Ok((Some(Exit::Code(code)), _)) => format!("status={}", u32::from(code) << 8),
            Ok((Some(Exit::Signal(signal)), _)) => format!("status={}", signal.0),
            Ok((None, _)) => format!("status=9, killed at its limit of {OWN_TASK_EPILOG_TIMEOUT}"),
            Err(error) => format!("to start: {}: {error}", program.display()),
        };
        // The task's stderr may be closed.
        drop(writeln!(io::stderr(), "jobfence: error: TaskEpilog failed {failure}"));
    }

    fn judge(
        &self,
        name: &str,
        (exit, output): (Option<Exit>, Vec<u8>),
    ) -> Result<(), LaunchError> {
        let (ending, code) = match exit {
            Some(Exit::Code(0)) => return Ok(()),
            Some(exit @ Exit::Code(code)) => (exit.to_string(), code),
            Some(exit) => (exit.to_string(), 1),
            None => (format!("was killed at its {} timeout", self.timeout), 1),
        };
        Err(LaunchError {
            reason: format!("{name} {ending}{}", quote_end(&output)),
            user_code: Some(code),
        })
    }

    /// Returns the exit status, which is `None` on timeout, and the output.
    fn run_one(
        &self,
        mut command: Command,
        env: &Environment,
        input: Option<&[u8]>,
        deadline: Instant,
    ) -> io::Result<(Option<Exit>, Vec<u8>)> {
        let (mut pipe, theirs) = io::pipe()?;
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        command.env_clear().envs(env.iter().map(|(name, value)| (name, &value.0))).process_group(0);
        command.stdin(input.map(sys::memory_file).transpose()?.map_or(Stdio::null(), Into::into));
        match self.kind {
            Kind::TaskEpilog => command.stdout(Stdio::null()),
            _ => command.stdout(theirs.try_clone()?).stderr(theirs.try_clone()?),
        };
        let child = command.spawn().map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENOEXEC) => {
                io::Error::other("it has no interpreter (check the #! line, and its line ending)")
            }
            _ => error,
        })?;
        let pid = Pid::from_raw(child.id().cast_signed());
        let handle = PidFd::open(pid)?.ok_or(io::ErrorKind::NotFound)?;
        // Wait for the program's exit, not for EOF: we hold the pipe open too, and its children may never close it.
        let (mut output, mut has_ended) = (Vec::new(), false);
        while let Some(left) =
            deadline.checked_duration_since(Instant::now()).filter(|_| !has_ended)
        {
            let sources = [(handle.as_fd(), PollFlags::POLLIN), (pipe.as_fd(), PollFlags::POLLIN)];
            has_ended = sys::wait_for(&sources, left)?[0];
            drain(&mut pipe, &mut output)?;
        }
        // Kill the process group, unless a TaskProlog has ended: the processes that it started belong to the job.
        if !has_ended || self.kind != Kind::TaskProlog {
            sys::signal_child(pid, true, Signal::KILL)?;
        }
        let exit = if has_ended { sys::reap(Some(pid))?.map(|child| child.exit) } else { None };
        Ok((exit, output))
    }
}

fn drain(pipe: &mut PipeReader, output: &mut Vec<u8>) -> io::Result<()> {
    match pipe.take(BYTES_KEPT as u64).read_to_end(output) {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
        _ => {}
    }
    if let Some(excess @ 1..) = output.len().checked_sub(BYTES_KEPT) {
        // Drop up to the end of a line, so that a partial line is never parsed as a command.
        let rest = output[excess..].iter().position(|byte| *byte == b'\n');
        output.drain(..excess + rest.unwrap_or(0));
    }
    Ok(())
}

/// Quotes the last lines of the output, as a suffix for an error message.
fn quote_end(output: &[u8]) -> String {
    const LINES: usize = 3;
    const CHARACTERS: usize = 160;
    let text = String::from_utf8_lossy(output);
    let lines: Vec<&str> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let end: Vec<char> =
        printable(&lines[lines.len().saturating_sub(LINES)..].join(" | ")).chars().collect();
    match end.len().checked_sub(CHARACTERS) {
        _ if end.is_empty() => String::new(),
        Some(cut @ 1..) => format!(", after saying \"…{}\"", String::from_iter(&end[cut..])),
        _ => format!(", after saying \"{}\"", String::from_iter(end)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_the_end_as_one_short_printable_line() {
        assert_eq!(quote_end(b" \n"), "");
        assert_eq!(
            quote_end(b"a\nb\r\n\nc\n\x1b[1md\xff"),
            ", after saying \"b | c | \\u{1b}[1md\u{fffd}\""
        );
        let long = quote_end(format!("{}end", "é".repeat(5000)).as_bytes());
        assert!(long.chars().count() < 180 && long.ends_with("éend\""));
    }
}
