//! What GPUs a node can grant, and what a spec's GPU fields come to there.

use std::collections::BTreeMap;

use super::gpus::GresKind;
use super::{Bytes, Gpu, GpuRequest, GpuShare, Invalid, Level, ShareSize, Spec};

/// Less would not hold a CUDA context.
const LEAST_GPU_MEMORY: Bytes = Bytes::mib(64);

#[derive(Clone, Debug, Default)]
pub struct GpuOffer {
    cards: Vec<Gpu>,
    /// Why there are not more.
    limited_by: Option<String>,
    pub shards_per_gpu: u32,
    pub minimum_level: Level,
}

impl GpuOffer {
    /// Takes each card with whether it is in MIG mode.
    pub fn set_cards<'a>(
        &mut self,
        cards: impl Iterator<Item = (&'a Gpu, bool)>,
        problem: Option<&str>,
    ) {
        let (sliced, whole): (Vec<_>, Vec<_>) = cards.partition(|(_, in_mig_mode)| *in_mig_mode);
        let sliced =
            (!sliced.is_empty()).then(|| format!("{} in MIG mode cannot be granted", sliced.len()));
        self.cards = whole.into_iter().map(|(gpu, _)| gpu.clone()).collect();
        self.limited_by = problem.map(str::to_owned).or(sliced);
    }

    pub fn describe(&self) -> String {
        let mut models = BTreeMap::new();
        for gpu in &self.cards {
            *models.entry(&gpu.name).or_insert(0) += 1;
        }
        let models: Vec<String> =
            models.iter().map(|(name, count)| format!("{count} {name}")).collect();
        let has = if models.is_empty() { "no GPUs".to_owned() } else { models.join(" and ") };
        let why = self.limited_by.as_ref().map(|why| format!(" ({why})"));
        format!("this node has {has}{}", why.unwrap_or_default())
    }

    pub(super) fn resolve(
        &self,
        spec: &Spec,
    ) -> Result<(Option<GpuRequest>, Option<GpuShare>), Invalid> {
        if !spec.wants_gpus() {
            return Ok((None, None));
        }
        let (mut field, kind, asked) = match &spec.gres {
            Some(gres) => ("gres", gres.kind, gres.request.clone()),
            None => (
                "gpus",
                GresKind::Gpu,
                spec.gpus.clone().unwrap_or(GpuRequest { count: 1, model: None }),
            ),
        };
        let fraction = |of| Some(ShareSize::Fraction { parts: asked.count, of });
        let size = match (kind, spec.gpu_mem) {
            (GresKind::Gpu, None) => None,
            (GresKind::Mps, None) => fraction(100),
            (GresKind::Shard, None) => fraction(self.shards_per_gpu),
            (GresKind::Gpu, Some(bytes)) if asked.count == 1 && bytes >= LEAST_GPU_MEMORY => {
                field = "gpu_mem";
                Some(ShareSize::Memory { bytes })
            }
            (_, Some(bytes)) => {
                let mend = format!(
                    "it is a share of one GPU, of at least {LEAST_GPU_MEMORY}; give it alone, or with gpus = TYPE:1"
                );
                return Err(Invalid::new(
                    "gpu_mem",
                    format!("{bytes} cannot be granted like this: {mend}"),
                ));
            }
        };
        let alone = spec.gpu_isolation.unwrap_or_default().max(self.minimum_level) > Level::Watched;
        let share = size.map(|size| GpuShare { size, alone });
        let wanted = GpuRequest { count: if share.is_some() { 1 } else { asked.count }, ..asked };
        let of_type: Vec<&Gpu> = self.cards.iter().filter(|gpu| wanted.accepts(gpu)).collect();
        let largest = of_type.iter().map(|gpu| gpu.usable_memory_bytes).max();
        let problem = match (share, largest) {
            (Some(share), Some(largest)) if of_type.iter().all(|gpu| share.on(gpu).is_none()) => {
                format!(
                    "{share} is more than one GPU; the largest that fits the request has {largest} to give"
                )
            }
            _ if of_type.len() < wanted.count as usize => {
                format!("{wanted} cannot be granted; {}", self.describe())
            }
            _ => return Ok((Some(wanted), share)),
        };
        Err(Invalid::new(field, problem))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(json: &str) -> Result<(u32, Option<(Bytes, bool)>), String> {
        let gpu = Gpu::sample(0, "A30", "");
        let mut offer = GpuOffer { shards_per_gpu: 8, ..GpuOffer::default() };
        offer.set_cards([(&gpu, false); 2].into_iter(), None);
        let (wanted, share) =
            offer.resolve(&serde_json::from_str(json).unwrap()).map_err(|invalid| invalid.field)?;
        Ok((
            wanted.map_or(0, |wanted| wanted.count),
            share.map(|share| (share.on(&gpu).unwrap(), share.alone)),
        ))
    }

    #[test]
    fn every_kind_of_share_has_a_memory_limit() {
        for json in [r#"{"gpu_mem": 250}"#, r#"{"gres": "mps:25"}"#, r#"{"gres": "shard:a30:2"}"#] {
            assert_eq!(resolve(json), Ok((1, Some((Bytes::mib(250), false)))), "{json}");
        }
        assert_eq!(
            resolve(r#"{"gpu_mem": 250, "gpu_isolation": "kernel"}"#),
            Ok((1, Some((Bytes::mib(250), true))))
        );
        assert_eq!(
            (resolve(r#"{"gpus": 2}"#), resolve(r#"{"gres": "mps:0"}"#)),
            (Ok((2, None)), Ok((0, None)))
        );
    }

    #[test]
    fn refuses_a_share_that_no_card_can_give() {
        let cases = [
            (r#"{"gpu_mem": 1001}"#, "gpu_mem"),
            (r#"{"gpu_mem": 0}"#, "gpu_mem"),
            (r#"{"gpu_mem": 100, "gpus": 2}"#, "gpu_mem"),
            (r#"{"gpu_mem": 100, "gres": "mps:1"}"#, "gpu_mem"),
            (r#"{"gres": "mps:101"}"#, "gres"),
            (r#"{"gres": "shard:9"}"#, "gres"),
        ];
        for (json, field) in cases {
            assert_eq!(resolve(json), Err(field.to_owned()), "{json}");
        }
    }
}
