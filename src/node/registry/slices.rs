//! Making and destroying MIG slices. What is wanted is compared with the last survey, and the
//! difference becomes the helper's chores, so a crash at any point is mended like any other gap.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::Registry;
use crate::gpu::mig::{Instance, Mig, Room};
use crate::gpu::{Chore, Done, Setback};
use crate::job::{JobId, Spot};
use crate::node::carving::Fit;
use crate::node::inventory::Known;
use crate::node::stock::{Sliced, Stock};
use crate::node::{Error, Result};

/// After a journal that cannot be written, or for slices on a card that no survey has shown.
const RETRY: Duration = Duration::from_secs(5);

pub(super) struct ModeChange {
    chore: Chore,
    result: Option<Done>,
    answer: oneshot::Sender<Result<()>>,
}

impl Registry {
    /// `None` for a card that is carved on demand.
    pub(super) fn fit(&self, known: &Known) -> Option<Fit> {
        let gpu = &known.card.gpu;
        let is_changing = self.inventory.changing.as_ref() == Some(&gpu.uuid);
        let layout = self.config.gpu.layout_of(gpu).filter(|_| !is_changing)?;
        Some(Fit::of(&gpu.uuid, known.card.mig.as_ref()?, layout))
    }

    /// Whether a slice stays when no job wants it.
    pub(super) fn is_lasting(&self, fit: Option<&Fit>, spot: &Spot) -> bool {
        !self.carving.own.contains(spot) || fit.is_some_and(|fit| fit.kept.contains(spot))
    }

    /// What this job could have now or, without one, what any could once all others had ended.
    pub(super) fn stock(&self, job: Option<JobId>) -> Stock<'_> {
        let mut stock = Stock::default();
        for known in self
            .inventory
            .all()
            .into_iter()
            .filter(|known| self.inventory.obstacle(known).is_none())
        {
            match &known.card.mig {
                Some(mig) => stock.sliced.push(self.sliced(known, mig, job)),
                None => stock.whole.push(&known.card.gpu),
            }
        }
        stock
    }

    fn sliced<'a>(&'a self, known: &'a Known, mig: &'a Mig, job: Option<JobId>) -> Sliced<'a> {
        let (gpu, fit, carving) = (&known.card.gpu, self.fit(known), &self.carving);
        let is_lasting = |spot| self.is_lasting(fit.as_ref(), spot);
        let is_idle = |instance: &&'a Instance| {
            let spot = &instance.spot;
            match (self.ledger.slice_holder(spot), job, carving.reserved.get(spot)) {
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
                carving
                    .own
                    .iter()
                    .chain(carving.reserved.keys())
                    .filter(|spot| spot.gpu == gpu.uuid),
            );
        } else {
            taken.retain(|spot| is_lasting(spot) || carving.stuck.contains_key(spot));
        }
        Sliced {
            gpu,
            idle: mig
                .instances
                .iter()
                .filter(is_idle)
                .filter_map(|instance| instance.slice.as_ref())
                .collect(),
            room: (fit.is_none() && carving.refusal(&gpu.uuid).is_none())
                .then(|| Room::new(mig, taken)),
        }
    }

    /// Why this slice is given to no job, where its card is in service.
    pub(super) fn slice_reason(&self, known: &Known, instance: &Instance) -> Option<String> {
        let stuck = self.carving.stuck.get(&instance.spot).map(|failure| failure.reason.clone());
        let is_held = self.ledger.slice_holder(&instance.spot).is_some();
        stuck.or_else(|| self.inventory.slice_obstacle(known, instance).filter(|_| !is_held))
    }

    /// Why slices that should be made on this card are not.
    pub(super) fn carving_reason(&self, known: &Known) -> Option<String> {
        let refusal = self.carving.refusal(&known.card.gpu.uuid).map(str::to_owned);
        refusal.or_else(|| self.fit(known)?.missing.err())
    }

    /// What may be keeping a job from a slice of this card, other than jobs.
    pub(super) fn slice_trouble(&self, known: &Known, mig: &Mig) -> Option<String> {
        let of_a_slice = mig.instances.iter().find_map(|instance| {
            Some(format!(
                "of its slice at {}, {}",
                instance.spot.start,
                self.slice_reason(known, instance)?
            ))
        });
        let has_foreign =
            mig.instances.iter().any(|instance| !self.carving.own.contains(&instance.spot));
        let foreign = (has_foreign && self.fit(known).is_none())
            .then(|| "slices that others have made leave no room".to_owned());
        self.carving_reason(known).or(of_a_slice).or(foreign)
    }

    fn is_made(&self, spot: &Spot) -> bool {
        let mig = self.inventory.find(&spot.gpu).and_then(|known| known.card.mig.as_ref());
        mig.and_then(|mig| mig.instance(spot)).is_some_and(|instance| instance.slice.is_some())
    }

    pub(super) fn awaits_carving(&self, id: JobId) -> bool {
        self.carving.reserved.iter().any(|(spot, job)| *job == id && !self.is_made(spot))
    }

    /// Takes the place of whatever the job had reserved.
    pub(super) fn reserve(&mut self, id: JobId, spots: impl IntoIterator<Item = Spot>) {
        self.carving.reserved.retain(|_, job| *job != id);
        self.carving.reserved.extend(spots.into_iter().map(|spot| (spot, id)));
        self.tend_slices();
    }

    pub fn keep_reservations(&mut self, jobs: &BTreeSet<JobId>) {
        if self.carving.reserved.extract_if(.., |_, job| !jobs.contains(job)).count() > 0 {
            self.tend_slices();
            // A slice that lasts is free at once, with no survey to say so.
            self.stir();
        }
    }

    /// Each chore, with the time from which it may be tried. Destroying makes room, so comes first.
    fn plan_chores(&self) -> Vec<(Instant, Chore)> {
        let (now, carving, mut chores) = (Instant::now(), &self.carving, Vec::new());
        for known in self.inventory.all() {
            let (uuid, fit) = (&known.card.gpu.uuid, self.fit(known));
            for spot in carving.own.iter().filter(|spot| spot.gpu == *uuid) {
                let is_wanted =
                    self.ledger.slice_holder(spot).is_some() || carving.reserved.contains_key(spot);
                if !is_wanted && !self.is_lasting(fit.as_ref(), spot) {
                    let at = carving.stuck.get(spot).map_or(now, |failure| failure.retry_at);
                    chores.push((at, Chore::Destroy(spot.clone())));
                }
            }
            let is_in_service = self.drains.is_empty() && self.inventory.obstacle(known).is_none();
            let missing =
                fit.filter(|_| is_in_service).and_then(|fit| fit.missing.ok()).unwrap_or_default();
            let reserved =
                carving.reserved.keys().filter(|spot| spot.gpu == *uuid && !self.is_made(spot));
            let at = carving.refusing.get(uuid).map_or(now, |failure| failure.retry_at);
            let new = missing.iter().chain(reserved).filter(|spot| !carving.own.contains(spot));
            chores.extend(new.map(|spot| (at, Chore::Carve(spot.clone()))));
        }
        let change = self.mode_change.as_ref().filter(|change| change.result.is_none());
        chores.extend(change.map(|change| (now, change.chore.clone())));
        chores
    }

    /// Called after anything that may have changed which slices are wanted.
    pub(super) fn tend_slices(&mut self) {
        self.carving.reserved.retain(|_, job| self.drains.is_empty() && self.waiting.contains(job));
        let has_unseen =
            self.carving.own.iter().any(|spot| self.inventory.find(&spot.gpu).is_none());
        let due = self
            .plan_chores()
            .into_iter()
            .map(|(at, _)| at)
            .chain(has_unseen.then(|| Instant::now() + RETRY));
        due.min().into_iter().for_each(|at| self.want_survey(at));
    }

    /// A slice is journalled as ours before it is made.
    pub fn begin_chores(&mut self) -> Vec<Chore> {
        let (planned, now) = (self.plan_chores(), Instant::now());
        let mut chores: Vec<Chore> =
            planned.into_iter().filter(|(at, _)| *at <= now).map(|(_, chore)| chore).collect();
        let new = chores
            .iter()
            .filter_map(|chore| if let Chore::Carve(spot) = chore { Some(spot) } else { None });
        let own: BTreeSet<Spot> = self.carving.own.iter().chain(new).cloned().collect();
        if let Err(error) = self.journal_own(&own) {
            let failed = Err(Setback { reason: error.to_string(), left_nothing: true });
            for chore in chores.extract_if(.., |chore| matches!(chore, Chore::Carve(_))) {
                self.carving.learn(&chore, &failed);
            }
        } else {
            self.carving.own = own;
        }
        chores
    }

    pub fn finish_chores(&mut self, chores: &[Chore], results: &[Done]) {
        let mut own = self.carving.own.clone();
        for (chore, done) in chores.iter().zip(results) {
            match done {
                Ok(()) => tracing::info!(?chore, "done"),
                Err(setback) => tracing::warn!(?chore, reason = ?setback.reason, "failed"),
            }
            if let Chore::Destroy(spot) = chore {
                // Until the next survey it would pass for a foreign slice that is idle.
                self.inventory.release(&spot.gpu);
            }
            self.carving.learn(chore, done).map(|gone| own.remove(gone));
            if let Some(change) = self.mode_change.as_mut().filter(|change| change.chore == *chore)
            {
                change.result = Some(done.clone());
            }
        }
        // A stale row costs a later daemon one needless chore.
        if let Err(error) = self.journal_own(&own) {
            tracing::warn!("{error}");
        }
        self.carving.own = own;
    }

    fn journal_own(&mut self, own: &BTreeSet<Spot>) -> Result<()> {
        if *own != self.carving.own {
            self.journal.set_own_slices(own, &self.boot_id)?;
        }
        Ok(())
    }

    /// Called after each survey, which shows what the chores before it have come to.
    pub(super) fn settle_slices(&mut self) {
        let reserved = self.carving.reserved.keys();
        let vanished: Vec<Spot> = reserved
            .filter(|spot| self.carving.own.contains(spot) && !self.is_made(spot))
            .cloned()
            .collect();
        self.carving.reserved.retain(|spot, _| !vanished.contains(spot));
        if let Some(ModeChange { result: Some(done), answer, .. }) =
            self.mode_change.take_if(|change| change.result.is_some())
        {
            self.inventory.changing = None;
            let failed = |setback: Setback| {
                Error::Conflict(format!("the MIG mode is unchanged: {}", setback.reason))
            };
            // The admin may have hung up; the log has the result.
            drop(answer.send(done.map_err(failed)));
        }
        self.tend_slices();
    }

    pub fn order_mig_mode(
        &mut self,
        name: &str,
        enabled: bool,
    ) -> Result<oneshot::Receiver<Result<()>>> {
        let refuse = |why: String| Err(Error::Conflict(why));
        let Some(Known { card, .. }) = self.inventory.find(name) else {
            return refuse(format!("there is no GPU {name:?}; `jobfence gpus` lists them"));
        };
        let (gpu, minor) = (card.gpu.uuid.clone(), card.gpu.minor);
        let mut instances = card.mig.iter().flat_map(|mig| &mig.instances);
        if let Some((job, _)) = self.ledger.holders(&card.gpu).next() {
            return refuse(format!("job {job} is on GPU {minor}; drain the node, and wait for it"));
        } else if !enabled && instances.any(|instance| !self.carving.own.contains(&instance.spot)) {
            return refuse(format!("GPU {minor} has slices that others made; destroy them first"));
        } else if self.mode_change.is_some() {
            return refuse("another change of MIG mode is under way".to_owned());
        }
        let (answer, answered) = oneshot::channel();
        self.carving.reserved.retain(|spot, _| spot.gpu != gpu);
        self.inventory.changing = Some(gpu.clone());
        self.mode_change =
            Some(ModeChange { chore: Chore::SetMigMode { gpu, enabled }, result: None, answer });
        self.tend_slices();
        Ok(answered)
    }
}
