//! The variables that tell a step about its job.

use super::mps::client_variables;
use crate::fence::{FencePlan, MARKER_VARIABLE};
use crate::gpu::mps;
use crate::job::{JobId, Slice, StepId};
use crate::launch::{Environment, set_variables};

const GPU_MEMORY_VARIABLE: &str = "JOBFENCE_GPU_MEMORY_BYTES";

pub fn describe_fence(env: &mut Environment, plan: &FencePlan, job: JobId, step: StepId) {
    // A job that was submitted from inside a share must not carry that share's settings.
    if env.contains_key(GPU_MEMORY_VARIABLE) {
        env.retain(|name, _| {
            ![mps::PIPE_VARIABLE, mps::LIMIT_VARIABLE, mps::THREADS_VARIABLE].contains(&&**name)
        });
    }
    let listed = |items: Vec<String>| Some(items.join(",")).filter(|list| !list.is_empty());
    let slices = listed(plan.slices.iter().map(|slice| slice.uuid.clone()).collect());
    let uuids = slices.clone().or(listed(plan.gpus.iter().map(|gpu| gpu.uuid.clone()).collect()));
    // Behind the filter CUDA numbers the job's own GPUs from 0, and many programs expect numbers.
    let visible = if plan.filters_devices {
        slices.or(listed((0..plan.gpus.len()).map(|ordinal| ordinal.to_string()).collect()))
    } else {
        uuids.clone().or_else(|| env.get("CUDA_VISIBLE_DEVICES").map(ToString::to_string))
    };
    let variables = [
        ("CUDA_VISIBLE_DEVICES", visible),
        ("JOBFENCE_GPUS", uuids),
        (
            GPU_MEMORY_VARIABLE,
            plan.gpu_memory().or(Slice::memory_of(&plan.slices)).map(|bytes| bytes.0.to_string()),
        ),
        ("JOBFENCE_JOB_ID", Some(job.to_string())),
        ("JOBFENCE_STEP_ID", Some(step.to_string())),
        ("JOBFENCE_MEMORY_BYTES", Some(plan.request.memory_bytes.0.to_string())),
        ("JOBFENCE_CPUS", plan.request.cpu.share().map(|share| share.to_string())),
        (MARKER_VARIABLE, plan.marker().map(str::to_owned)),
    ];
    // Slurm counts the steps beside a script from 0.
    if let Some(number) = step.0.checked_sub(1).filter(|_| step < StepId::FIRST_UNASSIGNED) {
        env.extend(
            ["SLURM_STEP_ID", "SLURM_STEPID"]
                .map(|name| (name.to_owned(), number.to_string().into())),
        );
    }
    let for_mps = client_variables(plan).into_iter().map(|(name, value)| (name, Some(value)));
    set_variables(env, variables.into_iter().chain(for_mps));
}
