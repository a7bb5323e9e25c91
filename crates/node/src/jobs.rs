//! The jobs that have not ended, and what is counted for them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Deref;
use std::time::Instant;

use tokio::sync::oneshot;

use super::journal::Placement;
use super::quota::{Quotas, SubmissionSize};
use jobfence_runtime::launch::Terminal;
use jobfence_sys::Channel;
use jobfence_types::{JobId, Reading, Report, State, Xids};

/// The connection of a `run` whose job has not started.
pub struct Client {
    pub channel: Channel,
    pub terminal: Option<Terminal>,
    /// Dropped with the `Client`, which tells the connection's task to stop watching for a disconnect.
    pub _waiting: oneshot::Sender<()>,
}

pub enum Phase {
    AwaitingClient,
    Held,
    Waiting(Option<Client>),
    Started(Box<Placement>),
}

/// A job that has not ended.
pub struct Live {
    pub report: Report,
    /// When the report was made.
    pub as_of: Instant,
    pub phase: Phase,
    pub needs_client: bool,
    pub weight: SubmissionSize,
    /// Whether the wall clock jumped while the job was in phase `Started`.
    pub has_seen_jump: bool,
    /// Its cgroup, once the upkeep has opened it. Only in phase `Started`.
    pub cgroup: Option<File>,
}

impl Live {
    pub fn report_now(&self) -> Report {
        let mut report = self.report.clone();
        if matches!(report.verdict.state, State::Running | State::Completing) {
            report.usage.elapsed_seconds += self.as_of.elapsed().as_secs_f64();
        }
        report
    }
}

pub struct Observed {
    pub reading: Reading,
    /// The GPUs' XID counts at the job's first reading.
    pub xids_before: BTreeMap<String, Xids>,
}

/// Reads as a map by id.
#[derive(Default)]
pub struct Jobs {
    by_id: BTreeMap<JobId, Live>,
    /// The jobs in phase `Waiting`.
    waiting: BTreeSet<JobId>,
    pub quotas: Quotas,
    /// The latest usage sample of each job in phase `Started`.
    pub readings: BTreeMap<JobId, Observed>,
}

impl Deref for Jobs {
    type Target = BTreeMap<JobId, Live>;

    fn deref(&self) -> &Self::Target {
        &self.by_id
    }
}

impl Jobs {
    pub fn add(&mut self, report: Report, needs_client: bool, weight: SubmissionSize) {
        self.quotas.charge(&report, weight);
        let (as_of, phase) = (Instant::now(), Phase::AwaitingClient);
        let job =
            Live { report, as_of, phase, needs_client, weight, has_seen_jump: false, cgroup: None };
        self.by_id.insert(job.report.id, job);
    }

    pub fn remove(&mut self, ended: &Report) {
        if let Some(job) = self.by_id.remove(&ended.id) {
            self.quotas.refund(ended, job.weight);
        }
    }

    /// Counts the job anew, for the report that it is about to get.
    pub fn reweigh(&mut self, new: &Report, weigh: impl FnOnce(SubmissionSize) -> SubmissionSize) {
        let Some(job) = self.by_id.get_mut(&new.id) else { return };
        self.quotas.refund(&job.report, job.weight);
        job.weight = weigh(job.weight);
        self.quotas.charge(new, job.weight);
    }

    /// Do not change the job's phase through this.
    pub fn get_mut(&mut self, id: &JobId) -> Option<&mut Live> {
        self.by_id.get_mut(id)
    }

    /// Returns the old phase.
    pub fn set_phase(&mut self, id: JobId, phase: Phase) -> Option<Phase> {
        let job = self.by_id.get_mut(&id)?;
        self.readings.remove(&id);
        job.cgroup = None;
        if matches!(phase, Phase::Waiting(_)) {
            self.waiting.insert(id);
        } else {
            self.waiting.remove(&id);
        }
        job.has_seen_jump = false;
        Some(std::mem::replace(&mut job.phase, phase))
    }

    pub fn waiting(&self) -> &BTreeSet<JobId> {
        &self.waiting
    }

    pub fn has_started(&self, id: JobId) -> bool {
        self.by_id.get(&id).is_some_and(|job| matches!(job.phase, Phase::Started(_)))
    }

    pub fn reading(&self, id: JobId) -> Option<&Reading> {
        self.readings.get(&id).map(|observed| &observed.reading)
    }
}
