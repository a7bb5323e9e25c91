//! Enforces a GPU share's memory limit, through the watchdog, the driver and MPS.

use std::fs;
use std::io::ErrorKind;
use std::time::Instant;

use anyhow::{Context, anyhow, bail};

use super::life::Job;
use crate::fence::{Fence, FencePlan};
use crate::launch::HelperProcess;
use jobfence_gpu::{Done, Helper, NvmlOperation, Work};
use jobfence_types::{Bytes, Level, config};

impl Job {
    /// Gives up early, without an error, if the job is ended meanwhile.
    pub fn enforce_gpu_share(&mut self) -> anyhow::Result<()> {
        let Some(limit) = self.fence.plan.gpu_memory() else { return Ok(()) };
        // Start the watcher first, since the driver drops the limits of a GPU that no process has open.
        self.watch_gpus(Instant::now())?;
        self.await_watchdog()?;
        if self.is_ending() {
            return Ok(());
        }
        let overhead = self.fence.plan.mps_allowance().0;
        if let Some(operation) = driver_limit(&self.fence.plan, Some(Bytes(limit.0 + overhead))) {
            self.set_driver_limit(operation)
                .context("the driver's limit on GPU memory could not be set")?;
        }
        Ok(())
    }

    pub fn gpu_deadline(&self) -> Instant {
        Instant::now() + self.run.rules.gpu.timeout.0
    }

    fn set_driver_limit(&mut self, operation: NvmlOperation) -> anyhow::Result<()> {
        let work =
            Work::Operations { cards: self.fence.plan.gpus.clone(), operations: vec![operation] };
        let helper = HelperProcess::spawn(work.command(&self.run.rules.gpu)?)?;
        let helper = self.wait_for_helper(helper, self.gpu_deadline())?;
        let exit = helper
            .exit
            .with_context(|| format!("NVML gave no answer in {}", self.run.rules.gpu.timeout))?;
        all_done(
            Work::answer(&helper.output(), format_args!("it {exit}"))
                .map_err(|failure| anyhow!(failure.reason))?,
        )
    }

    fn await_watchdog(&mut self) -> anyhow::Result<()> {
        let is_settled = |job: &Self| {
            job.is_ending()
                || job.gpus.as_ref().is_none_or(|gpus| {
                    gpus.readings > 0 || gpus.is_memory_unreadable || gpus.fatal.is_some()
                })
        };
        self.wait_until(self.gpu_deadline(), is_settled)?;
        self.watch_gpus(Instant::now())?;
        let is_needed = self.fence.plan.share_level() == Some(Level::Watched) && !self.is_ending();
        match self.gpus.as_ref().filter(|gpus| is_needed && gpus.readings == 0) {
            Some(gpus) => bail!(
                "nothing would hold the share to its limit: {}",
                gpus.notes.last().map_or("NVML gave the watchdog no reading", String::as_str)
            ),
            None => Ok(()),
        }
    }
}

/// Undoes what the share needed outside the cgroup, once the job's processes are gone.
pub fn clear_up(fence: &Fence, config: &config::Gpu) -> anyhow::Result<()> {
    // Clear the driver's limit, or the parent cgroups would keep a stale reservation.
    let cleared = driver_limit(&fence.plan, None).filter(|_| fence.work_cgroup_exists()).map_or(
        Ok(()),
        |operation| {
            let helper = Helper::new(config.clone(), None);
            all_done(Helper::block_on(helper.carry_out(fence.plan.gpus.clone(), &[operation]))?)
        },
    );
    if let Some(directory) =
        fence.plan.mps.as_ref().and_then(|mps| mps.temporary_directory.as_ref())
    {
        match fs::remove_dir_all(directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.with_context(|| format!("cannot remove {}", directory.display()))?,
        }
    }
    cleared.context("the driver's limit on GPU memory could not be cleared")
}

fn driver_limit(plan: &FencePlan, limit: Option<Bytes>) -> Option<NvmlOperation> {
    let gpu = plan.gpus.first().filter(|_| plan.share_level() == Some(Level::Kernel))?;
    Some(NvmlOperation::Limit {
        gpu: gpu.uuid.clone(),
        cgroup: plan.cgroup_path()?.to_owned(),
        limit,
    })
}

fn all_done(results: Vec<Done>) -> anyhow::Result<()> {
    results.into_iter().try_for_each(|done| done.map_err(|failure| anyhow!(failure.reason)))
}
