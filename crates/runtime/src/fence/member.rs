//! The facts about one process that decide when it gets SIGTERM.

use std::fs;
use std::io;

use nix::unistd::Pid;

use super::processes::stat;
use jobfence_sys::PidFd;
use jobfence_types::Signal;

const SHELLS: [&str; 12] = [
    "ash", "bash", "busybox", "csh", "bsd-csh", "dash", "fish", "ksh", "mksh", "sh", "tcsh", "zsh",
];

/// Programs that exit at EOF on their input, and whose SIGTERM handlers only remove unfinished files.
const FILTERS: [&str; 8] = ["bzip2", "gzip", "lz4", "pigz", "pv", "sort", "xz", "zstd"];

/// A pipe's inode.
pub type Pipe = u64;

#[derive(Clone, Debug)]
pub struct Member {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    /// The start time, which distinguishes the process from a later one with the same pid.
    pub start_ticks: u64,
    /// The name of its executable. For a script that is the interpreter's.
    pub program: String,
    pub is_stopped: bool,
    /// A bit for each signal that has a handler, or is blocked, as for `signalfd`.
    pub handlers: u64,
    pub stdin: Option<Pipe>,
    /// The pipes on stdout and stderr.
    pub outputs: Vec<Pipe>,
}

impl Member {
    /// Skips processes that have exited.
    pub fn read_all(pids: impl IntoIterator<Item = Pid>) -> Vec<Self> {
        pids.into_iter().filter_map(Self::read).collect()
    }

    fn read(pid: Pid) -> Option<Self> {
        let stat = stat(pid)?;
        // Reading these links never touches the file system that they lead to.
        let target = |name: &str| fs::read_link(format!("/proc/{pid}/{name}")).ok();
        let pipe = |name: &str| {
            target(name)?.to_str()?.strip_prefix("pipe:[")?.strip_suffix(']')?.parse().ok()
        };
        let program = target("exe").and_then(|path| {
            Some(path.file_name()?.to_str()?.trim_end_matches(" (deleted)").to_owned())
        });
        Some(Self {
            pid,
            parent: Pid::from_raw(stat.ppid),
            group: Pid::from_raw(stat.pgrp),
            start_ticks: stat.starttime,
            program: program.unwrap_or(stat.comm),
            is_stopped: stat.state == 'T',
            handlers: stat.sigcatch | stat.blocked,
            stdin: pipe("fd/0"),
            outputs: ["fd/1", "fd/2"].into_iter().filter_map(pipe).collect(),
        })
    }

    /// Also matches names with a version suffix, such as `ksh93` and `zsh-5.9`.
    pub fn is_shell(&self) -> bool {
        let is_version = |letter: char| letter.is_ascii_digit() || ".-".contains(letter);
        SHELLS.contains(&self.program.trim_end_matches(is_version))
    }

    /// `timeout` passes SIGTERM to its whole process group, workers included, and ends with its command.
    pub fn is_timeout(&self) -> bool {
        self.program == "timeout"
    }

    pub fn may_save_on_term(&self) -> bool {
        self.handles(Signal::TERM) && !FILTERS.contains(&&*self.program)
    }

    pub fn handles(&self, signal: Signal) -> bool {
        let bit = u32::try_from(signal.0 - 1).ok().and_then(|at| 1u64.checked_shl(at));
        bit.is_some_and(|bit| self.handlers & bit != 0)
    }

    pub fn is_alive(&self) -> bool {
        // A process whose main thread has exited shows as a zombie while the others run.
        stat(self.pid).is_some_and(|now| {
            now.starttime == self.start_ticks && (now.state != 'Z' || now.num_threads > 1)
        })
    }

    /// Whether it is running, waiting for a CPU, or waiting for a disk.
    pub fn is_busy(&self) -> bool {
        stat(self.pid)
            .is_some_and(|now| now.starttime == self.start_ticks && "RD".contains(now.state))
    }

    /// Also succeeds if the process has exited.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        let handle = PidFd::open(self.pid)?.filter(|_| self.is_alive());
        match handle.map_or(Ok(()), |handle| handle.signal(signal)) {
            // An ordinary user cannot signal a set-uid program.
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => Ok(()),
            result => result,
        }
    }
}
