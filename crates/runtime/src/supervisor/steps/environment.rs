//! Sets the environment variables that describe the job to a step.

use super::gpu_variables::describe_gpu_memory;
use crate::fence::{FencePlan, MARKER_VARIABLE};
use crate::launch::{Environment, set_variables};
use jobfence_types::{JobId, StepId};

pub fn describe_fence(env: &mut Environment, plan: &FencePlan, job: JobId, step: StepId) {
    let listed = |items: Vec<String>| Some(items.join(",")).filter(|list| !list.is_empty());
    let slices = listed(plan.slices.iter().map(|slice| slice.uuid.clone()).collect());
    let uuids = slices.clone().or(listed(plan.gpus.iter().map(|gpu| gpu.uuid.clone()).collect()));
    // Behind the device filter, CUDA numbers the job's GPUs from 0. Many programs expect numbers, not UUIDs.
    let visible = if plan.filters_devices {
        slices.or(listed((0..plan.gpus.len()).map(|ordinal| ordinal.to_string()).collect()))
    } else {
        uuids.clone().or_else(|| env.get("CUDA_VISIBLE_DEVICES").map(ToString::to_string))
    };
    let variables = [
        ("CUDA_VISIBLE_DEVICES", visible),
        ("JOBFENCE_GPUS", uuids),
        ("JOBFENCE_JOB_ID", Some(job.to_string())),
        ("JOBFENCE_STEP_ID", Some(step.to_string())),
        ("JOBFENCE_MEMORY_BYTES", Some(plan.request.memory_bytes.0.to_string())),
        ("JOBFENCE_CPUS", plan.request.cpu.share().map(|share| share.to_string())),
        (MARKER_VARIABLE, plan.marker().map(str::to_owned)),
    ];
    // Slurm numbers the steps other than the batch script from 0.
    if let Some(number) = step.0.checked_sub(1).filter(|_| step < StepId::FIRST_UNASSIGNED) {
        env.extend(
            ["SLURM_STEP_ID", "SLURM_STEPID"]
                .map(|name| (name.to_owned(), number.to_string().into())),
        );
    }
    set_variables(env, variables);
    describe_gpu_memory(env, plan);
}
