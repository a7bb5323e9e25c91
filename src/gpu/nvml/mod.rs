//! The helper's side: all that calls NVML.

mod chores;
mod raw;
mod read;

use std::ffi::OsStr;
use std::io::Write;

use anyhow::anyhow;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use serde_json::{Value, to_value};

pub(super) use raw::wait_for_event;
pub(super) use read::processes;

use super::Work;
use crate::job::Span;
use crate::sys;

/// The entry point of the helper.
pub fn work_to_stdout(library: &OsStr, work: &OsStr) -> anyhow::Result<()> {
    let (work, timeout): (Work, Span) = serde_json::from_slice(work.as_encoded_bytes())?;
    // A kill in mid-call can freeze a card, so we outlive a daemon that stops, but not for ever.
    sys::reset_signals()?;
    nix::unistd::alarm::set(u32::try_from(timeout.0.as_secs() + 2).unwrap_or(u32::MAX));
    let answer = carry_out(library, work).map_err(|error| format!("{error:#}"));
    Ok(writeln!(std::io::stdout(), "\n{}", to_value(answer)?)?)
}

fn carry_out(library: &OsStr, work: Work) -> anyhow::Result<Value> {
    let nvml = Nvml::builder().lib_path(library).init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => {
            anyhow!("{} cannot be loaded, so there seems to be no NVIDIA driver", library.display())
        }
        error => anyhow!("NVML does not start: {error}"),
    })?;
    Ok(match work {
        Work::Survey { probe, mps_control, skipped } => to_value(read::survey(
            &nvml,
            library,
            probe.as_deref(),
            mps_control.as_deref(),
            &skipped,
        )?)?,
        Work::Chores(all) => {
            to_value(all.iter().map(|chore| chores::carry_out(&nvml, chore)).collect::<Vec<_>>())?
        }
    })
}

/// For what some cards or older drivers lack.
pub(super) fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(
            NvmlError::NotSupported
            | NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound,
        ) => Ok(None),
        result => result.map(Some),
    }
}
