//! The clap definitions of the commands and their help.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use jiff::Timestamp;

use super::options::JobOptions;
use super::queue_options::ChangeOptions;
use super::slurm::{DateBias, Moment};
use jobfence_types::{Array, Bytes, Cursor, JobId, JobRef, Signal, Span, TimeLimit};

use super::target::Target;

use jobfence_types::config::Config;

const EXIT_STATUS: &str = "\
Exit status: the command's own, or
  124  TIMEOUT
  125  NODE_FAIL, or jobfence itself failed
  126  the command cannot be executed
  127  the command was not found
  137  OUT_OF_MEMORY, even if the command exited 0
  143  CANCELLED, if the command exited 0 or never started";

/// Runs jobs inside a cgroup v2 fence, and reports how they truly ended.
#[derive(Parser)]
#[command(
    name = "jobfence",
    version,
    max_term_width = 100,
    after_help = "\
Slurm's commands, each with its own --help:
  jobfence sbatch | srun | salloc | squeue | sacct | sstat | scancel | sinfo | scontrol

Examples:
  jobfence run --mem 64M --time 90s -- python3 train.py
  id=$(jobfence submit -c 4 --mem 8G -- ./simulate); jobfence logs -f $id; jobfence show $id
  jobfence doctor"
)]
pub struct Cli {
    #[command(flatten)]
    pub general: General,
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    /// `args` excludes the program name.
    pub fn read(args: &[OsString]) -> Self {
        /// Fast path: building the clap parser for every subcommand would be much of a short job's overhead.
        #[derive(Parser)]
        struct OnlyRun {
            #[command(flatten)]
            general: General,
            #[command(flatten)]
            run: RunArgs,
        }
        match args
            .first()
            .is_some_and(|first| first == "run")
            .then(|| OnlyRun::try_parse_from(args))
        {
            Some(Ok(OnlyRun { general, run })) => Self { general, command: Command::Run(run) },
            // Help and error messages come from the full parser.
            _ => Self::parse(),
        }
    }
}

#[derive(Args)]
pub struct General {
    /// The daemon's socket [default: as configured, or /run/jobfence/api.sock]
    #[arg(
        long,
        global = true,
        env = "JOBFENCE_SOCKET",
        hide_env_values = true,
        value_name = "PATH",
        help_heading = "General"
    )]
    pub socket: Option<PathBuf>,
    /// Answer in JSON
    #[arg(long, global = true, help_heading = "General")]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a job in the foreground, passing on stdio, signals and exit status
    ///
    /// With no daemon on the node, it builds the fence by itself, at the best level that it can get.
    /// With --json, the report goes to stderr when the job ends.
    #[command(after_help = EXIT_STATUS)]
    Run(RunArgs),
    /// Queue a job, and print its id
    Submit(SubmitArgs),
    /// Run a further command inside a running job's fence
    #[command(after_help = EXIT_STATUS)]
    Exec(ExecArgs),
    /// Wait for jobs to end, and exit as the first that did not complete
    #[command(after_help = EXIT_STATUS)]
    Wait {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<JobRef>,
        /// Write the job's report to this file, as JSON
        #[arg(long, value_name = "FILE")]
        report: Option<PathBuf>,
    },
    /// Show a job's state, reason, command, attempts and usage; for an array, also its failures
    Show {
        id: Target,
        /// Print only its script
        #[arg(long)]
        script: bool,
    },
    /// List the jobs that wait or run, with why each waits and when it should start
    List(ListArgs),
    /// Print a submitted job's output, or that of each task of an array
    Logs {
        id: Target,
        /// Go on printing until the job ends
        #[arg(short, long)]
        follow: bool,
        /// Print the error file instead
        #[arg(long)]
        stderr: bool,
    },
    /// End jobs: SIGTERM to every process, then SIGKILL after the grace
    Cancel {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<Target>,
    },
    /// Send a signal to the main process of each of a job's steps
    Signal {
        id: Target,
        /// A name such as USR1, or a number
        signal: Signal,
        /// Send it to every process
        #[arg(short, long)]
        all: bool,
    },
    /// Freeze a job, and stop its clock
    Suspend { id: Target },
    /// Let a suspended job run on; without an id, end the node's drain
    Resume { id: Option<Target> },
    /// Keep a waiting job from starting
    Hold { id: Target },
    /// Let a held job wait its turn
    Release { id: Target },
    /// Run a job again under the same id; one that is running is ended first
    ///
    /// An array's id means its running tasks or, once all have ended, all of them.
    Requeue(RequeueArgs),
    /// Change a job (only root may raise its time limit or its priority)
    Update {
        id: Target,
        #[command(flatten)]
        change: Box<ChangeOptions>,
    },
    /// Follow the changes of your jobs and of the node
    Events {
        /// Start after this cursor, and not from now
        #[arg(long, value_name = "CURSOR")]
        after: Option<Cursor>,
        /// Only this job's events
        #[arg(long, value_name = "ID")]
        job: Option<JobId>,
    },
    /// Watch the running jobs against their limits, and each GPU's shares
    Top(TopArgs),
    /// Sum up what each user's jobs held and wasted over a period
    Usage(UsageArgs),
    /// Show the node's state, cores, memory and enforcement levels
    Node,
    /// Show each GPU, its slices and shares, and who holds them
    Gpus(GpusArgs),
    /// Start no more jobs until `resume`; running ones go on (root only)
    Drain {
        /// Shown to the users whose jobs wait
        #[arg(long, value_name = "TEXT")]
        reason: String,
        /// Set the node down: also end the running jobs, as NODE_FAIL
        #[arg(long)]
        down: bool,
    },
    /// Put a login into its user's job, or deny it; for pam_exec (root only)
    Adopt(AdoptArgs),
    /// Make sbatch, srun, squeue and the rest of Slurm's commands links to this program
    SlurmLinks(LinksArgs),
    /// Run the node. Stopping it stops no job
    Daemon(NodeArgs),
    /// Run the node under Slurm, in place of slurmd and with its flags
    Slurmd(Box<crate::slurmd::SlurmdArgs>),
    /// Make the daemon read its configuration again, as SIGHUP does (root only)
    ///
    /// Names the keys that have changed, and those of them that need a restart. Exits 1 if the file
    /// is refused; the old settings then stay in force.
    Reload,
    /// Run misbehaving jobs beside a well-behaved one, and print which checks pass
    ///
    /// The checks are ordinary jobs, so they wait for room, and disturb no other job. They change no
    /// GPU setting. Exits 1 if a check fails, or if none could be tried.
    Verify {
        /// Run the GPU checks instead, with real CUDA allocations
        #[arg(long)]
        gpu: bool,
    },
    /// Say what this host can enforce, and how to fix each problem
    ///
    /// Exits 1 if the daemon would refuse to start. Where slurmd runs, it also says whether jobfence
    /// can take its place, and disturbs nothing.
    Doctor {
        #[command(flatten)]
        node: NodeArgs,
        /// Check for `jobfence slurmd` with these flags [default: those of a slurmd that runs]
        #[arg(long, value_name = "FLAGS", num_args = 0..=1, default_missing_value = "", require_equals = true)]
        slurmd: Option<String>,
    },
    /// Work with the site's policy script
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command
    ManPages {
        /// Such as /usr/local/share/man/man1
        directory: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Show what a script logs, changes and decides for a job, without submitting it
    ///
    /// Exits 1 unless the job is accepted.
    Test(PolicyTestArgs),
}

#[derive(Args)]
pub struct PolicyTestArgs {
    /// The Lua script
    pub script: PathBuf,
    /// The job, as a JSON or TOML file (- is stdin)
    pub spec: PathBuf,
    /// Take SPEC as a change to this job, and call crane_job_modify
    #[arg(long, value_name = "ID")]
    pub modify: Option<JobId>,
    /// For the partitions and the script's limits [default: /etc/jobfence/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Args)]
pub struct NodeArgs {
    /// [default: /etc/jobfence/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// This node's name, as in Slurm's NodeName [default: node.name, or found by the host's name]
    #[arg(long, short = 'N', value_name = "NAME")]
    pub node_name: Option<String>,
}

impl NodeArgs {
    pub fn load(self) -> anyhow::Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        config.node.name = self.node_name.or(config.node.name);
        Ok(config)
    }
}

#[derive(Args)]
#[group(multiple = false)]
pub struct GpusArgs {
    /// Put a GPU that failed under a job back in service, by number or UUID (root only)
    #[arg(long, value_name = "GPU")]
    pub restore: Option<String>,
    /// Turn on a GPU's MIG mode, so that it serves slices and nothing else (root only)
    #[arg(long, value_name = "GPU")]
    pub mig_on: Option<String>,
    /// Turn off a GPU's MIG mode (root only)
    #[arg(long, value_name = "GPU")]
    pub mig_off: Option<String>,
}

#[derive(Args)]
pub struct AdoptArgs {
    /// Root is always let in, and not adopted
    #[arg(long, env = "PAM_USER", hide_env_values = true)]
    pub user: String,
    /// The process to move [default: the one that runs this command]
    #[arg(long)]
    pub pid: Option<i32>,
    /// [default: the user's newest running job]
    #[arg(long, value_name = "ID")]
    pub job: Option<JobId>,
}

#[derive(Args)]
pub struct RunArgs {
    /// Write the job's report to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Print no messages from jobfence except errors
    #[arg(short, long)]
    pub quiet: bool,
    /// Build the fence without a daemon, even if the node has one
    #[arg(long)]
    pub standalone: bool,
    #[command(flatten)]
    pub job: Box<JobOptions>,
}

#[derive(Args)]
pub struct SubmitArgs {
    /// Submitting again under this key gives the same job, so a retry is safe
    #[arg(long)]
    pub key: Option<String>,
    /// Make a job for each index, as in 0-15 or 1,3,7; %N runs N at once
    #[arg(short, long, value_name = "INDICES", help_heading = "Queue")]
    pub array: Option<Array>,
    /// Wait for `jobfence release`
    #[arg(short = 'H', long, help_heading = "Queue")]
    pub hold: bool,
    /// Wait for the job to end, and exit as it did
    #[arg(short = 'W', long)]
    pub wait: bool,
    /// With --wait, write the job's report to this file, as JSON
    #[arg(long, value_name = "FILE", requires = "wait")]
    pub report: Option<PathBuf>,
    #[command(flatten)]
    pub job: Box<JobOptions>,
}

#[derive(Args)]
pub struct ListArgs {
    /// Include jobs that have ended
    #[arg(short, long)]
    pub all: bool,
    /// Only this user's jobs
    #[arg(short, long)]
    pub user: Option<String>,
    /// Give each task of an array a line
    #[arg(short, long)]
    pub tasks: bool,
}

#[derive(Args)]
pub struct RequeueArgs {
    pub id: Target,
    /// Only the tasks that have ended, and did not complete
    #[arg(long)]
    pub failed: bool,
    /// A new memory limit, for a job that has ended
    #[arg(long, value_name = "SIZE")]
    pub mem: Option<Bytes>,
    /// A new time limit, for a job that has ended
    #[arg(short, long)]
    pub time: Option<TimeLimit>,
    /// Hold the job once it is back in the queue
    #[arg(long)]
    pub hold: bool,
}

#[derive(Args)]
pub struct ExecArgs {
    pub id: JobRef,
    /// Work in this directory, and not in the job's
    #[arg(short = 'D', long, value_name = "DIR")]
    pub chdir: Option<PathBuf>,
    /// The program and its arguments, after --
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Command {
    pub fn passes_on_exit_status(&self) -> bool {
        matches!(
            self,
            Self::Run(_)
                | Self::Exec(_)
                | Self::Wait { .. }
                | Self::Submit(SubmitArgs { wait: true, .. })
        )
    }
}

#[derive(clap::Args)]
pub struct LinksArgs {
    /// Such as /usr/local/bin or ~/.local/bin
    pub directory: PathBuf,
    /// Make the links even if another sbatch is on the PATH
    #[arg(long)]
    pub force: bool,
    /// Remove the links instead
    #[arg(long, conflicts_with = "force")]
    pub remove: bool,
}

#[derive(clap::Args)]
pub struct TopArgs {
    /// Print one view and exit, as it does when its output is no terminal
    #[arg(long)]
    pub once: bool,
    /// The time between views
    #[arg(short = 'd', long, value_name = "TIME", default_value = "2s")]
    pub every: Span,
    /// Only this user's jobs
    #[arg(short, long)]
    pub user: Option<String>,
}

#[derive(clap::Args)]
pub struct UsageArgs {
    /// This long ago, as in 24h, or a time, as in today or 2027-01-31T08:00
    #[arg(long, value_name = "WHEN", default_value = "7d", value_parser = when)]
    pub since: Timestamp,
    /// The same for the period's end [default: now]
    #[arg(long, value_name = "WHEN", value_parser = when)]
    pub until: Option<Timestamp>,
    /// Only this user's jobs. Only root sees those of others
    #[arg(short, long)]
    pub user: Option<String>,
}

fn when(text: &str) -> anyhow::Result<Timestamp> {
    // Only text that ends in a unit is a duration. `18:00` or `1-2` would parse as one too.
    match text.parse::<Span>().ok().filter(|_| text.ends_with(char::is_alphabetic)) {
        Some(ago) => Ok(Timestamp::now().checked_sub(ago.0)?),
        None => Moment::read(text, DateBias::Back).map(|moment| moment.0),
    }
}
