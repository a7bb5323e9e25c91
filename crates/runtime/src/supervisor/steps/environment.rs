//! Sets the environment variables that describe the job to a step.

use std::net::Ipv4Addr;

use super::gpu_variables::describe_gpu_memory;
use crate::fence::{FencePlan, MARKER_VARIABLE};
use crate::hooks::node_name;
use crate::launch::{Command, Environment, set_variables, text};
use jobfence_types::{JobId, Ranks, StepId};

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

/// Sets the variables that Slurm gives each task of an `srun` step. `plan` has the step's GPUs.
pub fn describe_step(command: &mut Command, ranks: &Ranks, plan: &FencePlan) {
    let Command { env, umask, .. } = command;
    let counts = ["NTASKS", "NPROCS", "TASKS_PER_NODE", "STEP_NUM_TASKS", "STEP_TASKS_PER_NODE"];
    env.extend(counts.map(|name| (format!("SLURM_{name}"), ranks.count.to_string().into())));
    let listed = |items: Vec<String>| text(items.join(",")).filter(|_| !items.is_empty());
    let gpus = plan.gpus.iter().map(|gpu| gpu.host_number().to_string()).collect();
    let gpu_count = if plan.slices.is_empty() { plan.gpus.len() } else { plan.slices.len() };
    let own = [
        ("SLURM_GTIDS", listed((0..ranks.count).map(|rank| rank.to_string()).collect())),
        ("SLURM_STEP_NODELIST", text(node_name())),
        ("SLURM_STEP_NUM_NODES", text(1)),
        ("SLURM_STEP_GPUS", listed(gpus)),
        ("SLURM_DISTRIBUTION", text(if ranks.count > 1 { "block" } else { "cyclic" })),
        ("SLURM_UMASK", text(format!("{:04o}", umask.0))),
        ("SLURM_LAUNCH_NODE_IPADDR", text(Ipv4Addr::LOCALHOST)),
        ("SLURM_SRUN_COMM_HOST", text(Ipv4Addr::LOCALHOST)),
        ("SLURM_TOPOLOGY_ADDR", text(node_name())),
        ("SLURM_TOPOLOGY_ADDR_PATTERN", text("node")),
    ];
    set_variables(env, own);
    if ranks.gpus.is_some() {
        set_variables(env, [("SLURM_GPUS_ON_NODE", text(gpu_count).filter(|_| gpu_count > 0))]);
    }
}
