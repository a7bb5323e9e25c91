//! SPANK plugins, and what they may ask about a step.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::OsText;

/// A shared object that only root or the site's admin can change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plugin {
    pub path: PathBuf,
    pub arguments: Vec<String>,
    /// Whether an error that it returns fails the step.
    pub is_required: bool,
}

impl fmt::Display for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "SPANK plugin {}", OsText::from(self.path.file_name().unwrap_or_default()))
    }
}

/// The plugins that have a `job_prolog` or a `job_epilog`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HookPlugins {
    pub prolog: Vec<Plugin>,
    pub epilog: Vec<Plugin>,
}

/// An option of a plugin's that the user gave.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PluginOption {
    pub plugin: String,
    pub name: String,
    pub value: Option<OsText>,
}

/// A step's plugins, and the controller's facts about the step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StepPlugins {
    pub plugins: Vec<Plugin>,
    pub options: Vec<PluginOption>,
    /// The controller's number for the step.
    pub step: u32,
    pub node_count: u32,
    pub node_index: u32,
    pub task_count: u32,
    /// Those of this node's tasks.
    pub ranks: Vec<u32>,
    pub cpu_count: u32,
    pub cpus_per_task: u32,
    /// Lists such as `0-3`.
    pub job_cores: String,
    pub step_cores: String,
    pub job_memory_mib: u64,
    pub step_memory_mib: u64,
    pub restarts: u32,
    pub array_job: u32,
    pub array_task: u32,
}

impl StepPlugins {
    /// Whether the step may not run without them.
    pub fn are_needed(&self) -> bool {
        !self.options.is_empty() || self.plugins.iter().any(|plugin| plugin.is_required)
    }
}
