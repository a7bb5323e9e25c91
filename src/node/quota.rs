//! What each user's unfinished jobs take of the journal.

use std::collections::BTreeMap;

use super::{Error, Result};
use crate::job::{Bytes, JobId, Report, Uid};
use crate::launch::Account;

/// Environments and scripts, which the state disk must hold.
const MOST_BYTES_PER_USER: Bytes = Bytes::mib(256);

/// The bytes of a job's own submission, and of the one that it shares with its array.
#[derive(Clone, Copy, Default)]
pub struct Weight {
    pub own: u64,
    pub shared: u64,
}

#[derive(Default)]
pub struct Quotas {
    /// Jobs and bytes.
    users: BTreeMap<Uid, (usize, u64)>,
    unfinished_tasks: BTreeMap<JobId, usize>,
}

impl Quotas {
    pub fn check(&self, account: &Account, jobs: usize, bytes: u64, most_jobs: u32) -> Result<()> {
        let (had_jobs, had_bytes) = self.users.get(&account.uid).copied().unwrap_or_default();
        let excess = if jobs > 0 && had_jobs + jobs > most_jobs as usize {
            format!("{most_jobs} unfinished jobs")
        } else if had_bytes + bytes > MOST_BYTES_PER_USER.0 {
            format!("{MOST_BYTES_PER_USER} of scripts and environments in unfinished jobs")
        } else {
            return Ok(());
        };
        Err(Error::OverQuota(format!(
            "{} would pass the limit of {excess}; wait for some, or cancel them",
            account.name
        )))
    }

    pub fn charge(&mut self, job: &Report, weight: Weight) {
        let tasks = self.unfinished_tasks.entry(job.reference().job).or_default();
        let (jobs, bytes) = self.users.entry(job.uid).or_default();
        *bytes += weight.own + if *tasks == 0 { weight.shared } else { 0 };
        *jobs += 1;
        *tasks += 1;
    }

    pub fn refund(&mut self, job: &Report, weight: Weight) {
        let array = job.reference().job;
        let left = self.unfinished_tasks.remove(&array).unwrap_or_default().saturating_sub(1);
        self.unfinished_tasks.extend((left > 0).then_some((array, left)));
        let (jobs, bytes) = self.users.remove(&job.uid).unwrap_or_default();
        let freed = weight.own + if left == 0 { weight.shared } else { 0 };
        self.users.extend((jobs > 1).then(|| (job.uid, (jobs - 1, bytes.saturating_sub(freed)))));
    }
}
