//! Converts a batch launch request to a step with one task.

use super::allocation::{given, os_text};
use super::lacking;
use super::launch::Launch;
use super::refusal::Refusal;
use super::relay::{IoConfig, Place, Streams};
use super::variables::{self, Inherited, folded, listed, per_node};
use jobfence_runtime::launch::{set_variables, text};
use jobfence_slurm_proto::wire::numbers::{NONE, step};
use jobfence_slurm_proto::wire::{BatchLaunch, Version};
use jobfence_types::{OsText, OutputNames, StepId, StepPlugins, Task, TaskSet};

/// Replaces a batch script that is refused, so that the user finds the reason in the job's output.
const REFUSAL_SCRIPT: &str = "#!/bin/sh\nprintf 'jobfence: %s\\n' \"$1\" >&2\nexit 1\n";
const PER_CPU: u64 = 1 << 63;

pub fn job_name(message: &BatchLaunch) -> String {
    let value =
        message.env.iter().rev().find_map(|entry| entry.bytes().strip_prefix(b"SLURM_JOB_NAME="));
    String::from_utf8_lossy(value.unwrap_or(b"batch")).into_owned()
}

/// The paths of the script's stdout and stderr.
fn outputs(message: &BatchLaunch, launch: &Launch) -> [OsText; 2] {
    let default = if message.array_task == NONE { "slurm-%j.out" } else { "slurm-%A_%a.out" };
    let output = path_of(&given(&message.stdout).unwrap_or(default.into()), message, launch);
    let error = given(&message.stderr)
        .map_or_else(|| output.clone(), |error| path_of(&error, message, launch));
    [output, error]
}

fn path_of(pattern: &OsText, message: &BatchLaunch, launch: &Launch) -> OsText {
    let array =
        (message.array_task != NONE).then_some((message.array_job.into(), message.array_task));
    launch.path_of(pattern, &OutputNames { array, ..launch.output_names() })
}

pub fn step(
    message: &BatchLaunch,
    launch: &Launch,
    refusal: Option<&str>,
) -> Result<TaskSet, Refusal> {
    let (job_credential, holding, view) =
        (launch.job_credential, &launch.allocation.job, &launch.view);
    let inherited = Inherited::read(&message.env, holding);
    let layout = tasks_per_node(message, inherited.number("SLURM_NTASKS_PER_NODE"));
    let Inherited { mut env, umask, rlimits, hard_rlimits } = inherited;
    let logs_in = env.remove("SLURM_GET_USER_ENV").is_some();
    let (is_in_array, memory) = (message.array_task != NONE, message.requested_memory);
    // Slurm 26.05 gives a script its step number, as a signed one.
    let step_id = text(step::BATCH.cast_signed()).filter(|_| launch.version >= Version::V45);
    let step_id = step_id.or(env.get("SLURM_STEP_ID").cloned());
    let own = [
        ("SLURM_UMASK", None),
        ("ENVIRONMENT", text("BATCH")),
        ("HOSTNAME", text(&view.site.name)),
        ("SLURM_NNODES", text(job_credential.node_count)),
        ("SLURM_TASKS_PER_NODE", folded(layout.into_iter())),
        ("SLURM_PROCID", text(0)),
        ("SLURM_LOCALID", text(0)),
        ("SLURM_NODEID", text(0)),
        ("SLURM_GTIDS", text(0)),
        ("SLURM_JOB_QOS", given(&message.qos)),
        (
            "SLURM_TRES_PER_TASK",
            given(&message.tres_per_task).or(env.get("SLURM_TRES_PER_TASK").cloned()),
        ),
        (
            "SLURM_OVERCOMMIT",
            text(1).filter(|_| message.overcommit == 1).or(env.get("SLURM_OVERCOMMIT").cloned()),
        ),
        ("SLURM_JOB_SLUID", variables::sluid(launch.unique())),
        ("SLURM_STEP_ID", step_id.clone()),
        ("SLURM_STEPID", step_id),
        ("SLURM_JOB_GPUS", listed(&holding.gpus)),
        ("SLURM_OOM_KILL_STEP", text(message.oom_kills_step)),
        ("SLURM_RESTART_COUNT", text(message.restarts).filter(|_| message.restarts > 0)),
        ("SLURM_ARRAY_JOB_ID", text(message.array_job).filter(|_| is_in_array)),
        ("SLURM_ARRAY_TASK_ID", text(message.array_task).filter(|_| is_in_array)),
        ("SLURM_MEM_PER_CPU", text(memory & !PER_CPU).filter(|_| memory > PER_CPU)),
        ("SLURM_MEM_PER_NODE", text(memory).filter(|_| (1..PER_CPU).contains(&memory))),
    ];
    set_variables(&mut env, variables::of_allocation(job_credential, view).chain(own));
    if message.task_count > 0 {
        set_variables(
            &mut env,
            ["SLURM_NTASKS", "SLURM_NPROCS"].map(|name| (name, text(message.task_count))),
        );
    }
    variables::describe_step(&mut env, job_credential, &launch.account, holding, view);

    set_variables(
        &mut env,
        given(&message.container).map(|bundle| ("SLURM_CONTAINER", Some(bundle))),
    );
    let facts = StepPlugins {
        // As slurmd answers for a batch script.
        node_count: 0,
        task_count: message.task_count,
        ranks: vec![0],
        cpus_per_task: message.cpus_per_task.into(),
        array_job: message.array_job,
        array_task: message.array_task,
        ..StepPlugins::default()
    };
    let additions = || match refusal.or(lacking::for_batch(message)) {
        Some(why) => Err(anyhow::anyhow!("{why}")),
        None => Ok((launch.step_plugins(facts, &env)?, launch.wrapper(&message.container, false)?)),
    };
    let (script, command, (plugins, wrapper)) = match additions() {
        Ok(additions) => (
            os_text(&message.script),
            message.arguments.iter().skip(1).map(os_text).collect(),
            additions,
        ),
        Err(why) => (REFUSAL_SCRIPT.into(), vec![format!("{why:#}").into()], (None, None)),
    };
    let [output, error] = outputs(message, launch);
    let input = given(&message.stdin).map(|input| path_of(&input, message, launch));
    let streams = Streams {
        rank: 0,
        input: input.map_or(Place::Nowhere, Place::File),
        output: Place::File(output),
        error: Place::File(error),
    };
    let remarks = lacking::ignored_in_batch(message, &view.site.name);
    let io_config = IoConfig { remarks, ..IoConfig::new(launch, message.open_mode, vec![streams]) };
    let task = Task { cpus: holding.cpus.clone(), ..Task::default() };
    let (outputs, inputs) = io_config.files();
    Ok(TaskSet {
        id: StepId::MAIN,
        name: launch.name.clone(),
        command,
        script: Some(script),
        env,
        logs_in,
        chdir: launch.directory.clone(),
        umask,
        rlimits,
        hard_rlimits,
        memory: None,
        cpus: None,
        oom_kills_all: message.oom_kills_step != 0,
        gpus: view.uuids(&holding.gpus),
        imex_channel: launch.imex_channel(),
        prolog: None,
        epilog: None,
        outputs,
        inputs,
        relay: io_config
            .into_value(wrapper.is_some() || plugins.as_ref().is_some_and(StepPlugins::are_needed))
            .map_err(Refusal::malformed)?,
        needs_relay: false,
        tasks: vec![task],
        pmix: None,
        stops_at_start: false,
        plugins,
        wrapper,
    })
}

/// Tasks per node as srun would place them: one on each node, then as many as fit, then the rest round-robin.
fn tasks_per_node(message: &BatchLaunch, most: Option<u16>) -> Vec<u32> {
    let fit =
        |cpus: u32| most.map_or((cpus / u32::from(message.cpus_per_task.max(1))).max(1), u32::from);
    let room: Vec<u32> = per_node(&message.cpus).map(fit).collect();
    let nodes = u32::try_from(room.len()).unwrap_or(u32::MAX);
    if message.task_count == 0 || nodes == 0 {
        return room;
    }
    let mut left = message.task_count.saturating_sub(nodes);
    let fill = |room: &u32| {
        let more = left.min(room.saturating_sub(1));
        left -= more;
        1 + more
    };
    let filled: Vec<u32> = room.iter().map(fill).collect();
    filled
        .into_iter()
        .zip(0..)
        .map(|(tasks, node)| tasks + left / nodes + u32::from(node < left % nodes))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use jobfence_slurm_proto::wire::Runs;

    #[test]
    fn tasks_are_laid_out_in_blocks() {
        let layout = |task_count, cpus_per_task| {
            let message = BatchLaunch {
                task_count,
                cpus_per_task,
                cpus: Runs::of(vec![4, 2], vec![2, 1]),
                ..BatchLaunch::default()
            };
            folded(tasks_per_node(&message, None).into_iter()).unwrap().to_string()
        };
        assert_eq!(
            [layout(0, 1), layout(0, 2), layout(7, 1), layout(14, 1)],
            ["4(x2),2", "2(x2),1", "4,2,1", "6,5,3"]
        );
    }
}
