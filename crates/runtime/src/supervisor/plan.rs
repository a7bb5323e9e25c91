//! The plan: all the input that a supervisor gets at startup. The same binary writes it, so it has no version.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use jiff::Timestamp;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::fence::{FencePlan, TermOrder};
use crate::hooks::{self, JobFacts};
use crate::launch::{self, Account, Command, Environment, Redirects, Terminal};
use jobfence_sys as sys;
use jobfence_types::config::{self, Config};
use jobfence_types::{
    Allocation, ArrayTask, ContainerOptions, CpuRequest, CpuSet, HookPlugins, Invalid, JobId,
    Level, OsText, OutputNames, QueueAttributes, Ranks, Report, Request, Rlimit, Span, Spec, State,
    Umask, Verdict, Warning, check_path,
};

pub const ROLE: &CStr = c"supervise";

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub report: Report,
    pub fence: FencePlan,
    pub(super) run: Run,
    /// If set, the job is not run but cleaned up after a lost supervisor. The string is the reason to report.
    pub(super) cleanup: Option<String>,
    pub(super) has_daemon: bool,
}

/// What the node's configuration says about every job.
#[derive(Serialize, Deserialize)]
pub struct Rules {
    pub gpu: config::Gpu,
    #[serde(with = "with_site")]
    pub hooks: config::Hooks,
    pub socket: PathBuf,
    pub unkillable_after: Span,
    pub max_signal_lead: Span,
    pub idle: config::Idle,
    pub signals_children: bool,
    /// The node's CPU count. Unset if jobs may use all of the host's CPUs.
    pub node_cpus: Option<u32>,
    pub makes_disk_directory: bool,
}

/// `Hooks` is read from the configuration file, where `site` is no key, so a plan carries that beside it.
mod with_site {
    use super::config::Hooks;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(hooks: &Hooks, out: S) -> Result<S::Ok, S::Error> {
        (hooks, &hooks.site).serialize(out)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Hooks, D::Error> {
        Deserialize::deserialize(input).map(|(hooks, site)| Hooks { site, ..hooks })
    }
}

impl Rules {
    pub fn new(config: &Config, gpu: config::Gpu, job: &Report) -> Self {
        let own =
            config.queue.partitions.get(&job.queue.partition).and_then(|found| found.idle_after);
        Self {
            idle: config::Idle { after: own.unwrap_or(config.idle.after), ..config.idle.clone() },
            gpu,
            hooks: config.hooks.clone(),
            socket: config.socket.clone(),
            unkillable_after: config.jobs.unkillable_after,
            max_signal_lead: config.jobs.max_signal_lead,
            signals_children: config.jobs.signals_children,
            node_cpus: config.node.cpus.as_ref().map(CpuSet::count),
            makes_disk_directory: config.isolation.makes_disk_directory,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    /// The main step's command, and the defaults of every other step's.
    pub(super) command: Command,
    /// Whether the job runs `command` and ends with it. If not, it lasts until its controller releases it.
    pub(super) has_main_step: bool,
    pub(super) ranks: Option<Ranks>,
    pub(super) container: Option<ContainerOptions>,
    pub(super) term_order: TermOrder,
    pub(super) handling: Handling,
    /// Whether the job's log is told why it ended, in Slurm's words.
    pub(super) logs_ending: bool,
    /// Whether its commands talk to the daemon, whose socket a private `/tmp` must then not hide.
    pub(super) needs_socket: bool,
    pub(super) warning: Option<Warning>,
    /// Whether the main step only starts the others, as a batch script or `salloc`'s shell does.
    pub(super) is_main_a_shell: bool,
    pub(super) kill_wait: Span,
    pub(super) rules: Rules,
    pub(super) prolog_env: Environment,
    pub(super) attached: bool,
    pub(super) terminal: Option<Terminal>,
}

/// A spec that the node has accepted, with the account that the job runs as. It is journalled, so a new field
/// needs a serde default.
#[derive(Clone, Serialize, Deserialize)]
pub struct Admitted {
    pub spec: Spec,
    pub account: Account,
    pub kill_wait: Span,
    /// Variables that the controller adds for the Prolog and the Epilog.
    #[serde(default)]
    pub hook_variables: Environment,
    /// Whether the controller assigns the job's IMEX channel.
    #[serde(default)]
    pub has_own_imex_channel: bool,
    #[serde(default)]
    pub handling: Handling,
    #[serde(default)]
    pub hook_plugins: HookPlugins,
    /// For a job that borrows its cgroups: the directory that its containers have as MPS's.
    #[serde(default)]
    pub mps_directory: Option<PathBuf>,
    /// Set by the journal, some time after the job's end. The job can then not run again.
    #[serde(default)]
    pub is_environment_erased: bool,
    /// Set only in the journal, where a changed task leaves its environment and script to its array.
    #[serde(default)]
    pub has_array_inputs: bool,
}

/// How a job is treated, where controllers differ. The default is as for a command from a shell.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Handling {
    /// Whether SIGTERM goes to each task alone, and not to the programs that a shell runs.
    pub terms_only_tasks: bool,
    /// Whether SIGCONT goes before the SIGTERM that ends a job or a step.
    pub continues_before_term: bool,
    /// Whether a job over a sampled memory limit loses its largest process, and not all of them.
    pub loses_largest_process: bool,
    /// Whether a command starts in `/tmp` if its directory is missing, is looked for in that directory too, and
    /// exits with the errno if it cannot be executed.
    pub is_launch_lenient: bool,
    /// Whether a script is run from a file in a private directory, and not from a descriptor.
    pub has_script_file: bool,
    /// Whether the site's rule for idle jobs leaves it alone.
    pub may_idle: bool,
    /// Whether the controller may give the job's CPUs to other jobs too.
    pub shares_cpus: bool,
}

impl Admitted {
    pub fn new(spec: Spec, account: Account, default_kill_wait: Span) -> Self {
        let kill_wait = spec.kill_wait.unwrap_or(default_kill_wait);
        Self {
            spec,
            account,
            kill_wait,
            hook_variables: Environment::new(),
            has_own_imex_channel: false,
            handling: Handling::default(),
            hook_plugins: HookPlugins::default(),
            mps_directory: None,
            is_environment_erased: false,
            has_array_inputs: false,
        }
    }

    /// The job's report before it starts.
    pub fn first_report(
        &self,
        id: JobId,
        requested: Request,
        array: Option<ArrayTask>,
    ) -> Result<Report, Invalid> {
        let report = self.report_without_notes(id, requested, array)?;
        let mut report = Report { notes: self.spec.warnings(), ..report };
        // A foreground command prints the first report's notes, and nearly every job would have one of these.
        if !self.spec.attach {
            self.note_cut_rlimits(&mut report);
        }
        Ok(report)
    }

    /// For each of an array's tasks, whose notes are all the same and are costly to find.
    pub fn report_without_notes(
        &self,
        id: JobId,
        requested: Request,
        array: Option<ArrayTask>,
    ) -> Result<Report, Invalid> {
        let (spec, account) = (&self.spec, &self.account);
        let report = Report {
            requeue: if spec.attach { Some(false) } else { spec.requeue },
            queue: QueueAttributes { array, ..QueueAttributes::of(spec) },
            chdir: Some(self.chdir().clone()),
            script_path: spec.script_path.clone(),
            mail_type: spec.mail_type.clone(),
            mail_user: spec.mail_user.clone(),
            ..Report::new(id, spec.display_name(), account.name.clone(), account.uid, requested)
        };
        let node = &hooks::node_name();
        let resolve = |pattern: &OsText| -> OsText {
            self.chdir()
                .as_path()
                .join(OutputNames::of(&report, node).expand(pattern).as_path())
                .into()
        };
        let prefix = if spec.slurm_style { "slurm" } else { "jobfence" };
        let number = if array.is_some() { "%A_%a" } else { "%j" };
        let default = (!spec.attach).then(|| OsText::from(format!("{prefix}-{number}.out")));
        let output = spec.output.as_ref().or(default.as_ref()).map(resolve);
        let error = spec.error.as_ref().map(resolve).or(output.clone());
        // Check the paths after expansion, which can make a short pattern too long.
        for (field, path) in [("output", &output), ("error", &error)] {
            path.iter().try_for_each(|path| check_path(field, path))?;
        }
        let report = Report { output, error, ..report };
        Ok(if spec.hold { report.into_held() } else { report })
    }

    fn note_cut_rlimits(&self, report: &mut Report) {
        for (limit, soft) in &self.spec.rlimits {
            if let Some(hard) =
                launch::hard_limit(*limit).filter(|hard| soft.is_none_or(|soft| soft > *hard))
            {
                let limit = format!("{limit:?}").to_lowercase();
                report.note(format!(
                    "the {limit} limit is cut to {hard}, which is the daemon's hard limit"
                ));
            }
        }
    }

    /// What the controller chose, with what the spec asks for.
    fn handling(&self) -> Handling {
        let (chosen, asked) = (self.handling, self.spec.slurm_style);
        Handling {
            loses_largest_process: chosen.loses_largest_process || asked,
            is_launch_lenient: chosen.is_launch_lenient || asked,
            // A container cannot reach a descriptor of its runtime.
            has_script_file: chosen.has_script_file || asked || self.spec.container.is_some(),
            ..chosen
        }
    }

    fn chdir(&self) -> &OsText {
        self.spec.chdir.as_ref().unwrap_or(&self.account.home)
    }

    /// The plan that runs the job. Its report says RUNNING, unless a Prolog comes first.
    pub fn into_plan(
        self,
        mut report: Report,
        mut fence: FencePlan,
        terminal: Option<Terminal>,
        has_daemon: bool,
        rules: Rules,
    ) -> io::Result<Plan> {
        self.note_cut_rlimits(&mut report);
        let gpu = &rules.gpu;
        if fence.request.borrows_cgroups {
            fence.plan_borrowing(self.mps_directory.clone());
        }
        fence.isolation.signals &= !self.spec.share_signals;
        if fence.isolation.signals
            && let Some(gap) = sys::SignalScope::unsupported_reason()
        {
            fence.isolation.signals = false;
            if !fence.request.isolate_pids {
                report.note(format!("the job can signal its user's other processes, since {gap}"));
            }
        }
        fence.kill_all_on_oom = self.spec.oom_kill_job;
        fence.wants_spool = self.handling().has_script_file;
        report.verdict = if !rules.hooks.has_prolog() && self.hook_plugins.prolog.is_empty() {
            Verdict::ongoing(State::Running, "the job is running")
        } else {
            Verdict::ongoing(State::Pending, "the job has its resources, and its Prolog is running")
        };
        report.started_at = Some(Timestamp::now());
        report.enforcement = fence.enforcement();
        if let Some(level) = fence.share_level() {
            report.enforcement.gpu = level;
            if gpu.mps && fence.mps.is_none() && !self.spec.no_mps {
                report.note(format!(
                    "the share has no MPS daemon, since the node lacks {}",
                    gpu.mps_control.display()
                ));
            }
        } else if has_daemon && !fence.gpus.is_empty() {
            // Only a daemon's allocator keeps other jobs off the card.
            report.enforcement.gpu = Level::Hardware;
        }
        report.allocation = Some(Allocation {
            cpus: fence.cpus.clone().map_or_else(|| sys::affinity(Pid::this()), Ok)?,
            exclusive: has_daemon
                && !self.handling.shares_cpus
                && !matches!(fence.request.cpu, CpuRequest::Share { .. }),
            gpus: fence.gpus.clone(),
            slices: fence.slices.clone(),
            mps: fence.mps.is_some(),
            gpu_memory_bytes: fence.gpu_memory().map(|bytes| bytes.0),
            cgroup: fence.cgroup_path().map(OsText::from),
        });
        let mut run = Run { terminal, ..self.into_run(&report, has_daemon, rules) };
        run.command.script_path = fence.script_path();
        Ok(Plan { report, fence, run, cleanup: None, has_daemon })
    }

    /// The plan that cleans up after a lost supervisor. A report that has ended keeps its verdict.
    pub fn into_cleanup(
        self,
        report: Report,
        fence: FencePlan,
        rules: Rules,
        reason: &str,
    ) -> Plan {
        let run = Run { attached: false, ..self.into_run(&report, true, rules) };
        Plan { report, fence, run, cleanup: Some(reason.to_owned()), has_daemon: true }
    }

    fn into_run(self, report: &Report, has_daemon: bool, mut rules: Rules) -> Run {
        let (mut env, chdir) = (self.account.environment(), self.chdir().clone());
        if self.spec.slurm_style || self.spec.login {
            env.clear();
        }
        env.extend(self.spec.env.clone());
        let facts = JobFacts { report, spec: &self.spec, gid: self.account.gid, chdir: &chdir };
        // A job without a daemon that runs inside a real Slurm job keeps that job's variables.
        if has_daemon || !env.contains_key("SLURM_JOB_ID") {
            facts.describe_to_tasks(&mut env);
        }
        facts.describe_ports(&mut env);
        // This tells commands inside the job to wait for the daemon if it is down.
        if has_daemon {
            env.insert("JOBFENCE_SOCKET".to_owned(), (&rules.socket).into());
        }
        let handling = self.handling();
        let mut prolog_env = facts.for_prolog(&rules.socket);
        let Self { spec, account, kill_wait, hook_variables, hook_plugins, .. } = self;
        rules.hooks.site.plugins = hook_plugins;
        // Use the controller's values here too, so that steps which `exec` adds to an assigned job see them.
        env.iter_mut().for_each(|(name, value)| {
            hook_variables.get(name).into_iter().for_each(|given| value.clone_from(given))
        });
        prolog_env.extend(hook_variables);
        let is_main_a_shell = spec.script.is_some() || (spec.slurm_style && spec.ranks.is_none());
        let append = spec.appends(report.attempt);
        let resident =
            spec.slurm_style.then_some((Rlimit::Rss, Some(report.requested.memory_bytes.0)));
        let command = Command {
            logs_in: spec.login,
            argv: spec.command,
            script: spec.script,
            script_path: None,
            is_lenient: handling.is_launch_lenient,
            env,
            chdir,
            assume_account: nix::unistd::geteuid().is_root() && (has_daemon || spec.user.is_some()),
            account,
            umask: spec.umask.unwrap_or(Umask(0o022)),
            rlimits: spec.rlimits.into_iter().chain(resident).collect(),
            hard_rlimits: Default::default(),
            memory_policy: None,
            redirects: Redirects {
                input: spec.input,
                output: report.output.clone(),
                error: report.error.clone(),
                append,
            },
        };
        rules.idle.after.0.take_if(|_| handling.may_idle);
        Run {
            has_main_step: !command.argv.is_empty() || command.script.is_some(),
            command,
            ranks: spec.ranks,
            container: spec.container,
            term_order: match (handling.terms_only_tasks, rules.signals_children) {
                (_, true) => TermOrder::Everyone,
                (true, _) => TermOrder::Tasks,
                _ => TermOrder::Programs,
            },
            handling,
            logs_ending: spec.slurm_style && !spec.attach,
            needs_socket: spec.slurm_style,
            warning: spec.signal,
            is_main_a_shell,
            kill_wait,
            rules,
            prolog_env,
            attached: spec.attach,
            terminal: None,
        }
    }
}

impl Plan {
    /// A cleanup plan for a job without a daemon. The client stays attached, to receive the final report.
    pub fn into_cleanup(self, reason: &str) -> Self {
        Self { cleanup: Some(reason.to_owned()), ..self }
    }

    /// Starts a supervisor. `descriptors` are the listener and the outcome file, if there is a
    /// daemon, and then the client's connection, if the job has one.
    pub fn spawn(&self, cgroup: Option<BorrowedFd>, descriptors: &[BorrowedFd]) -> io::Result<Pid> {
        let file = self.to_file()?;
        sys::spawn_role(ROLE, cgroup, &[&[file.as_fd()], descriptors].concat())
    }

    pub(super) fn to_file(&self) -> io::Result<File> {
        sys::memory_file(&serde_json::to_vec(self)?)
    }

    pub(super) fn read(file: File) -> io::Result<Self> {
        Ok(serde_json::from_slice(io::read_to_string(file)?.as_bytes())?)
    }
}
