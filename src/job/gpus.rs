//! GPUs as a job asks for them, and as a node has them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::size::count;
use super::value::{BadValue, text_value};
use super::{Bytes, CpuSet};

/// Slurm's `--gpus`: `[TYPE:]COUNT`.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuRequest {
    pub count: u32,
    /// Words of the model's name, in lower case and joined by `_`.
    pub model: Option<String>,
}

impl GpuRequest {
    /// Whole words must match, so that `a10` gets no A100.
    pub fn accepts(&self, gpu: &Gpu) -> bool {
        self.model
            .as_ref()
            .is_none_or(|model| format!("_{}_", words(&gpu.name)).contains(&format!("_{model}_")))
    }
}

fn words(name: &str) -> String {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_ascii_lowercase()
}

impl FromStr for GpuRequest {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let (model, count) = text
            .trim()
            .split_once(':')
            .map_or((None, text.trim()), |(model, count)| (Some(words(model)), count));
        match count.parse() {
            Ok(count) if model.as_ref().is_none_or(|model| (1..=64).contains(&model.len())) => {
                Ok(Self { count, model })
            }
            _ => {
                Err(BadValue::new(text, "a GPU request", "write [TYPE:]COUNT, such as 2 or a100:1"))
            }
        }
    }
}

impl fmt::Display for GpuRequest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.model.iter().try_for_each(|model| write!(f, "{model}:"))?;
        self.count.fmt(f)
    }
}

text_value!(GpuRequest, "a100:2", "Whole GPUs: [TYPE:]COUNT.", GpuRequest::to_string);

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
        let mend = "write one of gpu, mps or shard, then [:TYPE][:COUNT]";
        let gres = kind.zip(request.parse().ok()).filter(|_| !text.contains(','));
        gres.map(|(kind, request)| Self { kind, request })
            .ok_or_else(|| BadValue::new(text, "a resource", mend))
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
    /// As sysfs writes it: `0000:3b:00.0`.
    pub pci_address: String,
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub memory_bytes: Bytes,
    /// What shares may add up to: less what the driver keeps, and some headroom.
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub usable_memory_bytes: Bytes,
    /// Empty if the driver does not say.
    #[schema(value_type = String)]
    pub near_cpus: CpuSet,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GpuUsage {
    /// Sampled, and summed over the job's GPUs or, for a share, over its processes.
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub memory_peak_bytes: Bytes,
    /// The mean part of the time in which a kernel ran, from 0 to 1. Null for a share.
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
impl Gpu {
    pub fn sample(minor: u32, name: &str, near_cpus: &str) -> Self {
        Self {
            uuid: format!("GPU-{minor}"),
            name: name.to_owned(),
            minor,
            pci_address: format!("0000:{minor:02x}:00.0"),
            memory_bytes: Bytes::mib(1024),
            usable_memory_bytes: Bytes::mib(1000),
            near_cpus: near_cpus.parse().unwrap(),
        }
    }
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
