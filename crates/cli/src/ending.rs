//! Turns a job's outcome into our exit status and the `--report` file.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::sys::signal::{self, SigSet};
use nix::unistd::Pid;

use super::OWN_FAILURE;
use jobfence_sys as sys;
use jobfence_types::{Cause, Report, Signal, State, Verdict};

/// Zero only for COMPLETED.
pub fn exit_status(verdict: &Verdict) -> u8 {
    let by_signal = verdict.signal.and_then(|signal| u8::try_from(128 + signal.0).ok());
    let own = verdict.exit_code.filter(|code| *code != 0).or(by_signal);
    match verdict.state {
        State::Completed => 0,
        State::OutOfMemory => 137,
        State::Timeout => 124,
        State::Cancelled | State::Preempted => own.unwrap_or(143),
        State::Failed => own.unwrap_or(1),
        _ => OWN_FAILURE,
    }
}

/// Whether the command would have ended the same way without jobfence, so that no message is needed.
pub fn is_commands_own(verdict: &Verdict) -> bool {
    matches!(verdict.cause, Some(Cause::Exit | Cause::Signal | Cause::Interrupt))
}

/// Whether the job failed with a memory stall or a full file system, which its own output may not mention.
pub fn was_hindered(job: &Report) -> bool {
    job.verdict.state != State::Completed && !job.usage.hindrances(&job.requested).is_empty()
}

/// Kills this process with the signal that killed the command, if any. On Ctrl-C a shell leaves a loop
/// only if its child died of the signal, and a script only if the shell got the `typed` signal too.
pub fn reraise_fatal_signal(verdict: &Verdict, typed: Option<Signal>) -> anyhow::Result<()> {
    let Some(signal) = verdict.signal.filter(|_| is_commands_own(verdict)) else { return Ok(()) };
    let Ok(known) = signal::Signal::try_from(signal.0) else { return Ok(()) };
    // A core dump of ours would overwrite the command's.
    nix::sys::prctl::set_dumpable(false)?;
    if known != signal::SIGKILL {
        sys::reset_signal(signal)?;
    }
    SigSet::from(known).thread_unblock()?;
    Ok(signal::kill(if typed == Some(signal) { Pid::from_raw(0) } else { Pid::this() }, known)?)
}

/// The `--report` file. Checked before the job starts, so that a bad path does not waste a run, but
/// modified only once there is a report to write.
pub struct ReportFile {
    path: PathBuf,
    /// Kept open, since a path such as `/dev/stdout` changes its meaning once the job has started.
    existing: Option<File>,
}

impl ReportFile {
    pub fn open(path: Option<&Path>) -> anyhow::Result<Option<Self>> {
        let Some(path) = path else { return Ok(None) };
        let existing = match File::create_new(path) {
            Ok(_) => fs::remove_file(path).map(|()| None),
            Err(_) => File::options().append(true).create(true).open(path).map(Some),
        };
        Ok(Some(Self {
            path: path.to_owned(),
            existing: existing.with_context(|| complaint(path))?,
        }))
    }

    pub fn write(self, report: &impl serde::Serialize) -> anyhow::Result<()> {
        let Self { path, existing } = self;
        let names_a_stream = ["/dev/std", "/dev/fd/", "/proc/"]
            .iter()
            .any(|start| path.to_string_lossy().starts_with(start));
        let write = || {
            let mut file = match existing {
                // Reopening with truncation would erase the job's output, or give a FIFO's reader EOF.
                Some(file) if names_a_stream || !file.metadata()?.is_file() => file,
                _ => File::create(&path)?,
            };
            writeln!(file, "{}", serde_json::to_string_pretty(report)?)
        };
        write().with_context(|| complaint(&path))
    }
}

fn complaint(path: &Path) -> String {
    format!("--report: cannot write {}", path.display())
}
