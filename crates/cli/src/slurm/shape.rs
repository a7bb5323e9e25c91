//! How the options for tasks, CPUs and GPUs combine.

use std::num::NonZeroU32;

use anyhow::{Context, ensure};

use super::getopt::ParsedArgs;
use crate::say;
use jobfence_types::{GpuRequest, Gres};

/// The tasks, CPUs and GPUs that are asked for.
pub struct Shape {
    pub tasks: Option<u32>,
    pub cpus_each: Option<u32>,
    pub gpus: Option<GpuRequest>,
    pub gres: Option<Gres>,
    /// Whole GPUs or slices, however they were asked for.
    pub gpu_count: Option<u32>,
    pub gpus_each: Option<u32>,
}

impl Shape {
    pub fn read(given: &ParsedArgs) -> anyhow::Result<Self> {
        let count = |long| anyhow::Ok(given.value::<NonZeroU32>(long)?.map(NonZeroU32::get));
        if let Some(nodes) = given.value::<String>("nodes")? {
            let counts = nodes.split(['-', ',', ':']).map(|count| count.trim().parse::<u32>().ok());
            let least = counts.collect::<Option<Vec<_>>>().and_then(|all| all.first().copied());
            if least > Some(1) && count("ntasks")? == Some(1) {
                say("warning: one task cannot run on several nodes, so --nodes is 1");
            } else {
                ensure!(
                    least == Some(1),
                    "invalid --nodes {nodes:?}: there is one node, so give 1"
                );
            }
        }
        let (asked, on_node) =
            (count("ntasks")?, count("ntasks-per-node")?.or(count("tasks-per-node")?));
        if let Some((asked, most)) = asked.zip(on_node) {
            ensure!(
                asked <= most,
                "{asked} tasks at {most} for each node need several nodes, and there is one"
            );
        }
        let gres: Option<Gres> = given.value("gres")?;
        let per_task: Option<GpuRequest> = given.value("gpus-per-task")?;
        let gpus: Option<GpuRequest> = given.value("gpus")?.or(given.value("gpus-per-node")?);
        let whole =
            gpus.as_ref().map(|gpus| gpus.count).or(gres.as_ref().and_then(Gres::whole_gpus));
        let by_gpus = count("ntasks-per-gpu")?.map(|each| {
            whole
                .map(|gpus| gpus.saturating_mul(each))
                .context("--ntasks-per-gpu needs --gpus or --gres")
        });
        let by_share =
            per_task.as_ref().zip(whole).and_then(|(each, all)| all.checked_div(each.count));
        let tasks = asked.or(on_node).or(by_gpus.transpose()?).or(by_share);
        let for_tasks = per_task.clone().filter(|_| gres.is_none()).map(|each| GpuRequest {
            count: each.count.saturating_mul(tasks.unwrap_or(1)),
            ..each
        });
        let gpus = gpus.or(for_tasks);
        let gpu_count = whole.or(gpus.as_ref().map(|gpus| gpus.count));
        let for_gpus = count("cpus-per-gpu")?.map(|each| {
            gpu_count
                .map(|gpus| gpus.saturating_mul(each))
                .context("--cpus-per-gpu needs whole GPUs or slices, from --gpus or --gres")
        });
        let least = for_gpus
            .transpose()?
            .max(count("mincpus")?)
            .map(|all| all.div_ceil(tasks.unwrap_or(1).max(1)));
        // A derived count of 1 is left unset, as the default. Not with --cpus-per-gpu: a GPU job's default is higher.
        let is_named = |each: &u32| *each > 1 || given.has("cpus-per-gpu");
        let cpus_each = count("cpus-per-task")?.max(least.filter(is_named));
        Ok(Self {
            tasks,
            cpus_each,
            gpus,
            gres,
            gpu_count,
            gpus_each: per_task.map(|each| each.count),
        })
    }
}
