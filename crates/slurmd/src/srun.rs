//! Converts srun's launch request to the step's tasks on this node.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, ensure};

use super::allocation::{NodeResources, given, os_text};
use super::binding::{self, CpuBinding};
use super::gres::vendor_variables;
use super::launch::{Launch, broadcast_name};
use super::relay::{IoConfig, Mpi, Place, Pmi, Srun, StepSocket, Streams, Window};
use super::variables::{self, Inherited, listed};
use super::{lacking, memory_binding};
use jobfence_node::Device;
use jobfence_runtime::launch::{Environment, Variable, set_variables, text};
use jobfence_slurm_proto::wire::numbers::{NONE, bind, launch_flag as flag, mpi, step};
use jobfence_slurm_proto::wire::{Runs, Short, StepLaunch, Text, Version};
use jobfence_slurm_proto::{hostlist, multi_prog};
use jobfence_types::{
    CpuSet, OsText, OutputNames, PluginOption, PmixWorld, StepId, StepPlugins, Task, TaskSet,
    program_name,
};

/// Tasks per node. Slurm's own default limit is 512.
const MAX_TASKS: usize = 4096;
/// Limits the `--multi-prog` file's size times the task count, since a command is stored for each task.
const MAX_MULTI_PROG_BYTES: usize = 4 << 20;
const MAX_PLUGIN_OPTIONS: usize = 256;
const MAX_PATH: usize = 4095;
/// Limits the total length of all tasks' file names, which patterns can make long.
const MAX_PATH_BYTES: usize = 1 << 20;

pub struct Translation<'a> {
    version: Version,
    message: &'a StepLaunch,
    launch: &'a Launch<'a>,
    holding: &'a NodeResources,
    host: IpAddr,
    /// This node's index among the step's nodes.
    index: u32,
    ranks: &'a [u32],
    mpi: Option<(Mpi, Option<PmixWorld>)>,
    /// Names the relay's socket.
    random: u64,
}

impl<'a> Translation<'a> {
    pub fn new(
        version: Version,
        message: &'a StepLaunch,
        launch: &'a Launch,
        host: IpAddr,
        mpi: Option<(Mpi, Option<PmixWorld>)>,
    ) -> anyhow::Result<Self> {
        let index = hostlist::position(&message.nodes.lossy(), &launch.view.site.name)?
            .context("this node is not among the step's")?;
        let ranks =
            &message.layout.0.get(index).context("the step has no layout for this node")?.ranks;
        ensure!(
            (1..=MAX_TASKS).contains(&ranks.len()),
            "a step has 1 to {MAX_TASKS} tasks on a node"
        );
        ensure!(!message.arguments.is_empty(), "the step has no command");
        let paths = [
            &message.stdin,
            &message.stdout,
            &message.stderr,
            &message.task_prolog,
            &message.task_epilog,
            &message.container,
        ];
        ensure!(
            paths.iter().all(|path| path.bytes().len() <= MAX_PATH),
            "a file's name is too long"
        );
        let options = message.plugin_options.iter().map(|option| option.name.bytes().len());
        ensure!(
            message.plugin_options.len() <= MAX_PLUGIN_OPTIONS && options.max() <= Some(MAX_PATH),
            "the plugins' options are too many or too long"
        );
        // An external launcher such as mpirun gets the whole job's resources, and divides them itself.
        let holding = if message.flags & flag::EXTERNAL_LAUNCHER == 0 {
            &launch.allocation.step
        } else {
            &launch.allocation.job
        };
        let random =
            getrandom::u64().map_err(|error| anyhow::anyhow!("cannot name a socket: {error}"))?;
        Ok(Self {
            version,
            message,
            launch,
            holding,
            host,
            index: index.try_into()?,
            ranks,
            mpi,
            random,
        })
    }

    fn has(&self, bits: u32) -> bool {
        self.message.flags & bits != 0
    }

    pub fn srun(&self) -> anyhow::Result<Srun> {
        let address = |ports: &Short<u16>| {
            let port = ports
                .0
                .iter()
                .cycle()
                .nth(self.index as usize)
                .context("srun listens on no port")?;
            anyhow::Ok(SocketAddr::new(self.host, *port))
        };
        Ok(Srun {
            protocol: self.version,
            unique: self.launch.unique(),
            oom_kills_step: self.message.oom_kills_step != 0 && self.message.node_count > 1,
            job: self.message.step.job,
            step: self.message.step.step,
            component: self.message.step.component,
            node_index: self.index,
            ranks: self.ranks.to_vec(),
            replies: address(&self.message.reply_ports)?,
            streams: address(&self.message.io_ports)?,
            socket: Some(StepSocket {
                name: format!("jobfence-step-{:016x}", self.random),
                mpi_job: self.mpi.as_ref().map(|(mpi, _)| mpi.job),
            }),
            signals_are_success: self.has(flag::SIGNALS_ARE_SUCCESS),
        })
    }

    /// `libraries` are the directories that `--send-libs` has filled.
    pub fn step(&self, id: StepId, libraries: Vec<OsText>) -> anyhow::Result<TaskSet> {
        let (message, launch, view) = (self.message, self.launch, &self.launch.view);
        let inherited = Inherited::read(&message.env, self.holding);
        let (cpus, binding_kind) = self.cpus()?;
        let io_config = self.io_config(&inherited, &cpus)?;
        let Inherited { mut env, umask, rlimits, hard_rlimits } = inherited;
        let own = [
            (
                "SLURM_NODEID",
                text(self.index.saturating_add(unless_none(message.combined_node_offset))),
            ),
            ("SLURM_GTIDS", listed(self.ranks)),
            ("SLURM_LAUNCH_NODE_IPADDR", text(self.host)),
            ("SLURM_SRUN_COMM_HOST", text(self.host)),
            ("SLURM_OOM_KILL_STEP", text(message.oom_kills_step)),
            (
                "SLURM_MPI_TYPE",
                env.get("SLURM_MPI_TYPE").cloned().filter(|_| !mpi::NONE.contains(&message.mpi)),
            ),
            ("SLURM_CONTAINER", given(&message.container).or(env.get("SLURM_CONTAINER").cloned())),
            (
                "LD_LIBRARY_PATH",
                libraries.into_iter().chain(env.get("LD_LIBRARY_PATH").cloned()).reduce(join_paths),
            ),
            ("SLURMD_TRES_BIND", given(&message.tres_bind)),
            ("SLURM_STEP_GPUS", None),
            ("CUDA_VISIBLE_DEVICES", None),
        ];
        set_variables(&mut env, own.into_iter().chain(self.describe_binding(&cpus, binding_kind)));
        set_variables(&mut env, Pmi::FOR_THE_NODE.map(|name| (name, None::<OsText>)));
        variables::describe_step(
            &mut env,
            launch.job_credential,
            &launch.account,
            self.holding,
            view,
        );
        let pmix = self.mpi.as_ref().and_then(|(_, world)| world.clone());
        if let Some((Mpi { job, step, .. }, Some(_))) = &self.mpi {
            // PSM networks need a key that all ranks share.
            let key = format!("{job:08x}{step:08x}-{job:08x}{step:08x}");
            env.entry("OMPI_MCA_orte_precondition_transports".to_owned()).or_insert(key.into());
        }
        let mut command: Vec<_> = message.arguments.iter().map(os_text).collect();
        command.iter_mut().take(1).for_each(|program| {
            *program = broadcast_name(program.clone(), &message.step, &view.site.name)
        });
        let (plugins, wrapper) = (
            launch.step_plugins(self.plugin_facts(&env), &env)?,
            launch.wrapper(&message.container, self.has(flag::TERMINAL))?,
        );
        let limit = |holding: &NodeResources| view.site.memory_rules.ram(holding.memory_mib);
        let (outputs, inputs) = io_config.files();
        let is_debugged = message.flags & flag::DEBUGGER != 0;
        Ok(TaskSet {
            id,
            name: program_name(&command),
            tasks: self.tasks(cpus)?,
            command,
            script: None,
            env,
            logs_in: false,
            chdir: launch.directory.clone(),
            umask,
            rlimits,
            hard_rlimits,
            memory: limit(self.holding)
                .filter(|own| limit(&launch.allocation.job).is_none_or(|job| *own < job)),
            cpus: Some(self.holding.cpus.clone()),
            oom_kills_all: message.oom_kills_step != 0,
            gpus: view.uuids(&self.holding.gpus),
            imex_channel: launch.imex_channel(),
            prolog: given(&message.task_prolog),
            epilog: given(&message.task_epilog),
            outputs,
            inputs,
            stops_at_start: is_debugged,
            relay: IoConfig { is_debugged, ..io_config }.into_value(
                is_debugged
                    || wrapper.is_some()
                    || plugins.as_ref().is_some_and(StepPlugins::are_needed),
            )?,
            needs_relay: true,
            pmix,
            plugins,
            wrapper,
        })
    }

    fn plugin_facts(&self, env: &Environment) -> StepPlugins {
        let message = self.message;
        let options = message.plugin_options.iter().map(|option| {
            let both = option.name.lossy();
            let (name, plugin) = both.rsplit_once(':').unwrap_or((&both, ""));
            PluginOption {
                plugin: plugin.to_owned(),
                name: name.to_owned(),
                value: (option.value != Text::default()).then(|| os_text(&option.value)),
            }
        });
        let number = |name| env.get(name)?.0.to_str()?.parse().ok();
        StepPlugins {
            options: options.collect(),
            node_count: message.node_count,
            node_index: self.index,
            task_count: message.task_count,
            ranks: self.ranks.to_vec(),
            cpus_per_task: self.cpus_per_task().into(),
            array_job: number("SLURM_ARRAY_JOB_ID").unwrap_or(message.step.job),
            array_task: number("SLURM_ARRAY_TASK_ID").unwrap_or(NONE),
            ..StepPlugins::default()
        }
    }

    fn cpus_per_task(&self) -> u16 {
        let by_node =
            Runs::of(self.message.cpus_per_task_by_node.clone(), self.message.repeats.clone());
        by_node.each().nth(self.index as usize).unwrap_or(self.message.cpus_per_task).max(1)
    }

    /// Each task's CPUs, and the binding type that was used.
    fn cpus(&self) -> anyhow::Result<(Vec<CpuSet>, u16)> {
        let (message, topology) = (self.message, &self.launch.view.topology);
        let cpus_per_task = self.cpus_per_task().into();
        let is_unbound =
            self.has(flag::EXTERNAL_LAUNCHER) || message.step.step == step::INTERACTIVE;
        let flags = if is_unbound { bind::NOTHING } else { message.cpu_bind_flags };
        let binding = CpuBinding {
            flags,
            list: &message.cpu_bind.lossy(),
            cpus_per_task,
            distribution: message.distribution,
        };
        let (step, tasks) = (&self.holding.cpus, self.ranks.len());
        Ok((binding.divide(topology, step, tasks)?, binding.kind(topology, step, tasks)))
    }

    fn describe_binding(&self, cpus: &[CpuSet], kind: u16) -> [Variable; 4] {
        let verbosity =
            if self.message.cpu_bind_flags & bind::VERBOSE == 0 { "quiet" } else { "verbose" };
        // A nested srun obeys these variables, even in another job, so set them only for an explicit binding.
        let masks = cpus.iter().map(binding::to_mask).collect::<Vec<_>>().join(",");
        let is_bound = kind != bind::NOTHING
            && self.message.cpu_bind_flags & kind != 0
            && masks.len() < 64 << 10;
        [
            ("SLURM_CPU_BIND", text(format!("{verbosity},mask_cpu:{masks}"))),
            ("SLURM_CPU_BIND_LIST", text(&masks)),
            ("SLURM_CPU_BIND_TYPE", text("mask_cpu:")),
            ("SLURM_CPU_BIND_VERBOSE", text(verbosity)),
        ]
        .map(|(name, value)| (name, value.filter(|_| is_bound)))
    }

    fn tasks(&self, cpus: Vec<CpuSet>) -> anyhow::Result<Vec<Task>> {
        let (message, view, step_gpus) = (self.message, &self.launch.view, &self.holding.gpus);
        let near = |index: &usize| {
            view.gres
                .gpus
                .get(*index)
                .map(|gpu| gpu.device.gpu.near_cpus.clone())
                .unwrap_or_default()
        };
        let rule = if self.has(flag::EXTERNAL_LAUNCHER) {
            String::new()
        } else {
            message.tres_bind.lossy()
        };
        let places =
            binding::divide_gpus(&rule, &step_gpus.iter().map(near).collect::<Vec<_>>(), &cpus)?;
        let programs =
            message.arguments.get(1).filter(|_| self.has(flag::MULTI_PROG)).map(Text::lossy);
        let written: usize =
            message.arguments.iter().map(|argument| argument.bytes().len() + 1).sum();
        ensure!(
            programs.is_none() || written * self.ranks.len() <= MAX_MULTI_PROG_BYTES,
            "the file of --multi-prog is too long for so many tasks"
        );
        let mut policies = memory_binding::divide(
            message.memory_bind_flags,
            &message.memory_bind.lossy(),
            &view.topology,
            &cpus,
        )?
        .into_iter();
        let (mut tasks, world) =
            (Vec::new(), self.mpi.as_ref().and_then(|(mpi, _)| mpi.pmi_world()));
        for (((local, &rank), cpus), places) in self.ranks.iter().enumerate().zip(cpus).zip(places)
        {
            let own: Vec<usize> =
                places.iter().filter_map(|place| step_gpus.get(*place)).copied().collect();
            let mut task = Task {
                cpus,
                has_terminal: rank == 0 && self.has(flag::TERMINAL),
                memory_policy: policies.next().flatten(),
                ..Task::default()
            };
            let world_rank = rank.saturating_add(unless_none(message.rank_offset));
            let of_pmi = world.iter().flat_map(|world| world.variables_of(world_rank));
            set_variables(&mut task.env, of_pmi.map(|(name, value)| (name, text(value))));
            let identity = [
                ("SLURM_PROCID", text(world_rank)),
                ("SLURM_LOCALID", text(local)),
                ("SLURM_STEP_GPUS", listed(&own)),
            ];
            set_variables(&mut task.env, identity);
            if own != *step_gpus {
                set_variables(&mut task.env, [("CUDA_VISIBLE_DEVICES", self.visible(&own))]);
                set_variables(
                    &mut task.env,
                    vendor_variables(&view.site).map(|name| (name, listed(&places))),
                );
            }
            if let Some(file) = &programs {
                let mut command = multi_prog::command_of(rank, file)?;
                command.extend(message.arguments.iter().skip(2).map(os_text));
                task.command = Some(command);
            }
            tasks.push(task);
        }
        Ok(tasks)
    }

    /// A task's `CUDA_VISIBLE_DEVICES`. Many programs expect numbers, but CUDA's order is predictable (by PCI
    /// address) only among whole cards of one model, so other cases use UUIDs.
    fn visible(&self, own: &[usize]) -> Option<OsText> {
        let view = &self.launch.view;
        let device = |index: &usize| view.gres.gpus.get(*index).map(|gpu| &gpu.device);
        let all: Vec<_> = self.holding.gpus.iter().filter_map(device).collect();
        if all.iter().any(|device| device.slice.is_some() || device.gpu.name != all[0].gpu.name) {
            return listed(&view.uuids(own));
        }
        let ordinal = |one: &Device| {
            all.iter().filter(|other| other.gpu.pci_address < one.gpu.pci_address).count()
        };
        listed(&own.iter().filter_map(device).map(ordinal).collect::<Vec<_>>()).or(text(""))
    }

    fn io_config(&self, inherited: &Inherited, cpus: &[CpuSet]) -> anyhow::Result<IoConfig> {
        let message = self.message;
        let mut path_bytes = 0;
        let streams = self.ranks.iter().map(|&rank| {
            let [input, output, error] = match (self.has(flag::TERMINAL), rank) {
                (false, _) => [&message.stdin, &message.stdout, &message.stderr]
                    .map(|name| self.place(name, rank)),
                (true, 0) => [Place::Srun, Place::Srun, Place::Nowhere],
                (true, _) => [Place::Nowhere, Place::Nowhere, Place::Nowhere],
            };
            path_bytes += [&input, &output, &error]
                .into_iter()
                .filter_map(Place::path)
                .map(|path| path.as_bytes().len())
                .sum::<usize>();
            ensure!(path_bytes <= MAX_PATH_BYTES, "the names of the tasks' files are too long");
            Ok(Streams { rank, input, output, error })
        });
        let streams = streams.collect::<anyhow::Result<_>>()?;
        let window = Window {
            resizes: inherited
                .number("SLURM_PTY_PORT")
                .map(|port| SocketAddr::new(self.host, port)),
            columns: inherited.number("SLURM_PTY_WIN_COL").unwrap_or(80),
            rows: inherited.number("SLURM_PTY_WIN_ROW").unwrap_or(24),
        };
        let node = &self.launch.view.site.name;
        let bound =
            self.ranks.iter().zip(cpus).filter(|_| message.cpu_bind_flags & bind::VERBOSE != 0);
        let mut remarks: Vec<String> = bound
            .map(|(rank, cpus)| {
                format!("cpu-bind=MASK - {node}, task {rank}: mask {} set", binding::to_mask(cpus))
            })
            .collect();
        remarks.extend(lacking::ignored_in_step(message, node));
        Ok(IoConfig {
            srun: Some((self.srun()?, os_text(&message.credential.credential.signature))),
            window: (self.has(flag::TERMINAL) && self.ranks.contains(&0)).then_some(window),
            is_buffered: self.has(flag::BUFFERED),
            label_width: self
                .has(flag::LABELLED)
                .then(|| message.task_count.saturating_sub(1).to_string().len()),
            remarks,
            mpi: self.mpi.as_ref().map(|(mpi, _)| mpi.clone()),
            ..IoConfig::new(self.launch, message.open_mode, streams)
        })
    }

    /// Where one of a rank's streams goes. A numeric name means that only that rank is connected to srun.
    fn place(&self, name: &Text, rank: u32) -> Place {
        let Some(pattern) = given(name) else { return Place::Srun };
        match name.lossy().parse::<u32>() {
            Ok(only) if only == rank => Place::Srun,
            Ok(_) => Place::Nowhere,
            Err(_) => {
                let names = OutputNames {
                    step: Some(self.message.step.step),
                    node_index: self.index,
                    task: rank,
                    ..self.launch.output_names()
                };
                Place::File(self.launch.path_of(&pattern, &names))
            }
        }
    }
}

fn join_paths(first: OsText, second: OsText) -> OsText {
    OsText([first.0, ":".into(), second.0].into_iter().collect())
}

fn unless_none(offset: u32) -> u32 {
    if offset == NONE { 0 } else { offset }
}
