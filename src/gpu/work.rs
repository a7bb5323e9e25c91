//! What the helper is asked, and what it answers. Both sides are one binary, so this has no version.

use std::fmt::Display;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::job::{Bytes, Spot};

pub const ROLE: &str = "gpu-helper";

#[derive(Serialize, Deserialize)]
pub enum Work {
    /// Answered by a `Survey`.
    Survey {
        /// A cgroup to make for a moment, on which to try the driver's memory limit.
        probe: Option<PathBuf>,
        mps_control: Option<PathBuf>,
    },
    /// Answered by a `Done` for each.
    Chores(Vec<Chore>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Chore {
    Carve(Spot),
    /// Succeeds too if nothing is there.
    Destroy(Spot),
    SetMigMode {
        gpu: String,
        enabled: bool,
    },
    /// Sets the driver's limit on a cgroup and reads it back or, without one, clears it.
    Limit {
        gpu: String,
        cgroup: PathBuf,
        limit: Option<Bytes>,
    },
}

pub type Done = Result<(), Setback>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setback {
    pub reason: String,
    /// Whether all is known to be as it was before.
    pub left_nothing: bool,
}

impl Work {
    pub fn command(&self, library: &Path) -> io::Result<Command> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("jobfence").arg(ROLE).arg(library).arg(serde_json::to_string(self)?);
        Ok(command)
    }

    /// The answer is the last line, since the driver may print too. An error is a sentence.
    pub fn answer<T: DeserializeOwned>(output: &str, ending: impl Display) -> Result<T, String> {
        serde_json::from_str(output.lines().next_back().unwrap_or_default())
            .unwrap_or_else(|_| Err(format!("the GPU helper crashed ({ending})")))
    }
}
