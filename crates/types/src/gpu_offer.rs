//! Resolves a spec's GPU fields against the GPUs that a node can grant.

use std::collections::BTreeMap;

use super::gpus::GresKind;
use super::{Bytes, Gpu, GpuRequest, GpuShare, Invalid, Level, SHARE_OVERHEAD, ShareSize, Spec};

#[derive(Clone, Debug, Default)]
pub struct GpuOffer {
    pub cards: Vec<CardOffer>,
    /// The number of cards in the node, even if `cards` lists only some.
    pub card_count: u32,
    /// Why `cards` has no more entries, for error messages.
    pub limited_by: Option<String>,
    pub shards_per_gpu: u32,
    pub minimum_level: Level,
    /// RAM for each share's MPS daemon; 0 if the node has no MPS.
    pub mps_memory: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CardOffer {
    pub gpu: Gpu,
    /// For a card in MIG mode: every kind of slice that it could hold, though not all at once.
    pub slices: Option<Vec<SliceOffer>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SliceOffer {
    pub profile: String,
    pub memory: Bytes,
    pub count: u32,
}

impl GpuOffer {
    pub fn describe(&self) -> String {
        let mut models = BTreeMap::new();
        for card in &self.cards {
            let mode = card.slices.as_ref().map(|slices| {
                let names: Vec<&str> = slices.iter().map(|slice| &*slice.profile).collect();
                format!(
                    " in MIG mode ({})",
                    if names.is_empty() { "no slices".to_owned() } else { names.join(", ") }
                )
            });
            *models.entry((&card.gpu.name, mode.unwrap_or_default())).or_insert(0) += 1;
        }
        let models: Vec<String> =
            models.iter().map(|((name, mode), count)| format!("{count} {name}{mode}")).collect();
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
        let any = || GpuRequest { count: 1, model: None, profile: None };
        let (field, kind, asked) = match (&spec.gres, &spec.gpus) {
            (Some(gres), _) => ("gres", gres.kind, gres.request.clone()),
            (None, gpus) => ("gpus", GresKind::Gpu, gpus.clone().unwrap_or_else(any)),
        };
        let field = if spec.gpu_mem.is_some() { "gpu_mem" } else { field };
        if spec.no_mps && kind == GresKind::Mps {
            let problem =
                "only MPS can hold a job to a percentage of the threads; ask with gpu_mem or shard";
            return Err(Invalid::new("no_mps", problem));
        }
        let size = self.share_size(kind, &asked, spec.gpu_mem);
        let share = size.map_err(|problem| Invalid::new(field, problem))?.map(|size| GpuShare {
            size,
            least_level: spec
                .gpu_isolation
                .unwrap_or_default()
                .max(self.minimum_level)
                .max(Level::Watched),
            thread_percent: if kind == GresKind::Mps { asked.count } else { 100 },
            mps_memory_bytes: if spec.no_mps { Bytes(0) } else { self.mps_memory },
        });
        let wanted = GpuRequest { count: if share.is_some() { 1 } else { asked.count }, ..asked };
        match self.shortfall(&wanted, share) {
            Some(problem) => Err(Invalid::new(field, problem)),
            None => Ok((Some(wanted), share)),
        }
    }

    fn share_size(
        &self,
        kind: GresKind,
        asked: &GpuRequest,
        gpu_mem: Option<Bytes>,
    ) -> Result<Option<ShareSize>, String> {
        let fraction = |of| Ok(Some(ShareSize::Fraction { parts: asked.count, of }));
        match (kind, gpu_mem) {
            (GresKind::Gpu, None) => Ok(None),
            _ if asked.profile.is_some() => {
                Err("a MIG slice has a size of its own, and is not shared; ask for the slice alone"
                    .to_owned())
            }
            (GresKind::Mps, None) => fraction(100),
            (GresKind::Shard, None) => fraction(self.shards_per_gpu),
            (_, Some(bytes)) if bytes < GpuShare::MIN => Err(format!(
                "{bytes} is too little to hold a CUDA context; ask for at least {} (a number without a unit means MiB)",
                GpuShare::MIN
            )),
            (GresKind::Gpu, Some(bytes)) if asked.count == 1 => {
                Ok(Some(ShareSize::Memory { bytes: Bytes::mib(bytes.0.div_ceil(1 << 20)) }))
            }
            (_, Some(bytes)) => Err(format!(
                "{bytes} cannot be granted like this: it is a share of one GPU; give it alone, or with gpus = TYPE:1"
            )),
        }
    }

    /// The proportion of `whole` that goes with the requested GPUs: each card of the node gets an equal part, and
    /// a share or slice gets its fraction of that. If several cards or slices match, the smallest result counts.
    pub(super) fn part_of(&self, whole: u32, wanted: &GpuRequest, share: Option<GpuShare>) -> u32 {
        let of_a_card = |CardOffer { gpu, slices }: &CardOffer| match (slices, share) {
            (Some(slices), _) => slices
                .iter()
                .filter(|slice| wanted.accepts_slice(share, gpu, &slice.profile, slice.memory))
                .map(|slice| (slice.memory.0, gpu.memory_bytes.0))
                .min(),
            (None, _) if wanted.profile.is_some() || !wanted.accepts(gpu) => None,
            (None, None) => Some((1, 1)),
            (None, Some(GpuShare { size: ShareSize::Fraction { parts, of }, .. })) => {
                Some((parts.into(), of.into()))
            }
            (None, Some(share)) => {
                Some((share.on(gpu)?.0 + SHARE_OVERHEAD.0, gpu.usable_memory_bytes.0))
            }
        };
        let parts = self.cards.iter().filter_map(of_a_card).filter_map(|(parts, of)| {
            (u128::from(whole) * u128::from(wanted.count) * u128::from(parts))
                .checked_div(u128::from(of) * u128::from(self.card_count))
        });
        parts.min().and_then(|part| u32::try_from(part).ok()).unwrap_or(0).min(whole)
    }

    /// Why even an idle node could not grant this.
    fn shortfall(&self, wanted: &GpuRequest, share: Option<GpuShare>) -> Option<String> {
        let mut available = 0;
        let mut largest = None;
        for CardOffer { gpu, slices } in self.cards.iter().filter(|card| wanted.accepts(&card.gpu))
        {
            if slices.is_none() && wanted.profile.is_none() {
                available += u32::from(share.is_none_or(|share| share.on(gpu).is_some()));
                largest = largest
                    .max(Some(Bytes(gpu.usable_memory_bytes.0.saturating_sub(SHARE_OVERHEAD.0))));
            }
            for slice in slices.iter().flatten() {
                if wanted.accepts_slice(share, gpu, &slice.profile, slice.memory) {
                    available += slice.count;
                }
                if share.is_some_and(|share| share.fits_in_slice(Bytes(u64::MAX))) {
                    largest = largest.max(Some(slice.memory));
                }
            }
        }
        (available < wanted.count).then(|| match share.zip(largest) {
            Some((_, Bytes(0))) => {
                "the GPUs that fit the request have no memory to share; ask for a whole one".to_owned()
            }
            Some((GpuShare { size: ShareSize::Fraction { parts, of }, .. }, _)) if parts <= of => {
                format!("{parts}/{of} of a GPU is too little here to hold a CUDA context; ask for more")
            }
            Some((share, largest)) => format!(
                "{share} is more than one GPU; the largest that fits the request has {largest} to give, after what its driver and any display take"
            ),
            None => {
                let asked = share.map_or_else(|| wanted.to_string(), |share| format!("a share of {share}"));
                let is_sliced = |card: &CardOffer| card.slices.is_some() && wanted.accepts(&card.gpu);
                let wants_cards = wanted.profile.is_none() && share.is_none();
                let advice = (wants_cards && self.cards.iter().any(is_sliced))
                    .then_some("; a card in MIG mode gives only slices, as in 1g.10gb:1");
                format!("{asked} cannot be granted; {}{}", self.describe(), advice.unwrap_or_default())
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Resolves against a node with two whole cards, and one card with two slices.
    fn resolve(json: &str) -> Result<(u32, Option<Bytes>), String> {
        let gpu = Gpu::sample(0, "A30", "");
        let slice = SliceOffer { profile: "1g.6gb".to_owned(), memory: Bytes::mib(900), count: 2 };
        let cards =
            [None, None, Some(vec![slice])].map(|slices| CardOffer { gpu: gpu.clone(), slices });
        let offer = GpuOffer { shards_per_gpu: 8, cards: cards.into(), ..GpuOffer::default() };
        let (wanted, share) =
            offer.resolve(&serde_json::from_str(json).unwrap()).map_err(|invalid| invalid.field)?;
        Ok((wanted.map_or(0, |wanted| wanted.count), share.and_then(|share| share.on(&gpu))))
    }

    #[test]
    fn every_kind_of_share_has_a_memory_limit() {
        for json in [r#"{"gpu_mem": 122}"#, r#"{"gres": "mps:25"}"#, r#"{"gres": "shard:a30:2"}"#] {
            assert_eq!(resolve(json), Ok((1, Some(Bytes::mib(122)))), "{json}");
        }
        let others = [
            (r#"{"gpus": 2}"#, 2),
            (r#"{"gres": "mps:0"}"#, 0),
            (r#"{"gres": "gpu:1g.6gb:2"}"#, 2),
            (r#"{"gpu_mem": 900}"#, 1),
        ];
        for (json, count) in others {
            assert_eq!(resolve(json), Ok((count, None)), "{json}");
        }
    }

    #[test]
    fn refuses_a_share_that_no_card_can_give() {
        let cases = [
            (r#"{"gpu_mem": 901}"#, "gpu_mem"),
            (r#"{"gpu_mem": 100, "gpus": "1g.6gb:1"}"#, "gpu_mem"),
            (r#"{"gres": "gpu:1g.6gb:3"}"#, "gres"),
            (r#"{"gres": "gpu:2g.12gb:1"}"#, "gres"),
            (r#"{"gres": "mps:1"}"#, "gres"),
            (r#"{"gpus": 3}"#, "gpus"),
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
