//! Reads process information from `/proc`. A process may exit while it is being read.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::unistd::Pid;
use procfs::process::Stat;

use super::cgroup::{Error, Result, field, read_file, unless_gone};
use jobfence_types::{Bytes, printable};

/// A process's pid and name, for reports.
#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub pid: Pid,
    pub name: String,
}

impl Process {
    pub fn of(pid: Pid) -> Self {
        let name = read_file(format!("/proc/{pid}/comm"));
        Self { pid, name: name.unwrap_or_else(|_| "a process".to_owned()) }
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} (pid {})", printable(&self.name), self.pid)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Memory {
    pub anonymous: u64,
    pub shared: u64,
    pub cache: u64,
    pub swap: u64,
}

impl Memory {
    /// What the kernel could not reclaim to stay under a limit.
    pub fn held(&self) -> Bytes {
        Bytes(self.anonymous + self.shared + self.swap)
    }

    /// Includes tmpfs and memfd files. Takes the maximum, since they may be the shared pages already counted.
    pub fn with_files(self, bytes: u64) -> Self {
        Self { shared: self.shared.max(bytes), ..self }
    }

    pub fn sum(parts: impl Iterator<Item = Self>) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            anonymous: sum.anonymous + part.anonymous,
            shared: sum.shared + part.shared,
            cache: sum.cache + part.cache,
            swap: sum.swap + part.swap,
        })
    }

    fn parse(text: &str, keys: [&str; 4]) -> Option<Self> {
        let [anonymous, shared, cache, swap] =
            keys.map(|key| Some(field(text, key)?.parse::<u64>().ok()?.saturating_mul(1024)));
        Some(Self { anonymous: anonymous?, shared: shared?, cache: cache?, swap: swap? })
    }
}

pub(super) struct Status {
    pub pid: Pid,
    pub parent: Pid,
    pub threads: u32,
    /// RSS, which counts in full the pages that are shared with other processes.
    pub memory: Memory,
    /// A thread that still has the address space.
    live_thread: Pid,
}

impl Status {
    pub fn read_all(pids: BTreeSet<Pid>) -> Result<Vec<Self>> {
        pids.into_iter().filter_map(|pid| Self::read(pid).transpose()).collect()
    }

    fn read(pid: Pid) -> Result<Option<Self>> {
        let of_thread = |thread: Pid| -> Result<Option<Self>> {
            let text = unless_gone(read_file(format!("/proc/{pid}/task/{thread}/status")))?;
            Ok(text.and_then(|text| {
                Some(Self {
                    pid,
                    parent: Pid::from_raw(field(&text, "PPid:")?.parse().ok()?),
                    threads: field(&text, "Threads:")?.parse().ok()?,
                    memory: Memory::parse(&text, ["RssAnon:", "RssShmem:", "RssFile:", "VmSwap:"])?,
                    live_thread: thread,
                })
            }))
        };
        match of_thread(pid)? {
            Some(status) => Ok(Some(status)),
            // A main thread that has exited shows no memory, though the others run on.
            None => threads(pid)
                .into_iter()
                .find_map(|thread| of_thread(thread).transpose())
                .transpose(),
        }
    }

    /// PSS, which divides each shared page among its users. Slow, as it walks the page tables.
    pub fn proportional_memory(&self) -> Memory {
        match read_file(format!("/proc/{}/task/{}/smaps_rollup", self.pid, self.live_thread)) {
            Ok(text) => Memory::parse(&text, ["Pss_Anon:", "Pss_Shmem:", "Pss_File:", "SwapPss:"])
                .unwrap_or(self.memory),
            Err(error) if error.is_gone() => Memory::default(),
            // An ordinary user may not read this of a setuid program.
            Err(_) => self.memory,
        }
    }
}

pub fn stat(pid: Pid) -> Option<Stat> {
    procfs::process::Process::new(pid.as_raw()).and_then(|process| process.stat()).ok()
}

/// Whether a thread still has our program and our user, as a child has until it becomes the job's command.
pub(super) fn is_launching(thread: Pid) -> bool {
    let identity = |pid: Pid| {
        let program = fs::metadata(format!("/proc/{pid}/exe")).ok()?;
        let status = procfs::process::Process::new(pid.as_raw()).ok()?.status().ok()?;
        Some((program.dev(), program.ino(), status.ruid))
    };
    identity(thread).is_some_and(|theirs| Some(theirs) == identity(Pid::this()))
}

/// Whether a peak RSS is too large to come from the launch. The peak survives `exec`, and how much of our program
/// a launch maps depends on the kernel and file system, so the threshold is our whole virtual size.
pub(super) fn exceeds_launch_rss(mark: Bytes) -> bool {
    // The program alone is larger than this.
    mark > Bytes::mib(8) && stat(Pid::this()).is_some_and(|own| mark.0 > own.vsize)
}

/// The pid of a process in its own PID namespace.
pub fn innermost_pid(pid: Pid) -> Option<Pid> {
    let status = read_file(format!("/proc/{pid}/status")).ok()?;
    let numbers = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
    numbers.split_ascii_whitespace().next_back()?.parse().ok().map(Pid::from_raw)
}

/// The CPU time of a process, and of the children that it has reaped.
pub(super) fn cpu_time(pid: Pid) -> Duration {
    let ticks = stat(pid)
        .map_or(0, |s| s.utime + s.stime + s.cutime.unsigned_abs() + s.cstime.unsigned_abs());
    Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
}

/// Bytes read from and written to storage, reaped children included.
pub(super) fn storage_io(pid: Pid) -> (u64, u64) {
    let io = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.io());
    io.map_or((0, 0), |io| (io.read_bytes, io.write_bytes))
}

/// The bytes that the process and its reaped children have read and written by system calls. 0 if it is gone.
pub fn syscall_io(pid: Pid) -> (u64, u64) {
    let io = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.io());
    io.map_or((0, 0), |io| (io.rchar, io.wchar))
}

fn numbered_entries(directory: &str) -> std::io::Result<Vec<Pid>> {
    let entries = fs::read_dir(directory)?.flatten();
    Ok(entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw)
        .collect())
}

/// Empty if the process is gone.
pub(super) fn threads(pid: Pid) -> Vec<Pid> {
    numbered_entries(&format!("/proc/{pid}/task")).unwrap_or_default()
}

fn all() -> Result<Vec<Pid>> {
    numbered_entries("/proc").map_err(|cause| Error::new("list", "/proc", cause))
}

/// The given processes and all that descend from them.
pub fn family(mut pending: Vec<Pid>) -> Result<BTreeSet<Pid>> {
    // Without `/proc/<pid>/task/<tid>/children`, only a scan of all processes finds the children.
    let mut scanned: BTreeMap<Pid, Vec<Pid>> = BTreeMap::new();
    let listed = Path::new("/proc/thread-self/children").exists();
    if !listed {
        for stat in all()?.into_iter().filter_map(stat) {
            scanned.entry(Pid::from_raw(stat.ppid)).or_default().push(Pid::from_raw(stat.pid));
        }
    }
    let mut found = BTreeSet::new();
    while let Some(pid) = pending.pop() {
        if !found.insert(pid) {
            continue;
        }
        pending.extend(scanned.remove(&pid).unwrap_or_default());
        for thread in if listed { threads(pid) } else { Vec::new() } {
            let children = unless_gone(read_file(format!("/proc/{pid}/task/{thread}/children")))?
                .unwrap_or_default();
            pending.extend(
                children.split(' ').filter_map(|child| child.parse().ok()).map(Pid::from_raw),
            );
        }
    }
    Ok(found)
}

/// The processes that were started with `entry` in their environment.
pub(super) fn with_variable(entry: &str) -> Result<Vec<Pid>> {
    let has_it = |pid: &Pid| {
        fs::read(format!("/proc/{pid}/environ")).is_ok_and(|environ| {
            environ.split(|byte| *byte == 0).any(|found| found == entry.as_bytes())
        })
    };
    Ok(all()?.into_iter().filter(has_it).collect())
}
