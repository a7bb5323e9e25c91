//! Messages between slurmctld and the node about a job.

use super::codec::{Bare, List, Malformed, Rest, Runs, Short, Text, Wire, record};
use super::credential::{Credential, GresSummary, JobName, StepName, VersionedCredential};
use super::node::Resource;
use super::numbers::NONE;
use super::version::Version::{V43, V44};

record! {
    X11 { flags: u16, host: Text, port: u16, cookie: Text, target: Text, target_port: u16 }

    /// Asks `salloc` or `srun` to connect us to its X server.
    X11Tunnel { job: JobName, flags: u32, port: u16, target: Text }

    PrologLaunch {
        certificate: Text where V43.., old_gres: Short<GresSummary> where ..V43, gres: List<GresSummary> where V43..,
        job: u32 where ..V44, leader: u32, uid: u32, gid: u32,
        unused: Text where ..V43, nodes: Text, directory: Text, x11: X11, plugin_env: Vec<Text>,
        credential: Credential, for_step_manager: u8, rest: Rest,
    }

    PrologComplete { job: JobName, node: Text, code: u32 }

    BatchLaunch {
        job: u32 where ..V44, leader: u32, groups: Vec<u32>, partition: Text, task_count: u32,
        /// MiB per node, or per CPU if the top bit is set. This is the request, not the enforced limit.
        requested_memory: u64,
        open_mode: u8, overcommit: u8, array_job: u32, array_task: u32, sampling: Text, container: Text,
        cpu_bind_flags: u16, cpus_per_task: u16, restarts: u16, reserved_cores: u16,
        cpus: Runs<u16>, cpu_bind: Text, nodes: Text, script: Text, directory: Text,
        stderr: Text, stdin: Text, stdout: Text,
        argument_count: u32, arguments: Vec<Text>, plugin_env: Vec<Text>, env_count: u32, env: Vec<Text>,
        memory: u64, credential: VersionedCredential,
        account: Text, qos: Text, reservation: Text, profile: u32,
        tres_bind: Text, tres_frequency: Text, tres_per_task: Text where V43..,
        frequency: Bare<u32> [3], oom_kills_step: u8,
    }

    BatchComplete {
        accounting: Option<Accounting>, old_job: u32 where ..V44, status: u32, code: u32,
        job: StepName where V44.., uid: u32, node: Text,
    }

    /// Ends a job that still runs, with this wait status.
    JobComplete { job: JobName, status: u32 }

    Accounting {
        user_seconds: u64, user_microseconds: u32, system_seconds: u64, system_microseconds: u32,
        frequency: u32, energy: u64, ids: Vec<u32>,
        resource_count: u32, resources: Bare<Resource> [resource_count],
        inward: Figures, outward: Figures,
    }

    /// Each list has an item for each TRES id. `u64::MAX` means "not measured".
    Figures {
        most: Vec<u64>, most_node: Vec<u64>, most_task: Vec<u64>,
        least: Vec<u64>, least_node: Vec<u64>, least_task: Vec<u64>, total: Vec<u64>,
    }

    /// The body of the terminate, time limit, preempt and abort requests.
    EndJob {
        credential: Option<Credential>, reason: Text, highest_status: u32, status: u32,
        old_gres: Short<GresSummary> where ..V43, gres: List<GresSummary> where V43..,
        step: StepName, leader: u32, state: u32, uid: u32, gid: u32,
        nodes: Text, plugin_env: Vec<Text>, start: i64, sent: i64, directory: Text,
    }

    EpilogComplete { job: JobName, code: u32, node: Text }

    SignalStep { step: StepName, flags: u16, signal: u16 }

    Suspend { job: JobName, resumes: u16 }

    Notify { step: StepName, text: Text }

    Requeue { job: JobName, name: Text, flags: u32 }

    JobOfPid { job: JobName, code: u32 }

    MemoryUse { job: StepName, mib: u64 }

    MemoryChange { job: StepName, mib: u64, reports_to_slurmctld: u8 }

    MemoryChanged { job: StepName, node: Text, mib: u64, is_for_all_nodes: u8, code: u32 }

    Cancel { step: StepName, job: Text, sibling: Text, signal: u16, flags: u16 }
}

impl Accounting {
    /// Includes the TRES list, since `sstat` has no other way to learn what the ids mean.
    pub fn for_resources(resources: Vec<Resource>) -> Self {
        let (ids, resource_count) = (
            resources.iter().map(|resource| resource.id).collect(),
            u32::try_from(resources.len()).unwrap_or(NONE),
        );
        Self { ids, resource_count, resources: Bare(resources), ..Self::default() }
    }
}

impl Requeue {
    /// A request that requeues the job and also holds it.
    pub fn after_failed_launch(job: StepName) -> Self {
        Self { flags: 0x100, ..Self::of(job) }
    }

    pub fn of(job: StepName) -> Self {
        Self { job: JobName(job), ..Self::default() }
    }
}

impl Cancel {
    /// A request that cancels this job only, and not the rest of its array.
    pub fn of(job: StepName) -> Self {
        Self {
            job: job.job.to_string().into(),
            step: job,
            sibling: Text::default(),
            signal: 9,
            flags: 0x2,
        }
    }

    /// A request that kills one step on all of its nodes.
    pub fn of_step(step: StepName) -> Self {
        Self { step, signal: 9, ..Self::default() }
    }

    /// The same, after an OOM kill on one.
    pub fn after_oom_kill(step: StepName) -> Self {
        Self { flags: 0x40, ..Self::of_step(step) }
    }
}
