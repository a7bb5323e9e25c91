//! Finds settings that slurmd supports and jobfence does not. Settings that only slurmctld reads are ignored.

use jobfence_node::{Gap, Severity};
use jobfence_slurm_proto::conf::{Line, Resource, logical_lines};

/// A key, its supported values, and the consequence of any other value.
type Rule = (&'static str, &'static [&'static str], &'static str);

const OFF: &[&str] = &["no", "0", "none", "false"];

const TLS: &str = "connections cannot be encrypted";
const STEP_MANAGER: &str = "there is no step manager, so every srun would fail";

const FATAL: [Rule; 5] = [
    ("AuthType", &["munge", "slurm"], "only auth/munge and auth/slurm are spoken"),
    ("CredType", &["munge", "slurm"], "only cred/munge and cred/slurm are spoken"),
    ("HashPlugin", &["k12", "sha3"], "only hash/k12 and hash/sha3 are spoken"),
    ("TLSType", OFF, TLS),
    ("SlurmdUser", &["root", "0"], "the daemon must be root"),
];

/// With these settings ignored, jobs would fail, give wrong results, or bypass one of the site's checks.
const DRAINING: [Rule; 3] = [
    (
        "MpiDefault",
        &["none", "pmi2", "pmix", "pmix_v2", "pmix_v3", "pmix_v4", "pmix_v5", "pmix_v6"],
        "only PMI and PMIx are served, so every srun would fail",
    ),
    (
        "SwitchType",
        &["none", "nvidia_imex"],
        "steps would get none of the switch plugin's network resources",
    ),
    ("PrepPlugins", &["script"], "jobs would start and end without this plugin"),
];

const SLURM_CONF: &[Rule] = &[
    ("SelectType", &["cons_tres"], "only select/cons_tres has been tested"),
    (
        "PrologFlags",
        // `RunInJob` is checked in `draining`.
        &[
            "Alloc",
            "Contain",
            "NoHold",
            "DeferBatch",
            "ForceRequeueOnFail",
            "Serial",
            "RunInJob",
            "X11",
        ],
        "it has no effect on this node",
    ),
    ("PropagatePrioProcess", OFF, "jobs run at the daemon's nice value"),
    ("VSizeFactor", OFF, "virtual memory is not limited"),
    ("UnkillableStepProgram", &[], "it is not run; the node drains until the process is gone"),
    ("UnkillableStepTimeout", &[], "jobs.unkillable_after takes its place"),
    ("AcctGatherEnergyType", &["none", "rapl"], "energy is reported as 0"),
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
        &["none", "threads", "cores", "sockets", "verbose", "OOMKillStep", "SlurmdOffSpec"],
        "it has no effect on this node",
    ),
    (
        "LaunchParameters",
        &["use_interactive_step", "disable_send_gids", "test_exec"],
        "it has no effect on this node",
    ),
    ("TopologyPlugin", &["none", "default"], "SLURM_TOPOLOGY_ADDR holds only the node's name"),
];

const NODE_LINE: [Rule; 1] = [("RestrictedCoresPerGPU", OFF, "it has not been tested")];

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
    ("Links", &[], "the links that NVML finds are reported instead"),
    (
        "Flags",
        &[
            "all_sharing",
            "one_sharing",
            "CountOnly",
            "nvidia_gpu_env",
            "amd_gpu_env",
            "intel_gpu_env",
            "opencl_env",
            "no_gpu_env",
        ],
        "it has no effect on this node",
    ),
];

fn unsupported_values(line: &Line, rules: &[Rule], severity: Severity) -> Vec<Gap> {
    let breach = |(key, allowed, consequence): &Rule| {
        // A plugin's name may have a type prefix: `auth/munge` or `munge`.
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
            severity,
        })
    };
    rules.iter().filter_map(breach).collect()
}

pub fn unsupported_parameters(words: &[String]) -> Vec<Gap> {
    const KNOWN: &[&str] =
        &["config_overrides", "numa_node_as_socket", "l3cache_as_socket", "shutdown_on_reboot"];
    let line =
        Line { place: String::new(), pairs: vec![("SlurmdParameters".into(), words.join(","))] };
    unsupported_values(
        &line,
        &[("SlurmdParameters", KNOWN, "it has no effect on this node")],
        Severity::Warning,
    )
}

/// What the running slurmctld uses that we refuse, whatever the node's own files say. `values` lack their keys.
pub fn refused_in(values: &[String]) -> impl Iterator<Item = Gap> {
    let refused = [
        ("TLSType", "tls/s2n", TLS, Severity::Fatal),
        ("SlurmctldParameters", "enable_stepmgr", STEP_MANAGER, Severity::Drain),
    ];
    let is_used = |word| values.iter().flat_map(|value| value.split(',')).any(|it| it == word);
    refused.into_iter().filter(move |it| is_used(it.1)).map(|(key, word, consequence, severity)| {
        Gap { setting: format!("{key}={word}"), consequence, severity }
    })
}

fn draining(settings: &Line, node: &Line) -> Vec<Gap> {
    let has_hooks = ["Prolog", "Epilog"].iter().any(|key| settings.get(key).is_some());
    let conditional = [
        ("SlurmctldParameters", "enable_stepmgr", true, STEP_MANAGER),
        (
            "PrologFlags",
            "RunInJob",
            has_hooks,
            "the Prolog and Epilog would act on the whole node, not on the job",
        ),
        (
            "LaunchParameters",
            "enable_nss_slurm",
            uses_nss_slurm(),
            "jobs could not look up their own user and groups",
        ),
    ];
    let mut gaps = unsupported_values(settings, &DRAINING, Severity::Drain);
    for (key, word, matters, consequence) in conditional {
        if matters && settings.has_word(key, word) {
            gaps.push(Gap {
                setting: format!("{key}={word}"),
                consequence,
                severity: Severity::Drain,
            });
        }
    }
    if node.get("Features").or(node.get("Feature")).is_some() {
        let rule = (
            "NodeFeaturesPlugins",
            OFF,
            "jobs could get this node while the feature that they ask for is not active",
        );
        gaps.extend(unsupported_values(settings, &[rule], Severity::Drain));
    }
    gaps
}

/// Whether `nsswitch.conf` lists the `slurm` module. If the file is missing, glibc does not use that module.
fn uses_nss_slurm() -> bool {
    let bytes = std::fs::read("/etc/nsswitch.conf").unwrap_or_default();
    let lines = logical_lines(&String::from_utf8_lossy(&bytes));
    lines.iter().any(|(_, line)| line.split([':', ' ', '\t']).any(|word| word == "slurm"))
}

/// Reports a non-GPU GRES device. Under `ConstrainDevices`, a job assumes that any device it can open is its own.
fn unfenced_device(resource: &Resource, cgroup: &Line) -> Option<Gap> {
    let is_fenced = ["gpu", "mps", "shard"].contains(&&*resource.name);
    (!is_fenced && !resource.files.is_empty()).then(|| Gap {
        setting: format!("Name={} with a File", resource.name),
        consequence: "it is counted, but every job can open it",
        severity: if cgroup.is_yes("ConstrainDevices") {
            Severity::Drain
        } else {
            Severity::Warning
        },
    })
}

pub fn gaps(
    settings: &Line,
    node: &Line,
    cgroup: &Line,
    gres: &[Line],
    placed: &[Resource],
) -> Vec<Gap> {
    let mut gaps = unsupported_values(settings, &FATAL, Severity::Fatal);
    let has_key = |key| super::authentication::names(settings, key, "slurm");
    if has_key("AuthType") != has_key("CredType") {
        let setting = "AuthType and CredType".to_owned();
        gaps.push(Gap {
            setting,
            consequence: "both must be munge, or both slurm",
            severity: Severity::Fatal,
        });
    }
    gaps.extend(draining(settings, node));
    gaps.extend(placed.iter().filter_map(|resource| unfenced_device(resource, cgroup)));
    let tables = [(settings, SLURM_CONF), (node, &NODE_LINE), (cgroup, &CGROUP_CONF)];
    for (line, rules) in tables.into_iter().chain(gres.iter().map(|line| (line, &GRES_CONF[..]))) {
        gaps.extend(unsupported_values(line, rules, Severity::Warning));
    }
    let mut add = |setting: String, consequence| {
        gaps.push(Gap { setting, consequence, severity: Severity::Warning })
    };
    let is_set = |key| settings.get(key).is_some();
    if is_set("Epilog") && !is_set("PrologFlags") {
        add(
            "Epilog without PrologFlags=Alloc".to_owned(),
            "like the Prolog, it runs only if the job starts a step on this node",
        );
    }
    if cgroup.get("ConstrainRAMSpace").is_none() {
        add("ConstrainRAMSpace unset".to_owned(), "jobs are held to their memory all the same");
    }
    gaps.dedup();
    gaps
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::site::tests::site;

    /// The settings that drain a node with these lines in `slurm.conf`, `cgroup.conf` and `gres.conf`.
    fn drains_for([main, cgroup, gres]: [&str; 3]) -> String {
        let main = format!("SlurmctldHost=a\n{main}\nNodeName=n1");
        let files = [("slurm.conf", &*main), ("cgroup.conf", cgroup), ("gres.conf", gres)];
        let gaps = site("n1", &files.map(|(name, text)| (name, text.as_bytes()))).unwrap().gaps;
        gaps.into_iter()
            .filter(|gap| gap.severity == Severity::Drain)
            .map(|gap| gap.setting)
            .collect()
    }

    #[test]
    fn settings_that_jobs_depend_on_drain_the_node() {
        let cases = [
            ("mpidefault=cray_shasta", "MpiDefault=cray_shasta"),
            ("MpiDefault=pmix_v5", ""),
            ("MpiDefault=none\nSwitchType=switch/none\nUsePAM=0\nPrEpPlugins=prep/script", ""),
            ("SwitchType=switch/nvidia_imex", ""),
            ("SwitchType=switch/hpe_slingshot", "SwitchType=switch/hpe_slingshot"),
            ("PrEpPlugins=script,prep/site", "PrepPlugins=prep/site"),
            ("SlurmctldParameters=cloud_dns,enable_stepmgr", "SlurmctldParameters=enable_stepmgr"),
            ("PrologFlags=Alloc,Serial\nEpilog=/e\nUsePAM=1", ""),
            ("PrologFlags=RunInJob\nProlog=/p", "PrologFlags=RunInJob"),
            ("PrologFlags=Serial,X11", ""),
            (
                "NodeFeaturesPlugins=helpers\nNodeName=DEFAULT Features=a",
                "NodeFeaturesPlugins=helpers",
            ),
            ("NodeFeaturesPlugins=helpers\nRebootProgram=/r\nVSizeFactor=110", ""),
        ];
        for (main, expected) in cases {
            assert_eq!(drains_for([main, "", ""]), expected, "{main}");
        }
        let fpga = "Name=fpga File=/dev/fpga[0-1]";
        assert_eq!(drains_for(["", "ConstrainDevices=yes", fpga]), "Name=fpga with a File");
        assert_eq!(drains_for(["", "", fpga]), "");
        assert_eq!(drains_for(["", "ConstrainDevices=yes", "Name=gpu File=/dev/nvidia0"]), "");
    }
}
