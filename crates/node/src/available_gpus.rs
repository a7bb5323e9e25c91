//! The GPUs and MIG slices available to a job, and the choice among slices.

use jobfence_gpu::mig::{Profile, Room};
use jobfence_types::{Gpu, Request, Slice, Spot};

#[derive(Default)]
pub struct AvailableGpus<'a> {
    /// Cards that are not in MIG mode, including allocated ones. The allocator tracks who holds them.
    pub whole: Vec<&'a Gpu>,
    pub sliced: Vec<Sliced<'a>>,
}

#[derive(Clone)]
pub struct Sliced<'a> {
    pub gpu: &'a Gpu,
    pub idle: Vec<&'a Slice>,
    /// Space for new slices. `None` if no slice may be created on this card.
    pub room: Option<Room<'a>>,
}

/// The GPUs and slices chosen for a job.
#[derive(Default)]
pub struct Pick {
    pub gpus: Vec<Gpu>,
    pub slices: Vec<Slice>,
    /// Slices that must be created before the job can start.
    pub to_create: Vec<Spot>,
}

enum Candidate<'a> {
    Idle(&'a Slice),
    New(&'a Profile, u32),
}

impl AvailableGpus<'_> {
    /// The slices with these UUIDs, if all are idle.
    pub fn named_slices(&self, uuids: &[String]) -> Option<Pick> {
        let mut pick = Pick::default();
        for card in &self.sliced {
            let named: Vec<Slice> = card
                .idle
                .iter()
                .filter(|slice| uuids.contains(&slice.uuid))
                .map(|slice| (*slice).clone())
                .collect();
            pick.gpus.extend(named.first().map(|_| card.gpu.clone()));
            pick.slices.extend(named);
        }
        (pick.slices.len() == uuids.len()).then_some(pick)
    }

    /// The slices at these places, if each is idle or can be made.
    pub fn slices_at(&self, spots: &[Spot]) -> Option<Pick> {
        let (mut cards, mut pick) = (self.sliced.clone(), Pick::default());
        for spot in spots {
            let card = cards.iter_mut().find(|card| card.gpu.uuid == spot.gpu)?;
            if let Some(slice) = card.idle.iter().find(|slice| slice.spot == *spot) {
                pick.slices.push((*slice).clone());
            } else {
                let room = card.room.as_ref()?;
                let profile = room.profiles.iter().find(|profile| profile.id == spot.profile_id)?;
                room.free_starts(profile).contains(&spot.start).then_some(())?;
                card.room = Some(room.with(profile, spot.start));
                pick.to_create.push(spot.clone());
            }
            if !pick.gpus.contains(card.gpu) {
                pick.gpus.push(card.gpu.clone());
            }
        }
        Some(pick)
    }

    /// Picks the slices with the least memory that fit. Ties go to an existing slice, and then to the new slice
    /// that blocks the fewest large slices on its card.
    pub fn pick_slices(&self, request: &Request) -> Option<Pick> {
        let wanted = request.gpus.as_ref()?;
        let (mut cards, mut pick) = (self.sliced.clone(), Pick::default());
        for _ in 0..wanted.count {
            let mut candidates = Vec::new();
            for (index, Sliced { gpu, idle, room }) in cards.iter().enumerate() {
                for slice in idle
                    .iter()
                    .filter(|slice| request.fits_slice(gpu, &slice.profile, slice.memory_bytes))
                {
                    candidates.push(((slice.memory_bytes, None), index, Candidate::Idle(slice)));
                }
                let Some(room) = room else { continue };
                let profiles = room
                    .profiles
                    .iter()
                    .filter(|profile| profile.is_plain() || wanted.profile.is_some());
                for profile in profiles
                    .filter(|profile| request.fits_slice(gpu, &profile.name, profile.memory))
                {
                    if let Some((cost, start)) = room.best_start(profile) {
                        let rank = (profile.memory, Some((profile.compute_slices, cost)));
                        candidates.push((rank, index, Candidate::New(profile, start)));
                    }
                }
            }
            let (_, index, best) = candidates.into_iter().min_by(|a, b| a.0.cmp(&b.0))?;
            let card = &mut cards[index];
            match best {
                Candidate::Idle(slice) => {
                    card.idle.retain(|other| other.spot != slice.spot);
                    pick.slices.push(slice.clone());
                }
                Candidate::New(profile, start) => {
                    card.room = card.room.as_ref().map(|room| room.with(profile, start));
                    pick.to_create.push(Spot {
                        gpu: card.gpu.uuid.clone(),
                        profile_id: profile.id,
                        start,
                    });
                }
            }
            if !pick.gpus.contains(card.gpu) {
                pick.gpus.push(card.gpu.clone());
            }
        }
        Some(pick)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use jobfence_gpu::mig::Mig;
    use jobfence_types::{Bytes, GpuShare, Level, Report, ShareSize};

    /// The slices that a request would create, given one empty card and one that has a `1g.10gb`.
    fn created(gpus: &str, mib: Option<u64>) -> Option<Vec<(String, String)>> {
        let (mig, cards) = (Mig::h100(), [0, 1].map(|minor| Gpu::sample(minor, "H100", "")));
        let there = [vec![], vec![Spot { gpu: cards[1].uuid.clone(), profile_id: 19, start: 6 }]];
        let sliced = cards.iter().zip(&there).map(|(gpu, taken)| Sliced {
            gpu,
            idle: Vec::new(),
            room: Some(Room::new(&mig, taken)),
        });
        let gpu_share = mib.map(|mib| GpuShare {
            size: ShareSize::Memory { bytes: Bytes::mib(mib) },
            least_level: Level::Watched,
            thread_percent: 100,
            mps_memory_bytes: Bytes(0),
        });
        let request = Request { gpus: gpus.parse().ok(), gpu_share, ..Report::sample().requested };
        let pick =
            AvailableGpus { whole: Vec::new(), sliced: sliced.collect() }.pick_slices(&request)?;
        Some(
            pick.to_create
                .into_iter()
                .map(|spot| (spot.gpu, mig.profile(spot.profile_id).unwrap().name.clone()))
                .collect(),
        )
    }

    #[test]
    fn a_size_is_met_by_usable_bytes_on_the_card_already_cut() {
        for (mib, profile) in [(9984, "1g.10gb"), (10240, "1g.20gb"), (20480, "3g.40gb")] {
            assert_eq!(
                created("1", Some(mib)),
                Some(vec![("GPU-1".to_owned(), profile.to_owned())])
            );
        }
        assert_eq!(created("1", Some(81920)), None);
    }

    #[test]
    fn several_slices_may_span_cards() {
        assert_eq!(created("3g.40gb:3", None).map(|spots| spots.len()), Some(3));
        assert_eq!(
            [created("3g.40gb:4", None), created("1g.10gb+me:3", None), created("1", None)],
            [None, None, None]
        );
    }
}
