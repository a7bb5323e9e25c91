//! The code that calls NVML, which runs only in helper processes.

pub(super) mod calls;
pub(super) mod health;
mod operations;
mod raw;
mod read;
mod slices;
pub(super) mod usage;

use std::ffi::OsStr;
use std::io::Write;

use anyhow::anyhow;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use serde_json::{Value, to_value};

pub(super) use raw::wait_for_event;

use super::Work;
use jobfence_sys as sys;
use jobfence_types::Span;

/// The entry point of the helper.
pub fn work_to_stdout(library: &OsStr, work: &OsStr) -> anyhow::Result<()> {
    let (work, timeout): (Work, Span) = serde_json::from_slice(work.as_encoded_bytes())?;
    // A kill during an NVML call can hang a card, so the helper outlives a stopping daemon, until this alarm.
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
        Work::GpuScan(options) => to_value(read::scan(&nvml, library, &options)?)?,
        Work::Operations { cards, operations } => {
            let done =
                operations.iter().map(|operation| operations::carry_out(&nvml, &cards, operation));
            to_value(done.collect::<Vec<_>>())?
        }
    })
}
