//! The node's state, and every change to it. Each change is journalled first and made second,
//! so a failed write leaves things as they were.

mod admission;
mod gpu_views;
mod gpus;
mod running;
mod slices;
mod views;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use jiff::Timestamp;
use tokio::sync::{broadcast, oneshot, watch};

pub use admission::{Accepted, Routed};
pub use running::Wait;

use super::carving::Carving;
use super::inventory::Inventory;
use super::journal::{Journal, Placement};
use super::ledger::Ledger;
use super::state_dir::{Attempt, StateDir};
use super::status::Drain;
use super::watch::{Origin, Started};
use super::{Error, Result};
use crate::config::Config;
use crate::fence::{Host, Tree};
use crate::job::{CpuSet, Event, JobId, Report, StepId, Uid};
use crate::launch::{Channel, Terminal, ToClient};

/// The connection of a `run` whose job has not started.
pub struct Client {
    pub channel: Channel,
    pub terminal: Option<Terminal>,
    /// Dropped with the rest, which tells the connection's task that its watch is over.
    pub _waiting: oneshot::Sender<()>,
}

enum Phase {
    AwaitingClient,
    Waiting(Option<Client>),
    Started(Box<Placement>),
}

/// A job that has not ended.
struct Live {
    report: Report,
    /// When the report was made.
    as_of: Instant,
    phase: Phase,
    needs_client: bool,
    submission_bytes: u64,
}

pub struct Registry {
    config: Config,
    tree: Tree,
    host: Host,
    boot_id: String,
    state_dir: Arc<StateDir>,
    journal: Journal,
    ledger: Ledger,
    inventory: Inventory,
    carving: Carving,
    mode_change: Option<slices::ModeChange>,
    /// When someone needs the next survey.
    pub survey_due: watch::Sender<Option<Instant>>,
    /// The CPUs to which jobs with a share were last moved.
    shared_cpus: CpuSet,
    jobs: BTreeMap<JobId, Live>,
    /// The jobs in phase `Waiting`.
    waiting: BTreeSet<JobId>,
    drain: Option<Drain>,
    events: broadcast::Sender<Event>,
    changed: watch::Sender<()>,
    /// `None` when something has been added since.
    pruned_at: Option<Instant>,
    closed: bool,
}

impl Registry {
    /// Also returns the jobs that were running when the last daemon stopped.
    pub fn open(
        config: Config,
        tree: Tree,
        host: Host,
        state_dir: Arc<StateDir>,
        changed: watch::Sender<()>,
    ) -> anyhow::Result<(Self, Vec<Started>)> {
        let read = || {
            let journal = Journal::open(&state_dir.journal)?;
            anyhow::Ok((journal.unfinished()?, journal.drain()?, journal))
        };
        let (unfinished, drain, journal) = read()
            .with_context(|| format!("the journal {}", state_dir.journal.display()))
            .inspect_err(|_| tree.abandon())?;
        tree.prepare(&host)?;
        let mut registry = Self {
            boot_id: procfs::sys::kernel::random::boot_id()?,
            ledger: Ledger::new(host.cores.clone(), host.job_memory),
            inventory: Inventory::default(),
            carving: Carving::default(),
            mode_change: None,
            survey_due: watch::Sender::default(),
            shared_cpus: CpuSet::default(),
            jobs: BTreeMap::new(),
            waiting: BTreeSet::new(),
            events: broadcast::channel(256).0,
            pruned_at: None,
            closed: false,
            config,
            tree,
            host,
            state_dir,
            journal,
            drain,
            changed,
        };
        registry.inventory.withdrawn = registry.journal.withdrawn(&registry.boot_id)?;
        registry.carving.own = registry.journal.own_slices(&registry.boot_id)?;
        let mut started = Vec::new();
        for job in unfinished {
            let attempt = Attempt::of(&job.report);
            registry.add(job.report, job.needs_client, job.submission_bytes);
            if let Some(placement) = job.placement {
                let origin = if placement.boot_id == registry.boot_id {
                    Origin::Adopted
                } else {
                    Origin::AdoptedAfterReboot
                };
                started.push(Started { attempt, origin });
                registry.set_phase(attempt.id, Phase::Started(Box::new(placement)));
            }
        }
        registry.state_dir.forget_all_but(started.iter().map(|job| job.attempt))?;
        registry.move_sharers(registry.ledger.shared_cpus())?;
        Ok((registry, started))
    }

    fn add(&mut self, report: Report, needs_client: bool, submission_bytes: u64) {
        let id = report.id;
        self.jobs.insert(
            id,
            Live {
                report,
                as_of: Instant::now(),
                phase: Phase::AwaitingClient,
                needs_client,
                submission_bytes,
            },
        );
        if !needs_client {
            self.set_phase(id, Phase::Waiting(None));
        }
    }

    /// Keeps the ledger and the waiting set in step with the phase, and returns the old one.
    fn set_phase(&mut self, id: JobId, phase: Phase) -> Option<Phase> {
        let job = self.jobs.get_mut(&id)?;
        self.waiting.remove(&id);
        self.ledger.release(id);
        match &phase {
            Phase::AwaitingClient => {}
            Phase::Waiting(_) => self.waiting.extend([id]),
            Phase::Started(placement) => self.ledger.hold(id, placement.grant.clone()),
        }
        self.changed.send_replace(());
        Some(std::mem::replace(&mut job.phase, phase))
    }

    fn live(&self, id: JobId) -> Result<&Live> {
        self.jobs.get(&id).ok_or(Error::NoSuchJob(id))
    }

    /// Journals a job's new report, and announces it.
    fn record(&mut self, report: Report, placement: Option<&Placement>) -> Result<()> {
        let event = self.journal.update(&report, placement)?;
        self.announce(event);
        self.remember(report);
        Ok(())
    }

    fn remember(&mut self, report: Report) {
        if let Some(job) = self.jobs.get_mut(&report.id) {
            (job.report, job.as_of) = (report, Instant::now());
        }
    }

    fn announce(&mut self, event: Event) {
        // An error means only that nobody is listening.
        drop(self.events.send(event));
        self.pruned_at = None;
    }

    /// Journals an ending, and only then frees what the job held.
    pub fn finish(&mut self, mut report: Report) -> Result<()> {
        let id = report.id;
        self.withdraw_faulty(&report)?;
        report.ended_at.get_or_insert_with(Timestamp::now);
        self.record(report.clone(), None)?;
        let verdict = &report.verdict;
        tracing::info!(job = %id, user = ?report.user, state = %verdict.state, reason = ?verdict.reason, "ended");
        if let Err(error) = self.state_dir.forget(Attempt::of(&report)) {
            tracing::warn!(job = %id, "cannot remove the supervisor's files: {error}");
        }
        for gpu in report.allocation.iter().flat_map(|allocation| &allocation.gpus) {
            self.inventory.release(&gpu.uuid);
        }
        let had_gpus = report.requested.gpus.is_some();
        if let Some(Phase::Waiting(Some(client))) = self.set_phase(id, Phase::AwaitingClient) {
            client.channel.offer(&ToClient::Ended { step: StepId::MAIN, report: Box::new(report) });
        }
        self.jobs.remove(&id);
        if had_gpus {
            self.tend_slices();
        }
        if let Err(error) = self.move_sharers(self.ledger.shared_cpus()) {
            tracing::warn!("jobs with a CPU share keep their present cores: {error}");
        }
        Ok(())
    }

    pub fn set_drain(&mut self, by: Uid, reason: Option<String>) -> Result<()> {
        if reason.is_none() && self.drain.is_none() {
            return Ok(());
        }
        let drain = reason.map(|reason| Drain { reason, by, since: Timestamp::now() });
        let event = self.journal.set_drain(drain.as_ref(), by)?;
        match &drain {
            Some(drain) => tracing::info!(%by, reason = ?drain.reason, "drained"),
            None => tracing::info!(%by, "resumed"),
        }
        self.drain = drain;
        self.tend_slices();
        self.announce(event);
        self.changed.send_replace(());
        Ok(())
    }

    pub fn keep_house(&mut self) {
        if let Err(error) = self.expire_unattached().and_then(|()| self.prune()) {
            tracing::warn!("{error}");
        }
    }

    fn prune(&mut self) -> Result<()> {
        if self.pruned_at.is_none_or(|then| then.elapsed().as_secs() > 60) {
            self.journal.prune(&self.config.journal, Timestamp::now())?;
            self.pruned_at = Some(Instant::now());
        }
        Ok(())
    }

    pub fn close(&mut self) {
        self.closed = true;
        self.keep_house();
        if self.jobs.len() == self.unstarted() {
            self.tree.abandon();
        }
    }

    fn unstarted(&self) -> usize {
        self.jobs.values().filter(|job| !matches!(job.phase, Phase::Started(_))).count()
    }
}
