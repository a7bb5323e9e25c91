//! Creates and destroys MIG slices. The wanted slices are compared with the last scan, and the difference becomes
//! operations for the GPU helper, so a crash at any point needs no special recovery.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::{Gpus, ModeChange};
use crate::allocator::Allocator;
use crate::available_gpus::{AvailableGpus, Sliced};
use crate::inventory::Known;
use crate::mig_manager::Fit;
use crate::{Error, Result};
use jobfence_gpu::mig::{Instance, Mig, Room};
use jobfence_gpu::{Done, HelperError, NvmlOperation};
use jobfence_types::{JobId, Spot};

/// The delay before another scan, while one of our slices is on a card that no scan has listed.
const RETRY: Duration = Duration::from_secs(5);

impl Gpus {
    /// Compares the card with its configured layout. `None` if it has none, so that its slices are created on demand.
    pub fn fit(&self, known: &Known) -> Option<Fit> {
        let gpu = &known.card.gpu;
        let is_changing = self.inventory.changing.as_ref() == Some(&gpu.uuid);
        let layout = self.config.layout_of(gpu).filter(|_| !is_changing)?;
        Some(Fit::of(&gpu.uuid, known.card.mig.as_ref()?, layout))
    }

    /// Whether a slice persists when no job uses it: it is someone else's, or part of the configured layout.
    pub fn is_lasting(&self, fit: Option<&Fit>, spot: &Spot) -> bool {
        !self.mig_manager.own.contains(spot) || fit.is_some_and(|fit| fit.kept.contains(spot))
    }

    /// The GPUs available to `job` now or, if `job` is `None`, to any job on an idle node.
    pub fn available(&self, allocator: &Allocator, job: Option<JobId>) -> AvailableGpus<'_> {
        let mut available_gpus = AvailableGpus::default();
        for known in self
            .inventory
            .all()
            .into_iter()
            .filter(|known| self.inventory.obstacle(known).is_none())
        {
            match &known.card.mig {
                Some(mig) => available_gpus.sliced.push(self.sliced(allocator, known, mig, job)),
                None => available_gpus.whole.push(&known.card.gpu),
            }
        }
        available_gpus
    }

    fn sliced<'a>(
        &'a self,
        allocator: &Allocator,
        known: &'a Known,
        mig: &'a Mig,
        job: Option<JobId>,
    ) -> Sliced<'a> {
        let (gpu, fit, mig_manager) = (&known.card.gpu, self.fit(known), &self.mig_manager);
        let is_lasting = |spot| self.is_lasting(fit.as_ref(), spot);
        let is_idle = |instance: &&'a Instance| {
            let spot = &instance.spot;
            match (allocator.slice_holder(spot), job, mig_manager.reserved.get(spot)) {
                (Some(_), job, _) => job.is_none() && is_lasting(spot),
                _ if self.inventory.slice_obstacle(known, instance).is_some() => false,
                (None, Some(job), Some(reserver)) => job == *reserver,
                (None, None, Some(_)) => true,
                (None, _, None) => is_lasting(spot),
            }
        };
        let mut taken: BTreeSet<&Spot> =
            mig.instances.iter().map(|instance| &instance.spot).collect();
        if job.is_some() {
            taken.extend(
                mig_manager
                    .own
                    .iter()
                    .chain(mig_manager.reserved.keys())
                    .filter(|spot| spot.gpu == gpu.uuid),
            );
        } else {
            taken.retain(|spot| is_lasting(spot) || mig_manager.stuck.contains_key(spot));
        }
        Sliced {
            gpu,
            idle: mig
                .instances
                .iter()
                .filter(is_idle)
                .filter_map(|instance| instance.slice.as_ref())
                .collect(),
            room: (fit.is_none() && mig_manager.refusal(&gpu.uuid).is_none())
                .then(|| Room::new(mig, taken)),
        }
    }

    /// Why this slice cannot be allocated even though its card is in service.
    pub fn slice_reason(
        &self,
        allocator: &Allocator,
        known: &Known,
        instance: &Instance,
    ) -> Option<String> {
        let stuck =
            self.mig_manager.stuck.get(&instance.spot).map(|failure| failure.reason.clone());
        let is_held = allocator.slice_holder(&instance.spot).is_some();
        stuck.or_else(|| self.inventory.slice_obstacle(known, instance).filter(|_| !is_held))
    }

    /// Why the wanted slices cannot be created on this card.
    pub fn slice_creation_failure(&self, known: &Known) -> Option<String> {
        let refusal = self.mig_manager.refusal(&known.card.gpu.uuid).map(str::to_owned);
        refusal.or_else(|| self.fit(known)?.missing.err())
    }

    /// A possible reason, other than running jobs, why a job cannot get a slice of this card.
    pub fn slice_failure(&self, allocator: &Allocator, known: &Known, mig: &Mig) -> Option<String> {
        let of_a_slice = mig.instances.iter().find_map(|instance| {
            Some(format!(
                "of its slice at {}, {}",
                instance.spot.start,
                self.slice_reason(allocator, known, instance)?
            ))
        });
        let has_foreign =
            mig.instances.iter().any(|instance| !self.mig_manager.own.contains(&instance.spot));
        let foreign = (has_foreign && self.fit(known).is_none())
            .then(|| "slices that others have made leave no room".to_owned());
        self.slice_creation_failure(known).or(of_a_slice).or(foreign)
    }

    fn is_made(&self, spot: &Spot) -> bool {
        let mig = self.inventory.find(&spot.gpu).and_then(|known| known.card.mig.as_ref());
        mig.and_then(|mig| mig.instance(spot)).is_some_and(|instance| instance.slice.is_some())
    }

    pub fn awaits_slice(&self, id: JobId) -> bool {
        self.mig_manager.reserved.iter().any(|(spot, job)| *job == id && !self.is_made(spot))
    }

    /// The pending operations, each with its earliest time. On each card, destroying comes first, to make room.
    pub fn plan_operations(
        &self,
        allocator: &Allocator,
        is_drained: bool,
    ) -> Vec<(Instant, NvmlOperation)> {
        let (now, mig_manager, mut operations) = (Instant::now(), &self.mig_manager, Vec::new());
        for known in self.inventory.all() {
            let (uuid, fit) = (&known.card.gpu.uuid, self.fit(known));
            for spot in mig_manager.own.iter().filter(|spot| spot.gpu == *uuid) {
                let is_wanted = allocator.slice_holder(spot).is_some()
                    || mig_manager.reserved.contains_key(spot);
                if !is_wanted && !self.is_lasting(fit.as_ref(), spot) {
                    let at = mig_manager.stuck.get(spot).map_or(now, |failure| failure.retry_at);
                    operations.push((at, NvmlOperation::Destroy(spot.clone())));
                }
            }
            let is_in_service = !is_drained && self.inventory.obstacle(known).is_none();
            let missing =
                fit.filter(|_| is_in_service).and_then(|fit| fit.missing.ok()).unwrap_or_default();
            let reserved =
                mig_manager.reserved.keys().filter(|spot| spot.gpu == *uuid && !self.is_made(spot));
            let at =
                mig_manager.creation_failures.get(uuid).map_or(now, |failure| failure.retry_at);
            let new = missing.iter().chain(reserved).filter(|spot| !mig_manager.own.contains(spot));
            operations.extend(new.map(|spot| (at, NvmlOperation::CreateSlice(spot.clone()))));
        }
        let change = self.mode_change.as_ref().filter(|change| change.result.is_none());
        operations.extend(change.map(|change| (now, change.operation.clone())));
        operations
    }

    /// Drops stale reservations and schedules pending operations. Call whenever the wanted slices may have changed.
    pub fn reconcile(
        &mut self,
        allocator: &Allocator,
        is_drained: bool,
        waiting: &BTreeSet<JobId>,
    ) {
        self.mig_manager.reserved.retain(|_, job| !is_drained && waiting.contains(job));
        let has_unseen =
            self.mig_manager.own.iter().any(|spot| self.inventory.find(&spot.gpu).is_none());
        let due = self
            .plan_operations(allocator, is_drained)
            .into_iter()
            .map(|(at, _)| at)
            .chain(has_unseen.then(|| Instant::now() + RETRY));
        due.min().into_iter().for_each(|at| self.want_scan(at));
    }

    /// Returns the slices that are ours after these operations.
    pub fn record_results(
        &mut self,
        operations: &[NvmlOperation],
        results: &[Done],
    ) -> BTreeSet<Spot> {
        let mut own = self.mig_manager.own.clone();
        for (operation, done) in operations.iter().zip(results) {
            match done {
                Ok(()) => tracing::info!(?operation, "done"),
                Err(failure) => tracing::warn!(?operation, reason = ?failure.reason, "failed"),
            }
            if let NvmlOperation::Destroy(spot) = operation {
                // Mark the last scan as outdated, or the destroyed slice would look like an idle foreign one.
                self.inventory.release(&spot.gpu);
            }
            self.mig_manager.record_result(operation, done).map(|gone| own.remove(gone));
            if let Some(change) =
                self.mode_change.as_mut().filter(|change| change.operation == *operation)
            {
                change.result = Some(done.clone());
            }
        }
        own
    }

    /// Called after each scan: drops reservations of slices that vanished, and replies to a finished MIG mode change.
    pub fn settle(&mut self) {
        let reserved = self.mig_manager.reserved.keys();
        let vanished: Vec<Spot> = reserved
            .filter(|spot| self.mig_manager.own.contains(spot) && !self.is_made(spot))
            .cloned()
            .collect();
        self.mig_manager.reserved.retain(|spot, _| !vanished.contains(spot));
        if let Some(ModeChange { result: Some(done), answer, .. }) =
            self.mode_change.take_if(|change| change.result.is_some())
        {
            self.inventory.changing = None;
            let failed = |failure: HelperError| {
                Error::Conflict(format!("the MIG mode is unchanged: {}", failure.reason))
            };
            // The admin may have hung up; the log has the result.
            drop(answer.send(done.map_err(failed)));
        }
    }

    pub fn request_mig_mode(
        &mut self,
        allocator: &Allocator,
        name: &str,
        enabled: bool,
    ) -> Result<oneshot::Receiver<Result<()>>> {
        let refuse = |why: String| Err(Error::Conflict(why));
        let Some(Known { card, .. }) = self.inventory.find(name) else {
            return refuse(format!("there is no GPU {name:?}; `jobfence gpus` lists them"));
        };
        let (gpu, minor) = (card.gpu.uuid.clone(), card.gpu.minor);
        let mut instances = card.mig.iter().flat_map(|mig| &mig.instances);
        if let Some((job, _)) = allocator.holders(&card.gpu).next() {
            return refuse(format!("job {job} is on GPU {minor}; drain the node, and wait for it"));
        } else if !enabled
            && instances.any(|instance| !self.mig_manager.own.contains(&instance.spot))
        {
            return refuse(format!("GPU {minor} has slices that others made; destroy them first"));
        } else if self.mode_change.is_some() {
            return refuse("another change of MIG mode is under way".to_owned());
        }
        let (answer, answered) = oneshot::channel();
        self.mig_manager.reserved.retain(|spot, _| spot.gpu != gpu);
        self.inventory.changing = Some(gpu.clone());
        self.mode_change = Some(ModeChange {
            operation: NvmlOperation::SetMigMode { gpu, enabled },
            result: None,
            answer,
        });

        Ok(answered)
    }
}
