//! Builds a job's spec from the command-line options, a spec file and the submitter's environment.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::{Args, ValueEnum};
use nix::sys::stat::{Mode, umask};

use super::container_options::ContainerArgs;
use super::queue_options::QueueOptions;
use super::submitted::own_command_line;
use jobfence_runtime::launch;
use jobfence_types::config::read_text;
use jobfence_types::{
    Bytes, Constraint, CpuSet, CpuShare, GpuRequest, Gres, JobChange, Level, MailType, OsText,
    Span, Spec, TimeLimit, Umask, Warning, check_no_directives, document,
};

/// These describe the submitter's own login, and would mislead another user's job.
const LOGIN_VARIABLES: [&str; 8] = [
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "MAIL",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "SSH_AUTH_SOCK",
];

#[derive(Args)]
pub struct JobOptions {
    /// The program and its arguments, after --
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,

    /// Memory limit, such as 64M or 1.5G; a bare number is MiB, and 0 is all
    /// [default: the node's memory in proportion to the CPUs]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help_heading = "Limits")]
    mem: Option<Bytes>,
    /// Memory limit for each CPU
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    mem_per_cpu: Option<Bytes>,
    /// Swap on top of the memory limit [default: none]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    swap: Option<Bytes>,
    /// Kill the whole job at its first out-of-memory kill
    #[arg(long, help_heading = "Limits")]
    oom_kill_job: bool,
    /// CPUs for this job alone, rounded up to whole cores [default: 1; without a daemon, no limit]
    #[arg(short, long, value_name = "N", allow_hyphen_values = true, help_heading = "Limits")]
    cpus_per_task: Option<u32>,
    /// These CPUs for this job alone, such as 0-3,8
    #[arg(long, value_name = "LIST", help_heading = "Limits")]
    cpu_list: Option<CpuSet>,
    /// A quota, such as 0.5, on the cores that no job has for itself
    #[arg(long, value_name = "SHARE", allow_hyphen_values = true, help_heading = "Limits")]
    cpus: Option<CpuShare>,
    /// Every core of the node
    #[arg(long, help_heading = "Limits")]
    exclusive: bool,
    /// Whole GPUs or MIG slices for this job alone, as in 2, a100:1 or 1g.10gb:1
    #[arg(short = 'G', long, value_name = "[TYPE:]N", help_heading = "Limits")]
    gpus: Option<GpuRequest>,
    /// The same or a share of one GPU, as in gpu:a100:2, gpu:1g.10gb:1, mps:25 (percent) or shard:2
    #[arg(long, value_name = "NAME[:TYPE][:N]", help_heading = "Limits")]
    gres: Option<Gres>,
    /// These cards or lasting slices, by number or UUID
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Limits")]
    gpu_list: Vec<String>,
    /// This much GPU memory and no more: a MIG slice if the node has room for one, else a share
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    gpu_mem: Option<Bytes>,
    /// The weakest acceptable enforcement level for a share: watched, kernel or hardware
    #[arg(long, value_name = "LEVEL", value_parser = parse_level, help_heading = "Limits")]
    gpu_isolation: Option<Level>,
    /// Run a share without MPS, under which dynamic parallelism does not work
    #[arg(long, help_heading = "Limits")]
    no_mps: bool,
    /// Most processes and threads at one time [default: 1024 for each CPU]
    #[arg(long, value_name = "N", allow_hyphen_values = true, help_heading = "Limits")]
    pids: Option<u32>,
    /// Give the job its own /tmp and /var/tmp on disk, with this much room
    /// [default: the host's, and a $TMPDIR of its own]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help_heading = "Limits")]
    tmp: Option<Bytes>,
    /// Get a free port that no other job has, as $JOBFENCE_PORT and $MASTER_PORT
    #[arg(long, help_heading = "Limits")]
    port: bool,
    /// This many of them, as $JOBFENCE_PORTS
    #[arg(long, value_name = "N", help_heading = "Limits")]
    ports: Option<u32>,
    /// Let the job see and signal only its own processes
    #[arg(long, help_heading = "Limits")]
    isolate_pids: bool,
    /// Let the job signal and trace your processes outside it
    #[arg(long)]
    share_signals: bool,
    /// Most bytes read in a second, on each disk
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    io_read_bps: Option<Bytes>,
    /// Most bytes written in a second, on each disk
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    io_write_bps: Option<Bytes>,
    /// Most reads in a second, on each disk
    #[arg(long, value_name = "N", help_heading = "Limits")]
    io_read_iops: Option<u32>,
    /// Most writes in a second, on each disk
    #[arg(long, value_name = "N", help_heading = "Limits")]
    io_write_iops: Option<u32>,

    /// Time limit: 90s, 2h30m, M:S, H:M:S or D-H:M:S; a bare number is minutes [default: none]
    #[arg(short, long, allow_hyphen_values = true, help_heading = "Time")]
    time: Option<TimeLimit>,
    /// Warn before the time limit, preemption or idle reclaim, as in USR1@30; B: aims at a script's shell
    #[arg(long, value_name = "[B:]SIGNAL[@SECONDS]", help_heading = "Time")]
    signal: Option<Warning>,
    /// The grace between SIGTERM and SIGKILL; a bare number is seconds [default: 30s]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = "Time")]
    kill_wait: Option<Span>,

    /// Read the job from a JSON or TOML file (- is stdin); options override it
    #[arg(long, value_name = "FILE", help_heading = "Job")]
    spec: Option<PathBuf>,
    /// Run a copy of this script, taken now; the command becomes its arguments
    #[arg(long, value_name = "FILE", help_heading = "Job")]
    script: Option<PathBuf>,
    /// [default: the program's name]
    #[arg(short = 'J', long, visible_alias = "name", value_name = "NAME", help_heading = "Job")]
    job_name: Option<String>,
    /// Run as this user (root only)
    #[arg(long, help_heading = "Job")]
    user: Option<String>,
    /// Working directory [default: the present one]
    #[arg(short = 'D', long, value_name = "DIR", help_heading = "Job")]
    chdir: Option<PathBuf>,
    /// Variables to pass on: ALL, NONE, or a list such as ALL,A=1 or PATH,B
    #[arg(long, value_name = "LIST", default_value = "ALL", help_heading = "Job")]
    export: String,
    /// Set a variable; may be repeated
    #[arg(long, value_name = "NAME=VALUE", help_heading = "Job")]
    env: Vec<String>,
    /// Read stdin from this file
    #[arg(short, long, value_name = "FILE", help_heading = "Job")]
    input: Option<OsString>,
    /// Write output here; %j is the id, %x the name, %u the user [submit's default: jobfence-%j.out]
    #[arg(short, long, value_name = "FILE", help_heading = "Job")]
    output: Option<OsString>,
    /// Write stderr here [default: with the output]
    #[arg(short, long, value_name = "FILE", help_heading = "Job")]
    error: Option<OsString>,
    /// What to do with output files that exist [default: truncate, but append when the job runs
    /// again or its array shares them]
    #[arg(long, value_name = "MODE", ignore_case = true, help_heading = "Job")]
    open_mode: Option<OpenMode>,
    /// Queue a submitted job again if the node fails under it, as in a reboot
    #[arg(long, overrides_with = "no_requeue", help_heading = "Job")]
    requeue: bool,
    /// Never queue the job again, not even held after a failed Prolog
    #[arg(long, help_heading = "Job")]
    no_requeue: bool,
    /// Which endings the site's notify hook should report: END, FAIL, TIME_LIMIT or ALL
    #[arg(long, value_name = "LIST", help_heading = "Job")]
    mail_type: Option<MailType>,
    /// Whom to notify [default: the job's user]
    #[arg(long, value_name = "ADDRESS", help_heading = "Job")]
    mail_user: Option<String>,

    #[command(flatten)]
    queue: QueueOptions,
    /// Cancel it once its dependency can never be met
    #[arg(long, help_heading = "Queue")]
    kill_on_invalid_dep: bool,
    /// Start it now, or refuse it
    #[arg(long, help_heading = "Queue")]
    now: bool,
    /// Refuse it unless the node has these features, as in a100&nvlink
    #[arg(short = 'C', long, value_name = "FEATURES", help_heading = "Queue")]
    constraint: Option<Constraint>,

    #[command(flatten)]
    container: ContainerArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OpenMode {
    Append,
    Truncate,
}

impl JobOptions {
    pub fn into_spec(self) -> anyhow::Result<Spec> {
        let mut spec = self.spec.as_deref().map(read_spec).transpose()?.unwrap_or_default();
        // An option replaces the file's whole choice of memory, CPUs or GPUs.
        if self.mem.is_some() || self.mem_per_cpu.is_some() {
            (spec.mem, spec.mem_per_cpu) = (self.mem, self.mem_per_cpu);
        }
        if self.cpus_per_task.is_some()
            || self.cpu_list.is_some()
            || self.cpus.is_some()
            || self.exclusive
        {
            (spec.cpus_per_task, spec.cpu_list, spec.cpus, spec.exclusive) =
                (self.cpus_per_task, self.cpu_list, self.cpus, self.exclusive);
        }
        if self.gpus.is_some()
            || self.gres.is_some()
            || self.gpu_mem.is_some()
            || !self.gpu_list.is_empty()
        {
            spec.gpu_list = self.gpu_list;
            (spec.gpus, spec.gres, spec.gpu_mem) = (self.gpus, self.gres, self.gpu_mem);
        }
        let first_word = self.command.first().and_then(|word| word.to_str());
        ensure!(
            !(self.port
                && self.script.is_none()
                && first_word.is_some_and(|word| word.parse::<u16>().is_ok())),
            "--port takes no number: the node chooses one, and gives it as $JOBFENCE_PORT"
        );
        if !self.command.is_empty() {
            spec.command = self.command.into_iter().map(OsText).collect();
        }
        if let Some(path) = &self.script {
            spec.script = Some(read_text(path).with_context(|| path.display().to_string())?.into());
            spec.name = spec.name.or(Some(jobfence_types::program_name(&[path.into()])));
        }
        check_no_directives(&spec)?;
        spec.user = self.user.or(spec.user);
        let chdir = absolute(
            self.chdir
                .as_deref()
                .or(spec.chdir.as_ref().map(OsText::as_path))
                .unwrap_or(Path::new(".")),
        )?;

        let mut env = exported(&self.export, spec.user.is_some())?;
        // Replace `PWD` only on a chdir: it may name the current directory by a symlink, which a program may rely on.
        if self.chdir.is_some() || spec.chdir.is_some() {
            env.entry("PWD".to_owned()).and_modify(|pwd| *pwd = chdir.clone());
        }
        // Skipped if the current directory has been removed, which is fine if the job runs in another.
        env.extend(
            std::env::current_dir().ok().map(|here| ("SLURM_SUBMIT_DIR".to_owned(), here.into())),
        );
        env.append(&mut spec.env);
        for setting in &self.env {
            let (name, value) = setting
                .split_once('=')
                .with_context(|| format!("--env: {setting:?} has no value; write NAME=VALUE"))?;
            env.insert(name.to_owned(), value.into());
        }
        let spec = Spec {
            name: self.job_name.or(spec.name),
            submit_line: own_command_line(),
            container: self.container.apply(spec.container, &mut env)?,
            ports: self.ports.or(self.port.then_some(1)).or(spec.ports),
            constraint: self.constraint.or(spec.constraint),
            env,
            chdir: Some(chdir),
            input: self.input.map(OsText).or(spec.input),
            output: self.output.map(OsText).or(spec.output),
            error: self.error.map(OsText).or(spec.error),
            append: self.open_mode.map_or(spec.append, |mode| mode == OpenMode::Append),
            truncate: self.open_mode.map_or(spec.truncate, |mode| mode == OpenMode::Truncate),
            umask: spec.umask.or_else(|| Some(own_umask())),
            rlimits: launch::own_soft_limits()?.into_iter().chain(spec.rlimits).collect(),
            tmp: self.tmp.or(spec.tmp),
            isolate_pids: self.isolate_pids || spec.isolate_pids,
            share_signals: self.share_signals || spec.share_signals,
            requeue: (self.requeue || self.no_requeue).then_some(self.requeue).or(spec.requeue),
            mail_type: self.mail_type.or(spec.mail_type),
            mail_user: self.mail_user.or(spec.mail_user),
            swap: self.swap.or(spec.swap),
            oom_kill_job: self.oom_kill_job || spec.oom_kill_job,
            no_mps: self.no_mps || spec.no_mps,
            gpu_isolation: self.gpu_isolation.or(spec.gpu_isolation),
            pids: self.pids.or(spec.pids),
            io_read_bps: self.io_read_bps.or(spec.io_read_bps),
            io_write_bps: self.io_write_bps.or(spec.io_write_bps),
            io_read_iops: self.io_read_iops.or(spec.io_read_iops),
            io_write_iops: self.io_write_iops.or(spec.io_write_iops),
            time: self.time.or(spec.time),
            signal: self.signal.or(spec.signal),
            kill_wait: self.kill_wait.or(spec.kill_wait),
            kill_on_invalid_dep: self.kill_on_invalid_dep || spec.kill_on_invalid_dep,
            now: self.now || spec.now,
            ..spec
        };
        Ok(JobChange::from(self.queue).apply_to(spec))
    }
}

fn parse_level(text: &str) -> serde_json::Result<Level> {
    serde_json::from_value(text.to_lowercase().into())
}

fn read_spec(path: &Path) -> anyhow::Result<Spec> {
    read_text(path)
        .and_then(|text| Ok(document::from_file(path, &text)?))
        .with_context(|| path.display().to_string())
}

pub fn absolute(directory: &Path) -> anyhow::Result<OsText> {
    let path = std::path::absolute(directory)
        .with_context(|| format!("chdir: cannot resolve {directory:?}"))?;
    Ok(path.into())
}

/// Slurm's `--export`, applied left to right.
fn exported(list: &str, for_another_user: bool) -> anyhow::Result<BTreeMap<String, OsText>> {
    let mut env = BTreeMap::new();
    for item in list.split(',').filter(|item| !item.is_empty()) {
        match item.split_once('=') {
            Some((name, value)) => env.extend([(name.to_owned(), value.into())]),
            None if item.eq_ignore_ascii_case("ALL") => {
                let is_passed = |name: &str| !(for_another_user && LOGIN_VARIABLES.contains(&name));
                env.extend(own_variables().into_iter().filter(|(name, _)| is_passed(name)));
            }
            None if item.eq_ignore_ascii_case("NONE") => {}
            None => match std::env::var_os(item) {
                Some(value) => env.extend([(item.to_owned(), OsText(value))]),
                None => bail!(
                    "--export: the variable {item:?} is not set; set it, or write {item}=VALUE"
                ),
            },
        }
    }
    Ok(env)
}

pub fn own_variables() -> launch::Environment {
    let named = |(name, value): (OsString, OsString)| match name.into_string() {
        Ok(name) if !name.contains('=') => Some((name, OsText(value))),
        odd => {
            super::say(format!(
                "the variable {odd:?} is not passed on, since its name is not plain text"
            ));
            None
        }
    };
    std::env::vars_os().filter_map(named).collect()
}

pub fn own_umask() -> Umask {
    // The only way to read the umask is to set it.
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    Umask(mask.bits())
}
