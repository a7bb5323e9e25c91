//! `jobfence adopt`, which `pam_exec` runs to move each login into its user's job. Any failure denies the login.

use anyhow::Context;
use nix::unistd::getppid;

use super::args::AdoptArgs;
use super::client::Client;
use super::render::Output;
use jobfence_runtime::launch::{Account, Who};
use jobfence_server::api::AdoptRequest;
use jobfence_types::Uid;

pub fn adopt(
    args: AdoptArgs,
    locate: impl FnOnce() -> anyhow::Result<Client>,
    out: Output,
) -> anyhow::Result<()> {
    // At logout the job may have ended, and there is no login left to deny.
    if std::env::var_os("PAM_TYPE").is_some_and(|stage| stage == "close_session") {
        return Ok(());
    }
    let admit = || {
        let account =
            Account::look_up(&Who::Name(args.user.clone()))?.context("there is no such user")?;
        // Root must be able to log in to repair a node, whatever the daemon's state.
        if account.uid == Uid::ROOT && args.job.is_none() {
            return Ok(());
        }
        let pid = args.pid.unwrap_or_else(|| getppid().as_raw());
        out.confirm(&locate()?.adopt(&AdoptRequest { uid: account.uid, pid, job: args.job })?)
    };
    admit().with_context(|| format!("access denied for {}", args.user))
}
