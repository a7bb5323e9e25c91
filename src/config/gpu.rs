//! The `[gpu]` table.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::count;
use crate::job::{self, Bytes, Invalid, Level, Span};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpu {
    pub nvml_library: PathBuf,
    pub minimum_level: Level,
    pub shards_per_gpu: NonZeroU32,
    pub timeout: Span,
    pub harmless_xids: Vec<u64>,
    pub mps: bool,
    pub mps_control: PathBuf,
    pub mps_memory: Bytes,
    /// Profile names, by a card's UUID, its minor number, or `all`.
    pub mig_layout: BTreeMap<String, Vec<String>>,
}

impl Gpu {
    /// The slices that a card keeps, if it is not carved on demand.
    pub fn layout_of(&self, gpu: &job::Gpu) -> Option<&[String]> {
        let names = [&*gpu.uuid, &gpu.minor.to_string(), "all"];
        names.iter().find_map(|name| self.mig_layout.get(*name)).map(Vec::as_slice)
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        const LEAST_MPS_MEMORY: Bytes = Bytes::mib(16);
        if self.mps_memory < LEAST_MPS_MEMORY || !self.mps_memory.0.is_multiple_of(1 << 20) {
            let problem = format!(
                "{} will not do; give whole MiB, at least {LEAST_MPS_MEMORY}",
                self.mps_memory
            );
            return Err(Invalid::new("gpu.mps_memory", problem));
        }
        for (card, profiles) in &self.mig_layout {
            let is_minor = card.parse::<u32>().is_ok_and(|minor| minor.to_string() == *card);
            let problem = if !(card == "all" || card.starts_with("GPU-") || is_minor) {
                format!("{card:?} names no card; use a UUID, a minor number or `all`")
            } else if let Some(name) = profiles.iter().find(|name| !job::is_profile_name(name)) {
                format!("{name:?} is not a MIG profile; write it in lower case, as in \"1g.10gb\"")
            } else {
                continue;
            };
            return Err(Invalid::new("gpu.mig_layout", problem));
        }
        Ok(())
    }
}

impl Default for Gpu {
    fn default() -> Self {
        Self {
            nvml_library: "libnvidia-ml.so.1".into(),
            minimum_level: Level::Watched,
            shards_per_gpu: count::<8>(),
            timeout: Span::seconds(30),
            // Those that NVIDIA's catalogue lays at the application's door, or only has recorded.
            harmless_xids: vec![8, 11, 13, 25, 31, 32, 43, 45, 63, 68, 69, 92, 94, 121, 137],
            mps: true,
            mps_control: "nvidia-cuda-mps-control".into(),
            mps_memory: Bytes::mib(256),
            mig_layout: BTreeMap::new(),
        }
    }
}
