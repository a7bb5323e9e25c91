//! The MIG profiles and instances of a card, and the placement of new slices.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::Use;
use jobfence_types::{Bytes, Slice, Spot};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Mig {
    pub profiles: Vec<Profile>,
    pub instances: Vec<Instance>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    pub id: u32,
    pub name: String,
    pub memory: Bytes,
    pub compute_slices: u32,
    /// The maximum number of instances on one card.
    pub most: u32,
    /// An instance takes `size` memory slices, beginning at one of `starts`.
    pub size: u32,
    pub starts: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Instance {
    pub spot: Spot,
    /// `None` unless it has exactly one compute instance. Several would share its memory.
    pub slice: Option<Slice>,
    pub in_use: Use,
}

impl Profile {
    /// Whether the name has no suffix such as `+me`. Those profiles have special engines, and are given only by name.
    pub fn is_plain(&self) -> bool {
        self.name.ends_with("gb")
    }

    fn mask(&self, start: u32) -> u64 {
        (start..start.saturating_add(self.size).min(u64::BITS)).fold(0, |mask, bit| mask | 1 << bit)
    }
}

impl Mig {
    pub fn profile(&self, id: u32) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.id == id)
    }

    pub fn instance(&self, spot: &Spot) -> Option<&Instance> {
        self.instances.iter().find(|instance| instance.spot == *spot)
    }
}

/// The used and free MIG positions of one card.
#[derive(Clone, Debug)]
pub struct Room<'a> {
    pub profiles: &'a [Profile],
    taken: Vec<(&'a Profile, u32)>,
}

impl<'a> Room<'a> {
    pub fn new<'s>(mig: &'a Mig, taken: impl IntoIterator<Item = &'s Spot>) -> Self {
        let taken =
            taken.into_iter().filter_map(|spot| Some((mig.profile(spot.profile_id)?, spot.start)));
        Self { profiles: &mig.profiles, taken: taken.collect() }
    }

    pub fn with(&self, profile: &'a Profile, start: u32) -> Self {
        Self { profiles: self.profiles, taken: [&self.taken[..], &[(profile, start)]].concat() }
    }

    pub fn free_starts(&self, profile: &Profile) -> Vec<u32> {
        let occupied = self.taken.iter().fold(0, |mask, (taken, start)| mask | taken.mask(*start));
        let compute: u32 = self.taken.iter().map(|(taken, _)| taken.compute_slices).sum();
        let all_compute = self.profiles.iter().map(|any| any.compute_slices).max().unwrap_or(0);
        let alike = self.taken.iter().filter(|(taken, _)| taken.id == profile.id).count();
        if compute + profile.compute_slices > all_compute || alike >= profile.most as usize {
            return Vec::new();
        }
        profile
            .starts
            .iter()
            .copied()
            .filter(|start| profile.mask(*start) & occupied == 0)
            .collect()
    }

    /// How many more of one profile would fit.
    pub fn capacity(&self, profile: &'a Profile) -> u32 {
        // All instances of a profile have the same size, so always taking the lowest start is optimal.
        let lowest = self.free_starts(profile).into_iter().min();
        lowest.map_or(0, |start| 1 + self.with(profile, start).capacity(profile))
    }

    /// The capacity for each profile, the largest first.
    fn profile_capacities(&self) -> Vec<u32> {
        let mut profiles: Vec<&Profile> =
            self.profiles.iter().filter(|profile| profile.is_plain()).collect();
        profiles.sort_by_key(|profile| Reverse((profile.size, profile.compute_slices)));
        profiles.into_iter().map(|profile| self.capacity(profile)).collect()
    }

    /// Picks the start that leaves most room for the largest profiles. Returns the loss in `prospects`, and the start.
    pub fn best_start(&self, profile: &'a Profile) -> Option<(Vec<u32>, u32)> {
        self.starts_by_cost(profile).into_iter().next()
    }

    /// Every free start, the best first.
    pub fn starts_by_cost(&self, profile: &'a Profile) -> Vec<(Vec<u32>, u32)> {
        let before = self.profile_capacities();
        let cost = |start| {
            let after = self.with(profile, start).profile_capacities();
            before.iter().zip(after).map(|(before, after)| before.saturating_sub(after)).collect()
        };
        let mut starts =
            Vec::from_iter(self.free_starts(profile).into_iter().map(|start| (cost(start), start)));
        starts.sort();
        starts
    }

    /// A start for each wanted profile, if there is any way to place them all.
    pub fn arrange(&self, wanted: &[&'a Profile]) -> Option<Vec<u32>> {
        let Some((first, rest)) = wanted.split_first() else { return Some(Vec::new()) };
        self.free_starts(first)
            .into_iter()
            .find_map(|start| Some([vec![start], self.with(first, start).arrange(rest)?].concat()))
    }
}

#[cfg(any(test, feature = "testing"))]
type Row = (u32, &'static str, u64, u32, u32, &'static [u32]);

#[cfg(any(test, feature = "testing"))]
#[allow(clippy::unwrap_used)]
impl Mig {
    fn of(table: &[Row]) -> Self {
        let profile = |&(id, name, mib, most, size, starts): &Row| Profile {
            id,
            name: name.to_owned(),
            memory: Bytes::mib(mib),
            compute_slices: name[..1].parse().unwrap(),
            most,
            size,
            starts: starts.to_vec(),
        };
        Self { profiles: table.iter().map(profile).collect(), instances: Vec::new() }
    }

    pub fn h100() -> Self {
        Self::of(&[
            (19, "1g.10gb", 9984, 7, 1, &[0, 1, 2, 3, 4, 5, 6]),
            (20, "1g.10gb+me", 9984, 1, 1, &[0, 1, 2, 3, 4, 5, 6]),
            (15, "1g.20gb", 20096, 4, 2, &[0, 2, 4, 6]),
            (14, "2g.20gb", 20096, 3, 2, &[0, 2, 4]),
            (9, "3g.40gb", 40448, 2, 4, &[0, 4]),
            (5, "4g.40gb", 40448, 1, 4, &[0]),
            (0, "7g.80gb", 81152, 1, 8, &[0]),
        ])
    }

    pub fn a30() -> Self {
        Self::of(&[
            (14, "1g.6gb", 5952, 4, 1, &[0, 1, 2, 3]),
            (5, "2g.12gb", 11968, 2, 2, &[0, 2]),
            (0, "4g.24gb", 24000, 1, 4, &[0]),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    type Layout<'a> = Vec<(&'a Profile, u32)>;

    /// Checks a layout one memory slice at a time, independently of `Room`'s code.
    fn is_legal(mig: &Mig, layout: &Layout) -> bool {
        let covering = |cell| {
            layout.iter().filter(|(p, start)| (*start..start + p.size).contains(&cell)).count()
        };
        let count = |id| layout.iter().filter(|(p, _)| p.id == id).count();
        (0..8).all(|cell| covering(cell) <= 1)
            && mig.profiles.iter().all(|p| count(p.id) <= p.most as usize)
            && layout.iter().map(|(p, _)| p.compute_slices).sum::<u32>()
                <= mig.profiles.last().unwrap().compute_slices
    }

    /// For each plain profile, the largest first: the most instances that can be added, over all subsets of its starts.
    fn brute_prospects<'a>(mig: &'a Mig, layout: &Layout<'a>) -> Vec<usize> {
        let most = |p: &'a Profile| {
            let subset = |bits: u32| -> Layout {
                (0..)
                    .zip(&p.starts)
                    .filter(|(bit, _)| bits >> bit & 1 == 1)
                    .map(|(_, start)| (p, *start))
                    .collect()
            };
            let legal = (0..1 << p.starts.len())
                .map(subset)
                .filter(|more| is_legal(mig, &[&layout[..], more].concat()));
            legal.map(|more| more.len()).max().unwrap()
        };
        mig.profiles.iter().rev().filter(|p| !p.name.contains('+')).map(most).collect()
    }

    fn brute_arrange<'a>(mig: &Mig, layout: Layout<'a>, wanted: &[&'a Profile]) -> bool {
        let Some((p, rest)) = wanted.split_first() else { return is_legal(mig, &layout) };
        p.starts
            .iter()
            .any(|start| brute_arrange(mig, [&layout[..], &[(*p, *start)]].concat(), rest))
    }

    #[test]
    fn small_slices_leave_room_for_the_largest() {
        let mig = Mig::h100();
        let mut room = Room::new(&mig, []);
        let mut starts = Vec::new();
        for id in [19, 14, 5] {
            let profile = mig.profile(id).unwrap();
            let (_, start) = room.best_start(profile).unwrap();
            room = room.with(profile, start);
            starts.push(start);
        }
        assert_eq!(starts, [6, 4, 0]);
    }

    proptest! {
        #![proptest_config(jobfence_types::testing::seeded())]

        #[test]
        fn placement_is_as_good_as_brute_force(
            is_a30: bool,
            there in prop::collection::vec((0usize..7, 0usize..7), 0..5),
            asked in prop::collection::vec(0usize..7, 1..5),
        ) {
            let mig = if is_a30 { Mig::a30() } else { Mig::h100() };
            let pick = |index: usize| &mig.profiles[index % mig.profiles.len()];
            let mut layout = Layout::new();
            for (profile, start) in there {
                layout.push((pick(profile), pick(profile).starts[start % pick(profile).starts.len()]));
                layout.truncate(layout.len() - usize::from(!is_legal(&mig, &layout)));
            }
            let room = Room { profiles: &mig.profiles, taken: layout.clone() };
            let wanted: Vec<&Profile> = asked.into_iter().map(pick).collect();

            let after = |start: u32| [&layout[..], &[(wanted[0], start)]].concat();
            let legal = wanted[0].starts.iter().map(|start| after(*start)).filter(|layout| is_legal(&mig, layout));
            let chosen = room.best_start(wanted[0]).map(|(_, start)| after(start));
            prop_assert!(chosen.as_ref().is_none_or(|layout| is_legal(&mig, layout)));
            prop_assert_eq!(
                chosen.map(|layout| brute_prospects(&mig, &layout)),
                legal.map(|layout| brute_prospects(&mig, &layout)).max()
            );

            let arranged = room.arrange(&wanted);
            prop_assert_eq!(arranged.is_some(), brute_arrange(&mig, layout.clone(), &wanted));
            layout.extend(wanted.into_iter().zip(arranged.unwrap_or_default()));
            prop_assert!(is_legal(&mig, &layout));
        }
    }
}
