//! The background task that runs GPU scans and NVML operations, and the `Node` methods for GPUs.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::registry::Registry;
use crate::{Error, GpuList, Node, Result};
use jobfence_gpu::Helper;
use jobfence_types::Spec;

/// How long NVML may block the queue before it is flagged as slow.
const SLOW: Duration = Duration::from_secs(2);

impl Node {
    /// Runs pending NVML operations and then a scan, at startup and whenever a scan is due, until the node stops.
    /// The node makes no other NVML calls, so they cannot race.
    pub(super) async fn manage_gpus(
        self,
        helper: Helper,
        probe: Option<PathBuf>,
        mut due: watch::Receiver<Option<Instant>>,
    ) -> Result<()> {
        loop {
            let (operations, cards) = self
                .with(|registry| Ok((registry.begin_operations(), registry.gpus.inventory.cards())))
                .await?;
            if !operations.is_empty() {
                let results =
                    self.with_slow_scan_detection(helper.carry_out(cards, &operations)).await?;
                self.change(move |registry| registry.finish_operations(&operations, &results))
                    .await?;
            }
            let (began, skipped) = self.with(|registry| Ok(registry.gpus.begin_scan())).await?;
            let scan = self.with_slow_scan_detection(helper.scan(probe.clone(), skipped)).await?;
            self.change(move |registry| registry.take_scan(scan, began)).await?;
            loop {
                let at = *due.borrow_and_update();
                tokio::select! {
                    () = tokio::time::sleep_until(at.unwrap_or(began).into()), if at.is_some() => break,
                    changed = due.changed() => changed.map_err(Error::unavailable("tend the GPUs"))?,
                }
            }
        }
    }

    async fn with_slow_scan_detection<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        if let Ok(done) = tokio::time::timeout(SLOW, &mut work).await {
            return Ok(done);
        }
        self.change(Registry::note_slow_scan).await?;
        Ok(work.await)
    }

    async fn await_scan(&self, freshly: bool) -> Result<()> {
        let mut changes = self.changes();
        while !self.with(move |registry| Ok(registry.gpus.are_known(freshly))).await?
            && changes.changed().await.is_ok()
        {}
        Ok(())
    }

    /// Lists the GPUs from a fresh scan, or from the previous scan if NVML is slow.
    pub async fn gpus(&self) -> Result<GpuList> {
        tokio::time::timeout(Duration::from_secs(5), self.await_scan(true))
            .await
            .unwrap_or(Ok(()))?;
        self.known_gpus().await
    }

    /// Lists the GPUs from the last scan.
    pub async fn known_gpus(&self) -> Result<GpuList> {
        self.with(|registry| Ok(registry.gpu_list())).await
    }

    /// Puts a GPU that failed under a job back in service.
    pub async fn restore_gpu(&self, name: String) -> Result<()> {
        self.with(move |registry| registry.restore_gpu(&name)).await
    }

    /// The only way that a card's MIG mode changes. It is never automatic, since some cards need a reset for it.
    pub async fn set_mig_mode(&self, name: String, enabled: bool) -> Result<()> {
        self.gpus().await?;
        let answer = self.with(move |registry| registry.request_mig_mode(&name, enabled)).await?;
        answer.await.map_err(Error::unavailable("change the MIG mode"))?
    }

    /// Waits until a GPU request can be validated. Rescans if the last scan would reject it, since the driver may
    /// have been loaded, or MIG mode turned off, in the meantime.
    pub(super) async fn learn_gpus(&self, spec: Spec) -> Result<()> {
        self.await_scan(false).await?;
        if self.with(move |registry| Ok(registry.resolve(&spec).is_err())).await? {
            self.gpus().await?;
        }
        Ok(())
    }
}
