//! Works out a step's tasks from a command and the `Ranks` that `srun` asks for.

use super::environment::describe_step;
use super::relay::RelayProcess;
use super::step::Step;
use super::task::{StepLaunch, TaskSpec};
use crate::hooks::node_name;
use crate::launch::{Command, Environment, Redirects, Terminal, set_variables, text};
use crate::relay::{self, Place, RelayConfig, Streams};
use crate::supervisor::context::Context;
use jobfence_pmi::World;
use jobfence_types::{ContainerOptions, CpuSet, Mpi, OsText, OutputNames, PmixWorld, Ranks};

/// Launches the command as one task or, with `ranks`, as those say.
pub fn launch(
    cx: &mut Context,
    step: &mut Step,
    command: Command,
    container: Option<ContainerOptions>,
    ranks: Option<&Ranks>,
    terminal: Option<Terminal>,
) {
    let fence = step.fence_plan(&cx.fence.plan);
    let mut shared = StepLaunch { container, ..StepLaunch::new(step.id, command, fence) };
    let Some(ranks) = ranks else {
        let only = TaskSpec { cpus: step.limits.cpus.clone(), terminal, ..TaskSpec::default() };
        return step.launch(cx, shared, vec![only], None);
    };
    step.record.task_count = Some(ranks.count);
    step.limits.kills_on_bad_exit = ranks.kill_on_bad_exit;
    describe_step(&mut shared.command, ranks, &shared.fence);
    let env = shared.command_of(&TaskSpec::default(), cx.report.id).env;
    let mut tasks = tasks(cx, step, &shared, ranks, &env);
    let number = env.get("SLURM_STEP_ID").map(OsText::to_string).unwrap_or_default();
    let name = format!("{}.{number}", cx.report.id);
    let world =
        (ranks.mpi == Some(Mpi::Pmi2)).then(|| World::on_one_node(name.clone(), ranks.count));
    if ranks.mpi == Some(Mpi::Pmix) {
        let nodes = vec![(node_name(), (0..ranks.count).collect())];
        shared.pmix = Some(PmixWorld::new(&name, nodes, 0));
    }
    for (task, rank) in tasks.iter_mut().zip(0..) {
        let variables = world.iter().flat_map(|world| world.variables_of(rank));
        // A nested `srun` reads this, and so gives its tasks a PMI of their own.
        let variables =
            variables.chain(ranks.mpi.map(|mpi| ("SLURM_MPI_TYPE", mpi.name().to_owned())));
        set_variables(&mut task.env, variables.map(|(name, value)| (name, text(value))));
    }
    let streams = streams(cx, ranks, &env, &shared.command.chdir);
    let mut readers = (tasks.iter_mut().zip(&streams)).filter(|(_, it)| it.input == Place::Step);
    // A terminal has one foreground process group, so only a task that has stdin to itself can have it.
    if let (Some((reader, _)), None, false) = (readers.next(), readers.next(), ranks.label) {
        reader.terminal = terminal;
    }
    let redirects = std::mem::take(&mut shared.command.redirects);
    // As in Slurm, a task writes straight to a file of its own, even with `--unbuffered`.
    let own_files = ranks.output.as_ref().is_some_and(|pattern| pattern.to_string().contains("%t"));
    let is_unbuffered = ranks.unbuffered && !own_files;
    if let ([only], false) = (&streams[..], ranks.label || is_unbuffered || ranks.mpi.is_some()) {
        tasks.iter_mut().for_each(|task| task.terminal = terminal);
        shared.command.redirects = Redirects {
            input: only.input.path().or(redirects.input),
            output: only.output.path().or(redirects.output),
            error: only.error.path().or(redirects.error),
            append: redirects.append || ranks.append,
        };
        return step.launch(cx, shared, tasks, None);
    }
    let config = RelayConfig {
        chdir: shared.command.chdir.clone(),
        redirects,
        has_terminal: terminal.is_some() && step.client.is_some(),
        terminal_task: tasks.iter().position(|task| task.terminal.is_some()),
        is_labelled: ranks.label,
        is_unbuffered,
        appends: ranks.append,
        tasks: streams,
        world,
    };
    step.relay = Some(RelayProcess::inside_job());
    step.launch(
        cx,
        shared,
        tasks,
        Some(&|client, it| relay::serve(&config, client, it.tasks, it.pmix)),
    );
}

/// `env` is the whole step's.
fn tasks(
    cx: &Context,
    step: &Step,
    shared: &StepLaunch,
    ranks: &Ranks,
    env: &Environment,
) -> Vec<TaskSpec> {
    let of_job = cx.report.allocation.as_ref().map(|allocation| &allocation.cpus);
    let cpus =
        Vec::from_iter(step.limits.cpus.as_ref().or(of_job).into_iter().flat_map(CpuSet::iter));
    let has_enough = ranks.count > 1 && ranks.cpus().is_some_and(|all| all as usize <= cpus.len());
    let each = ranks.cpus_each.filter(|_| has_enough);
    let mut own_cpus = each.into_iter().flat_map(|each| cpus.chunks(each.max(1) as usize));
    let numbers = shared.fence.gpus.iter().map(|gpu| gpu.host_number().to_string());
    let numbers = Vec::from_iter(numbers).join(",");
    let visible = env.get("CUDA_VISIBLE_DEVICES").map(OsText::to_string).unwrap_or_default();
    let task = |rank: u32| {
        let mut env = Environment::new();
        set_variables(&mut env, ["SLURM_PROCID", "SLURM_LOCALID"].map(|name| (name, text(rank))));
        if let Some(each) = ranks.gpus_each.filter(|each| *each > 0) {
            let own = |all: &str| {
                let from_own = all.split(',').cycle().skip(rank.saturating_mul(each) as usize);
                text(Vec::from_iter(from_own.take(each as usize)).join(","))
                    .filter(|_| !all.is_empty())
            };
            let gpus =
                [("CUDA_VISIBLE_DEVICES", own(&visible)), ("SLURM_STEP_GPUS", own(&numbers))];
            set_variables(&mut env, gpus);
        }
        let cpus = own_cpus.next().map(|own| own.iter().copied().collect());
        TaskSpec {
            argv: ranks.programs.get(rank as usize).cloned(),
            env,
            cpus: cpus.or(step.limits.cpus.clone()),
            ..TaskSpec::default()
        }
    };
    (0..ranks.count).map(task).collect()
}

fn streams(cx: &Context, ranks: &Ranks, env: &Environment, chdir: &OsText) -> Vec<Streams> {
    let variable = |name| env.get(name).map(OsText::to_string);
    let (name, node) = (variable("SLURM_JOB_NAME").unwrap_or_default(), node_name());
    let step = variable("SLURM_STEP_ID").and_then(|id| id.parse().ok());
    let place = |pattern: Option<&OsText>, task: u32| {
        let Some(pattern) = pattern else { return Place::Step };
        let word = pattern.to_string().to_ascii_lowercase();
        if word == "all" || word.parse() == Ok(task) {
            return Place::Step;
        } else if word == "none" || word.parse::<u32>().is_ok() {
            return Place::Nowhere;
        }
        let names = OutputNames { name: &name, step, task, ..OutputNames::of(&cx.report, &node) };
        Place::File(chdir.as_path().join(names.expand(pattern).as_path()).into())
    };
    let of_task = |task| Streams {
        input: place(ranks.input.as_ref(), task),
        output: place(ranks.output.as_ref(), task),
        error: place(ranks.error.as_ref().or(ranks.output.as_ref()), task),
    };
    (0..ranks.count).map(of_task).collect()
}
