//! Adapts a bundle's `config.json` to one task.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use jobfence_types::{config, document};

/// The fields that we change. All others are kept.
#[derive(Serialize, Deserialize)]
pub struct Config {
    root: Root,
    #[serde(default)]
    process: Process,
    #[serde(default)]
    mounts: Vec<Value>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    hooks: Map<String, Value>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct Root {
    path: PathBuf,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Process {
    terminal: bool,
    args: Vec<String>,
    env: Vec<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Config {
    pub fn read(bundle: &Path) -> anyhow::Result<Self> {
        let path = bundle.join("config.json");
        let read = || {
            anyhow::Ok(serde_json::from_str::<Self>(&document::decode(
                &config::read_bytes(&path)?.0,
            )?)?)
        };
        let mut config =
            read().with_context(|| format!("cannot read the container's {}", path.display()))?;
        config.root.path = bundle.join(&config.root.path);
        Ok(config)
    }

    pub fn root(&self) -> &Path {
        &self.root.path
    }

    /// The bundle's own variables, which win over the job's.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let pairs = self.process.env.iter().filter_map(|entry| entry.split_once('='));
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }

    pub fn set_process(&mut self, args: Vec<String>, env: Vec<String>, terminal: bool) {
        self.process =
            Process { terminal, args, env, rest: std::mem::take(&mut self.process.rest) };
    }

    pub fn bind(&mut self, source: &Path, destination: &Path) {
        let [source, destination] = [source, destination].map(Path::to_string_lossy);
        self.mounts.push(json!({"destination": destination, "type": "none", "source": source, "options": ["rbind"]}));
    }

    pub fn remove_hooks(&mut self, kinds: &[String]) {
        self.hooks.retain(|kind, _| !kinds.contains(kind));
    }
}
