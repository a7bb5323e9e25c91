//! Types for GPU requests (`--gpus`, `--gres`), a node's cards, and GPU usage.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::size::count;
use super::value::{BadValue, text_value};
use super::{Bytes, CpuSet, GpuShare, Level, is_profile_name};

/// Slurm's `--gpus`: `[TYPE:]COUNT`.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuRequest {
    pub count: u32,
    /// Words of the model's name, in lower case and joined by `_`.
    pub model: Option<String>,
    /// With this, the request is for MIG slices.
    pub profile: Option<String>,
}

impl GpuRequest {
    /// Whole words must match, so that `a10` gets no A100.
    pub fn accepts(&self, gpu: &Gpu) -> bool {
        self.model
            .as_ref()
            .is_none_or(|model| format!("_{}_", words(&gpu.name)).contains(&format!("_{model}_")))
    }

    pub(super) fn accepts_slice(
        &self,
        share: Option<GpuShare>,
        gpu: &Gpu,
        profile: &str,
        memory: Bytes,
    ) -> bool {
        self.accepts(gpu)
            && match (&self.profile, share) {
                (Some(named), _) => named == profile,
                (None, share) => share.is_some_and(|share| share.fits_in_slice(memory)),
            }
    }
}

fn words(name: &str) -> String {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_ascii_lowercase()
}

impl FromStr for GpuRequest {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let lower = text.trim().to_ascii_lowercase();
        let (kind, count) =
            lower.split_once(':').map_or((None, &*lower), |(kind, count)| (Some(kind), count));
        // Slurm names a slice's type `1g.10gb` or `a100_1g.10gb`.
        let (model, profile) = match kind.map(|kind| kind.rsplit_once('_').ok_or(kind)) {
            Some(Ok((model, last))) if is_profile_name(last) => (Some(model), Some(last)),
            Some(Err(only)) if is_profile_name(only) => (None, Some(only)),
            _ => (kind, None),
        };
        let (model, profile) = (model.map(words), profile.map(str::to_owned));
        match count.parse() {
            Ok(count) if model.as_ref().is_none_or(|model| (1..=64).contains(&model.len())) => {
                Ok(Self { count, model, profile })
            }
            _ => {
                let fix = "write [TYPE:]COUNT, such as 2, a100:1 or 1g.10gb:1";
                Err(BadValue::new(text, "a GPU request", fix))
            }
        }
    }
}

impl fmt::Display for GpuRequest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind: Vec<&str> = self.model.iter().chain(&self.profile).map(String::as_str).collect();
        if !kind.is_empty() {
            write!(f, "{}:", kind.join("_"))?;
        }
        self.count.fmt(f)
    }
}

text_value!(GpuRequest, "a100:2", "Whole GPUs or MIG slices: [TYPE:]COUNT.", GpuRequest::to_string);

/// Slurm's `--gres`: `NAME[:TYPE][:COUNT]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Gres {
    pub(super) kind: GresKind,
    pub(super) request: GpuRequest,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum GresKind {
    Gpu,
    /// Hundredths of one GPU.
    Mps,
    Shard,
}

impl Gres {
    /// `None` for a share.
    pub fn whole_gpus(&self) -> Option<u32> {
        (self.kind == GresKind::Gpu).then_some(self.request.count)
    }

    pub fn whole(request: GpuRequest) -> Self {
        Self { kind: GresKind::Gpu, request }
    }

    /// For a share, the count is in parts of one GPU.
    pub fn request(&self) -> &GpuRequest {
        &self.request
    }
}

impl FromStr for Gres {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let lower = text.trim().to_ascii_lowercase();
        let mut fields = lower.strip_prefix("gres/").unwrap_or(&lower).split(':');
        let (name, rest) = (fields.next().unwrap_or_default(), fields.collect::<Vec<_>>());
        let kind = match name {
            "gpu" | "none" => Some(GresKind::Gpu),
            "mps" => Some(GresKind::Mps),
            "shard" => Some(GresKind::Shard),
            _ => None,
        };
        let request = match rest[..] {
            [] if name == "none" => "0".to_owned(),
            [] => "1".to_owned(),
            [model] if model.contains(char::is_alphabetic) => format!("{model}:1"),
            _ => rest.join(":"),
        };
        let fix = "write one of gpu, mps or shard, then [:TYPE][:COUNT]";
        let gres = kind.zip(request.parse().ok()).filter(|_| !text.contains(','));
        gres.map(|(kind, request)| Self { kind, request })
            .ok_or_else(|| BadValue::new(text, "a resource", fix))
    }
}

impl fmt::Display for Gres {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", format!("{:?}", self.kind).to_lowercase(), self.request)
    }
}

text_value!(Gres, "gpu:a100:2", "gpu, mps or shard, then [:TYPE][:COUNT].", Gres::to_string);

/// One card. Its minor number, NVML index and CUDA ordinal all differ: it is known by its UUID,
/// and fenced by its minor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
    /// As in `/dev/nvidia<minor>`.
    pub minor: u32,
    /// NVML's, as in `nvidia-smi -i`. Null in the report of a job from an earlier release.
    pub index: Option<u32>,
    /// As sysfs writes it: `0000:3b:00.0`.
    pub pci_address: String,
    /// 0 for a card that has no memory of its own.
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub memory_bytes: Bytes,
    /// What shares may add up to: less what the driver keeps, what a display takes, and some headroom.
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub usable_memory_bytes: Bytes,
    /// Empty if the driver does not say.
    #[schema(value_type = String)]
    pub near_cpus: CpuSet,
    /// Where the kernel has the card's memory as a NUMA node, as on GH200 and GB200.
    pub numa_node: Option<u16>,
    /// For each NVLink that leads straight to another card, that card's PCI address.
    #[serde(default)]
    pub nvlink_peers: Vec<String>,
    /// The level at which a share of it is held; `none` if it cannot be shared.
    #[serde(default)]
    pub share_level: Level,
}

impl Gpu {
    /// The model name in the form that a request uses.
    pub fn model(&self) -> String {
        words(&self.name)
    }

    /// The card's number for hooks and Slurm's variables: the NVML index, or the minor in an earlier release's job.
    pub fn host_number(&self) -> u32 {
        self.index.unwrap_or(self.minor)
    }

    /// Whether the kernel manages the card's memory, so that only per-process figures show what jobs use.
    pub fn has_system_memory(&self) -> bool {
        self.numa_node.is_some() || self.memory_bytes.0 == 0
    }

    pub fn links_to(&self, other: &Self) -> usize {
        self.nvlink_peers.iter().filter(|peer| **peer == other.pci_address).count()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GpuUsage {
    /// Sampled, and summed over the job's GPUs or, for a share, over its processes.
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub memory_peak_bytes: Bytes,
    /// The mean part of the time in which a kernel ran, from 0 to 1. Null for a slice.
    pub utilization: Option<f64>,
    /// Time for which NVML gave no reading, so that a peak or a fault may have been missed.
    pub unwatched_seconds: f64,
}

/// Why a GPU is unfit for further jobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GpuFault {
    pub uuid: String,
    pub reason: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_slurms_forms() {
        let cases = [
            ("gpu", "1"),
            ("GPU:2", "2"),
            ("gpu:A100", "a100:1"),
            ("gres/gpu:rtx-4090:3", "rtx_4090:3"),
            ("none", "0"),
            ("gpu:1G.10gb", "1g.10gb:1"),
            ("gpu:NVIDIA_A100_1g.10gb+me:2", "nvidia_a100_1g.10gb+me:2"),
        ];
        for (text, request) in cases {
            assert_eq!(text.parse::<Gres>().unwrap().request.to_string(), request);
        }
        for text in
            ["nic:1", "gpu:", "gpu:-1", "gpu:1.5", "gpu:a100:x", "gpu:1,mps:10", "gpu:1,gpu"]
        {
            assert!(text.parse::<Gres>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_type_matches_whole_words() {
        let gpu = Gpu::sample(0, "NVIDIA A100-SXM4-80GB", "");
        let accepts = |text: &str| text.parse::<GpuRequest>().unwrap().accepts(&gpu);
        assert!(accepts("1") && accepts("a100:1") && accepts("A100_SXM4:1") && accepts("80gb:1"));
        assert!(!accepts("a10:1") && !accepts("h100:1"));
    }
}
