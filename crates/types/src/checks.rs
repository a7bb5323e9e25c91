//! Validates the names, paths, commands and scripts in a spec.

use std::collections::BTreeMap;

use super::{OsText, printable};

/// The kernel's `MAX_ARG_STRLEN`, less the final NUL.
const MAX_ARGUMENT: usize = 128 * 1024 - 1;
const MAX_PATH: usize = 4095;
const MAX_LABEL: usize = 256;
const MAX_COMMENT: usize = 1024;

/// A field that cannot be accepted, and how to fix it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct Invalid {
    pub field: String,
    pub problem: String,
}

impl Invalid {
    pub fn new(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { field: field.into(), problem: problem.into() }
    }
}

pub(super) fn check_program(command: &[OsText]) -> Result<(), Invalid> {
    match command.first() {
        Some(program) if !program.0.is_empty() => check_path("command[0]", program),
        _ => Err(Invalid::new(
            "command",
            "there is no program to run; name one, as in `-- python train.py`",
        )),
    }
}

pub(super) fn check_script(script: &OsText) -> Result<(), Invalid> {
    let first_line = script.as_bytes().split(|byte| *byte == b'\n').next().unwrap_or_default();
    let problem = if !first_line.starts_with(b"#!") {
        "it must start with an interpreter line, such as #!/bin/sh"
    } else if first_line.ends_with(b"\r") {
        "it has Windows line endings; save it with LF"
    } else {
        return Ok(());
    };
    Err(Invalid::new("script", problem))
}

/// The line number and prefix of the first `#SBATCH`-style directive before the script's first command.
pub fn first_directive(script: &[u8]) -> Option<(usize, &'static str)> {
    let lines = (1..).zip(script.split(|byte| *byte == b'\n'));
    let mut header =
        lines.take_while(|(_, line)| line.trim_ascii().first().is_none_or(|first| *first == b'#'));
    header.find_map(|(number, line)| {
        let prefixes = ["#SBATCH", "#SLURM ", "#PBS ", "#BSUB "];
        let prefix = prefixes.into_iter().find(|prefix| line.starts_with(prefix.as_bytes()))?;
        Some((number, prefix.trim_end()))
    })
}

pub(super) fn check_process(
    command: &[OsText],
    env: &BTreeMap<String, OsText>,
    chdir: Option<&OsText>,
) -> Result<(), Invalid> {
    for (index, argument) in command.iter().enumerate() {
        check_c_string(argument, MAX_ARGUMENT)
            .map_err(|problem| Invalid::new(format!("command[{index}]"), problem))?;
    }
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) {
            let problem = format!("{name:?} is not a variable's name; it needs text, without `=`");
            return Err(Invalid::new("env", problem));
        }
        check_c_string(value, MAX_ARGUMENT.saturating_sub(name.len() + 1))
            .map_err(|problem| Invalid::new(format!("env.{}", printable(name)), problem))?;
    }
    let Some(chdir) = chdir else { return Ok(()) };
    check_path("chdir", chdir)?;
    if chdir.as_path().is_relative() {
        return Err(Invalid::new(
            "chdir",
            format!("\"{chdir}\" is relative; give an absolute path"),
        ));
    }
    Ok(())
}

pub fn check_path(field: &str, path: &OsText) -> Result<(), Invalid> {
    if path.0.is_empty() {
        return Err(Invalid::new(field, "the path is empty; give one, or leave the field out"));
    }
    check_c_string(path, MAX_PATH).map_err(|problem| Invalid::new(field, problem))
}

fn check_c_string(text: &OsText, longest: usize) -> Result<(), String> {
    let length = text.as_bytes().len();
    if length > longest {
        Err(format!("it has {length} bytes; the kernel takes at most {longest}"))
    } else if text.as_bytes().contains(&0) {
        Err("it holds a NUL byte, which the kernel cannot pass on; remove it".to_owned())
    } else {
        Ok(())
    }
}

pub fn check_label(field: &str, label: &str) -> Result<(), Invalid> {
    check_line(field, label, MAX_LABEL)
}

pub fn check_comment(comment: &str) -> Result<(), Invalid> {
    check_line("comment", comment, MAX_COMMENT)
}

fn check_line(field: &str, label: &str, longest: usize) -> Result<(), Invalid> {
    if label.is_empty() || label.len() > longest {
        let problem = format!("it has {} bytes; give 1 to {longest}", label.len());
        Err(Invalid::new(field, problem))
    } else if printable(label) != label {
        Err(Invalid::new(field, format!("{label:?} holds control characters; remove them")))
    } else {
        Ok(())
    }
}

pub(super) fn at_most_one(fields: &[(&str, bool)]) -> Result<(), Invalid> {
    let mut given = fields.iter().filter(|(_, given)| *given).map(|(field, _)| *field);
    match (given.next(), given.next()) {
        (Some(first), Some(second)) => Err(Invalid::new(
            second,
            format!("it cannot be combined with {first}; give one of them"),
        )),
        _ => Ok(()),
    }
}
