//! Runs `RebootProgram` and `PowerAction` programs, when slurmctld asks.

use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, ensure};

use super::agent::Agent;
use super::site::Site;
use jobfence_slurm_proto::conf::Line;
use jobfence_slurm_proto::wire::{PowerAction, Reboot};
use jobfence_types::{config, printable};

/// The command line of the `PowerAction` with this name. `None` if there is no such action.
fn action_named<'a>(site: &'a Site, name: &str) -> Option<anyhow::Result<&'a str>> {
    let line: &Line =
        site.power_actions.iter().find(|line| line.get("PowerAction") == Some(name))?;
    let program = line.get("Program").filter(|_| line.has_word("Location", "slurmd"));
    Some(program.with_context(|| format!("PowerAction={name} has no Program with Location=slurmd")))
}

/// `RebootProgram` is a command line, or the name of an action.
pub fn reboot_command(site: &Site) -> Option<anyhow::Result<&str>> {
    let setting = site.settings.get("RebootProgram")?;
    action_named(site, setting).or(Some(Ok(setting)))
}

/// Root runs it, so only root and SlurmUser may be able to change it.
pub fn ensure_runnable(site: &Site, command: &str) -> anyhow::Result<()> {
    let program = Path::new(command.split_whitespace().next().unwrap_or_default());
    ensure!(program.is_absolute(), "{} is not an absolute path", program.display());
    config::ensure_trusted(program, site.slurm_user).with_context(|| program.display().to_string())
}

/// `command` is the site's, and a shell reads it. `argument` stays one word. There is no timeout, as under slurmd.
async fn run(
    site: &Site,
    command: &str,
    argument: Option<&str>,
    variable: Option<(String, &Path)>,
) -> anyhow::Result<()> {
    ensure_runnable(site, command)?;
    let mut shell = tokio::process::Command::new("/bin/sh");
    shell
        .args(["-c", &format!("{command} \"$@\""), "sh"])
        .args(argument)
        .env_clear()
        .envs(variable);
    shell.env("SLURM_NODE_NAME", &site.name).env("SLURM_CONF", &site.path);
    shell.env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    // A file, since a pipe would be kept open by whatever the program leaves running.
    let mut said = jobfence_sys::memory_file(&[])?;
    let status = shell
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(said.try_clone()?)
        .stderr(said.try_clone()?)
        .status()
        .await?;
    said.rewind()?;
    let mut start = Vec::new();
    said.take(400).read_to_end(&mut start)?;
    ensure!(
        status.success(),
        "{command} ended with {status}: {}",
        printable(String::from_utf8_lossy(&start).trim())
    );
    Ok(())
}

impl Agent {
    pub async fn reboot(&self, message: Reboot) -> anyhow::Result<()> {
        let (site, name) = (self.settings.site(), message.action.lossy());
        // slurmctld has a name of its own for `RebootProgram`.
        let is_default = ["", "__rebootprog__"].contains(&&*name);
        let command = if is_default { reboot_command(&site) } else { action_named(&site, &name) };
        let command = command.context("slurm.conf has no such RebootProgram or PowerAction")??;
        let features = Some(message.features.lossy()).filter(|it| !it.is_empty());
        run(&site, command, features.as_deref(), None).await?;
        if site.has_parameter("shutdown_on_reboot") {
            self.shutdown.notify_one();
        }
        Ok(())
    }

    pub async fn run_power_action(&self, message: PowerAction) -> anyhow::Result<()> {
        let (site, name) = (self.settings.site(), message.name.lossy());
        let command = action_named(&site, &name)
            .with_context(|| format!("slurm.conf has no PowerAction={name:?}"))??;
        // In memory, so that no full disk stops it.
        let file = jobfence_sys::memory_file(message.file.bytes())?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        let has_file = !message.file.is_empty() && !message.variable.is_empty();
        run(
            &site,
            command,
            Some(&site.name),
            has_file.then(|| (message.variable.lossy(), Path::new(&path))),
        )
        .await
    }
}
