//! `UsePAM`: keeps a session of the service `slurm` open for each job.
//!
//! PAM's modules run in a helper process, since they may hang, or move their caller to another cgroup. Of what they
//! do to that process, only its resource limits reach the job.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::helper;
use jobfence_runtime::launch::{hard_limit, own_soft_limits};
use jobfence_sys::Pam;
use jobfence_types::Rlimit;

pub const ROLE: &str = "pam-session";

#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    user: String,
    /// The soft and hard limits that PAM has changed. `None` is unlimited.
    pub limits: BTreeMap<Rlimit, (Option<u64>, Option<u64>)>,
}

/// The inner error is PAM's refusal.
pub async fn open(user: &str, timeout: Duration) -> anyhow::Result<Result<Session, String>> {
    helper::ask(&[ROLE, "open", user], timeout).await.context("PAM fails")
}

impl Session {
    pub async fn close(&self, job: u32, timeout: Duration) {
        if let Err(error) = helper::ask::<()>(&[ROLE, "close", &self.user], timeout).await {
            tracing::warn!(job, "cannot close its PAM session: {error:#}");
        }
    }
}

/// Entry point of the helper process.
pub fn run_as_role(action: &str, user: &str) -> anyhow::Result<()> {
    let host = CString::new(jobfence_runtime::hooks::node_name())?;
    let limits = || {
        anyhow::Ok(BTreeMap::from_iter(
            own_soft_limits()?.into_iter().map(|(limit, soft)| (limit, (soft, hard_limit(limit)))),
        ))
    };
    let (before, pam) = (limits()?, Pam::start(c"slurm", &CString::new(user)?, &host)?);
    if action == "close" {
        return helper::answer(&pam.close_session()?);
    }
    let opened =
        pam.open_session().map_err(|error| format!("PAM refuses {user} on this node ({error})"));
    let mut limits = limits()?;
    limits.retain(|limit, now| before.get(limit) != Some(now));
    let answer = opened.map(|()| Session { user: user.to_owned(), limits });
    helper::answer(&answer)
}
