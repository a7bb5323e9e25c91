//! Finishes the fence for the job's first command: namespaces, signal scope, GPU share and MPS daemon.

use std::time::Instant;

use anyhow::Context;

use super::share_setup::ShareSetup;
use crate::launch::{Command, LaunchError};
use crate::supervisor::isolation::{Files, scope_signals, shares_signals};
use crate::supervisor::job::Job;
use crate::supervisor::mps::MpsStart;
use crate::supervisor::steps::LAUNCH_TIMEOUT;

const MPS_FAILURE: &str =
    "the job's MPS daemon could not be set up (gpu.mps = false does without one)";

pub enum Setup {
    Namespaces { deadline: Instant, shares_signals: bool },
    GpuShare(ShareSetup),
    Mps(Option<Box<MpsStart>>),
}

impl Setup {
    pub fn begin(job: &mut Job, command: &Command, files: &Files) -> anyhow::Result<Self> {
        job.preparing = "its private files are being made";
        let directory = job.tmpdir.as_ref().map(|tmpdir| &tmpdir.directory);
        job.isolation.start(&mut job.cx, command, files, directory)?;
        let deadline = Instant::now() + LAUNCH_TIMEOUT.0;
        Ok(Self::Namespaces { deadline, shares_signals: shares_signals(command) })
    }

    /// The result, once there is one: an error if the command cannot run. Gives up early, without an error, if
    /// the job is ended meanwhile. `is_abandoned` says that the step that was waiting for it has been ended.
    pub fn advance(
        &mut self,
        job: &mut Job,
        is_abandoned: bool,
    ) -> anyhow::Result<Option<Result<(), LaunchError>>> {
        if let Self::Namespaces { deadline, shares_signals } = *self {
            if job.cx.fence.plan.has_namespaces() {
                match job.isolation.take_reply(&mut job.cx) {
                    Some(Ok(())) => job.cx.fence.limit_new_disks()?,
                    Some(failure) => return Ok(Some(failure)),
                    None if job.steps.is_ending() => {}
                    None => return Ok((is_abandoned || job.cx.has_reached(deadline)).then(hung)),
                }
            }
            if job.steps.is_ending() {
                return Ok(Some(Ok(())));
            }
            scope_signals(&mut job.cx, shares_signals)?;
            let has_share_already = job.steps.main().is_none();
            *self = Self::GpuShare(if has_share_already {
                ShareSetup::Done
            } else {
                ShareSetup::begin(job)?
            });
        }
        if let Self::GpuShare(share) = self {
            if !share.advance(job)? {
                return Ok(None);
            }
            if job.steps.is_ending() {
                return Ok(Some(Ok(())));
            }
            *self = Self::Mps(
                MpsStart::begin(&mut job.cx, &mut job.mps).context(MPS_FAILURE)?.map(Box::new),
            );
        }
        if let Self::Mps(Some(start)) = self
            && !start.poll(&mut job.cx, &mut job.mps, job.steps.is_ending()).context(MPS_FAILURE)?
        {
            return Ok(None);
        }
        job.cx.is_set_up = true;
        Ok(Some(Ok(())))
    }
}

fn hung() -> Result<(), LaunchError> {
    let reason = format!(
        "the launch hung for {LAUNCH_TIMEOUT} on the name service, the working directory or an output file"
    );
    Err(LaunchError { reason, user_code: Some(1) })
}
