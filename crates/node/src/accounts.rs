//! Finds the account that a job runs as. NSS lookups can hang, so they run in a helper process.

use std::collections::HashMap;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::ensure;
use nix::unistd::geteuid;
use tokio::sync::Mutex;

use super::{Error, Result};
use jobfence_runtime::launch::{Account, Who};
use jobfence_types::{Invalid, Span, Uid};

pub const LOOKUP_ROLE: &str = "look-up-user";
const TIMEOUT: Span = Span::seconds(10);
/// How long an account is cached. Supplementary groups are not cached: each launch looks them up again.
const FRESH_FOR: Duration = Duration::from_secs(30);

/// The identity of an API client, from the socket's peer credentials or from its TLS certificate.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub uid: Uid,
    pub gid: u32,
}

impl Caller {
    pub fn is_root(self) -> bool {
        self.uid == Uid::ROOT
    }

    /// Whether the caller is root, or the user that the daemon runs as.
    pub fn is_admin(self) -> bool {
        self.is_root() || self.uid.0 == geteuid().as_raw()
    }

    /// Checks that the caller may run a job as `user`, and returns the account. `entry` is the NSS lookup's result.
    pub fn account_for(self, user: Option<&str>, entry: Option<Account>) -> Result<Account> {
        let account = match (user, entry) {
            (None, entry) => Account::of_process(entry, self.uid, self.gid),
            (Some(_), Some(account)) if account.uid == self.uid || self.is_root() => account,
            (Some(name), None) if self.is_root() => {
                return Err(Invalid::new(
                    "user",
                    format!("there is no user {name:?}; `getent passwd` lists them"),
                )
                .into());
            }
            (Some(name), _) => {
                return Err(Error::Forbidden(format!("user: only root may run a job as {name:?}")));
            }
        };
        if !geteuid().is_root() && account.uid.0 != geteuid().as_raw() {
            return Err(Error::Forbidden(format!(
                "this daemon is not root, and runs jobs for uid {} only",
                geteuid()
            )));
        }
        Ok(account)
    }

    pub fn who(self, user: Option<&str>) -> Who {
        user.map_or(Who::Id(self.uid), |name| Who::Name(name.to_owned()))
    }
}

#[derive(Default)]
pub(super) struct Accounts(Mutex<HashMap<Who, (Instant, Account)>>);

impl Accounts {
    pub async fn for_job(&self, caller: Caller, user: Option<&str>) -> Result<Account> {
        let who = caller.who(user);
        let mut known = self.0.lock().await;
        known.retain(|_, (since, _)| since.elapsed() < FRESH_FOR);
        let mut entry = known.get(&who).map(|(_, account)| account.clone());
        // Unlock first, so that one user's slow lookup does not block another's.
        drop(known);
        if entry.is_none() {
            entry = find_account(&who).await?;
            self.0
                .lock()
                .await
                .extend(entry.clone().map(|account| (who, (Instant::now(), account))));
        }
        caller.account_for(user, entry)
    }
}

/// Looks the user up in NSS, bypassing the cache.
pub async fn find_account(who: &Who) -> Result<Option<Account>> {
    ask_helper(who, false).await.map_err(Error::unavailable("look up the user"))
}

/// Like `find_account`, with the user's supplementary groups.
pub async fn find_account_with_groups(who: &Who) -> Result<Option<Account>> {
    ask_helper(who, true).await.map_err(Error::unavailable("look up the user"))
}

async fn ask_helper(who: &Who, with_groups: bool) -> anyhow::Result<Option<Account>> {
    let mut helper = tokio::process::Command::new("/proc/self/exe");
    helper.arg0("jobfence").args([LOOKUP_ROLE, &serde_json::to_string(&(who, with_groups))?]);
    helper.env_clear().stdin(Stdio::null()).kill_on_drop(true);
    let answer = tokio::time::timeout(TIMEOUT.0, helper.output()).await;
    let output =
        answer.map_err(|_| anyhow::anyhow!("the name service gave no answer in {TIMEOUT}"))??;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Entry point of the helper process: prints the account as JSON.
pub fn look_up_user(who: &str) -> anyhow::Result<()> {
    let (who, with_groups) = serde_json::from_str(who)?;
    let complete =
        |account: Account| if with_groups { account.with_listed_groups() } else { Ok(account) };
    Ok(serde_json::to_writer(
        std::io::stdout(),
        &Account::look_up(&who)?.map(complete).transpose()?,
    )?)
}

pub(super) fn own_uid() -> Uid {
    Uid(nix::unistd::geteuid().as_raw())
}
