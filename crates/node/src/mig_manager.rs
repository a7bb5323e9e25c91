//! Tracks the MIG slices that jobfence has created or plans to create. It never destroys any other slice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use jobfence_gpu::mig::{Mig, Room};
use jobfence_gpu::{Done, NvmlOperation};
use jobfence_types::{JobId, Spot};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct MigManager {
    /// Our slices. Each is journalled before it is created, and stays here until it is known to be gone.
    pub own: BTreeSet<Spot>,
    /// Slices reserved for jobs that have not started. A slice that is not in `own` has yet to be created.
    pub reserved: BTreeMap<Spot, JobId>,
    /// Slices that could not be destroyed.
    pub stuck: BTreeMap<Spot, Failure>,
    /// Cards on which creating a slice failed, by UUID.
    pub creation_failures: BTreeMap<String, Failure>,
}

pub struct Failure {
    pub reason: String,
    pub retry_at: Instant,
    pause: Duration,
}

impl Failure {
    fn after(earlier: Option<Self>, reason: String) -> Self {
        let pause = earlier.map_or(FIRST_PAUSE, |earlier| (earlier.pause * 2).min(MAX_PAUSE));
        Self { reason, retry_at: Instant::now() + pause, pause }
    }
}

impl MigManager {
    /// Reserves slices for the job, replacing its earlier reservations.
    pub fn reserve(&mut self, id: JobId, spots: impl IntoIterator<Item = Spot>) {
        self.reserved.retain(|_, job| *job != id);
        self.reserved.extend(spots.into_iter().map(|spot| (spot, id)));
    }

    /// Records an operation's result. Returns the spot if it should now be removed from `own`.
    pub fn record_result<'a>(
        &mut self,
        operation: &'a NvmlOperation,
        done: &Done,
    ) -> Option<&'a Spot> {
        match (operation, done) {
            (NvmlOperation::CreateSlice(spot), Ok(())) => {
                self.creation_failures.remove(&spot.gpu).and(None)
            }
            (NvmlOperation::CreateSlice(spot), Err(error)) => {
                self.reserved.remove(spot);
                let reason = format!("a slice could not be made: {}", error.reason);
                let failure = Failure::after(self.creation_failures.remove(&spot.gpu), reason);
                self.creation_failures.insert(spot.gpu.clone(), failure);
                // If the failed call left nothing behind, any slice at that spot is someone else's.
                error.left_nothing.then_some(spot)
            }
            (NvmlOperation::Destroy(spot), Ok(())) => {
                self.stuck.remove(spot);
                Some(spot)
            }
            (NvmlOperation::Destroy(spot), Err(error)) => {
                let reason = format!("it could not be destroyed: {}", error.reason);
                let failure = Failure::after(self.stuck.remove(spot), reason);
                self.stuck.insert(spot.clone(), failure);
                None
            }
            _ => None,
        }
    }

    /// The last failure to create a slice on this card, while its retry delay lasts.
    pub fn refusal(&self, gpu: &str) -> Option<&str> {
        let failure =
            self.creation_failures.get(gpu).filter(|failure| Instant::now() < failure.retry_at);
        failure.map(|failure| &*failure.reason)
    }
}

/// The comparison of a card's slices with its configured `gpu.mig_layout`.
pub struct Fit {
    /// The existing instances that match the layout, whoever created them.
    pub kept: Vec<Spot>,
    pub missing: Result<Vec<Spot>, String>,
}

impl Fit {
    pub fn of(gpu: &str, mig: &Mig, layout: &[String]) -> Self {
        let mut there: Vec<_> =
            mig.instances.iter().filter_map(|instance| instance.slice.as_ref()).collect();
        let (mut kept, mut wanted) = (Vec::new(), Vec::new());
        for name in layout {
            match there.iter().position(|slice| slice.profile == *name) {
                Some(index) => kept.push(there.remove(index).spot.clone()),
                None => wanted.push(
                    mig.profiles.iter().find(|profile| profile.name == *name).ok_or_else(|| {
                        format!("gpu.mig_layout names {name}, which this card lacks")
                    }),
                ),
            }
        }
        let missing = wanted.into_iter().collect::<Result<Vec<_>, _>>().and_then(|mut wanted| {
            // Large profiles have few valid placements, so placing them first shortens the search.
            wanted.sort_by_key(|profile| std::cmp::Reverse(profile.size));
            let room = Room::new(mig, mig.instances.iter().map(|instance| &instance.spot));
            let starts = room.arrange(&wanted).ok_or(
                "its gpu.mig_layout does not fit, or not beside the slices that are there",
            )?;
            let spots = wanted.iter().zip(starts);
            Ok(spots
                .map(|(profile, start)| Spot { gpu: gpu.to_owned(), profile_id: profile.id, start })
                .collect())
        });
        Self { kept, missing }
    }
}
