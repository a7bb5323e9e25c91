//! Messages about the steps that `srun` launches.

use super::codec::{Bare, Malformed, Rest, Short, Text, Wire, record};
use super::credential::{StepName, VersionedCredential};
use super::frame::Address;
use super::job::{Accounting, X11};
use super::numbers::NONE;
use super::version::Version::V43;

record! {
    /// Untrusted: the user controls every field but the credential.
    StepLaunch {
        step: StepName, groups: Vec<u32>,
        /// The `combined_` fields are for a heterogeneous step, which has several components.
        combined_node_offset: u32, combined_leader: u32,
        combined_node_count: u32, combined_ranks: Bare<Vec<u32>> [combined_node_count],
        combined_task_count: u32, combined_components: Bare<u32> [combined_task_count],
        component: u32, component_count: u32,
        component_task_counts: Bare<Vec<u32>> [u32::from(component < NONE && component_count > 0)] where V43..,
        rank_offset: u32, combined_nodes: Text,
        mpi: u32, task_count: u32, tasks_per: Bare<u16> [4], job_memory: u64, step_memory: u64,
        node_count: u32, cpus_per_task: u16, cpus_per_task_by_node: Vec<u16>, repeats: Vec<u32>,
        tres_per_task: Text, threads_per_core: u16, distribution: u32,
        node_cpus: u16, reserved_cores: u16, accelerator_bind: u16,
        credential: VersionedCredential,
        layout: Bare<NodeTasks> [node_count], reply_ports: Short<u16>, sender: Address,
        env: Vec<Text>, plugin_env: Vec<Text>, container: Text, directory: Text,
        cpu_bind_flags: u16, cpu_bind: Text, memory_bind_flags: u16, memory_bind: Text,
        arguments: Vec<Text>, flags: u32, stdout: Text, stderr: Text, stdin: Text, io_ports: Short<u16>,
        certificate: Text where V43.., profile: u32, task_prolog: Text, task_epilog: Text, log_level: u16,
        option_tag: Text, plugin_options: Vec<PluginOption>, unused: Text where ..V43, nodes: Text,
        open_mode: u8, sampling: Text, frequency: Bare<u32> [3], tres_bind: Text, tres_frequency: Text,
        x11: X11, step_manager: Text, oom_kills_step: u8, for_step_manager: u8, rest: Rest,
    }

    NodeTasks { count: u16, ranks: Vec<u32> }

    PluginOption { kind: u32, name: Text, value: Text }

    LaunchAnswer { code: u32, text: Text }

    Launched { step: StepName, code: u32, node: Text, count: u32, pids: Vec<u32>, ranks: Vec<u32> }

    /// From `sattach`.
    Attach { certificate: Text where V43.., step: StepName, key: Text, reply_ports: Short<u16>, io_ports: Short<u16> }

    Attached { node: Text, code: u32, count: u32, ranks: Vec<u32>, pids: Vec<u32>, programs: Bare<Text> [count] }

    TasksExited { status: u32, count: u32, ranks: Vec<u32>, step: StepName }

    /// `first` and `last` are indices among the step's nodes.
    StepComplete { step: StepName, first: u32, last: u32, status: u32, accounting: Option<Accounting>, for_step_manager: u8 }

    Statistics { code: u32, task_count: u32, accounting: Option<Accounting>, pids: Pids }

    Pids { node: Text, pids: Vec<u32> }

    /// The first message on the I/O connection, after a length prefix.
    Greeting { version: u16, node_index: u32, stdout_streams: u32, stderr_streams: u32, key: Text }

    PacketHead { kind: u16, rank: u16, local: u16, length: u32 }
}

impl Launched {
    /// Each pid is 0, since only a debugger needs them.
    pub fn new(step: StepName, code: u32, node: &str, ranks: Vec<u32>) -> Self {
        let count = u32::try_from(ranks.len()).unwrap_or(u32::MAX);
        Self { step, code, node: node.into(), count, pids: vec![0; ranks.len()], ranks }
    }
}

impl Attached {
    /// Takes each task's rank and pid.
    pub fn new(node: &str, code: u32, tasks: Vec<(u32, u32)>, program: &str) -> Self {
        let (count, programs) = (
            u32::try_from(tasks.len()).unwrap_or(u32::MAX),
            Bare(vec![program.into(); tasks.len()]),
        );
        let (ranks, pids) = tasks.into_iter().unzip();
        Self { node: node.into(), code, count, ranks, pids, programs }
    }
}

impl TasksExited {
    pub fn new(step: StepName, status: u32, ranks: Vec<u32>) -> Self {
        Self { status, count: u32::try_from(ranks.len()).unwrap_or(u32::MAX), ranks, step }
    }
}

impl PacketHead {
    pub const SIZE: usize = 10;
}
