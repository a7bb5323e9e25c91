//! `scontrol write batch_script`.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, bail};

use super::keywords::find;
use crate::client::Client;
use crate::render::print;
use crate::submitted::{print_script, script_of};
use jobfence_types::{JobRef, OsText};

pub fn run(words: &[OsString], client: &Client) -> anyhow::Result<()> {
    let is_script =
        |word: &OsString| find(&[("batch_script", ())], &word.to_string_lossy()).is_some();
    let (name, path) = match words {
        [what, name] if is_script(what) => (name, None),
        [what, name, path] if is_script(what) => (name, Some(OsText::from(path))),
        _ => bail!("write `write batch_script ID [FILE]`; - is stdout"),
    };
    let name: JobRef = name.to_string_lossy().parse()?;
    let script = script_of(client.report(client.id_of(name)?)?.id, client)?;
    let path = path.unwrap_or_else(|| format!("slurm-{name}.sh").into());
    if path.as_bytes() == b"-" {
        return Ok(print_script(&script)?);
    }
    // Nobody else may read a script through the daemon, so a new copy is private too.
    let file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path.as_path());
    file.and_then(|mut file| file.write_all(script.as_bytes()))
        .with_context(|| format!("cannot write {path}"))?;
    Ok(print(&format!("batch script for job {name} written to {path}"))?)
}
