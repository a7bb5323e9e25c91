//! The program that `verify`'s jobs run. It reads actions from stdin, and writes replies to stdout.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use serde_json::to_value;

use super::probe_actions;
use jobfence_sys::{self as sys, Channel, Cuda, CudaError, DeviceMemory};
use jobfence_types::Bytes;

pub const PROBE_ROLE: &str = "misbehave";
const CHUNK: Bytes = Bytes::mib(64);
const FILL: u8 = 0x5a;

#[derive(Serialize, Deserialize)]
pub enum ProbeAction {
    /// Replies with the value of an environment variable.
    Read(String),
    /// Replies with the probe's CPU affinity.
    ListCpus,
    TakeMemory(Bytes),
    /// Allocates memory, holds it for the given time, and frees it.
    Spike(Bytes, Duration),
    Fork(usize),
    Spin(usize, Duration),
    Daemonize,
    Fill(PathBuf, Bytes),
    /// Opens the file, and replies with the errno if that fails.
    Open(PathBuf),
    /// Connects to the Unix socket, and replies with whether that succeeded.
    Connect(PathBuf),
    MakeSharedMemory(i32),
    /// Waits for SIGTERM without exiting, and replies with the time since the probe started.
    AwaitTerm,
    Rename(String),
    /// Replies with how many processes have this name, and how many of them the probe could kill.
    KillNamed(String),
    Exit(u8),
    CountGpus,
    /// Replies with how much GPU memory was allocated before CUDA refused more.
    TakeGpuMemory(Bytes),
    /// Fails if the first byte of any GPU allocation has changed since it was written.
    CheckGpuMemory,
    /// Runs the action in a new child process, which stays alive afterwards.
    InChild(Box<ProbeAction>),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Done(serde_json::Value),
    /// The host lacks something that the action needs.
    Unable(String),
    Failed(String),
}

#[derive(Default)]
struct Probe {
    cuda: Option<Cuda>,
    held: Vec<DeviceMemory>,
    memory: Vec<Vec<u8>>,
    /// These exit at EOF on their stdin, which closes when we exit.
    children: Vec<Child>,
    was_refused: bool,
}

/// Runs actions until EOF. Like a real program, it exits with 1 if a GPU allocation was refused.
pub fn run_probe() -> anyhow::Result<u8> {
    let (mut probe, began) = (Probe::default(), Instant::now());
    for line in io::stdin().lines() {
        let action = serde_json::from_str(&line?)?;
        if let ProbeAction::Exit(code) = action {
            return Ok(code);
        }
        let answer =
            probe.run_action(action, began).unwrap_or_else(|error| match error.downcast_ref() {
                Some(CudaError::Missing(_)) => Answer::Unable(error.to_string()),
                _ => Answer::Failed(format!("{error:#}")),
            });
        io::stdout().write_all(&Channel::encode(&answer)?)?;
    }
    for mut child in probe.children {
        probe.was_refused |= !child.wait()?.success();
    }
    Ok(probe.was_refused.into())
}

impl Probe {
    fn run_action(&mut self, action: ProbeAction, began: Instant) -> anyhow::Result<Answer> {
        Ok(Answer::Done(match action {
            ProbeAction::Read(name) => std::env::var(name).unwrap_or_default().into(),
            ProbeAction::ListCpus => to_value(sys::affinity(Pid::this())?)?,
            ProbeAction::TakeMemory(size) => {
                probe_actions::touch(size).map(|memory| self.memory.push(memory))?.into()
            }
            ProbeAction::Spike(size, time) => {
                probe_actions::touch(size).map(|_memory| std::thread::sleep(time))?.into()
            }
            ProbeAction::Fork(tries) => probe_actions::fork(tries).into(),
            ProbeAction::Spin(threads, time) => probe_actions::spin(threads, time)?.into(),
            ProbeAction::Daemonize => probe_actions::daemonize()?.into(),
            ProbeAction::Fill(path, most) => to_value(probe_actions::fill(&path, most)?)?,
            ProbeAction::Open(path) => {
                File::open(path).err().and_then(|error| error.raw_os_error()).into()
            }
            ProbeAction::Connect(path) => UnixStream::connect(path).is_ok().into(),
            ProbeAction::MakeSharedMemory(key) => sys::make_shared_memory(key, 1 << 20)?.into(),
            ProbeAction::AwaitTerm => {
                let term = SigSet::from(Signal::SIGTERM);
                term.thread_block().and_then(|()| term.wait())?;
                to_value(began.elapsed())?
            }
            ProbeAction::Rename(name) => nix::sys::prctl::set_name(&CString::new(name)?)?.into(),
            ProbeAction::KillNamed(name) => to_value(probe_actions::kill_named(&name)?)?,
            ProbeAction::Exit(_) => ().into(),
            ProbeAction::CountGpus => match Cuda::load() {
                Err(error) if error.is_no_device() => 0.into(),
                cuda => cuda?.device_count()?.into(),
            },
            ProbeAction::TakeGpuMemory(wanted) => {
                let before = self.held.len();
                match self.take(wanted) {
                    Err(error) if error.is_out_of_memory() => self.was_refused = true,
                    taken => taken?,
                }
                to_value(Bytes(CHUNK.0 * (self.held.len() - before) as u64))?
            }
            ProbeAction::CheckGpuMemory => {
                let cuda = self.cuda.as_ref().context("it holds nothing")?;
                for memory in &self.held {
                    ensure!(cuda.first_byte(memory)? == FILL, "its GPU memory was overwritten");
                }
                ().into()
            }
            ProbeAction::InChild(action) => return self.delegate(&action),
        }))
    }

    fn take(&mut self, wanted: Bytes) -> Result<(), CudaError> {
        let cuda = match &mut self.cuda {
            Some(cuda) => cuda,
            none => {
                none.insert(Cuda::load().and_then(|cuda| cuda.enter_first_device().map(|()| cuda))?)
            }
        };
        for _ in 0..wanted.0.div_ceil(CHUNK.0) {
            self.held.push(cuda.allocate_filled(CHUNK, FILL)?);
        }
        Ok(())
    }

    fn delegate(&mut self, action: &ProbeAction) -> anyhow::Result<Answer> {
        let mut child = Command::new("/proc/self/exe")
            .arg(PROBE_ROLE)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (input, output) =
            child.stdin.as_mut().zip(child.stdout.as_mut()).context("no pipes")?;
        input.write_all(&Channel::encode(action)?)?;
        let line = BufReader::new(output).lines().next().context("its child died")??;
        self.children.push(child);
        Ok(serde_json::from_str(&line)?)
    }
}
