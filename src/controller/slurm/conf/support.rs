//! The settings that slurmd would obey and we do not. Those that only slurmctld reads are not our concern.

use std::path::Path;

use super::Resource;
use super::syntax::{Line, logical_lines};
use crate::controller::Gap;

/// A key, the values that need no word, and what follows from any other.
type Rule = (&'static str, &'static [&'static str], &'static str);

const OFF: &[&str] = &["no", "0", "none", "false"];

const FATAL: [Rule; 5] = [
    ("AuthType", &["munge"], "only auth/munge is spoken"),
    ("CredType", &["munge"], "only cred/munge is spoken"),
    ("HashPlugin", &["k12", "sha3"], "only hash/k12 and hash/sha3 are spoken"),
    ("TLSType", OFF, "connections cannot be encrypted"),
    ("SlurmdUser", &["root", "0"], "the daemon must be root"),
];

const SLURM_CONF: [Rule; 25] = [
    ("MpiDefault", OFF, "each srun is refused unless it says --mpi=none"),
    ("SelectType", &["cons_tres"], "only select/cons_tres has been tested"),
    ("SwitchType", OFF, "no network resources are set up for steps"),
    (
        "JobContainerType",
        OFF,
        "job_container.conf is not read; [isolation] gives each job its own /tmp and /dev/shm",
    ),
    (
        "PrologFlags",
        &["Alloc", "Contain", "NoHold", "DeferBatch", "ForceRequeueOnFail"],
        "X11 jobs are refused; Prologs may overlap, and run outside the job",
    ),
    ("PrepPlugins", &["script"], "only the Prolog and Epilog scripts run"),
    ("UsePAM", OFF, "PAM sets no limits for jobs"),
    ("PropagatePrioProcess", OFF, "jobs run at the daemon's nice value"),
    ("VSizeFactor", OFF, "virtual memory is not limited"),
    ("UnkillableStepProgram", &[], "it is not run; the node drains until the process is gone"),
    ("UnkillableStepTimeout", &[], "jobs.unkillable_after takes its place"),
    ("RebootProgram", &[], "`scontrol reboot` does not reboot this node"),
    ("AcctGatherEnergyType", OFF, "energy is reported as 0"),
    ("AcctGatherProfileType", OFF, "no profiles are written"),
    ("AcctGatherInterconnectType", OFF, "network use is not accounted"),
    ("AcctGatherFilesystemType", OFF, "file system use is not accounted"),
    (
        "JobAcctGatherParams",
        &[],
        "usage always comes from the fence, which also holds the memory limit",
    ),
    ("CpuFreqDef", &[], "CPU frequencies are left alone"),
    ("GpuFreqDef", &[], "GPU frequencies are left alone"),
    ("NodeFeaturesPlugins", OFF, "the node reports no features"),
    (
        "TaskPluginParam",
        &["none", "threads", "cores", "sockets", "verbose", "OOMKillStep"],
        "it has no effect on this node",
    ),
    ("SlurmdParameters", &["config_overrides"], "it has no effect on this node"),
    (
        "LaunchParameters",
        &["use_interactive_step", "disable_send_gids", "test_exec"],
        "it has no effect on this node",
    ),
    ("SlurmdLogFile", &[], "the daemon logs to stderr"),
    ("TopologyPlugin", &["none", "default"], "SLURM_TOPOLOGY_ADDR holds only the node's name"),
];

const NODE_LINE: [Rule; 2] = [
    ("CpuSpecList", &[], "those CPUs are not kept from jobs; use CoreSpecCount"),
    ("RestrictedCoresPerGPU", OFF, "it has not been tested"),
];

const CGROUP_CONF: [Rule; 8] = [
    ("CgroupPlugin", &["autodetect", "v2"], "jobs are always fenced with cgroup v2"),
    ("CgroupMountpoint", &["/sys/fs/cgroup"], "cgroup_root takes its place"),
    ("MaxRAMPercent", &["100"], "node.reserved_memory takes its place"),
    ("MaxSwapPercent", &["100"], "only AllowedSwapSpace limits swap"),
    ("MemorySwappiness", &[], "cgroup v2 has no such setting"),
    ("ConstrainCores", &["yes"], "jobs are held to their cores all the same"),
    ("ConstrainRAMSpace", &["yes"], "jobs are held to their memory all the same"),
    ("ConstrainDevices", &["yes"], "jobs are kept from other GPUs all the same"),
];

const GRES_CONF: [Rule; 3] = [
    ("AutoDetect", &["nvml", "nvidia", "off"], "only NVIDIA's GPUs are found"),
    ("Links", &[], "links between GPUs are not reported"),
    (
        "Flags",
        &["all_sharing", "one_sharing", "CountOnly", "nvidia_gpu_env"],
        "jobs get CUDA_VISIBLE_DEVICES alone",
    ),
];

fn breaches(line: &Line, rules: &[Rule], is_fatal: bool) -> Vec<Gap> {
    let breach = |(key, allowed, consequence): &Rule| {
        // A plugin may be written with its kind or without.
        let is_allowed = |word: &&str| {
            allowed.iter().any(|known| {
                [word, word.rsplit('/').next().unwrap_or(word)]
                    .iter()
                    .any(|form| form.eq_ignore_ascii_case(known))
            })
        };
        let words: Vec<&str> = line.words(key).filter(|word| !is_allowed(word)).collect();
        (!words.is_empty()).then(|| Gap {
            setting: format!("{key}={}", words.join(",")),
            consequence,
            is_fatal,
        })
    };
    rules.iter().filter_map(breach).collect()
}

pub fn gaps(
    path: &Path,
    settings: &Line,
    node: &Line,
    cgroup: &Line,
    gres: &[Line],
    placed: &[Resource],
) -> Vec<Gap> {
    let mut gaps = breaches(settings, &FATAL, true);
    let tables = [(settings, &SLURM_CONF[..]), (node, &NODE_LINE), (cgroup, &CGROUP_CONF)];
    for (line, rules) in tables.into_iter().chain(gres.iter().map(|line| (line, &GRES_CONF[..]))) {
        gaps.extend(breaches(line, rules, false));
    }
    let mut add =
        |setting: String, consequence| gaps.push(Gap { setting, consequence, is_fatal: false });
    if settings.has_word("SlurmctldParameters", "enable_stepmgr") {
        add(
            "SlurmctldParameters=enable_stepmgr".to_owned(),
            "steps of jobs with a step manager do not start here",
        );
    }
    let is_set = |key| settings.get(key).is_some();
    if (is_set("Prolog") || is_set("Epilog")) && !is_set("PrologEpilogTimeout") {
        add(
            "PrologEpilogTimeout unset".to_owned(),
            "a hook that outlasts hooks.timeout is killed, and drains the node",
        );
    }
    if is_set("Epilog") && !is_set("PrologFlags") {
        add(
            "Epilog without PrologFlags=Alloc".to_owned(),
            "like the Prolog, it runs only if the job starts a step on this node",
        );
    }
    if cgroup.get("ConstrainRAMSpace").is_none() {
        add("ConstrainRAMSpace unset".to_owned(), "jobs are held to their memory all the same");
    }
    for resource in placed
        .iter()
        .filter(|it| !["gpu", "mps", "shard"].contains(&&*it.name) && !it.files.is_empty())
    {
        add(
            format!("Name={} with a File", resource.name),
            "it is counted, but every job can open it",
        );
    }
    let stack =
        path.with_file_name("").join(settings.get("PlugStackConfig").unwrap_or("plugstack.conf"));
    for plugin in plugins(&stack, 4) {
        add(
            format!("SPANK plugin {plugin}"),
            "it is not loaded, and a job that uses its options is refused",
        );
    }
    if path.with_file_name("oci.conf").exists() {
        add("oci.conf".to_owned(), "a job with --container is refused");
    }
    gaps.dedup();
    gaps
}

/// A file that cannot be read lists none.
fn plugins(stack: &Path, depth_left: u32) -> Vec<String> {
    let text = crate::config::read_text(stack).unwrap_or_default();
    let listed = |(_, line): (usize, String)| match line.split_whitespace().collect::<Vec<_>>()[..]
    {
        ["include", pattern] if depth_left > 0 => {
            let files = glob::glob(&stack.with_file_name("").join(pattern).to_string_lossy());
            files
                .into_iter()
                .flatten()
                .flatten()
                .flat_map(|file| plugins(&file, depth_left - 1))
                .collect()
        }
        ["required" | "optional", plugin, ..] => vec![plugin.to_owned()],
        _ => Vec::new(),
    };
    logical_lines(&text).into_iter().flat_map(listed).collect()
}
