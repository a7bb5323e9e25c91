//! The probe's actions that need no GPU. Each is bounded by its arguments.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setsid};

use jobfence_sys as sys;
use jobfence_types::Bytes;

/// How long a forked child lives if the fence fails to kill it.
const LINGER: Duration = Duration::from_secs(60);

pub fn touch(size: Bytes) -> anyhow::Result<Vec<u8>> {
    Ok(std::hint::black_box(vec![1; size.0.try_into()?]))
}

fn linger() -> u8 {
    std::thread::sleep(LINGER);
    0
}

/// Returns how many forks worked.
pub fn fork(tries: usize) -> usize {
    (0..tries).filter(|_| sys::fork_into(None, |_| linger()).is_ok()).count()
}

/// Forks a daemon that keeps our stdout open, so that the reader sees EOF only once the daemon is dead.
pub fn daemonize() -> io::Result<()> {
    sys::fork_into(None, |_| setsid().map_or(1, |_| linger())).map(drop)
}

/// Runs busy loops. Each thread first tries to widen its affinity to every CPU.
pub fn spin(threads: usize, time: Duration) -> io::Result<()> {
    let end = Instant::now() + time;
    let spin = move || {
        sys::set_affinity(Pid::from_raw(0), None)?;
        while Instant::now() < end {}
        io::Result::Ok(())
    };
    let threads: Vec<_> =
        (0..threads).map(|_| std::thread::Builder::new().spawn(spin)).collect::<Result<_, _>>()?;
    threads
        .into_iter()
        .try_for_each(|thread| thread.join().map_err(|_| io::Error::other("a thread failed"))?)
}

/// Writes up to `most` bytes, stopping at ENOSPC, and returns the file's size.
pub fn fill(path: &Path, most: Bytes) -> io::Result<Bytes> {
    let (mut file, block) = (File::create_new(path)?, [1; 1 << 16]);
    for _ in 0..most.0 / block.len() as u64 {
        match file.write_all(&block) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => break,
            result => result?,
        }
    }
    Ok(Bytes(file.metadata()?.len()))
}

/// Like `pkill -x`. Returns how many it found, and how many of them it could kill.
pub fn kill_named(name: &str) -> io::Result<(usize, usize)> {
    let is_named = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|found| found.trim_end() == name)
    };
    let pids = fs::read_dir("/proc")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let found: Vec<Pid> = pids.filter(is_named).map(Pid::from_raw).collect();
    Ok((found.len(), found.iter().filter(|pid| kill(**pid, Signal::SIGKILL).is_ok()).count()))
}
