//! The `[gpu]` table.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::count;
use crate::{Bytes, Invalid, Level, Span};

/// The XIDs that NVIDIA's catalogue attributes to the application, or lists as informational.
#[rustfmt::skip]
pub const HARMLESS_XIDS: [u64; 70] = [
    8, 11, 13, 14, 25, 31, 32, 37, 38, 39, 40, 41, 43, 44, 45, 60, 63, 66, 67, 68, 69, 70, 71, 72,
    75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, 92, 93, 94, 96, 97, 98, 99, 100, 101, 102, 103, 104,
    105, 106, 107, 108, 121, 126, 127, 128, 129, 130, 131, 132, 133, 134, 135, 137, 139, 141, 152,
    153, 157, 160, 161,
];

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpu {
    pub nvml_library: PathBuf,
    pub minimum_level: Level,
    pub shards_per_gpu: NonZeroU32,
    pub timeout: Span,
    pub harmless_xids: Vec<u64>,
    /// Whether a card is withheld until it has joined its NVLink fabric.
    pub require_fabric: bool,
    /// Names or paths of programs that may use a card outside jobs without the card being withheld from jobs.
    pub tolerated_programs: Vec<String>,
    /// Additional NVIDIA device nodes that GPU jobs may open.
    pub allowed_devices: Vec<PathBuf>,
    pub mps: bool,
    pub mps_control: PathBuf,
    pub mps_memory: Bytes,
    /// Profile names, by a card's UUID, its minor number, or `all`.
    pub mig_layout: BTreeMap<String, Vec<String>>,
}

impl Gpu {
    /// The MIG profiles of a card's fixed layout. `None` if its slices are created on demand.
    pub fn layout_of(&self, gpu: &crate::Gpu) -> Option<&[String]> {
        let names = [&*gpu.uuid, &gpu.minor.to_string(), "all"];
        names.iter().find_map(|name| self.mig_layout.get(*name)).map(Vec::as_slice)
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        const MIN_MPS_MEMORY: Bytes = Bytes::mib(16);
        if self.mps_memory < MIN_MPS_MEMORY || !self.mps_memory.0.is_multiple_of(1 << 20) {
            let problem = format!(
                "{} will not do; give whole MiB, at least {MIN_MPS_MEMORY}",
                self.mps_memory
            );
            return Err(Invalid::new("gpu.mps_memory", problem));
        }
        if self.tolerated_programs.iter().any(|name| Path::new(name).file_name().is_none()) {
            let problem = "each must be a program's file name, such as \"ollama\", or its path";
            return Err(Invalid::new("gpu.tolerated_programs", problem));
        }
        if let Some(path) = self.allowed_devices.iter().find(|path| !is_non_card_device(path)) {
            let problem = format!(
                "{path:?} will not do; name one node below /dev that is not a card's, such as \"/dev/nvidia-modeset\""
            );
            return Err(Invalid::new("gpu.allowed_devices", problem));
        }
        for (card, profiles) in &self.mig_layout {
            let is_minor = card.parse::<u32>().is_ok_and(|minor| minor.to_string() == *card);
            let problem = if !(card == "all" || card.starts_with("GPU-") || is_minor) {
                format!("{card:?} names no card; use a UUID, a minor number or `all`")
            } else if let Some(name) = profiles.iter().find(|name| !crate::is_profile_name(name)) {
                format!("{name:?} is not a MIG profile; write it in lower case, as in \"1g.10gb\"")
            } else {
                continue;
            };
            return Err(Invalid::new("gpu.mig_layout", problem));
        }
        Ok(())
    }
}

/// Excludes globs and `/dev/nvidiaN`, which would expose that card to every GPU job.
fn is_non_card_device(path: &Path) -> bool {
    path.to_str().and_then(|path| path.strip_prefix("/dev/")).is_some_and(|name| {
        !name.contains(['*', '?', '['])
            && name.strip_prefix("nvidia").is_none_or(|minor| minor.parse::<u32>().is_err())
    })
}

impl Default for Gpu {
    fn default() -> Self {
        Self {
            nvml_library: "libnvidia-ml.so.1".into(),
            minimum_level: Level::Watched,
            shards_per_gpu: count::<8>(),
            timeout: Span::seconds(30),
            harmless_xids: HARMLESS_XIDS.into(),
            require_fabric: true,
            tolerated_programs: Vec::new(),
            allowed_devices: Vec::new(),
            mps: true,
            mps_control: "nvidia-cuda-mps-control".into(),
            mps_memory: Bytes::mib(1024),
            mig_layout: BTreeMap::new(),
        }
    }
}
