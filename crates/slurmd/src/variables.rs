//! The environment variables that slurmd sets for tasks and hooks, and those from which it reads settings.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;

use super::allocation::{NodeResources, given};
use super::gres::{SHARED, vendor_variables};
use super::view::View;
use jobfence_runtime::launch::{
    Account, Environment, Variable, hard_limit, set_variables, split_variable, text,
};
use jobfence_slurm_proto::wire::numbers::NONE_16;
use jobfence_slurm_proto::wire::{JobCredential, Runs, Text, Version};
use jobfence_types::{OsText, Rlimit, Umask};

/// Values are truncated, so that a user cannot make a root hook fail with an oversized environment.
const MAX_HOOK_VALUE: usize = 8192;

pub fn listed(items: &[impl ToString]) -> Option<OsText> {
    text(items.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
        .filter(|_| !items.is_empty())
}

/// Run-length encodes counts in Slurm's format, such as `4(x2),2`.
pub fn folded(counts: impl Iterator<Item = u32>) -> Option<OsText> {
    let fold = |run: &[u32]| {
        if run.len() > 1 { format!("{}(x{})", run[0], run.len()) } else { run[0].to_string() }
    };
    listed(&counts.collect::<Vec<_>>().chunk_by(u32::eq).map(fold).collect::<Vec<_>>())
}

pub fn per_node(cpus: &Runs<u16>) -> impl Iterator<Item = u32> {
    cpus.each().take(1 << 16).map(u32::from)
}

/// Writes a job's unique id as Slurm does: `s`, and 13 digits of Crockford's base 32. `None` if it is unknown.
pub fn sluid(unique: u64) -> Option<OsText> {
    let digit = |place: u32| {
        "0123456789ABCDEFGHJKMNPQRSTVWXYZ".chars().nth((unique >> (5 * place) & 31) as usize)
    };
    text(String::from_iter(['s'].into_iter().chain((0..13).rev().filter_map(digit))))
        .filter(|_| unique != 0)
}

/// The submitter's environment, with the umask and resource limits parsed from it.
pub struct Inherited {
    pub env: Environment,
    pub umask: Umask,
    pub rlimits: BTreeMap<Rlimit, Option<u64>>,
    pub hard_rlimits: BTreeMap<Rlimit, Option<u64>>,
}

impl Inherited {
    pub fn read(entries: &[Text], holding: &NodeResources) -> Self {
        let mut env: Environment =
            entries.iter().map(Text::bytes).filter_map(split_variable).collect();
        let umask = env
            .get("SLURM_UMASK")
            .and_then(|mask| mask.to_string().parse().ok())
            .unwrap_or(Umask(0o022));
        let mut rlimits = BTreeMap::new();
        for (name, value) in env.extract_if(.., |name, _| name.starts_with("SLURM_RLIMIT_")) {
            let limit =
                serde_json::from_value(name["SLURM_RLIMIT_".len()..].to_lowercase().into()).ok();
            // A leading `U` marks a limit that the user asked for by name.
            let soft = value.to_string().trim_start_matches('U').parse::<u64>().ok();
            rlimits.extend(limit.zip(soft.map(|soft| Some(soft).filter(|soft| *soft != u64::MAX))));
        }
        let resident = (holding.memory_mib > 0)
            .then(|| (Rlimit::Rss, Some(holding.memory_mib.saturating_mul(1 << 20))));
        rlimits.extend(resident);
        // Only the credential's own figure becomes a hard limit, and the kernel does not enforce this one.
        let hard = resident
            .filter(|(limit, own)| hard_limit(*limit).is_none_or(|most| *own <= Some(most)));
        Self { env, umask, rlimits, hard_rlimits: hard.into_iter().collect() }
    }

    pub fn number(&self, name: &str) -> Option<u16> {
        self.env.get(name)?.0.to_str()?.parse().ok()
    }
}

fn of_job(
    job_credential: &JobCredential,
    account: &Account,
    view: &View,
) -> impl Iterator<Item = Variable> + use<> {
    [
        ("SLURM_JOB_ID", text(job_credential.step.job)),
        ("SLURM_JOBID", text(job_credential.step.job)),
        ("SLURM_JOB_UID", text(job_credential.uid)),
        ("SLURM_JOB_GID", text(job_credential.gid)),
        ("SLURM_JOB_USER", text(&account.name)),
        ("SLURM_JOB_START_TIME", text(job_credential.start)),
        ("SLURM_JOB_END_TIME", text(job_credential.end)),
        ("SLURMD_NODENAME", text(&view.site.name)),
    ]
    .into_iter()
}

/// The variables that srun sets for a step, and that the node must set for a batch script or a hook.
pub fn of_allocation(
    job_credential: &JobCredential,
    view: &View,
) -> impl Iterator<Item = Variable> + use<> {
    [
        ("SLURM_CLUSTER_NAME", text(&view.site.cluster)),
        ("SLURM_JOB_NODELIST", given(&job_credential.job_nodes)),
        ("SLURM_NODELIST", given(&job_credential.job_nodes)),
        ("SLURM_JOB_NUM_NODES", text(job_credential.node_count)),
        ("SLURM_JOB_CPUS_PER_NODE", folded(per_node(&job_credential.cpus))),
        ("SLURM_JOB_PARTITION", given(&job_credential.partition)),
        ("SLURM_JOB_QOS", given(&job_credential.qos)),
        ("SLURM_JOB_ACCOUNT", given(&job_credential.account)),
        ("SLURM_JOB_RESERVATION", given(&job_credential.reservation)),
    ]
    .into_iter()
}

/// Sets the variables that every task gets, overriding the submitter's values.
pub fn describe_step(
    env: &mut Environment,
    job_credential: &JobCredential,
    account: &Account,
    holding: &NodeResources,
    view: &View,
) {
    let whole_gpus = text(holding.gpus.len()).filter(|_| !holding.gpus.is_empty());
    let shards = holding.share.filter(|(kind, _)| SHARED[*kind] == "shard");
    let own = [
        ("SLURM_CPUS_ON_NODE", text(holding.cpu_count)),
        ("SLURM_GPUS_ON_NODE", whole_gpus.filter(|_| holding.share.is_none() || shards.is_some())),
        ("SLURM_SHARDS_ON_NODE", shards.and_then(|(_, units)| text(units))),
        ("SLURM_TOPOLOGY_ADDR", text(&view.site.name)),
        ("SLURM_TOPOLOGY_ADDR_PATTERN", text("node")),
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", holding.thread_percent(view)),
    ];
    set_variables(env, of_job(job_credential, account, view).chain(own));
    let ordinals = listed(&Vec::from_iter(0..holding.gpus.len()));
    set_variables(env, vendor_variables(&view.site).map(|name| (name, ordinals.clone())));
    // The submitter's node may keep a configless site's files in another place.
    if view.site.path.ends_with("conf-cache/slurm.conf") || !env.contains_key("SLURM_CONF") {
        env.insert("SLURM_CONF".to_owned(), (&view.site.path).into());
    }
}

impl NodeResources {
    fn thread_percent(&self, view: &View) -> Option<OsText> {
        self.share
            .filter(|(kind, _)| SHARED[*kind] == "mps")
            .and(self.fraction(view))
            .and_then(|share| text(share.thread_percent))
    }
}

/// The user chooses these, and root's hooks get them, so each name must start with `SPANK_`.
pub fn of_plugins(entries: &[Text]) -> impl Iterator<Item = (String, OsText)> {
    const MAX_COUNT: usize = 64;
    let short =
        entries.iter().map(|entry| entry.bytes().get(..MAX_HOOK_VALUE).unwrap_or(entry.bytes()));
    let prefixed = |(name, value): (String, _)| {
        (format!("SPANK_{}", name.strip_prefix("SPANK_").unwrap_or(&name)), value)
    };
    short.filter_map(split_variable).take(MAX_COUNT).map(prefixed)
}

pub fn for_hooks(
    version: Version,
    job_credential: &JobCredential,
    account: &Account,
    job: &NodeResources,
    view: &View,
) -> Environment {
    const IN_THREADS: u16 = 0x8000;
    let reserved =
        Some(job_credential.reserved_cores).filter(|count| *count != NONE_16).unwrap_or(0);
    let oversubscribe = match job_credential.oversubscribe {
        0 => "NO",
        1 => "YES",
        2 if version < Version::V45 => "USER",
        3 if version < Version::V45 => "MCS",
        _ => "OK",
    };
    let exclusive =
        ["NO", "NODE", "USER", "MCS", "TOPO"].get(usize::from(job_credential.exclusive));
    let own = [
        ("SLURM_CONF", Some((&view.site.path).into())),
        ("SLURM_JOB_COMMENT", given(&job_credential.comment)),
        ("SLURM_JOB_CONSTRAINTS", given(&job_credential.constraints)),
        ("SLURM_JOB_EXCLUSIVE", exclusive.and_then(text).filter(|_| version >= Version::V45)),
        ("SLURM_JOB_EXTRA", given(&job_credential.extra)),
        ("SLURM_JOB_LICENSES", given(&job_credential.licences)),
        (
            "SLURM_JOB_NTASKS",
            text(job_credential.task_count).filter(|_| job_credential.task_count > 0),
        ),
        ("SLURM_JOB_OVERSUBSCRIBE", text(oversubscribe)),
        ("SLURM_JOB_RESTART_COUNT", text(job_credential.restarts)),
        ("SLURM_JOB_CORE_SPEC_COUNT", text(reserved & !IN_THREADS)),
        (
            "SLURM_JOB_CORE_SPEC_TYPE",
            text(if reserved & IN_THREADS == 0 { "cores" } else { "threads" }),
        ),
        ("SLURM_JOB_STDIN", given(&job_credential.stdin)),
        ("SLURM_JOB_STDOUT", given(&job_credential.stdout)),
        ("SLURM_JOB_STDERR", given(&job_credential.stderr)),
        ("SLURM_JOB_GPUS", listed(&job.gpus)),
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", job.thread_percent(view)),
    ];
    let mut env = Environment::new();
    set_variables(
        &mut env,
        of_job(job_credential, account, view).chain(of_allocation(job_credential, view)).chain(own),
    );
    set_variables(&mut env, vendor_variables(&view.site).map(|name| (name, listed(&job.gpus))));
    for value in env.values_mut().filter(|value| value.as_bytes().len() > MAX_HOOK_VALUE) {
        *value = std::ffi::OsStr::from_bytes(&value.as_bytes()[..MAX_HOOK_VALUE]).into();
    }
    env
}
