//! The node's state, and every change to it. Each change is journalled first and made second,
//! so a failed write leaves things as they were.

mod admission;
mod assignments;
mod drains;
mod endings;
mod gpu_views;
mod gpus;
mod journal_recovery;
mod jumps;
mod memory;
mod running;
mod scratch;
mod slices;
mod snapshot;
mod submissions;
mod upkeep;
mod views;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use tokio::sync::{broadcast, oneshot, watch};

pub use admission::Routed;
pub use running::Wait;
pub use submissions::Accepted;

use super::allocator::Allocator;
use super::counters::Counters;
use super::inventory::Inventory;
use super::journal::{Journal, Placement};
use super::mig_manager::MigManager;
use super::quota::{Quotas, SubmissionSize};
use super::state_dir::{Attempt, StateDir};
use super::status::{Drain, DrainCause};
use super::wall_clock::WallClock;
use super::watch::{Origin, Started};
use super::{Error, Result};
use jobfence_runtime::fence::{Host, Tree};
use jobfence_runtime::launch::Terminal;
use jobfence_runtime::supervisor::fork_server::ForkServer;
use jobfence_sys::Channel;
use jobfence_types::config::Config;
use jobfence_types::{Bytes, CpuSet, Event, JobId, Report};

/// The connection of a `run` whose job has not started.
pub struct Client {
    pub channel: Channel,
    pub terminal: Option<Terminal>,
    /// Dropped with the `Client`, which tells the connection's task to stop watching for a disconnect.
    pub _waiting: oneshot::Sender<()>,
}

enum Phase {
    AwaitingClient,
    Held,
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
    weight: SubmissionSize,
    /// Whether the wall clock jumped while the job was in phase `Started`.
    has_seen_jump: bool,
}

pub struct Registry {
    config: Config,
    tree: Tree,
    host: Host,
    boot_id: String,
    state_dir: Arc<StateDir>,
    fork_server: ForkServer,
    journal: Journal,
    journal_monitor: journal_recovery::JournalMonitor,
    wall_clock: WallClock,
    allocator: Allocator,
    /// A description of what is using the withheld memory.
    memory_holders: Option<String>,
    inventory: Inventory,
    mig_manager: MigManager,
    mode_change: Option<slices::ModeChange>,
    /// When the next GPU scan is due, if one has been requested.
    pub scan_due: watch::Sender<Option<Instant>>,
    /// The CPUs to which jobs with a share were last moved.
    shared_cpus: CpuSet,
    jobs: BTreeMap<JobId, Live>,
    /// The jobs in phase `Waiting`.
    waiting: BTreeSet<JobId>,
    quotas: Quotas,
    pub counters: Counters,
    /// The latest usage sample of each job in phase `Started`.
    readings: BTreeMap<JobId, snapshot::Observed>,
    snapshot_at: Option<Instant>,
    /// The jobs that have changed since the controller's last `update`. `None` before its first.
    touched: Option<BTreeSet<JobId>>,
    /// Final reports of the ended jobs in `touched`, which the journal may prune or lose before the next `update`.
    unreported_endings: BTreeMap<JobId, Report>,
    has_changed: bool,
    /// Sorted with the most severe cause first.
    drains: Vec<Drain>,
    /// True until the first health check has finished.
    awaits_health: bool,
    events: broadcast::Sender<Event>,
    pub news: broadcast::Sender<JobId>,
    changed: watch::Sender<()>,
    /// When the journal was last pruned. `None` if an event or a reload has happened since.
    pruned_at: Option<Instant>,
    directories_collected_at: Option<Instant>,
    closed: bool,
}

impl Registry {
    /// Opens the journal and loads the state. Also returns the jobs that were running when the previous daemon stopped.
    pub fn open(
        config: Config,
        tree: Tree,
        host: Host,
        state_dir: Arc<StateDir>,
        changed: watch::Sender<()>,
    ) -> anyhow::Result<(Self, Vec<Started>)> {
        let journal_recovery::Opened { journal, unfinished, mut drains, journal_monitor } =
            journal_recovery::open(&state_dir, &config, &tree)
                .with_context(|| format!("the journal {}", state_dir.journal.display()))
                .inspect_err(|_| tree.abandon())?;
        tree.prepare(&host)?;
        let awaits_health = !config.hooks.health_check.is_empty();
        drains.retain(|drain| awaits_health || drain.cause != DrainCause::HealthCheck);
        let mut registry = Self {
            boot_id: procfs::sys::kernel::random::boot_id()?,
            allocator: Allocator::new(host.cores.clone(), host.job_memory),
            memory_holders: None,
            fork_server: ForkServer::default(),
            inventory: Inventory::default(),
            mig_manager: MigManager::default(),
            mode_change: None,
            scan_due: watch::Sender::default(),
            shared_cpus: CpuSet::default(),
            jobs: BTreeMap::new(),
            waiting: BTreeSet::new(),
            quotas: Quotas::default(),
            counters: Counters::new()?,
            readings: BTreeMap::new(),
            snapshot_at: None,
            touched: None,
            unreported_endings: BTreeMap::new(),
            has_changed: false,
            events: broadcast::channel(256).0,
            news: broadcast::channel(256).0,
            pruned_at: None,
            directories_collected_at: None,
            closed: false,
            wall_clock: WallClock::new(Instant::now(), jiff::Timestamp::now()),
            config,
            tree,
            host,
            state_dir,
            journal,
            journal_monitor,
            drains,
            awaits_health,
            changed,
        };
        registry.inventory.withdrawn = registry.journal.withdrawn(&registry.boot_id)?;
        registry.mig_manager.own = registry.journal.own_slices(&registry.boot_id)?;
        let mut started = Vec::new();
        for job in unfinished {
            let attempt = Attempt::of(&job.report);
            registry.add(job.report, job.needs_client, job.weight);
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
        registry.move_sharers(registry.allocator.shared_cpus())?;
        let has_rebooted =
            started.iter().any(|job| matches!(job.origin, Origin::AdoptedAfterReboot));
        registry.measure_scratch(if has_rebooted {
            Bytes(0)
        } else {
            registry.allocator.held_scratch()
        });
        if let Err(error) = registry.defer_pruning_after_downtime() {
            tracing::warn!("{error}");
        }
        registry.run_maintenance();
        Ok((registry, started))
    }

    fn add(&mut self, report: Report, needs_client: bool, weight: SubmissionSize) {
        let id = report.id;
        self.quotas.charge(&report, weight);
        self.jobs.insert(
            id,
            Live {
                report,
                as_of: Instant::now(),
                phase: Phase::AwaitingClient,
                needs_client,
                weight,
                has_seen_jump: false,
            },
        );
        self.enqueue(id);
    }

    /// Sets the phase of a job that has not started: awaiting its client, held, or waiting.
    fn enqueue(&mut self, id: JobId) {
        let phase = match self.jobs.get(&id) {
            Some(job) if job.needs_client => Phase::AwaitingClient,
            Some(job) if job.report.held => Phase::Held,
            _ => Phase::Waiting(None),
        };
        self.set_phase(id, phase);
    }

    /// Sets a job's phase, updates the allocator and the waiting set to match, and returns the old phase.
    fn set_phase(&mut self, id: JobId, phase: Phase) -> Option<Phase> {
        let job = self.jobs.get_mut(&id)?;
        self.waiting.remove(&id);
        self.readings.remove(&id);
        self.allocator.release(id);
        match &phase {
            Phase::AwaitingClient | Phase::Held => {}
            Phase::Waiting(_) => self.waiting.extend([id]),
            Phase::Started(placement) => self.allocator.hold(id, placement.grant.clone()),
        }
        job.has_seen_jump = false;
        let old = std::mem::replace(&mut job.phase, phase);
        self.touch(id);
        Some(old)
    }

    fn touch(&mut self, id: JobId) {
        self.touched.iter_mut().for_each(|touched| touched.extend([id]));
        self.changed.send_replace(());
    }

    /// Notifies watchers that something other than a job has changed.
    fn notify_change(&mut self) {
        self.has_changed = true;
        self.changed.send_replace(());
    }

    fn live(&self, id: JobId) -> Result<&Live> {
        self.jobs.get(&id).ok_or(Error::NoSuchJob(id))
    }

    fn owner_name(&self, id: JobId) -> Option<&str> {
        self.jobs.get(&id).map(|job| job.report.user.as_str())
    }

    /// Journals a job's new report, and broadcasts its event.
    fn record(&mut self, report: Report, placement: Option<&Placement>) -> Result<()> {
        self.record_all(vec![report], placement)
    }

    fn record_all(&mut self, reports: Vec<Report>, placement: Option<&Placement>) -> Result<()> {
        let notifies = !self.config.hooks.notify.is_empty();
        let events = self.journal.update(&reports, placement, notifies)?;
        for (report, event) in reports.into_iter().zip(events) {
            self.announce(event);
            self.touch(report.id);
            self.remember(report);
        }
        Ok(())
    }

    fn remember(&mut self, report: Report) {
        // An error means only that nobody is listening.
        drop(self.news.send(report.id));
        if let Some(job) = self.jobs.get_mut(&report.id) {
            // `finish_all` counts ended attempts, since the report here may already be the next attempt's.
            if report.ended_at.is_none() && report.attempt == job.report.attempt {
                self.counters.count(&job.report, &report);
            }
            (job.report, job.as_of) = (report, Instant::now());
        }
    }

    fn announce(&mut self, event: Event) {
        // An error means only that nobody is listening.
        drop(self.events.send(event));
        self.pruned_at = None;
    }

    fn unstarted(&self) -> usize {
        self.jobs.len() - self.allocator.holder_ids().len()
    }
}
