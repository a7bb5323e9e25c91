//! The program that `verify`'s jobs run. It does what it is told on stdin, and answers on stdout.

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

use super::misdeeds;
use crate::job::Bytes;
use crate::launch::Channel;
use crate::sys::{self, Cuda, CudaError, DeviceMemory};

pub const CULPRIT_ROLE: &str = "misbehave";
const CHUNK: Bytes = Bytes::mib(64);
const FILL: u8 = 0x5a;

#[derive(Serialize, Deserialize)]
pub enum Deed {
    /// Answered with a variable's value.
    Read(String),
    /// Answered with the CPUs on which it may run.
    ListCpus,
    TakeMemory(Bytes),
    /// Takes memory for a moment.
    Spike(Bytes, Duration),
    Fork(usize),
    Spin(usize, Duration),
    Daemonize,
    Fill(PathBuf, Bytes),
    /// Answered with the error's number, if there is one.
    Open(PathBuf),
    /// Answered with whether it could.
    Connect(PathBuf),
    MakeSharedMemory(i32),
    /// Answered with the time from its start to SIGTERM, which it then ignores.
    AwaitTerm,
    Rename(String),
    /// Answered with how many processes of this name it found, and how many of them it could kill.
    KillNamed(String),
    Exit(u8),
    CountGpus,
    /// Answered with how much it got before it was refused.
    TakeGpuMemory(Bytes),
    /// Fails unless all that it took still reads as it was written.
    CheckGpuMemory,
    /// Has a further process do this, and stay.
    InChild(Box<Deed>),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Done(serde_json::Value),
    /// Something that the deed needs is not on this host.
    Unable(String),
    Failed(String),
}

#[derive(Default)]
struct Culprit {
    cuda: Option<Cuda>,
    held: Vec<DeviceMemory>,
    memory: Vec<Vec<u8>>,
    /// They end when their stdin closes with us.
    children: Vec<Child>,
    was_refused: bool,
}

/// Like a real program, it fails in the end if it was refused anything.
pub fn misbehave() -> anyhow::Result<u8> {
    let (mut culprit, began) = (Culprit::default(), Instant::now());
    for line in io::stdin().lines() {
        let deed = serde_json::from_str(&line?)?;
        if let Deed::Exit(code) = deed {
            return Ok(code);
        }
        let answer =
            culprit.commit(deed, began).unwrap_or_else(|error| match error.downcast_ref() {
                Some(CudaError::Missing(_)) => Answer::Unable(error.to_string()),
                _ => Answer::Failed(format!("{error:#}")),
            });
        io::stdout().write_all(&Channel::encode(&answer)?)?;
    }
    for mut child in culprit.children {
        culprit.was_refused |= !child.wait()?.success();
    }
    Ok(culprit.was_refused.into())
}

impl Culprit {
    fn commit(&mut self, deed: Deed, began: Instant) -> anyhow::Result<Answer> {
        Ok(Answer::Done(match deed {
            Deed::Read(name) => std::env::var(name).unwrap_or_default().into(),
            Deed::ListCpus => to_value(sys::affinity(Pid::this())?)?,
            Deed::TakeMemory(size) => {
                misdeeds::touch(size).map(|memory| self.memory.push(memory))?.into()
            }
            Deed::Spike(size, time) => {
                misdeeds::touch(size).map(|_memory| std::thread::sleep(time))?.into()
            }
            Deed::Fork(tries) => misdeeds::fork(tries).into(),
            Deed::Spin(threads, time) => misdeeds::spin(threads, time)?.into(),
            Deed::Daemonize => misdeeds::daemonize()?.into(),
            Deed::Fill(path, most) => to_value(misdeeds::fill(&path, most)?)?,
            Deed::Open(path) => {
                File::open(path).err().and_then(|error| error.raw_os_error()).into()
            }
            Deed::Connect(path) => UnixStream::connect(path).is_ok().into(),
            Deed::MakeSharedMemory(key) => sys::make_shared_memory(key, 1 << 20)?.into(),
            Deed::AwaitTerm => {
                let term = SigSet::from(Signal::SIGTERM);
                term.thread_block().and_then(|()| term.wait())?;
                to_value(began.elapsed())?
            }
            Deed::Rename(name) => nix::sys::prctl::set_name(&CString::new(name)?)?.into(),
            Deed::KillNamed(name) => to_value(misdeeds::kill_named(&name)?)?,
            Deed::Exit(_) => ().into(),
            Deed::CountGpus => match Cuda::load() {
                Err(error) if error.is_no_device() => 0.into(),
                cuda => cuda?.device_count()?.into(),
            },
            Deed::TakeGpuMemory(wanted) => {
                let before = self.held.len();
                match self.take(wanted) {
                    Err(error) if error.is_out_of_memory() => self.was_refused = true,
                    taken => taken?,
                }
                to_value(Bytes(CHUNK.0 * (self.held.len() - before) as u64))?
            }
            Deed::CheckGpuMemory => {
                let cuda = self.cuda.as_ref().context("it holds nothing")?;
                for memory in &self.held {
                    ensure!(cuda.first_byte(memory)? == FILL, "its GPU memory was overwritten");
                }
                ().into()
            }
            Deed::InChild(deed) => return self.delegate(&deed),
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

    fn delegate(&mut self, deed: &Deed) -> anyhow::Result<Answer> {
        let mut child = Command::new("/proc/self/exe")
            .arg(CULPRIT_ROLE)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (input, output) =
            child.stdin.as_mut().zip(child.stdout.as_mut()).context("no pipes")?;
        input.write_all(&Channel::encode(deed)?)?;
        let line = BufReader::new(output).lines().next().context("its child died")??;
        self.children.push(child);
        Ok(serde_json::from_str(&line)?)
    }
}
