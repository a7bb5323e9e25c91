//! Runs one of this program's roles for an answer. Code that may hang, crash or change its process runs there.

use std::io::{Read, Seek, Write};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use jobfence_types::printable;

/// Libraries may write to stdout too, so the answer is the line that starts with this.
const MARK: &str = "jobfence-answer ";

/// `arguments` start with the role. If the helper fails, the error is its last line.
pub async fn ask<T: DeserializeOwned>(arguments: &[&str], timeout: Duration) -> anyhow::Result<T> {
    // A file, since a pipe would be kept open by whatever the helper leaves running.
    let mut said = jobfence_sys::memory_file(&[])?;
    let mut helper = tokio::process::Command::new("/proc/self/exe");
    helper.arg0("jobfence").args(arguments).env_clear().stdin(Stdio::null()).kill_on_drop(true);
    helper.stdout(said.try_clone()?).stderr(said.try_clone()?);
    let status =
        tokio::time::timeout(timeout, helper.status()).await.ok().context("it hangs")??;
    said.rewind()?;
    let mut bytes = Vec::new();
    said.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    match (text.lines().rev().find_map(|line| line.strip_prefix(MARK)), text.lines().last()) {
        (Some(answer), _) if status.success() => Ok(serde_json::from_str(answer)?),
        (_, Some(line)) if status.code().is_some() => {
            bail!("{}", printable(line.trim_start_matches("jobfence: ")))
        }
        _ => bail!("it has ended with {status}"),
    }
}

/// For the helper.
pub fn answer(value: &impl Serialize) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "\n{MARK}{}", serde_json::to_string(value)?)?)
}
