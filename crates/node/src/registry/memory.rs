//! Measures memory that no running job owns, such as leftover tmpfs files, and withholds it from allocation.

use super::{Registry, Wait};
use crate::jobs::Phase;
use crate::status::DrainCause;
use crate::{Error, Result};
use jobfence_runtime::fence::{Controller, Unreclaimable, is_overpromised, tmpfs_usage};
use jobfence_types::{Bytes, JobId, Request};

/// A tmpfs that holds less than this is not named in messages.
const WORTH_NAMING: Bytes = Bytes::mib(16);

impl Registry {
    /// Swap and huge pages can be added and removed while the daemon runs.
    pub fn measure_host_memory(&mut self) -> Result<()> {
        let before = (self.host.job_memory, self.host.memory_ceiling);
        let held = Bytes(self.allocator.held_memory().0 + self.allocator.withheld_memory.0);
        self.host
            .measure_memory(&self.config, held)
            .map_err(Error::unavailable("measure the node's memory"))?;
        if before != (self.host.job_memory, self.host.memory_ceiling) {
            self.allocator.memory = self.host.job_memory;
            self.notifier.node_changed();
            self.tree
                .prepare(&self.host)
                .map_err(Error::unavailable("set the ceiling over all jobs"))?;
        }
        Ok(())
    }

    /// Updates the withheld memory. Runs after each job ends and periodically, since deleting a file raises no event.
    pub(super) fn review_memory(&mut self) -> Result<()> {
        self.measure_host_memory()?;
        let unowned = self.unowned_memory().map_err(Error::unavailable("measure shared memory"))?;
        let withheld =
            Bytes::mib(unowned.0.saturating_sub(self.host.own_shared_memory().0).div_ceil(1 << 20));
        if withheld != self.allocator.withheld_memory {
            self.allocator.withheld_memory = withheld;
            self.upkeep.memory_holders = (withheld.0 > 0).then(|| describe_holders(unowned));
            self.notifier.node_changed();
        }
        self.drain_if_overpromised()
    }

    /// Memory that no running job owns. Returns just an upper bound if that fits in the node's own reserve anyway.
    fn unowned_memory(&self) -> std::result::Result<Bytes, jobfence_runtime::fence::Error> {
        let before = self.tree.unreclaimable_memory(&self.host)?;
        if before.total() <= self.host.own_shared_memory() {
            return Ok(before.total());
        }
        let mut owned = Vec::new();
        for (id, job) in
            self.allocator.holder_ids().filter_map(|id| Some((id, self.jobs.get(&id)?)))
        {
            let Phase::Started(placement) = &job.phase else { continue };
            let fence = &placement.fence;
            owned.push(match fence.cgroup_path().filter(|_| fence.has(Controller::Memory)) {
                Some(cgroup) => Unreclaimable::of_cgroup(cgroup)?.unwrap_or_default(),
                // Without a reading yet, assume that the job's whole memory limit is shared memory.
                None => Unreclaimable {
                    shared: self
                        .jobs
                        .reading(id)
                        .map_or(fence.request.memory_bytes.0, |now| now.shared_bytes),
                    slab: 0,
                },
            });
        }
        // Use the lower of two readings, so that what a job allocated or freed in between is not counted as unowned.
        let all = before.least(self.tree.unreclaimable_memory(&self.host)?);
        Ok(owned.into_iter().fold(all, Unreclaimable::without).total())
    }

    /// Why jobs have less memory than the machine could give them.
    fn memory_obstacles(&self) -> String {
        let huge = self.host.huge_pages;
        let huge = (huge.0 > 0).then(|| format!("{huge} are reserved as huge pages"));
        Vec::from_iter(self.upkeep.memory_holders.clone().into_iter().chain(huge)).join(", and ")
    }

    /// Drains the node if the controller allocates more memory than is usable, since assigned jobs cannot wait for it.
    fn drain_if_overpromised(&mut self) -> Result<()> {
        let promised = self.host.promisable(self.config.node.promised_memory);
        let usable = self.allocator.usable_memory();
        let is_drained = self.has_drain(DrainCause::Memory);
        let is_short = is_overpromised(promised, usable, is_drained);
        if is_short == is_drained {
            return Ok(());
        }
        let reason = is_short.then(|| {
            format!(
                "jobs can have only {usable} of the {promised} that the controller hands out, since {}; free that memory, or lower RealMemory",
                self.memory_obstacles()
            )
        });
        self.set_own_drain(DrainCause::Memory, None, reason)
    }

    pub fn set_promised_memory(&mut self, promised: Bytes) -> Result<()> {
        self.config.node.promised_memory = promised;
        self.review_memory()
    }

    /// Fits the job's request to the usable memory. A job that lacks only withheld memory, and named no amount, gets
    /// what is free if that is at least half of its default. One that would not fit even on an idle node waits.
    pub(super) fn fit_to_memory(&self, id: JobId) -> std::result::Result<Request, Wait> {
        let request = self.live(id)?.report.requested.clone();
        let for_mps = request.gpu_share.map_or(0, |share| share.mps_memory_bytes.0);
        let (asked, usable) =
            (Bytes(request.memory_bytes.0 + for_mps), self.allocator.usable_memory());
        let free = self.allocator.free_memory();
        let lacks_withheld = free < asked && asked.0 <= free.0 + self.allocator.withheld_memory.0;
        let is_too_large = asked > usable && asked <= self.host.promisable(asked);
        if request.assigned || !(lacks_withheld || is_too_large) {
            return Ok(request);
        }
        let spec = self.journal.submission(id).map_err(Error::from)?.spec;
        let named_no_amount = match spec.mem {
            Some(mem) => mem.0 == 0,
            None => spec.mem_per_cpu.or(self.config.jobs.default_mem_per_cpu).is_none(),
        };
        let room = if lacks_withheld { free } else { usable };
        let left = Bytes::mib(room.0.saturating_sub(for_mps) >> 20);
        if named_no_amount && left.0 >= request.memory_bytes.0 / 2 {
            return Ok(Request { memory_bytes: left, ..request });
        }
        if !is_too_large {
            return Ok(request);
        }
        Err(Wait::Memory { asked, usable, obstacles: self.memory_obstacles() })
    }

    /// Records in the job's report the reduced memory limit that `fit_to_memory` chose, just before the start.
    pub(super) fn settle_memory(&mut self, id: JobId, memory: Bytes) {
        if self.jobs.get(&id).is_none_or(|job| job.report.requested.memory_bytes == memory) {
            return;
        }
        let obstacles = self.memory_obstacles();
        if let Some(job) = self.jobs.get_mut(&id) {
            let usual = std::mem::replace(&mut job.report.requested.memory_bytes, memory);
            job.report
                .note(format!("the job got {memory} of memory and not {usual}, since {obstacles}"));
        }
    }
}

fn describe_holders(unowned: Bytes) -> String {
    let usage = tmpfs_usage().unwrap_or_else(|error| {
        tracing::warn!("{error}");
        Vec::new()
    });
    let places = usage.into_iter().filter(|(_, used)| *used >= WORTH_NAMING);
    let places =
        Vec::from_iter(places.map(|(place, used)| format!("{} holds {used}", place.display())));
    let places =
        if places.is_empty() { String::new() } else { format!(" ({})", places.join(", ")) };
    format!("tmpfs files and shared memory that no running job owns take {unowned}{places}")
}
