//! Puts a GPU share's memory limit in force: the GPU watcher, and then the driver's own limit.

use std::time::Instant;

use anyhow::bail;

use crate::supervisor::driver_limit::DriverLimit;
use crate::supervisor::job::Job;
use jobfence_types::Level;

pub enum ShareSetup {
    /// The watcher starts first, since the driver drops the limits of a GPU that no process has open.
    Watcher {
        deadline: Instant,
    },
    DriverLimit(DriverLimit),
    Done,
}

impl ShareSetup {
    pub fn begin(job: &mut Job) -> anyhow::Result<Self> {
        job.preparing = "its GPU share is being set up";
        if job.cx.fence.plan.gpu_memory().is_none() {
            return Ok(Self::Done);
        }
        job.watch_gpus(Instant::now())?;
        Ok(Self::Watcher { deadline: job.cx.gpu_deadline() })
    }

    /// Gives up early, without an error, if the job is ended meanwhile.
    pub fn advance(&mut self, job: &mut Job) -> anyhow::Result<bool> {
        if let Self::Watcher { deadline } = *self {
            let has_answered = job.gpus.as_ref().is_none_or(|gpus| {
                gpus.readings > 0 || gpus.is_memory_unreadable || gpus.fatal.is_some()
            });
            if !(has_answered || job.steps.is_ending() || job.cx.has_reached(deadline)) {
                return Ok(false);
            }
            job.watch_gpus(Instant::now())?;
            if job.steps.is_ending() {
                return Ok(true);
            }
            let is_needed = job.cx.fence.plan.share_level() == Some(Level::Watched);
            if let Some(gpus) = job.gpus.as_ref().filter(|gpus| is_needed && gpus.readings == 0) {
                bail!(
                    "nothing would hold the share to its limit: {}",
                    gpus.notes.last().map_or("NVML gave the watchdog no reading", String::as_str)
                );
            }
            *self = DriverLimit::set(&mut job.cx)?.map_or(Self::Done, Self::DriverLimit);
        }
        if let Self::DriverLimit(change) = self { change.poll(&mut job.cx) } else { Ok(true) }
    }
}
