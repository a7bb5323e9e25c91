//! Reads `oci.conf`.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use jobfence_slurm_proto::conf::Document;
use jobfence_types::Uid;

/// The commands are patterns for `sh -c`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Runtime {
    pub start: Start,
    pub query: Option<String>,
    pub kill: Option<String>,
    pub delete: Option<String>,
    /// Patterns: where a task's files go, and where the container sees them.
    pub directory: String,
    pub mount_point: String,
    /// What ends each variable in the environment's file, if one is written.
    pub separator: Option<u8>,
    /// Regular expressions for the variables that the container, and that the commands, do not get.
    pub excluded: Option<String>,
    pub excluded_for_runtime: Option<String>,
    pub disabled_hooks: Vec<String>,
    pub ignores_config: bool,
    pub keeps_files: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Start {
    Run(String),
    CreateAndStart(String, String),
}

impl Runtime {
    /// `None` if there is no such file.
    pub fn read(path: &Path, admin: Uid) -> anyhow::Result<Option<Self>> {
        let document = Document::read_if_present(path)?;
        let settings = document.settings(path);
        let (text, place) = (|key| settings.get(key).map(str::to_owned), &settings.place);
        let start = match (text("RunTimeRun"), text("RunTimeCreate").zip(text("RunTimeStart"))) {
            (Some(run), _) => Start::Run(run),
            (None, Some((create, start))) => {
                ensure!(text("RunTimeQuery").is_some(), "{place}: RunTimeStart needs RunTimeQuery");
                Start::CreateAndStart(create, start)
            }
            // A file for `scrun` alone may have no command.
            (None, None) => return Ok(None),
        };
        document.ensure_trusted(admin)?;
        let expression = |key| {
            let checked = text(key).map(|expression| Regex::new(&expression).map(|_| expression));
            checked.transpose().with_context(|| format!("{place}: {key}"))
        };
        Ok(Some(Self {
            start,
            query: text("RunTimeQuery"),
            kill: text("RunTimeKill"),
            delete: text("RunTimeDelete"),
            directory: text("ContainerPath").unwrap_or("%m/oci-job%j-%s-task-%t".to_owned()),
            mount_point: text("MountSpoolDir").unwrap_or("/var/run/slurm/".to_owned()),
            separator: match &*text("CreateEnvFile").unwrap_or_default().to_lowercase() {
                "null" | "true" | "yes" | "y" | "1" => Some(0),
                "newline" => Some(b'\n'),
                "" | "disabled" | "false" | "no" | "n" | "0" => None,
                other => bail!("{place}: CreateEnvFile={other}; write null, newline or disabled"),
            },
            excluded: expression("EnvExclude")?,
            excluded_for_runtime: expression("RunTimeEnvExclude")?,
            disabled_hooks: settings.words("DisableHooks").map(str::to_owned).collect(),
            ignores_config: settings.is_yes("IgnoreFileConfigJson"),
            keeps_files: settings.is_yes("DisableCleanup"),
        }))
    }
}
