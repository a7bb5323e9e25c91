//! Translates a script's `#PBS` and `#BSUB` lines into `sbatch` options, as Slurm does.

use std::ffi::OsString;

use super::header::directives;
use crate::say;

/// Each option that takes a value, with Slurm's name for it.
const PBS: [(&str, &str); 11] = [
    ("-N", "job-name"),
    ("-o", "output"),
    ("-e", "error"),
    ("-q", "partition"),
    ("-A", "account"),
    ("-M", "mail-user"),
    ("-J", "array"),
    ("-t", "array"),
    ("-d", "chdir"),
    ("-w", "chdir"),
    ("-a", "begin"),
];
const BSUB: [(&str, &str); 7] = [
    ("-J", "job-name"),
    ("-o", "output"),
    ("-e", "error"),
    ("-q", "partition"),
    ("-n", "ntasks"),
    ("-M", "mem-per-cpu"),
    ("-cwd", "chdir"),
];

/// Returns the directives as `sbatch` options, and warns of each that has no equivalent.
pub fn translated(script: &[u8]) -> anyhow::Result<Vec<OsString>> {
    let mut options = Vec::new();
    for (prefix, names) in [("#PBS", &PBS[..]), ("#BSUB", &BSUB)] {
        for (number, words) in directives(script, prefix)? {
            let mut words = words.iter().map(|word| word.to_string_lossy()).peekable();
            while let Some(option) = words.next() {
                let value = words.next_if(|next| !next.starts_with('-')).unwrap_or_default();
                let plain = names
                    .iter()
                    .find(|(own, _)| *own == option)
                    .map(|(_, name)| vec![format!("--{name}={value}")]);
                match plain.or_else(|| special(prefix, &option, &value)) {
                    Some(found) => options.extend(found.into_iter().map(OsString::from)),
                    None => say(format!(
                        "warning: line {number}: {prefix} {option} {value} has no effect here"
                    )),
                }
            }
        }
    }
    Ok(options)
}

fn special(prefix: &str, option: &str, value: &str) -> Option<Vec<String>> {
    Some(vec![match (prefix, option, value) {
        ("#PBS", "-l", _) => {
            return value
                .split(',')
                .map(resource)
                .collect::<Option<Vec<_>>>()
                .map(|all| all.concat());
        }
        // These ask for the default behaviour.
        ("#PBS", "-V", _) | ("#PBS", "-j", "oe") => return Some(Vec::new()),
        ("#PBS", "-v", _) => format!("--export=ALL,{value}"),
        ("#PBS", "-h", _) => "--hold".to_owned(),
        ("#PBS", "-r", "n") => "--no-requeue".to_owned(),
        ("#PBS", "-r", "y") => "--requeue".to_owned(),
        ("#PBS", "-W", _) => format!("--dependency={}", value.strip_prefix("depend=")?),
        ("#PBS", "-m", _) => {
            let kinds = [('a', "FAIL"), ('b', "BEGIN"), ('e', "END"), ('n', "NONE")];
            let wanted = kinds
                .into_iter()
                .filter(|(letter, _)| value.contains(*letter))
                .map(|(_, kind)| kind);
            format!("--mail-type={}", wanted.collect::<Vec<_>>().join(","))
        }
        ("#BSUB", "-x", _) => "--exclusive".to_owned(),
        // LSF's `-W` is hours and minutes.
        ("#BSUB", "-W", _) => format!("--time={value}:00"),
        _ => return None,
    }])
}

/// One item of `-l`, as in `walltime=1:00:00` or `nodes=1:ppn=4`.
fn resource(item: &str) -> Option<Vec<String>> {
    let parts: Vec<&str> =
        if item.starts_with("walltime=") { vec![item] } else { item.split(':').collect() };
    let option = |part: &str| {
        let (key, value) = part.split_once('=')?;
        let name = match key {
            "walltime" => "time",
            "mem" => "mem",
            "nodes" | "select" => "nodes",
            "ppn" | "mpiprocs" => "ntasks-per-node",
            "ncpus" => "mincpus",
            "ngpus" | "gpus" => "gpus",
            _ => return None,
        };
        Some(format!("--{name}={value}"))
    };
    parts.into_iter().map(option).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_slurm_does() {
        let script =
            b"#!/bin/sh\n#PBS -N a -V -l nodes=1:ppn=2,walltime=1:00:00 -m ae\n#BSUB -W 1:30\n";
        let expected = [
            "--job-name=a",
            "--nodes=1",
            "--ntasks-per-node=2",
            "--time=1:00:00",
            "--mail-type=FAIL,END",
            "--time=1:30:00",
        ];
        assert_eq!(translated(script).unwrap(), expected);
    }
}
