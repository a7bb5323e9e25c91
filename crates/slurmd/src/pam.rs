//! `UsePAM`: keeps a session of the service `slurm` open for each job.
//!
//! PAM's modules run in a helper process, since they may hang, or move their caller to another cgroup. Of what they
//! do to that process, only its resource limits reach the job.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io::{Read, Seek, Write};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use jobfence_runtime::launch::{hard_limit, own_soft_limits};
use jobfence_sys::Pam;
use jobfence_types::{Rlimit, printable};

pub const ROLE: &str = "pam-session";
/// Modules may write to stdout too, so the answer is the line that starts with this.
const MARK: &str = "jobfence-answer ";

#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    user: String,
    /// The soft and hard limits that PAM has changed. `None` is unlimited.
    pub limits: BTreeMap<Rlimit, (Option<u64>, Option<u64>)>,
}

/// The inner error is PAM's refusal.
pub async fn open(user: &str, timeout: Duration) -> anyhow::Result<Result<Session, String>> {
    Ok(serde_json::from_str(&ask_helper("open", user, timeout).await?)?)
}

impl Session {
    pub async fn close(&self, job: u32, timeout: Duration) {
        if let Err(error) = ask_helper("close", &self.user, timeout).await {
            tracing::warn!(job, "cannot close its PAM session: {error:#}");
        }
    }
}

async fn ask_helper(action: &str, user: &str, timeout: Duration) -> anyhow::Result<String> {
    // A file, since a pipe would be kept open by whatever a module leaves running.
    let mut said = jobfence_sys::memory_file(&[])?;
    let mut helper = tokio::process::Command::new("/proc/self/exe");
    helper
        .arg0("jobfence")
        .args([ROLE, action, user])
        .env_clear()
        .stdin(Stdio::null())
        .kill_on_drop(true);
    helper.stdout(said.try_clone()?).stderr(said.try_clone()?);
    let status = tokio::time::timeout(timeout, helper.status()).await.context("PAM hangs")??;
    said.rewind()?;
    let mut bytes = Vec::new();
    said.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    ensure!(status.success(), "PAM fails: {}", printable(text.lines().last().unwrap_or_default()));
    Ok(text.lines().rev().find_map(|line| line.strip_prefix(MARK)).unwrap_or_default().to_owned())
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
        return Ok(pam.close_session()?);
    }
    let opened =
        pam.open_session().map_err(|error| format!("PAM refuses {user} on this node ({error})"));
    let mut limits = limits()?;
    limits.retain(|limit, now| before.get(limit) != Some(now));
    let answer = opened.map(|()| Session { user: user.to_owned(), limits });
    Ok(writeln!(std::io::stdout(), "\n{MARK}{}", serde_json::to_string(&answer)?)?)
}
