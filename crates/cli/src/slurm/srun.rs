//! `srun`: runs tasks in the foreground, as a step of the job that it is in, or as a new job.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail, ensure};

use super::exports::{ExportTarget, Exports, limits};
use super::getopt::{Opt, Order, ParsedArgs, opt, parse};
use super::job_options::{
    JOB_ONLY_OPTIONS, WITHOUT_EFFECT, all_options, container, from_variables, job_spec, listed,
    memory, merged, open_mode, time_limit, total_memory, warn_of,
};
use super::shape::Shape;
use super::view::tool::print_help_or_version;
use crate::client::{Client, Locate};
use crate::foreground::Foreground;
use crate::options::{absolute, own_umask};
use crate::run::{further_step, through_daemon};
use crate::{say, target};
use jobfence_runtime::hooks::node_name;
use jobfence_runtime::launch::{set_variables, text};
use jobfence_slurm_proto::multi_prog;
use jobfence_types::document;
use jobfence_types::{
    Cause, JobId, JobRef, Mpi, OpenMode, OsText, Ranks, Report, Spec, State, StepSpec, Verdict,
};

const USAGE: &str = "Usage: srun [OPTIONS] PROGRAM [ARGUMENTS]

Runs tasks in the foreground: inside a job as one of its steps, and elsewhere as a new job.
Options that mean nothing on one machine give a warning.";

/// Slurm's exit status for a bad option. Tasks seldom exit with it.
const BAD_OPTION: u8 = 255;

/// Slurm has the same limit.
const MAX_MULTI_PROG_BYTES: u64 = 60_000;

const OWN: [Opt; 14] = [
    opt("jobid=ID", "run as a step of this job"),
    opt("exact", "give the step CPUs of its own, and wait until they are free; -c does so too"),
    opt("overlap", "do not wait for other steps' CPUs and GPUs"),
    opt("l|label", "put the task's rank before each line"),
    opt("K|kill-on-bad-exit[=0|1]", "end all tasks once one has failed"),
    opt("I|immediate[=X]", "start the job now, or give up"),
    opt("pty[=X]", "give the first task the terminal"),
    opt("cpu-bind=MODE", "quiet or cores; tasks with -c get CPUs of their own"),
    opt("mpi=TYPE", "none, pmix for Open MPI, or pmi2 for MPICH and its relatives"),
    opt("test-only", "check the job, and do not run it"),
    opt("multi-prog", "PROGRAM is a file that gives each task's program"),
    opt("u|unbuffered", "make the tasks write each line at once"),
    // These two ask for the default behaviour.
    opt("quit-on-interrupt", ""),
    opt("X|disable-status", ""),
];

const OWN_WITHOUT_EFFECT: &str = "bcast[=X] bcast-exclude=X compress[=X] E|preserve-env epilog=X H|hold \
    het-group=X prolog=X r|relative=X send-libs[=X] slurmd-debug=X T|threads=X task-epilog=X task-prolog=X \
    W|wait=X x11[=X] Z|no-allocate";

const VARIABLES: [(&str, &str); 12] = [
    ("SLURM_EXPORT_ENV", "export"),
    ("SRUN_EXPORT_ENV", "export"),
    ("SRUN_CPUS_PER_TASK", "cpus-per-task"),
    ("SRUN_INPUT", "input"),
    ("SRUN_OUTPUT", "output"),
    ("SRUN_ERROR", "error"),
    ("SLURM_LABELIO", "label"),
    ("SLURM_UNBUFFEREDIO", "unbuffered"),
    ("SLURM_KILL_BAD_EXIT", "kill-on-bad-exit"),
    ("SLURM_MPI_TYPE", "mpi"),
    ("SLURM_EXACT", "exact"),
    ("SLURM_OVERLAP", "overlap"),
];
const VARIABLES_OF_NEW_JOBS: [(&str, &str); 5] = [
    ("SLURM_OPEN_MODE", "open-mode"),
    ("SLURM_PARTITION", "partition"),
    ("SLURM_ACCOUNT", "account"),
    ("SLURM_QOS", "qos"),
    ("SLURM_TIMELIMIT", "time"),
];
/// Variables that hold the options with which the enclosing job was submitted.
const VARIABLES_OF_OWN_JOB: [(&str, &str); 4] = [
    ("SLURM_NTASKS", "ntasks"),
    ("SLURM_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_GPUS_PER_TASK", "gpus-per-task"),
    ("SLURM_OVERCOMMIT", "overcommit"),
];

pub fn run(args: Vec<OsString>, locate: Locate) -> anyhow::Result<u8> {
    let known = all_options(OWN.into_iter().chain(listed(OWN_WITHOUT_EFFECT)));
    let line = match parse(&known, Order::OptionsFirst, args) {
        Ok(line) => line,
        Err(error) => {
            say(format!("error: {error:#}"));
            return Ok(BAD_OPTION);
        }
    };
    if print_help_or_version(&line, USAGE, &known)? {
        return Ok(0);
    }
    ensure!(!line.words.is_empty(), "there is no program to run; name one, as in `srun hostname`");
    let client = locate()?;
    let own_job: Option<JobId> = std::env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse().ok());
    let job =
        line.value::<JobRef>("jobid")?.map(|name| client.id_of(name)).transpose()?.or(own_job);
    let inherited = match job {
        None => &VARIABLES_OF_NEW_JOBS[..],
        _ if job == own_job => &VARIABLES_OF_OWN_JOB,
        _ => &[],
    };
    let variables =
        inherited.iter().chain(&VARIABLES).map(|(name, long)| ((*name).to_owned(), *long));
    let mut variables = from_variables(&known, variables);
    // A per-node or per-GPU task count on the command line overrides the job's SLURM_NTASKS.
    let counts_anew =
        ["ntasks-per-node", "tasks-per-node", "ntasks-per-gpu"].iter().any(|long| line.has(long));
    variables.options.retain(|(long, _)| !(counts_anew && *long == "ntasks"));
    let has_cpus_option = line.has("cpus-per-task");
    let given = merged(vec![variables, line])?;
    warn_of_the_rest(&given);

    let (shape, mut foreground) = (Shape::read(&given)?, Foreground::new()?);
    let mut ranks = ranks(&given, &shape)?;
    let verdict = match job {
        Some(id) => {
            warn_of(
                &given,
                JOB_ONLY_OPTIONS.into_iter().chain(listed("immediate")),
                "has no effect on a step: the job's holds",
            );
            ensure!(
                !given.has("test-only"),
                "--test-only is for a new job, and this would be a step of job {id}"
            );
            let refused = || format!("Unable to create step for job {id}");
            let job = client.report(id).with_context(refused)?;
            // With -c and no -n, Slurm starts as many tasks as the job's CPUs hold.
            if let (true, None, Some(each), Some(has)) =
                (has_cpus_option, shape.tasks, shape.cpus_each, cpus_of(&job))
            {
                ranks.count = (has / each).max(1);
            }
            ranks.mpi = mpi(&given, ranks.count)?;
            ranks.programs = programs(&given, ranks.count)?;
            let by_variable = from_variables(&known, [("SLURM_OPEN_MODE".to_owned(), "open-mode")]);
            // The job's own mode wins, since a `jobfence submit` job may have inherited the variable from another job.
            let chosen = open_mode(&given)?.or(job.queue.open_mode).or(open_mode(&by_variable)?);
            ranks.append = OpenMode::appends(chosen, job.attempt);
            let spec = step_spec(&given, &job, ranks.clone(), own_job == Some(id))
                .with_context(refused)?;
            further_step(&job, &spec, &client, &mut foreground).with_context(refused)?.verdict
        }
        None => {
            ranks.mpi = mpi(&given, ranks.count)?;
            ranks.programs = programs(&given, ranks.count)?;
            match new_job(&given, &shape, ranks.clone(), &client, &mut foreground)? {
                Some(job) => job.verdict,
                None => return Ok(0),
            }
        }
    };
    Ok(conclude(&verdict, ranks.count))
}

/// Refuses a kind of `--mpi` that cannot be served to several tasks: each would run as rank 0 of 1, and exit 0.
fn mpi(given: &ParsedArgs, task_count: u32) -> anyhow::Result<Option<Mpi>> {
    let Some(kind) = given.raw("mpi").map(|kind| kind.to_string_lossy().to_lowercase()) else {
        return Ok(None);
    };
    let found = match &*kind {
        "none" => return Ok(None),
        "pmi2" => Ok(Mpi::Pmi2),
        _ if kind == "pmix" || kind.starts_with("pmix_v") => {
            jobfence_pmi::pmix::library_version().map(|_| Mpi::Pmix)
        }
        _ => Err(anyhow::anyhow!("there are only pmi2 and pmix here")),
    };
    match found {
        Err(error) if task_count == 1 => {
            say(format!("warning: --mpi={kind} has no effect, since {error}"))
        }
        found => return found.map(Some).with_context(|| format!("--mpi={kind}")),
    }
    Ok(None)
}

fn warn_of_the_rest(given: &ParsedArgs) {
    warn_of(given, listed(WITHOUT_EFFECT).chain(listed(OWN_WITHOUT_EFFECT)), "has no effect here");
    let is_harmless = |word| ["q", "quiet", "cores", "threads"].contains(&word);
    if let Some(value) = given.raw("cpu-bind").map(|value| value.to_string_lossy().to_lowercase())
        && !value.split(',').all(is_harmless)
    {
        say(format!("warning: --cpu-bind={value} has no effect here"));
    }
}

fn ranks(given: &ParsedArgs, shape: &Shape) -> anyhow::Result<Ranks> {
    let count = shape.tasks.unwrap_or(1);
    let is_exact = given.has("exact") || given.has("exclusive");
    let first_only = (given.has("pty") && count > 1).then(|| "0".into());
    Ok(Ranks {
        count,
        cpus_each: shape.cpus_each.or(is_exact.then_some(1)).filter(|_| !given.has("overcommit")),
        gpus: shape.gpu_count,
        // A nested step must overlap: waiting for the enclosing step's resources would deadlock.
        overlap: given.has("overlap") || std::env::var_os("SLURM_STEP_ID").is_some(),
        gpus_each: shape.gpus_each,
        label: given.has("label") && !given.has("pty"),
        input: given.raw("input").map(OsText::from).or(first_only),
        output: given.raw("output").map(OsText::from),
        error: given.raw("error").map(OsText::from),
        append: open_mode(given)? == Some(OpenMode::Append),
        kill_on_bad_exit: given.raw("kill-on-bad-exit").is_some_and(|value| value != "0"),
        unbuffered: given.has("unbuffered"),
        mpi: None,
        programs: Vec::new(),
    })
}

/// Each task's command, from the file of `--multi-prog`. Further arguments go to every task.
fn programs(given: &ParsedArgs, count: u32) -> anyhow::Result<Vec<Vec<OsText>>> {
    let Some((path, arguments)) = given.words.split_first().filter(|_| given.has("multi-prog"))
    else {
        return Ok(Vec::new());
    };
    ensure!(count <= Ranks::MAX_COUNT, "give at most {} tasks", Ranks::MAX_COUNT);
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_MULTI_PROG_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the --multi-prog file {}", OsText::from(path)))?;
    ensure!(
        bytes.len() as u64 <= MAX_MULTI_PROG_BYTES,
        "the --multi-prog file is longer than {MAX_MULTI_PROG_BYTES} bytes"
    );
    let text = document::decode(&bytes).context("the --multi-prog file")?;
    let of_task = |rank| {
        let command = multi_prog::command_of(rank, &text)?;
        Ok(command.into_iter().chain(arguments.iter().map(OsText::from)).collect())
    };
    (0..count).map(of_task).collect()
}

fn cpus_of(job: &Report) -> Option<u32> {
    job.allocation.as_ref().map(|got| got.cpus_of(&job.requested).cpus_needed())
}

fn step_spec(
    given: &ParsedArgs,
    job: &Report,
    ranks: Ranks,
    is_own_job: bool,
) -> anyhow::Result<StepSpec> {
    let has = cpus_of(job).unwrap_or(u32::MAX);
    let asked = ranks.cpus().unwrap_or(ranks.count);
    if asked > has && !given.has("overcommit") {
        bail!("More processors requested than permitted: {asked}, and the job has {has}");
    }
    let mut env = Exports::read(
        given,
        if is_own_job { ExportTarget::StepOfOwnJob } else { ExportTarget::Tasks },
    )?
    .env;
    let own = [
        ("SLURM_CPUS_PER_TASK", given.raw("cpus-per-task").and(ranks.cpus_each).and_then(text)),
        ("SLURM_CPUS_ON_NODE", ranks.cpus().and_then(text)),
        ("SLURM_JOB_NAME", given.raw("job-name").map(OsText::from)),
    ];
    set_variables(&mut env, own.into_iter().filter(|(_, value)| value.is_some()));
    let of_job = job.requested.gpus.as_ref().map(|gpus| gpus.count);
    let for_cpus = memory(given, "mem-per-cpu")?.map(|each| each.whole_mib_times(asked));
    Ok(StepSpec {
        mem: total_memory(given, ranks.gpus.or(of_job))?.or(for_cpus),
        time: time_limit(given)?,
        command: given.words.iter().map(OsText::from).collect(),
        container: container(given, &mut env)?,
        env,
        replaces_env: true,
        chdir: Some(absolute(given.raw("chdir").map_or(Path::new("."), Path::new))?),
        name: given.value("job-name")?,
        umask: Some(own_umask()),
        rlimits: limits(given)?,
        ranks: Some(ranks),
    })
}

/// Runs the tasks as a new job, and returns its report. `None` with `--test-only`.
fn new_job(
    given: &ParsedArgs,
    shape: &Shape,
    mut ranks: Ranks,
    client: &Client,
    foreground: &mut Foreground,
) -> anyhow::Result<Option<Report>> {
    // Files that all tasks share become the job's output files, which stay visible even under a private /tmp.
    let is_shared = |pattern: &OsText| {
        let text = pattern.to_string().to_lowercase();
        !(["none", "all"].contains(&&*text) || text.parse::<u32>().is_ok() || text.contains('%'))
    };
    let all_shared = ranks.output.iter().chain(&ranks.error).all(is_shared);
    let spec = Spec {
        command: given.words.iter().map(OsText::from).collect(),
        attach: true,
        login: false,
        now: given.has("immediate"),
        parent: target::own_job(),
        output: ranks.output.take_if(|_| all_shared),
        error: ranks.error.take_if(|_| all_shared),
        ranks: Some(ranks),
        ..job_spec(given, shape, ExportTarget::Tasks, client)?
    };
    if given.has("test-only") {
        let job = client.submit_dry_run(&spec).context("Unable to allocate resources")?;
        say(format!("Job {} would be queued in partition {}", job.id, job.queue.partition));
        return Ok(None);
    }
    let tell = |message: String| {
        if !given.has("quiet") {
            say(message);
        }
    };
    through_daemon(&spec, client, foreground, tell)
        .context("Unable to allocate resources")
        .map(Some)
}

/// Prints how the tasks ended, and returns the exit status that Slurm's `srun` would have.
fn conclude(verdict: &Verdict, tasks: u32) -> u8 {
    let who = if tasks > 1 { format!("tasks 0-{}", tasks - 1) } else { "task 0".to_owned() };
    let complain = |what: String| say(format!("error: {}: {who}: {what}", node_name()));
    match (verdict.state, verdict.cause, verdict.exit_code) {
        (State::Completed, ..) => return 0,
        (State::OutOfMemory, ..) => {
            complain(format!("Out Of Memory: {}", verdict.reason));
            return 1;
        }
        // The step's relay has already reported each task's exit.
        (_, Some(Cause::Exit | Cause::Signal), _) if tasks > 1 => {}
        (_, Some(Cause::Exit), Some(code)) => complain(format!("Exited with exit code {code}")),
        (_, Some(Cause::Signal | Cause::Interrupt), _) => complain(verdict.reason.clone()),
        (state, ..) => say(format!("error: {state}: {}", verdict.reason)),
    }
    let by_signal = verdict.signal.and_then(|signal| u8::try_from(128 + signal.0).ok());
    verdict.exit_code.filter(|code| *code > 0).or(by_signal).unwrap_or(1)
}
