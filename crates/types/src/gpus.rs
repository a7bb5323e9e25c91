//! GPU requests: `--gpus` and `--gres`.

use std::fmt;
use std::str::FromStr;

use super::card::{Gpu, words};
use super::value::{BadValue, text_value};
use super::{Bytes, GpuShare, is_profile_name};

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
