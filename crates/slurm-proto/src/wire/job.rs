//! Messages between slurmctld and the node about a job.

use super::codec::{Bare, Malformed, Rest, Runs, Short, Text, Wire, record};
use super::credential::{Credential, GresSummary, StepName};
use super::node::Resource;
use super::numbers::NONE;

record! {
    X11 { flags: u16, host: Text, port: u16, cookie: Text, target: Text, target_port: u16 }

    PrologLaunch {
        gres: Short<GresSummary>, job: u32, leader: u32, uid: u32, gid: u32,
        unused: Text, nodes: Text, directory: Text, x11: X11, plugin_env: Vec<Text>,
        credential: Credential, for_step_manager: u8, rest: Rest,
    }

    PrologComplete { job: u32, node: Text, code: u32 }

    BatchLaunch {
        job: u32, leader: u32, groups: Vec<u32>, partition: Text, task_count: u32,
        /// MiB per node, or per CPU if the top bit is set. This is the request, not the enforced limit.
        requested_memory: u64,
        open_mode: u8, overcommit: u8, array_job: u32, array_task: u32, sampling: Text, container: Text,
        cpu_bind_flags: u16, cpus_per_task: u16, restarts: u16, reserved_cores: u16,
        cpus: Runs<u16>, cpu_bind: Text, nodes: Text, script: Text, directory: Text,
        stderr: Text, stdin: Text, stdout: Text,
        argument_count: u32, arguments: Vec<Text>, plugin_env: Vec<Text>, env_count: u32, env: Vec<Text>,
        memory: u64, credential_version: u16, credential: Credential,
        account: Text, qos: Text, reservation: Text, profile: u32,
        tres_bind: Text, tres_frequency: Text, frequency: Bare<u32> [3], oom_kills_step: u8,
    }

    BatchComplete { accounting: Option<Accounting>, job: u32, status: u32, code: u32, uid: u32, node: Text }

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
        gres: Short<GresSummary>, step: StepName, leader: u32, state: u32, uid: u32, gid: u32,
        nodes: Text, plugin_env: Vec<Text>, start: i64, sent: i64, directory: Text,
    }

    EpilogComplete { job: u32, code: u32, node: Text }

    SignalStep { step: StepName, flags: u16, signal: u16 }

    Suspend { job: u32, resumes: u16 }

    Notify { step: StepName, text: Text }

    Requeue { job: u32, name: Text, flags: u32 }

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
    pub fn after_failed_launch(job: u32) -> Self {
        Self { job, name: Text::default(), flags: 0x100 }
    }
}

impl Cancel {
    /// A request that cancels this job only, and not the rest of its array.
    pub fn of(job: u32) -> Self {
        Self {
            step: StepName::new(job, NONE),
            job: job.to_string().into(),
            sibling: Text::default(),
            signal: 9,
            flags: 0x2,
        }
    }
}
