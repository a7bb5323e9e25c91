//! The node's GPUs: which a job may have now, and who holds which.

use std::time::Instant;

use super::{Registry, Wait};
use crate::config;
use crate::gpu::Survey;
use crate::job::{Report, Request};
use crate::node::Error;
use crate::node::inventory::Known;
use crate::node::ledger::Grant;
use crate::node::status::{GpuList, GpuState, GpuStatus};

impl Registry {
    pub fn take_survey(&mut self, survey: Result<Survey, String>, began: Instant) {
        // Without the filter a GPU would be every job's, so none is offered.
        let survey = survey.and_then(|survey| match self.tree.site.device_gap() {
            Some(gap) if !survey.cards.is_empty() => {
                Err(format!("its GPUs cannot be fenced: {gap}"))
            }
            _ => Ok(survey),
        });
        let before = (self.inventory.has_been_surveyed(), self.inventory.problem.clone());
        self.inventory.update(survey, began);
        if before != (true, self.inventory.problem.clone()) {
            tracing::info!(problem = ?self.inventory.problem, "{} GPUs are known", self.inventory.all().len());
        }
        self.host.offer.gpus = self.inventory.offer();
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
        let in_service = self.inventory.in_service(|gpu| self.ledger.holder(gpu).is_some());
        if in_service.iter().filter(|gpu| wanted.accepts(gpu)).count() < wanted.count as usize {
            // No job's ending will help, so only another survey can.
            self.survey_wanted.notify_one();
            let withheld = self.inventory.all().into_iter().filter(|known| {
                wanted.accepts(&known.card.gpu) && !in_service.contains(&known.card.gpu)
            });
            let why = withheld
                .filter_map(|known| {
                    Some(format!(
                        "GPU {} is withheld: {}",
                        known.card.gpu.minor,
                        self.inventory.obstacle(known)?
                    ))
                })
                .next();
            return Err(Wait::Withheld(why.unwrap_or_else(|| self.host.offer.gpus.describe())));
        }
        match self.ledger.offer(request, &in_service) {
            Ok(_) if !self.knows_gpus(true) => Err(self.await_survey()),
            grant => Ok(grant?),
        }
    }

    /// Takes out the GPUs that failed under a job, before the job lets go of them.
    pub(super) fn withdraw_faulty(&mut self, job: &Report) -> crate::node::Result<()> {
        // A reboot has reset them since.
        if job.gpu_faults.is_empty() || self.placement(job.id)?.boot_id != self.boot_id {
            return Ok(());
        }
        job.gpu_faults.iter().try_for_each(|fault| {
            self.set_withdrawn(&fault.uuid, Some(format!("{} under job {}", fault.reason, job.id)))
        })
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
            let holder = self.ledger.holder(&known.card.gpu).and_then(|id| self.jobs.get(&id));
            let reason = self.inventory.obstacle(known).filter(|_| holder.is_none());
            GpuStatus {
                gpu: known.card.gpu.clone(),
                used_memory_bytes: known.card.used.0,
                state: match (holder, &reason) {
                    (Some(_), _) => GpuState::Allocated,
                    (None, Some(_)) => GpuState::Withheld,
                    (None, None) => GpuState::Free,
                },
                reason,
                jobs: holder.map(|job| job.report.summary()).into_iter().collect(),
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
