//! What a controller with a queue learns from the node.

use jobfence_types::{Bytes, CardOffer, Report};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    AwaitingClient,
    Held,
    /// Ready for `start`.
    Waiting,
    Started,
    Ended,
}

/// The total resources available to jobs.
#[derive(Clone, Debug, Default)]
pub struct Supply {
    /// The number of CPUs in each core.
    pub cores: Vec<u32>,
    pub memory: Bytes,
    pub scratch: Bytes,
    /// Each card, and whether it is in service.
    pub cards: Vec<(CardOffer, bool)>,
}

impl Supply {
    /// The CPUs per core and 0. If cores differ in size: 1, and the most CPUs that rounding to cores can add.
    pub fn grain(&self) -> (u32, u32) {
        match (self.cores.iter().min(), self.cores.iter().max()) {
            (Some(least), Some(most)) if least < most => (1, most - 1),
            (size, _) => (size.map_or(1, |size| 1.max(*size)), 0),
        }
    }
}

/// The changes since the last call of `update`. The first update lists every unfinished job.
pub struct Update {
    pub jobs: Vec<(Report, Stage)>,
    pub supply: Supply,
    /// Whether something other than a job has changed, so that a refused start is worth another try.
    pub has_changed: bool,
}
