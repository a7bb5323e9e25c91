//! Starts a helper process and captures its output.

use std::ffi::CStr;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::fchown;
use std::process::Stdio;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{Pid, setsid};

use super::Launch;
use jobfence_sys::{self as sys, Exit, Reaped};
use jobfence_types::Signal;

const BYTES_KEPT: usize = 16 * 1024;

pub struct HelperProcess {
    pub pid: Pid,
    pub exit: Option<Exit>,
    /// Its stdout and stderr, until they close.
    pipe: Option<PipeReader>,
    /// The last `BYTES_KEPT` bytes of output.
    output: Vec<u8>,
}

impl HelperProcess {
    /// If the launch fails in the child, the reason is in the helper's output.
    pub fn launch(launch: Launch, input: &str) -> io::Result<Self> {
        let stdin = sys::memory_file(input.as_bytes())?;
        Self::start(|output| {
            // The user must own the pipe in order to open /dev/stderr.
            if launch.command.assume_account {
                fchown(&output, Some(launch.command.account.uid.0), None)?;
            }
            let stdio = [stdin.into(), output.try_clone()?.into(), output.into()];
            let launch = Launch { stdio: Some(&stdio), ..launch };
            let launched = launch.start();
            launched.pid.ok_or_else(|| {
                io::Error::other(launched.failure.map(|failure| failure.reason).unwrap_or_default())
            })
        })
    }

    /// Runs a helper with all of our own privileges.
    pub fn spawn(mut helper: std::process::Command) -> io::Result<Self> {
        Self::start(|output| {
            let child =
                helper.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).spawn()?;
            Ok(Pid::from_raw(child.id().cast_signed()))
        })
    }

    /// Runs `work` in a forked child with all of our own privileges. Its result becomes the helper's output.
    pub fn fork(work: impl FnOnce() -> String) -> io::Result<Self> {
        Self::start(|mut answer| {
            sys::fork_into(None, |forked| {
                let is_alone =
                    forked.close_all_except(&[answer.as_fd()]).is_ok() && setsid().is_ok();
                u8::from(!is_alone || answer.write_all(work().as_bytes()).is_err())
            })
        })
    }

    /// Runs this binary in an internal role, which reads its request from descriptor 3 and replies on 4.
    pub fn role(role: &CStr, cgroup: Option<BorrowedFd>, order: &[u8]) -> io::Result<Self> {
        let order = sys::memory_file(order)?;
        Self::start(|answer| sys::spawn_role(role, cgroup, &[order.as_fd(), answer.as_fd()]))
    }

    /// `fork` gets the pipe for the helper's output.
    pub(crate) fn start(fork: impl FnOnce(PipeWriter) -> io::Result<Pid>) -> io::Result<Self> {
        let (ours, theirs) = io::pipe()?;
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self { pid: fork(theirs)?, exit: None, pipe: Some(ours), output: Vec::new() })
    }

    pub fn notifier(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    /// Reads at most 64 KiB, so that endless output cannot starve the caller's timers.
    pub fn read(&mut self) {
        let mut buffer = [0; 4096];
        for _ in 0..16 {
            match self.pipe.as_mut().map(|pipe| pipe.read(&mut buffer)) {
                Some(Ok(length @ 1..)) => self.output.extend(&buffer[..length]),
                Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => break,
                _ => self.pipe = None,
            }
        }
        self.output.drain(..self.output.len().saturating_sub(BYTES_KEPT));
    }

    /// Records the exit status, if the reaped process is this helper.
    pub fn claim(&mut self, child: &Reaped) {
        if self.exit.is_none() && child.pid == self.pid {
            self.exit = Some(child.exit);
            self.read();
        }
    }

    pub fn kill(&self) -> io::Result<()> {
        if self.exit.is_some() { Ok(()) } else { sys::signal_child(self.pid, true, Signal::KILL) }
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output).into_owned()
    }

    /// The output that has not been taken before.
    pub fn take_output(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.output)).into_owned()
    }

    /// How the helper ended and its last line of output, worded to follow its name in a sentence.
    pub fn exit_summary(&self) -> String {
        let ending =
            self.exit.map_or_else(|| "gave no answer in time".to_owned(), |exit| exit.to_string());
        match self.output().lines().map(str::trim).rfind(|line| !line.is_empty()) {
            Some(line) => {
                format!("{ending}, after saying {:?}", line.chars().take(160).collect::<String>())
            }
            None => ending,
        }
    }
}
