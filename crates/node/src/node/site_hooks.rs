//! Runs the node-level hooks: the health check and the notify hook.

use std::time::Duration;

use tokio::sync::oneshot;

use crate::{Node, Result};
use jobfence_runtime::fence::{HookCgroups, HookOwner};
use jobfence_runtime::hooks::{self, Chain, Kind, RootRun};

const RETRY: Duration = Duration::from_secs(5);

impl Node {
    pub(super) fn run_site_hooks(&self, cgroups: &HookCgroups) {
        tokio::spawn(self.clone().check_health(cgroups.clone()));
        tokio::spawn(self.clone().notify(cgroups.clone()));
    }

    async fn check_health(self, cgroups: HookCgroups) -> Result<()> {
        let mut wanted = self.health_wanted.subscribe();
        loop {
            let variables = wanted.borrow_and_update().clone();
            let config = self.with(|registry| Ok(registry.config())).await?;
            let chain = Chain::of(Kind::HealthCheck, &config.hooks);
            let is_timed = chain.is_some() && !config.hooks.health_check_on_request;
            let result = match chain {
                Some(chain) => {
                    let env =
                        hooks::for_health_check(&config).into_iter().chain(variables).collect();
                    let check = RootRun { chain, env, input: None };
                    self.timed("health_check", run(check, cgroups.clone(), HookOwner::HealthCheck))
                        .await?
                }
                // Report success, since a reload may have removed the check that drained the node.
                None => Ok(()),
            };
            if let Err(error) = self.with(|registry| registry.take_health(result)).await {
                pause_after(error).await;
                continue;
            }
            tokio::select! {
                () = tokio::time::sleep(config.hooks.health_check_interval.0), if is_timed => {}
                _ = wanted.changed() => {}
            }
        }
    }

    async fn timed<T>(&self, hook: &'static str, work: impl Future<Output = T>) -> Result<T> {
        let began = std::time::Instant::now();
        let (done, took) = (work.await, began.elapsed());
        self.change(move |registry| registry.counters.count_hook(hook, took)).await.map(|()| done)
    }

    /// Runs the notify hook for one ended job at a time. A notice is deleted after the hook, so a crash may repeat it.
    async fn notify(self, cgroups: HookCgroups) -> Result<()> {
        let mut changes = self.changes();
        loop {
            changes.mark_unchanged();
            let (job, chain, env) = match self.with(|registry| registry.next_notice()).await {
                Ok(Some(notice)) => notice,
                Ok(None) if changes.changed().await.is_ok() => continue,
                Ok(None) => return Ok(()),
                Err(error) => {
                    pause_after(error).await;
                    continue;
                }
            };
            let (id, attempt) = (job.id, job.attempt);
            let notice = RootRun { chain, env, input: serde_json::to_string(&job).ok() };
            if let Err(reason) =
                self.timed("notify", run(notice, cgroups.clone(), HookOwner::Notify)).await?
            {
                tracing::warn!(job = %id, user = job.user, reason, "not notified");
            }
            while let Err(error) =
                self.with(move |registry| registry.forget_notice(id, attempt)).await
            {
                pause_after(error).await;
            }
        }
    }
}

async fn pause_after(error: crate::Error) {
    tracing::error!("{error}; trying again");
    tokio::time::sleep(RETRY).await;
}

/// Runs the hook on a plain thread: with `spawn_blocking`, daemon shutdown would wait for the hook.
async fn run(
    hook: RootRun,
    cgroups: HookCgroups,
    owner: HookOwner,
) -> std::result::Result<(), String> {
    let (answer, answered) = oneshot::channel();
    let work = move || {
        // A hook started by an earlier daemon may still be running.
        let cleared = RootRun::clear(&cgroups, owner).map_err(|error| format!("{error:#}"));
        answer.send(cleared.and_then(|()| hook.block_on(&cgroups, owner)))
    };
    std::thread::Builder::new()
        .spawn(work)
        .map_err(|error| format!("cannot start a thread for the hook: {error}"))?;
    answered.await.map_err(|_| "the hook's thread has failed".to_owned())?
}
