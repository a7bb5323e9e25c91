//! The node's state, and every change to it. Each change is journalled first and made second,
//! so a failed write leaves things as they were.

mod assignments;
mod changes;
mod drains;
mod endings;
mod gpus;
mod journal_upkeep;
mod jumps;
mod memory;
mod reruns;
mod running;
mod scratch;
mod slices;
mod snapshot;
mod submissions;
mod unstarted;
mod upkeep;
mod views;

use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use tokio::sync::watch;

pub use super::wait::Wait;
pub use submissions::Accepted;
pub use unstarted::Routed;

use super::allocator::Allocator;
use super::counters::Counters;
use super::gpus::Gpus;
use super::jobs::{Jobs, Live, Phase};
use super::journal::{Journal, Placement};
use super::notifier::Notifier;
use super::quota::SubmissionSize;
use super::started::{Origin, Started};
use super::state_dir::{Attempt, StateDir};
use super::status::{Drain, DrainCause};
use super::wall_clock::WallClock;
use super::{Error, Result, journal_recovery};
use jobfence_runtime::fence::{Host, Tree};
use jobfence_runtime::supervisor::fork_server::ForkServer;
use jobfence_types::config::Config;
use jobfence_types::{Bytes, CpuSet, Event, JobId, Report};

pub struct Registry {
    config: Config,
    tree: Tree,
    host: Host,
    boot_id: String,
    state_dir: Arc<StateDir>,
    fork_server: ForkServer,
    journal: Journal,
    journal_monitor: journal_recovery::JournalMonitor,
    jobs: Jobs,
    allocator: Allocator,
    pub gpus: Gpus,
    /// Sorted with the most severe cause first.
    drains: Vec<Drain>,
    pub notifier: Notifier,
    pub counters: Counters,
    upkeep: Upkeep,
    /// True until the first health check has finished.
    awaits_health: bool,
    closed: bool,
}

/// What the periodic maintenance remembers between its rounds.
struct Upkeep {
    wall_clock: WallClock,
    /// When the journal was last pruned. `None` if an event or a reload has happened since.
    pruned_at: Option<Instant>,
    directories_collected_at: Option<Instant>,
    /// The CPUs to which jobs with a share were last moved.
    shared_cpus: CpuSet,
    /// A description of what is using the withheld memory.
    memory_holders: Option<String>,
    /// Whether a job has had to wait for ports. No event says when another program frees one.
    lacks_ports: bool,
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
            fork_server: ForkServer::default(),
            jobs: Jobs::default(),
            gpus: Gpus::new(config.gpu.clone()),
            notifier: Notifier::new(changed),
            counters: Counters::new()?,
            upkeep: Upkeep {
                wall_clock: WallClock::new(Instant::now(), jiff::Timestamp::now()),
                pruned_at: None,
                directories_collected_at: None,
                shared_cpus: CpuSet::default(),
                memory_holders: None,
                lacks_ports: false,
            },
            closed: false,
            config,
            tree,
            host,
            state_dir,
            journal,
            journal_monitor,
            drains,
            awaits_health,
        };
        registry.gpus.inventory.withdrawn = registry.journal.withdrawn(&registry.boot_id)?;
        registry.gpus.mig_manager.own = registry.journal.own_slices(&registry.boot_id)?;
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
        self.jobs.add(report, needs_client, weight);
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

    /// Sets a job's phase, updates the allocator to match, and returns the old phase.
    fn set_phase(&mut self, id: JobId, phase: Phase) -> Option<Phase> {
        let old = self.jobs.set_phase(id, phase)?;
        self.allocator.release(id);
        if let Some(Phase::Started(placement)) = self.jobs.get(&id).map(|job| &job.phase) {
            self.allocator.hold(id, placement.grant.clone());
        }
        self.notifier.job_changed(id);
        Some(old)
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
            self.notifier.job_changed(report.id);
            self.remember(report);
        }
        Ok(())
    }

    fn remember(&mut self, report: Report) {
        // An error means only that nobody is listening.
        drop(self.notifier.news.send(report.id));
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
        drop(self.notifier.events.send(event));
        self.upkeep.pruned_at = None;
    }

    fn unstarted(&self) -> usize {
        self.jobs.len() - self.allocator.holder_ids().len()
    }
}
