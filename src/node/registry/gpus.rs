//! The node's GPUs: which a job may have now, and who holds which.

use std::time::Instant;

use super::{Registry, Wait};
use crate::config;
use crate::gpu::Survey;
use crate::job::{Report, Request};
use crate::node::Error;
use crate::node::inventory::Known;
use crate::node::ledger::Grant;
use crate::node::status::{GpuHolder, GpuList, GpuState, GpuStatus};

impl Registry {
    pub fn take_survey(&mut self, survey: Result<Survey, String>, began: Instant) {
        // Without the filter a GPU would be every job's, so none is offered.
        let mut survey = survey.and_then(|survey| match self.tree.site.device_gap() {
            Some(gap) if !survey.cards.is_empty() => {
                Err(format!("its GPUs cannot be fenced: {gap}"))
            }
            _ => Ok(survey),
        });
        for card in survey.iter_mut().flat_map(|survey| &mut survey.cards) {
            let fences: Vec<_> = self
                .ledger
                .holders(&card.gpu)
                .filter_map(|(id, _)| self.placement(id).ok())
                .collect();
            card.discount(|pid| fences.iter().any(|placement| placement.fence.may_hold(pid)));
        }
        let before = (self.inventory.has_been_surveyed(), self.inventory.problem.clone());
        self.inventory.update(survey, began);
        if before != (true, self.inventory.problem.clone()) {
            tracing::info!(problem = ?self.inventory.problem, "{} GPUs are known", self.inventory.all().len());
        }
        let cards =
            self.inventory.all().into_iter().map(|known| (&known.card.gpu, known.card.in_mig_mode));
        self.host.offer.gpus.set_cards(cards, self.inventory.problem.as_deref());
        self.changed.send_replace(());
    }

    pub fn note_slow_survey(&mut self) {
        self.inventory.is_slow = true;
        self.changed.send_replace(());
    }

    fn await_survey(&self) -> Wait {
        if self.inventory.is_slow {
            Wait::Withheld("NVML is slow to answer".to_owned())
        } else {
            Wait::Survey
        }
    }

    /// Whether the GPUs are known well enough; if not, asks for a survey.
    pub fn knows_gpus(&self, freshly: bool) -> bool {
        let knows =
            if freshly { self.inventory.is_fresh() } else { self.inventory.has_been_surveyed() };
        if freshly && !knows {
            self.survey_wanted.notify_one();
        }
        knows
    }

    /// What the request gets if it starts now.
    pub(super) fn grant(&self, request: &Request) -> Result<Grant, Wait> {
        let Some(wanted) = &request.gpus else { return Ok(self.ledger.offer(request, &[])?) };
        if !self.inventory.has_been_surveyed() {
            return Err(self.await_survey());
        }
        let fitting: Vec<&Known> = self
            .inventory
            .all()
            .into_iter()
            .filter(|known| request.fits(&known.card.gpu))
            .collect();
        let obstacles: Vec<_> = fitting
            .iter()
            .filter_map(|known| Some((&known.card.gpu, self.inventory.obstacle(known)?)))
            .collect();
        // On a card that the job could not join anyway, what it waits for is the holders' ending.
        let is_share = request.gpu_share.is_some_and(|share| !share.alone);
        let could_join =
            |gpu| self.ledger.holders(gpu).all(|(_, memory)| is_share && memory.is_some());
        let withheld: Vec<_> = obstacles.iter().filter(|(gpu, _)| could_join(gpu)).collect();
        let too_few = fitting.len() - withheld.len() < wanted.count as usize;
        // No survey ends a withdrawal, and it could get in the way of the card's reset.
        if fitting.len() < wanted.count as usize
            || obstacles.iter().any(|(gpu, _)| !self.inventory.withdrawn.contains_key(&gpu.uuid))
        {
            self.survey_wanted.notify_one();
        }
        if too_few {
            let why =
                withheld.first().map(|(gpu, why)| format!("GPU {} is withheld: {why}", gpu.minor));
            return Err(Wait::Withheld(why.unwrap_or_else(|| self.host.offer.gpus.describe())));
        }
        match self.ledger.offer(request, &self.inventory.usable()) {
            Ok(_) if !self.knows_gpus(true) => Err(self.await_survey()),
            grant => Ok(grant?),
        }
    }

    /// Takes out the GPUs that have failed under a job, before any other can be put on them.
    pub(super) fn withdraw_faulty(&mut self, job: &Report) -> crate::node::Result<()> {
        // A reboot has reset them since.
        if job.gpu_faults.is_empty() || self.placement(job.id)?.boot_id != self.boot_id {
            return Ok(());
        }
        for fault in &job.gpu_faults {
            if !self.inventory.withdrawn.contains_key(&fault.uuid) {
                self.set_withdrawn(
                    &fault.uuid,
                    Some(format!("{} under job {}", fault.reason, job.id)),
                )?;
            }
        }
        Ok(())
    }

    /// `name` is a UUID or a minor number.
    pub fn restore_gpu(&mut self, name: &str) -> crate::node::Result<()> {
        let mut cards = self.inventory.all().into_iter().map(|known| &known.card.gpu);
        let uuid = cards
            .find(|gpu| name.parse() == Ok(gpu.minor))
            .map_or(name, |gpu| &gpu.uuid)
            .to_owned();
        if !self.inventory.withdrawn.contains_key(&uuid) {
            return Err(Error::Conflict(format!(
                "no GPU {name:?} is withdrawn; `jobfence gpus` lists them"
            )));
        }
        self.set_withdrawn(&uuid, None)
    }

    fn set_withdrawn(&mut self, uuid: &str, reason: Option<String>) -> crate::node::Result<()> {
        let event = self.journal.set_withdrawn(uuid, reason.as_deref(), &self.boot_id)?;
        tracing::warn!(
            gpu = uuid,
            ?reason,
            "{}",
            if reason.is_some() { "withdrawn" } else { "restored" }
        );
        self.announce(event);
        self.inventory.withdrawn.remove(uuid);
        self.inventory.withdrawn.extend(reason.map(|reason| (uuid.to_owned(), reason)));
        self.changed.send_replace(());
        Ok(())
    }

    /// How a supervisor is to reach NVML.
    pub(super) fn gpu_config(&self) -> config::Gpu {
        let gpu = self.config.gpu.clone();
        config::Gpu {
            nvml_library: self.inventory.library.clone().unwrap_or(gpu.nvml_library),
            ..gpu
        }
    }

    pub fn gpus(&self) -> GpuList {
        let status = |known: &Known| {
            let holders: Vec<_> = self.ledger.holders(&known.card.gpu).collect();
            let reason = self.inventory.obstacle(known);
            GpuStatus {
                gpu: known.card.gpu.clone(),
                used_memory_bytes: known.card.used.0,
                state: match (holders.first(), &reason) {
                    (Some((_, Some(_))), _) => GpuState::Shared,
                    (Some(_), _) => GpuState::Allocated,
                    (None, Some(_)) => GpuState::Withheld,
                    (None, None) => GpuState::Free,
                },
                reason,
                holders: holders
                    .iter()
                    .filter_map(|(id, memory)| {
                        Some(GpuHolder {
                            job: self.jobs.get(id)?.report.summary(),
                            memory_bytes: memory.map(|bytes| bytes.0),
                        })
                    })
                    .collect(),
            }
        };
        let waiting =
            (!self.inventory.has_been_surveyed()).then(|| "NVML has not answered yet".to_owned());
        GpuList {
            driver_version: self.inventory.driver_version.clone(),
            problem: self.inventory.problem.clone().or(waiting),
            gpus: self.inventory.all().into_iter().map(status).collect(),
        }
    }
}
