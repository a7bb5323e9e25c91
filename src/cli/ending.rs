//! Passing a job's ending on: as an exit status, and as a report file.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::sys::signal::{self, SigSet};

use super::OWN_FAILURE;
use crate::job::{Cause, Report, State, Verdict};
use crate::sys;

/// Zero only for COMPLETED.
pub fn exit_status(verdict: &Verdict) -> u8 {
    let by_signal = verdict.signal.and_then(|signal| u8::try_from(128 + signal.0).ok());
    let own = verdict.exit_code.filter(|code| *code != 0).or(by_signal);
    match verdict.state {
        State::Completed => 0,
        State::OutOfMemory => 137,
        State::Timeout => 124,
        State::Cancelled => own.unwrap_or(143),
        State::Failed => own.unwrap_or(1),
        _ => OWN_FAILURE,
    }
}

/// Whether the bare command would have ended in just this way, and so nothing need be said.
pub fn is_commands_own(verdict: &Verdict) -> bool {
    matches!(verdict.cause, Some(Cause::Exit | Cause::Signal | Cause::Interrupt))
}

/// Dies of the signal that killed the command, if one did. A shell leaves a loop on Ctrl-C only
/// if its child died of it.
pub fn die_like(verdict: &Verdict) -> anyhow::Result<()> {
    let Some(signal) = verdict.signal.filter(|_| is_commands_own(verdict)) else { return Ok(()) };
    let Ok(known) = signal::Signal::try_from(signal.0) else { return Ok(()) };
    // A core dump of ours would overwrite the command's.
    nix::sys::prctl::set_dumpable(false)?;
    if known != signal::SIGKILL {
        sys::reset_signal(signal)?;
    }
    SigSet::from(known).thread_unblock()?;
    Ok(signal::raise(known)?)
}

/// Opened before the job starts, so that a bad path costs no run, and emptied only when there
/// is a report to put in it.
pub struct ReportFile {
    path: PathBuf,
    file: File,
    is_placeholder: bool,
}

impl ReportFile {
    pub fn open(path: Option<&Path>) -> anyhow::Result<Option<Self>> {
        let Some(path) = path else { return Ok(None) };
        let is_placeholder = fs::symlink_metadata(path).is_err();
        let file = File::options().append(true).create(true).open(path);
        let file = file.with_context(|| format!("--report: cannot write {}", path.display()))?;
        Ok(Some(Self { path: path.to_owned(), file, is_placeholder }))
    }

    pub fn write(mut self, report: &Report) -> anyhow::Result<()> {
        self.is_placeholder = false;
        let mut write = || {
            // Through /dev/stdout, the file may be the one that holds the job's output.
            if self.file.metadata()?.is_file()
                && !["/dev", "/proc"]
                    .iter()
                    .any(|top| self.path.starts_with(top) && self.path.is_symlink())
            {
                self.file.set_len(0)?;
            }
            writeln!(self.file, "{}", serde_json::to_string_pretty(report)?)
        };
        write().with_context(|| format!("--report: cannot write {}", self.path.display()))
    }
}

impl Drop for ReportFile {
    fn drop(&mut self) {
        if self.is_placeholder
            && let Err(error) = fs::remove_file(&self.path)
        {
            super::say(format!("cannot remove the empty {}: {error}", self.path.display()));
        }
    }
}
