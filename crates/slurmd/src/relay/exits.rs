//! Reports a step's launch and its tasks' exits to srun, and the exits to each `sattach`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::sync::watch;

use super::io_config::{DAEMON_TIMEOUT, IoConfig, Srun};
use jobfence_slurm_proto::wire::numbers::{code, kind};
use jobfence_slurm_proto::wire::{Launched, TasksExited, Wire};

/// Each ended task's rank and wait status, in order.
pub type Exits = Vec<(u32, u32)>;

/// By rank, for a debugger. It is 0 for a task that never started.
pub type Pids = BTreeMap<u32, u32>;

/// If this fails, the daemon tries again when the step has ended.
pub async fn report_to_srun(
    io_config: &IoConfig,
    mut pids: watch::Receiver<Pids>,
    exits: watch::Receiver<Exits>,
) -> anyhow::Result<()> {
    let Some((srun, _)) = &io_config.srun else { return Ok(()) };
    let mut launched = Launched::new(srun.name(), code::OK, &io_config.node, srun.ranks.clone());
    if io_config.is_debugged {
        let pids = pids.wait_for(|pids| pids.len() >= srun.ranks.len()).await?;
        launched.pids =
            srun.ranks.iter().map(|rank| pids.get(rank).copied().unwrap_or(0)).collect();
    }
    send_with_retries(io_config, srun, kind::LAUNCHED, &launched).await?;
    report(io_config, srun, exits).await
}

/// Returns once all exits are reported, those before the call too.
pub async fn report(
    io_config: &IoConfig,
    srun: &Srun,
    mut exits: watch::Receiver<Exits>,
) -> anyhow::Result<()> {
    let mut reported = 0;
    loop {
        let mut by_status = BTreeMap::<u32, Vec<u32>>::new();
        {
            let Ok(all) = exits.wait_for(|all| all.len() > reported).await else { return Ok(()) };
            all[reported..]
                .iter()
                .for_each(|(rank, status)| by_status.entry(*status).or_default().push(*rank));
            reported = all.len();
        }
        for (status, ranks) in by_status {
            let exited = TasksExited::new(srun.name(), srun.reported(status), ranks);
            send_with_retries(io_config, srun, kind::TASKS_EXITED, &exited).await?;
        }
    }
}

async fn send_with_retries(
    io_config: &IoConfig,
    srun: &Srun,
    kind: u16,
    body: &(impl Wire + Sync),
) -> anyhow::Result<()> {
    let (signer, began) = (io_config.signer(), Instant::now());
    for pause in [100, 200, 400, 800].map(Duration::from_millis) {
        if srun.tell(&*signer, io_config.uid, kind, body).await.is_ok() {
            return Ok(());
        }
        // The daemon serves the sack socket, and may be restarting.
        while io_config.sack.is_some()
            && began.elapsed() < DAEMON_TIMEOUT
            && signer.encode_token(&[], io_config.uid).await.is_err()
        {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        tokio::time::sleep(pause).await;
    }
    srun.tell(&*signer, io_config.uid, kind, body)
        .await
        .with_context(|| format!("cannot reach srun at {}", srun.replies))
}
