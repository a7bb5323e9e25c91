//! The processes and the memory on a card or slice.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use jobfence_types::Bytes;

/// An idle card shows a few MiB in use, and a CUDA context takes some hundreds.
pub(super) const MAX_USED_WHEN_IDLE: Bytes = Bytes::mib(128);

/// A display's frame buffers are listed under no process.
const MAX_UNLISTED_FOR_A_DISPLAY: Bytes = Bytes::mib(512);

/// The memory use and the processes of a card or a slice.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Use {
    pub memory: Bytes,
    /// By pid.
    pub processes: BTreeMap<u32, User>,
    /// The part of `memory` that is used by jobs that were allocated this card or slice.
    #[serde(skip)]
    pub by_jobs: Bytes,
    /// The memory that an idle slice shows as used, beyond what an idle card shows.
    pub overhead: Bytes,
    /// Whether the GPU's memory is also system RAM. The kernel then uses it too, so `memory` does not show a leak.
    pub is_system_memory: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    /// `None` if the driver does not report it.
    pub memory: Option<Bytes>,
    /// Whether the process is a desktop program, or is listed in `gpu.tolerated_programs`.
    pub is_tolerated: bool,
}

impl Use {
    /// Removes the jobs' own processes from `processes`, and records their memory in `by_jobs`.
    pub fn discount(&mut self, is_a_jobs: impl Fn(u32) -> bool) {
        let own = self.processes.extract_if(.., |pid, _| is_a_jobs(*pid));
        self.by_jobs = Bytes(own.filter_map(|(_, user)| Some(user.memory?.0)).sum());
    }

    /// What a display and other tolerated programs take.
    pub fn tolerated_memory(&self) -> Bytes {
        let tolerated = || self.processes.values().filter(|user| user.is_tolerated);
        let listed: u64 = tolerated().filter_map(|user| Some(user.memory?.0)).sum();
        let unlisted = self.memory.0.saturating_sub(self.by_jobs.0 + listed + MAX_USED_WHEN_IDLE.0);
        let has_buffers = tolerated().next().is_some() && !self.is_system_memory;
        Bytes(listed + if has_buffers { unlisted.min(MAX_UNLISTED_FOR_A_DISPLAY.0) } else { 0 })
    }

    pub fn obstacle(&self) -> Option<String> {
        if let Some((pid, _)) = self.processes.iter().find(|(_, user)| !user.is_tolerated) {
            return Some(format!("pid {pid}, which is in no job of this GPU, is using it"));
        }
        let stray = Bytes(self.memory.0.saturating_sub(self.by_jobs.0 + self.tolerated_memory().0));
        (stray.0 > MAX_USED_WHEN_IDLE.0 + self.overhead.0 && !self.is_system_memory)
            .then(|| format!("{stray} of its memory is still in use"))
    }
}
