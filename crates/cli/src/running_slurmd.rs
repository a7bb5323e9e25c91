//! Finds the flags of a slurmd that runs on this node, so that `doctor` checks the node as that slurmd sees it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::Context;

use crate::args::NodeArgs;
use crate::slurmd::SlurmdArgs;
use jobfence_types::config::{Config, ControllerName};

/// The configuration for `doctor`. `flags` is the value of `--slurmd`.
pub fn config_to_check(node: NodeArgs, flags: Option<String>) -> anyhow::Result<Config> {
    let words = flags.map(|flags| shlex::split(&flags).context("--slurmd: a quote is not closed"));
    let words = words.transpose()?.map(|words| words.into_iter().map(OsString::from).collect());
    let (is_asked, name) = (words.is_some(), node.node_name.clone());
    let Some(words) = words.or_else(|| find(name.as_deref())) else { return node.load() };
    let unlisted = if is_asked { None } else { unlisted(&words) };
    let args = SlurmdArgs::of_words(words);
    let file = node.config.or_else(|| args.as_ref().ok()?.config_file().map(Path::to_owned));
    let config = NodeArgs { config: file, node_name: name }.load()?;
    if !is_asked && config.sets(&["controller"]) && config.controller == ControllerName::Local {
        return Ok(config);
    }
    let mut config = args?.apply_to(config)?;
    config.slurm.flags.unlisted = unlisted;
    Ok(config)
}

/// The flags as one line, if the files that our unit reads lack any. A site may have them in slurmd's own unit.
fn unlisted(words: &[OsString]) -> Option<String> {
    let files = ["/etc/default/slurmd", "/etc/sysconfig/slurmd"].map(std::fs::read_to_string);
    let listed = String::from_iter(
        files.iter().flatten().flat_map(|text| text.lines()).filter(|line| !line.starts_with('#')),
    );
    let words = words.iter().filter_map(|word| word.to_str());
    let own = Vec::from_iter(words.filter(|word| !["-D", "-s", "--systemd"].contains(word)));
    // A `jobfence slurmd` has had its flags already.
    let lacks = !own.contains(&"--config") && own.iter().any(|word| !listed.contains(word));
    shlex::try_join(own).ok().filter(|_| lacks)
}

/// Looks at slurmd and `jobfence slurmd`, but not in containers. Only root can see their namespaces.
fn find(node: Option<&str>) -> Option<Vec<OsString>> {
    let network = |process: &Path| std::fs::read_link(process.join("ns/net")).ok();
    let own_network = network("/proc/self".as_ref())?;
    let flags_of = |process: &Path| {
        let list = |file| {
            let bytes = std::fs::read(process.join(file)).ok()?;
            let words = bytes.strip_suffix(&[0])?.split(|byte| *byte == 0);
            Some(Vec::from_iter(words.map(|word| OsString::from_vec(word.to_vec()))))
        };
        // By the program and not by the command line, which a user chooses for a set-uid program too.
        let (program, words) = (std::fs::read_link(process.join("exe")).ok()?, list("cmdline")?);
        let skipped =
            match (program.file_name()?.to_str()?.trim_end_matches(" (deleted)"), words.get(1)) {
                ("slurmd" | "slurmd-wlm", _) => 1,
                ("jobfence", Some(command)) if command == "slurmd" => 2,
                _ => return None,
            };
        // Any user can give a program that name, and root's own jobs are no daemons either.
        let status =
            procfs::process::Process::new_with_root(process.to_owned()).ok()?.status().ok()?;
        let users = |process: &Path| std::fs::read_link(process.join("ns/user")).ok();
        if status.ruid != 0 || status.capeff == 0 || users(process) != users("/proc/self".as_ref())
        {
            return None;
        }
        let mut flags = Vec::new();
        for entry in list("environ").unwrap_or_default() {
            match entry.to_str().and_then(|entry| entry.split_once('=')) {
                // slurmd sets this itself, for the programs that it runs.
                Some(("SLURM_CONF", path)) if !path.ends_with("/conf-cache/slurm.conf") => {
                    flags.extend(["-f", path].map(OsString::from))
                }
                Some(("SLURM_CONF_SERVER", list)) => {
                    flags.extend(["--conf-server", list].map(OsString::from))
                }
                _ => {}
            }
        }
        flags.extend_from_slice(words.get(skipped..)?);
        let is_meant = node.is_none_or(|node| match flags.iter().position(|flag| flag == "-N") {
            Some(at) => flags.get(at + 1).is_some_and(|name| name == node),
            None => true,
        });
        (is_meant && network(process)? == own_network).then_some(flags)
    };
    std::fs::read_dir("/proc").ok()?.flatten().find_map(|entry| flags_of(&entry.path()))
}
