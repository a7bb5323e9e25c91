//! Synchronises the node's drain state with slurmctld. A drain that an admin set in Slurm is never changed.

use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;

use super::agent::Agent;
use super::records::{ReportedDrain, drain_entry};
use jobfence_node::{Device, DrainCause};
use jobfence_slurm_proto::wire::numbers::{code, kind, node_state};
use jobfence_slurm_proto::wire::{NodeQuery, NodeState, NodeUpdate};
use jobfence_types::{Report, State, Uid};

/// The polling interval while drained, since slurmctld does not notify a node that it has been resumed.
const ASK_EVERY: Duration = Duration::from_secs(5);
/// The prefix that marks a drain reason in Slurm as set by jobfence.
const REASON_PREFIX: &str = "jobfence: ";
const MAX_REASON: usize = 400;

impl Agent {
    pub async fn keep_drains_mirrored(&self) -> anyhow::Result<()> {
        let (mut changes, mut has_failed) = (self.node.changes(), false);
        loop {
            changes.mark_unchanged();
            let devices = self.node.known_devices().await?;
            if !devices.iter().map(|device| device.uuid()).eq(&self.settings.view().gres.scanned) {
                self.settings.scan().await?;
                self.registrar.wanted.notify_one();
            }
            let mirrored = self.mirror_drains().await;
            if let (Err(error), false) =
                (&mirrored, std::mem::replace(&mut has_failed, mirrored.is_err()))
            {
                tracing::warn!("Slurm's view of the node's drain is out of date: {error:#}");
            }
            let is_settled = mirrored.is_ok_and(|is_drained| !is_drained);
            tokio::select! {
                changed = changes.changed() => changed.context("the node has stopped")?,
                () = self.settings.unsupported.changed.notified() => {}
                () = tokio::time::sleep(ASK_EVERY), if !is_settled => {
                    self.recheck_unsupported().await;
                    if self.fabric_obstacle().await?.is_some() {
                        self.node.gpus().await?;
                    }
                }
            }
            // Rate limit: changes come in bursts, and each iteration may send slurmctld a request.
            tokio::time::sleep(ASK_EVERY / 25).await;
        }
    }

    /// Synchronises before a launch, which may be the first sign that an admin has resumed the node.
    pub async fn catch_up_on_drains(&self) {
        let is_drained = self.reported_drain.try_lock().map_or(true, |told| told.is_some());
        if is_drained
            && !matches!(
                tokio::time::timeout(
                    self.settings.site().message_timeout / 4,
                    self.mirror_drains()
                )
                .await,
                Ok(Ok(_))
            )
        {
            tracing::debug!("cannot learn whether the node is still drained");
        }
    }

    /// Reports any drain that a job's end causes. slurmctld must have it before the job's resources are freed.
    pub async fn drain_for(&self, report: &Report) -> anyhow::Result<()> {
        if report.fence_failed {
            self.drain_once(format!("for job {}, {}", report.id, report.verdict.reason)).await?;
        }
        let may_lack_memory = self.node.status().await?.withheld_memory_bytes > 0;
        if !report.hook_failures.is_empty()
            || report.verdict.state == State::NodeFail
            || may_lack_memory
        {
            // The job must end even if this fails. `keep_drains_mirrored` retries, and logs the error.
            drop(self.mirror_drains().await);
        }
        Ok(())
    }

    /// Drains the node, unless it is already drained.
    pub async fn drain_once(&self, reason: String) -> anyhow::Result<()> {
        if self.node.status().await?.drains.is_empty() {
            self.node.drain(Uid::ROOT, reason, false).await?;
        }
        Ok(())
    }

    /// The node's drain reason, and whether it is DOWN. A failed GPU drains it, since Slurm cannot exclude one GPU.
    async fn own_drain(&self) -> anyhow::Result<Option<(String, bool)>> {
        let drain = self
            .node
            .status()
            .await?
            .drain
            .map(|drain| (drain.reason, drain.cause == DrainCause::Down));
        let failed_gpu = self.offered_devices().await?.iter().find_map(|device| {
            let minor = device.gpu.minor;
            Some((
                format!(
                    "{}; once it is reset or repaired, `jobfence gpus --restore {minor}` puts it back",
                    device.withdrawn.as_ref()?
                ),
                false,
            ))
        });
        let signed = |(reason, is_down)| {
            (format!("{REASON_PREFIX}{reason}").chars().take(MAX_REASON).collect(), is_down)
        };
        let unsupported = self.settings.unsupported_setting().map(|reason| (reason, false));
        let unready = self.fabric_obstacle().await?.map(|reason| (reason, false));
        Ok(drain.or(unsupported).or(failed_gpu).or(unready).map(signed))
    }

    async fn offered_devices(&self) -> anyhow::Result<Vec<Device>> {
        let (view, mut devices) = (self.settings.view(), self.node.known_devices().await?);
        devices
            .retain(|device| view.gres.gpus.iter().any(|gpu| gpu.device.uuid() == device.uuid()));
        Ok(devices)
    }

    /// Why a GPU's fabric is not ready. The node drains, so that jobs wait in Slurm's queue and lose no run time.
    pub async fn fabric_obstacle(&self) -> anyhow::Result<Option<String>> {
        Ok(self.offered_devices().await?.into_iter().find_map(|device| {
            Some(format!("GPU {} is withheld: {}", device.gpu.minor, device.fabric_obstacle?))
        }))
    }

    /// Synchronises the drain state once. Returns whether the node has a drain of its own.
    pub async fn mirror_drains(&self) -> anyhow::Result<bool> {
        let mut told = self.reported_drain.lock().await;
        let (mut wanted, now) = (self.own_drain().await?, Timestamp::now());
        if wanted.is_none() && told.is_none() {
            return Ok(false);
        }
        let site = self.settings.site();
        let reply = self
            .controllers
            .ask(&site.contact, kind::NODE_QUERY, &NodeQuery::of(&site.name))
            .await?;
        let known: NodeState = reply.read(kind::NODE_STATE)?;
        let is_down = known.state & node_state::BASE == node_state::DOWN;
        let is_out = is_down || known.state & node_state::DRAIN != 0;
        let is_ours = is_out && known.mentions(REASON_PREFIX);
        if let Some(known_at) = told.as_ref().and_then(|told| told.known_at).filter(|_| !is_out) {
            tracing::info!("the node has been resumed in Slurm");
            // Lift only the drains that slurmctld knew of: the admin cannot have meant a later one.
            self.node.lift_lasting_drains(known_at).await?;
            wanted = self.own_drain().await?;
        }
        let has_drain = wanted.is_some();
        match (wanted, told.as_mut()) {
            (Some((reason, sets_down)), Some(old))
                if is_ours && known.mentions(&reason) && (is_down || !sets_down) =>
            {
                old.known_at = Some(now);
            }
            (Some((reason, sets_down)), old) if is_ours || !is_out => {
                let sets_down_now = sets_down || old.is_some_and(|old| old.sets_down && is_down);
                let new = ReportedDrain { reason, sets_down: sets_down_now, known_at: None };
                self.remember_drain(&mut told, Some(new.clone())).await?;
                self.update_node(node_state::DRAIN, Some(&new.reason)).await?;
                if sets_down {
                    self.update_node(node_state::DOWN, Some(&new.reason)).await?;
                }
                self.remember_drain(&mut told, Some(ReportedDrain { known_at: Some(now), ..new }))
                    .await?;
            }
            (None, Some(old)) if is_ours => {
                self.update_node(
                    if old.sets_down { node_state::RESUME } else { node_state::UNDRAIN },
                    None,
                )
                .await?;
                self.registrar.wanted.notify_one();
                self.remember_drain(&mut told, None).await?;
            }
            // Any drain that someone else set is left alone. Ours is sent once that drain ends.
            (_, Some(_)) => self.remember_drain(&mut told, None).await?,
            (_, None) => {}
        }
        Ok(has_drain)
    }

    async fn remember_drain(
        &self,
        told: &mut Option<ReportedDrain>,
        new: Option<ReportedDrain>,
    ) -> anyhow::Result<()> {
        let state_entry = drain_entry(new.as_ref())?;
        *told = new;
        // Only warn: a full disk is itself a reason to drain, and must not stop the drain from reaching Slurm.
        if let Err(error) = self.node.set_controller_state(vec![state_entry]).await {
            tracing::warn!("a restart would forget what Slurm has been told of the drain: {error}");
        }
        Ok(())
    }

    async fn update_node(&self, state: u32, reason: Option<&str>) -> anyhow::Result<()> {
        let result = self
            .tell(kind::NODE_UPDATE, &NodeUpdate::new(&self.settings.site().name, state, reason))
            .await?;
        ensure!(
            result == code::OK,
            "slurmctld refuses to change the node's state, with code {result}"
        );
        Ok(())
    }

    /// Checks whether an admin has removed the cause, since no message may announce that.
    async fn recheck_unsupported(&self) {
        if self.settings.unsupported.has_reconfigure_error() {
            match self.settings.reconfigure(None).await {
                Ok(_) => self.registrar.wanted.notify_one(),
                Err(error) => tracing::debug!("keeping Slurm's old configuration: {error:#}"),
            }
        }
        if self.settings.unsupported.has_required_plugin() {
            self.settings.load_plugins().await;
        }
    }
}
