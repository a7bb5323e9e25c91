//! Sets and clears the driver's own limit on a GPU share's memory, where the driver has one.

use std::path::Path;

use anyhow::{Context as _, anyhow};

use super::context::{Awaited, Context};
use crate::launch::HelperProcess;
use jobfence_gpu::{Done, NvmlOperation, Work};
use jobfence_types::{Bytes, Level};

/// A change of the limit, which a GPU helper is making.
pub struct DriverLimit {
    helper: Awaited,
    failure: &'static str,
}

impl DriverLimit {
    /// `None` if the driver does not hold this job's share.
    pub fn set(cx: &mut Context) -> anyhow::Result<Option<Self>> {
        Self::start(cx, None, true)
    }

    /// For a borrowed cgroup, which its runtime removes before we could clear the limit.
    pub fn set_on(cx: &mut Context, cgroup: &Path) -> anyhow::Result<Option<Self>> {
        Self::start(cx, Some(cgroup), true)
    }

    /// Without this, the parent cgroups would keep a stale reservation.
    pub fn clear(cx: &mut Context) -> anyhow::Result<Option<Self>> {
        if !cx.fence.work_cgroup_exists() {
            return Ok(None);
        }
        Self::start(cx, None, false)
    }

    fn start(
        cx: &mut Context,
        borrowed: Option<&Path>,
        sets: bool,
    ) -> anyhow::Result<Option<Self>> {
        let plan = &cx.fence.plan;
        let gpu = plan.gpus.first().filter(|_| plan.share_level() == Some(Level::Kernel));
        let Some((gpu, cgroup)) = gpu.zip(borrowed.or(plan.cgroup_path())) else { return Ok(None) };
        let failure = match sets {
            true => "the driver's limit on GPU memory could not be set",
            false => "the driver's limit on GPU memory could not be cleared",
        };
        let operation = NvmlOperation::Limit {
            gpu: gpu.uuid.clone(),
            cgroup: cgroup.to_owned(),
            limit: plan
                .gpu_memory()
                .filter(|_| sets)
                .map(|own| Bytes(own.0 + plan.mps_allowance().0)),
            reserves: borrowed.is_none(),
        };
        let work = Work::Operations { cards: plan.gpus.clone(), operations: vec![operation] };
        let helper =
            work.command(&cx.run.rules.gpu).and_then(HelperProcess::spawn).context(failure)?;
        Ok(Some(Self { helper: cx.await_helper(helper, cx.gpu_deadline()), failure }))
    }

    /// Returns true once the change is made.
    pub fn poll(&self, cx: &mut Context) -> anyhow::Result<bool> {
        let Some(helper) = cx.poll_helper(&self.helper).transpose() else { return Ok(false) };
        helper.and_then(|helper| check_answer(cx, &helper)).map(|()| true).context(self.failure)
    }
}

fn check_answer(cx: &Context, helper: &HelperProcess) -> anyhow::Result<()> {
    let timeout = cx.run.rules.gpu.timeout;
    let exit = helper.exit.with_context(|| format!("NVML gave no answer in {timeout}"))?;
    Work::answer(&helper.output(), format_args!("it {exit}"))
        .and_then(|results: Vec<Done>| results.into_iter().collect())
        .map_err(|failure| anyhow!(failure.reason))
}
