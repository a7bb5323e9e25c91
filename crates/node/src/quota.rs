//! Per-user limits on unfinished jobs: their number, their size in the journal, and their dependencies.

use std::collections::BTreeMap;

use super::{Error, Result};
use jobfence_runtime::launch::Account;
use jobfence_types::{Bytes, Dependency, JobId, Report, Uid};

/// Limits the environments and scripts stored on the state disk.
const MAX_BYTES_PER_USER: Bytes = Bytes::mib(256);

/// Limits dependency terms. Each array task has its own copy, and every scheduling pass reads them all.
const MAX_TERMS_PER_USER: usize = 100_000;

/// The size in bytes of a job's own submission, and of the submission that it shares with its array.
#[derive(Clone, Copy, Default)]
pub struct SubmissionSize {
    pub own: u64,
    pub shared: u64,
}

#[derive(Clone, Copy, Default)]
pub struct QuotaUsage {
    pub jobs: usize,
    pub bytes: u64,
    /// The number of dependency terms.
    pub terms: usize,
}

pub fn terms_of(dependency: Option<&Dependency>) -> usize {
    dependency.map_or(0, |dependency| dependency.terms.len())
}

#[derive(Default)]
pub struct Quotas {
    users: BTreeMap<Uid, QuotaUsage>,
    unfinished_tasks: BTreeMap<JobId, usize>,
}

impl Quotas {
    pub fn check(&self, account: &Account, more: QuotaUsage, most_jobs: u32) -> Result<()> {
        let had = self.users.get(&account.uid).copied().unwrap_or_default();
        let excess = if more.jobs > 0 && had.jobs + more.jobs > most_jobs as usize {
            format!("{most_jobs} unfinished jobs")
        } else if had.bytes + more.bytes > MAX_BYTES_PER_USER.0 {
            format!("{MAX_BYTES_PER_USER} of scripts and environments in unfinished jobs")
        } else if had.terms + more.terms > MAX_TERMS_PER_USER {
            format!("{MAX_TERMS_PER_USER} dependencies of unfinished jobs and tasks")
        } else {
            return Ok(());
        };
        Err(Error::OverQuota(format!(
            "{} would pass the limit of {excess}; wait for some, or cancel them",
            account.name
        )))
    }

    pub fn charge(&mut self, job: &Report, weight: SubmissionSize) {
        let tasks = self.unfinished_tasks.entry(job.reference().job).or_default();
        let QuotaUsage { jobs, bytes, terms } = self.users.entry(job.uid).or_default();
        *terms += terms_of(job.queue.dependency.as_ref());
        *bytes += weight.own + if *tasks == 0 { weight.shared } else { 0 };
        *jobs += 1;
        *tasks += 1;
    }

    pub fn refund(&mut self, job: &Report, weight: SubmissionSize) {
        let array = job.reference().job;
        let left = self.unfinished_tasks.remove(&array).unwrap_or_default().saturating_sub(1);
        self.unfinished_tasks.extend((left > 0).then_some((array, left)));
        let had = self.users.remove(&job.uid).unwrap_or_default();
        let freed = weight.own + if left == 0 { weight.shared } else { 0 };
        let left = QuotaUsage {
            jobs: had.jobs.saturating_sub(1),
            bytes: had.bytes.saturating_sub(freed),
            terms: had.terms.saturating_sub(terms_of(job.queue.dependency.as_ref())),
        };
        self.users.extend((left.jobs > 0).then_some((job.uid, left)));
    }
}
