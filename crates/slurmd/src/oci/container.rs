//! Starts one task's container, and cleans up after it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::poll::PollFlags;
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use super::bundle::Config;
use super::conf::{Runtime, Start};
use jobfence_runtime::fence::{JobDirectory, SPOOL};
use jobfence_slurm_proto::wire::numbers::step;
use jobfence_sys::{self as sys, Exit, PidFd};
use jobfence_types::{Signal, Uid, Wrapper};

pub const ROLE: &str = "oci-task";
const MPS_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
/// What we put in a task's directory.
const CONFIG: &str = "config.json";
const ENVIRONMENT: &str = "environment";
const SCRIPT: &str = "startup";
const MPS: &str = "mps";

#[derive(Serialize, Deserialize)]
pub struct Container {
    pub runtime: Runtime,
    pub bundle: PathBuf,
    pub node: String,
    pub user: String,
    pub uid: Uid,
    pub job: u32,
    pub step: u32,
    pub has_terminal: bool,
}

impl Container {
    pub fn into_wrapper(self) -> serde_json::Result<Wrapper> {
        let cleanup =
            vec!["/proc/self/exe".into(), ROLE.into(), serde_json::to_string(&self)?.into()];
        Ok(Wrapper { start: cleanup.clone(), cleanup })
    }
}

/// Runs `command` in the container. With none, it cleans up after that.
pub fn run_as_role(request: &str, command: &[OsString]) -> anyhow::Result<u8> {
    let container: Container = serde_json::from_str(request)?;
    let text = |word: &OsString| {
        word.to_str()
            .map(str::to_owned)
            .with_context(|| format!("a container takes only UTF-8, and {word:?} is none"))
    };
    let mut task = Task {
        container: &container,
        command: command.iter().map(text).collect::<Result<_, _>>()?,
        directory: SPOOL.into(),
        root: container.bundle.clone(),
    };
    task.directory = task.expand(&container.runtime.directory, false)?.into();
    let config =
        (!container.runtime.ignores_config).then(|| Config::read(&container.bundle)).transpose();
    if let Ok(Some(config)) = &config {
        task.root = config.root().to_owned();
    }
    if command.is_empty() {
        return task.clean_up().map(|()| 0);
    }
    task.write_files(config?)
        .with_context(|| format!("cannot prepare the container in {}", task.directory.display()))?;
    match &container.runtime.start {
        Start::Run(run) => Err(task.shell(run)?.exec()).context("cannot run RunTimeRun"),
        Start::CreateAndStart(create, start) => task.create_and_start(create, start),
    }
}

struct Task<'a> {
    container: &'a Container,
    command: Vec<String>,
    directory: PathBuf,
    root: PathBuf,
}

/// Each as `NAME=value`, but for those that `excluded` matches.
fn without(
    variables: BTreeMap<String, String>,
    excluded: Option<&String>,
) -> anyhow::Result<Vec<String>> {
    let excluded = excluded.map(|expression| Regex::new(expression)).transpose()?;
    let entries = variables.into_iter().map(|(name, value)| format!("{name}={value}"));
    Ok(entries.filter(|entry| !excluded.as_ref().is_some_and(|it| it.is_match(entry))).collect())
}

fn own_variables() -> BTreeMap<String, String> {
    std::env::vars_os()
        .map(|(name, value)| {
            (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
        })
        .collect()
}

impl Task<'_> {
    fn expand(&self, pattern: &str, is_for_shell: bool) -> anyhow::Result<String> {
        let (Container { runtime, bundle, node, user, uid, job, step, .. }, mut text) =
            (self.container, String::new());
        let (path, mut letters) =
            (|path: &Path| path.to_string_lossy().into_owned(), pattern.chars());
        while let Some(letter) = letters.next() {
            if letter != '%' {
                text.push(letter);
                continue;
            }
            let value = match letters.next() {
                Some('%') => {
                    text.push('%');
                    continue;
                }
                Some('@') => {
                    text += &shlex::try_join(self.command.iter().map(String::as_str))?;
                    continue;
                }
                // A command gets the bundle that we have written.
                Some('b') => path(if is_for_shell && !runtime.ignores_config {
                    &self.directory
                } else {
                    bundle
                }),
                Some('e') => path(&self.directory.join(ENVIRONMENT)),
                Some('j') => job.to_string(),
                Some('m') => path(&self.directory),
                Some('n') => node.clone(),
                Some('p') => std::env::var("SLURM_TASK_PID")?,
                Some('r') => path(&self.root),
                Some('s') => step.to_string(),
                Some('t') => std::env::var("SLURM_LOCALID")?,
                Some('u') => user.clone(),
                Some('U') => uid.to_string(),
                _ => bail!("oci.conf has an unknown % in {pattern:?}"),
            };
            text += &if is_for_shell { shlex::try_quote(&value)? } else { (&value).into() };
        }
        Ok(text)
    }

    fn write_files(&mut self, config: Option<Config>) -> anyhow::Result<()> {
        let (runtime, directory) = (&self.container.runtime, self.directory.clone());
        DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        let (inside, mut variables) =
            (PathBuf::from(self.expand(&runtime.mount_point, false)?), own_variables());
        // The container does not see the job's own directory.
        variables
            .get_mut("TMPDIR")
            .into_iter()
            .filter(|it| JobDirectory::is_named_in(it.as_ref()))
            .for_each(|it| *it = "/tmp".to_owned());
        let entries = match config {
            None => without(variables, runtime.excluded.as_ref())?,
            Some(mut config) => {
                config.bind(&directory, &inside);
                // These go below our own mount, since the bundle's root may have no room for another.
                if let Some(pipes) =
                    variables.get_mut(MPS_VARIABLE).filter(|it| Path::new(it).is_dir())
                {
                    fs::create_dir_all(directory.join(MPS))?;
                    config.bind(pipes.as_ref(), &inside.join(MPS));
                    *pipes = inside.join(MPS).to_string_lossy().into_owned();
                }
                if let Some(script) =
                    self.command.first_mut().filter(|_| self.container.step == step::BATCH)
                {
                    fs::copy(&script, directory.join(SCRIPT))?;
                    *script = inside.join(SCRIPT).to_string_lossy().into_owned();
                }
                variables.extend(config.variables());
                let entries = without(variables, runtime.excluded.as_ref())?;
                config.set_process(
                    self.command.clone(),
                    entries.clone(),
                    self.container.has_terminal
                        && std::io::IsTerminal::is_terminal(&std::io::stdin()),
                );
                config.remove_hooks(&runtime.disabled_hooks);
                fs::write(directory.join(CONFIG), serde_json::to_vec(&config)?)?;
                entries
            }
        };
        let Some(separator) = runtime.separator else { return Ok(()) };
        let whole = entries.iter().filter(|entry| !entry.as_bytes().contains(&separator));
        Ok(fs::write(
            directory.join(ENVIRONMENT),
            Vec::from_iter(whole.flat_map(|entry| entry.bytes().chain([separator]))),
        )?)
    }

    fn shell(&self, pattern: &str) -> anyhow::Result<Command> {
        let (mut shell, line) = (Command::new("/bin/sh"), self.expand(pattern, true)?);
        // dash would stay between us and a simple command, and take the task's signals.
        let is_simple = !pattern.contains([';', '&', '|', '(', '{'])
            && pattern
                .split_whitespace()
                .next()
                .is_some_and(|word| !word.contains('=') && word != "exec");
        let kept = without(own_variables(), self.container.runtime.excluded_for_runtime.as_ref())?;
        shell.arg("-c").arg(if is_simple { format!("exec {line}") } else { line });
        shell.env_clear().envs(kept.iter().filter_map(|entry| entry.split_once('=')));
        Ok(shell)
    }

    /// Passes signals on to the container's first process, and returns its exit status as a shell would.
    fn create_and_start(&self, create: &str, start: &str) -> anyhow::Result<u8> {
        #[derive(Deserialize)]
        struct State {
            pid: i32,
        }
        let run = |pattern, key| {
            let status = self.shell(pattern)?.status()?;
            ensure!(status.success(), "{key} has ended with {status}");
            Ok(())
        };
        nix::sys::prctl::set_child_subreaper(true)?;
        run(create, "RunTimeCreate")?;
        let state = self
            .shell(self.container.runtime.query.as_ref().context("there is no RunTimeQuery")?)?
            .stderr(Stdio::inherit())
            .output()?;
        let pid = Pid::from_raw(
            serde_json::from_slice::<State>(&state.stdout)
                .context("RunTimeQuery has given no pid")?
                .pid,
        );
        let process = PidFd::open(pid)?.context("the container has ended before its start")?;
        run(start, "RunTimeStart")?;
        SigSet::all().thread_block()?;
        let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK)?;
        while !sys::wait_for(
            &[(process.as_fd(), PollFlags::POLLIN), (signals.as_fd(), PollFlags::POLLIN)],
            Duration::from_secs(3600),
        )?[0]
        {
            if let Some(info) = signals
                .read_signal()?
                .filter(|info| info.ssi_signo != libc::SIGCHLD.cast_unsigned())
            {
                process.signal(Signal(info.ssi_signo.cast_signed()))?;
            }
        }
        Ok(
            match sys::reap(Some(pid))?
                .context("the runtime has not left us the container's exit status")?
                .exit
            {
                Exit::Code(code) => code,
                Exit::Signal(signal) => u8::try_from(128 + signal.0)?,
            },
        )
    }

    fn clean_up(&self) -> anyhow::Result<()> {
        let runtime = &self.container.runtime;
        if !self.directory.exists() {
            return Ok(());
        }
        let succeeds = |pattern: &Option<String>| {
            let run = |pattern| {
                anyhow::Ok(self.shell(pattern)?.stdin(Stdio::null()).output()?.status.success())
            };
            pattern.as_deref().map_or(Ok(true), run)
        };
        // A runtime that has seen its container end has deleted it. These fail for one that has stopped, or is gone.
        if runtime.ignores_config || succeeds(&runtime.query)? {
            succeeds(&runtime.kill)?;
            succeeds(&runtime.delete)?;
        }
        if !runtime.keeps_files {
            // Some are not there, and other tasks may share the directory.
            [CONFIG, ENVIRONMENT, SCRIPT]
                .iter()
                .for_each(|name| fs::remove_file(self.directory.join(name)).unwrap_or_default());
            [self.directory.join(MPS), self.directory.clone()]
                .iter()
                .for_each(|path| fs::remove_dir(path).unwrap_or_default());
        }
        Ok(())
    }
}
