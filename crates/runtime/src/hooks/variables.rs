//! Builds the `SLURM_*` and other variables for jobs and hooks. A root hook gets these and nothing else.

use std::path::Path;

use crate::launch::{Environment, Variable, set_variables, text};
use jobfence_types::config::Config;
use jobfence_types::{Cause, OsText, Report, Spec, State, Verdict};

pub(super) const CONTEXT: &str = "SLURM_SCRIPT_CONTEXT";
/// Variables that may be inherited from a Slurm job in which the submitter ran, and do not describe this job.
const FOREIGN_PREFIXES: [&str; 6] =
    ["SLURM_ARRAY_", "SLURM_STEP", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPU_BIND", CONTEXT];

/// The host's name, without its domain.
pub fn node_name() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    host.to_string_lossy().split('.').next().unwrap_or_default().to_owned()
}

/// A job that has been placed.
pub struct JobFacts<'a> {
    pub report: &'a Report,
    pub spec: &'a Spec,
    pub gid: u32,
    pub chdir: &'a OsText,
}

impl JobFacts<'_> {
    fn cpu_count(&self) -> u32 {
        self.report
            .allocation
            .as_ref()
            .map_or(1, |got| got.cpus_of(&self.report.requested).cpus_needed())
    }

    /// A comma-separated list with one item for each of the job's GPUs. `None` if it has no GPUs.
    fn gpus(&self, word: fn(&jobfence_types::Gpu) -> String) -> Option<OsText> {
        let words: Vec<String> =
            self.report.allocation.iter().flat_map(|got| &got.gpus).map(word).collect();
        text(words.join(",")).filter(|_| !words.is_empty())
    }

    fn common(&self) -> impl Iterator<Item = Variable> {
        const YEAR: f64 = 365.0 * 24.0 * 3600.0;
        let (job, node) = (self.report, node_name());
        let start = job.started_at.unwrap_or(job.submitted_at).as_second();
        let limit = jobfence_types::Span::coarse(job.requested.time_limit_seconds.unwrap_or(YEAR));
        identity(job).into_iter().chain([
            ("SLURM_JOB_GID", text(self.gid)),
            ("SLURM_JOB_NODELIST", text(&node)),
            ("SLURM_NODELIST", text(&node)),
            ("SLURM_JOB_NUM_NODES", text(1)),
            ("SLURM_JOB_CPUS_PER_NODE", text(self.cpu_count())),
            ("SLURM_JOB_PARTITION", text(&job.queue.partition)),
            ("SLURM_JOB_ACCOUNT", job.queue.account.as_ref().and_then(text)),
            ("SLURM_JOB_QOS", job.queue.qos.as_ref().and_then(text)),
            ("SLURM_JOB_LICENSES", job.queue.licenses.as_ref().and_then(text)),
            ("SLURM_CLUSTER_NAME", text("jobfence")),
            ("SLURM_JOB_START_TIME", text(start)),
            ("SLURM_JOB_END_TIME", text(start.saturating_add_unsigned(limit.0.as_secs()))),
            ("SLURM_JOB_GPUS", self.gpus(|gpu| gpu.host_number().to_string())),
        ])
    }

    /// Sets the job's variables in `env`, replacing those inherited from a job that submitted this one.
    pub fn describe_to_tasks(&self, env: &mut Environment) {
        let (job, spec) = (self.report, self.spec);
        if env.contains_key("SLURM_JOB_ID") {
            env.retain(|name, _| !FOREIGN_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
        }
        env.entry("SLURM_SUBMIT_DIR".to_owned()).or_insert_with(|| self.chdir.clone());
        let mib = |bytes: jobfence_types::Bytes| bytes.0.div_ceil(1 << 20);
        let gpu_count = job.requested.gpus.as_ref().map(|gpus| gpus.count);
        let fitting =
            spec.slurm_style.then(|| self.cpu_count() / spec.cpus_per_task.unwrap_or(1).max(1));
        // With `--overcommit`, the task count is only in this variable.
        let asked = env.get("SLURM_NTASKS").filter(|_| spec.slurm_style).cloned();
        let own = [
            ("SLURM_JOB_NAME", text(&job.name)),
            ("SLURM_NNODES", text(1)),
            ("SLURM_CPUS_ON_NODE", text(self.cpu_count())),
            (
                "SLURM_TASKS_PER_NODE",
                spec.ntasks.and_then(text).or(asked).or(text(fitting.unwrap_or(1))),
            ),
            ("SLURM_JOB_DEPENDENCY", job.queue.dependency.as_ref().and_then(text)),
            ("SLURM_SUBMIT_HOST", text(node_name())),
            ("SLURM_PROCID", text(0)),
            ("SLURM_LOCALID", text(0)),
            ("SLURM_NODEID", text(0)),
            ("SLURM_GTIDS", text(0)),
            ("SLURM_PRIO_PROCESS", text(0)),
            ("SLURM_CPUS_PER_TASK", spec.cpus_per_task.and_then(text)),
            ("SLURM_MEM_PER_NODE", spec.mem.and(text(mib(job.requested.memory_bytes)))),
            ("SLURM_MEM_PER_CPU", spec.mem_per_cpu.map(mib).and_then(text)),
            ("SLURM_GPUS", spec.gpus.as_ref().and_then(text)),
            ("SLURM_GPUS_ON_NODE", gpu_count.and_then(text)),
            ("SLURM_RESTART_COUNT", text(job.attempt - 1).filter(|_| job.attempt > 1)),
        ];
        set_variables(env, self.common().chain(own));
        if let Some(tasks) = spec.ntasks {
            set_variables(env, ["SLURM_NTASKS", "SLURM_NPROCS"].map(|name| (name, text(tasks))));
        }
        if !job.requested.assigned {
            self.add_framework_defaults(env);
        }
        if let Some((task, array)) = job.queue.array.zip(spec.array.as_ref()) {
            let own = [
                ("SLURM_ARRAY_JOB_ID", text(task.job)),
                ("SLURM_ARRAY_TASK_ID", text(task.index)),
                ("SLURM_ARRAY_TASK_COUNT", text(array.indices().len())),
                ("SLURM_ARRAY_TASK_MIN", text(array.least())),
                ("SLURM_ARRAY_TASK_MAX", text(array.greatest())),
                ("SLURM_ARRAY_TASK_STEP", text(array.step())),
            ];
            set_variables(env, own);
        }
        if spec.ranks.is_some() {
            set_variables(env, ["SLURM_STEP_ID", "SLURM_STEPID"].map(|name| (name, text(0))));
        }
        if !spec.attach {
            set_variables(env, [("ENVIRONMENT", text("BATCH")), ("HOSTNAME", text(node_name()))]);
        }
    }

    fn add_framework_defaults(&self, env: &mut Environment) {
        let (job, spec) = (self.report, self.spec);
        // Python holds back what it writes to a file, and loses that at SIGTERM.
        if job.output.is_some() {
            env.entry("PYTHONUNBUFFERED".to_owned()).or_insert_with(|| "1".into());
        }
        // Lightning handles the warning only where this is set, and then starts no process for a second GPU.
        let has_several_gpus = job.requested.gpus.as_ref().is_some_and(|gpus| gpus.count > 1);
        if spec.signal.is_some() && !(spec.attach || spec.slurm_style || has_several_gpus) {
            env.entry("SLURM_NTASKS".to_owned()).or_insert_with(|| "1".into());
        }
    }

    /// Sets the job's ports in `env`, in place of those of a job that submitted this one.
    pub fn describe_ports(&self, env: &mut Environment) {
        const MASTER_PORT: &str = "MASTER_PORT";
        let ports = Vec::from_iter(self.report.ports.iter().map(u16::to_string));
        if env.get(MASTER_PORT) == env.get("JOBFENCE_PORT") {
            env.remove(MASTER_PORT);
        }
        let first = ports.first().and_then(text);
        let own = [
            (MASTER_PORT, env.get(MASTER_PORT).cloned().or(first.clone())),
            ("JOBFENCE_PORTS", first.as_ref().and(text(ports.join(",")))),
            ("JOBFENCE_PORT", first),
        ];
        set_variables(env, own);
    }

    pub fn for_prolog(&self, socket: &Path) -> Environment {
        let (job, mut env) = (self.report, Environment::new());
        let is_exclusive = self.spec.exclusive;
        let threads = job
            .requested
            .gpu_share
            .map(|share| share.thread_percent)
            .filter(|percent| *percent < 100);
        let own = [
            (CONTEXT, text("prolog_slurmd")),
            ("SLURM_UID", text(job.uid)),
            ("SLURM_JOB_WORK_DIR", Some(self.chdir.clone())),
            ("SLURM_JOB_RESTART_COUNT", text(job.attempt.saturating_sub(1))),
            ("SLURM_JOB_OVERSUBSCRIBE", text(if is_exclusive { "NO" } else { "OK" })),
            ("SLURM_JOB_COMMENT", job.queue.comment.as_ref().and_then(text)),
            ("SLURM_JOB_NTASKS", job.queue.ntasks.and_then(text)),
            ("SLURM_JOB_STDIN", self.spec.input.clone().or(text("/dev/null"))),
            ("SLURM_JOB_STDOUT", job.output.clone()),
            ("SLURM_JOB_STDERR", job.error.clone()),
            // The Prolog runs outside the device filter, so use the host's GPU numbers.
            ("CUDA_VISIBLE_DEVICES", self.gpus(|gpu| gpu.host_number().to_string())),
            // By default, CUDA numbers the fastest GPU first.
            ("CUDA_DEVICE_ORDER", job.requested.gpus.as_ref().and(text("PCI_BUS_ID"))),
            ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", threads.and_then(text)),
            ("JOBFENCE_GPUS", self.gpus(|gpu| gpu.uuid.clone())),
            ("JOBFENCE_SOCKET", Some(socket.into())),
        ];
        set_variables(&mut env, self.common().chain(own));
        env
    }
}

fn identity(job: &Report) -> [Variable; 6] {
    [
        ("SLURM_JOB_ID", text(job.id)),
        ("SLURM_JOBID", text(job.id)),
        ("SLURM_JOB_UID", text(job.uid)),
        ("SLURM_JOB_USER", text(&job.user)),
        ("SLURMD_NODENAME", text(node_name())),
        ("JOBFENCE_JOB_ID", text(job.id)),
    ]
}

/// The exit code in the two forms that Slurm gives an Epilog: a wait status, and `exit:signal`.
fn exit_codes(verdict: &Verdict) -> (i32, String) {
    let signal = match (verdict.state, verdict.exit_code, verdict.signal) {
        (State::OutOfMemory, ..) => return (253, "0:125".to_owned()),
        (State::NodeFail, ..) => 1,
        (State::Timeout | State::Cancelled | State::Preempted, ..)
            if verdict.cause != Some(Cause::Interrupt) =>
        {
            0
        }
        (_, None, Some(signal)) => signal.0,
        (_, code, _) => {
            return (i32::from(code.unwrap_or(1)) << 8, format!("{}:0", code.unwrap_or(1)));
        }
    };
    (signal, format!("0:{signal}"))
}

fn ending(job: &Report) -> impl Iterator<Item = Variable> {
    let ((status, pair), usage) = (exit_codes(&job.verdict), &job.usage);
    let needed = usage.memory_needed().filter(|_| job.is_whole_run());
    let derived = job.steps.iter().skip(1).map(|step| exit_codes(&step.verdict).0).max();
    [
        ("SLURM_JOB_EXIT_CODE", text(status)),
        ("SLURM_JOB_EXIT_CODE2", text(pair)),
        ("SLURM_JOB_DERIVED_EC", text(derived.unwrap_or(0))),
        ("JOBFENCE_STATE", text(job.verdict.state)),
        ("JOBFENCE_REASON", text(&job.verdict.reason)),
        ("JOBFENCE_ELAPSED_SECONDS", text(usage.elapsed_seconds)),
        ("JOBFENCE_TIME_LIMIT_SECONDS", job.requested.time_limit_seconds.and_then(text)),
        ("JOBFENCE_CPU_SECONDS", text(usage.clocked_cpu_seconds())),
        ("JOBFENCE_CPUS", job.requested.cpu.share().and_then(text)),
        ("JOBFENCE_MEMORY_USED_BYTES", text(usage.held_peak().unwrap_or_default().0)),
        ("JOBFENCE_MEMORY_NEEDED_BYTES", needed.and_then(|needed| text(needed.0))),
        ("JOBFENCE_MEMORY_BYTES", text(job.requested.memory_bytes.0)),
    ]
    .into_iter()
}

/// Turns a Prolog's variables into the Epilog's.
pub fn describe_ending(env: &mut Environment, job: &Report) {
    let ended_at = job.ended_at.unwrap_or_else(jiff::Timestamp::now).as_second();
    let own = [(CONTEXT, text("epilog_slurmd")), ("SLURM_JOB_END_TIME", text(ended_at))];
    set_variables(env, ending(job).chain(own));
}

pub fn for_notify(job: &Report, config: &Config) -> Environment {
    let own = [
        ("SLURM_JOB_NAME", text(&job.name)),
        ("JOBFENCE_MAIL_TYPE", job.mail_type.as_ref().and_then(text)),
        ("JOBFENCE_MAIL_USER", job.mail_user.as_ref().and_then(text)),
    ];
    let mut env = Environment::new();
    set_variables(&mut env, identity(job).into_iter().chain(ending(job)).chain(own));
    env.extend(for_health_check(config));
    env
}

pub fn for_health_check(config: &Config) -> Environment {
    let own = [
        ("SLURMD_NODENAME", text(config.node.name.clone().unwrap_or_else(node_name))),
        ("JOBFENCE_SOCKET", Some((&config.socket).into())),
        ("SLURM_CONF", config.slurm.conf.as_ref().map(OsText::from)),
    ];
    let mut env = Environment::new();
    set_variables(&mut env, own);
    env
}
