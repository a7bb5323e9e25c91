//! The `[policy]` table.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::ControllerName;
use crate::{Bytes, Invalid, Span};

/// Clients time out after a minute, and a call to the script may first be queued behind others.
const MAX_TIMEOUT: Span = Span::seconds(20);
const MIN_MEMORY: Bytes = Bytes::mib(8);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub script: Option<PathBuf>,
    pub timeout: Span,
    pub memory: Bytes,
}

impl Default for Policy {
    fn default() -> Self {
        Self { script: None, timeout: Span::seconds(5), memory: Bytes::mib(128) }
    }
}

impl Policy {
    pub(super) fn validate(&self, controller: ControllerName) -> Result<(), Invalid> {
        let refuse = |key, problem: &str| Err(Invalid::new(format!("policy.{key}"), problem));
        if self.script.as_ref().is_some_and(|script| script.as_os_str().is_empty()) {
            return refuse("script", "the path is empty; give one, or leave the key out");
        }
        if self.script.is_some() && controller == ControllerName::Slurm {
            return refuse("script", "under Slurm, slurmctld takes the jobs; use JobSubmitPlugins");
        }
        if self.script.is_some() && controller == ControllerName::Kubernetes {
            return refuse("script", "under Kubernetes, use an admission policy");
        }
        if self.timeout.0.is_zero() || self.timeout > MAX_TIMEOUT {
            return refuse("timeout", &format!("write a time from 1ms to {MAX_TIMEOUT}"));
        }
        if self.memory < MIN_MEMORY {
            return refuse("memory", &format!("give at least {MIN_MEMORY}"));
        }
        Ok(())
    }

    pub(super) fn resolve_beside(&mut self, directory: &Path) {
        self.script = self.script.take().map(|script| directory.join(script));
    }
}
