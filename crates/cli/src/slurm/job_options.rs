//! The options that `sbatch`, `srun` and `salloc` share, and building a spec from them.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, bail, ensure};

use super::exports::{ExportTarget, Exports, limits};
use super::getopt::{Opt, ParsedArgs, opt};
use super::moment::Moment;
use super::shape::Shape;
use crate::client::Client;
use crate::container_options::ContainerArgs;
use crate::options::{absolute, own_umask};
use crate::say;
use crate::submitted::own_command_line;
use jobfence_runtime::hooks::node_name;
use jobfence_runtime::launch::{Environment, set_variables, text};
use jobfence_types::{
    Bytes, ContainerOptions, MailType, OpenMode, Span, Spec, TimeLimit, check_address,
};

/// Options that apply to both a new job and a step.
pub const TASK_OPTIONS: [Opt; 30] = [
    opt("J|job-name=NAME", "the name"),
    opt("D|chdir=DIR", "the working directory"),
    opt("i|input=FILE", "read stdin from this file"),
    opt("o|output=FILE", "write output here; %j is the id, %x the name, %A_%a an array's task"),
    opt("e|error=FILE", "write stderr here, and not with the output"),
    opt("open-mode=append|truncate", "what to do with output files that exist; steps inherit it"),
    opt("export=ALL|NONE|NIL|LIST", "the variables to pass on"),
    opt("propagate[=LIMITS]", "the soft limits to pass on"),
    opt("N|nodes=1", "there is one node"),
    opt("n|ntasks=N", "the number of tasks"),
    opt("ntasks-per-node=N", "the same"),
    opt("tasks-per-node=N", ""),
    opt("ntasks-per-gpu=N", "tasks for each GPU"),
    opt("c|cpus-per-task=N", "CPUs for each task"),
    opt("cpus-per-gpu=N", "CPUs for each GPU"),
    opt("O|overcommit", "let the tasks share the CPUs of one"),
    opt("exclusive[=user]", "every core of the node; for a step, CPUs of its own"),
    opt("t|time=TIME", "minutes, M:S, H:M:S, D-H[:M[:S]] or UNLIMITED; rounded up to minutes"),
    opt("mem=SIZE", "memory, in MiB or with K, M, G or T; 0 is all"),
    opt("mem-per-cpu=SIZE", "memory for each CPU"),
    opt("mem-per-gpu=SIZE", "memory for each GPU"),
    opt("gres=NAME[:TYPE][:N]", "gpu, mps (percent) or shard"),
    opt("G|gpus=[TYPE:]N", "whole GPUs or MIG slices"),
    opt("gpus-per-node=[TYPE:]N", "the same"),
    opt("gpus-per-task=[TYPE:]N", "the same for each task"),
    opt("tres-per-task=cpu=N,gres/gpu=N", "the same as --cpus-per-task and --gpus-per-task"),
    opt("container-image=FILE", "run in this local image, through Apptainer or enroot"),
    opt("container-mounts=SRC[:DST[:ro]],…", "mounts, beside the working directory and $TMPDIR"),
    opt("container-workdir=DIR", "work here, and do not mount the working directory"),
    opt("container-env=LIST", "variables that override the image's, as NAME or NAME=VALUE"),
];

/// Options that apply to a new job only.
pub const JOB_ONLY_OPTIONS: [Opt; 23] = [
    opt("mincpus=N", "at least this many CPUs"),
    opt("gpu-mem=SIZE", "a share or slice of one GPU (not in Slurm)"),
    opt("no-mps", "run a share without MPS (not in Slurm)"),
    opt("pids=N", "most processes and threads at one time (not in Slurm)"),
    opt("port", "get a free port, as $JOBFENCE_PORT and $MASTER_PORT (not in Slurm)"),
    opt("ports=N", "this many of them, as $JOBFENCE_PORTS (not in Slurm)"),
    opt("tmp=SIZE", "put the job's private /tmp on disk, with this much room"),
    opt("oom-kill-step[=0|1]", "kill the whole job at its first out-of-memory kill"),
    opt(
        "signal=[B:]SIGNAL[@SECONDS]",
        "warn before the time limit or preemption; B: aims at the script's shell",
    ),
    opt("p|partition=NAME", "the partition"),
    opt("A|account=NAME", "the account"),
    opt("q|qos=NAME", "the QoS"),
    opt("nice[=N]", "lower the priority, by 100 if not given"),
    opt("d|dependency=LIST", "as in afterok:12:13,singleton"),
    opt("b|begin=TIME", "start no earlier, as in now+1hour or 18:00"),
    opt("L|licenses=LIST", "as in matlab:8"),
    opt("C|constraint=FEATURES", "refuse it unless the node has these, as in a100&nvlink"),
    opt("comment=TEXT", "a remark that any user can see"),
    opt("mail-type=LIST", "the events for which the site's notify hook is run"),
    opt("mail-user=ADDRESS", "the address that the notify hook is given"),
    opt("uid=USER", "run as this user (root only)"),
    opt("w|nodelist=NAME", "must be this node"),
    opt("x|exclude=LIST", "must not hold this node"),
];

pub const GENERAL: [Opt; 4] = [
    opt("Q|quiet", "print only errors"),
    opt("h|help", "print this"),
    opt("usage", ""),
    opt("V|version", "print the version"),
];

/// Accepted with a warning, so that a cluster's scripts run here.
pub const WITHOUT_EFFECT: &str = "acctg-freq=X B|extra-node-info=X bb=X bbf=X \
    cluster-constraint=X contiguous cores-per-socket=X cpu-freq=X deadline=X delay-boot=X extra=X \
    F|nodefile=X gid=X gpu-bind=X gpu-freq=X gpus-per-socket=X gres-flags=X hint=X k|no-kill[=X] \
    M|clusters=X m|distribution=X mcs-label=X mem-bind=X network=X ntasks-per-core=X ntasks-per-socket=X \
    power=X prefer=X priority=X profile=X reboot reservation=X resv-ports[=X] S|core-spec=X \
    s|oversubscribe segment=X sockets-per-node=X spread-job switches=X thread-spec=X threads-per-core=X \
    time-min=X tres-bind=X use-min-nodes v|verbose wait-all-nodes=X wckey=X";

/// Refused rather than ignored, since the job would then run outside its container.
const UNSUPPORTED_OPTIONS: &str = "container=X container-id=X";

pub fn listed(forms: &'static str) -> impl Iterator<Item = Opt> {
    forms.split_whitespace().map(|form| opt(form, ""))
}

/// The shared options, plus `own`.
pub fn all_options(own: impl IntoIterator<Item = Opt>) -> Vec<Opt> {
    let shared = TASK_OPTIONS.into_iter().chain(JOB_ONLY_OPTIONS).chain(own).chain(GENERAL);
    shared.chain(listed(WITHOUT_EFFECT)).chain(listed(UNSUPPORTED_OPTIONS)).collect()
}

pub fn warn_of(given: &ParsedArgs, options: impl IntoIterator<Item = Opt>, why: &str) {
    for option in options.into_iter().filter(|option| given.has(option.long())) {
        say(format!("warning: --{} {why}", option.long()));
    }
}

/// Turns each environment variable in `pairs` that is set into its option.
pub fn from_variables(
    known: &[Opt],
    pairs: impl IntoIterator<Item = (String, &'static str)>,
) -> ParsedArgs {
    let read = |(variable, long): (String, &'static str)| {
        let value = std::env::var_os(variable).filter(|value| !value.is_empty())?;
        let option = known.iter().find(|option| option.long() == long)?;
        let is_off = ["0", "no", "false"].iter().any(|word| value.eq_ignore_ascii_case(word));
        (option.takes_value() || !is_off).then_some((long, value))
    };
    ParsedArgs { options: pairs.into_iter().filter_map(read).collect(), words: Vec::new() }
}

/// Pairs for `from_variables`. Each word of `table` is an option, with `=NAME` if its variable has another name.
pub fn prefixed_variables(
    prefix: &str,
    table: &'static str,
) -> impl Iterator<Item = (String, &'static str)> {
    table.split_whitespace().map(move |entry| {
        let (long, name) = entry.split_once('=').unwrap_or((entry, entry));
        (format!("{prefix}_{}", name.to_uppercase().replace('-', "_")), long)
    })
}

const MEMORY: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];

/// Later layers override earlier ones. The positional arguments are those of the last layer.
pub fn merged(layers: Vec<ParsedArgs>) -> anyhow::Result<ParsedArgs> {
    let mut all = ParsedArgs::default();
    for layer in layers {
        ensure!(
            MEMORY.iter().filter(|long| layer.has(long)).count() < 2,
            "--mem, --mem-per-cpu and --mem-per-gpu are mutually exclusive"
        );
        for (long, value) in layer.options {
            check_choice(long, &value)?;
            match long {
                "tres-per-task" => all.options.extend(per_task(&value.to_string_lossy())?),
                _ => all.options.push((long, value)),
            }
        }
        all.words = layer.words;
    }
    if let Some(option) = listed(UNSUPPORTED_OPTIONS).find(|option| all.has(option.long())) {
        bail!("--{} is not supported; give --container-image", option.long());
    }
    Ok(all)
}

fn per_task(list: &str) -> anyhow::Result<Vec<(&'static str, OsString)>> {
    let read = |item: &str| {
        let forms = [("cpu", "cpus-per-task"), ("gres/gpu", "gpus-per-task")];
        let mut found = forms.into_iter().filter_map(|(name, long)| {
            Some((
                long,
                item.strip_prefix(name)?.strip_prefix(['=', ':'])?.replace('=', ":").into(),
            ))
        });
        found
            .next()
            .with_context(|| format!("invalid --tres-per-task {item:?}: write cpu=N or gres/gpu=N"))
    };
    list.split(',').map(read).collect()
}

/// Validates options that have little or no effect here, since a typo in one would fail on a Slurm cluster.
fn check_choice(long: &str, value: &OsStr) -> anyhow::Result<()> {
    let words: &[&str] = match long {
        "hint" => &["compute_bound", "memory_bound", "multithread", "nomultithread"],
        "exclusive" => &["user", "mcs", "topo", "exclusive", "oversubscribe"],
        "distribution" => {
            &["block", "cyclic", "fcyclic", "arbitrary", "plane", "pack", "nopack", "*"]
        }
        _ => return Ok(()),
    };
    let value = value.to_string_lossy().to_lowercase();
    let mut parts = value.split([':', ',']).filter(|part| !part.is_empty());
    ensure!(
        parts.all(|part| words.contains(&part.split_once('=').map_or(part, |(word, _)| word))),
        "invalid --{long} {value:?}: write one of {}",
        words.join(", ")
    );
    Ok(())
}

struct Minutes(TimeLimit);

impl FromStr for Minutes {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let fix = "write minutes, M:S, H:M:S, D-H, D-H:M, D-H:M:S or UNLIMITED";
        let TimeLimit(span) = text.parse().ok().context(fix)?;
        // `2h` would work here, and then fail on a cluster.
        ensure!(span.is_none() || !text.contains(|c: char| c.is_alphabetic() || c == '.'), fix);
        Ok(Self(TimeLimit(span.map(|span| Span::seconds(span.0.as_secs().next_multiple_of(60))))))
    }
}

pub fn time_limit(given: &ParsedArgs) -> anyhow::Result<Option<TimeLimit>> {
    Ok(given.value::<Minutes>("time")?.map(|minutes| minutes.0))
}

/// The value of one of the memory options, if it is the last of them.
pub fn memory(given: &ParsedArgs, long: &'static str) -> anyhow::Result<Option<Bytes>> {
    let is_chosen = given.last_of(&MEMORY).is_some_and(|(last, _)| last == long);
    Ok(given.value::<Bytes>(long)?.filter(|_| is_chosen).map(|size| size.whole_mib_times(1)))
}

/// What `--mem` or `--mem-per-gpu` asks for.
pub fn total_memory(given: &ParsedArgs, gpus: Option<u32>) -> anyhow::Result<Option<Bytes>> {
    let for_gpus = memory(given, "mem-per-gpu")?.map(|each| {
        gpus.map(|count| each.whole_mib_times(count))
            .context("--mem-per-gpu needs --gpus or --gres")
    });
    Ok(memory(given, "mem")?.or(for_gpus.transpose()?))
}

pub fn open_mode(given: &ParsedArgs) -> anyhow::Result<Option<OpenMode>> {
    match given.value::<String>("open-mode")?.map(|mode| mode.to_lowercase()) {
        None => Ok(None),
        Some(mode) if "append".starts_with(&mode) => Ok(Some(OpenMode::Append)),
        Some(mode) if "truncate".starts_with(&mode) => Ok(Some(OpenMode::Truncate)),
        Some(mode) => bail!("invalid --open-mode {mode:?}: write append or truncate"),
    }
}

pub fn container(
    given: &ParsedArgs,
    env: &mut Environment,
) -> anyhow::Result<Option<ContainerOptions>> {
    let args = ContainerArgs {
        container_image: given.raw("container-image").map(Into::into),
        container_mounts: given.list("container-mounts")?,
        container_workdir: given.raw("container-workdir").map(Into::into),
        container_env: given.list("container-env")?,
    };
    args.apply(None, env)
}

fn check_node(given: &ParsedArgs, client: &Client) -> anyhow::Result<()> {
    let (wanted, shunned) = (given.list::<String>("nodelist")?, given.list::<String>("exclude")?);
    if wanted.is_empty() && shunned.is_empty() {
        return Ok(());
    }
    let names = [client.status()?.name, node_name(), "localhost".to_owned()];
    let node = &names[0];
    ensure!(
        wanted.iter().all(|name| names.contains(name)),
        "invalid --nodelist: the only node is {node}"
    );
    ensure!(
        !shunned.iter().any(|name| names.contains(name)),
        "invalid --exclude: the only node is {node}"
    );
    Ok(())
}

/// Builds a new job's spec, except for its command and its stdio files.
pub fn job_spec(
    given: &ParsedArgs,
    shape: &Shape,
    taker: ExportTarget,
    client: &Client,
) -> anyhow::Result<Spec> {
    check_node(given, client)?;
    let Exports { mut env, needs_login } = Exports::read(given, taker)?;
    let (per_gpu, per_cpu) = (memory(given, "mem-per-gpu")?, memory(given, "mem-per-cpu")?);
    let oom_kill_job = given.raw("oom-kill-step").is_some_and(|value| value != "0");
    let overcommits = given.has("overcommit");
    let open_mode = open_mode(given)?;
    let described = [
        ("SLURM_SUBMIT_DIR", std::env::current_dir().ok().map(Into::into)),
        ("SLURM_NTASKS", shape.tasks.and_then(text)),
        ("SLURM_NPROCS", shape.tasks.and_then(text)),
        ("SLURM_OVERCOMMIT", text(1).filter(|_| overcommits)),
        (
            "SLURM_TRES_PER_TASK",
            given
                .raw("cpus-per-task")
                .and(shape.cpus_each)
                .and_then(|each| text(format!("cpu={each}"))),
        ),
        ("SLURM_GET_USER_ENV", text(1).filter(|_| needs_login && taker == ExportTarget::Script)),
        (
            "SLURM_OPEN_MODE",
            open_mode.and_then(|mode| text(if mode == OpenMode::Append { "a" } else { "t" })),
        ),
        ("SLURM_OOM_KILL_STEP", text(u8::from(oom_kill_job))),
        ("SLURM_MEM_PER_GPU", per_gpu.and_then(|size| text(size.0 >> 20))),
    ];
    let repeated = [
        ("SLURM_NTASKS_PER_NODE", "ntasks-per-node"),
        ("SLURM_NTASKS_PER_GPU", "ntasks-per-gpu"),
        ("SLURM_CPUS_PER_GPU", "cpus-per-gpu"),
        ("SLURM_GPUS_PER_NODE", "gpus-per-node"),
        ("SLURM_GPUS_PER_TASK", "gpus-per-task"),
    ];
    let repeated = repeated.map(|(name, long)| (name, given.raw(long).map(Into::into)));
    set_variables(&mut env, described.into_iter().chain(repeated));
    let label = |long| anyhow::Ok(given.value::<String>(long)?.filter(|text| !text.is_empty()));
    // Drop the `R:` prefix, which concerns reservations.
    let signal = label("signal")?
        .map(|text| text.replace("RB:", "B:").replace("BR:", "B:").replace("R:", ""));
    let nice = if given.raw("nice").is_some_and(|nice| nice.is_empty()) {
        Some(100)
    } else {
        given.value("nice")?
    };
    if given.raw("exclusive").is_some_and(|kind| !kind.is_empty()) {
        say("warning: --exclusive takes the whole node, whatever its value");
    }
    Ok(Spec {
        slurm_style: true,
        submit_line: own_command_line(),
        container: container(given, &mut env)?,
        ports: given.value("ports")?.or(given.has("port").then_some(1)),
        constraint: label("constraint")?
            .map(|text| text.parse())
            .transpose()
            .context("invalid --constraint")?,
        env,
        login: needs_login,
        name: label("job-name")?,
        user: label("uid")?,
        chdir: Some(absolute(given.raw("chdir").map_or(Path::new("."), Path::new))?),
        append: open_mode == Some(OpenMode::Append),
        truncate: open_mode == Some(OpenMode::Truncate),
        umask: Some(own_umask()),
        rlimits: limits(given)?,
        mem: total_memory(given, shape.gpu_count)?.or(per_cpu.filter(|each| each.0 == 0)),
        mem_per_cpu: per_cpu.filter(|each| each.0 > 0),
        oom_kill_job,
        ntasks: shape.tasks.filter(|_| !overcommits),
        cpus_per_task: shape.cpus_each,
        exclusive: given.has("exclusive"),
        gpus: shape.gpus.clone(),
        gres: shape.gres.clone().filter(|gres| gres.whole_gpus() != Some(0)),
        gpu_mem: given.value("gpu-mem")?,
        no_mps: given.has("no-mps"),
        pids: given.value("pids")?,
        tmp: given.value("tmp")?,
        time: time_limit(given)?,
        signal: signal.map(|text| text.parse()).transpose().context("invalid --signal")?,
        mail_type: given
            .value::<MailType>("mail-type")?
            .filter(|kinds| kinds.to_string() != "NONE"),
        mail_user: label("mail-user")?.and_then(plain_address),
        partition: partition(given, client)?,
        account: label("account")?,
        qos: label("qos")?,
        comment: label("comment")?,
        nice,
        begin: given.value::<Moment>("begin")?.map(|moment| moment.0),
        dependency: given.value("dependency")?,
        licenses: given.value("licenses")?,
        ..Spec::default()
    })
}

/// A bad address is only a warning: scripts often keep a template's placeholder, and still run under Slurm.
fn plain_address(text: String) -> Option<String> {
    let address = text.trim_start_matches('<').trim_end_matches('>');
    let checked = check_address(address).map(|()| address.to_owned());
    checked.inspect_err(|error| say(format!("warning: {error}, so it is left out"))).ok()
}

/// The requested partition. Of a comma-separated list, the first that the node has.
fn partition(given: &ParsedArgs, client: &Client) -> anyhow::Result<Option<String>> {
    let asked = given.value::<String>("partition")?.filter(|name| !name.is_empty());
    let Some(list) = asked.as_ref().filter(|name| name.contains(',')) else { return Ok(asked) };
    let known = client.queue()?.partitions;
    let Some(first) = list.split(',').find(|name| known.contains_key(*name)) else {
        return Ok(asked);
    };
    say(format!("warning: a job waits in one partition; this one is in {first}"));
    Ok(Some(first.to_owned()))
}
