//! Records the command line that submits a job, and prints what a job runs.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::Context;

use super::client::Client;
use jobfence_types::{JobId, OsText, printable};

/// This process's words, with the program by its name alone.
pub fn own_command_line() -> Vec<OsText> {
    let mut words = std::env::args_os();
    let program = words.next().and_then(|path| Some(Path::new(&path).file_name()?.into()));
    program.into_iter().chain(words.map(OsText)).collect()
}

/// Quoted so that a shell reads the same words.
pub fn shell_line(words: &[OsText]) -> String {
    let quoted = |word: &OsText| {
        let word = word.0.to_string_lossy();
        // shlex would quote every `--mem=1G`.
        let is_plain = !word.is_empty()
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=@%,+".contains(c));
        let quoted = shlex::try_quote(&word).ok().filter(|_| !is_plain);
        printable(quoted.as_ref().unwrap_or(&word))
    };
    Vec::from_iter(words.iter().map(quoted)).join(" ")
}

pub fn script_of(id: JobId, client: &Client) -> anyhow::Result<OsText> {
    let submitted = client
        .submitted(id)?
        .with_context(|| format!("the node does not keep what job {id} ran"))?;
    submitted.script.with_context(|| {
        format!("job {id} has no script; it runs {}", shell_line(&submitted.command))
    })
}

/// A script's lines, with control characters other than tabs escaped.
pub fn printable_lines(script: &OsText) -> Vec<String> {
    let line = |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t");
    script.0.to_string_lossy().lines().map(line).collect()
}

/// Writes the script's own bytes, except to a terminal, which another user's script must not drive.
pub fn print_script(script: &OsText) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if out.is_terminal() {
        return printable_lines(script).iter().try_for_each(|line| writeln!(out, "{line}"));
    }
    out.write_all(script.as_bytes()).and_then(|()| out.flush())
}
