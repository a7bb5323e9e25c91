//! Queries of the node's state: job reports, results, events, status, and updates for the controller.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use tokio::sync::broadcast;

use super::Registry;
use crate::jobs::{Live, Phase};
use crate::journal::{AttemptFilter, Filter};
use crate::queue_update::{Stage, Supply, Update};
use crate::status::{DrainCause, NodeState, NumaNode, Status};
use crate::{Error, Outcomes, Result};
use jobfence_types::{CardOffer, Cursor, Event, JobId, JobRef, JobResult, Report, State, Uid};

const EVENTS_PER_READ: usize = 200;

impl Registry {
    pub fn report(&self, id: JobId) -> Result<Report> {
        match self.jobs.get(&id) {
            Some(job) => {
                let mut report = job.report_now();
                if matches!(job.phase, Phase::AwaitingClient) {
                    "the job waits for its client to attach".clone_into(&mut report.verdict.reason);
                }
                Ok(report)
            }
            None => self.journal.report(id)?.ok_or(Error::NoSuchJob(id)),
        }
    }

    pub fn list(&self, filter: &Filter) -> Result<Vec<Report>> {
        if !filter.jobs.is_empty() {
            return self.list_named(filter);
        }
        if filter.ended_too {
            let freshest =
                |stored: Report| self.jobs.get(&stored.id).map_or(stored, Live::report_now);
            return Ok(self.journal.reports(filter)?.into_iter().map(freshest).collect());
        }
        let later = self.jobs.range((filter.after.map_or(Unbounded, Excluded), Unbounded));
        let wanted = later.map(|(_, job)| job).filter(|job| filter.admits(&job.report));
        Ok(wanted.take(filter.limit).map(Live::report_now).collect())
    }

    fn list_named(&self, filter: &Filter) -> Result<Vec<Report>> {
        let (mut found, mut after) = (Vec::new(), filter.after);
        while found.len() < filter.limit {
            let ids = self.journal.ids_of(&filter.jobs, after, filter.limit)?;
            for id in ids.iter().filter(|id| filter.ended_too || self.jobs.contains_key(id)) {
                found.extend(Some(self.report(*id)?).filter(|job| filter.admits(job)));
            }
            if ids.len() < filter.limit {
                break;
            }
            after = ids.last().copied();
        }
        found.truncate(filter.limit);
        Ok(found)
    }

    pub fn outcomes(&self, ids: impl IntoIterator<Item = JobId>) -> Outcomes {
        Outcomes(ids.into_iter().map(|id| (id, self.report(id))).collect())
    }

    /// The results of the jobs that match a job or array reference, including pruned jobs, sorted by id.
    pub fn results(
        &self,
        name: JobRef,
        after: Option<JobId>,
        limit: usize,
    ) -> Result<Vec<JobResult>> {
        let mut results = self.journal.pruned_results(name, after.unwrap_or(JobId(0)), limit)?;
        for id in self.journal.ids_of(&[name], after, limit)? {
            results.push(self.report(id)?.result());
        }
        results.sort_by_key(|result| result.id);
        results.truncate(limit);
        Ok(results)
    }

    pub fn attempts(&self, filter: &AttemptFilter) -> Result<Vec<(u64, Report)>> {
        Ok(self.journal.attempts(filter)?)
    }

    pub fn take_first_update(&mut self) -> Result<Update> {
        self.notifier.touched = None;
        self.take_update()
    }

    pub fn take_update(&mut self) -> Result<Update> {
        let entry = |id: &JobId| {
            let stage = match self.jobs.get(id).map(|job| &job.phase) {
                Some(Phase::AwaitingClient) => Stage::AwaitingClient,
                Some(Phase::Held) => Stage::Held,
                Some(Phase::Waiting(_)) => Stage::Waiting,
                Some(Phase::Started(_)) => Stage::Started,
                None => Stage::Ended,
            };
            Ok((
                self.notifier.endings.get(id).cloned().map_or_else(|| self.report(*id), Ok)?,
                stage,
            ))
        };
        let jobs = match &self.notifier.touched {
            Some(touched) => touched.iter().map(entry).collect::<Result<_>>()?,
            None => self.jobs.keys().map(entry).collect::<Result<_>>()?,
        };
        let has_changed = self.notifier.reset();
        let card = |card: &CardOffer| {
            let known = self.gpus.inventory.find(&card.gpu.uuid);
            (card.clone(), known.is_some_and(|known| self.gpus.inventory.obstacle(known).is_none()))
        };
        let supply = Supply {
            cores: self.host.cores.iter().map(|core| core.cpus.count()).collect(),
            memory: self.allocator.usable_memory(),
            scratch: self.allocator.scratch,
            cards: self.host.offer.gpus.cards.iter().map(card).collect(),
        };
        Ok(Update { jobs, supply, has_changed })
    }

    /// The user's running jobs, most recently started first.
    pub fn running_jobs_of(&self, uid: Uid) -> Vec<JobId> {
        let reports = self.jobs.values().map(|job| &job.report);
        let mut own: Vec<_> =
            reports.filter(|job| job.uid == uid && job.verdict.state == State::Running).collect();
        own.sort_by_key(|job| std::cmp::Reverse(job.started_at));
        own.into_iter().map(|job| job.id).collect()
    }

    /// Returns the starting cursor, the next events, and a live receiver if they include the latest event.
    pub fn events_after(
        &self,
        cursor: Option<Cursor>,
    ) -> Result<(Cursor, Vec<Event>, Option<broadcast::Receiver<Event>>)> {
        let kept = self.journal.cursors()?;
        let cursor = cursor.unwrap_or(*kept.end());
        if !kept.contains(&cursor) {
            return Err(Error::CursorGone(format!(
                "the journal can resume from cursors {} to {}, not from {cursor}; list the jobs and follow from now",
                kept.start(),
                kept.end()
            )));
        }
        let events = self.journal.events_after(cursor, EVENTS_PER_READ)?;
        let live = (events.len() < EVENTS_PER_READ).then(|| self.notifier.events.subscribe());
        Ok((cursor, events, live))
    }

    pub fn status(&self) -> Result<Status> {
        let pending_jobs = self.unstarted();
        let running_jobs = self.jobs.len() - pending_jobs;
        let mut numa_nodes: BTreeMap<u32, Vec<_>> = BTreeMap::new();
        for core in &self.host.cores {
            numa_nodes.entry(core.numa_node).or_default().push(core.cpus.clone());
        }
        Ok(Status {
            name: self.config.node.name.clone().unwrap_or_else(|| {
                nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
            }),
            features: self.config.node.features.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            state: match (self.drains.first().map(|drain| drain.cause), running_jobs) {
                (Some(DrainCause::Down), _) => NodeState::Down,
                (None, 0) => NodeState::Idle,
                (None, _) => NodeState::Mixed,
                (Some(_), 0) => NodeState::Drained,
                (Some(_), _) => NodeState::Draining,
            },
            drain: self.drains.first().cloned(),
            drains: self.drains.clone(),
            disk_scratch_bytes: self.allocator.scratch.0,
            enforcement: self.tree.site.best_enforcement(&self.config.isolation),
            cpus: self.host.offer.cpus.clone(),
            free_cpus: self.allocator.shared_cpus(),
            numa_nodes: numa_nodes.into_iter().map(|(id, cores)| NumaNode { id, cores }).collect(),
            memory_bytes: self.host.job_memory.0,
            free_memory_bytes: self.allocator.free_memory().0,
            withheld_memory_bytes: self.allocator.withheld_memory.min(self.host.job_memory).0,
            withheld_memory_reason: self.upkeep.memory_holders.clone(),
            huge_pages_bytes: self.host.huge_pages.0,
            reserved_memory_bytes: self.host.total_memory.0 - self.host.job_memory.0,
            running_jobs,
            pending_jobs,
            cursor: *self.journal.cursors()?.end(),
        })
    }
}
