//! The environment variables and rlimits that a job or step inherits: `--export` and `--propagate`.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Context;

use super::getopt::ParsedArgs;
use crate::options::own_variables;
use jobfence_runtime::launch::{self, Environment, split_variable};
use jobfence_types::config::read_bytes;
use jobfence_types::{OsText, Rlimit};

/// Prefixes of the variables that describe the caller's own job or step, and would mislead another job.
const JOB_VARIABLE_PREFIXES: [&str; 14] = [
    "SLURM_JOB",
    "SLURM_ARRAY_",
    "SLURM_STEP",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_CPUS_",
    "SLURM_GPUS",
    "SLURM_MEM_",
    "SLURM_TASKS_",
    "SLURM_SUBMIT_",
    "SLURM_OVERCOMMIT",
    "SLURM_TRES_PER_TASK",
    "SLURM_EXPORT_ENV",
    "SLURM_RESTART_COUNT",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExportTarget {
    Script,
    /// The tasks of a new job, or of a step in a job other than the caller's.
    Tasks,
    StepOfOwnJob,
}

pub struct Exports {
    pub env: Environment,
    /// Whether `env` is to be applied on top of the user's login environment.
    pub needs_login: bool,
}

impl Exports {
    pub fn read(given: &ParsedArgs, taker: ExportTarget) -> anyhow::Result<Self> {
        let mut own = own_variables();
        own.retain(|name, _| {
            name != "SLURM_JWT"
                && (taker == ExportTarget::StepOfOwnJob
                    || !JOB_VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
        });
        let list = given.raw("export");
        let items = split(
            list.map_or(if given.has("export-file") { b"NIL" } else { b"ALL" }, OsStrExt::as_bytes),
        );
        let is = |word: &str| items.iter().any(|item| item.eq_ignore_ascii_case(word.as_bytes()));
        let mut env = own.clone();
        env.retain(|name, _| is("ALL") || name.starts_with("SLURM_"));
        for item in &items {
            if item.eq_ignore_ascii_case(b"ALL") {
                env.extend(own.clone());
                continue;
            }
            let named = || {
                own.get_key_value(&*String::from_utf8_lossy(item))
                    .map(|(name, value)| (name.clone(), value.clone()))
            };
            env.extend(split_variable(item).or_else(named));
        }
        // Only sbatch lets a value after ALL replace the caller's.
        if is("ALL") && taker != ExportTarget::Script {
            env.extend(own);
        }
        if let Some(path) = given.raw("export-file") {
            let is_descriptor = path.as_bytes().iter().all(u8::is_ascii_digit);
            let path = Path::new(if is_descriptor { "/dev/fd" } else { "" }).join(path);
            let (bytes, _) =
                read_bytes(&path).with_context(|| format!("--export-file {}", path.display()))?;
            env.extend(bytes.split(|byte| *byte == 0).filter_map(split_variable));
        }
        let is_plain = is("ALL") && items.len() == 1;
        env.extend(
            list.filter(|_| !is_plain)
                .map(|list| ("SLURM_EXPORT_ENV".to_owned(), OsText::from(list))),
        );
        Ok(Self { env, needs_login: given.has("get-user-env") || !(is_plain || is("NIL")) })
    }
}

/// Splits at commas outside quotes. The quotes stay in the value, as in Slurm.
fn split(list: &[u8]) -> Vec<Vec<u8>> {
    let (mut items, mut item, mut quote) = (Vec::new(), Vec::new(), None);
    for (place, &byte) in list.iter().enumerate() {
        match (byte, quote) {
            (_, Some(open)) if byte == open => quote = None,
            (b'"' | b'\'', None) if list[place + 1..].contains(&byte) => quote = Some(byte),
            (b',', None) => items.push(std::mem::take(&mut item)),
            _ => {}
        }
        item.extend((byte != b',' || quote.is_some()).then_some(byte));
    }
    items.into_iter().chain([item]).filter(|item| !item.is_empty()).collect()
}

/// The caller's soft limits, or those of them that `--propagate` names.
pub fn limits(given: &ParsedArgs) -> anyhow::Result<BTreeMap<Rlimit, Option<u64>>> {
    let mut limits = launch::own_soft_limits()?;
    let names: Vec<String> =
        given.list::<String>("propagate")?.iter().map(|name| name.to_lowercase()).collect();
    if !names.is_empty() && names != ["all"] {
        let named = names
            .into_iter()
            .filter(|name| name != "none")
            .map(|name| serde_json::from_value(name.into()));
        let named: Vec<Rlimit> = named.collect::<Result<_, _>>().context("invalid --propagate")?;
        limits.retain(|limit, _| named.contains(limit));
    }
    Ok(limits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_keep_a_comma_in_a_value() {
        assert_eq!(split(b"ALL,A='1,2',,B=it's"), [&b"ALL"[..], b"A='1,2'", b"B=it's"]);
    }
}
